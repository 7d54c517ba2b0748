"""Hollow tensors: ordinary CPU tensors whose storage has a size and no memory behind it.

A script mixes weights with data, and torch's fake tensors make everything fake. Here an operation is
computed when its inputs are real and its result is data, such as token ids or a mask. Any other gets hollow
results, shaped by torch's meta kernel. Being plain tensors, they pass through bitsandbytes and FSDP unchanged.
"""

import itertools
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from ckptlaunch.common import patching

aten = torch.ops.aten
_NOWHERE = 1 << 54  # no process can map this address, so native code that reads a hollow tensor faults
_addresses = itertools.count(_NOWHERE, 512)  # accelerate tells parameters apart by address
_CPU = torch.device("cpu")
_META = torch.device("meta")

# A result with more elements than these is not computed.
_MOST_INDICES = 2**25
_MOST_FLOATS_IN_DATA = 2**22
_MOST_FLOATS_IN_TRAINING = 2**12
_INDEX_TYPES = (torch.int64, torch.int32, torch.int16, torch.bool)


class NeedsValuesError(RuntimeError):
    """The script is sound, but this part of it cannot run without real weights."""


class _Layout(NamedTuple):
    """All that a hollow tensor needs to take the place of one of an operation's results."""

    shape: Sequence[int]
    stride: Sequence[int]
    dtype: torch.dtype
    elements: int
    size: int  # of its storage, in bytes
    offset: int
    argument: int | None = None  # the input whose storage it shares


def _layout(meta: torch.Tensor, argument: int | None = None) -> _Layout:
    return _Layout(
        shape=meta.shape,
        stride=meta.stride(),
        dtype=meta.dtype,
        elements=meta.numel(),
        size=meta.untyped_storage().nbytes(),
        offset=int(meta.storage_offset()),
        argument=argument,
    )


def _give_hollow_storage(tensor: torch.Tensor, layout: _Layout) -> torch.Tensor:
    storage = torch._C._construct_storage_from_data_pointer(next(_addresses), _CPU, layout.size)
    return tensor.set_(storage, 0, layout.shape, layout.stride)


def is_hollow(tensor: torch.Tensor) -> bool:
    return tensor.data_ptr() >= _NOWHERE


def hollow(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    with torch._C._DisableTorchDispatch():
        return _give_hollow_storage(
            torch.empty(0, dtype=dtype), _layout(torch.empty(shape, dtype=dtype, device=_META))
        )


def hollow_like(tensor: torch.Tensor) -> torch.Tensor:
    """A hollow tensor with the shape, the strides and the dtype of any other."""
    with torch._C._DisableTorchDispatch():
        return _give_hollow_storage(torch.empty(0, dtype=tensor.dtype), _layout(tensor))


@cache
def is_view(func: Any) -> bool:
    """Whether an operation only changes how a storage is read."""
    reshapes_in_place = torch.Tag.inplace_view in func.tags and func is not aten.resize_.default
    return bool(func.is_view or reshapes_in_place or func is aten._unsafe_view.default)


def _signature(value: Any, tensors: list[torch.Tensor]) -> Any:
    """Reduces an argument to what decides the shape of the result, and adds its tensors to `tensors`."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple([_signature(item, tensors) for item in value])
    return type(value), None if isinstance(value, torch.ScriptObject) else value


def _count_selected(mask: torch.Tensor) -> int:
    """Counts what a mask selects. One that depends on the weights is taken to select everything."""
    return mask.numel() if is_hollow(mask) else int(mask.sum())


class HollowMode(TorchDispatchMode):
    """Decides for each operation whether to compute it or to give it hollow results."""

    def __init__(self) -> None:
        super().__init__()
        self.reading_data = True  # the script's set-up and its data loader, as against its training steps
        self.collating = False  # the data loader alone
        self._layouts: dict[Any, Any] = {}  # layers are alike, so most operations have been seen before

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) or func.namespace == "profiler":
            return func(*args, **kwargs)  # DTensor works out shapes on fake tensors
        if any(kind is not torch.Tensor for kind in types):  # torch 2.8 lists the plain class for `detach`
            return NotImplemented  # a wrapper, which comes back as operations on what it holds
        if torch.is_inference_mode_enabled():  # where composite operations arrive whole
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if is_view(func):
            return func(*args, **kwargs)

        tensors: list[torch.Tensor] = []
        key = func, _signature(args, tensors), tuple(kwargs), _signature([*kwargs.values()], tensors)
        has_meta_input = any(tensor.is_meta for tensor in tensors)
        result_device = kwargs.get("device", _META if has_meta_input else _CPU)
        if result_device == _META:
            return func(*args, **kwargs)
        inputs_are_real = not has_meta_input and not any(map(is_hollow, tensors))
        if inputs_are_real:
            works_on_data = self.reading_data and len(tensors) > 0
            if works_on_data or func._schema.is_mutable or func.namespace == "c10d":
                return func(*args, **kwargs)
        elif (answer := self._without_values(func, args, kwargs)) is not NotImplemented:
            return answer

        if key not in self._layouts:
            try:
                self._layouts[key] = _result_layouts(func, args, kwargs)
            except Exception as error:
                if inputs_are_real:
                    return func(*args, **kwargs)
                if isinstance(error, NotImplementedError) or _result_depends_on_values(func):
                    raise NeedsValuesError(f"{func} needs the values of a tensor") from None
                raise
        layouts = self._layouts[key]
        if inputs_are_real and self._is_data(func, layouts):
            return func(*args, **kwargs)
        return _results_from(layouts, tensors, func)

    def _is_data(self, func: Any, layouts: Any) -> bool:
        """Whether results made from real inputs are data, and so worth computing."""
        if not isinstance(layouts, _Layout):
            if isinstance(layouts, list | tuple):
                return all(self._is_data(func, layout) for layout in layouts)
            return True  # a plain value
        if layouts.dtype in _INDEX_TYPES:
            return self.reading_data or layouts.elements <= _MOST_INDICES
        may_be_a_weight = func.__name__.startswith("empty")  # which is how a layer's weights begin
        if self.reading_data and not may_be_a_weight:
            return layouts.elements <= _MOST_FLOATS_IN_DATA
        return layouts.elements <= _MOST_FLOATS_IN_TRAINING

    def _without_values(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Answers the operations that a meta kernel cannot stand in for. Returns NotImplemented for the rest."""
        if func is aten._local_scalar_dense.default:
            return _constant((), args[0].dtype).item()
        if func is aten.equal.default:
            return args[0].shape == args[1].shape
        if func is aten.masked_select.default:
            source, mask = args[:2]
            return hollow([_count_selected(mask) * source.numel() // mask.numel()], source.dtype)
        if func is aten.index.Tensor and any(map(_is_mask, args[1])):
            return self.__torch_dispatch__(func, (), (args[0], _masks_as_positions(args[1])))
        if func.namespace == "c10d":
            return _collective(func, args, kwargs)
        if func.__name__.startswith("wait_tensor"):
            return args[0]
        if func._schema.is_mutable and not func._schema.returns:  # it only writes values
            return None
        return NotImplemented


def _result_depends_on_values(func: Any) -> bool:
    if func is aten.index.Tensor:  # only with masks, and those have been replaced
        return False
    return torch.Tag.dynamic_output_shape in func.tags or torch.Tag.data_dependent_output in func.tags


def _is_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype == torch.bool


def _masks_as_positions(indices: Sequence[Any]) -> list[Any]:
    """Replaces each mask with a list of positions for each of its dimensions, as `nonzero` would."""
    positions = []
    for index in indices:
        if _is_mask(index):
            positions += [hollow([_count_selected(index)], torch.long)] * index.ndim
        else:
            positions.append(index)
    return positions


def _result_layouts(func: Any, args: Any, kwargs: Any) -> Any:
    """Runs an operation on the meta device, and returns its results with a layout for each tensor."""
    inputs: list[torch.Tensor] = []

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        inputs.append(torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META))
        return inputs[-1]

    args, kwargs = tree_map_only(torch.Tensor, convert, (args, kwargs))
    if any(argument.name == "device" and argument.kwarg_only for argument in func._schema.arguments):
        kwargs["device"] = _META
    result = func(*args, **kwargs)
    owners = {tensor.untyped_storage()._cdata: index for index, tensor in enumerate(inputs)}
    return tree_map_only(
        torch.Tensor, lambda meta: _layout(meta, owners.get(meta.untyped_storage()._cdata)), result
    )


def _results_from(layouts: Any, inputs: list[torch.Tensor], func: Any) -> Any:
    """Makes an operation's results, with a tensor for each layout."""
    if not isinstance(layouts, _Layout):
        if isinstance(layouts, list | tuple):
            made = [_results_from(one, inputs, func) for one in layouts]
            return made if isinstance(layouts, list) else tuple(made)
        return layouts
    if layouts.argument is not None:
        given = inputs[layouts.argument]
        if given.shape == layouts.shape:
            return given
        if func._schema.is_mutable:  # it was resized
            return _give_hollow_storage(given, layouts)
        # FSDP2's gather returns part of its buffer, without declaring a view.
        return given.as_strided(layouts.shape, layouts.stride, given.storage_offset() + layouts.offset)
    if layouts.elements <= 1:  # a loss or a norm, which a script may print, compare or check for NaN
        return _constant(layouts.shape, layouts.dtype, truth=func.overloadpacket is aten.all)
    return _give_hollow_storage(torch.empty(0, dtype=layouts.dtype), layouts)


def _constant(shape: Sequence[int], dtype: torch.dtype, truth: bool = False) -> torch.Tensor:
    """Makes a real tensor of ones, or of `truth`, to stand in for values that are not known."""
    with torch._C._DisableTorchDispatch():
        return torch.full(shape, truth if dtype == torch.bool else 1, dtype=dtype)


def _collective(func: Any, args: Any, kwargs: Any) -> Any:
    """Runs a collective on empty tensors, since the fake process group copies between its arguments."""
    originals: dict[int, torch.Tensor] = {}

    def emptied(tensor: torch.Tensor) -> torch.Tensor:
        empty = torch.empty(0, dtype=tensor.dtype)
        originals[id(empty)] = tensor
        return empty

    args, kwargs = tree_map_only(torch.Tensor, emptied, (args, kwargs))
    return tree_map_only(torch.Tensor, lambda empty: originals[id(empty)], func(*args, **kwargs))


def guard_direct_access() -> None:
    """Covers the methods that reach a tensor's memory without an operation."""

    @patching.around("torch:Tensor.tolist", "torch:Tensor.numpy")
    def with_constants(read: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if is_hollow(tensor):
            if tensor.numel() > _MOST_FLOATS_IN_DATA:
                raise NeedsValuesError(f"{read.__name__}() needs the values of a tensor")
            tensor = _constant(tensor.shape, tensor.dtype)
        return read(tensor, *args, **kwargs)

    @patching.around("torch:Tensor.__repr__")
    def describe(original: Any, tensor: torch.Tensor, **kwargs: Any) -> Any:
        return f"tensor(..., size={tuple(tensor.shape)})" if is_hollow(tensor) else original(tensor, **kwargs)

    @patching.around("torch:Tensor.__deepcopy__")
    def copy(original: Any, tensor: torch.Tensor, memo: Any) -> Any:
        return tensor.detach().clone() if is_hollow(tensor) else original(tensor, memo)

    @patching.around("torch:Tensor.__reduce_ex__")
    def pickle(original: Any, tensor: torch.Tensor, protocol: int) -> Any:
        if is_hollow(tensor):
            raise NeedsValuesError("pickling needs the values of a tensor")
        return original(tensor, protocol)

    # FSDP frees and refills gathered weights by resizing their storage.
    @patching.around("torch:UntypedStorage.resize_")
    def resize(original: Any, storage: Any, size: int) -> Any:
        if storage.data_ptr() < _NOWHERE:
            return original(storage, size)
        storage.resized_to = size
        return storage

    @patching.around("torch:UntypedStorage.size", "torch:UntypedStorage.nbytes")
    def size(original: Any, storage: Any) -> Any:
        return getattr(storage, "resized_to", original(storage))
