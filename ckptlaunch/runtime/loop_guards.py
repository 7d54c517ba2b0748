"""Stop a hand-written loop, by its first step, if sharding would change how it trains.

Reading the script finds most such loops before launch. These checks are for those that it could not read.
"""

import math
from typing import Any, NoReturn
from weakref import WeakSet

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from ckptlaunch.common import patching
from ckptlaunch.runtime.rank import BAD_INPUT, Rank
from ckptlaunch.runtime.user_script import place_in_script


def install(rank: Rank) -> None:
    _guard_optimizers(rank)
    if rank.spec.layout.strategy.uses_deepspeed:
        _guard_deepspeed_steps(rank)
        _guard_deepspeed_clipping(rank)
    elif rank.spec.layout.uses_fsdp1:
        _guard_fsdp1_clipping(rank)
    if rank.spec.layout.overwrites_synced_gradients:
        _guard_fsdp1_accumulation(rank)


def _stop(rank: Rank, what: str, fix: str) -> NoReturn:
    strategy = rank.spec.layout.strategy.name
    rank.stop(f"{place_in_script()} {what}, so {strategy} would change the training. {fix}.", BAD_INPUT)


def _guard_optimizers(rank: Rank) -> None:
    """Sharding replaces the model's weights, and an optimizer that `prepare` is not given keeps the old ones."""
    optimizers: WeakSet[torch.optim.Optimizer] = WeakSet()

    @patching.around("torch.optim:Optimizer.__init__")
    def note(init: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        init(optimizer, *args, **kwargs)
        optimizers.add(optimizer)

    @patching.around("accelerate:Accelerator.prepare")
    def prepare(original: Any, accelerator: Any, *objects: Any, **kwargs: Any) -> Any:
        if rank.trainer is None and not rank.spec.layout.uses_fsdp1:  # FSDP1 keeps the weights' objects
            models = (given for given in objects if isinstance(given, torch.nn.Module))
            weights = {id(weight) for model in models for weight in model.parameters()}
            for optimizer in optimizers:
                stepped = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
                if stepped & weights and not any(given is optimizer for given in objects):
                    _stop(
                        rank, "prepares the model without its optimizer", "Give both to one call of prepare"
                    )
        return original(accelerator, *objects, **kwargs)


def _guard_deepspeed_steps(rank: Rank) -> None:
    """DeepSpeed steps inside `accelerator.backward`, and ignores the loop's `optimizer.step()`."""
    is_in_backward = False
    has_stepped_unasked = False

    @patching.around("accelerate:Accelerator.backward")
    def backward(original: Any, accelerator: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal is_in_backward, has_stepped_unasked
        if has_stepped_unasked and rank.trainer is None:
            _stop(
                rank, "accumulates gradients by hand", "Use accelerator.accumulate(model), or --backend fsdp"
            )
        is_in_backward = True
        try:
            return original(accelerator, *args, **kwargs)
        finally:
            is_in_backward = False
            has_stepped_unasked = accelerator.sync_gradients

    @patching.around("accelerate.utils.deepspeed:DeepSpeedOptimizerWrapper.step")
    def step(original: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal has_stepped_unasked
        has_stepped_unasked = False
        return original(*args, **kwargs)

    @patching.around("torch:Tensor.backward")
    def own_backward(original: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_in_backward and rank.trainer is None:
            _stop(rank, "calls loss.backward()", "Call accelerator.backward(loss), or use --backend fsdp")
        return original(*args, **kwargs)


def _guard_deepspeed_clipping(rank: Rank) -> None:
    """DeepSpeed clips as its config says, and ignores the loop's own call."""
    in_config = rank.spec.overrides.deepspeed.get("gradient_clipping", 0.0)
    applied = 1.0 if in_config == "auto" else float(in_config) or math.inf

    def check(max_norm: float, norm_type: float) -> None:
        if rank.trainer is None and (float(max_norm) != applied or float(norm_type) != 2):
            fix = f"Pass --deepspeed '{{gradient_clipping: {max_norm}}}' for a 2-norm, or use --backend fsdp"
            _stop(rank, f"clips to {max_norm}, while DeepSpeed's gradient_clipping is {in_config}", fix)

    @patching.around("accelerate:Accelerator.clip_grad_norm_")
    def clip(original: Any, accelerator: Any, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        check(max_norm, norm_type)
        return original(accelerator, parameters, max_norm, norm_type)

    @patching.around("torch.nn.utils:clip_grad_norm_")
    def torch_clip(
        original: Any, parameters: Any, max_norm: float, norm_type: float = 2, *args: Any, **kwargs: Any
    ) -> Any:
        check(max_norm, norm_type)
        return original(parameters, max_norm, norm_type, *args, **kwargs)


def _guard_fsdp1_clipping(rank: Rank) -> None:
    """Under FSDP1, torch's own clipping takes the norm of this rank's shards alone."""

    @patching.around("torch.nn.utils:clip_grad_norm_")
    def clip(original: Any, *args: Any, **kwargs: Any) -> Any:
        if rank.trainer is None and rank.spec.machine.gpus > 1:
            fix = "Call accelerator.clip_grad_norm_(model.parameters(), ...), or use --fsdp-version 2"
            _stop(rank, "clips by the norm of one rank's shards", fix)
        return original(*args, **kwargs)


def _guard_fsdp1_accumulation(rank: Rank) -> None:
    """With offload, FSDP1 adds up gradients only inside `no_sync`."""
    has_synced = False

    @patching.around("torch.distributed.fsdp:FullyShardedDataParallel.forward")
    def forward(original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal has_synced
        if rank.trainer is None and torch.is_grad_enabled() and module.check_is_root():
            if has_synced and any(weight.grad is not None for weight in module.parameters()):
                fix = "Use accelerator.accumulate(model), or --fsdp-version 2"
                _stop(rank, "accumulates gradients by hand, which offload overwrites", fix)
            has_synced = module._sync_gradients
        return original(module, *args, **kwargs)

    def stepped(*_: Any) -> None:
        nonlocal has_synced
        has_synced = False

    register_optimizer_step_post_hook(stepped)
