"""Follow every operation: its result is where its inputs are, and inputs in different places are an error."""

import threading

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from . import collectives, places
from .places import HOST, UNDECIDED, is_card, place_of, this_thread
from .randomness import drawing_on

aten = torch.ops.aten
# These put nothing together, or work across devices on a real card too.
_MAY_MIX = {
    aten.copy_,
    aten._foreach_copy_,
    aten.set_,
    aten.is_set_to,
    aten.is_same_size,
    aten.resize_as_,
    aten._has_compatible_shallow_copy_type,
}
# A tensor on a card may be indexed by one on the host.
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class _Device(TorchDispatchMode):
    def __torch_dispatch__(self, op, kinds, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(kind.__name__ == "FakeTensor" for kind in kinds):  # DTensor infers its shapes with these
            return op(*args, **kwargs)
        if any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in kinds):
            return NotImplemented  # the subclass unwraps itself, and the operation comes again
        inputs = _with_storages([args, list(kwargs.values())])
        if op.namespace in ("c10d", "_c10d_functional"):
            collectives.check(op, args, [place_of(storage) for _, storage in inputs])
            place = _first_place(inputs)
        else:
            place = _common_place(op, args, inputs)
        place = this_thread.destination or place
        if torch.Tag.nondeterministic_seeded in op.tags and is_card(place):
            with drawing_on(place):
                result = op(*args, **kwargs)
        elif op is aten.addmm.dtype_out and is_card(place):
            result = _accumulate_product(*args, **kwargs)
        elif op is aten.mm.dtype_out and is_card(place):  # likewise only CUDA's
            left, right, dtype = args
            result = torch.mm(left.to(dtype), right.to(dtype), **kwargs)
        elif op.namespace == "torch_nn":
            result = _followed_inside(op, args, kwargs)
        else:
            result = op(*args, **kwargs)
        given = {id(storage) for _, storage in inputs}
        for _, storage in _with_storages([result]):
            if id(storage) in given or op.overloadpacket is aten.set_:
                places.recount(storage)
            else:
                places.put(storage, place)
        return result


def _accumulate_product(total, left, right, dtype, *, out, **factors):
    """Only CUDA has a kernel that adds a product of 16-bit matrices to a wider one."""
    return torch.addmm(total, left.to(dtype), right.to(dtype), out=out, **factors)


def _followed_inside(op, args, kwargs):
    """Runs an operation that is written in Python, and so takes its CUDA branch, with its own operations followed."""
    _enter()
    try:
        return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def _with_storages(values):
    found = []
    for value in values:
        if isinstance(value, list | tuple):
            found += _with_storages(value)
        elif isinstance(value, torch.Tensor) and (storage := places.storage_of(value)) is not None:
            found.append((value, storage))
    return found


def _first_place(inputs):
    return place_of(inputs[0][1]) if inputs else UNDECIDED


def _common_place(op, args, inputs):
    if not inputs:
        is_in_backward = torch._C._current_graph_task_id() != -1
        return places.resolve("cuda") if is_in_backward else UNDECIDED
    if op.overloadpacket in _MAY_MIX:
        _settle_copy(inputs)
        return _first_place(inputs)
    if op.overloadpacket in _INDEXING and is_card(_first_place(inputs)):
        indices = {id(index) for index in args[1]}
        inputs = [(tensor, storage) for tensor, storage in inputs if id(tensor) not in indices]
    cards = {place_of(storage) for _, storage in inputs if is_card(place_of(storage))}
    on_host = [tensor for tensor, storage in inputs if place_of(storage) == HOST]
    if not cards:
        has_undecided = len(on_host) < len(inputs)
        return UNDECIDED if has_undecided and not any(tensor.dim() for tensor in on_host) else HOST
    # A 0-d tensor on the host counts as a number, unless it is written to.
    writes_to_host = op._schema.is_mutable and any(tensor is args[0] for tensor in on_host)
    if len(cards) > 1 or writes_to_host or any(tensor.dim() for tensor in on_host):
        found = ", ".join(f"{list(tensor.shape)} on {place_of(storage)}" for tensor, storage in inputs[:6])
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {found}")
    (card,) = cards
    for _, storage in inputs:
        if place_of(storage) is UNDECIDED:
            places.put(storage, card)
    return card


def _settle_copy(inputs):
    destination, source = inputs[0][1], inputs[-1][1]
    if place_of(destination) is UNDECIDED and is_card(place_of(source)):
        places.put(destination, place_of(source))


def _enter():
    """Leaves out `__enter__`, whose global flags would tell the libraries that they are being traced."""
    torch._C._push_on_torch_dispatch_stack(_Device())


def install():
    _enter()
    start_thread = threading.Thread._bootstrap_inner

    def start_with_device(thread):
        _enter()
        try:
            start_thread(thread)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    threading.Thread._bootstrap_inner = start_with_device
