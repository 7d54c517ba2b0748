"""The reader of YAML and JSON reads each as its own library does, and never ends in a traceback."""

import json

import pytest
import yaml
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


_JSON_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(10**20), 10**20)
    | st.floats()
    | st.text(st.characters(), max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=150)
@given(_JSON_VALUES, st.booleans(), st.sampled_from([None, "\t"]))
def test_json_is_read_as_json_reads_it(value, ensure_ascii, indent):
    text = json.dumps({"key": value}, ensure_ascii=ensure_ascii, indent=indent)
    assert repr(parse_document(text, "file").data) == repr(json.loads(text))


def test_json_keeps_its_lines_and_its_numbers_as_written():
    text = '{"a":\t1e5,\n"<<": {"b": -Infinity},\n"c": 1.000, "%s": "\\/\x85",\n"a": NaN}' % ("k" * 2000)
    document = parse_document(text, "file")
    assert repr(document.data) == repr(json.loads(text))
    assert (document.line(("<<", "b")), document.texts["c"]) == (2, "1.000")
    assert document.duplicates == [(("a",), 1, 4)]


@pytest.mark.parametrize(
    "text",
    [
        "a: [.inf, -.inf, 0x1F, 1_000.5, 1.0e-100, Infinity]",
        "a: !!str 5\nb: !!float '1.5'",
        "a: &a {x: 1}\nb: &b {x: 2, y: 2}\nc: {z: 3, <<: [*a, *b]}",
        "a: {'<<': {b: 1}}",
        "a: |\n  one\n  \ttwo\n",
        "a: 'x:\xa0y'\nb: x\xa0y",
    ],
)
def test_yaml_is_read_as_yaml_reads_it(text):
    assert parse_document(text, "file").data == yaml.safe_load(text)


def test_no_break_spaces_in_the_layout_are_spaces():
    assert parse_document("a:\n\xa0\xa0b:\xa01\xa0# why\n", "file").data == {"a": {"b": 1}}
