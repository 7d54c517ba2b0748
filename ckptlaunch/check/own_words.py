"""Say findings and changes in a recipe's own keys."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ckptlaunch.check.launch import Launch
from ckptlaunch.job.schema import change_flags
from ckptlaunch.job.strategies import strategy_named
from ckptlaunch.libraries import trainer_table as table
from ckptlaunch.libraries.recipes.recipe_reading import Edits, Reading, StockDeepSpeed
from ckptlaunch.libraries.task_arguments import (
    COLOCATE_ARGUMENTS,
    GENERATION_ARGUMENTS,
    PRECOMPUTE,
    vllm_switches,
)

_OF_THE_HARDWARE = ("gpus", "nodes", "gpu_type", "gpu_memory", "host_memory")
PLACEMENT = ("strategy", "offload")
# The job keys that every framework has one key for.
_IN_EVERY_RECIPE = ("micro_batch", "grad_accum", "seq_len", "optimizer", "lora_dora")


def reworded(text: str, recipe: Reading) -> str:
    """The text with the recipe's names for the Trainer's arguments and for job keys."""
    own = {**recipe.framework.terms, **recipe.own_names}
    own["seq_len"] = own["max_length"]
    own["modules_to_save"] = own.get("lora_modules_to_save", "lora_modules_to_save")
    return re.sub(r"(?<![\w./-])\w+", lambda found: own.get(found[0], found[0]), text)


def change_text(launch: Launch, change: Mapping[str, Any]) -> str | None:
    """A change of job keys as an instruction, such as "set `micro_batch_size: 2`". None if the recipe cannot say it."""
    edits = edits_for(launch, change)
    if edits is None:
        return None
    settings = [f"`{key}: {_as_yaml(value)}`" for key, value in edits.items()]
    hardware = " ".join(change_flags({key: change[key] for key in _OF_THE_HARDWARE if key in change}))
    parts = [f"set {_listed(settings)}"] if settings else []
    return " and ".join([*parts, f"use {hardware}"] if hardware else parts)


def edits_for(launch: Launch, change: Mapping[str, Any]) -> Edits | None:
    """The recipe's keys and values for a change of job keys, less the hardware. None if it cannot say them all."""
    parts = [_edits(launch, key, change[key]) for key in change if key not in (*_OF_THE_HARDWARE, *PLACEMENT)]
    if not change.keys().isdisjoint(PLACEMENT):
        parts.append(_placement_edits(launch, change))
    if any(part is None for part in parts):
        return None
    return {key: value for part in parts for key, value in (part or {}).items()}


def _edits(launch: Launch, key: str, value: Any) -> Edits | None:
    recipe = launch.recipe
    edits = _in_every_recipe(launch, key, value)
    if recipe is None:
        return edits or _only_in_trls(launch, key, value)
    if (in_its_own_way := recipe.framework.edits(recipe, key, value)) is not None:
        return in_its_own_way
    return edits and {recipe.own_names.get(name, name): value for name, value in edits.items()}


def _in_every_recipe(launch: Launch, key: str, value: Any) -> Edits | None:
    job = launch.plan.job if launch.plan else None
    if key == "seq_len" and job and job.seq_len and job.completion_len:
        completion = job.completion_len - (job.seq_len - value)  # nothing shortens the prompts
        return {GENERATION_ARGUMENTS["completion_len"]: completion} if completion > 0 else None
    if key == "seq_len" and launch.recipe is None:
        return {_name_of_the_length(launch): value}
    if key in _IN_EVERY_RECIPE:
        return table.as_arguments(**{key: value})
    if key == "eval_batch":
        return {table.EVAL_BATCH: value}
    if launch.task.can_generate and key in ("completion_len", "num_generations"):
        return {GENERATION_ARGUMENTS[key]: value}
    return None


def _name_of_the_length(launch: Launch) -> str:
    names = table.ARGUMENTS["seq_len"].names
    config = launch.trl_config
    accepted = [name for name in names if config and config.has(name, launch.versions["trl"])]
    return launch.argument(*(accepted or names)).key


def _only_in_trls(launch: Launch, key: str, value: Any) -> Edits | None:
    """The edits that only a recipe of the Trainer's or TRL's own arguments takes."""
    match key, value:
        case "activation_checkpointing", "full" | "none" if not (
            launch.fsdp and launch.fsdp.checkpointing.value
        ):
            usual = table.checkpointing_switch(launch.versions)
            return {launch.checkpointing.key if launch.checkpointing.given else usual: value == "full"}
        case ("kernels", "liger") | ("loss", "fused"):
            return table.liger_switches(with_its_loss=True)
    config, version = launch.trl_config, launch.versions["trl"]
    if config is None:
        return None
    match key, value:
        case "mode", "lora" | "qlora":
            return table.adapter_switch(value) | ({"load_in_4bit": True} if value == "qlora" else {})
        case "dtype", _:
            return {"dtype" if launch.has("trl_dtype_only") else "torch_dtype": table.TORCH_DTYPES[value]}
        case "attention", _:
            return table.as_arguments(attention=value)
        case "reference", "precomputed":
            return {PRECOMPUTE: True}
    name = (GENERATION_ARGUMENTS | COLOCATE_ARGUMENTS).get(key, key)
    edits = vllm_switches(value) if key == "vllm" else {name: value}
    return edits if all(config.has(name, version) for name in edits) else None


def _placement_edits(launch: Launch, change: Mapping[str, Any]) -> Edits | None:
    """Another framework's recipe chooses its sharding by naming one of the DeepSpeed files that come with it."""
    if launch.recipe is None or launch.plan is None:
        return None
    job = launch.plan.job
    strategy = strategy_named(change.get("strategy", job.strategy))
    offload = tuple(change.get("offload", job.offload) or ())
    if launch.fsdp:
        offloads_state = (
            strategy.uses_fsdp and offload == ("optimizer", "params") and "strategy" not in change
        )
        is_in_the_recipe = "cpu_offload" in launch.recipe.own_names
        return {"fsdp_config.offload_params": True} if offloads_state and is_in_the_recipe else None
    if strategy.zero_stage is None:
        return None
    wanted = StockDeepSpeed(strategy.zero_stage, offload)
    paths = [path for path, stock in launch.recipe.framework.stock_deepspeed.items() if stock == wanted]
    return {"deepspeed": paths[0]} if paths else None


def _as_yaml(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _listed(items: list[str]) -> str:
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"
