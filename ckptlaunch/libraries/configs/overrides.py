"""Read a job's `accelerate` and `deepspeed` mappings.

They are fragments that are merged last into the rendered files. So what they state is a pin, and what
they leave out is ours to choose and is not the library's default.
"""

from collections.abc import Mapping
from typing import Any

from ckptlaunch.common.errors import InputError, shown
from ckptlaunch.job.schema import parse_value
from ckptlaunch.job.strategies import Backend
from ckptlaunch.libraries.accelerate_keys import SHARDING_STRATEGIES
from ckptlaunch.libraries.configs.deepspeed_settings import precision_switches, zero_stage
from ckptlaunch.libraries.configs.fsdp_settings import Fsdp, launcher_fsdp
from ckptlaunch.libraries.configs.launcher import Launcher
from ckptlaunch.libraries.configs.reader import Configs
from ckptlaunch.libraries.configs.settings import Config
from ckptlaunch.libraries.configs.uncovered import uncovered

_RENDERED_SECTIONS = ("zero_optimization", "bf16", "fp16")
_BACKEND_OF_TYPE = {"FSDP": Backend.FSDP, "DEEPSPEED": Backend.DEEPSPEED}


def read_overrides(accelerate: Mapping[str, Any], deepspeed: Mapping[str, Any], fsdp_version: int) -> Configs:
    """Reads the fragments for each backend that they still allow. `fsdp_version` holds unless they name one."""
    file = Config("accelerate", accelerate)
    launcher = Launcher(file=file, elsewhere=file)
    may_use_fsdp = launcher.distributed_type in (None, "FSDP")
    may_use_deepspeed = launcher.distributed_type in (None, "DEEPSPEED")
    return Configs(
        launcher=launcher,
        fsdp=_fsdp(launcher, launcher.option("fsdp_version").whole or fsdp_version) if may_use_fsdp else None,
        deepspeed=Config("deepspeed", deepspeed) if may_use_deepspeed else None,
    )


def _fsdp(launcher: Launcher, version: int) -> Fsdp:
    """Each version of FSDP ignores the other's key, but we render its own to match what the other says."""
    fsdp = launcher_fsdp(launcher, version)
    reshard = launcher.option("fsdp_reshard_after_forward")
    if not launcher.option("fsdp_sharding_strategy").given and (name := reshard.choice(SHARDING_STRATEGIES)):
        return fsdp._replace(sharding=reshard.holding(name))
    if fsdp.sharding.given:
        return fsdp
    other = launcher_fsdp(launcher, version=2 if version == 1 else 1)
    return fsdp._replace(sharding=other.sharding)


def pinned_keys(configs: Configs) -> dict[str, Any]:
    """The job keys that the fragments state, as clean values."""
    _refuse_erased_sections(configs)
    _refuse_unmodelled_stage(configs)
    keys = {key: setting.value for key, setting in configs.counts.items()}
    keys["mixed_precision"] = configs.precision.value or configs.launcher.option("mixed_precision").value
    keys["optimizer"] = configs.optimizer
    keys["fsdp_version"] = configs.launcher.option("fsdp_version").value
    if (strategy := configs.strategy) and strategy.given:
        keys["strategy"] = strategy.value.name
    if backend := _BACKEND_OF_TYPE.get(configs.launcher.distributed_type or ""):
        keys["backend"] = backend.value
    if (offload := configs.offload) and offload.given:
        keys["offload"] = offload.value.names
    if configs.fsdp and configs.fsdp.checkpointing.value:
        keys["activation_checkpointing"] = "full"
    settings = {
        "context_parallel": configs.context_parallel,
        "compile": configs.compile,
        "checkpoint_format": configs.checkpoint_format,
    }
    keys |= {key: setting.value for key, setting in settings.items() if setting and setting.given}
    return {key: parse_value(key, value) for key, value in keys.items() if value not in (None, "auto")}


def _refuse_erased_sections(configs: Configs) -> None:
    """A value that is no mapping would replace the whole of a section that we render."""
    for setting in configs.deepspeed.settings() if configs.deepspeed else ():
        if setting.key in _RENDERED_SECTIONS and not isinstance(setting.value, Mapping):
            raise InputError(
                f"deepspeed: {setting.key} is {shown(setting.value)}. Give a mapping of its keys, or remove it."
            )


def _refuse_unmodelled_stage(configs: Configs) -> None:
    if configs.deepspeed and (stage := zero_stage(configs.deepspeed)).given and stage.value not in (1, 2, 3):
        written = configs.deepspeed.at(*stage.path).value
        raise InputError(f"deepspeed: {stage.name} is {shown(written)}. Use 1, 2 or 3, or --strategy ddp.")


def precisions_turned_off(configs: Configs) -> list[str]:
    switches = precision_switches(configs.deepspeed, on=False) if configs.deepspeed else []
    return [switch.value for switch in switches]


def uncovered_overrides(configs: Configs) -> list[str]:
    """What the fragments ask for that the estimate does not follow."""
    return list(dict.fromkeys(found.what for found in uncovered(configs) if found.at.given))
