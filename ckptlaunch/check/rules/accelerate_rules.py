"""Keys and values that `accelerate launch` refuses or drops."""

from collections.abc import Iterator

from ckptlaunch.check.launch import Launch
from ckptlaunch.check.rules.definition import Fault, Faults, not_a, not_one_of, rename_or_delete, rule
from ckptlaunch.common.errors import shown
from ckptlaunch.libraries import accelerate_keys as keys
from ckptlaunch.libraries import deepspeed_keys
from ckptlaunch.libraries.configs.launcher import option_name
from ckptlaunch.libraries.configs.settings import Config, Setting

_LAUNCHER = "accelerate launch"
_SECTION_TYPES = {"fsdp_config": "FSDP", "deepspeed_config": "DEEPSPEED"}
_DEEPSPEED_KEYS = {*deepspeed_keys.TOP_LEVEL, *deepspeed_keys.STRICT["zero_optimization"]}


def _is_local(launch: Launch) -> bool:
    """Whether the launch is not for SageMaker, whose configs have keys of their own that are not checked."""
    return not launch.option("compute_environment").choice(("AMAZON_SAGEMAKER",))


@rule("error")
def accelerate_unknown_key(launch: Launch) -> Faults:
    """A top-level key or a launcher flag that accelerate does not have."""
    if launch.accelerate and _is_local(launch):
        for setting in launch.accelerate.settings():
            if setting.key not in (*keys.TOP_LEVEL, *keys.OLD_TOP_LEVEL):
                message = f"{_LAUNCHER} refuses the unknown key {shown(setting.key)}."
                yield Fault(setting, message, _top_level_fix(setting.key))
    for flags in launch.launcher_flags:
        for setting in flags.settings():
            if setting.key not in keys.FLAGS and not setting.key.startswith(keys.UNLISTED_FLAG_PREFIXES):
                message = f"{_LAUNCHER} has no option {shown(setting.key)}, and stops."
                yield Fault(setting, message, rename_or_delete(setting.key, keys.FLAGS))


def _top_level_fix(key: str) -> str:
    for section, known in keys.SECTION_KEYS.items():
        if key in known:
            return f"Move it under {section}, or delete it."
    return rename_or_delete(key, keys.TOP_LEVEL)


@rule("warning")
def accelerate_nested_key_ignored(launch: Launch) -> Faults:
    """A key inside a section that the launcher drops without a word."""
    if launch.accelerate is None:
        return
    for section, known in keys.SECTION_KEYS.items():
        for setting in launch.accelerate.settings(section):
            name = option_name(setting)
            if name in (*keys.FLAGS, *keys.FILE_ONLY):
                continue
            if f"{section}_{name}" in known:
                fix = f"Rename it to {section}_{name}."
            elif section == "deepspeed_config" and name in _DEEPSPEED_KEYS - {"stage"}:
                fix = "Put it in a DeepSpeed JSON file, named by deepspeed_config_file."
            else:
                fix = rename_or_delete(name, known)
            yield Fault(setting, f"{_LAUNCHER} ignores {shown(setting.key)} in {section}.", fix)


@rule("warning")
def accelerate_setting_ignored(launch: Launch) -> Faults:
    """A valid key or section that has no effect where it stands."""
    config = launch.accelerate
    if config is None or not _is_local(launch):
        return
    for setting in _lost_to_the_launchers_defaults(config):
        if not launch.launcher.is_flag(launch.option(setting.key)):
            message = f"{setting.key} is ignored in a config file: the launcher's own default wins."
            yield Fault(setting, message, f"Pass --{setting.key} to {_LAUNCHER}.")
    for name in ("offload_optimizer_nvme_path", "offload_param_nvme_path"):
        path = launch.option(name)
        if path.value not in (None, "none"):
            yield Fault(path, f"{name} never reaches DeepSpeed.", "Set nvme_path in a DeepSpeed JSON file.")
    for name, needed in _SECTION_TYPES.items():
        section = config.at(name)
        if section.value and launch.distributed_type not in (needed, None):
            message = f"{name} is ignored, since distributed_type is {launch.distributed_type}."
            yield Fault(section, message, f"Set distributed_type to {needed}, or delete the section.")
    if config.at("fp16").switch and config.at("mixed_precision").given:
        yield Fault(config.at("fp16"), "The old fp16 key is ignored beside mixed_precision.", "Delete it.")


def _lost_to_the_launchers_defaults(config: Config) -> Iterator[Setting]:
    """The settings that work only as flags, where the file gives them another value than the default."""
    if config.at("rdzv_backend").value not in (None, "static"):
        yield config.at("rdzv_backend")
    if config.at("enable_cpu_affinity").switch:
        yield config.at("enable_cpu_affinity")


@rule("error")
def accelerate_invalid_value(launch: Launch) -> Faults:
    """A value that the launcher refuses or crashes on, such as an unquoted `mixed_precision: no`."""
    if _is_local(launch):
        yield from _invalid_choices(launch)
        yield from _invalid_types(launch)
        yield from _invalid_numbers(launch)


def _invalid_choices(launch: Launch) -> Faults:
    kind = launch.option("distributed_type")
    if launch.accelerate and not kind.given:
        yield Fault(kind, f"{_LAUNCHER} needs a distributed_type.", 'Add MULTI_GPU, FSDP, DEEPSPEED or "NO".')
    elif isinstance(kind.value, str) and kind.value not in keys.DISTRIBUTED_TYPES:
        if kind.value.upper() == "DDP":
            yield not_a(kind, "MULTI_GPU", _LAUNCHER)
        else:
            yield not_one_of(kind, keys.DISTRIBUTED_TYPES, _LAUNCHER)
    environment = launch.option("compute_environment")
    if environment.given and environment.value != "LOCAL_MACHINE":
        yield not_one_of(environment, ["LOCAL_MACHINE"], _LAUNCHER)
    for name, choices in (("mixed_precision", keys.PRECISIONS), ("dynamo_backend", keys.DYNAMO_BACKENDS)):
        setting = launch.option(name)
        is_unread = name == "dynamo_backend" and launch.distributed_type == "DEEPSPEED"
        if setting.value is not None and not setting.choice(choices) and not is_unread:
            yield not_one_of(setting, [choice.lower() for choice in choices], _LAUNCHER)


def _invalid_types(launch: Launch) -> Faults:
    for name in keys.SECTIONS:
        section = launch.option(name)
        if section.value and not isinstance(section.value, dict):
            yield not_a(section, "a section of indented `key: value` lines", _LAUNCHER)
    ids = launch.option("gpu_ids")
    is_text = isinstance(ids.value, str) or launch.launcher.is_flag(ids)
    if ids.value is not None and not is_text:
        yield not_a(ids, 'text in quotes, such as "0" or "0,1"', _LAUNCHER)


def _invalid_numbers(launch: Launch) -> Faults:
    several_nodes = (launch.option("num_machines").whole or 1) > 1
    # A number in quotes survives where the launcher only prints it.
    quotes_allowed = {
        "num_processes": not several_nodes and launch.distributed_type != "NO",
        "num_machines": False,
        "machine_rank": True,
        "main_process_port": launch.distributed_type == "NO",
    }
    for name, may_be_text in quotes_allowed.items():
        setting = launch.option(name)
        if setting.value is None:
            continue
        if name == "num_processes" and setting.value == -1:
            continue  # accelerate's way to leave it unset
        if name == "num_processes" and setting.value in ("auto", "gpu") and may_be_text:
            continue  # torchrun counts the GPUs
        if name == "machine_rank" and not several_nodes:
            continue
        least = 1 if name in ("num_processes", "num_machines") else 0
        if setting.whole is None or setting.whole < least:
            yield not_a(setting, f"a whole number from {least}", _LAUNCHER)
        elif isinstance(setting.value, str) and not may_be_text and not launch.launcher.is_flag(setting):
            yield not_a(setting, f"{setting.whole}, without quotes", _LAUNCHER)


@rule("warning")
def precision_overruled(launch: Launch) -> Faults:
    """The script's `bf16` or `fp16`, or TRL's default, beats a different `mixed_precision`."""
    option = launch.option("mixed_precision")
    asked = option.choice(("bf16", "fp16"))
    if asked is None or not launch.knows_arguments:
        return
    script = launch.script_precision
    if script not in ("no", asked):
        winner = f"the script's {script}" if launch.argument(script).given else "TRL's default, bf16"
        message = f"mixed_precision {asked} loses to {winner}."
        yield Fault(option, message, f"Pass --{asked} to the script, or drop this key.")
    elif launch.argument(asked).switch is False and launch.deepspeed is None:
        message = f"Training is in {asked}: setting the script's {asked} to false does not undo this key."
        yield Fault(option, message, "Set mixed_precision to 'no'.")
