"""A pattern in `lora_targets` is matched as PEFT matches it, and cannot keep a plan waiting."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from ckptlaunch.estimate.lora_targets import is_target
from tests.support.commands import plan_json, refusal


def trained(targets):
    return plan_json("--model", "1b", "--lora-targets", targets)["model"]["trainable_parameters"]


@pytest.mark.parametrize(
    "pattern", [r".*\.q_proj", r".*\.\d\d\.self_attn\.q_proj", r".*\.7\..*q_proj", ".*.*.*.*x|.*q_proj"]
)
def test_a_pattern_takes_a_layer_that_it_matches_in_any_block(pattern):
    assert trained(pattern) == trained("q_proj")


@pytest.mark.parametrize("pattern", ["(.*)*(.*)*x|.*q_proj", r"([\w.]+)+\.[0-9]"])
def test_a_pattern_that_backtracks_without_end_is_refused(pattern):
    assert "backtracks for too long" in refusal("plan", "--model", "1b", "--lora-targets", pattern)
    assert signal.getitimer(signal.ITIMER_VIRTUAL) == (0, 0)


@pytest.mark.parametrize("pattern", ["*_proj", "(q_proj", ".*q{99999999999}", "(" * 2000 + ")" * 2000])
def test_a_broken_pattern_is_named(pattern):
    assert "is not a valid pattern" in refusal("plan", "--model", "1b", "--lora-targets", pattern)


def test_a_pattern_is_matched_outside_the_main_thread():
    with ThreadPoolExecutor() as pool:
        assert pool.submit(is_target, (".*in_a_thread",), "llama", "mlp.in_a_thread").result()
