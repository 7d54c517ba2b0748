"""Hold the estimate against the first card's real peaks, on random models of real sizes."""

from collections.abc import Iterator
from typing import Any

from ckptlaunch import Job, Plan, make_plan
from ckptlaunch.common.own_files import read_json
from ckptlaunch.common.units import MIB
from ckptlaunch.estimate.margin import ALLOCATOR_SLACK, less_headroom
from ckptlaunch.hardware.measurements import Measurement
from ckptlaunch.job.strategies import unsharded_strategy
from ckptlaunch.models.catalogue import CATALOGUE, catalogue_name
from ckptlaunch.selftest.results import Check, CheckFailedError, NotChecked, Row
from ckptlaunch.selftest.task_files import REPORT
from ckptlaunch.selftest.tiny_weights import CONFIG
from ckptlaunch.selftest.trials import why_not_mode
from ckptlaunch.selftest.workshop import Workshop

MEMORY = "memory"

_STEPS = 4
_SHARE_FOR_ONE_JOB = 0.2  # of the time
# On top of the slack: a library's own workspace, which only the tiny model would show.
_SMALL_CHANGE = 32 * MIB
_COMMON = {
    "strategy": unsharded_strategy(one_process=True).name,
    "micro_batch": 2,
    "grad_accum": 1,
    "seq_len": 1024,
    "offload": [],
    "activation_checkpointing": "full",
    "padded": False,
    "trainer": "custom",
    "eval_batch": 0,
}
_PLAIN = {"activation_checkpointing": "none"}
_LONG = {"seq_len": 4096, "micro_batch": 1}
_OF_THE_TINY_MODEL = {"mode": "full", "seq_len": 256, **_PLAIN}
# They cover what the published runs lack: Gemma, experts, int8, masks, partial checkpointing and offload.
JOBS: dict[str, dict[str, Any]] = {
    "pythia-160m-full": {"model": "pythia-160m", "mode": "full", **_PLAIN},
    "qwen3-0.6b-full": {"model": "Qwen3-0.6B", "mode": "full", **_PLAIN},
    "llama-1b-lora": {"model": "Llama-3.2-1B", "mode": "lora", **_PLAIN},
    "llama-1b-qlora": {"model": "Llama-3.2-1B", "mode": "qlora"},
    "llama-1b-lora-offloaded": {"model": "Llama-3.2-1B", "mode": "lora", "offload": ["activations"], **_LONG},
    "llama-1b-lora-padded": {"model": "Llama-3.2-1B", "mode": "lora", "padded": True, **_PLAIN},
    "llama-1b-int8": {"model": "Llama-3.2-1B", "mode": "qlora", "quant": "int8"},
    "qwen3-0.6b-accumulated": {
        "model": "Qwen3-0.6B",
        "mode": "full",
        "grad_accum": 2,
        "optimizer": "adamw_torch",
        "activation_checkpointing": 14,
    },
    "qwen3-0.6b-adafactor": {
        "model": "Qwen3-0.6B",
        "mode": "full",
        "optimizer": "adafactor",
        "attention": "eager",
    },
    "gemma-2-2b-lora": {"model": "gemma-2-2b", "mode": "lora", "micro_batch": 1},
    "gpt2-xl-lora": {"model": "gpt2-xl", "mode": "lora", "activation_checkpointing": 24},
    "phi-3-mini-lora": {"model": "Phi-3-mini-4k-instruct", "mode": "lora", **_LONG},
    "llama-8b-lora": {
        "model": "Llama-3.1-8B",
        "mode": "lora",
        "seq_len": 4096,
        "activation_checkpointing": 20,
    },
    "deepseek-v2-lite-lora": {"model": "DeepSeek-V2-Lite", "mode": "lora"},
}


def survey_plans(workshop: Workshop, card: Measurement, seconds: int) -> dict[str, Plan]:
    """The tiny model's, and those that the installed libraries can run, that fit, and that are quick enough."""
    device = workshop.subject.devices[0]
    memory = min(device.usable, device.free)
    on_this_card = workshop.subject.job_keys(1) | {"gpu_memory": memory, "gpu_tflops": card.tflops}

    def plan_of(keys: dict[str, Any]) -> Plan:
        return make_plan(Job(**_COMMON | on_this_card | keys))

    plans = {"tiny-full": plan_of(_OF_THE_TINY_MODEL | {"model": workshop.model})}
    for name, keys in JOBS.items():
        plan = plan_of(keys)
        is_quick = plan.speed and _STEPS * plan.speed.step_seconds <= _SHARE_FOR_ONE_JOB * seconds
        # The models are made on the card, so the host need not hold them.
        fits = plan.memory and plan.memory.required_bytes <= less_headroom(memory, plan.spec.machine.headroom)
        if fits and is_quick and not why_not_mode(keys["mode"]):
            plans[name] = plan
    return plans


def survey_memory(workshop: Workshop, card: Measurement, seconds: int) -> Iterator[Check | NotChecked | Row]:
    """Starts no new job after `seconds`."""
    plans = survey_plans(workshop, card, seconds)
    jobs = {name: {"job": plan.job.to_dict(), "config": _config(plan)} for name, plan in plans.items()}
    folder = workshop.folder_for(MEMORY, {"jobs": jobs, "steps": _STEPS, "seconds": seconds})
    faults = []
    try:
        workshop.run_alone(folder, "survey_loop", extra_seconds=seconds)
    except CheckFailedError as error:
        faults.append(str(error))
    measured = read_json(folder / REPORT) or {}
    rows = []
    for name, figures in measured.items():
        if "error" in figures:
            faults.append(f"{name} failed: {figures['error']}")
        else:
            rows.append(_row(name, plans[name], figures))
    faults += filter(None, map(_broken_promise, rows))
    yield from rows
    yield Check(MEMORY, not faults, " ".join(faults) or _summary(rows))
    if left_out := [name for name in JOBS if name not in measured]:
        yield NotChecked(
            MEMORY,
            f"{len(left_out)} of {len(JOBS)} larger jobs do not fit, lack a library or need a longer --measure-for.",
        )


def _config(plan: Plan) -> dict[str, Any]:
    name = catalogue_name(str(plan.job.model))
    return CATALOGUE[name] if name else CONFIG


def _row(name: str, plan: Plan, figures: dict[str, Any]) -> Row:
    described = plan.to_dict()
    return Row(
        name=name,
        job=described["job"],
        predicted_bytes=described["memory"]["peak_allocated_bytes"],
        model_config=CONFIG if _config(plan) is CONFIG else None,
        **figures,
    )


def _broken_promise(row: Row) -> str | None:
    if row.peak_allocated_bytes is None:
        return f"{row.name} was planned to fit, and ran out of memory."
    if row.peak_allocated_bytes > row.predicted_bytes * (1 + ALLOCATOR_SLACK) + _SMALL_CHANGE:
        peak, predicted = (size // MIB for size in (row.peak_allocated_bytes, row.predicted_bytes))
        return f"{row.name} took {peak:,} MiB, and {predicted:,} MiB was predicted."
    return None


def _summary(rows: list[Row]) -> str:
    return f"In {len(rows)} job(s), no peak exceeded its prediction by more than the margin."
