"""Take what a job's `accelerate` and `deepspeed` overrides state as pins, since they end up in the files."""

import math

from ckptlaunch.common.errors import InputError
from ckptlaunch.job.origin import Origin
from ckptlaunch.job.schema import spelled
from ckptlaunch.job.strategies import Backend, fsdp2_strategy, strategy_named
from ckptlaunch.libraries.accelerate_keys import MESH_DIMENSIONS
from ckptlaunch.libraries.configs.launcher import Launcher
from ckptlaunch.libraries.configs.overrides import pinned_keys, precisions_turned_off, read_overrides
from ckptlaunch.libraries.configs.reader import Configs
from ckptlaunch.libraries.optimizers import TORCH_ADAMW
from ckptlaunch.planning.draft import Draft
from ckptlaunch.planning.training_defaults import usual_fsdp_version

_ONCE_ONLY_IN_OVERRIDES = ("compile", "context_parallel", "checkpoint_format")


def pin_overrides(draft: Draft) -> None:
    configs = _configs(draft)
    origin = draft.origins["deepspeed" if draft["deepspeed"] else "accelerate"]
    for key, value in pinned_keys(configs).items():
        given = draft[key]
        if key == "offload" and "activations" in (given or ()):  # the configs have no say in that one
            value = ("activations", *value)
        if key == "strategy" and given and _agrees_on_resharding(given, value, configs):
            continue
        if key == "optimizer" and given in TORCH_ADAMW:
            continue
        if key == "checkpoint_format" and value == "sharded" and not _must_use_fsdp(draft):
            continue  # FSDP's options do not ask for FSDP, and a whole checkpoint is the larger
        if given not in (None, value) and not _gives_way(key, draft.origins[key]):
            raise InputError(
                f"{key} is {spelled(given)}, but the accelerate or deepspeed overrides make it "
                f"{spelled(value)}. Remove one."
            )
        draft.set(key, value, origin)
        draft.overridden.append(key)


def _gives_way(key: str, origin: Origin) -> bool:
    """A default does. So does a stored plan's value of a key that older plans left to their overrides."""
    return origin.is_assumed or (origin is Origin.STORED_PLAN and key in _ONCE_ONLY_IN_OVERRIDES)


def _must_use_fsdp(draft: Draft) -> bool:
    return (
        strategy_named(draft["strategy"]).uses_fsdp if draft["strategy"] else draft["backend"] == Backend.FSDP
    )


def refuse_unworkable_overrides(draft: Draft) -> None:
    """Checks the overrides against the values that were filled in after them."""
    configs = _configs(draft)
    if (precision := draft["mixed_precision"]) in precisions_turned_off(configs):
        raise InputError(
            f"mixed_precision is {precision}, but the deepspeed overrides turn {precision} off. "
            "Give another --mixed-precision, or remove the override."
        )
    _refuse_unworkable_mesh(draft, configs.launcher)


def _refuse_unworkable_mesh(draft: Draft, launcher: Launcher) -> None:
    sizes = {name: launcher.option(f"parallelism_config_{name}_size").positive for name in MESH_DIMENSIONS}
    sizes["cp"] = draft["context_parallel"]
    ranks = math.prod(size or 1 for size in sizes.values())
    if ranks > 1 and draft["fsdp_version"] == 1 and "parallelism_config" in draft["accelerate"]:
        raise InputError("The accelerate overrides have a parallelism_config, which needs --fsdp-version 2.")
    takes_the_rest = sizes["dp_shard"] is None
    if draft["gpus"] % ranks or (not takes_the_rest and ranks != draft["gpus"]):
        raise InputError(
            f"The sizes in the accelerate overrides' parallelism_config multiply to {ranks}, and gpus is "
            f"{draft['gpus']}. Change one."
        )


def _configs(draft: Draft) -> Configs:
    fsdp_version = draft["fsdp_version"] or usual_fsdp_version(draft)
    return read_overrides(draft["accelerate"], draft["deepspeed"], fsdp_version)


def _agrees_on_resharding(given: str, stated: str, configs: Configs) -> bool:
    """Whether the overrides set only one of FSDP2's two settings, and the job's strategy agrees with that one."""
    if configs.fsdp is None or configs.fsdp.sharding.key != "fsdp_reshard_after_forward":
        return False
    with_replicas = fsdp2_strategy(
        reshards_after_forward=not strategy_named(stated).keeps_gathered_weights, has_replicas=True
    )
    return configs.fsdp.replicas is None and strategy_named(stated).uses_fsdp and given == with_replicas.name
