"""Why each choice was made, and why its nearest alternatives lost."""

from collections.abc import Iterator, Mapping

from ckptlaunch.common.units import gib
from ckptlaunch.estimate.legacy import checkpointed_layers
from ckptlaunch.job import Job
from ckptlaunch.planning.plan import Alternative
from ckptlaunch.planning.search import TIE_MARGIN, Candidate, Search, layouts, micro_batches

CHOICES = (
    "strategy",
    "micro_batch",
    "grad_accum",
    "activation_checkpointing",
    "offload",
    "sync_each_batch",
    "dtype",
)
_WHAT_IT_DOES = {
    "single": "one GPU holds everything",
    "ddp": "each GPU holds the whole model, and only gradients travel",
    "fsdp": "weights, gradients and optimizer state are sharded",
    "fsdp-grad-op": "sharded, and gathered once a pass",
    "fsdp-hybrid": "sharded inside each node, copied across nodes",
    "zero1": "optimizer state is sharded",
    "zero2": "optimizer state and gradients are sharded",
    "zero3": "weights, gradients and optimizer state are sharded",
}


def _neighbours(search: Search, chosen: Candidate) -> Iterator[Candidate]:
    """The chosen setup with one choice moved a step, then the best of each other strategy."""
    job, asked = chosen.job, search.job
    layers, sizes = checkpointed_layers(job, search.shape), micro_batches(asked)
    setup = next(s for s in search.setups if (s.strategy, s.offload) == (job.strategy, job.offload))
    if asked.activation_checkpointing is None and not (layers and search.fewest_layers(job)):
        yield search.candidate(search.checkpointing(job, 0 if layers else search.layers))
    for size in [size for size in sizes if size > job.micro_batch][:1]:
        same_sync = layouts(asked, setup, size)[0 if job.sync_each_batch else -1]
        yield search.candidate(search.checkpointing(same_sync, layers))
    if job.offload and (plain := [s for s in search.setups if s.strategy == job.strategy and not s.offload]):
        yield search.fastest(plain) or search.leanest(plain[0])
    for strategy in dict.fromkeys(s.strategy for s in search.setups if s.strategy != job.strategy):
        among = [s for s in search.setups if s.strategy == strategy and set(s.offload) <= set(job.offload)]
        if among:
            yield search.fastest(among) or min(
                map(search.leanest, among), key=lambda c: c.memory.required_bytes
            )


def alternatives(search: Search, chosen: Candidate) -> list[Alternative]:
    found = []
    for other in _neighbours(search, chosen):
        change = {
            key: getattr(other.job, key)
            for key in CHOICES
            if getattr(other.job, key) != getattr(chosen.job, key)
        }
        memory, speed = other.memory, chosen.speed.step_seconds / other.speed.step_seconds
        if not memory.fits:
            why = "does not fit" if memory.fits_host else f"needs {gib(memory.host_bytes)} of host memory"
        elif speed < 1 / TIE_MARGIN:
            extra = {part: seconds - chosen.speed.parts[part] for part, seconds in other.speed.parts.items()}
            why = f"more {max(extra, key=extra.__getitem__)} time"
        else:
            why = "as fast, but " + (
                "less simple" if search.complexity(other) > search.complexity(chosen) else "less headroom"
            )
        found.append(Alternative(change, memory.fits, memory.required_bytes, round(speed, 3), why))
    return found


def reasons(
    asked: Job, job: Job, sources: Mapping[str, str], others: list[Alternative], fits: bool | None
) -> dict[str, str]:
    """One line for each choice. `asked` is the job before the search."""

    def needs(key: str, value: object = None) -> str | None:
        """What the first alternative in this key would need, if it lost for not fitting."""
        other = next((o for o in others if key in o.change and value in (None, o.change[key])), None)
        return gib(other.required_bytes) if other and not other.fits else None

    why = {}
    why["strategy"] = _WHAT_IT_DOES[job.strategy]
    if job.strategy not in ("single", "ddp"):
        plain = "ddp" if job.gpus > 1 else "single"
        if need := needs("strategy", plain):
            why["strategy"] += f"; {plain} would need {need}"
        elif job.gpus == 1:
            why["strategy"] = (
                "on one GPU, for its offload" if job.offload else "on one GPU, for fp32 master weights"
            )
    elif job.trainer == "custom":
        why["strategy"] += "; a hand-written loop is sharded only if you pin that"
    need = (
        needs("micro_batch")
        if any(o.change.keys() >= {"micro_batch"} and "strategy" not in o.change for o in others)
        else None
    )
    why["micro_batch"] = (
        "the whole share of a GPU in one pass"
        if job.grad_accum == 1
        else f"the next larger would need {need}"
        if need
        else "a larger one would be no faster"
    )
    why["grad_accum"] = (
        f"{job.gpus} × {job.micro_batch} × {job.grad_accum} makes the global batch of {job.global_batch}"
    )
    need = needs("activation_checkpointing", "none")
    why["activation_checkpointing"] = (
        "there is room, so nothing is recomputed"
        if job.activation_checkpointing == "none"
        else f"without it this would need {need}"
        if need
        else "the memory that it frees is needed"
    )
    need = needs("offload", ())
    why["offload"] = (
        "not needed"
        if not job.offload
        else f"without it this would need {need}"
        if need
        else "faster than any way without"
    )
    if job.backend == "fsdp" and job.grad_accum > 1:
        each = job.sync_each_batch
        why["sync_each_batch"] = (
            "gradients stay sharded between passes"
            if each
            else "gradients are held whole, and reduced once a step"
        )
    why["dtype"] = (
        "16-bit weights"
        if job.dtype != "fp32"
        else "the weights are their own fp32 master copy"
        if job.mode == "full"
        else "fp32 weights"
    )
    if job.dtype != "fp32" and job.master_weights:
        why["dtype"] += ", and fp32 for what is trained"
    for key in why:
        if getattr(asked, key) is not None:
            why[key] = f"set by the {sources[key]}" if sources[key] != "flag" else "set by a flag"
        elif not fits and key in ("strategy", "micro_batch", "activation_checkpointing", "offload"):
            why[key] = "the leanest there is" if fits is False else "the plainest, with no estimate to go by"
    return why
