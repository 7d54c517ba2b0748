"""The keys of accelerate and DeepSpeed configs that are understood. Any other may move memory unseen."""

from collections.abc import Iterator

from ckptlaunch.libraries import accelerate_keys
from ckptlaunch.libraries.argument_classes import UNDERSTOOD_VALUES
from ckptlaunch.libraries.configs.reader import Configs
from ckptlaunch.libraries.configs.settings import Config, Setting
from ckptlaunch.libraries.configs.uncovered import uncovered
from ckptlaunch.libraries.name_lists import name_list
from ckptlaunch.libraries.zero_settings import ZeroSettings

# The reader counts these, `uncovered` judges their values, or they move no memory.
_LAUNCHER = frozenset(
    (
        *accelerate_keys.TOP_LEVEL,
        *accelerate_keys.TYPE_FLAGS,
        *accelerate_keys.SECTION_KEYS["deepspeed_config"],
        *accelerate_keys.SECTION_KEYS["parallelism_config"],
        *name_list(
            """config_file quiet module fp16 tee log_dir role rdzv_conf max_restarts monitor_interval
            num_cpu_threads_per_process use_parallelism_config mpirun_hostfile fsdp_version fsdp_offload_params
            fsdp_sharding_strategy fsdp_reshard_after_forward fsdp_auto_wrap_policy fsdp_min_num_params
            fsdp_backward_prefetch fsdp_state_dict_type fsdp_use_orig_params fsdp_sync_module_states
            fsdp_activation_checkpointing fsdp_activation_checkpointing_offload"""
        ),
    )
)
# Whole sections and single keys, by their path.
_DEEPSPEED = frozenset(
    (
        *(f"zero_optimization.{key}" for key in ZeroSettings._fields),
        *(f"zero_optimization.{key.removeprefix('stage3_')}" for key in ZeroSettings._fields),
        *(
            f"zero_optimization.{key}"
            for key in name_list(
                """stage cpu_offload cpu_offload_param cpu_offload_use_pin_memory offload_optimizer.device
                offload_optimizer.pin_memory offload_optimizer.fast_init offload_optimizer.nvme_path
                offload_param.device offload_param.pin_memory offload_param.nvme_path allgather_partitions
                allgather_bucket_size reduce_scatter round_robin_gradients ignore_unused_parameters leaf_module
                stage3_gather_16bit_weights_on_model_save gather_16bit_weights_on_model_save
                stage3_gather_fp16_weights_on_model_save zero_hpz_partition_size"""
            )
        ),
        *name_list(
            """train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps gradient_clipping
            bf16.enabled bfloat16.enabled fp16.enabled fp16.loss_scale fp16.loss_scale_window fp16.hysteresis
            fp16.consecutive_hysteresis fp16.initial_scale_power fp16.min_loss_scale fp16.auto_cast optimizer.params
            scheduler steps_per_print zero_allow_untested_optimizer zero_force_ds_cpu_optimizer
            activation_checkpointing checkpoint comet comms_logger csv_monitor tensorboard wandb timers log_level
            wall_clock_breakdown memory_breakdown dump_state flops_profiler prescale_gradients
            gradient_predivide_factor dataloader_drop_last sequence_parallel_size tensor_parallel.autotp_size"""
        ),
    )
)
_COUNTED_OPTIMIZERS = ("adam", "adamw")
_OFF = ("none", "null", "false", "no", "0", "", "{}", "[]")


def unknown_settings(configs: Configs) -> Iterator[Setting]:
    """The given settings that may move memory and are not counted."""
    yield from (found.at for found in uncovered(configs) if found.at.given)
    yield from _in_the_launcher(configs)
    if configs.deepspeed and not configs.deepspeed.moved:  # else it was built from the launcher's options
        yield from _in_deepspeed(configs.deepspeed)


def _in_the_launcher(configs: Configs) -> Iterator[Setting]:
    for name, setting in configs.launcher.options.items():
        is_unused = name.startswith("fsdp_") and configs.fsdp is None
        if name in _LAUNCHER or is_unused or _is_counted_compiling(name, setting, configs):
            continue
        # The estimate counts loading on one rank, so with that switch it is turning it off that is unknown.
        is_as_counted = setting.switch if name == "fsdp_cpu_ram_efficient_loading" else _is_off(setting)
        if not is_as_counted:
            yield setting


def _is_counted_compiling(name: str, setting: Setting, configs: Configs) -> bool:
    if name == "dynamo_mode":
        return setting.choice(UNDERSTOOD_VALUES["torch_compile_mode"]) is not None
    return name.startswith("dynamo_") and configs.compile.value


def _in_deepspeed(config: Config) -> Iterator[Setting]:
    for setting in config.leaves():
        paths = (".".join(setting.path[:depth]) for depth in range(1, len(setting.path) + 1))
        is_counted_optimizer = setting.name == "optimizer.type" and setting.choice(_COUNTED_OPTIMIZERS)
        if not (is_counted_optimizer or _is_off(setting) or any(path in _DEEPSPEED for path in paths)):
            yield setting


def _is_off(setting: Setting) -> bool:
    return str(setting.value).lower() in _OFF
