"""What cannot be asked for at all, and what can be estimated but would not work."""

from ckptlaunch.common.errors import InputError, did_you_mean
from ckptlaunch.estimate.legacy import family_of, offloads_state, spec_of, widths_for
from ckptlaunch.estimate.recipe import adapter_placement
from ckptlaunch.job.schema import Job, spelled
from ckptlaunch.libraries.optimizers import find_optimizer
from ckptlaunch.libraries.versions import has
from ckptlaunch.models.shape import ModelShape


def refuse_contradictory_pins(job: Job, shape: ModelShape | None) -> None:
    strategy, offload, layers = job.strategy, job.offload or (), job.activation_checkpointing
    if strategy == "single" and job.gpus > 1:
        raise InputError(f"strategy single uses one GPU, and gpus is {job.gpus}. Use ddp, or --gpus 1.")
    if strategy and job.backend and family_of(strategy) != job.backend:
        raise InputError(f"strategy {strategy} is not in backend {job.backend}. Remove one of them.")
    if strategy in ("single", "ddp") and offloads_state(job):
        raise InputError(
            f"strategy {strategy} cannot offload {spelled(offload)}. Use fsdp or zero3, or leave it open."
        )
    if strategy in ("zero1", "zero2") and "params" in offload:
        raise InputError(f"strategy {strategy} cannot offload params. Use zero3 or fsdp.")
    if layers == "none" and "activations" in offload:
        raise InputError(
            "offload activations moves checkpoints, and activation_checkpointing is none. Remove one."
        )
    if job.reentrant and "activations" in offload:
        raise InputError(
            "offload activations needs non-reentrant checkpointing. Remove reentrant, or the offload."
        )
    if job.reentrant and isinstance(layers, int):
        raise InputError(
            "reentrant checkpointing is all or nothing. Use activation_checkpointing full or none."
        )
    if shape and isinstance(layers, int) and layers > len(shape.blocks):
        raise InputError(
            f"activation_checkpointing is {layers} layers, and {shape.name} has {len(shape.blocks)}. Use full."
        )
    if job.task == "distill" and job.teacher is None:
        raise InputError("task distill needs a teacher. Add --teacher with its size, name or folder.")
    if shape and job.mode != "full":
        _refuse_unmatched_targets(job, shape)


def _refuse_unmatched_targets(job: Job, shape: ModelShape) -> None:
    if not adapter_placement(spec_of(job).training, shape).attached:
        names = sorted({linear.name.rpartition(".")[2] for block in shape.kinds for linear in block.linears})
        raise InputError(
            f"lora_targets: {shape.name} has no layer named {spelled(job.lora_targets)}."
            f"{did_you_mean(job.lora_targets[0], names)} Use all-linear, or some of {', '.join(names)}."
        )


def obstacle(job: Job) -> str | None:
    """Why a fully chosen job would crash, or would not do what its estimate assumes."""
    family, optimizer = family_of(job.strategy), find_optimizer(job.optimizer)
    shards_weights = family == "fsdp" or job.strategy == "zero3"
    if family == "fsdp" and job.fsdp_version == 2 and optimizer.library == "bitsandbytes":
        return f"{job.optimizer} cannot step FSDP2's sharded tensors"
    if optimizer.library in ("bitsandbytes", "torchao") and offloads_state(job):
        return f"{job.optimizer} runs on the GPU only, so it cannot be offloaded"
    if family and optimizer.factored:
        return "Adafactor factors whole matrices, which sharding cuts up"
    widths = widths_for(job)
    # PEFT's trainable copy of a module keeps the model's dtype, which only FSDP raises.
    narrow_copies = (
        job.mode != "full" and bool(job.lora_modules_to_save) and family is None and widths.frozen == 2
    )
    if job.mixed_precision == "fp16" and family != "deepspeed" and (widths.trained == 2 or narrow_copies):
        return "fp16 mixed precision cannot unscale the gradients of 16-bit weights"
    if family == "deepspeed" and job.mixed_precision == "no" and job.dtype != "fp32":
        return "without mixed precision DeepSpeed makes 16-bit weights or their gradients fp32"
    if shards_weights and job.quant == "int8":
        return "int8 weights are integers, which cannot be sharded"
    if shards_weights and job.quant in ("gptq", "awq"):
        return (
            f"stock {job.quant} layers keep their weights in buffers, which are not sharded unless "
            "the script makes them parameters"
        )
    if family == "fsdp" and job.fsdp_version == 1 and job.mode != "full" and job.trainer == "custom":
        return "FSDP1 needs PEFT's wrap policy for adapters, which only the Trainer sets by itself"
    if family == "fsdp" and job.mode == "qlora" and job.kbit_upcast and job.fsdp_version == 1:
        return "FSDP1 cannot flatten fp32 norms together with 4-bit weights"
    if (
        job.strategy == "zero3"
        and job.mode != "full"
        and not job.reentrant
        and not has("zero3_non_reentrant_lora", job.versions)
    ):
        return "this DeepSpeed release fails on adapters with non-reentrant checkpointing"
    return None
