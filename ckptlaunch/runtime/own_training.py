"""Observe a script that trains through no Accelerator. Nothing is applied to it but the check against the plan."""

import math
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ckptlaunch.common import patching
from ckptlaunch.runtime import observe
from ckptlaunch.runtime.accelerator import compare_model, note_optimizer
from ckptlaunch.runtime.layer_kernels import confirm_kernels
from ckptlaunch.runtime.rank import BAD_INPUT, Rank
from ckptlaunch.runtime.recorder import Recorder
from ckptlaunch.runtime.user_script import place_in_script


class OwnTraining:
    """The trained model is the first outermost module that is called with gradients on and weights to train."""

    def __init__(self, rank: Rank, recorder: Recorder) -> None:
        self.rank = rank
        self.recorder = recorder
        self._model: nn.Module | None = None
        self._passes = 0
        self._samples = 0  # in the largest pass

    def install(self) -> None:
        self._search = patching.around("torch.nn:Module._call_impl")(self._look_for_the_model)
        register_optimizer_step_pre_hook(self._before_update)
        register_optimizer_step_post_hook(self._after_update)

    def _look_for_the_model(self, call: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and any(weight.requires_grad for weight in module.parameters()):
            self._search.close()
            self._found(module)
            self._look(module, args, kwargs)
            output = call(module, *args, **kwargs)
            module.register_forward_pre_hook(lambda *given: self._look(*given), with_kwargs=True)
            return output
        return call(module, *args, **kwargs)

    def _found(self, model: nn.Module) -> None:
        rank = self.rank
        self._model = model
        strategy = observe.own_strategy(model)
        precision = observe.autocast_precision()
        self.recorder.started_by_itself(model, strategy, precision)
        if rank.spec.machine.gpus > 1 and strategy.one_process:
            rank.stop(
                "the script has started no process group, so each rank would train a copy of its own. Use --gpus 1.",
                BAD_INPUT,
            )
        if rank.spec.machine.gpus > 1 or strategy.is_sharded:
            rank.confirm("strategy", strategy.name)
        if precision != "no" or not strategy.is_sharded:  # FSDP and DeepSpeed can cast without autocast
            rank.confirm("mixed_precision", precision)
        inner = next(
            (module for module in model.modules() if hasattr(type(module), "get_input_embeddings")), None
        )
        if rank.estimated and inner is not None:
            compare_model(rank, inner)
            if rank.spec.layout.checkpoints and not observe.checkpoints_by_itself(model):
                rank.note("activation_checkpointing", "none")
        rank.confirm_fit()

    def _look(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        batch = kwargs.get("input_ids", args[0] if args else None)
        if not (torch.is_grad_enabled() and isinstance(batch, torch.Tensor) and batch.ndim >= 2):
            return
        rank, spec = self.rank, self.rank.spec
        samples = math.ceil(len(batch) / spec.training.task.sequences_per_sample)
        self._passes += 1
        self._samples = max(self._samples, samples)
        self.recorder.saw_batch(samples, batch)
        confirm_kernels(rank, self.recorder)
        if not batch.is_floating_point() and batch.shape[1] > spec.training.seq_len:
            rank.note("seq_len", batch.shape[1])
            rank.confirm_fit()

    def _before_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        """Only a whole step shows how many passes it has."""
        rank = self.rank
        if rank.has_trained or not self._passes:
            return
        self.recorder.facts["grad_accum"] = self._passes
        rank.refuse_if_demanded("global_batch", self._samples * self._passes * rank.spec.mesh.data_parallel)
        rank.note_split(self._samples, self._passes)
        note_optimizer(rank, optimizer)
        rank.confirm_fit()
        rank.has_trained = True

    def _after_update(self, *_: Any) -> None:
        self.recorder.updated()


def stop_if_the_plan_is_bypassed(rank: Rank, recorder: Recorder) -> None:
    """For a script that is taken to use accelerate: stops it if it trains without, and so out of the plan's reach."""

    def check(*_: Any) -> None:
        if recorder.model is not None or rank.trainer is not None:
            return
        ranks_are_apart = rank.spec.machine.gpus > 1 and not torch.distributed.is_initialized()
        if ranks_are_apart or rank.spec.layout.strategy.is_sharded:
            rank.stop(
                f"{place_in_script()} steps an optimizer, and no model has gone through accelerate, so "
                f"{rank.spec.layout.strategy.name} cannot reach it. Give the model to accelerator.prepare, or "
                "describe the script as it is, with --uses-accelerate false and its own --strategy and --gpus.",
                BAD_INPUT,
            )

    register_optimizer_step_pre_hook(check)
