"""The meter, with a name for every tensor: which module made it, what it is for, and in which phase."""

import bisect
import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ckptlaunch.rehearsal.child.hollow import HollowMode, is_hollow, is_view
from ckptlaunch.runtime.blocks import find_blocks
from ckptlaunch.weightless.meter import Meter

_COLUMNS, _LARGEST = 64, 8


@dataclass(slots=True)
class Entry:
    part: str
    module: str
    operation: Any
    shape: tuple[int, ...]
    dtype: torch.dtype


class Ledger(Meter):
    def __init__(self, mode: HollowMode) -> None:
        super().__init__(label=self._enter)
        self.mode = mode
        self.phase = "forward"
        self.running_modules: list[str] = []
        self._entries: list[Entry] = []
        self._timeline: list[tuple[int, str]] = []
        self._names: dict[int, str] = {}
        self._blocks: tuple[str, ...] = ()
        # Autograd numbers its nodes as they are made, which ties each one to a module.
        self._first_nodes, self._node_modules = [0], [""]

    def name_modules(self, model: nn.Module, prefix: str = "") -> None:
        for name, module in model.named_modules():
            self._names[id(module)] = prefix + _short(name or type(module).__name__)
        if not prefix:
            self._blocks = tuple(self._names[id(block)] for block in find_blocks(model))

    def enter(self, module: nn.Module) -> None:
        name = self._names.get(id(module), type(module).__name__)
        if self._blocks and name == self._blocks[0] and torch._C._current_graph_task_id() < 0:
            self.phase = "forward"
        self.running_modules.append(name)
        self._mark()

    def leave(self) -> None:
        name = self.running_modules.pop()
        if self._blocks and name == self._blocks[-1] and self.phase == "forward":
            self.phase = "loss"
        self._mark()

    def _mark(self) -> None:
        self._first_nodes.append(torch._C._autograd._get_sequence_nr())
        self._node_modules.append(self.running_modules[-1] if self.running_modules else "")

    def _enter(self, operation: Any, tensor: torch.Tensor) -> str:
        module, part = self.running_modules[-1] if self.running_modules else "", "activations"
        node = torch._C._current_autograd_node()
        if node is not None and not module:
            module, part = (
                self._node_modules[bisect.bisect(self._first_nodes, node._sequence_nr()) - 1],
                "temporaries",
            )
        if node is not None and self.phase != "backward" and f"{module}.".startswith(self._blocks):
            self.phase = "backward"
        if self.phase == "optimizer":
            module, part = "the optimizer", "temporaries"
        elif operation is torch.ops.aten.empty.memory_format and tensor.ndim == 1:
            part = "buffers"  # FSDP's, for gathering and reducing
        elif self.phase == "loss":
            part = "logits"
        self._entries.append(Entry(part, module, operation, tuple(tensor.shape), tensor.dtype))
        return str(len(self._entries) - 1)

    def track(self, tensors: Iterable[Any], operation: Any = "existing") -> None:
        if operation == "existing":
            super().track(tensors, operation)
        elif not is_view(operation):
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
                entry = self._entries[int(self.allocations[local.untyped_storage()._cdata].label)]
                entry.part, entry.module, entry.operation = part, module, None

    def assign_weights(self, model: nn.Module, part: str, optimizer: Any = None) -> None:
        for module in model.modules():
            name, own = self._names.get(id(module), ""), list(module.parameters(recurse=False))
            scales = getattr(module, "quant_state", None)
            nested = getattr(scales, "state2", None)
            held = (
                *own,
                *module.buffers(recurse=False),
                *(getattr(s, "absmax", None) for s in (scales, nested)),
            )
            self.assign(part, name, held)
            self.assign("gradients", name, (p.grad for p in own if p.is_leaf))
            for parameter in own if optimizer else ():
                self.assign("optimizer", name, optimizer.state.get(parameter, {}).values())

    def start_step(self) -> None:
        for allocation in self.allocations.values():
            entry = self._entries[int(allocation.label)]
            # What outlasts a step and is no weight or state: DDP's buckets, FSDP's gathered copies.
            if entry.part in ("activations", "temporaries"):
                entry.part = "buffers"
        self._timeline = []
        self.reset_peak()

    def summary(self) -> dict[str, Any]:
        """Of the time since `start_step`."""
        held = [(allocation.size, self._entries[int(allocation.label)]) for allocation in self.at_peak]
        parts, phases = Counter[str](), dict[str, int]()
        for size, entry in held:
            parts[entry.part] += size
        for live, phase in self._timeline:
            phases[phase] = max(phases.get(phase, 0), live)
        timeline = list(itertools.dropwhile(lambda point: point[1] == "optimizer", self._timeline))
        count = len(timeline)
        edges = sorted({count * column // _COLUMNS for column in range(_COLUMNS + 1)})
        return {
            "peak": self.peak,
            "parts": dict(parts),
            "phases": phases,
            "timeline": [max(timeline[start:end]) for start, end in itertools.pairwise(edges)],
            "largest": [
                {
                    "bytes": size,
                    "part": entry.part,
                    "module": entry.module or "the script",
                    "operation": getattr(entry.operation, "__name__", "").partition(".")[0] or None,
                    "shape": entry.shape,
                    "dtype": str(entry.dtype).removeprefix("torch."),
                }
                for size, entry in sorted(held, key=lambda pair: -pair[0])[:_LARGEST]
            ],
        }


def _short(path: str) -> str:
    """Without the wrappers of PEFT and FSDP."""
    return path.removeprefix("base_model.model.").replace("._fsdp_wrapped_module", "")
