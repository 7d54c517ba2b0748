"""Be rank 0 of the job's GPUs, on a machine that may have none."""

import os
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch._C._distributed_c10d import GradBucket
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from ckptlaunch.common import patching
from ckptlaunch.hardware.machine import Machine
from ckptlaunch.runtime.cpu import use_cpu_ranks

_LIBRARIES = {"torch", "transformers", "accelerate", "peft", "trl", "bitsandbytes", "datasets", "ckptlaunch"}
_CAPABILITIES = {
    "pascal": (6, 0),
    "volta": (7, 0),
    "turing": (7, 5),
    "ada": (8, 9),
    "hopper": (9, 0),
    "blackwell": (10, 0),
}


def become_rank_zero(machine: Machine) -> None:
    """Joins a process group whose other ranks do not exist, and makes the CPU pass for the job's GPU."""
    if "WORLD_SIZE" in os.environ:
        torch.distributed.init_process_group("fake", rank=0, world_size=machine.gpus, store=FakeStore())
        # A script may start a group of its own.
        patching.replace("torch.distributed:init_process_group", by=lambda *_, **__: None)
        patching.replace("torch.distributed:all_gather_object", by=_as_if_every_rank_had_it)
        _reduce_nothing()
    use_cpu_ranks()
    if machine.on_cpu:
        return
    patching.replace("transformers.training_args:is_torch_tf32_available", by=lambda: True)
    _answer_for_cuda(machine)

    @patching.around("accelerate:Accelerator.__init__")
    def autocast_fp16(init: Any, accelerator: Any, *args: Any, **kwargs: Any) -> None:
        init(accelerator, *args, **kwargs)
        if accelerator.mixed_precision == "fp16":  # which it sets up only on a GPU
            accelerator.native_amp = True
            accelerator.scaler = torch.amp.GradScaler("cpu")

    @patching.around("torch:autocast.__init__")
    def autocast_on_cpu(
        init: Any, context: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        if device_type == "cuda":
            device_type = "cpu"
            dtype = dtype or torch.float16  # CUDA's default, where the CPU's is bf16
        init(context, device_type, dtype, *args, **kwargs)


def _as_if_every_rank_had_it(gathered: list[Any], own: Any, *_: Any, **__: Any) -> None:
    gathered[:] = [own] * len(gathered)


def _reduce_nothing() -> None:
    """Hands DDP its buckets straight back. It waits for them, and the fake process group returns nothing."""
    register = DistributedDataParallel.register_comm_hook
    patching.replace("torch.nn.parallel:DistributedDataParallel.register_comm_hook", by=lambda *_, **__: None)

    def as_it_is(state: Any, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
        future: torch.futures.Future[torch.Tensor] = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    @patching.around("torch.nn.parallel:DistributedDataParallel.__init__")
    def with_the_hook(init: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        init(model, *args, **kwargs)
        register(model, None, as_it_is)


def _answer_for_cuda(machine: Machine) -> None:
    """Gives the planned GPU's answers to the script's own questions. The libraries still see a CPU."""
    gpu = machine.gpu
    major, minor = _CAPABILITIES.get(gpu.generation, (8, 0))
    properties = SimpleNamespace(name=gpu.name, total_memory=machine.gpu_memory, major=major, minor=minor)
    patching.decorate("torch.cuda:is_available", by=_answering(True))
    patching.decorate("torch.cuda:is_bf16_supported", by=_answering(gpu.has_bf16))
    patching.decorate("torch.cuda:device_count", by=_answering(machine.gpus_per_node))
    patching.decorate("torch.cuda:current_device", by=_answering(0))
    patching.decorate("torch.cuda:get_device_name", by=_answering(gpu.name))
    patching.decorate("torch.cuda:get_device_capability", by=_answering((major, minor)))
    patching.decorate("torch.cuda:get_device_properties", by=_answering(properties))
    patching.decorate("torch.cuda:mem_get_info", by=_answering((machine.gpu_memory, machine.gpu_memory)))
    patching.decorate("torch.cuda:memory_allocated", "torch.cuda:max_memory_allocated", by=_answering(0))
    patching.decorate("torch.cuda:memory_reserved", "torch.cuda:max_memory_reserved", by=_answering(0))
    patching.decorate(
        "torch.cuda:set_device",
        "torch.cuda:synchronize",
        "torch.cuda:reset_peak_memory_stats",
        by=_answering(None),
    )


def _answering(answer: Any) -> Callable[[patching.Function], patching.Function]:
    """Makes a decorator under which a function gives the script this answer, and a library its true one."""

    def decorator(original: patching.Function) -> patching.Function:
        def ask(*args: Any, **kwargs: Any) -> Any:
            caller = sys._getframe(1).f_globals
            package = caller.get("__name__", "").partition(".")[0]
            is_installed = package in _LIBRARIES or "-packages" in str(caller.get("__file__"))
            if is_installed and package != "__main__":
                return original(*args, **kwargs)
            return answer

        return ask

    return decorator


def _is_cuda(device: Any) -> bool:
    if isinstance(device, str | torch.device):
        return str(device).startswith("cuda")
    return type(device) is int  # a GPU's index


class KeepOnCpu(TorchFunctionMode):
    """Keeps on the CPU what a script sends to a GPU by name."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.cuda:
            return args[0]
        if func is torch.Tensor.to and len(args) > 1 and _is_cuda(args[1]):
            args = (args[0], "cpu", *args[2:])
        elif func is torch._C._nn._parse_to and args and _is_cuda(args[0]):
            args = ("cpu", *args[1:])
        if kwargs and _is_cuda(kwargs.get("device")):
            kwargs = kwargs | {"device": "cpu"}
        return func(*args, **(kwargs or {}))
