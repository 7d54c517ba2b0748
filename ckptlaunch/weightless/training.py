"""Train a job's real model for a few steps, under accelerate, on any kind of tensor.

Uses private names. Tested on accelerate 1.16 and transformers 5.27.
"""

import contextlib
import json
import os
from collections.abc import Callable
from typing import Any

import torch
from accelerate import Accelerator, DeepSpeedPlugin, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import DistributedDataParallelKwargs

from ckptlaunch.estimate.legacy import checkpointed_layers, sequences_per_sample, widths_for
from ckptlaunch.job import Job
from ckptlaunch.libraries.configs import FSDP1_STRATEGIES
from ckptlaunch.planning.plan import Plan
from ckptlaunch.render.plan_files import render_files
from ckptlaunch.runtime.adapters import lora_config
from ckptlaunch.runtime.blocks import find_blocks
from ckptlaunch.runtime.checkpointing import checkpoint_blocks
from ckptlaunch.runtime.loading import quantisation_config
from ckptlaunch.runtime.observe import DTYPES


def quantised(job: Job, model: Any) -> Any:
    """A real model, loaded again through bitsandbytes."""
    quantisation = quantisation_config(job)
    quantisation.bnb_4bit_quant_storage = DTYPES[job.dtype]
    weights = {"config": model.config, "state_dict": model.state_dict(), "dtype": DTYPES[job.dtype]}
    return type(model).from_pretrained(None, quantization_config=quantisation, **weights)


def adapted(job: Job, model: Any) -> Any:
    if job.mode == "full":
        return model
    import peft

    if job.mode == "qlora" and job.kbit_upcast:
        model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    return peft.get_peft_model(
        model, lora_config(job, model), autocast_adapter_dtype=widths_for(job).trained == 4
    )


def checkpoint(plan: Plan, model: Any) -> None:
    assert plan.shape is not None
    layers = checkpointed_layers(plan.job, plan.shape)
    if layers and plan.job.reentrant:
        model.gradient_checkpointing_enable({"use_reentrant": True})
    elif layers:
        checkpoint_blocks(find_blocks(model)[:layers])


def make_optimizer(job: Job, model: Any) -> torch.optim.Optimizer:
    from transformers import Trainer
    from transformers.training_args import OptimizerNames

    class Settings:
        """The fields that the Trainer reads, without the devices that TrainingArguments would set up."""

        optim, optim_args = OptimizerNames(job.optimizer), None
        learning_rate, adam_beta1, adam_beta2, adam_epsilon, weight_decay = 1e-5, 0.9, 0.999, 1e-8, 0.0

    kind, options = Trainer.get_optimizer_cls_and_kwargs(Settings)
    optimizer: torch.optim.Optimizer = kind([p for p in model.parameters() if p.requires_grad], **options)
    return optimizer


def accelerator_for(plan: Plan) -> Any:
    """Set up as the rendered files would, for a process whose group exists already."""
    job = plan.job
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    os.environ.pop("ACCELERATE_USE_FSDP", None)  # left behind by the last job's plugin
    options: dict[str, Any] = {
        "mixed_precision": job.mixed_precision,
        "gradient_accumulation_steps": job.grad_accum,
    }
    if job.backend == "fsdp":
        sharding = {"reshard_after_forward": job.strategy != "fsdp-grad-op"}
        sharding1 = {
            "sharding_strategy": FSDP1_STRATEGIES[job.strategy],
            "backward_prefetch": "BACKWARD_PRE",
            "use_orig_params": job.mode == "full",
        }
        options["fsdp_plugin"] = FullyShardedDataParallelPlugin(
            fsdp_version=job.fsdp_version,
            auto_wrap_policy="transformer_based_wrap",
            cpu_ram_efficient_loading=False,
            **(sharding if job.fsdp_version == 2 else sharding1),
        )
    elif job.backend == "deepspeed":
        config = json.loads(render_files(plan)["deepspeed.json"]) | {
            "train_micro_batch_size_per_gpu": job.micro_batch
        }
        options["deepspeed_plugin"] = DeepSpeedPlugin(hf_ds_config=config)
    return Accelerator(
        kwargs_handlers=[DistributedDataParallelKwargs(gradient_as_bucket_view=job.ddp_bucket_view)],
        **options,
    )


def batch_for(job: Job) -> dict[str, Any]:
    ids = torch.zeros(job.micro_batch * sequences_per_sample(job), job.seq_len, dtype=torch.long)
    batch = {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids, dtype=torch.bool) if job.padded else None,
    }
    return batch if job.task in ("reward", "distill") else batch | {"labels": ids.clone()}


def autocast(job: Job) -> Any:
    enabled = job.mixed_precision != "no" and job.backend is None
    return torch.autocast("cpu", DTYPES[job.mixed_precision]) if enabled else contextlib.nullcontext()


def train_step(
    job: Job, accelerator: Any, model: Any, optimizer: Any, forward: Callable[[], Any], held: list[Any]
) -> None:
    """One optimizer step, in the Trainer's order. `held` is the loop's variable for the model's output."""
    for index in range(job.grad_accum):
        last = index == job.grad_accum - 1
        skips_sync = accelerator is not None and not (
            last or job.sync_each_batch or job.backend == "deepspeed"
        )
        with accelerator.no_sync(model) if skips_sync else contextlib.nullcontext():
            held[:] = forward()
            loss = held[0]
            held[:] = held[1:] if job.keep_logits else []
            if job.backend == "deepspeed":
                accelerator.gradient_state._set_sync_gradients(last)
                accelerator.backward(loss)  # which also steps
            else:
                loss.backward()
            del loss
    optimizer.step()
    optimizer.zero_grad()
