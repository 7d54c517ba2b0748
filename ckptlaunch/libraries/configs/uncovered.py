"""The settings that move memory in a way that the estimate does not follow."""

from collections.abc import Iterator
from typing import NamedTuple

from ckptlaunch.libraries.configs.deepspeed_settings import offloading, zero_stage
from ckptlaunch.libraries.configs.fsdp_settings import Fsdp
from ckptlaunch.libraries.configs.reader import Configs
from ckptlaunch.libraries.configs.settings import Config, Setting

_COVERED_TYPES = (None, "NO", "MULTI_GPU", "FSDP", "DEEPSPEED")
# These take effect above 1.
_LAUNCHER_SIZES = {
    "parallelism_config_tp_size": "tensor parallelism",
    "parallelism_config_sp_size": "sequence parallelism",
}
_DEEPSPEED_SIZES = {
    "tensor_parallel.autotp_size": "tensor parallelism",
    "sequence_parallel_size": "sequence parallelism",
    "zero_optimization.zero_hpz_partition_size": "ZeRO++",
}
_DEEPSPEED_FEATURES = {
    "zero_optimization.zero_quantized_weights": "ZeRO++",
    "zero_optimization.zero_quantized_nontrainable_weights": "ZeRO++",
    "zero_optimization.zero_quantized_gradients": "ZeRO++",
    "zero_optimization.zenflow": "ZenFlow",
    "bf16.bf16_master_weights_and_grads": "16-bit master weights",
    "expert_parallel": "expert parallelism",
}


class Uncovered(NamedTuple):
    at: Setting
    what: str  # it completes "The estimate does not cover"


def uncovered(configs: Configs) -> Iterator[Uncovered]:
    launcher = configs.launcher
    for name, what in _LAUNCHER_SIZES.items():
        if (launcher.option(name).positive or 1) > 1:
            yield Uncovered(launcher.option(name), what)
    has_a_ring = configs.fsdp is not None and configs.fsdp.version == 2
    if configs.context_parallel.value > 1 and not has_a_ring:
        yield Uncovered(configs.context_parallel, "context parallelism without FSDP2")
    if configs.precision.value == "fp8":
        yield Uncovered(configs.precision, "fp8, which is counted as bf16")
    if (kind := launcher.distributed_type) not in _COVERED_TYPES:
        yield Uncovered(launcher.option("distributed_type"), f"{kind}, which is counted as DDP")
    if configs.fsdp:
        yield from _in_fsdp(configs.fsdp)
    if configs.deepspeed:
        yield from _in_deepspeed(configs.deepspeed)


def _in_fsdp(fsdp: Fsdp) -> Iterator[Uncovered]:
    if fsdp.wrap_policy.value != "TRANSFORMER_BASED_WRAP":
        yield Uncovered(fsdp.wrap_policy, "this wrap policy, and takes each layer to be wrapped by itself")
    if (named := fsdp.sharding.value) != fsdp.strategy.fsdp1_name:
        yield Uncovered(
            fsdp.sharding, f"{named}, which is counted as {fsdp.strategy.fsdp1_name} over all GPUs"
        )


def _in_deepspeed(config: Config) -> Iterator[Uncovered]:
    if (stage := zero_stage(config)).value == 0:
        yield Uncovered(stage, "ZeRO stage 0, which is counted as DDP")
    for name, what in _DEEPSPEED_SIZES.items():
        size = config.at(*name.split("."))
        if (size.positive or 1) > 1:
            yield Uncovered(size, what)
    for name, what in _DEEPSPEED_FEATURES.items():
        feature = config.at(*name.split("."))
        if feature.value:
            yield Uncovered(feature, what)
    for device in (offloading(config, "optimizer"), offloading(config, "param")):
        if device and device.value == "nvme":
            yield Uncovered(device, "NVMe offload, which is counted as host memory")
