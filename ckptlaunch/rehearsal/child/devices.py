"""Be rank 0 of the job's GPUs, on a machine that may have none.

Patches private names. Tested on torch 2.13, accelerate 1.16 and transformers 5.27.
"""

import os
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from accelerate import Accelerator
from torch._C._distributed_c10d import GradBucket
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from transformers import training_args

from ckptlaunch.hardware.gpus import find_gpu
from ckptlaunch.job import Job
from ckptlaunch.runtime.cpu import use_cpu_ranks
from ckptlaunch.runtime.patching import around

_LIBRARIES = {"torch", "transformers", "accelerate", "peft", "trl", "bitsandbytes", "datasets", "ckptlaunch"}
_CAPABILITIES = {"volta": (7, 0), "turing": (7, 5), "ada": (8, 9), "hopper": (9, 0), "blackwell": (10, 0)}


def become_rank_zero(job: Job) -> None:
    if "WORLD_SIZE" in os.environ:
        torch.distributed.init_process_group("fake", rank=0, world_size=job.gpus, store=FakeStore())
        torch.distributed.init_process_group = lambda *_, **__: None  # a script may start its own
        _reduce_nothing()
    use_cpu_ranks()
    if job.gpu_type == "cpu":
        return
    training_args.is_torch_tf32_available = lambda: True
    _answer_for_cuda(job)

    @around(Accelerator, "__init__")
    def autocast_fp16(init: Any, accelerator: Any, *args: Any, **kwargs: Any) -> None:
        init(accelerator, *args, **kwargs)
        if accelerator.mixed_precision == "fp16":  # which it sets up only on a GPU
            accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu")

    @around(torch.autocast, "__init__")
    def autocast_here(
        init: Any, context: Any, device_type: str, dtype: Any = None, *args: Any, **kw: Any
    ) -> None:
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.float16
        init(context, device_type, dtype, *args, **kw)


def _reduce_nothing() -> None:
    """DDP waits for its buckets to come back, and the fake process group returns nothing."""
    register = DistributedDataParallel.register_comm_hook
    DistributedDataParallel.register_comm_hook = lambda *_, **__: None  # type: ignore[method-assign]

    def as_it_is(state: Any, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
        future: torch.futures.Future[torch.Tensor] = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    @around(DistributedDataParallel, "__init__")
    def with_the_hook(init: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        init(model, *args, **kwargs)
        register(model, None, as_it_is)


def _answer_for_cuda(job: Job) -> None:
    """The script's own questions get the planned GPU's answers. The libraries still see a CPU."""
    gpu = find_gpu(job.gpu_type, job.gpu_memory)
    major, minor = _CAPABILITIES.get(gpu.generation, (8, 0))
    answers = {
        "is_available": True,
        "is_bf16_supported": gpu.has_bf16,
        "device_count": job.gpus // job.nodes,
        "get_device_name": gpu.name,
        "get_device_capability": (major, minor),
        "get_device_properties": SimpleNamespace(
            name=gpu.name, total_memory=job.gpu_memory, major=major, minor=minor
        ),
        "mem_get_info": (job.gpu_memory, job.gpu_memory),
        **dict.fromkeys(("set_device", "synchronize", "reset_peak_memory_stats")),
        **dict.fromkeys(("current_device", "memory_allocated", "max_memory_allocated"), 0),
        **dict.fromkeys(("memory_reserved", "max_memory_reserved"), 0),
    }

    def answering(original: Callable[..., Any], answer: Any) -> Callable[..., Any]:
        def ask(*args: Any, **kwargs: Any) -> Any:
            caller = sys._getframe(1).f_globals
            package = caller.get("__name__", "").partition(".")[0]
            installed = package in _LIBRARIES or "-packages" in str(caller.get("__file__"))
            return original(*args, **kwargs) if installed and package != "__main__" else answer

        return ask

    for name, answer in answers.items():
        setattr(torch.cuda, name, answering(getattr(torch.cuda, name), answer))


def _is_cuda(device: Any) -> bool:
    return type(device) is int or (isinstance(device, str | torch.device) and str(device).startswith("cuda"))


class CudaIsHere(TorchFunctionMode):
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
