"""What the user should hear about a chosen job: warnings, and what only `run` can apply."""

from collections.abc import Iterator, Mapping

from ckptlaunch.common.units import GIB, gib
from ckptlaunch.estimate.legacy import attention_used, checkpointed_layers, spec_of
from ckptlaunch.estimate.memory import Memory
from ckptlaunch.estimate.recipe import adapter_placement
from ckptlaunch.hardware.gpus import find_gpu, lookup
from ckptlaunch.job import Job
from ckptlaunch.libraries.optimizers import UNMODELLED
from ckptlaunch.libraries.versions import has
from ckptlaunch.libraries.zero_settings import section
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.planning.request import SCRIPT_DEFAULT
from ckptlaunch.planning.validity import obstacle

USUAL_HOST_MEMORY_A_GPU = 64 * GIB


def warnings(job: Job, sources: Mapping[str, str], shape: ModelShape, memory: Memory) -> Iterator[str]:
    gpu = find_gpu(job.gpu_type, job.gpu_memory)
    if why := obstacle(job):
        yield f"As pinned, this may not work: {why}."
    if not gpu.has_bf16 and "bf16" in (job.dtype, job.mixed_precision):
        yield f"A {gpu.name} has no bf16 hardware. Use --mixed-precision fp16 --dtype fp16."
    if job.attention == "flash" and not gpu.has_flash_attention:
        yield f"FlashAttention does not run on a {gpu.name}. Use --attention sdpa."
    if lookup(job.gpu_type) is None:
        yield f"{job.gpu_type} is not in the GPU table, so its speed is a guess and bf16 is assumed."
    if job.optimizer in UNMODELLED:
        yield f"{job.optimizer} is counted as adamw_torch."
    if (
        job.dtype == "fp32"
        and job.mode != "full"
        and sources.get("dtype") == SCRIPT_DEFAULT
        and gpu.name != "cpu"
    ):
        yield "TRL loads fp32 weights unless told otherwise. --dtype bf16 would halve them."
    all_fp32 = (job.dtype, job.mixed_precision) == ("fp32", "no") and gpu.name != "cpu"
    if all_fp32 and sources.get("mixed_precision") == SCRIPT_DEFAULT:
        yield (
            "The script does not turn mixed precision on, so it computes in fp32. --mixed-precision "
            "would be far faster."
        )
    if job.backend == "fsdp" and len({"optimizer", "params"}.intersection(job.offload)) == 1:
        yield "FSDP offloads weights, gradients and optimizer state together, so all three are counted on the host."
    if job.backend == "fsdp" and job.fsdp_version == 1 and gpu.name == "cpu":
        yield "FSDP1 trains on CPU ranks but crashes when it saves. Use --fsdp-version 2 to try saving."
    if job.task == "other":
        yield "This trainer is estimated as supervised fine-tuning. Generation and extra models are not counted."
    if attention_used(job, shape) != job.attention:
        yield f"transformers runs {shape.model_type} with eager attention in place of SDPA, so that is what is counted."
    yield from _model_warnings(job, shape)
    yield from _override_warnings(job)
    if job.host_memory is None and memory.host_bytes > USUAL_HOST_MEMORY_A_GPU * job.gpus // job.nodes:
        phase = max(memory.host_phases, key=memory.host_phases.__getitem__)
        yield (
            f"A node needs {gib(memory.host_bytes)} of host memory ({phase}). Give --host-memory to "
            "plan within yours."
        )


def _model_warnings(job: Job, shape: ModelShape) -> Iterator[str]:
    if (
        any(block.experts for block in shape.blocks)
        and job.quant in ("nf4", "fp4", "int8")
        and has("fused_experts", job.versions)
    ):
        yield "bitsandbytes does not quantise fused experts, which are most of this model."
    if job.lora_dropout and adapter_placement(spec_of(job).training, shape).on_fused_experts:
        yield "PEFT refuses dropout for adapters on fused experts. Use --lora-dropout 0, or target attention alone."
    if shape.is_traced:
        yield (
            f"{shape.model_type} is estimated from a trace of its blocks on text, with the plain loss, which is "
            "coarser than a formula. `ckptlaunch rehearse` traces your whole script."
        )
    elif shape.tower.parameters:
        yield "The vision tower's weights are counted, but batches are taken to hold text alone."
    if shape.quantization and shape.quantization.method != job.quant:
        yield f"The checkpoint's {shape.quantization.method} weights are counted as dequantised, which training needs."
    if shape.positions and job.seq_len > shape.positions:
        yield f"{shape.name} has positions for {shape.positions} tokens, fewer than seq_len."


def _override_warnings(job: Job) -> Iterator[str]:
    fsdp, zero = section(job.accelerate, "fsdp_config"), section(job.deepspeed, "zero_optimization")
    uncounted = {
        "another wrap policy": fsdp.get("fsdp_auto_wrap_policy", "TRANSFORMER_BASED_WRAP")
        != "TRANSFORMER_BASED_WRAP",
        "parallelism_config": "parallelism_config" in job.accelerate,
        "tensor parallelism": "tensor_parallel" in job.deepspeed,
        "ZeRO++": any(zero.get(key) for key in ("zero_quantized_weights", "zero_quantized_gradients"))
        or zero.get("zero_hpz_partition_size", 1) != 1,
        "NVMe offload (counted as host memory)": any(
            section(zero, key).get("device") == "nvme" for key in ("offload_param", "offload_optimizer")
        ),
    }
    if names := [name for name, used in uncounted.items() if used]:
        yield f"The estimate does not cover these overrides: {', '.join(names)}."


def run_only(job: Job, shape: ModelShape, memory: Memory) -> Iterator[str]:
    """Each line says what `launch.sh` does in its place."""
    layers, gpu = checkpointed_layers(job, shape), find_gpu(job.gpu_type, job.gpu_memory)
    if 0 < layers < len(shape.blocks):
        yield f"checkpointing exactly {layers} layers (launch.sh checkpoints at least as many)"
    if "activations" in job.offload and not has("checkpoint_offload", job.versions):
        yield "activation offload (this transformers release has no switch for it, so launch.sh needs more memory)"
    elif "activations" in job.offload and job.offload_overlap:
        yield "activation offload that overlaps with compute (launch.sh uses the blocking copy)"
    if memory.loads_on_host:
        yield "loading the quantised model on the host (for launch.sh, pass device_map='cpu' to from_pretrained)"
    if job.ddp_bucket_view and job.strategy == "ddp":
        yield "gradients as views into DDP's buckets (launch.sh keeps a second copy)"
    if job.reduce_dtype and job.backend == "fsdp":
        yield f"reducing gradients in {job.reduce_dtype} (launch.sh reduces in the mixed precision)"
    grouped = shape.has_grouped_queries
    fp32 = job.mixed_precision == "no" and (job.dtype == "fp32" or (job.kbit_upcast and job.mode == "qlora"))
    if grouped and job.attention == "sdpa" and gpu.name != "cpu" and (fp32 or not gpu.has_flash_attention):
        yield (
            "SDPA's memory-efficient kernel for grouped queries (launch.sh falls back to the math "
            "kernel on unpadded batches)"
        )
