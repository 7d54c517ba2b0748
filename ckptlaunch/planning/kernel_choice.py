"""Settle which kernels take the place of the model's layers, and the loss, since Liger brings both."""

import os
from collections.abc import Mapping

from ckptlaunch.common.errors import InputError
from ckptlaunch.estimate.liger import liger_layers_of
from ckptlaunch.hardware.gpus import Gpu
from ckptlaunch.job.choices import Kernels
from ckptlaunch.job.origin import Origin
from ckptlaunch.job.tasks import task_named
from ckptlaunch.libraries import versions
from ckptlaunch.libraries.variables import hub_kernels_turned_off_by
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.planning.draft import Draft
from ckptlaunch.spec import Spec
from ckptlaunch.spec.training import takes_chunked_loss

UNUSABLE_HERE = "hub kernels cannot be used here"


def fill_kernels_and_loss(draft: Draft, gpu: Gpu) -> None:
    """Leaves the loss open where the trainer's own is plain, since the search may then fuse it."""
    task = task_named(draft["task"])
    trl_fuses = draft["trainer"] == "trl" and versions.has("trl_fused_head", draft["versions"])
    if task.has_fused_loss and (trl_fuses or draft["kernels"] == "liger"):
        draft.default("loss", "fused")
    is_ligers = draft["loss"] == "fused" and draft.origins["loss"].is_scripts_own
    run_fuses = takes_chunked_loss(draft["trainer"], task, draft["versions"]) and not is_ligers
    # A hand-written loop may take a fused loss from anywhere.
    if draft["loss"] == "fused" and not (trl_fuses or run_fuses or draft["trainer"] == "custom"):
        _pair_ligers_loss_with_its_layers(draft)

    why_not_hub = _why_not_hub(draft, gpu)
    is_default = versions.has("hub_kernels_by_default", draft["versions"])
    draft.default("kernels", "hub" if is_default and not why_not_hub else "none")
    if draft["kernels"] == "hub" and why_not_hub:
        _overrule(draft, "none", Origin.MACHINE, why_not_hub)


def _pair_ligers_loss_with_its_layers(draft: Draft) -> None:
    """The Trainer has one switch for both."""
    draft.default("kernels", "liger")
    if draft["kernels"] == "liger":
        return
    if draft.origins["kernels"] is Origin.FLAG and draft.origins["loss"].is_scripts_own:
        draft.set("loss", "plain", Origin.DEFAULT)
        draft.notes.append("loss: fused → plain, as the script's fused loss came with Liger's kernels.")
    else:
        _overrule(draft, "liger", Origin.DEFAULT, "this trainer's fused loss comes with Liger's layers")


def _why_not_hub(draft: Draft, gpu: Gpu) -> str | None:
    if gpu.is_cpu:
        return "CPU ranks have no hub kernels"
    if variable := hub_kernels_turned_off_by({**os.environ, **draft["env"]}):
        return f"{variable} turns hub kernels off"
    return None


def _overrule(draft: Draft, kernels: Kernels, origin: Origin, why: str) -> None:
    if draft.origins["kernels"] is Origin.FLAG:
        raise InputError(
            f"kernels is {draft['kernels']}, but {why}. Use --kernels {kernels}, or change that."
        )
    draft.notes.append(f"kernels: {draft['kernels']} → {kernels}, as {why}.")
    draft.set("kernels", kernels, origin)


def kernels_reason(
    spec: Spec, shape: ModelShape | None, origins: Mapping[str, Origin], set_by: str
) -> str | None:
    """The plan's line about them, or None where nothing would have brought any."""
    training = spec.training
    is_default = origins["kernels"] is Origin.DEFAULT
    if training.kernels == "liger":
        why = "they come with the fused loss" if is_default else set_by
        is_counted = shape is None or any(liger_layers_of(training, shape.model_type))
        return why if is_counted else f"{why}; counted as plain layers"
    if training.kernels == "hub":
        why = "transformers' default" if is_default else set_by
        doubt = spec.hub_kernels_in_doubt
        return f"{why}; counted as plain layers, since {doubt}" if doubt else why
    if spec.machine.on_cpu or (is_default and not training.has("hub_kernels_by_default")):
        return None
    if is_default:
        return "the environment turns hub kernels off"
    return UNUSABLE_HERE if origins["kernels"] is Origin.MACHINE else set_by
