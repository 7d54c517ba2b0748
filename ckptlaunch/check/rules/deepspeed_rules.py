"""DeepSpeed together with accelerate and the Trainer."""

from collections.abc import Iterator
from typing import Any

from ckptlaunch.check.launch import Launch
from ckptlaunch.check.rules.definition import Fault, Faults, rule
from ckptlaunch.common.errors import nearest, shown
from ckptlaunch.libraries import deepspeed_keys as keys
from ckptlaunch.libraries.accelerate_keys import INLINE_DEEPSPEED
from ckptlaunch.libraries.configs.deepspeed_settings import Offloadable, uses_cpu_adam
from ckptlaunch.libraries.configs.settings import Setting
from ckptlaunch.planning.rules.job_rule import Severity

_SAME_AS_ARGUMENT = {
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_max_lr": "learning_rate",
}
_GATHER_KEYS = (
    "stage3_gather_16bit_weights_on_model_save",
    "gather_16bit_weights_on_model_save",
    "stage3_gather_fp16_weights_on_model_save",
)
_LEAVES_BY_DEFAULT = ("mixtral", "qwen2_moe", "qwen3_moe")
_TORCH_ADAMW = ("adamw_torch", "adamw_torch_fused")
_LAST_STAGE = 3
_LEAST_STAGE_TO_OFFLOAD: dict[Offloadable, int] = {"param": 3, "optimizer": 1}


def _unless_alone(launch: Launch) -> Severity | None:
    """A file alone may be meant for DeepSpeed's own launcher, which takes what accelerate refuses."""
    return None if launch.accelerate or launch.arguments else "warning"


@rule("error")
def deepspeed_file_plus_yaml_keys(launch: Launch) -> Faults:
    """`mixed_precision`, `zero_stage` or the like in an accelerate config that also has a DeepSpeed file."""
    has_file = launch.names_deepspeed_file or launch.deepspeed_file
    if launch.accelerate is None or launch.distributed_type != "DEEPSPEED" or not has_file:
        return
    inline = [launch.accelerate.at("deepspeed_config", key) for key in INLINE_DEEPSPEED]
    precision = launch.accelerate.at("mixed_precision")
    from_file = precision.value is not None and not launch.launcher.is_flag(launch.option("mixed_precision"))
    for setting in [setting for setting in inline if setting.given] + [precision] * from_file:
        message = f"accelerate refuses {setting.key} beside a DeepSpeed file, whatever its value."
        yield Fault(setting, message, "Delete it, and set it in the DeepSpeed file alone.")


@rule("error")
def deepspeed_missing_key(launch: Launch) -> Faults:
    """No `zero_optimization` or batch size, or no accumulation or clipping where the script sets it."""
    if (config := launch.deepspeed_file) is None:
        return
    if not (zero := config.at("zero_optimization")).given:
        misspelt = nearest("zero_optimization", config.data, 0.85)
        message = (
            "With no zero_optimization section accelerate and the Trainer stop, and DeepSpeed alone "
            "shards nothing."
        )
        if misspelt:
            yield Fault(config.at(misspelt), message, f"Rename {shown(misspelt)} to zero_optimization.")
        else:
            yield Fault(zero, message, 'Add "zero_optimization": {"stage": 2}.', _unless_alone(launch))
    total, micro, passes = map(config.at, keys.BATCH_KEYS)
    if total.value is None and micro.value is None:
        message = "DeepSpeed stops without a batch size, unless the script adds one."
        yield Fault(micro, message, f'Add "{micro.key}": "auto".', _unless_alone(launch))
    if not passes.given and (asked := launch.number(passes.key) or 1) > 1:
        message = f"Left out, {passes.key} is 1, and the script's is {asked:g}."
        yield Fault(passes, message, f'Add "{passes.key}": "auto".')
    if not (clipping := config.at("gradient_clipping")).given and launch.number("max_grad_norm") not in (
        None,
        1,
    ):
        message = "Under DeepSpeed the script's max_grad_norm is ignored unless this file takes it up."
        yield Fault(clipping, message, 'Add "gradient_clipping": "auto".', "warning")


@rule("error")
def deepspeed_auto_not_filled(launch: Launch) -> Faults:
    """An `"auto"` that neither accelerate nor the Trainer fills in."""
    filled = (*keys.FILLED_BY_ACCELERATE, *(() if launch.trainer == "custom" else keys.FILLED_BY_THE_TRAINER))
    for setting in launch.deepspeed_file.leaves() if launch.deepspeed_file else ():
        if setting.value == "auto" and setting.name not in filled:
            message = f'Nothing fills in "auto" for {shown(setting.name)}, so accelerate stops after loading.'
            yield Fault(setting, message, "Give a value, or delete the key.", _unless_alone(launch))
    if (
        launch.deepspeed
        and launch.trainer == "custom"
        and (passes := launch.option("gradient_accumulation_steps")).value == "auto"
    ):
        yield Fault(
            passes, "Accelerator() crashes on auto here; only the Trainer takes it.", "Delete the key."
        )


def _expected_by_trainer(launch: Launch) -> Iterator[tuple[str, str, Any]]:
    """A DeepSpeed key, the argument that it must equal, and that argument's value; None if it is not known."""
    for key, name in _SAME_AS_ARGUMENT.items():
        yield key, name, launch.number(name)
    betas = [launch.number("adam_beta1"), launch.number("adam_beta2")]
    yield "optimizer.params.betas", "adam_beta1 and adam_beta2", None if None in betas else betas
    micro, passes = launch.number("per_device_train_batch_size"), launch.number("gradient_accumulation_steps")
    total = micro * passes * launch.gpus if micro and passes and launch.gpus else None
    yield "train_batch_size", f"batch × accumulation × {launch.gpus or 'the'} GPUs", total
    warmup = launch.number("warmup_steps")
    is_ratio = warmup is None or 0 < warmup < 1 or launch.argument("warmup_ratio").given
    yield "scheduler.params.warmup_num_steps", "warmup_steps", None if is_ratio else max(1, warmup or 0)
    yield "scheduler.params.total_num_steps", "max_steps", launch.argument("max_steps").positive
    for name in ("bf16", "fp16"):
        on = launch.script_precision == name or bool(launch.argument(f"{name}_full_eval").switch)
        yield f"{name}.enabled", name, on if launch.knows_arguments else None


@rule("error")
def deepspeed_trainer_mismatch(launch: Launch) -> Faults:
    """A fixed batch size, rate, clipping or precision differs from the Trainer's, or from its default."""
    if (config := launch.deepspeed) is None or launch.trainer == "custom":
        return
    unchecked: list[Setting] = []
    for key, name, value in _expected_by_trainer(launch):
        setting = config.at(*key.split("."))
        if setting.value in (None, "auto", value) or (
            launch.argument("auto_find_batch_size").switch and "batch" in key
        ):
            continue
        if value is None:
            if setting.value is not False:
                unchecked.append(setting)
            continue
        ours = (
            f"{setting.name} is {launch.option(setting.key).value if config.moved else shown(setting.value)}"
        )
        default = " by default" if name.isidentifier() and not launch.argument(name).given else ""
        fix = "Delete it" if config.moved else 'Set it to "auto"'
        yield Fault(
            setting,
            f"{ours}, and the Trainer's {name} is {shown(value)}{default}. It stops once the model has loaded.",
            f"{fix}, or make the two agree.",
        )
    if unchecked and not launch.knows_arguments:
        names = ", ".join(setting.name for setting in unchecked)
        message = f"The Trainer stops unless its arguments agree with {names}."
        yield Fault(
            unchecked[0], message, "Give the script's arguments after -- to have them compared.", "note"
        )


@rule("error")
def deepspeed_batch_arithmetic(launch: Launch) -> Faults:
    """`train_batch_size` is not the micro-batch × accumulation × the GPUs."""
    if (config := launch.deepspeed_file) is None or config.at("tensor_parallel").given:
        return
    total, micro, passes = (config.at(key).positive for key in keys.BATCH_KEYS)
    if (
        total is None
        or launch.option("parallelism_config_sp_size").given
        or config.at("sequence_parallel_size").given
    ):
        return
    step = (micro or 1) * (passes or 1) * (launch.gpus or 1)
    if total % step or (micro and passes and launch.gpus and total != step):
        yield Fault(
            config.at("train_batch_size"),
            f"DeepSpeed stops, as train_batch_size ({total}) is not micro-batch ({micro or 'any'}) × accumulation "
            f"({passes or 'any'}) × GPUs ({launch.gpus or 'any'}).",
            'Set it to "auto", or delete it.',
        )


@rule("error")
def deepspeed_precision_conflict(launch: Launch) -> Faults:
    """The DeepSpeed file enables one 16-bit type, and the launch asks for the other."""
    asked = launch.option("mixed_precision").choice(("bf16", "fp16"))
    if launch.deepspeed_file and asked and not launch.knows_arguments:
        other = "fp16" if asked == "bf16" else "bf16"
        if (setting := launch.deepspeed_file.at(other, "enabled")).switch:
            yield Fault(
                setting, f"accelerate refuses {other} here while mixed_precision is {asked}.", 'Use "auto".'
            )


@rule("warning")
def deepspeed_no_op_setting(launch: Launch) -> Faults:
    """`activation_checkpointing` with a Hugging Face model, or an offload that the stage does not have."""
    if (config := launch.deepspeed) is None or launch.stage is None:
        return
    if (block := config.at("activation_checkpointing")).value:
        message = "transformers models never call DeepSpeed's checkpointing, so this section saves no memory."
        yield Fault(block, message, "Delete it, and turn on the Trainer's checkpointing.")
    for what, least in _LEAST_STAGE_TO_OFFLOAD.items():
        if (setting := launch.offloads(what)) and launch.stage < least:
            message = f"offload_{what} does nothing at stage {launch.stage}."
            stages = f"{least} or above" if least < _LAST_STAGE else least
            yield Fault(setting, message, f"Use stage {stages}, or delete it.")
    flag = launch.option("zero3_init_flag")
    if launch.stage == 3 and flag.switch is False and launch.trainer != "custom":
        message = "transformers shards the weights as they load at stage 3, whatever this says."
        yield Fault(flag, message, "Set it to true, or delete it.")


@rule("error")
def deepspeed_nvme_without_path(launch: Launch) -> Faults:
    """Offload to NVMe with no `nvme_path`. An accelerate config cannot pass one."""
    for what in ("optimizer", "param") if launch.deepspeed and launch.stage == 3 else ():
        device = launch.offloads(what)
        if launch.deepspeed and device and device.value == "nvme":
            if launch.deepspeed.moved:
                message = (
                    'An accelerate config passes no NVMe path, so DeepSpeed swaps to a folder called "none".'
                )
                yield Fault(
                    device, message, "Move the settings to a DeepSpeed file with nvme_path.", "warning"
                )
            elif not launch.deepspeed.at("zero_optimization", f"offload_{what}", "nvme_path").value:
                yield Fault(device, f"offload_{what} has no nvme_path to swap to.", "Add one, or use cpu.")


@rule("warning")
def zero3_saves_no_weights(launch: Launch) -> Faults:
    """ZeRO-3 does not gather the weights on saving, which is the default, so no loadable model is written."""
    if (
        launch.deepspeed is None
        or launch.stage != 3
        or (launch.has_adapters and launch.has("zero3_saves_adapters") and launch.trainer != "custom")
    ):
        return
    settings = [launch.deepspeed.at("zero_optimization", key) for key in _GATHER_KEYS]
    if not any(setting.switch for setting in settings):
        setting = next((setting for setting in settings if setting.given), settings[0])
        message = "save_model() writes shards and no loadable model, since ZeRO-3 gathers the weights only if asked."
        yield Fault(setting, message, f"Set {setting.key} to true, or run zero_to_fp32.py afterwards.")


@rule("warning")
def deepspeed_replaces_optimizer(launch: Launch) -> Faults:
    """Offload, or an `optimizer` or `scheduler` section, replaces the one that the script asks for."""
    if (config := launch.deepspeed) is None:
        return
    asked, schedule = launch.job_value("optimizer"), launch.argument("lr_scheduler_type")
    if asked not in (None, *_TORCH_ADAMW):
        if config.at("optimizer").value:
            yield Fault(
                config.at("optimizer"), f"This section replaces the script's {asked}.", "Delete one of them."
            )
        elif (launch.deepspeed and uses_cpu_adam(launch.deepspeed)) and (
            offload := launch.offloads("optimizer")
        ):
            message = (
                f"With offload, accelerate replaces {asked} by DeepSpeed's CPU optimizer, with fp32 state."
            )
            yield Fault(offload, message, "Use adamw_torch, or do not offload the optimizer.")
    if config.at("scheduler").value and schedule.given:
        message = f"This section replaces the script's lr_scheduler_type, {shown(schedule.value)}."
        yield Fault(config.at("scheduler"), message, "Delete one of them.")


@rule("note")
def cpu_adam_needs_compiler(launch: Launch) -> Faults:
    """Optimizer offload compiles DeepSpeed's CPU Adam when the run starts."""
    if (launch.deepspeed and uses_cpu_adam(launch.deepspeed)) and (offload := launch.offloads("optimizer")):
        message = (
            "DeepSpeed compiles its CPU Adam at the start, which needs g++, ninja and an nvcc that "
            "matches torch's CUDA."
        )
        yield Fault(offload, message, "See that ds_report lists cpu_adam as compatible.")


@rule("error", weighed_by_plan=True)
def moe_zero3_hang(launch: Launch) -> Faults:
    """Under ZeRO-3, ranks that route to different experts hang, unless the expert block is a leaf module."""
    shape = launch.shape
    if (
        launch.deepspeed is None
        or launch.stage != 3
        or shape is None
        or shape.model_type in _LEAVES_BY_DEFAULT
    ):
        return
    marked = (
        launch.deepspeed.at("zero_optimization", "leaf_module").value
        or launch.option("deepspeed_moe_layer_cls_names").value
    )
    if any(block.experts for block in shape.blocks) and not marked:
        fused = launch.has("fused_experts")  # one tensor for all experts, which every rank gathers
        message = (
            f"Ranks that route to different experts {'may' if fused else 'will'} hang while gathering them."
        )
        fix = "Name the expert block's class in zero_optimization.leaf_module.classes."
        yield Fault(launch.strategy_setting, message, fix, "note" if fused else None)
