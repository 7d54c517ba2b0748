"""Refuse a launch that this machine cannot carry out, before any model loads."""

from ckptlaunch.estimate.recipe import loss_is_liger
from ckptlaunch.hardware.detect import visible_devices
from ckptlaunch.job import InputError
from ckptlaunch.libraries.optimizers import find_optimizer
from ckptlaunch.libraries.script import Script
from ckptlaunch.libraries.versions import require
from ckptlaunch.planning.plan import Plan, gib


def check_machine(plan: Plan, script: Script) -> None:
    _check_gpus(plan)
    _check_libraries(plan, script)


def _check_gpus(plan: Plan) -> None:
    job = plan.job
    if job.gpu_type == "cpu":
        return
    devices, needed = visible_devices(), job.gpus // job.nodes
    if not devices:
        raise InputError(
            f"The job is for a {job.gpu_type}, and this machine has no GPU. Add --gpu-type cpu to try it on CPU ranks."
        )
    if len(devices) < needed:
        raise InputError(
            f"The job needs {needed} GPUs a node, and {len(devices)} are visible. Lower --gpus, or "
            "check CUDA_VISIBLE_DEVICES."
        )
    smallest = min(devices[:needed], key=lambda device: device.usable)
    if plan.memory and plan.fits and smallest.usable < plan.memory.required_bytes:
        raise InputError(
            f"The plan is for a {job.gpu_type} and needs {gib(plan.memory.required_bytes)}, but this "
            f"{smallest.name} has "
            f"{gib(smallest.usable)}. Add --gpu-type {smallest.gpu_type} to plan for it."
        )


def _check_libraries(plan: Plan, script: Script) -> None:
    job = plan.job
    needs = {"torch": "Launching", "accelerate": "Launching"}
    if job.trainer != "custom" or "from_pretrained" in script.names:
        needs["transformers"] = "The script"
    if job.trainer == "trl":
        needs["trl"] = "The script"
    if job.mode != "full":
        needs["peft"] = f"mode {job.mode}"
    if job.quant in ("nf4", "fp4", "int8"):
        needs["bitsandbytes"] = f"quant {job.quant}"
    if library := find_optimizer(job.optimizer).library:
        needs[library] = f"optimizer {job.optimizer}"
    if job.backend == "deepspeed":
        needs["deepspeed"] = f"strategy {job.strategy}"
    if loss_is_liger(job) and job.trainer != "custom":
        needs["liger_kernel"] = "A fused loss with this trainer"
    for library, purpose in needs.items():
        require(library, purpose)
