"""Read how a script that uses neither an Accelerator nor a Trainer spreads itself over ranks."""

import ast
import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ckptlaunch.common.documents import read_document
from ckptlaunch.common.errors import InputError
from ckptlaunch.job.strategies import (
    STRATEGIES,
    Strategy,
    fsdp1_strategy,
    fsdp2_strategy,
    unsharded_strategy,
    zero_strategy,
)
from ckptlaunch.libraries.script_outline import Outline
from ckptlaunch.libraries.script_syntax import name_of

_LARGEST_CONFIG = 2**16  # bytes
_START_A_GROUP = ("init_process_group", "init_device_mesh", "init_distributed")
_NEED_A_GROUP = ("get_rank", "get_world_size", "all_reduce", "DistributedSampler")
_BELONG_TO_A_LAUNCHER = ("prepare", "PartialState", "accelerator", "Fabric", "fabric")


class OwnParallelism(NamedTuple):
    """What a script's source shows. With no `strategies`, it is one plain process."""

    strategies: tuple[Strategy, ...]  # those that it may use, from the one that needs the most memory
    shown_by: str  # a file and a line, and what is called there
    always_checkpoints: bool
    fsdp_version: int | None = None
    moves_the_model: bool = False  # to a device, which may be before it is sharded
    spawns: bool = False  # it starts its ranks itself

    @property
    def may_shard(self) -> bool:
        return any(strategy.is_sharded for strategy in self.strategies)


def read_own_parallelism(outline: Outline, settings: Mapping[str, Any]) -> OwnParallelism | None:
    """None where the script's training is out of sight, and so may use accelerate after all."""
    if outline.uses(*_BELONG_TO_A_LAUNCHER) or not outline.calls("backward"):
        return None
    wrappers = list(_wrappers(outline, settings))
    calls = [call for call, _ in wrappers] or outline.calls(*_START_A_GROUP, *_NEED_A_GROUP)
    spawns = [call for call in outline.calls("spawn", "start_processes") if calls]
    if not calls:
        backward = outline.calls("backward")[0]
        return OwnParallelism(
            strategies=(),
            shown_by=f"{outline.place(backward)} trains with no Accelerator and no process group",
            always_checkpoints=_always_checkpoints(outline),
        )
    possible = {strategy for _, strategies in wrappers for strategy in strategies}
    if all(
        outline.is_reached_through(call, lambda node: _is_conditional(outline, node)) for call, _ in wrappers
    ):
        possible.add(unsharded_strategy(one_process=False))  # with no wrapper, each rank holds everything
    versions = {"fully_shard": 2, "FullyShardedDataParallel": 1}
    used = {versions[name] for call in calls if (name := outline.called(call)) in versions}
    first = min(spawns or outline.calls(*_START_A_GROUP) or calls, key=lambda call: call.lineno)
    return OwnParallelism(
        strategies=tuple(sorted(possible, key=_how_much_it_shards)),
        shown_by=f"{outline.place(first)} calls {outline.called(first)}",
        always_checkpoints=_always_checkpoints(outline),
        fsdp_version=used.pop() if len(used) == 1 else None,
        moves_the_model=any(
            "model" in ast.unparse(call.func).lower() for call in outline.calls("to", "cuda")
        ),
        spawns=bool(spawns),
    )


def _how_much_it_shards(strategy: Strategy) -> tuple[bool, bool, bool, bool, str]:
    return (
        strategy.is_sharded,
        strategy.shards_gradients,
        strategy.shards_weights,
        strategy.needs_the_least_memory,
        strategy.name,
    )


def _wrappers(outline: Outline, settings: Mapping[str, Any]) -> Iterator[tuple[ast.Call, list[Strategy]]]:
    """Each call that wraps a model, with the strategies that it may make."""
    any_fsdp = [strategy for strategy in STRATEGIES.values() if strategy.uses_fsdp]
    for call in outline.calls("DistributedDataParallel"):
        yield call, [unsharded_strategy(one_process=False)]
    for call in outline.calls("fully_shard"):
        keywords = {keyword.arg: keyword.value for keyword in call.keywords}
        reshards = keywords.get("reshard_after_forward", ast.Constant(True))
        if isinstance(reshards, ast.Constant) and keywords.keys().isdisjoint((None, "mesh")):
            yield (
                call,
                [fsdp2_strategy(reshards_after_forward=reshards.value is not False, has_replicas=False)],
            )
        else:
            yield call, any_fsdp
    for call in outline.calls("FullyShardedDataParallel"):
        keywords = {keyword.arg: keyword.value for keyword in call.keywords}
        name = name_of(keywords["sharding_strategy"]) if "sharding_strategy" in keywords else "FULL_SHARD"
        is_written_out = name.isupper() and None not in keywords
        yield call, [fsdp1_strategy(name)] if is_written_out else any_fsdp
    for call in outline.calls("initialize") if outline.uses("deepspeed") else ():
        stages = _zero_stages(outline, settings) or {0, 1, 2, 3}
        yield call, [zero_strategy(stage) or unsharded_strategy(one_process=False) for stage in stages]


def _zero_stages(outline: Outline, settings: Mapping[str, Any]) -> set[int]:
    """The stages in the script's own mappings, and in the JSON files that it or its arguments name."""
    stages: list[Any] = []
    for node in outline.nodes:
        if isinstance(node, ast.Dict):
            for key, value in zip(node.keys, node.values, strict=True):
                if isinstance(key, ast.Constant) and key.value == "stage":
                    stages.append(value.value if isinstance(value, ast.Constant) else None)
    constants = (node.value for node in outline.nodes if isinstance(node, ast.Constant))
    for name in (*settings.values(), *constants):
        if isinstance(name, str) and name.endswith(".json") and _is_small_file(Path(name)):
            with contextlib.suppress(InputError, LookupError, TypeError):
                stages.append(read_document(Path(name)).data["zero_optimization"]["stage"])
    return set(stages) if all(isinstance(stage, int) for stage in stages) else set()


def _is_small_file(path: Path) -> bool:
    """Whether a file can be a config, and is not the script's data."""
    with contextlib.suppress(OSError, ValueError):
        return path.stat().st_size < _LARGEST_CONFIG
    return False


def _is_conditional(outline: Outline, node: ast.AST) -> bool:
    branches = (parent for _, parent in outline.lineage(node) if isinstance(parent, ast.If | ast.IfExp))
    return any("__main__" not in ast.unparse(branch.test) for branch in branches)


def _always_checkpoints(outline: Outline) -> bool:
    calls = outline.calls("gradient_checkpointing_enable", "apply_activation_checkpointing")
    return any(
        not outline.is_reached_through(call, lambda node: _is_conditional(outline, node)) for call in calls
    )
