"""Any value of a key is parsed or refused, up to the limits themselves."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from ckptlaunch import InputError, Job
from ckptlaunch.job.schema import KEYS
from tests.support.commands import plan_json


def test_the_limits_themselves_plan():
    assert plan_json("--model", "1b", "--gpus", 2**17, "--seq-len", 2**24)["fits"] is False


@settings(max_examples=300)
@given(
    st.sampled_from(list(KEYS)),
    st.text(max_size=12) | st.floats() | st.integers() | st.lists(st.none() | st.text(max_size=3)),
)
def test_any_value_is_parsed_or_refused(key, value):
    try:
        job = Job(**{key: value})
    except InputError as error:
        assert str(error).startswith(key)
    else:
        assert Job(**json.loads(json.dumps(job.to_dict()))) == job
