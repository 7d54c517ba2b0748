"""FSDP and DeepSpeed as the libraries set them up, with their defaults filled in."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ckptlaunch.check.findings import Config, Setting
from ckptlaunch.common.documents import KeyPath
from ckptlaunch.libraries.accelerate_keys import SHARDING_STRATEGIES, STATE_DICT_TYPES, WRAP_POLICIES

Options = Callable[[str], Setting]


class Fsdp(NamedTuple):
    """Each setting holds the value in force, whether or not it was given."""

    at: Setting  # what turns FSDP on
    by_trainer: bool
    version: int
    strategy: str  # by FSDP1's name
    wrap_policy: Setting
    layer_classes: Setting
    state_dict: Setting
    offload: Setting
    one_rank_loads: Setting
    checkpointing: Setting
    original_parameters: Setting


def _switch(setting: Setting, default: bool) -> Setting:
    return setting._replace(value=default if setting.switch is None else setting.switch)


def _choice(setting: Setting, names: tuple[str, ...], default: str) -> Setting:
    """A value that is not valid stays as it was written."""
    value = setting.choice(names, numbered=names is not WRAP_POLICIES)
    return setting._replace(value=default if setting.value is None else value or setting.value)


def launcher_fsdp(option: Options) -> Fsdp:
    version = 2 if option("fsdp_version").whole == 2 else 1
    if version == 1:
        strategy = option("fsdp_sharding_strategy").choice(SHARDING_STRATEGIES, numbered=True) or "FULL_SHARD"
    elif option("fsdp_reshard_after_forward").switch is False:
        strategy = "SHARD_GRAD_OP"
    else:
        replicas = option("parallelism_config_dp_replicate_size").positive or 1
        strategy = "HYBRID_SHARD" if replicas > 1 else "FULL_SHARD"
    saved_as = "FULL_STATE_DICT" if version == 1 else "SHARDED_STATE_DICT"
    return Fsdp(
        at=option("use_fsdp") if option("use_fsdp").given else option("distributed_type"),
        by_trainer=False,
        version=version,
        strategy=strategy,
        wrap_policy=_choice(option("fsdp_auto_wrap_policy"), WRAP_POLICIES, "NO_WRAP"),
        layer_classes=option("fsdp_transformer_layer_cls_to_wrap"),
        state_dict=_choice(option("fsdp_state_dict_type"), STATE_DICT_TYPES, saved_as),
        offload=_switch(option("fsdp_offload_params"), False),
        one_rank_loads=_switch(option("fsdp_cpu_ram_efficient_loading"), True),
        checkpointing=_switch(option("fsdp_activation_checkpointing"), False),
        original_parameters=_switch(option("fsdp_use_orig_params"), True),
    )


def fsdp_words(flag: Setting) -> list[str]:
    """The options in the Trainer's `--fsdp "full_shard auto_wrap"`."""
    if flag.switch:
        return []
    return " ".join(map(str, flag.value if isinstance(flag.value, list) else [flag.value])).split()


def trainer_fsdp(flag: Setting, config: Config, default_version: int) -> Fsdp:
    def at(key: str) -> Setting:
        return config.at(f"fsdp_{key}" if f"fsdp_{key}" in config.data else key)

    words, reshard = [word.upper() for word in fsdp_words(flag)], at("reshard_after_forward")
    named = reshard.choice(SHARDING_STRATEGIES) or next((w for w in words if w in SHARDING_STRATEGIES), None)
    classes = at("transformer_layer_cls_to_wrap")
    if isinstance(classes.value, list):
        classes = classes._replace(value=",".join(map(str, classes.value)))
    wraps = default_version == 2 or "AUTO_WRAP" in words
    return Fsdp(
        at=flag,
        by_trainer=True,
        version=at("version").whole or default_version,
        strategy="SHARD_GRAD_OP" if reshard.switch is False else named or "FULL_SHARD",
        wrap_policy=_choice(at("auto_wrap_policy"), WRAP_POLICIES, WRAP_POLICIES[0] if wraps else "NO_WRAP"),
        layer_classes=classes,
        state_dict=_choice(at("state_dict_type"), STATE_DICT_TYPES, "FULL_STATE_DICT"),
        offload=_switch(at("cpu_offload"), "OFFLOAD" in words),
        one_rank_loads=_switch(at("cpu_ram_efficient_loading"), False),
        checkpointing=_switch(at("activation_checkpointing"), False),
        original_parameters=_switch(at("use_orig_params"), True),
    )


def inline_deepspeed(option: Options) -> Config:
    """The config that accelerate builds when no file is named."""
    data: dict[str, Any] = {"train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto"}
    origins: dict[KeyPath, Setting] = {}

    def put(name: str, setting: Setting, value: Any) -> None:
        *parents, key = name.split(".")
        place = data
        for parent in parents:
            place = place.setdefault(parent, {})
        place[key], origins[(*parents, key)] = value, setting

    for name in ("gradient_accumulation_steps", "gradient_clipping"):
        put(name, option(name), "auto" if option(name).number is None else option(name).number)
    stage, saves, precision = (
        option("zero_stage"),
        option("zero3_save_16bit_model"),
        option("mixed_precision"),
    )
    put("zero_optimization.stage", stage, 2 if stage.value is None else stage.whole)
    put(
        "zero_optimization.stage3_gather_16bit_weights_on_model_save",
        saves,
        str(saves.value).lower() == "true",
    )
    for name in ("offload_optimizer", "offload_param"):
        device = option(f"{name}_device")
        put(f"zero_optimization.{name}.device", device, str(device.value).lower())
    if half := precision.choice(("bf16", "fp16")):
        put(f"{half}.enabled", precision, True)
    return Config(stage.file, data, {(): stage.line} if stage.line else {}, origins)
