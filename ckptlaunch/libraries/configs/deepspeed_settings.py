"""What a DeepSpeed config asks for, with DeepSpeed's defaults filled in."""

from typing import Any, Literal

from ckptlaunch.common.documents import KeyPath
from ckptlaunch.libraries.configs.launcher import Launcher
from ckptlaunch.libraries.configs.settings import Config, Setting

Offloadable = Literal["optimizer", "param"]

_ACCELERATES_STAGE = 2  # what it puts in place of "auto", or of nothing
_OLD_OFFLOAD_KEYS = {"optimizer": "cpu_offload", "param": "cpu_offload_param"}
_PRECISION_SECTIONS = {"bf16": "bf16", "bfloat16": "bf16", "fp16": "fp16"}


def zero_stage(config: Config) -> Setting:
    """The ZeRO stage. Its value is None if it is no number."""
    setting = config.at("zero_optimization", "stage")
    if not setting.given:
        return setting.holding(0)
    return setting.holding(_ACCELERATES_STAGE if setting.value == "auto" else setting.whole)


def offload_settings(config: Config, what: Offloadable) -> tuple[Setting, Setting]:
    """The device that something is offloaded to, and the older switch for the same."""
    return (
        config.at("zero_optimization", f"offload_{what}", "device"),
        config.at("zero_optimization", _OLD_OFFLOAD_KEYS[what]),
    )


def offloading(config: Config, what: Offloadable) -> Setting | None:
    """The setting that asks for an offload, if one does."""
    device, old_switch = offload_settings(config, what)
    if device.choice(("cpu", "nvme")):
        return device
    return old_switch if old_switch.switch else None


def precision_switches(config: Config, *, on: bool) -> list[Setting]:
    """The switches that turn a 16-bit precision on, or off. Each holds the name of its precision."""
    switches = ((config.at(key, "enabled"), name) for key, name in _PRECISION_SECTIONS.items())
    return [switch.holding(name) for switch, name in switches if switch.switch is on]


def uses_cpu_adam(config: Config) -> bool:
    """Whether DeepSpeed's compiled CPU optimizer steps. Offload brings it, unless the config opts out."""
    if not zero_stage(config).value or not offloading(config, "optimizer"):
        return False
    if config.at("optimizer").value:
        return not config.at("optimizer", "params", "torch_adam").switch
    return config.at("zero_force_ds_cpu_optimizer").value is not False


def inline_deepspeed(launcher: Launcher) -> Config:
    """The config that accelerate builds from its own options when no file is named."""
    option = launcher.option
    data: dict[str, Any] = {"train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto"}
    moved: dict[KeyPath, Setting] = {}

    def put(name: str, source: Setting, value: Any) -> None:
        *parents, key = name.split(".")
        place = data
        for parent in parents:
            place = place.setdefault(parent, {})
        place[key] = value
        moved[(*parents, key)] = source

    for name in ("gradient_accumulation_steps", "gradient_clipping"):
        number = option(name).number
        put(name, option(name), "auto" if number is None else number)
    stage = option("zero_stage")._replace(given=True)  # accelerate writes one in any case
    put("zero_optimization.stage", stage, _ACCELERATES_STAGE if stage.value is None else stage.whole)
    saves = option("zero3_save_16bit_model")
    gathers = str(saves.value).lower() == "true"
    put("zero_optimization.stage3_gather_16bit_weights_on_model_save", saves, gathers)
    for name in ("offload_optimizer", "offload_param"):
        device = option(f"{name}_device")
        put(f"zero_optimization.{name}.device", device, str(device.value).lower())
    precision = option("mixed_precision")
    if half := precision.choice(("bf16", "fp16")):
        put(f"{half}.enabled", precision, True)
    return Config(stage.file, data, {(): stage.line} if stage.line else {}, moved)
