"""The reason for each choice in a plan."""

from collections.abc import Mapping, Sequence
from typing import Any

from ckptlaunch.common.units import gib
from ckptlaunch.job.origin import Origin
from ckptlaunch.job.strategies import unsharded_strategy
from ckptlaunch.planning.alternatives import Alternative
from ckptlaunch.planning.pins import Pins
from ckptlaunch.spec import Spec

_MADE_TO_FIT = ("strategy", "micro_batch", "activation_checkpointing", "offload")


def reasons(
    spec: Spec, pins: Pins, origins: Mapping[str, Origin], others: Sequence[Alternative], fits: bool | None
) -> dict[str, str]:
    """One line for each choice, by its job key. `fits` is None where there is no estimate."""
    why = {
        "strategy": _for_strategy(spec, others),
        "micro_batch": _for_micro_batch(spec, others),
        "grad_accum": _for_grad_accum(spec),
        "activation_checkpointing": _for_checkpointing(spec, others),
        "offload": _for_offload(spec, others),
    }
    if spec.layout.strategy.uses_fsdp and spec.grad_accum > 1:
        why["sync_each_batch"] = _for_sync(spec)
    why["dtype"] = _for_dtype(spec)
    if not fits:
        forced = "the plainest, with no estimate to go by" if fits is None else "the leanest there is"
        why |= dict.fromkeys(_MADE_TO_FIT, forced)
    if pins.grad_accum is not None:
        why["micro_batch"] = "the global batch and grad_accum leave no other"
    return why | {key: _set_by(origins[key]) for key in why if pins.has(key)}


def _set_by(origin: Origin) -> str:
    return "set by a flag" if origin is Origin.FLAG else f"set by the {origin}"


def _would_need(others: Sequence[Alternative], key: str, value: Any) -> str | None:
    """What the first alternative with this value would need, if it lost for not fitting."""
    other = next((other for other in others if other.change.get(key) == value), None)
    return gib(other.required_bytes) if other and not other.fits else None


def _for_strategy(spec: Spec, others: Sequence[Alternative]) -> str:
    strategy = spec.layout.strategy
    if not strategy.is_sharded:
        if spec.training.is_own_loop:
            return f"{strategy.summary}; a hand-written loop is sharded only if you pin that"
        return strategy.summary
    plain = unsharded_strategy(one_process=spec.machine.gpus == 1)
    if need := _would_need(others, "strategy", plain.name):
        return f"{strategy.summary}; {plain.name} would need {need}"
    if spec.machine.gpus > 1:
        return strategy.summary
    return "on one GPU, for its offload" if spec.layout.offload else "on one GPU, for fp32 master weights"


def _for_micro_batch(spec: Spec, others: Sequence[Alternative]) -> str:
    if spec.grad_accum == 1:
        return "the whole share of a GPU in one pass"
    resized = (other for other in others if "micro_batch" in other.change and "strategy" not in other.change)
    larger = next(resized, None)
    if larger and not larger.fits:
        return f"the next larger would need {gib(larger.required_bytes)}"
    return "a larger one would be no faster"


def _for_grad_accum(spec: Spec) -> str:
    terms = f"{spec.mesh.data_parallel} × {spec.layout.micro_batch} × {spec.grad_accum}"
    return f"{terms} makes the global batch of {spec.training.global_batch}"


def _for_checkpointing(spec: Spec, others: Sequence[Alternative]) -> str:
    if not spec.layout.checkpoints:
        return "there is room, so nothing is recomputed"
    if need := _would_need(others, "activation_checkpointing", "none"):
        return f"without it this would need {need}"
    return "the memory that it frees is needed"


def _for_offload(spec: Spec, others: Sequence[Alternative]) -> str:
    if not spec.layout.offload:
        return "not needed"
    if need := _would_need(others, "offload", ()):
        return f"without it this would need {need}"
    return "faster than any way without"


def _for_sync(spec: Spec) -> str:
    if spec.layout.sync_each_batch:
        return "gradients stay sharded between passes"
    return "gradients are held whole, and reduced once a step"


def _for_dtype(spec: Spec) -> str:
    if spec.layout.dtype == "fp32":
        return "fp32 weights" if spec.training.has_adapters else "the weights are their own fp32 master copy"
    return "16-bit weights, and fp32 for what is trained" if spec.master_weights else "16-bit weights"
