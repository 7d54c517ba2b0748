"""Let FSDP2 save and resume an optimizer that does not hold one state for each parameter, as torch expects.

Plain SGD holds none, nor does a parameter that has had no gradient yet. Adagrad holds too many.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ckptlaunch.common import patching
from ckptlaunch.runtime.ranks_together import from_first_rank


def install() -> None:
    @patching.around("transformers:Trainer._save_optimizer_and_scheduler")
    def save(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if trainer.accelerator.is_fsdp2:
            _forget_replaced_parameters(trainer.optimizer)
        return original(trainer, *args, **kwargs)

    @patching.around("transformers:Trainer._load_optimizer_and_scheduler")
    def load(original: Any, trainer: Any, checkpoint: str | None) -> Any:
        if not trainer.accelerator.is_fsdp2:
            return original(trainer, checkpoint)
        _forget_replaced_parameters(trainer.optimizer)
        set_state = partial(_set_state, trainer.args.device)
        with (
            patching.around("torch.distributed.checkpoint:load")(_load_shards),
            patching.around("torch.distributed.checkpoint.state_dict:set_optimizer_state_dict")(set_state),
        ):
            return original(trainer, checkpoint)


def _forget_replaced_parameters(optimizer: Any) -> None:
    """Adagrad makes its state when it is built, for parameters whose place the shards then take."""
    present = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    for parameter in [each for each in optimizer.state if id(each) not in present]:
        del optimizer.state[parameter]


def _load_shards(load: Any, *, state_dict: dict[str, Any], storage_reader: Any, **kwargs: Any) -> None:
    """torch makes up a state for every parameter, and demands to find each in the checkpoint."""
    saved = {path[2] for path in storage_reader.read_metadata().planner_data.values() if path[1] == "state"}
    states = state_dict["optimizer"]["state"]
    for name in states.keys() - saved:
        del states[name]
    load(state_dict=state_dict, storage_reader=storage_reader, **kwargs)


def _set_state(
    device: torch.device, original: Any, model: Any, optimizer: Any, saved: Any, *, options: Any
) -> None:
    # Only rank 0 has read a checkpoint that is not sharded.
    groups, with_state = from_first_rank(saved and (saved["param_groups"], set(saved["state"])), device)
    without_state = []
    for group, saved_group in zip(optimizer.param_groups, groups, strict=True):
        named = zip(saved_group["params"], group["params"], strict=True)
        without_state += [parameter for name, parameter in named if name not in with_state]
        # The scheduler's own state would leave the first step at the initial rate.
        group.update({key: value for key, value in saved_group.items() if key != "params"})
    if not options.full_state_dict:  # torch 2.8 looks every name up, strict or not
        saved["state"] = {name: {} for group in groups for name in group["params"]} | saved["state"]
    if with_state:
        original(
            model, optimizer, saved, options=replace(options, strict=options.strict and not without_state)
        )
    for parameter in without_state:
        optimizer.state.pop(parameter, None)  # torch makes up a state for each before it loads
