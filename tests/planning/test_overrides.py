"""What a job's accelerate and deepspeed overrides state is estimated, just as `check` reads the rendered files."""

import json
from itertools import product
from pathlib import Path

import pytest

from ckptlaunch import InputError, Job, make_plan, render_files
from ckptlaunch.launch.folder import write_folder
from tests.check.check_cases import report
from tests.support.commands import GIB, refusal

JOB = {"model": "8b", "mode": "full", "gpus": 8, "gpu_type": "a100-80gb"}


def fsdp(**settings):
    return {"accelerate": {"fsdp_config": {f"fsdp_{key}": value for key, value in settings.items()}}}


def zero(**settings):
    return {"deepspeed": {"zero_optimization": settings}}


def replicas(count, **others):
    return {"accelerate": {"parallelism_config": {"parallelism_config_dp_replicate_size": count}, **others}}


# Overrides, and what they make of the job.
PINS = [
    (fsdp(version=1, sharding_strategy="NO_SHARD"), {"strategy": "ddp"}),
    (fsdp(version=1, sharding_strategy=3), {"strategy": "ddp"}),
    (fsdp(version=1, sharding_strategy="shard_grad_op"), {"strategy": "fsdp-grad-op", "fsdp_version": 1}),
    (fsdp(sharding_strategy="SHARD_GRAD_OP"), {"strategy": "fsdp-grad-op", "fsdp_version": 2}),
    (fsdp(version=1, reshard_after_forward="SHARD_GRAD_OP"), {"strategy": "fsdp-grad-op"}),
    (fsdp(reshard_after_forward=False), {"strategy": "fsdp-grad-op"}),
    (
        fsdp(version=2, reshard_after_forward=False, sharding_strategy="FULL_SHARD"),
        {"strategy": "fsdp-grad-op"},
    ),
    (fsdp(reshard_after_forward=True, offload_params=True), {"offload": ("optimizer", "params")}),
    (fsdp(reshard_after_forward=True, activation_checkpointing=True), {"activation_checkpointing": "full"}),
    ({"accelerate": {"distributed_type": "MULTI_GPU"}}, {"strategy": "ddp"}),
    ({"accelerate": {"distributed_type": "DEEPSPEED"}}, {"backend": "deepspeed"}),
    ({"accelerate": {"distributed_type": "FSDP"}}, {"backend": "fsdp"}),
    (replicas(4), {"strategy": "fsdp-hybrid"}),
    (zero(stage="auto"), {"strategy": "zero2"}),
    (zero(stage="1"), {"strategy": "zero1"}),
    (zero(stage=2, cpu_offload=True), {"offload": ("optimizer",)}),
    (zero(stage=2, offload_param={"device": "cpu"}), {"offload": ()}),
    (zero(stage=3, offload_param={"device": "cpu"}), {"offload": ("params",)}),
    ({"deepspeed": {"bfloat16": {"enabled": True}}}, {"mixed_precision": "bf16"}),
]


@pytest.mark.parametrize(("overrides", "expected"), PINS)
def test_an_override_is_a_pin(overrides, expected):
    job = make_plan(Job(**JOB, **overrides)).job
    assert {key: getattr(job, key) for key in expected} == expected


@pytest.mark.parametrize(
    "overrides", [overrides for overrides, _ in PINS] + [zero(stage=3, max_live_parameters=6e9)]
)
def test_plan_and_check_agree_on_the_rendered_files(overrides, here):
    """`check` gets the library files alone, so it cannot take the plan's word for anything."""
    job = {**JOB, "trainer": "trl", "activation_checkpointing": "full", "offload_overlap": False}
    plan = make_plan(Job(**job, **overrides))
    files = {
        name: text for name, text in render_files(plan).items() if name not in ("plan.json", "launch.sh")
    }
    write_folder(Path("out"), files)
    checked = report("out", "--model", "8b", "--gpu-type", "a100-80gb")["plan"]
    assert checked["memory"] == plan.to_dict()["memory"]


@pytest.mark.parametrize(
    ("overrides", "strategy"),
    list(product([fsdp(sharding_strategy="NO_SHARD"), PINS[9][0], zero(stage="auto")], ["fsdp", "zero3"])),
)
def test_an_override_that_undoes_the_strategy_is_refused(overrides, strategy):
    with pytest.raises(
        InputError, match=f"strategy is {strategy}, but the accelerate or deepspeed overrides"
    ):
        make_plan(Job(**JOB, **overrides, strategy=strategy, fsdp_version=1))


def test_a_job_that_its_overrides_leave_unsharded_does_not_fit():
    plan = make_plan(Job(**JOB, **fsdp(version=1, sharding_strategy="NO_SHARD")))
    assert plan.fits is False
    assert plan.memory.required_bytes > 16 * plan.shape.parameters > 80 * GIB


def test_replicas_within_a_node_hold_larger_shards():
    pins = {"micro_batch": 1, "activation_checkpointing": "full", "offload": ()}
    whole = make_plan(Job(**JOB, **pins, strategy="fsdp"))
    keeps_weights = replicas(2, fsdp_config={"fsdp_reshard_after_forward": False})
    for overrides in (replicas(2), keeps_weights):
        plan = make_plan(Job(**JOB, **pins, **overrides))
        assert plan.memory.parts["optimizer"] == pytest.approx(2 * whole.memory.parts["optimizer"], rel=1e-3)
        assert "parallelism_config_dp_shard_size: 4" in render_files(plan)["accelerate.yaml"]


def test_hybrid_sharding_may_say_that_it_reshards():
    job = Job(**JOB | {"gpus": 16}, strategy="fsdp-hybrid", **fsdp(reshard_after_forward=True))
    assert make_plan(job).job.strategy == "fsdp-hybrid"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--deepspeed", "{zero_optimization: {stage: 0}}"), "Use 1, 2 or 3, or --strategy ddp"),
        (("--deepspeed", "{bf16: {enabled: false}}"), "turn bf16 off"),
        (("--accelerate", "{distributed_type: 'NO'}"), "strategy single uses one GPU"),
        (("--accelerate", "{num_processes: many}"), "gpus: expected a whole number"),
        (
            ("--accelerate", "{parallelism_config: {parallelism_config_dp_replicate_size: 3}}"),
            "multiply to 3",
        ),
        (("--accelerate", "{parallelism_config: {parallelism_config_dp_shard_size: 2}}"), "multiply to 2"),
        (
            ("--fsdp-version", 1, "--accelerate", json.dumps(replicas(2)["accelerate"])),
            "needs --fsdp-version 2",
        ),
        (("--deepspeed", "{zero_optimization: null}"), "Give a mapping of its keys"),
        (("--optimizer", "sgd", "--deepspeed", "{optimizer: {type: AdamW}}"), "optimizer is sgd, but"),
    ],
)
def test_overrides_that_cannot_be_estimated_are_refused(words, message):
    assert message in refusal("plan", "--model", "8b", "--gpus", 8, "--gpu-type", "a100-80gb", *words)


def test_what_the_estimate_does_not_follow_is_named():
    plan = make_plan(Job(**JOB, **zero(stage=3, zero_hpz_partition_size=4, zero_quantized_weights=True)))
    assert "The estimate does not cover these overrides: ZeRO++." in plan.warnings
    assert not any("cover" in warning for warning in make_plan(Job(**JOB, **zero(stage=3))).warnings)
