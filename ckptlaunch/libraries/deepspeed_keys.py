"""The keys of a DeepSpeed config. A test holds them to the library."""

from typing import Any

from ckptlaunch.libraries.name_lists import name_list

BATCH_KEYS = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
TOP_LEVEL = BATCH_KEYS + name_list(
    """gradient_clipping zero_optimization fp16 bf16 bfloat16 optimizer scheduler steps_per_print
    zero_allow_untested_optimizer zero_force_ds_cpu_optimizer activation_checkpointing aio autotuning
    checkpoint comet comms_logger communication_data_type compile csv_monitor data_efficiency data_types
    dataloader_drop_last datastates_ckpt deterministic_mode disable_allgather disable_python_gc dump_state
    expert_parallel flops_profiler gradient_allreduce_op gradient_predivide_factor hybrid_engine log_level
    memory_breakdown managed_gradient_accumulation pipeline prescale_gradients quantization
    tensor_parallel seq_parallel_communication_data_type tensorboard timers torch_autocast vocabulary_size
    use_data_before_expert_parallelism wall_clock_breakdown wandb weight_quantization"""
)
READ_BY_THE_ENGINE = ("sequence_parallel_size", "data_parallel_size")
REMOVED = name_list(
    """amp compression_training curriculum_learning eigenvalue elasticity graph_harvesting nebula
    progressive_layer_drop quantize_training sparse_attention sparse_gradients
    zero_optimization.mics_shard_size zero_optimization.mics_hierarchical_params_gather
    zero_optimization.zeropp_loco_param"""
)
# Old keys of zero_optimization, each with its new name.
DEPRECATED = {
    "cpu_offload": "offload_optimizer",
    "cpu_offload_param": "offload_param",
    "cpu_offload_use_pin_memory": "pin_memory",
    "stage3_gather_fp16_weights_on_model_save": "stage3_gather_16bit_weights_on_model_save",
}
# The switch of zero_optimization that gathers the weights for saving, in each of its spellings.
GATHER_ON_SAVE = name_list(
    """stage3_gather_16bit_weights_on_model_save gather_16bit_weights_on_model_save
    stage3_gather_fp16_weights_on_model_save"""
)
# What accelerate or the Trainer puts a value in place of, where the file says "auto".
FILLED_BY_ACCELERATE = BATCH_KEYS + name_list(
    """gradient_clipping fp16.enabled bf16.enabled optimizer.params.lr optimizer.params.weight_decay
    scheduler.params.warmup_min_lr scheduler.params.warmup_max_lr scheduler.params.warmup_num_steps
    scheduler.params.total_num_steps zero_optimization.stage zero_optimization.reduce_bucket_size
    zero_optimization.stage3_prefetch_bucket_size zero_optimization.stage3_param_persistence_threshold
    zero_optimization.stage3_gather_16bit_weights_on_model_save zero_optimization.offload_optimizer.device
    zero_optimization.offload_param.device zero_optimization.offload_optimizer.nvme_path
    zero_optimization.offload_param.nvme_path"""
)
FILLED_BY_THE_TRAINER = ("optimizer.params.betas", "optimizer.params.eps")

OPTIMIZERS = ("adam", "adamw", "adagrad", "lamb", "lion", "muon", "muadam", "muadamw", "musgd")  # in any case
TORCH_OPTIMIZERS = name_list(
    """ASGD Adadelta Adafactor Adagrad Adam AdamW Adamax LBFGS Muon NAdam RAdam RMSprop Rprop SGD
    SparseAdam"""
)
SCHEDULERS = ("WarmupLR", "WarmupDecayLR", "WarmupCosineLR", "OneCycle", "LRRangeTest")
TORCH_SCHEDULERS = name_list(
    """ChainedScheduler ConstantLR CosineAnnealingLR CosineAnnealingWarmRestarts CyclicLR ExponentialLR
    LambdaLR LinearLR MultiStepLR MultiplicativeLR OneCycleLR PolynomialLR ReduceLROnPlateau SequentialLR
    StepLR"""
)


def _keys(kind: Any, names: str) -> dict[str, Any]:
    """Keys that all hold one kind of value."""
    return dict.fromkeys(name_list(names), kind)


def _stage3(kind: Any, names: str) -> dict[str, Any]:
    """Like `_keys`, for keys that DeepSpeed takes with or without the prefix stage3_."""
    return {prefix + name: kind for name in name_list(names) for prefix in ("stage3_", "")}


SIZE = range(2**63)
POSITIVE = range(1, 2**63)
_OFFLOAD = {"device": ("none", "cpu", "nvme"), "nvme_path": object, "buffer_count": SIZE, "pin_memory": bool}
_BF16 = _keys(
    bool,
    "enabled immediate_grad_update check_grad_overflow bf16_master_weights_and_grads bf16_optimizer_states",
)
_MONITOR = _keys(object, "enabled output_path job_name")

# Sections that refuse a key they do not know. A key holds a type, a range, a tuple of choices, or
# `object` where its value is not checked.
STRICT: dict[str, dict[str, Any]] = {
    "zero_optimization": {"stage": range(4), "reduce_bucket_size": POSITIVE}
    | _keys(dict, "offload_param offload_optimizer zenflow reflow leaf_module")
    | _keys(SIZE, "allgather_bucket_size sub_group_size zero_hpz_partition_size")
    | _stage3(
        SIZE,
        """prefetch_bucket_size param_persistence_threshold model_persistence_threshold max_live_parameters
        max_reuse_distance""",
    )
    | _stage3(int, "module_granularity_threshold")
    | _stage3(bool, "gather_16bit_weights_on_model_save use_all_reduce_for_fetch_params allgather_sequential")
    | dict.fromkeys(DEPRECATED, bool)
    | _keys(
        bool,
        """contiguous_gradients reduce_scatter use_multi_rank_bucket_allreduce allgather_partitions overlap_comm
        compute_grad_norm retain_gpu_grad_partition_until_step load_from_fp32_weights elastic_checkpoint
        ignore_unused_parameters legacy_stage1 round_robin_gradients parameter_alignment zero_quantized_weights
        zero_quantized_nontrainable_weights zero_quantized_gradients memory_efficient_linear
        pipeline_loading_checkpoint override_module_apply log_trace_cache_warnings enable_sanity_checks
        save_muon_momentum_buffer_in_memory""",
    ),
    "zero_optimization.offload_param": _OFFLOAD | _keys(SIZE, "buffer_size max_in_cpu"),
    "zero_optimization.offload_optimizer": _OFFLOAD
    | _keys(bool, "pipeline_read pipeline_write fast_init super_offload")
    | _keys(float, "ratio cpuadam_cores_perc"),
    "zero_optimization.leaf_module": _keys(object, "classes names name_suffixes"),
    "zero_optimization.zenflow": _keys(
        object,
        """topk_ratio select_strategy select_interval update_interval overlap_step offload auto_ratio
        full_warm_up_rounds pt_reserved_cores_perc steps_per_epoch""",
    ),
    "fp16": {"loss_scale": float}
    | _keys(bool, "enabled auto_cast consecutive_hysteresis fp16_master_weights_and_grads")
    | _keys(int, "initial_scale_power loss_scale_window hysteresis min_loss_scale"),
    "bf16": _BF16,
    "bfloat16": _BF16,
    "compile": _keys(
        object,
        """deepcompile autoep_non_moe free_activation free_activation_threshold offload_activation
        offload_activation_pin_memory offload_opt_states double_buffer symmetric_memory debug_log
        offload_parameters sync_before_reduce sync_after_reduce sync_before_allgather sync_after_allgather
        keep_int_input_tensors keep_all_input_tensors passes""",
    ),
    "tensor_parallel": _keys(
        object,
        """dtype autotp_size tp_overlap_comm vocab_parallel_lm_head vocab_parallel_ce_backend
        vocab_parallel_embedding tensor_parallel tp injection_policy_tuple partition_config preset_model
        keep_module_on_host replace_with_kernel_inject kernel_inject""",
    ),
    "tensorboard": _MONITOR,
    "csv_monitor": _MONITOR,
    "wandb": _keys(object, "enabled group team project"),
    "comms_logger": _keys(object, "enabled prof_all prof_ops verbose debug"),
}
# Sections that drop a key they do not know.
LENIENT = {"optimizer": ("type", "params", "legacy_fusion"), "scheduler": ("type", "params")}
