"""FSDP as the launcher or the Trainer sets it up, with their defaults filled in."""

from typing import NamedTuple

from ckptlaunch.job.strategies import Strategy, fsdp1_strategy, fsdp2_strategy
from ckptlaunch.libraries.accelerate_keys import SHARDING_STRATEGIES, STATE_DICT_TYPES, WRAP_POLICIES
from ckptlaunch.libraries.configs.launcher import Launcher
from ckptlaunch.libraries.configs.settings import Config, Setting

REPLICAS_OPTION = "parallelism_config_dp_replicate_size"


class Fsdp(NamedTuple):
    """Each setting holds the value in force, whether or not it was given."""

    at: Setting  # what turns FSDP on
    by_trainer: bool
    version: int
    sharding: Setting  # by FSDP1's name, in either version
    replicas: int | None  # copies of the model, where the config counts them
    wrap_policy: Setting
    layer_classes: Setting
    state_dict: Setting
    offload: Setting
    one_rank_loads: Setting
    checkpointing: Setting
    original_parameters: Setting

    @property
    def strategy(self) -> Strategy:
        return fsdp1_strategy(self.sharding.value)


def launcher_fsdp(launcher: Launcher, version: int | None = None) -> Fsdp:
    """Reads the launcher's options, as `version` of FSDP would if one is given."""
    option = launcher.option
    if version is None:
        version = 2 if option("fsdp_version").whole == 2 else 1
    if version == 1:
        named = option("fsdp_sharding_strategy")
        sharding = named.holding(named.choice(SHARDING_STRATEGIES, numbered=True) or "FULL_SHARD")
        saved_as = "FULL_STATE_DICT"
    else:
        sharding = _fsdp2_sharding(option("fsdp_reshard_after_forward"), option(REPLICAS_OPTION))
        saved_as = "SHARDED_STATE_DICT"
    return Fsdp(
        at=option("use_fsdp") if option("use_fsdp").given else option("distributed_type"),
        by_trainer=False,
        version=version,
        sharding=sharding,
        replicas=option(REPLICAS_OPTION).positive if version == 2 else None,
        wrap_policy=_choice(option("fsdp_auto_wrap_policy"), WRAP_POLICIES, "NO_WRAP"),
        layer_classes=option("fsdp_transformer_layer_cls_to_wrap"),
        state_dict=_choice(option("fsdp_state_dict_type"), STATE_DICT_TYPES, saved_as),
        offload=_switch(option("fsdp_offload_params"), False),
        one_rank_loads=_switch(option("fsdp_cpu_ram_efficient_loading"), True),
        checkpointing=_switch(option("fsdp_activation_checkpointing"), False),
        original_parameters=_switch(option("fsdp_use_orig_params"), True),
    )


def _fsdp2_sharding(reshard: Setting, replicas: Setting) -> Setting:
    """FSDP2 says with two settings what FSDP1 says with one name."""
    has_replicas = (replicas.positive or 1) > 1
    strategy = fsdp2_strategy(reshards_after_forward=reshard.switch is not False, has_replicas=has_replicas)
    deciding = replicas if strategy.shards_within_node else reshard
    return deciding.holding(strategy.fsdp1_name)


def trainer_fsdp(flag: Setting, config: Config, default_version: int) -> Fsdp:
    """Reads the Trainer's `fsdp` and `fsdp_config` arguments."""

    def at(key: str) -> Setting:
        return config.at(f"fsdp_{key}" if f"fsdp_{key}" in config.data else key)

    words = [word.upper() for word in fsdp_words(flag)]
    classes = at("transformer_layer_cls_to_wrap")
    if isinstance(classes.value, list):
        classes = classes.holding(",".join(map(str, classes.value)))
    wraps = default_version == 2 or "AUTO_WRAP" in words
    usual_policy = "TRANSFORMER_BASED_WRAP" if wraps else "NO_WRAP"
    return Fsdp(
        at=flag,
        by_trainer=True,
        version=at("version").whole or default_version,
        sharding=flag.holding(_trainer_sharding(at("reshard_after_forward"), words)),
        replicas=None,
        wrap_policy=_choice(at("auto_wrap_policy"), WRAP_POLICIES, usual_policy),
        layer_classes=classes,
        state_dict=_choice(at("state_dict_type"), STATE_DICT_TYPES, "FULL_STATE_DICT"),
        offload=_switch(at("cpu_offload"), "OFFLOAD" in words),
        one_rank_loads=_switch(at("cpu_ram_efficient_loading"), False),
        checkpointing=_switch(at("activation_checkpointing"), False),
        original_parameters=_switch(at("use_orig_params"), True),
    )


def _trainer_sharding(reshard: Setting, words: list[str]) -> str:
    if reshard.switch is False:
        return "SHARD_GRAD_OP"
    in_the_flag = (word for word in words if word in SHARDING_STRATEGIES)
    return reshard.choice(SHARDING_STRATEGIES) or next(in_the_flag, "FULL_SHARD")


def fsdp_words(flag: Setting) -> list[str]:
    """The options in the Trainer's `--fsdp "full_shard auto_wrap"`."""
    if flag.switch:
        return []
    values = flag.value if isinstance(flag.value, list) else [flag.value]
    return " ".join(map(str, values)).split()


def _switch(setting: Setting, default: bool) -> Setting:
    return setting.holding(default if setting.switch is None else setting.switch)


def _choice(setting: Setting, names: tuple[str, ...], default: str) -> Setting:
    """The setting under its standard name. A value that is not valid stays as it was written."""
    if setting.value is None:
        return setting.holding(default)
    return setting.holding(setting.choice(names, numbered=names is not WRAP_POLICIES) or setting.value)
