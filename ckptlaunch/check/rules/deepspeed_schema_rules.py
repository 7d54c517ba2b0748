"""Keys and values that DeepSpeed refuses or drops."""

from collections.abc import Iterable, Iterator
from typing import Any

from ckptlaunch.check.launch import Launch
from ckptlaunch.check.rules.definition import Fault, Faults, not_a, not_one_of, rename_or_delete, rule
from ckptlaunch.common.errors import NEARLY_THE_SAME, nearest, shown
from ckptlaunch.libraries import deepspeed_keys as keys
from ckptlaunch.libraries.configs.settings import Config, Setting
from ckptlaunch.libraries.name_lists import name_list

_MAY_BE_NULL = name_list(
    """overlap_comm offload_param offload_optimizer zenflow reflow cpu_offload cpu_offload_param
    cpu_offload_use_pin_memory"""
)
_TOP_LEVEL = (*keys.TOP_LEVEL, *keys.READ_BY_THE_ENGINE)
_REMARK_PREFIXES = ("_", "#", "/", "$", "comment")  # JSON has no comments, so people write them as keys
_STAGES = ("0", "1", "2", "3")
_OFFLOAD_DEVICES = ("none", "cpu", "nvme")
_LARGEST_BOUND_NAMED = 10  # a message leaves out an upper bound that nobody would reach


def _strict_settings(launch: Launch) -> Iterator[tuple[Setting, dict[str, Any]]]:
    """The settings that DeepSpeed validates, each with the keys that its section knows."""
    if (config := launch.deepspeed_file) is None:
        return
    for name, known in keys.STRICT.items():
        for setting in config.settings(*name.split(".")):
            if setting.value != "auto":  # DeepSpeed drops an "auto" before it looks at the key
                yield setting, known


def _fix_for_unknown(key: str, known: Iterable[str]) -> str:
    """Says to move a key that is valid elsewhere in the file, and else to rename or delete it."""
    if key in keys.TOP_LEVEL:
        return "Move it to the top level."
    for section, its_keys in keys.STRICT.items():
        if key in its_keys and key != "enabled":  # too many sections have that one
            return f"Move it under {section}."
    return rename_or_delete(key, known)


@rule("error")
def deepspeed_unknown_key(launch: Launch) -> Faults:
    """An unknown key in a section that DeepSpeed validates, such as `zero_optimization` or `fp16`."""
    for setting, known in _strict_settings(launch):
        if setting.key not in known and setting.name not in keys.REMOVED:
            if nearest(setting.key, known, NEARLY_THE_SAME):
                fix = rename_or_delete(setting.key, known)
            else:
                fix = _fix_for_unknown(setting.key, known)
            section = setting.name.removesuffix(f".{setting.key}")
            yield Fault(setting, f"DeepSpeed refuses the unknown key {shown(setting.key)} in {section}.", fix)


@rule("error")
def deepspeed_removed_key(launch: Launch) -> Faults:
    """A feature that DeepSpeed has removed, such as `amp`, or an old name such as `cpu_offload`."""
    if (config := launch.deepspeed_file) is None:
        return
    for name in keys.REMOVED:
        setting = config.at(*name.split("."))
        if setting.given and launch.has("deepspeed_removed_features"):
            message = f"DeepSpeed has removed {name}, and refuses a config that has it."
            yield Fault(setting, message, "Delete it.")
    for old, new in keys.DEPRECATED.items():
        setting = config.at("zero_optimization", old)
        if not setting.given:
            continue
        if config.at("zero_optimization", new).given:
            yield Fault(setting, f"DeepSpeed refuses {old} beside its new name, {new}.", "Delete it.")
        else:
            fix = f'Use "{new}": {{"device": "cpu"}}.' if new.startswith("offload") else f"Use {new}."
            yield Fault(setting, f"{old} is deprecated, and accelerate does not see it.", fix, "warning")


@rule("warning")
def deepspeed_key_ignored(launch: Launch) -> Faults:
    """A misspelt or misplaced key that DeepSpeed accepts and never reads."""
    if (config := launch.deepspeed_file) is None:
        return
    for setting in config.settings():
        if _is_ignored(setting, _TOP_LEVEL):
            fix = _fix_for_unknown(setting.key, _TOP_LEVEL)
            yield Fault(setting, f"DeepSpeed ignores {shown(setting.name)}.", fix)
    for section, known in keys.LENIENT.items():
        for setting in config.settings(section):
            if _is_ignored(setting, known):
                if nearest(setting.key, known):
                    fix = _fix_for_unknown(setting.key, known)
                else:
                    fix = f"Move it under {section}.params."
                yield Fault(setting, f"DeepSpeed ignores {shown(setting.name)}.", fix)


def _is_ignored(setting: Setting, known: tuple[str, ...]) -> bool:
    """Whether a key is unknown, and is neither a remark nor one that DeepSpeed refuses as removed."""
    is_remark = setting.key.lower().startswith(_REMARK_PREFIXES)
    return setting.key not in known and setting.name not in keys.REMOVED and not is_remark


def _expected(setting: Setting, kind: Any) -> str | None:
    """What pydantic wants in place of a value that it would not convert. None if it takes the value."""
    value = setting.value
    if kind is object or (value is None and setting.key in _MAY_BE_NULL):
        return None
    if kind is dict:
        return None if isinstance(value, dict) else "a section in braces"
    if kind is bool:
        return None if setting.switch is not None or value in (0, 1) else "true or false"
    if kind is float:
        return None if setting.number is not None else "a number"
    if isinstance(value, str) and "e" in value.lower():
        return "a number without quotes"
    whole = int(value) if isinstance(value, bool) else setting.whole  # pydantic takes true for 1
    if isinstance(kind, range) and (whole is None or whole not in kind):
        upper_bound = f" to {kind[-1]}" if kind.stop < _LARGEST_BOUND_NAMED else ""
        return f"a whole number from {kind.start}{upper_bound}"
    return "a whole number" if whole is None else None


@rule("error")
def deepspeed_invalid_value(launch: Launch) -> Faults:
    """A value that DeepSpeed refuses, such as a fraction for a size or a batch size in quotes."""
    if launch.deepspeed_file:
        yield from _invalid_file_values(launch, launch.deepspeed_file)
    elif launch.deepspeed:
        yield from _invalid_inline_values(launch)


def _invalid_file_values(launch: Launch, config: Config) -> Faults:
    for setting, known in _strict_settings(launch):
        kind = known.get(setting.key, object)
        if isinstance(kind, tuple):
            if setting.value not in kind:
                yield not_one_of(setting, kind, "DeepSpeed")
        elif expected := _expected(setting, kind):
            yield not_a(setting, expected, "DeepSpeed")
    for name in ("zero_optimization", "fp16", "bf16", "optimizer", "scheduler"):
        section = config.at(name)
        if section.given and not isinstance(section.value, dict):
            example = '{"enabled": true}' if name in ("fp16", "bf16") else "its keys"
            yield not_a(section, f"a section in braces, with {example}", "accelerate")
    for setting in map(config.at, (*keys.BATCH_KEYS, "gradient_clipping")):
        number = setting.number if setting.key == "gradient_clipping" else setting.positive
        if setting.value not in (None, "auto") and (number is None or isinstance(setting.value, str)):
            yield not_a(setting, '"auto", or a number above 0 without quotes', "DeepSpeed")
    if config.at("fp16", "enabled").switch and config.at("bf16", "enabled").switch:
        yield Fault(config.at("fp16", "enabled"), "DeepSpeed refuses fp16 and bf16 together.", "Enable one.")
    stage = config.at("zero_optimization", "stage")
    if isinstance(stage.value, str) and stage.whole == 3:
        message = "transformers does not take a quoted stage for 3, so it loads and saves as if nothing were sharded."
        yield Fault(stage, message, "Remove the quotes.", "warning")


def _invalid_inline_values(launch: Launch) -> Faults:
    """The faults in the DeepSpeed settings of an accelerate config."""
    stage = launch.option("zero_stage")
    if stage.value is not None and str(stage.value) not in _STAGES:
        yield not_a(stage, "0, 1, 2 or 3", "DeepSpeed")
    for device in map(launch.option, ("offload_optimizer_device", "offload_param_device")):
        if not device.choice(_OFFLOAD_DEVICES):
            yield not_one_of(device, _OFFLOAD_DEVICES, "DeepSpeed")
    passes = launch.option("gradient_accumulation_steps")
    if passes.value not in (None, "auto") and not passes.positive:
        yield not_a(passes, "a whole number from 1", "DeepSpeed")
    clipping = launch.option("gradient_clipping")
    if clipping.value not in (None, "auto") and clipping.number is None:
        yield not_a(clipping, "a number", "accelerate")


@rule("error")
def deepspeed_optimizer_or_scheduler(launch: Launch) -> Faults:
    """An optimizer or a schedule that DeepSpeed cannot build."""
    if config := launch.deepspeed_file:
        yield from _invalid_optimizer(launch, config)
        yield from _invalid_scheduler(launch, config)


def _invalid_optimizer(launch: Launch, config: Config) -> Faults:
    optimizer = config.at("optimizer", "type")
    is_known = optimizer.choice(keys.OPTIMIZERS) or optimizer.value in keys.TORCH_OPTIMIZERS
    if optimizer.given and not is_known:
        was_removed = str(optimizer.value).lower().startswith(("onebit", "zeroone"))
        if not was_removed or launch.has("deepspeed_removed_features"):
            yield not_one_of(optimizer, keys.OPTIMIZERS, "DeepSpeed")


def _invalid_scheduler(launch: Launch, config: Config) -> Faults:
    scheduler = config.at("scheduler", "type")
    if scheduler.given and scheduler.value not in (*keys.SCHEDULERS, *keys.TORCH_SCHEDULERS):
        yield not_one_of(scheduler, keys.SCHEDULERS, "DeepSpeed")
    total = config.at("scheduler", "params", "total_num_steps")
    if scheduler.value in ("WarmupDecayLR", "WarmupCosineLR") and not total.given:
        message = f"{scheduler.value} cannot be built without total_num_steps."
        yield Fault(total, message, 'Add it, as "auto".')
    warmup = config.at("scheduler", "params", "warmup_num_steps")
    needs_warmup = str(scheduler.value).startswith("Warmup") and launch.has("deepspeed_needs_warmup")
    is_valid = warmup.value == "auto" or (isinstance(warmup.value, int) and warmup.value > 0)
    if needs_warmup and warmup.given and not is_valid:
        yield not_a(warmup, '"auto", or a whole number from 1', "DeepSpeed")
