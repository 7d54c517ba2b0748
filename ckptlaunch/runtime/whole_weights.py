"""Give a script whole weights on whichever ranks it saves, and let only one rank write each file."""

import importlib.util
import os
import socket
from collections.abc import Callable
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ckptlaunch.common import patching
from ckptlaunch.runtime.accelerator import trained_model
from ckptlaunch.runtime.host_copies import Weights
from ckptlaunch.runtime.meetings import Errand, Meetings, Purpose, is_called_by_a_sharding_library
from ckptlaunch.runtime.rank import BAD_INPUT, Rank
from ckptlaunch.runtime.recorder import Recorder
from ckptlaunch.runtime.sharded_model import ShardedModel, cut_like
from ckptlaunch.runtime.user_script import place_in_script

RESCUED_WEIGHTS = "rescued_weights.pt"


def _unused(path: Path) -> Path:
    """The path, or one with a number added, so that an earlier run's rescued weights stay."""
    numbered = (path.with_stem(f"{path.stem}_{number}") for number in count(2))
    return next(each for each in chain([path], numbered) if not os.path.lexists(each))


class WholeWeights:
    """Patches the ways of saving. They change nothing until the trained model has been prepared."""

    def __init__(self, rank: Rank, recorder: Recorder) -> None:
        self.rank = rank
        self.recorder = recorder
        self.meetings = Meetings(self._do, self._stop_as_the_ranks_part)
        self.model: ShardedModel

    def install(self, with_transformers: bool) -> None:
        self.meetings.install()
        patching.around("accelerate:Accelerator.prepare")(self._prepare)
        patching.around("accelerate:Accelerator.save_state")(self._save_state)
        patching.around("torch:save", "safetensors.torch:save_file")(self._write_file)
        if not self.rank.spec.layout.strategy.shards_weights:
            return
        self.meetings.leave_own_gathering_alone(self.rank.spec.layout)
        patching.around("torch.nn:Module.state_dict")(self._state_dict)
        patching.around("torch.nn:Module.load_state_dict")(self._load_state_dict)
        patching.around("accelerate:Accelerator.get_state_dict")(self._get_state_dict)
        if with_transformers:
            patching.around("transformers:PreTrainedModel.save_pretrained")(self._save_pretrained)
        if with_transformers and self.rank.spec.layout.strategy.partitions_on_load:
            patching.around("transformers:PreTrainedModel.from_pretrained")(self.meetings.in_step)
        if with_transformers and not self.rank.spec.training.is_own_loop:
            # The Trainer keeps its ranks in step. What the script does with the model afterwards is ours to look after.
            patching.around("transformers:Trainer.(train|evaluate|predict)")(self.meetings.in_step)
            patching.around("transformers:Trainer.save_model")(self._save_model)
        if with_transformers and importlib.util.find_spec("peft"):
            patching.around("peft:PeftModel.save_pretrained")(self._save_pretrained)

    def _prepare(self, prepare: Any, accelerator: Any, *objects: Any, **kwargs: Any) -> Any:
        model = trained_model(objects)
        is_first = self.recorder.model is None
        is_a_later_stage = model is getattr(self.rank.trainer, "model", None) and not is_first
        if model is None or not (is_first or (is_a_later_stage and not self.model.includes(model))):
            return self.meetings.in_step(prepare, accelerator, *objects, **kwargs)
        self.model = ShardedModel(accelerator, model)
        prepared = self.meetings.in_step(prepare, accelerator, *objects, **kwargs)
        wrapped = self.recorder.model or model
        self.model.was_prepared_as(wrapped)
        self.meetings.begin()
        if self.rank.spec.layout.strategy.shards_weights:
            for module in {wrapped, model}:
                # A function, since a copy of the model would copy the object behind a method.
                module.register_forward_pre_hook(
                    lambda *_: self.meetings.before_the_model_runs(), prepend=True
                )
            register_optimizer_step_pre_hook(self.meetings.before_the_model_runs)
        return prepared

    def _is_sharded(self, module: object) -> bool:
        return self.meetings.are_open and self.model.includes(module)

    def _state_dict(self, original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not self._is_sharded(module):
            return original(module, *args, **kwargs)
        if is_called_by_a_sharding_library():
            with self.meetings.suspended():
                return original(module, *args, **kwargs)
        weights = self.model.part_for(module, self.meetings.ask(Errand("gather for each")))
        destination = kwargs.get("destination")
        if destination is None:
            destination = type(weights)()
        destination.update((kwargs.get("prefix", "") + name, value) for name, value in weights.items())
        return destination

    def _load_state_dict(
        self, original: Any, module: nn.Module, state_dict: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Lets FSDP2 take back the whole weights that `state_dict` gave."""
        if self._is_sharded(module) and self.rank.spec.layout.uses_fsdp2:
            with self.meetings.suspended():
                state_dict = cut_like(state_dict, module.state_dict())
        return original(module, state_dict, *args, **kwargs)

    def _get_state_dict(self, original: Any, accelerator: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        """As in accelerate, only one of the ranks that ask is given the weights."""
        module = getattr(model, "_orig_mod", model)
        if not self._is_sharded(module):
            return original(accelerator, model, *args, **kwargs)
        return self.model.part_for(module, self.meetings.ask(Errand("gather for one")))

    def _save_pretrained(
        self, save: Any, module: Any, save_directory: Any, *args: Any, **kwargs: Any
    ) -> None:
        if not self._is_sharded(module):
            save(module, save_directory, *args, **kwargs)
            return
        given = kwargs.pop("state_dict", None)
        if not kwargs.get("is_main_process", True):
            Path(save_directory).mkdir(parents=True, exist_ok=True)
            return

        def write(weights: Weights) -> None:
            state_dict = given or self.model.part_for(module, weights)
            save(module, save_directory, *args, state_dict=state_dict, **kwargs)

        if self.model.has_shards_in(given):
            self._ask_to_stop_for_shards()
        elif given:
            self.meetings.ask(Errand("write", (Path(save_directory).absolute(),)), partial(write, {}))
        elif given is None:
            self.meetings.ask(Errand("gather and write", (Path(save_directory).absolute(),)), write)

    def _write_file(self, write: Any, *args: Any, **kwargs: Any) -> None:
        """Stands in for `torch.save` and safetensors' `save_file`."""
        keywords = (kwargs[name] for name in ("obj", "tensors", "f", "filename") if name in kwargs)
        saved, target, *_ = (*args, *keywords, None, None)
        path = target if isinstance(target, str | os.PathLike) else getattr(target, "name", None)
        is_the_scripts = self.meetings.are_open and not is_called_by_a_sharding_library()
        if not is_the_scripts or not isinstance(path, str | os.PathLike):
            write(*args, **kwargs)
        elif self.rank.spec.layout.strategy.shards_weights and self.model.has_shards_in(saved):
            self._ask_to_stop_for_shards()
        else:  # each node writes in its turn, as it may have a disk of its own
            errand = Errand("write", (Path(path).absolute(), socket.gethostname()))
            self.meetings.ask(errand, partial(write, *args, **kwargs))

    def _save_state(
        self, save: Any, accelerator: Any, output_dir: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if not self.meetings.are_open or accelerator is not self.model.accelerator:
            return save(accelerator, output_dir, *args, **kwargs)
        folder = output_dir and os.fspath(output_dir)
        return self.meetings.ask(Errand("save state", (folder, args, kwargs)))

    def _save_model(self, save: Any, trainer: Any, output_dir: Any = None, *args: Any, **kwargs: Any) -> Any:
        if not self.meetings.are_open or trainer is not self.rank.trainer:
            return self.meetings.in_step(save, trainer, output_dir, *args, **kwargs)
        folder = output_dir and os.fspath(output_dir)
        return self.meetings.ask(Errand("save the Trainer's model", (folder, args, kwargs)))

    def _do(self, errand: Errand, askers: list[int], write: Callable[..., None]) -> Any:
        """Does this rank's share of an errand."""
        is_first_asker = self.rank.number == askers[0]
        with self.recorder.pause("save"):
            match errand:
                case Errand("gather for each"):
                    return self.model.gather(askers)
                case Errand("gather for one"):
                    return self.model.gather(askers[:1])
                case Errand("gather and write"):
                    weights = self.model.gather(askers[:1])
                    if is_first_asker:
                        write(weights)
                case Errand("write") if is_first_asker:
                    write()
                case Errand("save state", (folder, args, kwargs)):
                    return self.model.accelerator.save_state(folder, *args, **kwargs)
                case Errand("save the Trainer's model", (folder, args, kwargs)):
                    # Not a subclass's method, which has run already on the ranks that ask.
                    patching.look_up("transformers:Trainer.save_model")(
                        self.rank.trainer, folder, *args, **kwargs
                    )
                case Errand("stop", (why,)):
                    self._rescue_and_stop(why)
        return None

    def _ask_to_stop_for_shards(self) -> None:
        why = f"{place_in_script()} saves one rank's pieces of the weights. Save model.state_dict() instead"
        self.meetings.ask(Errand("stop", (why,)))

    def _stop_as_the_ranks_part(self, purposes: list[Purpose]) -> None:
        other = next(number for number, purpose in enumerate(purposes) if purpose != purposes[0])
        doing = [purposes[number].name.lower().replace("_", " ") for number in (0, other)]
        self._rescue_and_stop(
            f"rank 0 {doing[0]} while rank {other} {doing[1]} (this rank is at {place_in_script()}). "
            "Every rank must make the same calls of a sharded model"
        )

    def _rescue_and_stop(self, why: str) -> NoReturn:
        """Stops every rank, once the weights are safe in the run's folder."""
        path = _unused(self.recorder.folder.path / RESCUED_WEIGHTS)
        self.meetings.wait_for_all()  # so that every rank names the same file
        if self.rank.spec.layout.strategy.shards_weights:
            weights = self.model.gather([0])
        else:
            weights = self.model.inner.state_dict()
        if self.rank.number == 0:
            torch.save(weights, path)
        self.meetings.wait_for_all()
        self.rank.stop(f"{why}, or use --strategy ddp. The whole weights so far are in {path}.", BAD_INPUT)
