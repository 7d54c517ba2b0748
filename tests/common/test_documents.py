"""The reader of YAML and JSON reads JSON's escapes, and never ends in a traceback."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from ckptlaunch import InputError
from ckptlaunch.common.documents import parse_document


@settings(max_examples=300)
@given(st.text(alphabet="a1:-&*[]{},\"'\n\t <?!|#", max_size=30))
def test_any_text_is_a_mapping_or_refused(text):
    try:
        assert isinstance(parse_document(text, "file").data, dict)
    except InputError as error:
        assert str(error).startswith("file")


def test_an_escaped_emoji_is_read_as_json_reads_it():
    data = {"emoji": "a 🔬", "after a backslash": "\\🔬", "no escape": "\\ud83d\\udd2c"}
    assert parse_document(json.dumps(data), "file").data == data
