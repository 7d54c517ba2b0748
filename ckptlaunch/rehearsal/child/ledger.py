"""The meter, with a name for every tensor: which module made it, what it is for, and in which phase."""

import bisect
import contextlib
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ckptlaunch.estimate.phases import GENERATING_PHASES
from ckptlaunch.runtime.blocks import find_blocks
from ckptlaunch.weightless.hollow import HollowMode, is_hollow, is_view
from ckptlaunch.weightless.meter import Allocation, Meter, in_backward

_TIMELINE_COLUMNS = 64
_LARGEST_LISTED = 8


@dataclass(slots=True)
class Entry:
    """What one allocation is, and where it came from."""

    part: str
    module: str
    operation: Any
    shape: tuple[int, ...]
    dtype: torch.dtype


class Ledger(Meter):
    """A meter whose label for each allocation is the number of its entry."""

    def __init__(self, mode: HollowMode) -> None:
        super().__init__(label=self._add_entry)
        self.mode = mode
        self.phase = "forward"
        self.running_modules: list[str] = []
        self._entries: list[Entry] = []
        self._timeline: list[tuple[int, str]] = []  # live bytes and the phase, whenever either changed
        self._names: dict[int, str] = {}
        self._blocks: tuple[str, ...] = ()
        # Autograd numbers its nodes as they are made, which ties each one to a module.
        self._first_nodes = [0]
        self._node_modules = [""]

    def name_modules(self, model: nn.Module, prefix: str = "") -> None:
        for name, module in model.named_modules():
            self._names[id(module)] = prefix + _without_wrappers(name or type(module).__name__)
        if not prefix:
            self._blocks = tuple(self._names[id(block)] for block in find_blocks(model))

    @contextlib.contextmanager
    def during(self, phase: str) -> Iterator[None]:
        before, self.phase = self.phase, phase
        yield
        self.phase = "forward" if before == "optimizer" else before  # the next step has begun

    def enter(self, module: nn.Module) -> None:
        """Notes that a module has been called. The first block begins a forward pass."""
        name = self._names.get(id(module), type(module).__name__)
        is_first_block = self._blocks and name == self._blocks[0]
        if is_first_block and not in_backward() and self.phase not in GENERATING_PHASES:
            self.phase = "forward"
        self.running_modules.append(name)
        self._note_running_module()

    def leave(self) -> None:
        """Notes that the innermost module has returned. After the last block comes the loss."""
        name = self.running_modules.pop()
        if self._blocks and name == self._blocks[-1] and self.phase == "forward":
            self.phase = "loss"
        self._note_running_module()

    def watched(self, module: nn.Module, output: Any) -> Any:
        """A module's output. The last block's says when backward reaches it, before FSDP gathers that block."""
        first = output[0] if isinstance(output, tuple) and output else output
        is_last_block = self._blocks and self._names.get(id(module)) == self._blocks[-1]
        if not is_last_block or not isinstance(first, torch.Tensor) or not first.requires_grad:
            return output
        view = first.view_as(first)
        view.register_hook(lambda _: setattr(self, "phase", "backward"))
        return view if first is output else (view, *output[1:])

    def _note_running_module(self) -> None:
        self._first_nodes.append(torch._C._autograd._get_sequence_nr())
        self._node_modules.append(self._innermost_module())

    def _innermost_module(self) -> str:
        return self.running_modules[-1] if self.running_modules else ""

    def _module_that_made(self, node: Any) -> str:
        return self._node_modules[bisect.bisect(self._first_nodes, node._sequence_nr()) - 1]

    def _entry_of(self, allocation: Allocation) -> Entry:
        return self._entries[int(allocation.label)]

    def _add_entry(self, operation: Any, tensor: torch.Tensor) -> str:
        """Records a new allocation, and returns its label."""
        module = self._innermost_module()
        part = "activations"
        node = torch._C._current_autograd_node()
        if node is not None and not module:  # in backward, and not in a block that is being recomputed
            module = self._module_that_made(node)
            part = "temporaries"
        if node is not None and self.phase != "backward" and f"{module}.".startswith(self._blocks):
            self.phase = "backward"
        if self.phase == "optimizer":
            module = "the optimizer"
            part = "temporaries"
        elif operation is torch.ops.aten.empty.memory_format and tensor.ndim == 1:
            part = "buffers"  # FSDP's, for gathering and reducing
        elif self.phase == "loss":
            part = "logits"
        elif self.phase in GENERATING_PHASES:
            is_cache = (
                operation is torch.ops.aten.cat.default and tensor.ndim == 4 and self.phase == "generation"
            )
            part = "kv_cache" if is_cache else "temporaries"
        self._entries.append(
            Entry(
                part=part, module=module, operation=operation, shape=tuple(tensor.shape), dtype=tensor.dtype
            )
        )
        return str(len(self._entries) - 1)

    def track(self, tensors: Iterable[Any], operation: Any = "existing") -> None:
        if operation == "existing":
            super().track(tensors, operation)
        elif not is_view(operation) and not self.mode.collating:  # the formula counts batches of images
            if self.mode.reading_data:  # real tensors are the data set, which stays on the host
                tensors = [t for t in tensors if not isinstance(t, torch.Tensor) or is_hollow(t)]
            super().track(tensors, operation)

    def _check_peak(self) -> None:
        super()._check_peak()
        if not self._timeline or self._timeline[-1] != (self.live, self.phase):
            self._timeline.append((self.live, self.phase))

    def assign(self, part: str, module: str, tensors: Iterable[Any]) -> None:
        """Says what live tensors are for, which often shows only after they were made."""
        for tensor in tensors:
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                local = tensor._local_tensor if isinstance(tensor, DTensor) else tensor
                self.track([local])
                entry = self._entry_of(self.allocations[local.untyped_storage()._cdata])
                entry.part = part
                entry.module = module
                entry.operation = None

    def assign_weights(self, model: nn.Module, part: str, optimizer: Any = None) -> None:
        """Names a model's weights as `part`, with their gradients and the optimizer's state."""
        for module in model.modules():
            name = self._names.get(id(module), "")
            parameters = list(module.parameters(recurse=False))
            self.assign(
                part, name, [*parameters, *module.buffers(recurse=False), *_quantisation_scales(module)]
            )
            self.assign("gradients", name, [parameter.grad for parameter in parameters if parameter.is_leaf])
            if optimizer is not None:
                for parameter in parameters:
                    self.assign("optimizer", name, optimizer.state.get(parameter, {}).values())

    def start_step(self) -> None:
        """Begins the timeline and the peak anew."""
        for allocation in self.allocations.values():
            entry = self._entry_of(allocation)
            # What outlasts a step and is no weight or state: DDP's buckets, FSDP's gathered copies.
            if entry.part in ("activations", "temporaries"):
                entry.part = "buffers"
        self._timeline = []
        self.reset_peak()

    def summary(self) -> dict[str, Any]:
        """Describes the time since `start_step`: its peak, what was live then, and how memory rose and fell."""
        held = [(allocation.size, self._entry_of(allocation)) for allocation in self.at_peak]
        parts: Counter[str] = Counter()
        for size, entry in held:
            parts[entry.part] += size
        phases: dict[str, int] = {}
        for live, phase in self._timeline:
            phases[phase] = max(phases.get(phase, 0), live)
        return {
            "peak": self.peak,
            "parts": dict(parts),
            "phases": phases,
            "timeline": self._timeline_columns(),
            "largest": [
                {
                    "bytes": size,
                    "part": entry.part,
                    "module": entry.module or "the script",
                    "operation": getattr(entry.operation, "__name__", "").partition(".")[0] or None,
                    "shape": entry.shape,
                    "dtype": str(entry.dtype).removeprefix("torch."),
                }
                for size, entry in sorted(held, key=lambda pair: -pair[0])[:_LARGEST_LISTED]
            ],
        }

    def _timeline_columns(self) -> list[tuple[int, str]]:
        """Cuts the timeline into columns, each its highest point. The end of the step before is left out."""
        timeline = list(itertools.dropwhile(lambda point: point[1] == "optimizer", self._timeline))
        edges = sorted(
            {len(timeline) * column // _TIMELINE_COLUMNS for column in range(_TIMELINE_COLUMNS + 1)}
        )
        return [max(timeline[start:end]) for start, end in itertools.pairwise(edges)]


def _quantisation_scales(module: nn.Module) -> list[Any]:
    """The scales of a bitsandbytes layer, and their own scales. Each is None where there are none."""
    state = getattr(module, "quant_state", None)
    nested_state = getattr(state, "state2", None)
    return [getattr(state, "absmax", None), getattr(nested_state, "absmax", None)]


def _without_wrappers(path: str) -> str:
    """Takes the wrappers of PEFT and FSDP out of a module's name."""
    return path.removeprefix("base_model.model.").replace("._fsdp_wrapped_module", "")
