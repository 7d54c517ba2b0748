"""Fill in what a job leaves out about its training."""

import os
from copy import deepcopy
from typing import Any

from ckptlaunch.common.errors import InputError
from ckptlaunch.estimate.margin import ALLOCATOR_SLACK
from ckptlaunch.hardware.gpus import Gpu
from ckptlaunch.job.choices import ALL_LINEAR
from ckptlaunch.job.origin import Origin
from ckptlaunch.job.tasks import CLASSIFICATION, DISTILLATION, SUPERVISED, task_named
from ckptlaunch.libraries import versions
from ckptlaunch.libraries.optimizers import find_optimizer
from ckptlaunch.libraries.trainer_table import default_optimizer
from ckptlaunch.libraries.variables import expandable_segments
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.planning.draft import Draft
from ckptlaunch.planning.generation_defaults import fill_generation
from ckptlaunch.planning.kernel_choice import fill_kernels_and_loss
from ckptlaunch.planning.rules.job_rule import ModeNotAllowedError

_HEADROOM = 0.05
# Fixed segments fragment as lengths vary, by an amount that nothing predicts. Their slack is allowed for twice.
HEADROOM_WITH_FIXED_SEGMENTS = round(_HEADROOM + ALLOCATOR_SLACK, 2)
_CONSTANTS: dict[str, Any] = {
    "revision": "main",
    "seq_len": 2048,
    "epochs": 1,
    "attention": "sdpa",
    "trainer": "transformers",
    "uses_accelerate": True,
    "keep_logits": False,
    "lora_rank": 16,
    "lora_alpha": 32,
    "lora_targets": ALL_LINEAR,
    "lora_dropout": 0.05,
    "lora_modules_to_save": (),
    "lora_dora": False,
    "images": 0,
    "reward_models": (),
    "vllm": "none",
    "compile": False,
    "kbit_upcast": False,
    "extra_memory": 0,
    "extra_resident": 0,
    "understood": (),
    "trust_remote_code": False,
    "reentrant": False,
    "offload_overlap": True,
    "ddp_bucket_view": False,
    "accelerate": {},
    "deepspeed": {},
    "env": {},
    "required_env": (),
    "slurm": {"setup": [], "options": {}},
}


def fill_constants(draft: Draft) -> None:
    """Fills in the defaults that depend on nothing else in the job."""
    for key, value in deepcopy(_CONSTANTS).items():
        draft.default(key, value)
    in_use = versions.in_use(draft["versions"] or {})
    draft.set("versions", in_use, draft.origins.get("versions", Origin.MACHINE))


def usual_fsdp_version(draft: Draft) -> int:
    """2, unless the optimizer is bitsandbytes', which cannot step FSDP2's tensors."""
    is_bitsandbytes = draft["optimizer"] and find_optimizer(draft["optimizer"]).library == "bitsandbytes"
    return 1 if is_bitsandbytes else 2


def fill_training(draft: Draft, shape: ModelShape | None, gpu: Gpu, *, has_script: bool) -> None:
    """Fills in the defaults that depend on the model, the GPU or other keys."""
    _fill_task(draft, shape, has_script=has_script)
    _fill_trainer(draft)
    fill_generation(draft)
    _fill_mode(draft, shape)
    draft.default("train_vision", draft["mode"] == "full")
    _fill_precision(draft, gpu)
    _fill_adapter_dtype(draft, gpu)
    draft.default("optimizer", default_optimizer(draft["versions"]))
    draft.default("fsdp_version", usual_fsdp_version(draft))
    fill_kernels_and_loss(draft, gpu)
    _fill_headroom(draft, gpu)


def _fill_task(draft: Draft, shape: ModelShape | None, *, has_script: bool) -> None:
    """A checkpoint with a scoring head says what the job is, unless a script may load it as something else."""
    labels = shape.stored_labels if shape else None
    if labels and not (has_script or draft["task"] or draft["teacher"]):
        draft.default("task", CLASSIFICATION.name)
        draft.notes.append(f"task: {CLASSIFICATION.name}, as the checkpoint has a head of {labels} labels.")
    draft.default("task", DISTILLATION.name if draft["teacher"] else SUPERVISED.name)
    if labels and task_named(draft["task"]).usual_labels:
        draft.default("labels", labels)


def _fill_trainer(draft: Draft) -> None:
    """A plain Trainer can neither generate nor do KTO."""
    task = task_named(draft["task"])
    generates = task.usual_generations or (task.can_generate and draft["completion_len"])
    if draft.origins["trainer"] is Origin.DEFAULT and (generates or task.scores_mismatched_pairs):
        draft.set("trainer", "trl", Origin.DEFAULT)


def _fill_adapter_dtype(draft: Draft, gpu: Gpu) -> None:
    """PEFT makes adapters fp32, so a job without master weights needs them cast."""
    if draft["mode"] != "full" and draft["master_weights"] is False:
        is_fp16 = "fp16" in (draft["dtype"], draft["mixed_precision"]) or not gpu.has_bf16
        draft.default("adapter_dtype", "fp16" if is_fp16 else "bf16")


def _fill_headroom(draft: Draft, gpu: Gpu) -> None:
    if draft["headroom"] is not None:
        return
    are_fixed = draft["vllm_sleep"] or expandable_segments({**os.environ, **draft["env"]}) is False
    if gpu.is_cpu or not are_fixed:
        draft.default("headroom", _HEADROOM)
        return
    draft.default("headroom", HEADROOM_WITH_FIXED_SEGMENTS)
    draft.notes.append(f"headroom: {draft['headroom']}, as the allocator has no expandable segments.")


def _fill_mode(draft: Draft, shape: ModelShape | None) -> None:
    stored = shape.quantization if shape else None
    if stored and stored.stays_packed:
        _take_quantised_checkpoint(draft, stored.method)
        draft.default("double_quant", stored.double)
    draft.default("mode", "qlora" if draft["quant"] else "lora")
    draft.default("double_quant", True)
    if draft["mode"] == "qlora":
        draft.default("quant", "nf4")
        return
    if draft["quant"] is not None:
        draft.notes.append(f"quant: {draft['quant']} applies to mode qlora only.")
    draft.set("quant", None, Origin.DEFAULT)


def _take_quantised_checkpoint(draft: Draft, method: str) -> None:
    model = draft["model"]
    if draft["mode"] == "full":
        raise ModeNotAllowedError(
            f"{model} is a {method} checkpoint, whose weights cannot be trained. Use --mode qlora."
        )
    if draft["quant"] not in (None, method):
        raise InputError(f"quant is {draft['quant']}, but {model} is a {method} checkpoint. Leave quant out.")
    if draft["mode"] == "lora":
        draft.set("mode", "qlora", draft.origins["mode"])
        draft.notes.append(f"mode: lora → qlora, as the checkpoint is already quantised with {method}.")
    draft.default("quant", method)


def _fill_precision(draft: Draft, gpu: Gpu) -> None:
    is_trls_default = (
        draft["mixed_precision"] == "bf16" and draft.origins["mixed_precision"] is Origin.SCRIPT_DEFAULT
    )
    if is_trls_default and not gpu.has_bf16:
        draft.set("mixed_precision", "fp16", Origin.PLANNER)
        draft.notes.append(
            f"mixed_precision: bf16 → fp16, as TRL's default needs hardware that the {gpu.name} lacks."
        )
    half = "fp16" if draft["dtype"] == "fp16" or not gpu.has_bf16 else "bf16"
    draft.default("mixed_precision", "no" if gpu.is_cpu else half)
