"""record.json: how a run ended, and what it measured beside what was predicted."""

from collections.abc import Sequence
from statistics import mean
from typing import Any

from ckptlaunch.launch.causes import GPU_OOM
from ckptlaunch.launch.diagnosis import Diagnosis
from ckptlaunch.planning.plan import Plan, job_as_stored

RECORD_FORMAT = 1
_RANK_KEYS = (
    "rank",
    "device",
    "strategy",
    "mixed_precision",
    "kernels",
    "local_parameters",
    "micro_batch",
    "grad_accum",
    "global_batch",
    "own_split_stood",
    "own_split_reason",
    "checkpointed_blocks",
    "compiled_blocks",
    "trained_dtype",
    "chunked_loss",
    "mlp_tiles",
    "context_parallel",
    "offloaded_bytes",
    "peak_allocated_bytes",
    "steps",
    "tokens_per_second",
)


def make_record(
    plan: Plan,
    ranks: Sequence[dict[str, Any]],
    diagnosis: Diagnosis | None,
    retries: Sequence[dict[str, Any]],
) -> dict[str, Any]:
    """Builds the record. `plan` holds the job that was really in force."""

    def observed(key: str) -> list[Any]:
        return [rank[key] for rank in ranks if rank.get(key) is not None]

    speeds = observed("tokens_per_second")
    return {
        "format": RECORD_FORMAT,
        "exit_code": diagnosis.exit_code if diagnosis else 0,
        "outcome": _outcome(diagnosis),
        "diagnosis": diagnosis and diagnosis._asdict(),
        "peak_allocated_bytes": max(observed("peak_allocated_bytes"), default=None),
        "tokens_per_second_per_gpu": mean(speeds) if speeds else None,
        "longest_sequence": max(observed("longest_sequence"), default=None),
        "predicted": {
            "peak_allocated_bytes": plan.memory and plan.memory.peak_allocated_bytes,
            "tokens_per_second_per_gpu": plan.speed and plan.speed.tokens_per_second_per_gpu,
        },
        "retries": list(retries),
        "ranks": [{key: rank.get(key) for key in _RANK_KEYS} for rank in ranks],
        "job": job_as_stored(plan.spec),
    }


def _outcome(diagnosis: Diagnosis | None) -> str:
    if diagnosis is None:
        return "ok"
    return "oom" if diagnosis.cause == GPU_OOM.name else "failed"
