"""Bridges for callers that still hold a Job. Delete this file with the last of them."""

from ckptlaunch.estimate import memory, recipe, speed, workload
from ckptlaunch.hardware.machine import Machine
from ckptlaunch.job import Job
from ckptlaunch.job.strategies import strategy_named
from ckptlaunch.job.tasks import task_named
from ckptlaunch.libraries.versions import has
from ckptlaunch.models.resolve import Shapes
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.spec import Spec
from ckptlaunch.spec.job_keys import spec_from_keys
from ckptlaunch.spec.widths import Widths

PEFT_DEFAULT_TARGETS = "peft-default"


def spec_of(job: Job) -> Spec:
    keys = job.__dict__ | {"offload": job.offload or (), "task": job.task or "sft"}
    keys["strategy"] = job.strategy or "single"
    if job.micro_batch and job.grad_accum:
        keys["global_batch"] = job.gpus * job.micro_batch * job.grad_accum
    return spec_from_keys(keys)


def _shapes(job: Job, shape: ModelShape, teacher: ModelShape | None) -> Shapes:
    return Shapes(shape, {job.teacher: teacher} if job.teacher and teacher else {})


def estimate_memory(
    job: Job,
    shape: ModelShape,
    machine: Machine,
    teacher: ModelShape | None = None,
    *,
    kernel_scratch: bool = True,
) -> memory.Memory:
    return memory.estimate_memory(spec_of(job), _shapes(job, shape, teacher), kernel_scratch=kernel_scratch)


def estimate_speed(
    job: Job, shape: ModelShape, machine: Machine, teacher: ModelShape | None = None
) -> speed.Speed:
    return speed.estimate_speed(spec_of(job), _shapes(job, shape, teacher))


def family_of(strategy: str) -> str | None:
    backend = strategy_named(strategy).backend
    return backend and backend.value


def offloads_state(job: Job) -> bool:
    return not {"optimizer", "params"}.isdisjoint(job.offload or ())


def widths_for(job: Job) -> Widths:
    return spec_of(job).widths


def gives_master_weights(job: Job) -> bool:
    return spec_of(job).master_weights


def recipe_for(job: Job, shape: ModelShape) -> recipe.Recipe:
    spec = spec_of(job)
    return recipe.recipe_for(spec.training, shape, spec.widths)


def attention_used(job: Job, shape: ModelShape) -> str:
    return workload.attention_used(spec_of(job).training, shape)


def loss_is_liger(job: Job) -> bool:
    return job.loss == "fused" and not (job.trainer == "trl" and has("trl_fused_head", job.versions))


def sequences_per_sample(job: Job) -> int:
    return task_named(job.task or "sft").sequences_per_sample


def checkpointed_layers(job: Job, shape: ModelShape) -> int:
    setting = job.activation_checkpointing
    if isinstance(setting, int):
        return min(setting, shape.layers)
    return shape.layers if setting == "full" else 0
