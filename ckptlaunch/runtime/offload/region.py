"""The bytes under a block's tensors. Moving raw bytes brings back any strides and aliasing as they were."""

import weakref
from dataclasses import dataclass

import torch

# Kernels are chosen by the alignment of their operands, so equal results need equal alignment.
ALIGNMENT_BYTES = 64


def is_movable(tensor: torch.Tensor) -> bool:
    """Whether the tensor is an activation that its bytes, dtype and strides describe in full."""
    return (
        type(tensor) is torch.Tensor
        and not isinstance(tensor._base, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
        and not (tensor.is_conj() or tensor.is_neg())
        and tensor.numel() > 0
    )


class Watched:
    """A tensor, and whether it has been written to since it was saved."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self._saved_version = self._version()

    def _version(self) -> int:
        return 0 if self.tensor.is_inference() else self.tensor._version

    @property
    def modified(self) -> bool:
        return self._version() != self._saved_version


@dataclass(frozen=True)
class View:
    """Where one tensor lies in its storage. Strides and offset are in elements."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    requires_grad: bool

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "View":
        return cls(
            dtype=tensor.dtype,
            shape=tuple(tensor.shape),
            strides=tensor.stride(),
            offset=int(tensor.storage_offset()),
            requires_grad=tensor.requires_grad,
        )

    @property
    def start_byte(self) -> int:
        return self.offset * self.dtype.itemsize

    @property
    def end_byte(self) -> int:
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.start_byte + (last + 1) * self.dtype.itemsize

    def onto(self, data: torch.Tensor, first_byte: int) -> torch.Tensor:
        """The tensor again, given a byte tensor that holds its old storage from `first_byte` on."""
        offset = (self.start_byte - first_byte + int(data.storage_offset())) // self.dtype.itemsize
        tensor = data.new_empty(0, dtype=self.dtype)
        tensor.set_(data.untyped_storage(), offset, self.shape, self.strides)
        # Autocast would take a leaf for a weight and cache it; indexing makes it an activation again.
        return tensor.requires_grad_()[...] if self.requires_grad else tensor


class Region:
    """The stretch of one storage that a block's inputs cover, keyed by their position in the call."""

    def __init__(self, tensors: dict[int, torch.Tensor]) -> None:
        self.views = {position: View.of(tensor) for position, tensor in tensors.items()}
        lowest = min(view.start_byte for view in self.views.values())
        self._first_byte = lowest - lowest % ALIGNMENT_BYTES
        self.nbytes = max(view.end_byte for view in self.views.values()) - self._first_byte
        self.shared = False
        self.modified_in_flight = False

        tensor = next(iter(tensors.values()))
        self._callers_tensor = weakref.ref(tensor if tensor._base is None else tensor._base)
        # A detached alias sees in-place writes, yet lets the caller's own tensor die.
        self._original: Watched | None = Watched(tensor.detach())

    @property
    def worth_moving(self) -> bool:
        """Whether moving it would free memory. Masks and tables need no gradient and outlive the block."""
        is_first_argument = 0 in self.views
        is_activation = is_first_argument or any(view.requires_grad for view in self.views.values())
        return not self.shared and (is_activation or self._callers_tensor() is None)

    @property
    def on_device(self) -> bool:
        return self._original is not None

    @property
    def modified(self) -> bool:
        return self._original.modified if self._original else self.modified_in_flight

    def device_bytes(self) -> torch.Tensor:
        assert self._original is not None
        tensor = self._original.tensor
        data = tensor.new_empty(0, dtype=torch.uint8)
        return data.set_(tensor.untyped_storage(), self._first_byte, (self.nbytes,), (1,))

    def release(self) -> None:
        self.modified_in_flight = self.modified
        self._original = None

    def tensors(self, data: torch.Tensor) -> dict[int, torch.Tensor]:
        return {position: view.onto(data, self._first_byte) for position, view in self.views.items()}


def checksum(data: torch.Tensor) -> torch.Tensor:
    """An exact sum of aligned bytes, taken eight at a time so that it needs no widened copy."""
    whole_words = len(data) - len(data) % 8
    return data[:whole_words].view(torch.int64).sum() + data[whole_words:].sum()
