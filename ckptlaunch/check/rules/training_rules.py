"""Precision, checkpointing, quantisation and optimizers that do not go with the strategy or the card."""

from ckptlaunch.check.launch import Launch
from ckptlaunch.check.pinned_job import uses_cpu_adam
from ckptlaunch.check.rules.definition import Fault, Faults, rule
from ckptlaunch.common.errors import shown
from ckptlaunch.libraries.arguments import SHORT_DTYPES
from ckptlaunch.libraries.optimizers import OPTIMIZERS

_SPREADING_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")


@rule("error", weighed_by_plan=True)
def needs_newer_gpu(launch: Launch) -> Faults:
    """bf16, TF32 or FlashAttention on a card older than Ampere."""
    if (gpu := launch.gpu) is None or gpu.has_bf16:
        return
    if launch.precision.value == "bf16":
        message = f"The {gpu.name} has no bf16 hardware. The run starts all the same, on slow emulation."
        yield Fault(launch.precision, message, "Use fp16, with fp32 trainable weights.", "warning")
    if (tf32 := launch.argument("tf32")).switch:
        yield Fault(tf32, f"The Trainer refuses tf32 on the {gpu.name}.", "Delete it.")
    if launch.fact("attention") == "flash":
        setting = launch.argument("attn_implementation", "use_flash_attn")
        yield Fault(setting, f"FlashAttention does not run on the {gpu.name}.", "Use sdpa.")


@rule("warning", weighed_by_plan=True, repaired_by_run=True)
def fp16_overflow(launch: Launch) -> Faults:
    """fp16 on a card that has bf16. Models trained in bf16 can overflow."""
    # The families with LayerNorm are older than bf16 training.
    if (
        launch.precision.value == "fp16"
        and launch.shape
        and not launch.shape.is_traced
        and not launch.shape.uses_layer_norm
        and (launch.gpu is None or launch.gpu.has_bf16)
    ):
        message = (
            "A model that was trained in bf16 can overflow fp16: steps are skipped, and the run may "
            "stop hours in."
        )
        yield Fault(launch.precision, message, "Use bf16.")


@rule("error")
def fp16_trainable_weights(launch: Launch) -> Faults:
    """fp16 mixed precision with trainable weights loaded as float16, outside FSDP and DeepSpeed."""
    if launch.precision.value != "fp16" or launch.fact("dtype") != "fp16" or launch.fsdp or launch.deepspeed:
        return
    if not launch.has_adapters and not launch.names_deepspeed_file:
        message = "The first step fails, as the gradients of float16 weights cannot be unscaled."
        yield Fault(launch.argument("dtype", "torch_dtype", "fp16"), message, "Load the weights as float32.")


@rule("warning", repaired_by_run=True)
def hidden_fp32_weights(launch: Launch) -> Faults:
    """TRL loads float32 weights unless `dtype` is set."""
    named = (
        launch.argument("dtype", "torch_dtype").given or launch.nested("model_init_kwargs").at("dtype").given
    )
    if launch.trainer == "trl" and launch.has_adapters and not (named or launch.fact("dtype")):
        message = "TRL loads the frozen weights as float32 unless told, which doubles their memory."
        yield Fault(launch.argument("dtype"), message, "Set dtype to bfloat16.")


@rule("error", repaired_by_run=True)
def device_map_under_launcher(launch: Launch) -> Faults:
    """`device_map` under ZeRO-3, or `auto` with several processes."""
    setting = launch.argument("device_map")
    if not setting.given and launch.fsdp:  # under DDP and DeepSpeed, TRL clears its own
        setting = launch.nested("model_init_kwargs").at("device_map")
    if setting.value and (launch.stage == 3 or (setting.value in _SPREADING_MAPS and (launch.gpus or 1) > 1)):
        message = (
            f"A model loaded with device_map {shown(setting.value)} cannot be trained by several processes."
        )
        yield Fault(setting, message, "Delete it: each rank places its own copy or shard.")


@rule("error", repaired_by_run=True)
def reentrant_checkpoint_ddp(launch: Launch) -> Faults:
    """Reentrant checkpointing while DDP searches for unused weights, as it does by default with adapters."""
    search = launch.argument("ddp_find_unused_parameters")
    if launch.is_ddp and launch.is_reentrant and (search.switch if search.given else launch.has_adapters):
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
    old = not launch.has("checkpointing_reaches_frozen_inputs")
    if old and launch.is_reentrant and launch.has_adapters and launch.trainer != "trl":
        message = "The adapters get no gradient, unless the script calls enable_input_require_grads()."
        yield Fault(launch.checkpointing, message, "Set use_reentrant to false in the checkpointing kwargs.")


@rule("error", repaired_by_run=True)
def peft_zero3_checkpoint_mode(launch: Launch) -> Faults:
    """Before DeepSpeed 0.19.3, adapters under ZeRO-3 need reentrant checkpointing."""
    affected = launch.stage == 3 and launch.has_adapters and launch.trainer != "trl"  # TRL switches by itself
    if (
        affected
        and launch.checkpointing.value
        and not launch.is_reentrant
        and not launch.has("zero3_non_reentrant_lora")
    ):
        message = f"DeepSpeed {launch.versions['deepspeed']} fails in backward with a CheckpointError."
        yield Fault(launch.checkpointing, message, "Upgrade DeepSpeed, or set use_reentrant to true.")


@rule("error", repaired_by_run=True)
def qlora_integer_storage(launch: Launch) -> Faults:
    """Quantised weights stored as integers, which FSDP1 refuses and FSDP2 and ZeRO-3 leave whole."""
    if not (launch.fsdp or launch.stage == 3) or launch.fact("mode") != "qlora":
        return
    storage = launch.argument("bnb_4bit_quant_storage", "bnb_4bit_quant_storage_dtype")
    switch, fsdp1 = launch.argument("load_in_4bit", "load_in_8bit"), launch.fsdp and launch.fsdp.version == 1
    outcome = "FSDP1 refuses them" if fsdp1 else "they are not sharded"
    fix = "Set bnb_4bit_quant_storage to the model's dtype, such as bfloat16."
    if launch.fact("quant") == "int8":
        yield Fault(
            switch, f"8-bit weights are integers, so {outcome}.", "Use 4 bits.", None if fsdp1 else "warning"
        )
    elif str(storage.value) not in SHORT_DTYPES and (storage.given or switch.switch):
        message = f"4-bit weights are packed into integers unless told otherwise, so {outcome}."
        yield Fault(storage if storage.given else switch, message, fix, None if fsdp1 else "warning")
    elif not storage.given and launch.fact("quant") not in ("gptq", "awq"):
        message = f"If the script leaves the 4-bit weights packed into integers, {outcome}."
        yield Fault(launch.strategy_setting, message, fix, "note")


@rule("error", repaired_by_run=True)
def fsdp_mixed_dtypes(launch: Launch) -> Faults:
    """FSDP1 cannot flatten 4-bit storage of one dtype with weights of another."""
    if launch.fsdp is None or launch.fsdp.version != 1 or launch.fact("mode") != "qlora":
        return
    storage = launch.argument("bnb_4bit_quant_storage", "bnb_4bit_quant_storage_dtype")
    dtype = launch.fact("dtype") or (
        "fp32" if launch.trainer == "trl" and not launch.argument("dtype").given else None
    )
    if dtype and SHORT_DTYPES.get(str(storage.value), dtype) != dtype:
        message = f"FSDP1 cannot flatten {storage.value} storage together with {dtype} weights."
        yield Fault(storage, message, f"Set dtype to {storage.value} too.")
    elif launch.fact("kbit_upcast"):
        message = "prepare_model_for_kbit_training makes the norms fp32, and FSDP1 cannot flatten them with the rest."
        yield Fault(launch.fsdp.at, message, "Leave that call out.")


@rule("error", repaired_by_run=True)
def optimizer_cannot_shard(launch: Launch) -> Faults:
    """A bitsandbytes optimizer under FSDP2 or on the host, or Adafactor over shards."""
    name, setting = launch.fact("optimizer"), launch.argument("optim")
    optimizer, fsdp = OPTIMIZERS.get(name), launch.fsdp
    if (
        optimizer is None
        or uses_cpu_adam(launch)
        or (launch.deepspeed and launch.deepspeed.at("optimizer").value)
    ):
        return
    on_host = (fsdp and fsdp.offload.value) or (launch.stage and launch.offloads("optimizer"))
    if optimizer.library == "bitsandbytes" and fsdp and fsdp.version == 2:
        yield Fault(
            setting, f"{name} cannot step FSDP2's sharded tensors.", "Use adamw_torch_fused, or FSDP1."
        )
    elif optimizer.library == "bitsandbytes" and on_host:
        yield Fault(
            setting,
            f"{name} is made for the GPU, and offload steps on the host.",
            "Use adamw_torch.",
            "warning",
        )
    elif optimizer.factored and (fsdp or launch.stage):
        message = "Adafactor factors whole matrices, and sharding cuts them up."
        yield Fault(setting, message, "Use adamw_torch_fused.", "warning")
