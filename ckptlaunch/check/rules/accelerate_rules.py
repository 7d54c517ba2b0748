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
    """SageMaker configs have keys of their own, which are not checked."""
    return not launch.option("compute_environment").choice(("AMAZON_SAGEMAKER",))


@rule("error")
def accelerate_unknown_key(launch: Launch) -> Faults:
    """A top-level key or a launcher flag that accelerate does not have."""
    for setting in launch.accelerate.settings() if launch.accelerate and _is_local(launch) else ():
        if setting.key not in (*keys.TOP_LEVEL, *keys.OLD_TOP_LEVEL):
            home = next((name for name, known in keys.SECTION_KEYS.items() if setting.key in known), None)
            fix = (
                f"Move it under {home}, or delete it."
                if home
                else rename_or_delete(setting.key, keys.TOP_LEVEL)
            )
            yield Fault(setting, f"{_LAUNCHER} refuses the unknown key {shown(setting.key)}.", fix)
    for setting in (setting for flags in launch.launcher_flags for setting in flags.settings()):
        if setting.key not in keys.FLAGS and not setting.key.startswith(keys.UNLISTED_FLAG_PREFIXES):
            message = f"{_LAUNCHER} has no option {shown(setting.key)}, and stops."
            yield Fault(setting, message, rename_or_delete(setting.key, keys.FLAGS))


@rule("warning")
def accelerate_nested_key_ignored(launch: Launch) -> Faults:
    """A key inside a section that the launcher drops without a word."""
    for section, known in keys.SECTION_KEYS.items():
        for setting in launch.accelerate.settings(section) if launch.accelerate else ():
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
    if not _is_local(launch):
        return
    kind = launch.option("distributed_type")
    if launch.accelerate and not kind.given:
        yield Fault(kind, f"{_LAUNCHER} needs a distributed_type.", 'Add MULTI_GPU, FSDP, DEEPSPEED or "NO".')
    elif isinstance(kind.value, str) and kind.value not in keys.DISTRIBUTED_TYPES:
        fault = not_one_of(kind, keys.DISTRIBUTED_TYPES, _LAUNCHER)
        yield fault._replace(fix="Use MULTI_GPU.") if kind.value.upper() == "DDP" else fault
    if (where := launch.option("compute_environment")).given and where.value != "LOCAL_MACHINE":
        yield not_one_of(where, ["LOCAL_MACHINE"], _LAUNCHER)
    for name, choices in (("mixed_precision", keys.PRECISIONS), ("dynamo_backend", keys.DYNAMO_BACKENDS)):
        setting = launch.option(name)
        unread = name == "dynamo_backend" and launch.distributed_type == "DEEPSPEED"
        if setting.value is not None and not setting.choice(choices) and not unread:
            yield not_one_of(setting, [choice.lower() for choice in choices], _LAUNCHER)
    for name in keys.SECTIONS:
        if (section := launch.option(name)).value and not isinstance(section.value, dict):
            yield not_a(section, "a section of indented `key: value` lines", _LAUNCHER)
    if (
        (ids := launch.option("gpu_ids")).value is not None
        and not isinstance(ids.value, str)
        and not launch.launcher.is_flag(ids)
    ):
        yield not_a(ids, 'text in quotes, such as "0" or "0,1"', _LAUNCHER)
    yield from _invalid_numbers(launch)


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
        if setting.value is None or (name, setting.value) == ("num_processes", -1):
            continue
        if name == "num_processes" and setting.value in ("auto", "gpu") and may_be_text:
            continue  # torchrun counts the GPUs
        if name == "machine_rank" and not several_nodes:
            continue
        least = int(name.startswith("num_"))
        if setting.whole is None or setting.whole < least:
            yield not_a(setting, f"a whole number from {least}", _LAUNCHER)
        elif isinstance(setting.value, str) and not may_be_text and not launch.launcher.is_flag(setting):
            yield not_a(setting, f"{setting.whole}, without quotes", _LAUNCHER)


@rule("warning")
def precision_overruled(launch: Launch) -> Faults:
    """The script's `bf16` or `fp16`, or TRL's default, beats a different `mixed_precision`."""
    option, script = launch.option("mixed_precision"), launch.script_precision
    if (asked := option.choice(("bf16", "fp16"))) is None or not launch.knows_arguments:
        return
    if script not in ("no", asked):
        by = f"the script's {script}" if launch.argument(script).given else "TRL's default, bf16"
        yield Fault(
            option,
            f"mixed_precision {asked} loses to {by}.",
            f"Pass --{asked} to the script, or drop this key.",
        )
    elif launch.argument(asked).switch is False and launch.deepspeed is None:
        message = f"Training is in {asked}: setting the script's {asked} to false does not undo this key."
        yield Fault(option, message, "Set mixed_precision to 'no'.")
