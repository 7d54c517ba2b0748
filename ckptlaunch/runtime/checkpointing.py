"""Activation checkpointing for any modules, in place, with their inputs optionally held on the host."""

import threading
import warnings
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ckptlaunch.common.errors import InputError, shown
from ckptlaunch.runtime.offload.kv_cache import holds_tokens, is_kv_cache
from ckptlaunch.runtime.offload.link import BlockingLink, overlapping_link
from ckptlaunch.runtime.offload.outline import put_tensors, take_tensors
from ckptlaunch.runtime.offload.scheduler import LinkFactory, Scheduler
from ckptlaunch.runtime.stand_ins import ForwardStandIn


class Checkpointing:
    """What one call of `checkpoint_blocks` has set up, and what it has done so far."""

    def __init__(self, blocks: int, scheduler: Scheduler | None) -> None:
        self.blocks = blocks
        self._scheduler = scheduler

    @property
    def offloaded_bytes(self) -> int:
        """Bytes copied to the host, over all steps."""
        return self._scheduler.offloaded_bytes if self._scheduler else 0

    @property
    def pool_bytes(self) -> int:
        """Host memory held in buffers."""
        return self._scheduler.pool_bytes if self._scheduler else 0


def checkpoint_blocks(
    blocks: Iterable[nn.Module],
    offload: bool = False,
    *,
    overlap: bool = True,
    keep_last: bool = True,
    verify: bool = True,
    link: LinkFactory | None = None,
) -> Checkpointing:
    """Make each block keep only its inputs, and recompute the rest during backward.

    Classes and state-dict keys are unchanged. Call it before wrapping the model in DDP, FSDP or DeepSpeed.
    Calling it again on a block replaces that block's settings.

    Args:
        blocks: The modules, in the order in which they run.
        offload: Hold the inputs in host memory between forward and backward.
        overlap: Copy beside the compute. False is the blocking copy.
        keep_last: Leave the last block's input on the device, since backward needs it first.
            Pass False when blocks that are not checkpointed follow.
        verify: Check what comes back against a checksum during the first step.
        link: Makes the `Link` for a device, in place of the real one. For tests and simulation.
    """
    modules = _distinct_modules(blocks)
    if not isinstance(offload, bool):
        raise InputError(f"offload must be True or False, not {shown(offload)}.")
    scheduler = None
    if offload:
        real_link = overlapping_link if overlap else BlockingLink
        scheduler = Scheduler(link or real_link, overlap=overlap, keep_last=keep_last, verify=verify)
    for index, module in enumerate(modules):
        forward = _CheckpointedForward.put_on(module)
        forward.scheduler = scheduler
        forward.name = f"block {index} ({type(module).__name__})"
        forward.last = module is modules[-1]
    return Checkpointing(len(modules), scheduler)


def is_checkpointed(module: nn.Module) -> bool:
    """Whether `checkpoint_blocks` has been applied to this very module."""
    return _CheckpointedForward.of(module) is not None


def _distinct_modules(blocks: Iterable[nn.Module]) -> list[nn.Module]:
    """Checks the blocks that were given, and lists each once."""
    if isinstance(blocks, nn.ModuleDict):
        blocks = blocks.values()
    if not isinstance(blocks, Iterable):
        raise InputError(
            f"checkpoint_blocks takes a list of modules, not one {type(blocks).__name__}. "
            "Pass the model's layers, or [block]."
        )
    modules = list({id(block): block for block in blocks}.values())
    for module in modules:
        if not isinstance(module, nn.Module):
            raise InputError(
                f"Each block must be an nn.Module, not {shown(module)}. Pass the model's layers."
            )
        if type(module).forward is nn.Module.forward and "forward" not in vars(module):
            raise InputError(
                f"A {type(module).__name__} has no forward to checkpoint. Pass the modules in it."
            )
    return modules


class _Running(threading.local):
    """Whether this thread is inside a checkpointed block. A block within one is not checkpointed again."""

    inside_block = False


_running = _Running()


class _CheckpointedForward(ForwardStandIn):
    scheduler: Scheduler | None = None
    name = ""
    last = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or _running.inside_block:
            return self.__wrapped__(*args, **kwargs)

        if caches := [value for value in (*args, *kwargs.values()) if is_kv_cache(value)]:
            if any(holds_tokens(cache, self._module) for cache in caches):
                warnings.warn(
                    f"{type(self._module).__name__} is not checkpointed in this pass: it was given a "
                    "key-value cache that already holds tokens. Train without one to save the memory.",
                    stacklevel=1,
                )
                return self.__wrapped__(*args, **kwargs)
            args = tuple(None if is_kv_cache(value) else value for value in args)
            kwargs = {key: None if is_kv_cache(value) else value for key, value in kwargs.items()}

        if self.scheduler is None and torch.compiler.is_compiling():
            # The compiler knows the stock form, and plans the recomputation itself.
            return checkpoint(self.__wrapped__, *args, use_reentrant=False, **kwargs)
        return self._checkpointed(args, kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _checkpointed(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        outline, tensors = take_tensors((args, kwargs))
        scheduler = self.scheduler
        restore = None
        if scheduler:
            stash = scheduler.before_forward(self.name, tensors, last=self.last)
            restore = partial(scheduler.before_recompute, stash)
            # torch keeps what it is given. It needs only the devices, to save their random state.
            tensors = [torch.empty(0, device=device) for device in {tensor.device for tensor in tensors}]

        # The first run gets the caller's own containers, in case the block writes to them.
        first_run = [(args, kwargs)]

        def run(*saved: torch.Tensor) -> Any:
            if first_run:
                positional, keywords = first_run.pop()
            else:
                positional, keywords = put_tensors(outline, restore() if restore else saved)
            was_inside = _running.inside_block
            _running.inside_block = True
            try:
                return self.__wrapped__(*positional, **keywords)
            finally:
                _running.inside_block = was_inside

        try:
            return checkpoint(run, *tensors, use_reentrant=False, preserve_rng_state=True)
        finally:
            if scheduler and self.last:
                scheduler.after_last_forward()
