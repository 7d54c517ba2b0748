"""What Python can ask of a tensor, and the functions that make, move, pin and store one."""

import functools

import torch
import torch.utils._device

from . import places
from .places import HOST, is_card, place_of, placing, resolve, storage_of

_REAL = torch._C.TensorBase
# A `__torch_function__` hands a call back to our methods. This very object shows that it has been through them.
_PLACED = torch.device("cpu")
_LIKE_ANOTHER = (
    "empty_like",
    "zeros_like",
    "ones_like",
    "full_like",
    "rand_like",
    "randn_like",
    "randint_like",
)
_NEW = ("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full", "new_tensor")
_FROM_DATA = ("tensor", "as_tensor", "asarray")


def _device(tensor):
    storage = storage_of(tensor)
    if storage is not None and is_card(place_of(storage)):
        return place_of(storage)
    return places.real_device(tensor)


def _to(tensor, *args, copy=False, **kwargs):
    if args and args[0] is _PLACED:
        return _REAL.to(tensor, *args, copy=copy, **kwargs)
    if len(args) > 1 and isinstance(args[-1], bool) and isinstance(args[-2], bool):
        *args, copy = args
    if args and isinstance(args[0], torch.Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    args = [resolve(arg) if type(arg) is int else arg for arg in args]
    if type(kwargs.get("device")) is int:
        kwargs["device"] = resolve(kwargs["device"])
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    if device is None or device.type == "meta":
        return _REAL.to(tensor, *args, copy=copy, **kwargs)
    source, destination = tensor.device, resolve(device)
    with placing(destination):
        moved = _REAL.to(
            tensor,
            _PLACED,
            dtype or tensor.dtype,
            copy=copy or source != destination,
            memory_format=memory_format or torch.preserve_format,
        )
    if non_blocking and is_card(source) and destination == HOST:  # such a copy needs pinned memory
        places.pin(storage_of(moved))
    return moved


def _cuda(tensor, device=None, non_blocking=False):
    return _to(tensor, "cuda" if device is None else device, non_blocking=non_blocking)


def _pin_memory(tensor, device=None):
    if tensor.is_cuda:
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    if tensor.is_pinned():
        return tensor
    pinned = tensor.clone()
    places.pin(storage_of(pinned))
    return pinned


def _numpy(tensor, *, force=False):
    if tensor.is_cuda and not force:
        raise TypeError(f"can't convert {tensor.device} device type tensor to numpy. Use Tensor.cpu() first.")
    return _REAL.numpy(tensor, force=force)


def _default_device():
    """`torch.get_default_device` would make a tensor to find out."""
    modes = torch.overrides._get_current_function_mode_stack()
    contexts = [mode for mode in modes if isinstance(mode, torch.utils._device.DeviceContext)]
    return contexts[-1].device if contexts else HOST


def _factory(make, follows_first_argument):
    @functools.wraps(make)
    def make_in_place(*args, device=None, pin_memory=False, **kwargs):
        if device is _PLACED:
            return make(*args, device=device, **kwargs)
        model = kwargs.get("out", args[0] if args and follows_first_argument else None)
        if device is None:
            device = model.device if isinstance(model, torch.Tensor) else _default_device()
        destination = resolve(device)
        if destination.type == "meta":
            return make(*args, device=destination, **kwargs)
        with placing(destination):
            made = make(*args, device=_PLACED, **kwargs)
        storage = storage_of(made)
        if storage is None:
            return made
        is_the_argument = isinstance(model, torch.Tensor) and storage is storage_of(model)
        if is_the_argument:
            return made.to(destination)
        if make.__name__ in ("as_tensor", "asarray") and is_card(destination):
            made = made.clone()  # it may share an array's memory
        places.put(storage_of(made), destination)
        if pin_memory:
            places.pin(storage)
        return made

    return make_in_place


def _install_factories():
    constructors = {function.__name__: function for function in torch.utils._device._device_constructors()}
    dense = [name for name in constructors if getattr(torch, name, None) is constructors[name]]
    for name in (*(name for name in dense if "sparse" not in name), *_LIKE_ANOTHER):
        factory = _factory(getattr(torch, name), follows_first_argument=name in _LIKE_ANOTHER + _FROM_DATA)
        torch.jit._builtins._register_builtin(factory, f"aten::{name}")
        setattr(torch, name, factory)
    for name in _NEW:
        setattr(torch.Tensor, name, _factory(getattr(_REAL, name), follows_first_argument=True))

    def make_wrapper(kind, *args, device=None, **kwargs):
        real = HOST if device is not None and is_card(resolve(device)) else device
        return _REAL._make_wrapper_subclass(kind, *args, device=real, **kwargs)

    torch.Tensor._make_wrapper_subclass = staticmethod(make_wrapper)


def _install_storages():
    resize, clone = torch.UntypedStorage.resize_, torch.UntypedStorage.clone

    def resize_and_count(storage, nbytes):
        resize(storage, nbytes)
        places.recount(storage)
        return storage

    def clone_in_place(storage):
        copy = clone(storage)
        places.put(copy, place_of(storage))
        return copy

    def location_in_file(storage):
        place = place_of(storage.untyped())
        return str(place) if is_card(place) else None

    def restore(storage, location):
        if not location.startswith("cuda"):
            return None
        copy = clone(storage.untyped())  # the file may be mapped
        places.put(copy, resolve(location))
        return copy

    torch.UntypedStorage.resize_ = resize_and_count
    torch.UntypedStorage.clone = clone_in_place
    torch.serialization.register_package(0, location_in_file, restore)


def _install_grouping():
    """Optimizers and clipping sort their tensors by device in C++."""
    group = torch._C._group_tensors_by_device_and_dtype

    def group_by_place(lists, with_indices=False):
        indices_on = {}
        for index, tensor in enumerate(lists[0]):
            indices_on.setdefault(tensor.device, []).append(index)
        groups = {}
        for device, indices in indices_on.items():
            chosen = [[tensors[index] for index in indices] if tensors else [] for tensors in lists]
            for (_, dtype), (tensors, inner) in group(chosen, with_indices).items():
                groups[device, dtype] = (tensors, [indices[index] for index in inner])
        return groups

    torch._C._group_tensors_by_device_and_dtype = group_by_place


def _install_histogram():
    """CUDA's counts integers too, which the experts' router relies on."""
    count = torch.histc

    def count_integers_too(tensor, *args, **kwargs):
        if tensor.is_cuda and not tensor.is_floating_point():
            return count(tensor.double(), *args, **kwargs).to(tensor.dtype)
        return count(tensor, *args, **kwargs)

    torch.histc = count_integers_too


def install():
    tensor = torch.Tensor
    tensor.device = property(_device)
    tensor.is_cuda = property(lambda self: self.device.type == "cuda")
    tensor.is_cpu = property(lambda self: self.device.type == "cpu")
    tensor.get_device = lambda self: self.device.index if self.is_cuda else -1
    tensor.to = _to
    tensor.cpu = lambda self, **options: _to(self, HOST, **options)
    tensor.cuda = _cuda
    tensor.type_as = lambda self, other: _to(self, other)
    tensor.pin_memory = _pin_memory
    tensor.is_pinned = lambda self, device=None: places.is_pinned(storage_of(self))
    tensor.numpy = _numpy
    tensor.record_stream = lambda self, stream: None
    _install_factories()
    _install_storages()
    _install_grouping()
    _install_histogram()
