"""Any value of a key is parsed or refused, up to the limits themselves."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptlaunch import InputError, Job
from ckptlaunch.job.schema import KEYS, flag
from tests.support.commands import plan_json, refusal


def test_the_limits_themselves_plan():
    limits = ("--model", "1b", "--gpus", 2**17, "--seq-len", 2**24)
    assert plan_json(*limits)["job"]["context_parallel"] > 1
    assert plan_json(*limits, "--context-parallel", 1)["fits"] is False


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


@pytest.mark.parametrize(
    ("key", "written", "said"),
    [
        ("gpu_memory", "79,125 GiB", "may mean 79125 GiB or 79.125 GiB"),
        ("host_memory", "1.000GB", "may mean 1000GB or 1GB"),
        ("global_batch", "1.000", "may mean 1000 or 1."),
        ("seq_len", "4.096", "may mean 4096 or 4.096."),
        ("seq_len", "1,500k", "may mean 1500k or 1.5k"),
        ("tokens", "1,500B", "may mean 1500B or 1.5B"),
        ("node_link", "12,500", "may mean 12500 or 12.5."),
        ("lora_alpha", "16,000", "may mean 16000 or 16."),
        ("gpu_memory", "79,5 GiB", "decimal comma"),
        ("host_memory", "1024,125 GiB", "decimal comma"),
        ("lora_dropout", "0,000", "decimal comma"),
        ("lora_alpha", "0,500", "decimal comma"),
        ("gpus", "1,2", "a whole number"),
        ("gpus", "0" * 63 + "16", "a whole number"),
    ],
)
def test_a_number_with_two_readings_gets_a_message(here, key, written, said):
    assert said in refusal("plan", "--model", "1b", flag(key), written)
    (here / "job.yaml").write_text(f"model: 1b\n{key}: {written}\n")
    in_a_file = refusal("plan", "--job", "job.yaml")
    assert f"job.yaml:2: {key}: " in in_a_file
    assert said in in_a_file


@pytest.mark.parametrize(
    ("key", "written", "meant"),
    [
        ("gpu_memory", "79.125 GiB", 79 * 2**30 + 2**27),
        ("gpu_memory", "81,559 MiB", 81_559 * 2**20),
        ("host_memory", "1,024.5 GiB", 1024 * 2**30 + 2**29),
        ("host_memory", "1 024 GiB", 2**40),
        ("seq_len", "4,096", 4096),
        ("global_batch", "32.0", 32),
        ("tokens", "1,500,000k", 1_500_000_000),
        ("tokens", "1.500B", 1_500_000_000),
        ("lora_dropout", "0.050", 0.05),
    ],
)
def test_a_number_with_one_reading_is_read(key, written, meant):
    assert getattr(Job(**{key: written}), key) == meant
