"""DeepSpeed together with accelerate and the Trainer."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ckptlaunch.check.launch import Launch
from ckptlaunch.check.rules.definition import Fault, Faults, rule
from ckptlaunch.common.errors import NEARLY_THE_SAME, nearest, shown
from ckptlaunch.libraries import deepspeed_keys as keys
from ckptlaunch.libraries.accelerate_keys import INLINE_DEEPSPEED
from ckptlaunch.libraries.configs.deepspeed_settings import Offloadable, uses_cpu_adam
from ckptlaunch.libraries.configs.settings import Config, Setting
from ckptlaunch.libraries.optimizers import TORCH_ADAMW
from ckptlaunch.libraries.trainer_keys import DEFAULTS
from ckptlaunch.planning.rules.job_rule import Severity

# DeepSpeed's keys, each with the Trainer's argument that it must equal.
_SAME_AS_ARGUMENT = {
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "gradient_clipping": "max_grad_norm",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_max_lr": "learning_rate",
}
# The families whose expert blocks DeepSpeed makes leaf modules without being asked.
_LEAVES_BY_DEFAULT = ("mixtral", "qwen2_moe", "qwen3_moe")
_LAST_STAGE = 3
_LEAST_STAGE_TO_OFFLOAD: dict[Offloadable, int] = {"param": 3, "optimizer": 1}


def _warning_if_alone(launch: Launch) -> Severity | None:
    """The severity of a fault that only accelerate or the Trainer refuses.

    A file that is checked alone may be meant for DeepSpeed's own launcher, so it gets only a warning.
    """
    return None if launch.accelerate or launch.arguments else "warning"


@rule("error")
def deepspeed_file_plus_yaml_keys(launch: Launch) -> Faults:
    """`mixed_precision`, `zero_stage` or the like in an accelerate config that also has a DeepSpeed file."""
    has_file = launch.names_deepspeed_file or launch.deepspeed_file
    if launch.accelerate is None or launch.distributed_type != "DEEPSPEED" or not has_file:
        return
    inline = (launch.accelerate.at("deepspeed_config", key) for key in INLINE_DEEPSPEED)
    refused = [setting for setting in inline if setting.given]
    precision = launch.accelerate.at("mixed_precision")
    if precision.value is not None and not launch.launcher.is_flag(launch.option("mixed_precision")):
        refused.append(precision)
    for setting in refused:
        message = f"accelerate refuses {setting.key} beside a DeepSpeed file, whatever its value."
        yield Fault(setting, message, "Delete it, and set it in the DeepSpeed file alone.")


@rule("error")
def deepspeed_missing_key(launch: Launch) -> Faults:
    """No `zero_optimization` or batch size, or no accumulation or clipping where the script sets it."""
    if (config := launch.deepspeed_file) is None:
        return
    zero = config.at("zero_optimization")
    if not zero.given:
        misspelt = nearest("zero_optimization", config.data, NEARLY_THE_SAME)
        message = (
            "With no zero_optimization section accelerate and the Trainer stop, and DeepSpeed alone "
            "shards nothing."
        )
        if misspelt:
            yield Fault(config.at(misspelt), message, f"Rename {shown(misspelt)} to zero_optimization.")
        else:
            yield Fault(zero, message, 'Add "zero_optimization": {"stage": 2}.', _warning_if_alone(launch))
    total, micro, passes = map(config.at, keys.BATCH_KEYS)
    if total.value is None and micro.value is None:
        message = "DeepSpeed stops without a batch size, unless the script adds one."
        yield Fault(micro, message, f'Add "{micro.key}": "auto".', _warning_if_alone(launch))
    asked = launch.number(passes.key) or 1
    if not passes.given and asked > 1:
        message = f"Left out, {passes.key} is 1, and the script's is {asked:g}."
        yield Fault(passes, message, f'Add "{passes.key}": "auto".')
    clipping = config.at("gradient_clipping")
    script_sets_clipping = launch.number("max_grad_norm") not in (None, DEFAULTS["max_grad_norm"])
    if script_sets_clipping and not clipping.given:
        message = "Under DeepSpeed the script's max_grad_norm is ignored unless this file takes it up."
        yield Fault(clipping, message, 'Add "gradient_clipping": "auto".', "warning")


@rule("error")
def deepspeed_auto_not_filled(launch: Launch) -> Faults:
    """An `"auto"` that neither accelerate nor the Trainer fills in."""
    is_own_loop = launch.trainer == "custom"
    filled = keys.FILLED_BY_ACCELERATE
    if not is_own_loop:
        filled += keys.FILLED_BY_THE_TRAINER
    settings = launch.deepspeed_file.leaves() if launch.deepspeed_file else ()
    for setting in settings:
        if setting.value == "auto" and setting.name not in filled:
            message = f'Nothing fills in "auto" for {shown(setting.name)}, so accelerate stops after loading.'
            yield Fault(setting, message, "Give a value, or delete the key.", _warning_if_alone(launch))
    passes = launch.option("gradient_accumulation_steps")
    if launch.deepspeed and is_own_loop and passes.value == "auto":
        message = "Accelerator() crashes on auto here; only the Trainer takes it."
        yield Fault(passes, message, "Delete the key.")


class _Expected(NamedTuple):
    """A DeepSpeed key that the Trainer compares with its own arguments."""

    key: str
    argument: str  # its name, or words for what is worked out from several
    value: Any  # None if it is not known


def _expected_by_trainer(launch: Launch) -> Iterator[_Expected]:
    for key, name in _SAME_AS_ARGUMENT.items():
        yield _Expected(key, name, launch.number(name))

    betas = [launch.number("adam_beta1"), launch.number("adam_beta2")]
    yield _Expected("optimizer.params.betas", "adam_beta1 and adam_beta2", None if None in betas else betas)

    micro = launch.number("per_device_train_batch_size")
    passes = launch.number("gradient_accumulation_steps")
    data_parallel = launch.gpus
    total = micro * passes * data_parallel if micro and passes and data_parallel else None
    yield _Expected("train_batch_size", f"batch × accumulation × {data_parallel or 'the'} GPUs", total)

    yield _Expected("scheduler.params.warmup_num_steps", "warmup_steps", _warmup_steps(launch))
    yield _Expected("scheduler.params.total_num_steps", "max_steps", launch.argument("max_steps").positive)

    for name in ("bf16", "fp16"):
        is_on = launch.script_precision == name or bool(launch.argument(f"{name}_full_eval").switch)
        yield _Expected(f"{name}.enabled", name, is_on if launch.knows_arguments else None)


def _warmup_steps(launch: Launch) -> float | None:
    """The warm-up that the Trainer gives DeepSpeed. None if it is a share of a run of unknown length."""
    warmup = launch.number("warmup_steps")
    if warmup is None or 0 < warmup < 1 or launch.argument("warmup_ratio").given:
        return None
    return max(1, warmup)


@rule("error")
def deepspeed_trainer_mismatch(launch: Launch) -> Faults:
    """A fixed batch size, rate, clipping or precision differs from the Trainer's, or from its default."""
    config = launch.deepspeed
    if config is None or launch.trainer == "custom":
        return
    searches_for_a_batch = launch.argument("auto_find_batch_size").switch
    unchecked: list[Setting] = []
    for expected in _expected_by_trainer(launch):
        setting = config.at(*expected.key.split("."))
        if setting.value in (None, "auto", expected.value):
            continue
        if searches_for_a_batch and "batch" in expected.key:
            continue
        if expected.value is not None:
            yield _mismatch(launch, config, setting, expected)
        elif setting.value is not False:
            unchecked.append(setting)
    if unchecked and not launch.knows_arguments:
        names = ", ".join(setting.name for setting in unchecked)
        message = f"The Trainer stops unless its arguments agree with {names}."
        fix = "Give the script's arguments after -- to have them compared."
        yield Fault(unchecked[0], message, fix, "note")


def _mismatch(launch: Launch, config: Config, setting: Setting, expected: _Expected) -> Fault:
    if config.moved:  # the setting stands in the accelerate config
        written = launch.option(setting.key).value
        fix = "Delete it"
    else:
        written = shown(setting.value)
        fix = 'Set it to "auto"'
    is_default = expected.argument.isidentifier() and not launch.argument(expected.argument).given
    by_default = " by default" if is_default else ""
    message = (
        f"{setting.name} is {written}, and the Trainer's {expected.argument} is "
        f"{shown(expected.value)}{by_default}. It stops once the model has loaded."
    )
    return Fault(setting, message, f"{fix}, or make the two agree.")


@rule("warning", repaired_by_run=True)
def deepspeed_overrules_loop(launch: Launch) -> Faults:
    """A fixed accumulation or clipping silently replaces a hand-written loop's own."""
    config = launch.deepspeed
    if config is None or launch.trainer != "custom":
        return
    for key in ("gradient_accumulation_steps", "gradient_clipping"):
        fixed, own = config.at(key), launch.argument(_SAME_AS_ARGUMENT[key])
        if fixed.number is not None and own.number not in (None, fixed.number):
            message = (
                f"Under DeepSpeed, {key} is {fixed.number:g} as it is set here, and the loop's own "
                f"{own.key} of {own.number:g} has no effect on the steps."
            )
            yield Fault(fixed, message, f"Set it to {own.number:g}.")


@rule("error")
def deepspeed_batch_arithmetic(launch: Launch) -> Faults:
    """`train_batch_size` is not the micro-batch × accumulation × the GPUs."""
    config = launch.deepspeed_file
    if config is None or _ranks_share_a_batch(launch, config):
        return
    total, micro, passes = (config.at(key).positive for key in keys.BATCH_KEYS)
    if total is None:
        return
    data_parallel = launch.gpus
    product_of_known = (micro or 1) * (passes or 1) * (data_parallel or 1)
    if micro and passes and data_parallel:
        adds_up = total == product_of_known
    else:
        adds_up = total % product_of_known == 0
    if not adds_up:
        yield Fault(
            config.at("train_batch_size"),
            f"DeepSpeed stops, as train_batch_size ({total}) is not micro-batch ({micro or 'any'}) × accumulation "
            f"({passes or 'any'}) × GPUs ({data_parallel or 'any'}).",
            'Set it to "auto", or delete it.',
        )


def _ranks_share_a_batch(launch: Launch, config: Config) -> bool:
    """Whether tensor or sequence parallelism is asked for, under which not every rank is data-parallel."""
    settings = (
        config.at("tensor_parallel"),
        config.at("sequence_parallel_size"),
        launch.option("parallelism_config_sp_size"),
    )
    return any(setting.given for setting in settings)


@rule("error")
def deepspeed_precision_conflict(launch: Launch) -> Faults:
    """The DeepSpeed file enables one 16-bit type, and the launch asks for the other."""
    asked = launch.option("mixed_precision").choice(("bf16", "fp16"))
    if launch.deepspeed_file and asked and not launch.knows_arguments:
        other = "fp16" if asked == "bf16" else "bf16"
        enabled = launch.deepspeed_file.at(other, "enabled")
        if enabled.switch:
            message = f"accelerate refuses {other} here while mixed_precision is {asked}."
            yield Fault(enabled, message, 'Use "auto".')


@rule("warning")
def deepspeed_no_op_setting(launch: Launch) -> Faults:
    """`activation_checkpointing` with a Hugging Face model, or an offload that the stage does not have."""
    if (config := launch.deepspeed) is None or launch.stage is None:
        return
    block = config.at("activation_checkpointing")
    if block.value:
        message = "transformers models never call DeepSpeed's checkpointing, so this section saves no memory."
        yield Fault(block, message, "Delete it, and turn on the Trainer's checkpointing.")
    for what, least in _LEAST_STAGE_TO_OFFLOAD.items():
        setting = launch.offloads(what)
        if setting and launch.stage < least:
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
    config = launch.deepspeed
    if config is None or launch.stage != 3:
        return
    for what in ("optimizer", "param"):
        device = launch.offloads(what)
        if device is None or device.value != "nvme":
            continue
        if config.moved:
            message = (
                'An accelerate config passes no NVMe path, so DeepSpeed swaps to a folder called "none".'
            )
            yield Fault(device, message, "Move the settings to a DeepSpeed file with nvme_path.", "warning")
        elif not config.at("zero_optimization", f"offload_{what}", "nvme_path").value:
            yield Fault(device, f"offload_{what} has no nvme_path to swap to.", "Add one, or use cpu.")


@rule("warning")
def zero3_saves_no_weights(launch: Launch) -> Faults:
    """ZeRO-3 does not gather the weights on saving, which is the default, so no loadable model is written."""
    if launch.deepspeed is None or launch.stage != 3:
        return
    if launch.has_adapters and launch.has("zero3_saves_adapters") and launch.trainer != "custom":
        return
    settings = [launch.deepspeed.at("zero_optimization", key) for key in keys.GATHER_ON_SAVE]
    if not any(setting.switch for setting in settings):
        setting = next((setting for setting in settings if setting.given), settings[0])
        message = "save_model() writes shards and no loadable model, since ZeRO-3 gathers the weights only if asked."
        yield Fault(setting, message, f"Set {setting.key} to true, or run zero_to_fp32.py afterwards.")


@rule("warning")
def deepspeed_replaces_optimizer(launch: Launch) -> Faults:
    """Offload, or an `optimizer` or `scheduler` section, replaces the one that the script asks for."""
    if (config := launch.deepspeed) is None:
        return
    asked = launch.job_value("optimizer")
    if asked not in (None, *TORCH_ADAMW):
        section = config.at("optimizer")
        if section.value:
            yield Fault(section, f"This section replaces the script's {asked}.", "Delete one of them.")
        elif offload := _offload_to_cpu_adam(launch):
            message = (
                f"With offload, accelerate replaces {asked} by DeepSpeed's CPU optimizer, with fp32 state."
            )
            yield Fault(offload, message, "Use adamw_torch, or do not offload the optimizer.")
    schedule = launch.argument("lr_scheduler_type")
    if config.at("scheduler").value and schedule.given:
        message = f"This section replaces the script's lr_scheduler_type, {shown(schedule.value)}."
        yield Fault(config.at("scheduler"), message, "Delete one of them.")


def _offload_to_cpu_adam(launch: Launch) -> Setting | None:
    """The setting that offloads the optimizer, if DeepSpeed's CPU Adam then takes the steps."""
    if launch.deepspeed and uses_cpu_adam(launch.deepspeed):
        return launch.offloads("optimizer")
    return None


@rule("note")
def cpu_adam_needs_compiler(launch: Launch) -> Faults:
    """Optimizer offload compiles DeepSpeed's CPU Adam when the run starts."""
    if offload := _offload_to_cpu_adam(launch):
        message = (
            "DeepSpeed compiles its CPU Adam at the start, which needs g++, ninja and an nvcc that "
            "matches torch's CUDA."
        )
        yield Fault(offload, message, "See that ds_report lists cpu_adam as compatible.")


@rule("error", weighed_by_plan=True)
def moe_zero3_hang(launch: Launch) -> Faults:
    """Under ZeRO-3, ranks that route to different experts hang, unless the expert block is a leaf module."""
    shape = launch.shape
    if launch.deepspeed is None or launch.stage != 3 or shape is None:
        return
    has_leaf_modules = (
        shape.model_type in _LEAVES_BY_DEFAULT
        or launch.deepspeed.at("zero_optimization", "leaf_module").value
        or launch.option("deepspeed_moe_layer_cls_names").value
    )
    if any(block.experts for block in shape.blocks) and not has_leaf_modules:
        fused = launch.has("fused_experts")  # one tensor for all experts, which every rank gathers
        may_or_will = "may" if fused else "will"
        message = f"Ranks that route to different experts {may_or_will} hang while gathering them."
        fix = "Name the expert block's class in zero_optimization.leaf_module.classes."
        yield Fault(launch.strategy_setting, message, fix, "note" if fused else None)
