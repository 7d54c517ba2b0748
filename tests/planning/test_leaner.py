"""The plan for a retry needs less memory, and trains the same."""

import pytest

from ckptlaunch import Job, make_plan
from ckptlaunch.job.origin import Origin
from ckptlaunch.libraries.script import read_script
from ckptlaunch.planning.layers import Layer
from ckptlaunch.planning.leaner import is_pinned_whole, leaner_evaluation, leaner_training, made_leaner
from ckptlaunch.planning.planner import plan_request
from ckptlaunch.planning.request import Request


def leaner_change(plan):
    return leaner_training(plan, plan.estimate.shapes)


@pytest.mark.parametrize("job", [{"model": "8b", "gpus": 1}, {"model": "8b", "mode": "full", "gpus": 8}])
def test_each_retry_needs_less_and_trains_the_same_until_none_is_left(job):
    plan = first = make_plan(Job(**job, gpu_type="a100-80gb", global_batch=64))
    retries = 0
    while change := leaner_change(plan):
        before, plan, retries = plan, made_leaner(plan, change), retries + 1
        assert plan.memory.phases["loss"] <= before.memory.phases["loss"]
        assert plan.memory.required_bytes <= before.memory.required_bytes
        assert plan.job.micro_batch * plan.job.grad_accum * plan.job.gpus == 64
        assert (plan.job.strategy, plan.job.dtype) == (first.job.strategy, first.job.dtype)
        assert retries < 10
    assert plan.memory.required_bytes < first.memory.required_bytes


def test_a_split_that_changes_the_result_is_kept():
    plan = make_plan(Job(model="1b", gpu_type="a100-80gb", trainer="custom", micro_batch=4, grad_accum=1))
    assert leaner_change(plan) and "micro_batch" not in leaner_change(plan)


def test_out_of_memory_in_evaluation_changes_only_its_batch():
    plan = make_plan(Job(model="1b", gpu_type="a100-80gb", eval_batch=8))
    assert leaner_evaluation(plan) == {"eval_batch": 4}
    assert leaner_evaluation(plan, keeps_pins=True) == {}


@pytest.mark.parametrize("pin", [{"micro_batch": 4}, {"grad_accum": 8}, {"activation_checkpointing": "none"}])
def test_a_retry_that_nobody_asked_for_keeps_the_pins(pin):
    plan = first = make_plan(Job(model="1b", gpu_type="a100-80gb", seq_len=512, **pin))
    assert not is_pinned_whole(plan)
    while change := leaner_training(plan, plan.estimate.shapes, keeps_pins=True):
        plan = made_leaner(plan, change)
    assert plan.memory.required_bytes < first.memory.required_bytes
    assert pin.items() <= plan.job.to_dict().items()


def test_a_setup_is_pinned_whole_when_no_choice_is_left():
    pins = {"strategy": "single", "grad_accum": 8, "activation_checkpointing": "none", "offload": "none"}
    assert is_pinned_whole(make_plan(Job(model="1b", **pins)))
    for key in pins:
        assert not is_pinned_whole(make_plan(Job(model="1b", **pins | {key: None})))


@pytest.mark.parametrize("keep_script_settings", [False, True])
def test_a_script_that_is_not_understood_is_checkpointed_in_a_retry_unless_that_is_forbidden(
    keep_script_settings,
):
    words = "-m trl.scripts.sft --model_name_or_path meta-llama/Llama-3.2-1B --gradient_checkpointing false --novel 1"
    request = Request(
        layers=(Layer(Origin.FLAG, {"gpu_type": "h200"}),),
        script=read_script(words.split()),
        keep_script_settings=keep_script_settings,
    )
    plan = plan_request(request)
    assert (plan.verdict, plan.job.activation_checkpointing) == ("unknown", "none")
    change = leaner_training(plan, plan.estimate.shapes, keeps_pins=True)
    assert change == ({} if keep_script_settings else {"activation_checkpointing": "full"})
    assert keep_script_settings or not is_pinned_whole(plan)
