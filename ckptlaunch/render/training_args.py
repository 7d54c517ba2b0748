"""The training arguments that belong with a plan, in the names of its library versions."""

from typing import Any, NamedTuple

from ckptlaunch.estimate.legacy import PEFT_DEFAULT_TARGETS, checkpointed_layers, loss_is_liger
from ckptlaunch.libraries.arguments import argument_value, checkpointing_argument
from ckptlaunch.libraries.versions import has
from ckptlaunch.planning.plan import Plan


class Argument(NamedTuple):
    name: str
    value: Any
    reason: str


def training_arguments(plan: Plan) -> list[Argument]:
    """For a hand-written loop, which parses none, there are none."""
    job = plan.job
    if job.trainer == "custom":
        return []
    checkpointing, name = job.activation_checkpointing != "none", checkpointing_argument(job)
    arguments = [
        Argument("per_device_train_batch_size", job.micro_batch, plan.reasons["micro_batch"]),
        Argument("gradient_accumulation_steps", job.grad_accum, plan.reasons["grad_accum"]),
        Argument("bf16", job.mixed_precision == "bf16", "the Trainer's own switch beats accelerate's"),
        Argument("fp16", job.mixed_precision == "fp16", "likewise"),
        Argument("optim", job.optimizer, "the optimizer whose state the plan counts"),
        Argument(name, checkpointing, plan.reasons["activation_checkpointing"]),
    ]
    if checkpointing:
        arguments.append(
            Argument(
                f"{name}_kwargs",
                _checkpointing_options(plan),
                "left unsaid, use_reentrant turns true beside other options",
            )
        )
    if job.eval_batch:
        arguments.append(
            Argument("per_device_eval_batch_size", job.eval_batch, "the default of 8 may not fit")
        )
    if job.strategy == "ddp":
        unused = plan.shape is None or not plan.shape.uses_every_weight
        why = (
            "some weights may get no gradient"
            if unused
            else "every trained weight is used, and the search for others costs time"
        )
        arguments.append(Argument("ddp_find_unused_parameters", unused, why))
    if job.sync_each_batch or (job.backend == "fsdp" and job.grad_accum > 1):
        config = {"gradient_accumulation_kwargs": {"sync_each_batch": job.sync_each_batch}}
        why = (
            "gradients are reduced on every pass, so no rank holds them whole"
            if job.sync_each_batch
            else "gradients are reduced once a step; the plan counts them whole in between"
        )
        arguments.append(Argument("accelerator_config", config, why))
    if loss_is_liger(job):
        arguments.append(Argument("use_liger_kernel", True, "the fused loss; needs the liger-kernel package"))
    return arguments + (_trl_arguments(plan) if job.trainer == "trl" else [])


def _checkpointing_options(plan: Plan) -> dict[str, Any]:
    job = plan.job
    options: dict[str, Any] = {"use_reentrant": job.reentrant}
    if "activations" in job.offload and has("checkpoint_offload", job.versions):
        options["offload"] = True
    if plan.shape and has("checkpoint_every_n_layers", job.versions):
        # The widest spacing that still checkpoints as many layers as the plan.
        spacing = len(plan.shape.blocks) // checkpointed_layers(job, plan.shape)
        options |= {"every_n_layers": spacing} if spacing > 1 else {}
    return options


def _trl_arguments(plan: Plan) -> list[Argument]:
    job = plan.job
    dtype = argument_value("dtype", job.dtype)
    arguments = [
        Argument("max_length", job.seq_len, "the longest sample that the plan counts"),
        Argument("dtype", dtype, "TRL loads float32 unless told"),
    ]
    if job.attention != "sdpa":
        arguments.append(
            Argument(
                "attn_implementation",
                argument_value("attention", job.attention),
                "the kernel that the plan counts",
            )
        )
    if job.mode != "full":
        adapters: dict[str, Any] = {
            "use_peft": True,
            "lora_r": job.lora_rank,
            "lora_alpha": job.lora_alpha,
            "lora_dropout": job.lora_dropout,
        }
        if job.lora_targets != (PEFT_DEFAULT_TARGETS,):
            adapters["lora_target_modules"] = list(job.lora_targets)
        if job.lora_modules_to_save:
            adapters["lora_modules_to_save"] = list(job.lora_modules_to_save)
        arguments += [Argument(name, value, "the job's adapters") for name, value in adapters.items()]
    if plan.shape is None or plan.shape.quantization is None:
        if job.quant == "int8":
            arguments.append(Argument("load_in_8bit", True, "the job's quantisation"))
        elif job.quant in ("nf4", "fp4"):
            quantisation = {
                "load_in_4bit": True,
                "bnb_4bit_quant_type": job.quant,
                "use_bnb_nested_quant": job.double_quant,
            }
            arguments += [
                Argument(name, value, "the job's quantisation") for name, value in quantisation.items()
            ]
            arguments.append(
                Argument("bnb_4bit_quant_storage", dtype, "weights packed into integers are not sharded")
            )
    return arguments


def script_must_set(plan: Plan) -> list[str]:
    """What no file or flag reaches, for a script that is launched without `ckptlaunch run`."""
    job, lines = plan.job, []
    dtype = argument_value("dtype", job.dtype)
    if job.trainer == "custom":
        lines += loop_must_set(plan)
        lines += [f"activation checkpointing: {job.activation_checkpointing}, non-reentrant"]
    if job.trainer != "trl":
        lines.append(f"from_pretrained(dtype=torch.{dtype}), and samples of at most {job.seq_len} tokens")
        if job.mode != "full":
            lines.append(f"LoRA of rank {job.lora_rank} on {', '.join(job.lora_targets)}")
        if job.quant in ("nf4", "fp4"):
            lines.append(
                f"{job.quant} weights with bnb_4bit_quant_storage=torch.{dtype}, or they are not sharded"
            )
    return lines


def loop_must_set(plan: Plan) -> list[str]:
    """What stays in a hand-written loop's own hands, even under `ckptlaunch run`."""
    job = plan.job
    lines = [
        f"a batch of {job.micro_batch} a rank, {job.grad_accum} pass(es) a step, and the optimizer {job.optimizer}"
    ]
    if job.loss == "fused":
        lines.append("a fused loss, such as Liger's")
    if job.backend == "fsdp" or job.strategy == "zero3":
        lines.append("saving through accelerator.get_state_dict(model), which gathers the shards")
    if job.backend == "deepspeed":
        clipping = job.deepspeed.get("gradient_clipping", "off")
        lines.append(
            f"clipping through the job's deepspeed.gradient_clipping (now {clipping}), as DeepSpeed ignores the loop's"
        )
    return lines
