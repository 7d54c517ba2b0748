"""Run a GPU config on CPU ranks over gloo, really sharded.

Stock accelerate, given an FSDP or DeepSpeed config and no GPU, silently trains independent copies or plain DDP.
`ckptlaunch run` applies this itself. For a rendered folder: `launch.sh -m ckptlaunch.runtime.cpu train.py ...`.
"""

import contextlib
import importlib.util
import os
import sys
import time
from typing import Any

import torch
from accelerate.utils import DistributedType

from ckptlaunch.common import patching
from ckptlaunch.libraries.versions import installed_has
from ckptlaunch.runtime.ring.on_cpu import use_ring_attention_on_cpu
from ckptlaunch.runtime.user_script import run_script

_SECONDS_FOR_GLOO = 1


def use_cpu_ranks(with_transformers: bool = True) -> None:
    """Adapts the libraries to the launch that accelerate's variables describe. Call it before the script runs."""
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"  # FSDP1 rejects "cpu:0"
    if with_transformers and importlib.util.find_spec("transformers"):
        _adapt_transformers()
    if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
        _adapt_deepspeed()
        return
    os.environ["ACCELERATE_USE_CPU"] = "true"
    if os.environ.get("ACCELERATE_USE_FSDP") == "true":
        _adapt_fsdp()


def _adapt_transformers() -> None:
    # bf16 otherwise demands --use_cpu, which switches DeepSpeed off.
    patching.replace("transformers.training_args:is_torch_bf16_gpu_available", by=lambda: True)
    if installed_has("checkpoint_offload"):
        # Without a GPU, torch takes `pin_memory` to mean an unpinned copy, unless it is told the device type.
        patching.replace(
            "transformers.modeling_utils:save_on_cpu",
            by=lambda **_: torch.autograd.graph.save_on_cpu(pin_memory=True),
        )


def _adapt_deepspeed() -> None:
    # Its shared-memory all-reduce takes minutes to compile.
    patching.replace("deepspeed.comm.torch:build_shm_op", by=lambda: None)
    patching.replace(
        "accelerate.state:PartialState._prepare_backend",
        by=lambda *_, **__: ("gloo", DistributedType.MULTI_CPU),
    )


def _adapt_fsdp() -> None:
    if os.environ.get("FSDP_VERSION") == "1":  # its broadcast from rank 0 needs a GPU
        os.environ.update(FSDP_SYNC_MODULE_STATES="false", FSDP_CPU_RAM_EFFICIENT_LOADING="false")
        # To save, it copies gathered weights to the host and frees the originals, which here are the same memory.
        patching.replace(
            "torch.distributed.fsdp._flat_param:FlatParamHandle.to_cpu", by=lambda _: contextlib.nullcontext()
        )

    if not installed_has("gloo_averages"):
        patching.around("accelerate.accelerator:fsdp2_prepare_model")(_divide_after_summing)

    if os.environ.get("PARALLELISM_CONFIG_CP_SIZE", "1") != "1":
        use_ring_attention_on_cpu()

    @patching.around("accelerate.state:AcceleratorState.__init__")
    def keep_the_plugin(init: Any, state: Any, *args: Any, fsdp_plugin: Any = None, **kwargs: Any) -> None:
        """Sets up what accelerate sets up for FSDP only where it finds a GPU."""
        init(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        gave_up_on_fsdp = state.distributed_type in (DistributedType.MULTI_CPU, DistributedType.NO)
        if fsdp_plugin is None or not gave_up_on_fsdp:
            return
        if not torch.distributed.is_initialized():  # accelerate starts no group for one CPU rank
            torch.distributed.init_process_group("gloo")
        state.distributed_type = DistributedType.FSDP
        process_state = patching.look_up("accelerate.state:PartialState._shared_state")
        process_state["distributed_type"] = DistributedType.FSDP
        state.fsdp_plugin = fsdp_plugin
        if hasattr(fsdp_plugin.cpu_offload, "pin_memory"):
            fsdp_plugin.cpu_offload.pin_memory = False
        if state._mixed_precision != "no":
            fsdp_plugin.set_mixed_precision(state._mixed_precision)
        if (mesh := getattr(state, "parallelism_config", None)) is not None:
            state.device_mesh = mesh.get_device_mesh("cpu")


def _divide_after_summing(shard: Any, *args: Any, **kwargs: Any) -> Any:
    """Asked for the mean of the ranks' gradients, an older gloo gives their sum."""
    model = shard(*args, **kwargs)
    for module in model.modules():
        if hasattr(type(module), "set_force_sum_reduction_for_comms"):
            module.set_force_sum_reduction_for_comms(True)
    return model


def _let_gloo_finish() -> None:
    """Its threads free the last collective's tensors after that has returned, and abort if Python is exiting by then.

    Destroying the group does not wait for them while a library still refers to it.
    """
    if torch.distributed.is_initialized():
        time.sleep(_SECONDS_FOR_GLOO)
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    try:
        use_cpu_ranks()
    except patching.MissingNameError as error:
        sys.exit(f"ckptlaunch: {error}")
    run_script(sys.argv[1:])
    _let_gloo_finish()
