"""What the estimate shows, given a model, and what it leaves out."""

from collections.abc import Iterator

from ckptlaunch.check.findings import Setting
from ckptlaunch.check.launch import Launch
from ckptlaunch.check.rules.definition import Fault, Faults, rule
from ckptlaunch.common.units import gib
from ckptlaunch.planning.cautions import USUAL_HOST_MEMORY_A_GPU

_LARGE_SHARE = 0.25  # of the card
_UNCOVERED_SIZES = {
    "tensor_parallel.autotp_size": "tensor parallelism",
    "sequence_parallel_size": "sequence parallelism",
    "zero_optimization.zero_hpz_partition_size": "ZeRO++",
}
_UNCOVERED_FEATURES = {
    "zero_optimization.zero_quantized_weights": "ZeRO++",
    "zero_optimization.zero_quantized_nontrainable_weights": "ZeRO++",
    "zero_optimization.zero_quantized_gradients": "ZeRO++",
    "zero_optimization.zenflow": "ZenFlow",
    "bf16.bf16_master_weights_and_grads": "16-bit master weights",
    "expert_parallel": "expert parallelism",
}
_BETTER = "Add --out DIR for the setup that `ckptlaunch plan` would choose."


def _uncovered(launch: Launch) -> Iterator[tuple[Setting, str]]:
    for short, name in (("tp", "tensor"), ("cp", "context"), ("sp", "sequence")):
        if ((size := launch.option(f"parallelism_config_{short}_size")).positive or 1) > 1:
            yield size, f"{name} parallelism"
    if launch.precision.value == "fp8":
        yield launch.precision, "fp8, which is counted as bf16"
    if launch.distributed_type not in (None, "NO", "MULTI_GPU", "FSDP", "DEEPSPEED"):
        yield launch.option("distributed_type"), f"{launch.distributed_type}, which is counted as DDP"
    if launch.fsdp and launch.fsdp.wrap_policy.value != "TRANSFORMER_BASED_WRAP":
        yield launch.fsdp.wrap_policy, "this wrap policy: it counts one unit a layer"
    if launch.fsdp and launch.fsdp.strategy == "HYBRID_SHARD_ZERO2":
        yield launch.fsdp.at, "HYBRID_SHARD_ZERO2, which is counted as SHARD_GRAD_OP over all GPUs"
    if (config := launch.deepspeed) is None:
        return
    if launch.stage == 0:
        yield launch.strategy_setting, "ZeRO stage 0, which is counted as DDP"
    for setting, name in ((config.at(*key.split(".")), name) for key, name in _UNCOVERED_SIZES.items()):
        if (setting.positive or 1) > 1:
            yield setting, name
    for setting, name in ((config.at(*key.split(".")), name) for key, name in _UNCOVERED_FEATURES.items()):
        if setting.value:
            yield setting, name
    for what in ("optimizer", "param"):
        if (device := launch.offloads(what)) and device.value == "nvme":
            yield device, "NVMe offload, which is counted as host memory"


@rule("error", repaired_by_run=True)
def does_not_fit(launch: Launch) -> Faults:
    """The job needs more memory than the GPU has."""
    plan = launch.estimate.plan
    if plan is None or (memory := plan.memory) is None or memory.fits_gpu:
        return
    need = (
        f"It needs {gib(memory.required_bytes)} on each GPU, and the {plan.job.gpu_type} has "
        f"{gib(memory.capacity_bytes)}."
    )
    resident = memory.parts.get("weights", 0) + memory.parts.get("optimizer", 0)
    worst, fix = max(memory.phases, key=memory.phases.__getitem__), _BETTER
    if resident > memory.capacity_bytes and plan.job.strategy in ("single", "ddp", "zero1", "zero2"):
        need += f" Weights and optimizer state alone take {gib(resident)}, so a smaller batch will not help."
        fix = "Shard the weights with FSDP or ZeRO-3, or offload. " + _BETTER
    elif worst == "evaluation":
        need, fix = f"{need} The peak is in evaluation.", "Lower per_device_eval_batch_size."
    # What the estimate leaves out may be what makes it fit.
    yield Fault(launch.strategy_setting, need, fix, "warning" if any(_uncovered(launch)) else None)


@rule("error", repaired_by_run=True, weighed_by_plan=True)
def host_memory_exhausted(launch: Launch) -> Faults:
    """Offload, loading or a full save needs more RAM than a node has, or than is usual."""
    plan = launch.estimate.plan
    if plan is None or (memory := plan.memory) is None:
        return
    phase = max(memory.host_phases, key=memory.host_phases.__getitem__)
    setting, fix = launch.offloads("optimizer") or launch.strategy_setting, "Offload less, or use more nodes."
    if launch.fsdp and phase == "save" and not plan.job.offload:
        if launch.fsdp.state_dict.value != "FULL_STATE_DICT":
            return
        setting, fix = launch.fsdp.state_dict, "Save sharded checkpoints, and merge one afterwards."
    elif phase == "load":
        fix = "Shard the weights as they load, with FSDP or ZeRO-3."
    need = f"A node needs {gib(memory.host_bytes)} of RAM ({phase})"
    if not memory.fits_host:
        has = gib(memory.host_capacity_bytes or 0)
        message = f"{need} and has {has}, so the run is killed with no traceback."
        yield Fault(setting, message, fix, "warning" if any(_uncovered(launch)) else None)
    elif (
        plan.job.host_memory is None
        and memory.host_bytes > USUAL_HOST_MEMORY_A_GPU * plan.job.gpus // plan.job.nodes
    ):
        yield Fault(
            setting, f"{need}, which is more than many have.", "Give --host-memory to check it.", "warning"
        )


@rule("warning", repaired_by_run=True, weighed_by_plan=True)
def logits_dominate_memory(launch: Launch) -> Faults:
    """The logits take a large share of the GPU, which sharding and checkpointing do not reduce."""
    plan = launch.estimate.plan
    if plan is None or plan.memory is None or plan.job.loss != "plain":
        return
    if (logits := plan.memory.parts.get("logits", 0)) > _LARGE_SHARE * plan.memory.capacity_bytes:
        message = f"The loss holds {gib(logits)} of logits, which sharding and checkpointing do not reduce."
        fix = "Use a fused loss (use_liger_kernel), or a smaller micro-batch."
        yield Fault(
            launch.argument("per_device_train_batch_size"), message, fix, "note" if plan.fits else None
        )


@rule("warning", weighed_by_plan=True, repaired_by_run=True)
def every_rank_loads_full_model(launch: Launch) -> Faults:
    """FSDP's RAM-efficient loading is off, so each rank reads the whole model into RAM."""
    if (
        launch.fsdp
        and not launch.fsdp.one_rank_loads.value
        and launch.fact("mode") != "qlora"
        and launch.gpus != 1
    ):
        setting = launch.fsdp.one_rank_loads
        message = "Every rank reads the whole model, so loading takes the model's size in RAM for each GPU of a node."
        yield Fault(setting, message, f"Set {setting.key} to true.")


@rule("error", repaired_by_run=True, weighed_by_plan=True)
def quantised_load_not_sharded(launch: Launch) -> Faults:
    """A 4-bit model is loaded whole before ZeRO-3 or FSDP2 shards it, and one GPU cannot hold it."""
    plan = launch.estimate.plan
    if plan and plan.memory and plan.memory.loads_on_host and not (launch.fsdp and launch.fsdp.version == 1):
        message = "Each GPU loads the whole quantised model before it is sharded, and runs out of memory."
        yield Fault(
            launch.strategy_setting,
            message,
            "Pass device_map='cpu' to from_pretrained, as `ckptlaunch run` does.",
        )


@rule("warning", repaired_by_run=True, weighed_by_plan=True)
def qlora_skips_moe_experts(launch: Launch) -> Faults:
    """bitsandbytes leaves fused experts unquantised, and they are most of the model."""
    plan = launch.estimate.plan
    has_experts = launch.shape and any(block.experts for block in launch.shape.blocks)
    if plan and has_experts and plan.job.quant in ("nf4", "fp4", "int8") and launch.has("fused_experts"):
        message = "bitsandbytes does not quantise this model's experts, so memory stays close to LoRA's."
        setting = launch.argument("load_in_4bit", "load_in_8bit")
        yield Fault(setting, message, "Use LoRA, and shard the model.")


@rule("warning", repaired_by_run=True, weighed_by_plan=True)
def not_estimated(launch: Launch) -> Faults:
    """The estimate could not be made, or leaves something out: tensor or context parallelism, ZeRO++, NVMe."""
    if failure := launch.estimate.failure:
        yield Fault(
            launch.strategy_setting,
            f"Memory was not estimated. {failure}",
            "Correct that, or give --model.",
            "note",
        )
    elif launch.estimate.plan:
        for setting, what in _uncovered(launch):
            yield Fault(setting, f"The estimate does not cover {what}.", "Take its figures as a rough guide.")
