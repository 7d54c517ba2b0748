"""What a node's host memory is counted to hold. benchmarks/host_memory.py holds the same against real ranks."""

import pytest

from ckptlaunch import Job, make_plan, render_files
from ckptlaunch.common.units import GIB, gib
from ckptlaunch.estimate import margin
from tests.support.commands import cli

PINNED = {"gpu_type": "h100-80gb", "gpus": 8, "strategy": "fsdp", "micro_batch": 1, "offload": []}
PINNED |= {"seq_len": 512, "grad_accum": 1, "activation_checkpointing": "full", "mode": "lora"}
LLAMA = {"model": "meta-llama/Llama-3.1-8B"}
LLAMA_PARAMETERS = 8_030_261_248
STATE = ["optimizer", "params"]


def planned(**keys):
    return make_plan(Job(**PINNED | keys))


def tensors(plan, phase, *, under_run=True):
    memory = plan.memory if under_run else plan.memory_without_run
    return (memory.host_phases[phase] - margin.processes(plan.spec.machine)) / (1 + margin.HOST_SLACK)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp", "zero2"])
@pytest.mark.parametrize(
    ("job", "one_copy"),
    [
        (LLAMA | {"dtype": "fp32", "mixed_precision": "no"}, 4 * LLAMA_PARAMETERS),
        (LLAMA | {"dtype": "fp16", "mixed_precision": "fp16"}, 2 * LLAMA_PARAMETERS),
        ({"model": "Qwen/Qwen3-30B-A3B", "dtype": "bf16"}, 2 * 48 * 128 * 3 * 2048 * 768),
    ],
    ids=["widened", "converted", "fused"],
)
def test_each_rank_has_a_copy_of_what_loading_makes_unless_run_shares_it(strategy, job, one_copy):
    plan = planned(**job, strategy=strategy, lora_targets=["q_proj"])
    assert 8 * one_copy <= tensors(plan, "load", under_run=False) < 8.3 * one_copy
    assert one_copy <= tensors(plan, "load") < 1.3 * one_copy
    assert plan.to_dict()["memory"]["host_bytes_without_run"] > 8 * one_copy


def test_the_one_copy_is_listed_as_run_only_with_what_launch_sh_needs():
    plan = planned(**LLAMA, dtype="fp32")
    [line] = (line for line in plan.run_only if "one copy of the loaded weights" in line)
    assert gib(plan.memory_without_run.host_bytes) in line
    assert line in render_files(plan)["launch.sh"]


def test_weights_that_are_used_as_stored_are_not_copied():
    plan = planned(**LLAMA, dtype="bf16", lora_targets=["q_proj"])
    assert tensors(plan, "load", under_run=False) < GIB
    assert not any("one copy" in line for line in plan.run_only)


@pytest.mark.parametrize("keys", [{"uses_accelerate": False}, {"versions": {"transformers": "4.57"}}])
def test_sharing_is_not_counted_on_where_run_cannot_arrange_it(keys):
    plan = planned(**LLAMA, dtype="fp32", strategy="ddp", **keys)
    assert tensors(plan, "load") >= 8 * 4 * LLAMA_PARAMETERS


def test_a_quantised_70b_is_one_copy_on_any_number_of_cards():
    job = {"model": "70b", "mode": "qlora", "gpu_type": "rtx-4090", "dtype": "bf16"}
    two, eight = planned(**job, gpus=2), planned(**job, gpus=8)
    assert (two.memory.loads_on_host, eight.memory.loads_on_host) == (True, True)
    adapters = 4 * eight.trainable_parameters  # which each rank makes for itself
    assert tensors(eight, "load") - tensors(two, "load") == pytest.approx(6 * adapters)
    assert 32 * GIB < tensors(two, "load") < 40 * GIB
    assert tensors(eight, "load", under_run=False) > 8 * 32 * GIB


def test_deepspeed_moves_a_quantised_model_to_the_card_whole():
    memory = planned(model="70b", mode="qlora", gpu_type="rtx-4090", strategy="zero3").memory
    assert not memory.loads_on_host
    assert memory.phases["load"] > 32 * GIB
    assert memory.verdict == "no"


@pytest.mark.parametrize(("model", "pinned_gib"), [("Qwen/Qwen2.5-7B", 107.9), ("Qwen/Qwen2.5-32B", 440)])
def test_fsdp2_pins_each_shard_and_gradient_in_a_power_of_two(model, pinned_gib):
    plan = planned(model=model, mode="full", gpus=2, offload=STATE, optimizer="adamw_torch_fused")
    moments = 8 * plan.shape.parameters
    assert (tensors(plan, "training") - moments) / GIB == pytest.approx(pinned_gib, rel=0.005)


def test_zero_pins_its_partitions_in_powers_of_two():
    job = {"mode": "full", "gpus": 2, "strategy": "zero2", "offload": ["optimizer"]}
    plan = planned(model="Qwen/Qwen2.5-14B", **job, optimizer="adamw_torch_fused")
    master_weights, gradients, stepped, largest_gradient = 32, 32, 16, 2  # from 27.5, 27.5, 13.8 and 1.45
    pinned = 2 * (master_weights + gradients + stepped + largest_gradient) * GIB
    assert tensors(plan, "training") == pytest.approx(pinned + 8 * plan.shape.parameters)


def test_under_zero_every_rank_copies_the_weights_to_save_them():
    plan = planned(**LLAMA, mode="full", strategy="zero2")
    assert tensors(plan, "save") == pytest.approx(8 * 2 * LLAMA_PARAMETERS)


def test_resuming_under_fsdp2_holds_the_moments_whole_and_in_shards():
    plan = planned(**LLAMA, mode="full")
    assert 2 * 8 * LLAMA_PARAMETERS < tensors(plan, "resume") < 2.3 * 8 * LLAMA_PARAMETERS


def test_a_job_that_needs_an_unusual_host_is_tight_until_its_size_is_given():
    job = {"model": "70b", "mode": "full", "gpus": 8, "gpu_type": "h100-80gb"}
    plan = make_plan(Job(**job))
    assert (plan.verdict, plan.fits) == ("tight", True)
    headline = cli("plan", "--model", "70b", "--mode", "full", "--gpus", 8, "--gpu-type", "h100-80gb").stdout
    assert f"Tight: {gib(plan.memory.host_bytes)} of host memory" in headline
    [change] = (each.change for each in plan.suggestions if "host_memory" in each.change)
    assert make_plan(Job(**job | change)).verdict == "fits"


def test_a_sharded_checkpoint_takes_only_the_nodes_part_of_the_moments():
    job = LLAMA | {"mode": "full", "gpus": 32, "nodes": 4}
    whole, sharded = (planned(**job, checkpoint_format=name) for name in ("full", "sharded"))
    moments = 8 * LLAMA_PARAMETERS
    assert tensors(whole, "save") == pytest.approx(moments)
    for phase in ("save", "resume"):
        assert tensors(sharded, phase) == pytest.approx(moments / 4, rel=0.05)
    assert sharded.memory.phases == whole.memory.phases


def test_an_offloaded_reference_rests_on_the_host():
    job = LLAMA | {"mode": "full", "offload": STATE, "loss": "plain"}
    with_reference, without = planned(**job, task="dpo"), planned(**job)
    assert with_reference.memory.parts.get("teacher", 0) < GIB / 100
    assert tensors(with_reference, "training") - tensors(without, "training") >= 2 * LLAMA_PARAMETERS


@pytest.mark.parametrize(
    ("keys", "on_host"),
    [({}, False), ({"gpu_type": "rtx-4090"}, True), ({"versions": {"deepspeed": "0.14.4"}}, True)],
    ids=["room on the card", "no room for two copies", "an old release"],
)
def test_zero2_flattens_the_weights_on_the_host_unless_it_can_on_the_card(keys, on_host):
    plan = planned(**LLAMA, mode="full", strategy="zero2", gpus=64, dtype="bf16", **keys)
    two_copies_on_each_rank = 8 * 2 * 2 * LLAMA_PARAMETERS
    assert tensors(plan, "load") == pytest.approx(two_copies_on_each_rank if on_host else 0, abs=GIB)
