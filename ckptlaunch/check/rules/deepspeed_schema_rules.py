"""Keys and values that DeepSpeed refuses or drops."""

from collections.abc import Iterator
from typing import Any

from ckptlaunch.check.launch import Launch
from ckptlaunch.check.rules.definition import Fault, Faults, not_a, not_one_of, rename_or_delete, rule
from ckptlaunch.common.errors import nearest, shown
from ckptlaunch.libraries import deepspeed_keys as keys
from ckptlaunch.libraries.configs.settings import Setting
from ckptlaunch.libraries.name_lists import name_list

_MAY_BE_NULL = name_list(
    """overlap_comm offload_param offload_optimizer zenflow reflow cpu_offload cpu_offload_param
    cpu_offload_use_pin_memory"""
)
_TOP_LEVEL = (*keys.TOP_LEVEL, *keys.READ_BY_THE_ENGINE)


def _strict_settings(launch: Launch) -> Iterator[tuple[Setting, dict[str, Any]]]:
    """Each with its section's keys. DeepSpeed drops an "auto" before it looks at the key."""
    for name, known in keys.STRICT.items():
        for setting in launch.deepspeed_file.settings(*name.split(".")) if launch.deepspeed_file else ():
            if setting.value != "auto":
                yield setting, known


def _home(key: str) -> str | None:
    homes = (f"under {name}" for name, known in keys.STRICT.items() if key in known and key != "enabled")
    return "to the top level" if key in keys.TOP_LEVEL else next(homes, None)


@rule("error")
def deepspeed_unknown_key(launch: Launch) -> Faults:
    """An unknown key in a section that DeepSpeed validates, such as `zero_optimization` or `fp16`."""
    for setting, known in _strict_settings(launch):
        if setting.key not in known and setting.name not in keys.REMOVED:
            home = None if nearest(setting.key, known, 0.85) else _home(setting.key)
            fix = f"Move it {home}." if home else rename_or_delete(setting.key, known)
            section = setting.name.removesuffix(f".{setting.key}")
            yield Fault(setting, f"DeepSpeed refuses the unknown key {shown(setting.key)} in {section}.", fix)


@rule("error")
def deepspeed_removed_key(launch: Launch) -> Faults:
    """A feature that DeepSpeed has removed, such as `amp`, or an old name such as `cpu_offload`."""
    if (config := launch.deepspeed_file) is None:
        return
    for name in keys.REMOVED:
        if (setting := config.at(*name.split("."))).given and launch.has("deepspeed_removed_features"):
            yield Fault(
                setting, f"DeepSpeed has removed {name}, and refuses a config that has it.", "Delete it."
            )
    for old, new in keys.DEPRECATED.items():
        if not (setting := config.at("zero_optimization", old)).given:
            continue
        fix = f'Use "{new}": {{"device": "cpu"}}.' if new.startswith("offload") else f"Use {new}."
        if config.at("zero_optimization", new).given:
            yield Fault(setting, f"DeepSpeed refuses {old} beside its new name, {new}.", "Delete it.")
        else:
            yield Fault(setting, f"{old} is deprecated, and accelerate does not see it.", fix, "warning")


@rule("warning")
def deepspeed_key_ignored(launch: Launch) -> Faults:
    """A misspelt or misplaced key that DeepSpeed accepts and never reads."""
    if (config := launch.deepspeed_file) is None:
        return
    for path, known in [((), _TOP_LEVEL), *(((name,), known) for name, known in keys.LENIENT.items())]:
        for setting in config.settings(*path):
            is_remark = setting.key.lower().startswith(("_", "#", "/", "$", "comment"))
            if setting.key not in known and setting.name not in keys.REMOVED and not is_remark:
                home = (
                    f"under {path[0]}.params"
                    if path and not nearest(setting.key, known)
                    else _home(setting.key)
                )
                fix = f"Move it {home}." if home else rename_or_delete(setting.key, known)
                yield Fault(setting, f"DeepSpeed ignores {shown(setting.name)}.", fix)


def _expected(setting: Setting, kind: Any) -> str | None:
    """What pydantic wants in place of a value that it would not convert."""
    value = setting.value
    if kind is object or (value is None and setting.key in _MAY_BE_NULL):
        return None
    if kind is dict:
        return None if isinstance(value, dict) else "a section in braces"
    if kind is bool:
        return None if setting.switch is not None or value in (0, 1) else "true or false"
    if kind is float:
        return None if setting.number is not None else "a number"
    whole = int(value) if isinstance(value, bool) else setting.whole
    if isinstance(value, str) and "e" in value.lower():
        return "a number without quotes"
    if isinstance(kind, range) and (whole is None or whole not in kind):
        return f"a whole number from {kind.start}" + (f" to {kind[-1]}" if kind.stop < 10 else "")
    return "a whole number" if whole is None else None


@rule("error")
def deepspeed_invalid_value(launch: Launch) -> Faults:
    """A value that DeepSpeed refuses, such as a fraction for a size or a batch size in quotes."""
    if (config := launch.deepspeed_file) is None:
        yield from _invalid_inline_values(launch)
        return
    for setting, known in _strict_settings(launch):
        kind = known.get(setting.key, object)
        if isinstance(kind, tuple):
            if setting.value not in kind:
                yield not_one_of(setting, kind, "DeepSpeed")
        elif expected := _expected(setting, kind):
            yield not_a(setting, expected, "DeepSpeed")
    for name in ("zero_optimization", "fp16", "bf16", "optimizer", "scheduler"):
        if (section := config.at(name)).given and not isinstance(section.value, dict):
            example = '{"enabled": true}' if name.endswith("16") else "its keys"
            yield not_a(section, f"a section in braces, with {example}", "accelerate")
    for setting in map(config.at, (*keys.BATCH_KEYS, "gradient_clipping")):
        number = setting.number if setting.key == "gradient_clipping" else setting.positive
        if setting.value not in (None, "auto") and (number is None or isinstance(setting.value, str)):
            yield not_a(setting, '"auto", or a number above 0 without quotes', "DeepSpeed")
    if config.at("fp16", "enabled").switch and config.at("bf16", "enabled").switch:
        yield Fault(config.at("fp16", "enabled"), "DeepSpeed refuses fp16 and bf16 together.", "Enable one.")
    if isinstance((stage := config.at("zero_optimization", "stage")).value, str) and stage.whole == 3:
        message = "transformers does not take a quoted stage for 3, so it loads and saves as if nothing were sharded."
        yield Fault(stage, message, "Remove the quotes.", "warning")


def _invalid_inline_values(launch: Launch) -> Faults:
    if launch.deepspeed is None:
        return
    if (stage := launch.option("zero_stage")).value is not None and str(stage.value) not in (
        "0",
        "1",
        "2",
        "3",
    ):
        yield not_a(stage, "0, 1, 2 or 3", "DeepSpeed")
    for device in map(launch.option, ("offload_optimizer_device", "offload_param_device")):
        if not device.choice(("none", "cpu", "nvme")):
            yield not_one_of(device, ("none", "cpu", "nvme"), "DeepSpeed")
    passes, clipping = launch.option("gradient_accumulation_steps"), launch.option("gradient_clipping")
    if passes.value not in (None, "auto") and not passes.positive:
        yield not_a(passes, "a whole number from 1", "DeepSpeed")
    if clipping.value not in (None, "auto") and clipping.number is None:
        yield not_a(clipping, "a number", "accelerate")


@rule("error")
def deepspeed_optimizer_or_scheduler(launch: Launch) -> Faults:
    """An optimizer or a schedule that DeepSpeed cannot build."""
    if (config := launch.deepspeed_file) is None:
        return
    optimizer, scheduler = config.at("optimizer", "type"), config.at("scheduler", "type")
    if (
        optimizer.given
        and not optimizer.choice(keys.OPTIMIZERS)
        and optimizer.value not in keys.TORCH_OPTIMIZERS
    ):
        was_removed = str(optimizer.value).lower().startswith(("onebit", "zeroone"))
        if not was_removed or launch.has("deepspeed_removed_features"):
            yield not_one_of(optimizer, keys.OPTIMIZERS, "DeepSpeed")
    if scheduler.given and scheduler.value not in (*keys.SCHEDULERS, *keys.TORCH_SCHEDULERS):
        yield not_one_of(scheduler, keys.SCHEDULERS, "DeepSpeed")
    warmup, total = (config.at("scheduler", "params", key) for key in ("warmup_num_steps", "total_num_steps"))
    if scheduler.value in ("WarmupDecayLR", "WarmupCosineLR") and not total.given:
        yield Fault(
            total, f"{scheduler.value} cannot be built without total_num_steps.", 'Add it, as "auto".'
        )
    warms_up = str(scheduler.value).startswith("Warmup") and launch.has("deepspeed_needs_warmup")
    if (
        warms_up
        and warmup.given
        and warmup.value != "auto"
        and not (isinstance(warmup.value, int) and warmup.value > 0)
    ):
        yield not_a(warmup, '"auto", or a whole number from 1', "DeepSpeed")
