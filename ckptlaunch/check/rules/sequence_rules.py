"""Sharing a sequence between GPUs, by ring attention or by DeepSpeed's Ulysses, and DeepSpeed's tiling."""

from ckptlaunch.check.launch import Launch
from ckptlaunch.check.parallelism import (
    changed_loss,
    in_script,
    joined_documents,
    left_padding,
    mesh_size,
    stated,
    uses_name,
)
from ckptlaunch.check.rules.definition import Fault, Faults, rule
from ckptlaunch.check.rules.resume_rules import resumes_anywhere
from ckptlaunch.job.tasks import TASK_OF_TRL_TRAINER
from ckptlaunch.libraries.configs.settings import Setting

_OF_OTHER_TRAINERS = ("beta", "precompute_ref_log_probs", "num_generations", "max_completion_length")
_OF_METRICS = ("include_for_metrics", "batch_eval_metrics")
_USUAL_EPOCHS = 3
_BETTER = "context parallelism under FSDP2, which `ckptlaunch plan` sets up."
_USE_THE_RING = f"Use {_BETTER}"
_OR_THE_RING = f"Or use {_BETTER}"


def _ring(launch: Launch) -> int:
    return int(mesh_size(launch, "cp").value)


def _ulysses(launch: Launch) -> Setting | None:
    size = mesh_size(launch, "sp")
    return size if size.value > 1 else None


def _is_a_trainers(launch: Launch) -> bool:
    return launch.trainer != "custom" and not (launch.script and launch.script.trainer == "custom")


@rule("error", repaired_by_run=True)
def context_parallel_left_padding(launch: Launch) -> Faults:
    """Ring attention drops the attention mask, so padding on the left is silently trained on."""
    if _ring(launch) > 1 and (found := left_padding(launch)):
        setting, is_certain = found
        message = "Context parallelism drops the mask, so real tokens attend to padding on their left, with no error."
        yield Fault(setting, message, "Pad on the right.", None if is_certain else "warning")


@rule("error", repaired_by_run=True)
def context_parallel_joins_documents(launch: Launch) -> Faults:
    """`padding_free` or packing under ring attention, which knows no borders between documents."""
    for setting in joined_documents(launch) if _ring(launch) > 1 else ():
        message = (
            f"With {setting.key}, context parallelism lets documents attend to each other, with no error."
        )
        if setting.key == "packing":
            message = "TRL refuses packing under context parallelism."
        yield Fault(setting, message, "Turn it off.")


@rule("error", repaired_by_run=True, weighed_by_plan=True)
def sequence_does_not_divide(launch: Launch) -> Faults:
    """Batches whose length the ranks that share them cannot divide. A ring is balanced only at twice its size."""
    ring, ulysses = _ring(launch), _ulysses(launch)
    ranks = ulysses.value if ulysses else ring
    if ranks == 1 or not launch.knows_arguments:
        return
    best = ranks if ulysses else 2 * ranks
    setting = stated(launch, "pad_to_multiple_of")
    multiple = setting.positive or 1
    if multiple % best == 0:
        return
    message = f"A batch whose length is not a multiple of {ranks} stops or hangs the ranks that share it."
    if launch.trainer != "trl" and not setting.given:
        yield Fault(setting, message, f"Have the collator pad to a multiple of {best}.", "warning")
    elif multiple % ranks:
        yield Fault(setting, message, f"Set pad_to_multiple_of to {best}.")
    else:
        message = (
            f"At a length that is not a multiple of {best}, the last ranks of the ring do most of the work."
        )
        yield Fault(setting, message, f"Set pad_to_multiple_of to {best}.", "warning")


@rule("error", repaired_by_run=True)
def sequence_split_wrong_trainer(launch: Launch) -> Faults:
    """A shared sequence with arguments or a script of DPO, GRPO or another trainer than a supervised one."""
    if _ring(launch) == 1 and not _ulysses(launch):
        return
    others = [name for name, task in TASK_OF_TRL_TRAINER.items() if not task.is_next_token_loss]
    given = [launch.argument(name) for name in _OF_OTHER_TRAINERS if launch.argument(name).given]
    if setting := uses_name(launch, *others) or next(iter(given), None):
        message = (
            f"{setting.key} belongs to training that compares or generates whole sequences. It fails, or trains "
            "wrongly, when each rank has a part of them."
        )
        yield Fault(setting, message, "Set the cp and sp sizes in parallelism_config to 1.")


@rule("warning", repaired_by_run=True)
def context_parallel_partial_logits(launch: Launch) -> Faults:
    """Metrics, label smoothing or a loss of your own under ring attention, where each rank has part of the logits."""
    if _ring(launch) == 1:
        return
    readers = [changed_loss(launch), *(each for name in _OF_METRICS if (each := stated(launch, name)).value)]
    best_by = stated(launch, "metric_for_best_model")
    if best_by.value and not str(best_by.value).endswith("loss"):
        readers.append(best_by)
    if launch.script and "compute_metrics" in launch.script.trainer_keywords:
        readers.append(in_script(launch, "compute_metrics"))
    for setting in filter(None, readers):
        message = f"{setting.key} needs the logits, and each rank has only those of its part of a sequence."
        yield Fault(
            setting, message, "Use the model's own loss alone, and compute metrics in a run of their own."
        )


@rule("error")
def ulysses_skips_epochs(launch: Launch) -> Faults:
    """Under Ulysses every second epoch is empty, and the run ends early with no error."""
    size = _ulysses(launch)
    if size is None or not _is_a_trainers(launch):
        return
    epochs = stated(launch, "num_train_epochs")
    message = "Under Ulysses the Trainer finds every second epoch empty, and exits as if it had trained them."
    fix = f"Train for one epoch. {_OR_THE_RING}"
    if not launch.knows_arguments or (stated(launch, "max_steps").number or 0) > 0:
        yield Fault(size, message, fix, "warning")
    elif (epochs.number or _USUAL_EPOCHS) > 1:
        yield Fault(epochs, message, fix)


@rule("error")
def ulysses_cannot_resume(launch: Launch) -> Faults:
    """Under Ulysses a resume in the middle of an epoch crashes, or repeats data with `ignore_data_skip`."""
    size = _ulysses(launch)
    if size is None or not _is_a_trainers(launch):
        return
    skips = stated(launch, "ignore_data_skip")
    if stated(launch, "save_strategy").choice(("epoch",)):
        return
    outcome = "trains on the epoch's first samples again" if skips.switch else "crashes"
    message = f"Under Ulysses, a resume in the middle of an epoch {outcome}."
    if resumes := resumes_anywhere(launch):
        yield Fault(resumes, message, _USE_THE_RING, "warning" if skips.switch else None)
    elif not launch.never_saves:
        yield Fault(size, message, f"Save only at the end of an epoch. {_OR_THE_RING}", "warning")


@rule("error")
def ulysses_drops_mask(launch: Launch) -> Faults:
    """Ulysses over SDPA silently ignores sliding windows, padding on the left and borders between documents."""
    size = _ulysses(launch)
    if size is None:
        return
    if (padding_free := stated(launch, "padding_free")).switch:
        yield Fault(padding_free, "Ulysses crashes on TRL's padding-free batches.", "Turn it off.")
    if found := left_padding(launch):
        message = "Ulysses drops the mask, so real tokens attend to padding on their left, with no error."
        yield Fault(found[0], message, "Pad on the right.", None if found[1] else "warning")
    if "flash" in str(launch.option("parallelism_config_sp_attn_implementation").value):
        return
    fix = "Use FlashAttention, in the model and in parallelism_config_sp_attn_implementation."
    if launch.shape and any(attention.window for attention in launch.shape.attentions):
        yield Fault(size, f"Ulysses over SDPA ignores the sliding window of {launch.shape.model_type}.", fix)
    for setting in joined_documents(launch):
        if setting.key != "padding_free":
            yield Fault(setting, "Ulysses over SDPA lets the documents of a row attend to each other.", fix)


@rule("warning")
def ulysses_changes_the_loss(launch: Launch) -> Faults:
    """With accumulation under Ulysses, the loss is a mean of each pass's mean, and not of the step's tokens."""
    passes = stated(launch, "gradient_accumulation_steps")
    if _ulysses(launch) and (passes.positive or 1) > 1:
        message = "Under Ulysses each pass counts equally, so the tokens of short samples weigh more."
        yield Fault(passes, message, f"Do not accumulate. {_OR_THE_RING}")


@rule("error")
def ulysses_refused(launch: Launch) -> Faults:
    """Ulysses without DeepSpeed, with heads or ranks that do not divide, another attention, or a changed loss."""
    size = _ulysses(launch)
    if size is None:
        return
    if launch.distributed_type not in (None, "DEEPSPEED") and not launch.names_deepspeed_file:
        yield Fault(size, "Ulysses is part of DeepSpeed, which this launch does not use.", _USE_THE_RING)
    replicas = mesh_size(launch, "dp_replicate").value * mesh_size(launch, "dp_shard").value
    if launch.gpus and replicas * size.value != launch.gpus:
        message = (
            f"DeepSpeed's batch check fails, as sp {size.value} × dp {replicas} is not {launch.gpus} ranks."
        )
        yield Fault(size, message, "Set parallelism_config_dp_replicate_size to the ranks ÷ the sp size.")
    for heads in {attention.heads for attention in launch.shape.attentions} if launch.shape else ():
        if heads.queries % size.value or (heads.keys % size.value and size.value % heads.keys):
            message = f"Ulysses cannot spread {heads.queries} heads and {heads.keys} key heads over {size.value} ranks."
            yield Fault(size, message, "Use a size that divides the heads.")
    yield from _mismatched_attention(launch)
    loss_type = stated(launch, "loss_type")
    changed = loss_type if loss_type.choice(("dft",)) else changed_loss(launch)
    if changed and launch.trainer == "trl":
        yield Fault(changed, f"TRL refuses this {changed.key} under Ulysses.", "Use the model's own loss.")


def _mismatched_attention(launch: Launch) -> Faults:
    of_ulysses = launch.option("parallelism_config_sp_attn_implementation")
    of_the_model = stated(launch, "attn_implementation")
    if eager := next((each for each in (of_ulysses, of_the_model) if each.value == "eager"), None):
        yield Fault(eager, "Ulysses refuses eager attention.", "Use sdpa or FlashAttention.")
    elif of_ulysses.value and of_the_model.value and of_ulysses.value != of_the_model.value:
        message = f"Ulysses is set up for {of_ulysses.value}, and the model uses {of_the_model.value}."
        yield Fault(of_ulysses, message, "Make the two equal.")


@rule("warning")
def ulysses_evaluates_whole(launch: Launch) -> Faults:
    """Under Ulysses, evaluation runs whole sequences on each rank, and can be what runs out of memory."""
    if _ulysses(launch) and launch.evaluates:
        message = "Evaluation does not share sequences, so each rank holds all of one with its logits."
        yield Fault(
            launch.argument("eval_strategy", "do_eval"),
            message,
            "Evaluate on shorter samples, or not at all.",
        )


@rule("error")
def deepspeed_tiling(launch: Launch) -> Faults:
    """A script with DeepSpeed's `TiledMLP` under DDP, or with `TiledFusedLogitsLoss`, whose gradient misses scaling."""
    if launch.is_ddp and (setting := uses_name(launch, "TiledMLP")):
        message = "TiledMLP runs backward once for each tile, which DDP refuses."
        yield Fault(setting, message, "Use FSDP2 or ZeRO-3, or leave tiling to `ckptlaunch run --mlp-tiles`.")
    if setting := uses_name(launch, "TiledFusedLogitsLoss"):
        message = (
            "TiledFusedLogitsLoss makes the head's gradient in forward, so it misses any later scaling of the loss, "
            "as for accumulation or fp16."
        )
        yield Fault(setting, message, "Use TRL's chunked loss, or `ckptlaunch run --loss fused`.", "warning")
