"""The parts of a plan that its rendered files cannot apply without `ckptlaunch run`."""

from collections.abc import Iterator

from ckptlaunch.common.units import gib
from ckptlaunch.estimate.memory import Memory, estimate_memory
from ckptlaunch.job.withholding import lacking_in_the_file
from ckptlaunch.models.resolve import Shapes
from ckptlaunch.spec import Spec
from ckptlaunch.spec.layout import SWITCHED_OFF


def run_only(spec: Spec, shapes: Shapes, memory: Memory, without_run: Memory) -> Iterator[str]:
    """Names each such part, with what `launch.sh` does in its place."""
    layout, shape = spec.layout, shapes.trained
    if spec.launches_deepspeed and lacking_in_the_file(spec.overrides.public.deepspeed):
        yield "DeepSpeed's secret settings (launch.sh stops)"
    if not spec.training.uses_accelerate:  # its layout is its own, however it is launched
        return
    yield from _reformulations(spec, shapes)
    if spec.training.is_own_loop and layout.strategy.shards_weights:
        yield (
            "whole weights when a hand-written loop saves (with launch.sh, it must call "
            "accelerator.get_state_dict(model) on every rank, and save that)"
        )
    layers = layout.checkpointed_layers(shape.layers)
    if 0 < layers < shape.layers:
        yield f"checkpointing exactly {layers} layers (launch.sh checkpoints at least as many)"
    toggles_checkpointing = spec.training.uses_trl and (
        spec.training.generates or spec.training.reference != "none"
    )
    if layout.offload.activations and toggles_checkpointing:
        yield "activation offload (TRL drops it as it switches checkpointing off and on; launch.sh needs more memory)"
    elif layout.offload.activations and not spec.training.has("checkpoint_offload"):
        yield "activation offload (this transformers release has no switch for it, so launch.sh needs more memory)"
    elif layout.offload.activations and layout.offload_overlap:
        yield "activation offload that overlaps with compute (launch.sh uses the blocking copy)"
    if memory.loads_on_host:
        yield (
            "loading the quantised model through the host (for launch.sh, pass device_map='cpu' to "
            "from_pretrained, and allow time for the host's cores to quantise it)"
        )
    if without_run.host_bytes > memory.host_bytes:
        yield (
            "one copy of the loaded weights on each node (with launch.sh each rank has its own, and a node "
            f"needs {gib(without_run.host_bytes)} of host memory)"
        )
    if layout.uses_fsdp1 and spec.training.has_adapters and spec.training.has("peft_misnames_fsdp1_adapters"):
        yield "resuming adapters under FSDP1 (with launch.sh, PEFT loads none of them and gives no error)"
    if spec.training.has_adapters and spec.training.adapter_dtype and not layout.strategy.uses_deepspeed:
        yield f"{spec.training.adapter_dtype} adapters (with launch.sh, the script must cast them)"
    elif spec.keeps_half_shards and spec.training.is_own_loop:
        yield "16-bit shards (with launch.sh, accelerate makes them fp32)"
    if layout.ddp_bucket_view and layout.strategy.uses_ddp:
        yield "gradients as views into DDP's buckets (launch.sh keeps a second copy)"
    if layout.reduce_dtype and layout.strategy.uses_fsdp:
        yield f"reducing gradients in {layout.reduce_dtype} (launch.sh reduces in the mixed precision)"
    if shape.has_grouped_queries and _sdpa_has_no_flash_kernel(spec):
        yield (
            "SDPA's memory-efficient kernel for grouped queries (launch.sh falls back to the math "
            "kernel on unpadded batches)"
        )


def _reformulations(spec: Spec, shapes: Shapes) -> Iterator[str]:
    layout = spec.layout
    pieces = {}
    if spec.fused_loss == "torch":
        pieces["loss"] = "the fused loss"
    if layout.mlp_tiles > 1:
        pieces["mlp_tiles"] = "tiled MLPs"
    if pieces:
        whole = estimate_memory(spec.with_layout(**{key: SWITCHED_OFF[key] for key in pieces}), shapes)
        yield f"{' and '.join(pieces.values())} (launch.sh needs {gib(whole.required_bytes)} on a GPU)"
    if layout.context_parallel > 1 and spec.training.trainer == "transformers":
        yield (
            f"padding each batch on the right to a multiple of {2 * layout.context_parallel} tokens (with "
            "launch.sh, the script's collator must)"
        )
    if layout.checkpoint_format == "sharded":
        yield (
            "loadable weights beside sharded checkpoints (with launch.sh, save_model() writes none, and you must "
            "merge the last checkpoint)"
        )


def _sdpa_has_no_flash_kernel(spec: Spec) -> bool:
    training = spec.training
    if training.attention != "sdpa" or spec.machine.on_cpu:
        return False
    has_fp32_weights = spec.layout.dtype == "fp32" or (training.kbit_upcast and training.has_adapters)
    computes_in_fp32 = has_fp32_weights and not training.is_mixed
    return computes_in_fp32 or not spec.machine.gpu.has_flash_attention
