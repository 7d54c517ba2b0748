"""Every reason that a plan prints is checked by planning the alternative that it speaks of."""

import random
import re

import pytest

from ckptlaunch import InputError, Job, make_plan
from ckptlaunch.common.units import gib, percent
from ckptlaunch.planning.search import TIE_MARGIN, complexity
from ckptlaunch.spec.layout import SEARCHED_KEYS

PINS = (
    {"backend": "fsdp"},
    {"backend": "deepspeed"},
    {"dtype": "bf16"},
    {"dtype": "fp16", "mode": "full"},
    {"offload": ["optimizer"]},
    {"offload": ["activations"]},
    {"offload": []},
    {"activation_checkpointing": "none"},
    {"micro_batch": 1},
    {"optimizer": "adamw_bnb_8bit"},
    {"trainer": "custom"},
    {"deepspeed": {"zero_optimization": {"stage": 2}}},
    {"headroom": 0.2},
)
NEEDS = {"need tiled MLPs": "mlp_tiles", "need context parallelism": "context_parallel"}
SETUP = tuple(key for key in SEARCHED_KEYS if key != "grad_accum")


def drawn_job(seed):
    draw = random.Random(seed).choice
    gpus = draw([1, 1, 2, 8])
    job = {
        "model": draw(["1b", "pythia-160m", "Qwen2.5-0.5B"]),
        "mode": draw(["full", "full", "lora", "qlora"]),
        "seq_len": draw([128, 1024, 4096]),
        "gpus": gpus,
        "global_batch": gpus * draw([1, 4, 6]),
        "gpu_type": draw(["rtx-4090", "h100-80gb"]),
        "gpu_memory": f"{draw(range(3, 25))}GiB",
        "host_memory": draw([None, None, f"{gpus * draw(range(3, 12))}GiB"]),
    }
    return job | draw([{}, draw(PINS)])


def planned(job, **changes):
    return make_plan(Job(**job | changes))


def same_setup(job, plan, **changes):
    """The plan with every choice pinned, and some of them changed."""
    pins = {key: getattr(plan.job, key) for key in SETUP} | changes
    if pins["micro_batch"] * plan.job.gpus == plan.job.global_batch * pins["context_parallel"]:
        pins["sync_each_batch"] = False
    return planned(job, **pins)


def check_comparison(claim, other, plan):
    """Holds what follows "would" in a reason against the plan that it speaks of."""
    memory = other.memory
    seconds, own_seconds = other.speed.step_seconds, plan.speed.step_seconds
    if need := re.fullmatch(r"need (.* GiB)( of host memory)?(, leaving under (.*) free)?", claim):
        size, on_host, only_headroom, headroom = need.groups()
        needed = memory.host_bytes if on_host else memory.required_bytes
        capacity = memory.host_capacity_bytes if on_host else memory.capacity_bytes
        assert size == gib(needed)
        if only_headroom:
            assert (other.fits, other.verdict, headroom) == (True, "tight", percent(plan.job.headroom))
            assert needed > (1 - plan.job.headroom) * capacity
        else:
            assert needed > capacity
        return
    assert other.verdict == plan.verdict
    if claim in NEEDS:
        assert getattr(other.job, NEEDS[claim]) > 1 == getattr(plan.job, NEEDS[claim])
        return
    if claim.startswith("take"):
        assert seconds > own_seconds
        assert claim == f"take {percent(seconds / own_seconds - 1)} longer"
        return
    speed, _, drawback = claim.partition(", and ")
    gain = own_seconds / seconds - 1
    assert 1 / TIE_MARGIN <= 1 + gain <= TIE_MARGIN
    assert {
        "be no better": gain == 0 and memory.required_bytes == plan.memory.required_bytes,
        "be no faster": gain <= 0,
        "be as fast": 0 < gain < 0.001,
        f"be only {percent(gain)} faster": gain > 0,
    }[speed]
    if drawback == "less simple":
        assert complexity(other.spec, plan.shape.layers) > complexity(plan.spec, plan.shape.layers)
    elif drawback:
        assert drawback == f"need {gib(memory.required_bytes)}"
        assert memory.required_bytes > plan.memory.required_bytes


def spoken_of(key, subject, job, plan):
    """The plan that a reason compares with, from the words before "would"."""
    if key == "strategy":
        return planned(job, strategy=subject.rpartition("; ")[2])
    if key == "micro_batch":
        return same_setup(job, plan, micro_batch=int(re.fullmatch(r"a micro-batch of (\d+)", subject)[1]))
    if key == "activation_checkpointing":
        offload = [name for name in plan.job.offload if name != "activations"]
        return same_setup(job, plan, activation_checkpointing="none", offload=offload)
    if key == "offload":
        return planned(job, offload=[])
    if key == "loss":
        return (
            same_setup(job, plan, loss="fused") if subject == "a fused loss" else planned(job, loss="plain")
        )
    if key == "mlp_tiles":
        return same_setup(job, plan, mlp_tiles=1)
    if key == "context_parallel":
        return planned(job, context_parallel=1)
    return same_setup(job, plan, sync_each_batch=subject == "reducing gradients on every pass")


def check_statement(key, why, job, plan):
    """Holds a reason that compares nothing against the job. A wording that is not known here fails."""
    chosen = plan.job
    plain = "single" if chosen.gpus == 1 else "ddp"
    cause = why.rpartition("; ")[2]
    if why == "set by the job":
        assert key in job
    elif why == "set by the deepspeed overrides":
        assert "deepspeed" in job and key not in job
    elif cause.startswith("backend"):
        assert cause.startswith(f"backend {job['backend']} is set by the job")
    elif cause.startswith(f"{plain} cannot offload"):
        with pytest.raises(InputError, match="cannot offload"):
            planned(job, strategy=plain)
    elif cause == f"{plain} would keep no fp32 master weights":
        assert chosen.master_weights and not planned(job, strategy=plain).job.master_weights
    elif cause.startswith(f"under {plain}, "):
        assert any(cause.partition(", ")[2] in warning for warning in planned(job, strategy=plain).warnings)
    elif why == "this setup comes closest to fitting":
        assert not plan.fits
    elif why.startswith("there is room"):
        assert plan.verdict == "fits" and getattr(chosen, key) in ("none", ())
    elif why == "it would not leave the headroom free either":
        value = "full" if key == "activation_checkpointing" else ["activations"]
        assert plan.verdict == "tight"
        assert job.get("activation_checkpointing") == "none" or planned(job, **{key: value}).verdict != "fits"
    elif why == "one pass holds all of a GPU's samples":
        assert chosen.grad_accum == 1
    elif why == "the pinned offload of activations needs it":
        assert "activations" in job["offload"]
    elif key == "strategy":
        assert chosen.strategy == plain
    elif key == "fsdp_version":
        assert any("FSDP2" in warning for warning in same_setup(job, plan, fsdp_version=2).warnings)
    elif key == "sync_each_batch":
        assert ("every pass" in why) == chosen.sync_each_batch
    elif key == "kernels":
        assert chosen.kernels == "hub" and why.startswith("transformers' default")
        if "counted as plain layers" in why:
            assert plan.memory.required_bytes == same_setup(job, plan, kernels="none").memory.required_bytes
    elif key == "loss":
        assert (why, chosen.trainer) == ("a hand-written loop computes its own", "custom")
    elif key == "checkpoint_format":
        whole = same_setup(job, plan, checkpoint_format="full").memory
        assert not whole.has_room_on_host and whole.host_bytes > plan.memory.host_bytes
        assert gib(whole.host_bytes) in why or not plan.fits
    elif key == "dtype":
        assert why.startswith("16-bit") == (chosen.dtype != "fp32")
    else:
        assert why.startswith(
            f"{chosen.gpus // chosen.context_parallel} × {chosen.micro_batch} × {chosen.grad_accum} "
        )


def check_alternative(alternative, job, plan):
    other = same_setup(job, plan, **{key: value for key, value in alternative.change.items() if key in SETUP})
    memory, why = other.memory, alternative.why
    layers = plan.shape.layers
    slowdown = other.speed.step_seconds / plan.speed.step_seconds
    is_tied = other.verdict == plan.verdict and 1 / TIE_MARGIN <= slowdown <= TIE_MARGIN
    under = f"under {percent(plan.job.headroom)} headroom"
    truths = {
        "does not fit": not memory.fits_gpu,
        f"needs {gib(memory.host_bytes)} of host memory": memory.fits_gpu and not memory.fits_host,
        under: other.fits and not memory.has_room_on_gpu and plan.memory.has_room_on_gpu,
        f"{under} on the host": other.fits and not memory.has_room_on_host and plan.verdict == "fits",
        "as fast, but less simple": is_tied
        and complexity(other.spec, layers) > complexity(plan.spec, layers),
        "as fast, but less headroom": is_tied and memory.required_bytes > plan.memory.required_bytes,
        "needs tiled MLPs": other.job.mlp_tiles > 1 == plan.job.mlp_tiles,
        "needs context parallelism": other.job.context_parallel > 1 == plan.job.context_parallel,
        "no better": is_tied and memory.required_bytes == plan.memory.required_bytes,
    }
    for part, seconds in other.speed.parts.items():
        truths[f"more {part} time"] = other.fits and slowdown > 1 and seconds > plan.speed.parts[part]
    assert truths[why]
    assert (alternative.fits, alternative.required_bytes) == (other.fits, memory.required_bytes)


def check_plan(job):
    plan = planned(job)
    for key, why in plan.reasons.items():
        subject, would, claim = why.partition(" would ")
        if would and claim.startswith(("need", "take", "be")) and key != "checkpoint_format":
            check_comparison(claim, spoken_of(key, subject, job, plan), plan)
        else:
            check_statement(key, why, job, plan)
    for alternative in plan.alternatives:
        check_alternative(alternative, job, plan)
    for gain in plan.gains:
        other = same_setup(job, plan, **gain.change)
        assert gain.required_bytes == other.memory.required_bytes
        assert gain.relative_speed == round(plan.speed.step_seconds / other.speed.step_seconds, 3)


@pytest.mark.parametrize(
    "seeds", [range(40), pytest.param(range(40, 300), marks=pytest.mark.slow)], ids=["some", "many"]
)
def test_every_reason_holds_when_its_alternative_is_planned(seeds):
    for job in map(drawn_job, seeds):
        try:
            check_plan(job)
        except (AssertionError, KeyError) as error:
            error.add_note(f"in the plan of {job}")
            raise


@pytest.mark.parametrize(
    ("job", "key", "why"),
    [
        ({"backend": "fsdp"}, "strategy", "one GPU has nothing to shard; backend fsdp is set by the job"),
        ({"mode": "full", "dtype": "bf16"}, "strategy", "single would keep no fp32 master weights"),
        (
            {"offload": "optimizer"},
            "strategy",
            "it is needed for the offload; single cannot offload optimizer",
        ),
        ({"deepspeed": {"zero_optimization": {"stage": 2}}}, "strategy", "set by the deepspeed overrides"),
        ({"accelerate": {"distributed_type": "FSDP"}}, "strategy", "fsdp is set by the accelerate overrides"),
        ({"grad_accum": 4}, "micro_batch", "it follows from the global batch and grad_accum"),
        ({"strategy": "fsdp", "optimizer": "adamw_bnb_8bit"}, "fsdp_version", "cannot step FSDP2's tensors"),
    ],
)
def test_a_choice_that_the_pins_force_names_them(job, key, why):
    assert planned(job, model="1b", gpu_type="a100-80gb").reasons[key].endswith(why)
