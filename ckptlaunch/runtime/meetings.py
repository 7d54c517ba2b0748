"""Let one rank of a sharded loop have work done that needs all the ranks, such as gathering the weights.

Before anything that would wait for the other ranks or change the weights, and before it exits, each rank goes to a
meeting. A rank that wants such work done goes there too, and states its errand. All do the errand together, and
those that were on their way elsewhere then meet again. So a script may save on one rank while the others run ahead.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from enum import IntEnum
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ckptlaunch.common import patching
from ckptlaunch.spec import Layout

_LONGEST_WAIT = timedelta(hours=12)  # one rank may write for long, and the launcher notices one that has died
_SHARDING_LIBRARIES = ("torch.distributed", "deepspeed", "accelerate.utils.fsdp_utils")


class Purpose(IntEnum):
    """Why a rank has come to a meeting."""

    RUNS_THE_MODEL = 1
    WAITS_FOR_THE_OTHERS = 2
    HAS_FINISHED = 3
    HAS_AN_ERRAND = 4


class Errand(NamedTuple):
    """Work for all the ranks. Ranks that state equal errands have it done once."""

    name: str
    details: tuple[Any, ...] = ()


# Does an errand on this rank. It is given the ranks that asked, in order, and this rank's own part if it is one.
Doer = Callable[[Errand, list[int], Any], Any]


class Meetings:
    """The meetings of one rank. `on_parting` is called on every rank if they are about to wait for different things."""

    def __init__(self, do: Doer, on_parting: Callable[[list[Purpose]], None]) -> None:
        self._do = do
        self._on_parting = on_parting
        self._group: Any = None
        self._is_busy = False
        self._process = os.getpid()

    def begin(self) -> None:
        # A group of its own, so that a meeting cannot be taken for one of the script's collectives.
        self._group = self._group or dist.new_group(backend="gloo", timeout=_LONGEST_WAIT)

    @contextlib.contextmanager
    def until_all_finish(self) -> Iterator[None]:
        """Goes around the script. A rank whose script ends well serves the others until theirs have ended too."""
        try:
            try:
                yield
            except SystemExit as stop:
                if stop.code:
                    raise
            if self.are_open:
                self.attend(Purpose.HAS_FINISHED)
        finally:
            self._group = None

    @property
    def are_open(self) -> bool:
        """Whether this code can go to a meeting: not inside another, nor in a thread or a data loader's worker."""
        return self._group is not None and not self._is_busy and self._is_the_script()

    def _is_the_script(self) -> bool:
        return os.getpid() == self._process and threading.current_thread() is threading.main_thread()

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        """Marks work that all the ranks do in step, and within which they need not meet."""
        before = self._is_busy
        self._is_busy = True
        try:
            yield
        finally:
            self._is_busy = before

    def attend(self, purpose: Purpose) -> None:
        """Does the other ranks' errands until none is left."""
        with self.suspended():
            while not self._all_have(purpose):
                self._do_next_errand(purpose, None, None)

    def ask(self, errand: Errand, own_part: Any = None) -> Any:
        """Has an errand done, and returns what it gave on this rank."""
        with self.suspended():
            while True:
                self._all_have(Purpose.HAS_AN_ERRAND)
                done, result = self._do_next_errand(Purpose.HAS_AN_ERRAND, errand, own_part)
                if done == errand:
                    return result

    def wait_for_all(self) -> None:
        dist.barrier(group=self._group)

    def _all_have(self, purpose: Purpose) -> bool:
        """Compares purposes in one small exchange, which is all that a training step pays."""
        extremes = torch.tensor([purpose, -purpose], device="cpu")
        dist.all_reduce(extremes, dist.ReduceOp.MAX, group=self._group)
        highest, negated_lowest = extremes.tolist()
        return bool(highest == -negated_lowest)

    def _do_next_errand(
        self, purpose: Purpose, own: Errand | None, own_part: Any
    ) -> tuple[Errand | None, Any]:
        """Does the errand of the lowest rank, so that a main rank with saves of its own catches up."""
        stated: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(stated, (purpose, own), group=self._group)
        errand = next((errand for _, errand in stated if errand is not None), None)
        if errand is None:
            self._on_parting([purpose for purpose, _ in stated])
            return None, None
        askers = [number for number, (_, asked) in enumerate(stated) if asked == errand]
        result = self._do(errand, askers, own_part if own == errand else None)
        self.wait_for_all()  # a rank may go on to read what another has written
        return errand, result

    def install(self) -> None:
        """Puts a meeting before each call that waits for other ranks or changes weights, but for the model's own."""
        patching.decorate(
            "torch.distributed:(monitored_)?barrier",
            "torch.distributed:(all_reduce|reduce|all_to_all|all_to_all_single|reduce_scatter|reduce_scatter_tensor)",
            "torch.distributed:(all_gather|gather|broadcast|scatter)(_object|_object_list|_into_tensor|_single)?",
            by=self._before_a_collective,
        )

        patching.around(
            "torch.autograd:backward",
            "torch.nn.utils:clip_grad_norm_",
            "accelerate:Accelerator.(backward|clip_grad_norm_|unscale_gradients|load_state)",
            "accelerate.optimizer:AcceleratedOptimizer.step",
        )(self.in_step)

        @patching.around("torch.distributed:destroy_process_group")
        def keep_the_group(destroy: Any, group: Any = None) -> None:
            """Leaves the group to the rank's own exit, as a script may save after `end_training`."""
            if not (self.are_open and group in (None, dist.group.WORLD)):
                destroy(group)

    def leave_own_gathering_alone(self, layout: Layout) -> None:
        """A script that gathers weights by the library's own means may save inside that block, on any rank."""
        if layout.strategy.partitions_on_load:
            blocks: dict[int, contextlib.ExitStack] = {}

            @patching.around("deepspeed.runtime.zero:GatheredParameters.__enter__")
            def enter(original: Any, gathering: Any) -> Any:
                if gathering.enabled and self.are_open:
                    self.attend(Purpose.RUNS_THE_MODEL)
                    blocks[id(gathering)] = contextlib.ExitStack()
                    blocks[id(gathering)].enter_context(self.suspended())
                return original(gathering)

            @patching.around("deepspeed.runtime.zero:GatheredParameters.__exit__")
            def leave(original: Any, gathering: Any, *error: Any) -> Any:
                with blocks.pop(id(gathering), contextlib.ExitStack()):
                    return original(gathering, *error)

        elif layout.uses_fsdp1:

            @patching.around("torch.distributed.fsdp:FullyShardedDataParallel.summon_full_params")
            @contextlib.contextmanager
            def summon(original: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
                self.before_the_model_runs()
                with self.suspended(), original(*args, **kwargs):
                    yield

    def in_step(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Goes around a call that every rank must make together."""
        if not self._is_the_script():
            return original(*args, **kwargs)
        self.before_the_model_runs()
        with self.suspended():
            return original(*args, **kwargs)

    def before_the_model_runs(self, *_: Any) -> None:
        """A hook for the model's forward pass, and for the step of an optimizer that was not prepared."""
        if self.are_open:
            self.attend(Purpose.RUNS_THE_MODEL)

    def _before_a_collective(self, original: patching.Function) -> patching.Function:
        def collective(*args: Any, **kwargs: Any) -> Any:
            if self.are_open and not is_called_by_a_sharding_library():
                groups = [
                    given for given in (*args, *kwargs.values()) if isinstance(given, dist.ProcessGroup)
                ]
                if all(group is dist.group.WORLD for group in groups):
                    self.attend(Purpose.WAITS_FOR_THE_OTHERS)
            return original(*args, **kwargs)

        return collective


def is_called_by_a_sharding_library() -> bool:
    """Whether the nearest caller outside ckptlaunch is FSDP or DeepSpeed, which know how to treat shards."""
    frame: Any = sys._getframe(1)
    while frame.f_globals.get("__name__", "").startswith("ckptlaunch."):
        frame = frame.f_back
    return bool(frame.f_globals.get("__name__", "").startswith(_SHARDING_LIBRARIES))
