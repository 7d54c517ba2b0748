"""After a GPU has run out of memory: a plan that needs less, trains the same, and loads the same checkpoints."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from ckptlaunch.estimate.legacy import gives_master_weights
from ckptlaunch.job import Job
from ckptlaunch.job.schema import changed
from ckptlaunch.models.resolve import find_teacher
from ckptlaunch.planning import cautions
from ckptlaunch.planning.plan import Plan
from ckptlaunch.planning.request import ASKED_FOR, FLAG, SCRIPT, SCRIPT_DEFAULT
from ckptlaunch.planning.search import Candidate, Search, micro_batches

# The estimate has just proved too low, so a retry that only shaves it would fail again.
_WORTHWHILE_SHARE = 0.8
_PASS_PHASES = ("forward", "loss", "backward")


def _search(plan: Plan, job: Job) -> Search:
    assert plan.shape is not None
    teacher = find_teacher(job)
    return Search(job, plan.shape, teacher, {})


def with_values(plan: Plan, values: Mapping[str, Any]) -> Plan:
    """The plan with some of its job's values replaced, estimated as it then stands."""
    if not values:
        return plan
    job = changed(plan.job, **Job(**values).given())
    job = changed(job, global_batch=job.gpus * job.micro_batch * job.grad_accum)
    if plan.shape is None:
        return replace(plan, job=job)
    job = changed(job, master_weights=gives_master_weights(job))
    _, memory, speed = _search(plan, job).candidate(job)
    run_only = tuple(cautions.run_only(job, plan.shape, memory))
    return replace(plan, job=job, memory=memory, speed=speed, run_only=run_only, alternatives=())


def made_leaner(plan: Plan, change: Mapping[str, Any]) -> Plan:
    reasons = {key: "the last attempt ran out of memory" for key in change if key in plan.reasons}
    # Only a flag overrules a script's own evaluation batch.
    sources = {"eval_batch": FLAG} if "eval_batch" in change else {}
    return replace(
        with_values(plan, change), reasons={**plan.reasons, **reasons}, sources={**plan.sources, **sources}
    )


def leaner_change(plan: Plan, in_evaluation: bool = False) -> dict[str, Any]:
    """The fastest change that frees a fifth of a pass's memory, else the one that frees most. Empty if none does."""
    job = plan.job
    if in_evaluation:
        return {"eval_batch": job.eval_batch // 2} if job.eval_batch > 1 else {}
    search = _search(plan, job)
    failed = search.candidate(job)
    leaner = [
        found
        for found in map(search.candidate, _variants(plan))
        if found.memory.fits_host
        and found.memory.required_bytes <= failed.memory.required_bytes
        and _pass_bytes(found) < _pass_bytes(failed)
    ]
    if not leaner:
        return {}
    target = max(_WORTHWHILE_SHARE * _pass_bytes(failed), min(map(_pass_bytes, leaner)))
    best = search.pick([found for found in leaner if _pass_bytes(found) <= target])
    assert best is not None
    before = job.to_dict()
    return {key: value for key, value in best.job.to_dict().items() if value != before[key]}


def _pass_bytes(candidate: Candidate) -> int:
    return max(candidate.memory.phases[phase] for phase in _PASS_PHASES)


def _variants(plan: Plan) -> Iterator[Job]:
    """Sharding and the offload of state stay as they are, since they decide what a checkpoint holds."""
    job, scripts_own = plan.job, (SCRIPT, SCRIPT_DEFAULT)
    sizes, syncs = [job.micro_batch], [job.sync_each_batch]
    if (
        job.trainer != "custom"
        and job.task in ("sft", "dpo")
        and plan.sources["micro_batch"] not in scripts_own
    ):
        divisors = micro_batches(changed(job, micro_batch=None, grad_accum=None))
        sizes = [size for size in divisors if size <= job.micro_batch]
    if job.trainer != "custom" and job.backend == "fsdp" and not job.sync_each_batch:
        syncs.append(True)
    layouts = [(job.activation_checkpointing, job.offload)]
    if plan.sources["activation_checkpointing"] not in scripts_own:
        layouts.append(("full", job.offload))
        forbidden = plan.sources["offload"] in ASKED_FOR and not job.offload
        if not (forbidden or job.reentrant or "activations" in job.offload):
            layouts.append(("full", ("activations", *job.offload)))
    for size, sync, (checkpointing, offload) in product(sizes, syncs, layouts):
        yield changed(
            job,
            micro_batch=size,
            grad_accum=job.micro_batch * job.grad_accum // size,
            eval_batch=min(job.eval_batch, size) if size < job.micro_batch else job.eval_batch,
            sync_each_batch=sync,
            activation_checkpointing=checkpointing,
            offload=offload,
        )
