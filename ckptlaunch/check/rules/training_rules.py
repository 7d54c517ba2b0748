"""Precision, device maps and checkpointing options that do not go with the model or the launch."""

from ckptlaunch.check.launch import Launch
from ckptlaunch.check.rules.definition import Fault, Faults, rule
from ckptlaunch.common.errors import shown

_TIED_MODULES = ("lm_head", "embed_tokens", "wte")
_SPREADING_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")


@rule("warning", weighed_by_plan=True, repaired_by_run=True)
def fp16_overflow(launch: Launch) -> Faults:
    """fp16 on a card that has bf16. Models trained in bf16 can overflow."""
    shape = launch.shape
    # The families with LayerNorm are older than bf16 training.
    was_trained_in_bf16 = shape is not None and (
        shape.stored_dtype == "bf16" if shape.is_traced else not shape.uses_layer_norm
    )
    if shape and shape.overflows_in_fp16:
        return  # model-overflows-fp16 says so with more certainty
    may_have_bf16 = launch.gpu is None or launch.gpu.has_bf16
    if launch.precision.value == "fp16" and was_trained_in_bf16 and may_have_bf16:
        message = (
            "A model that was trained in bf16 can overflow fp16: steps are skipped, and the run may "
            "stop hours in."
        )
        yield Fault(launch.precision, message, "Use bf16.")


@rule("error", repaired_by_run=True)
def device_map_under_launcher(launch: Launch) -> Faults:
    """`device_map` under ZeRO-3, or `auto` with several processes."""
    setting = launch.argument("device_map")
    if not setting.given and launch.fsdp:  # under DDP and DeepSpeed, TRL clears its own
        setting = launch.nested("model_init_kwargs").at("device_map")
    every_rank_spreads = setting.value in _SPREADING_MAPS and (launch.gpus or 1) > 1
    if setting.value and (launch.stage == 3 or every_rank_spreads):
        message = (
            f"A model loaded with device_map {shown(setting.value)} cannot be trained by several processes."
        )
        yield Fault(setting, message, "Delete it: each rank places its own copy or shard.")


@rule("error", repaired_by_run=True)
def reentrant_checkpoint_ddp(launch: Launch) -> Faults:
    """Reentrant checkpointing while DDP searches for unused weights, as it does by default with adapters."""
    search = launch.argument("ddp_find_unused_parameters")
    searches = search.switch if search.given else launch.has_adapters
    if launch.is_ddp and launch.is_reentrant and searches:
        yield Fault(
            search if search.given else launch.checkpointing,
            'Reentrant checkpointing under DDP\'s search for unused weights fails with "marked ready twice".',
            "Set use_reentrant to false in the checkpointing kwargs, and ddp_find_unused_parameters to false.",
        )


@rule("warning", repaired_by_run=True)
def reentrant_by_accident(launch: Launch) -> Faults:
    """Checkpointing kwargs that leave `use_reentrant` out turn it on."""
    options = launch.checkpointing_options
    if launch.is_reentrant and options.data and not options.at("use_reentrant").given:
        message = "Beside any other option of torch's, use_reentrant falls back to true."
        yield Fault(options.at("use_reentrant"), message, "Add use_reentrant: false.")


@rule("warning", repaired_by_run=True, weighed_by_plan=True)
def reentrant_frozen_inputs(launch: Launch) -> Faults:
    """On transformers 4, reentrant checkpointing gives adapters no gradient."""
    is_old_release = not launch.has("checkpointing_reaches_frozen_inputs")
    sees_to_it = launch.trainer == "trl" or launch.recipe
    if is_old_release and launch.is_reentrant and launch.has_adapters and not sees_to_it:
        message = "The adapters get no gradient, unless the script calls enable_input_require_grads()."
        yield Fault(launch.checkpointing, message, "Set use_reentrant to false in the checkpointing kwargs.")


@rule("warning")
def adapter_on_tied_weights(launch: Launch) -> Faults:
    """Adapters on the head or the embeddings of a model that ties them. Merging one changes both."""
    targets = launch.argument_keys.get("lora_targets", ())
    tied = [name for name in targets if name in _TIED_MODULES]
    if tied and launch.has_adapters and launch.shape and launch.shape.tied:
        message = (
            f"{launch.shape.name} ties its head to its embeddings. Merging the adapter on {tied[0]} changes "
            "both, so the merged model is not the one that was trained."
        )
        fix = f"Leave {' and '.join(tied)} out of the targets, or untie the two before you merge."
        yield Fault(launch.argument("lora_target_modules"), message, fix)
