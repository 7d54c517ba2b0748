"""The keys that `accelerate launch` reads from its config file and its flags. A test holds them to the library."""

from ckptlaunch.libraries.name_lists import name_list

SECTIONS = name_list(
    """deepspeed_config fsdp_config parallelism_config dynamo_config mpirun_config fp8_config
    megatron_lm_config"""
)
TOP_LEVEL = SECTIONS + name_list(
    """compute_environment distributed_type mixed_precision use_cpu debug num_processes machine_rank
    num_machines gpu_ids main_process_ip main_process_port rdzv_backend same_network
    main_training_function enable_cpu_affinity downcast_bf16 tpu_name tpu_zone tpu_use_cluster
    tpu_use_sudo command_file commands tpu_vm tpu_env"""
)
OLD_TOP_LEVEL = ("fp16", "dynamo_backend")  # converted as the file is read

# The launcher adds these prefixes to a section's keys that lack them.
PREFIXES = {"fsdp_config": "fsdp_", "dynamo_config": "dynamo_", "fp8_config": "fp8_"}
# Keys that may not stand beside deepspeed_config_file.
INLINE_DEEPSPEED = name_list(
    """zero_stage gradient_accumulation_steps gradient_clipping zero3_save_16bit_model
    offload_optimizer_device offload_param_device offload_optimizer_nvme_path offload_param_nvme_path"""
)
_OTHER_DEEPSPEED = name_list(
    """deepspeed_config_file zero3_init_flag deepspeed_hostfile deepspeed_exclusion_filter
    deepspeed_inclusion_filter deepspeed_multinode_launcher deepspeed_moe_layer_cls_names"""
)
_FSDP = name_list(
    """version offload_params min_num_params sharding_strategy reshard_after_forward auto_wrap_policy
    transformer_layer_cls_to_wrap backward_prefetch state_dict_type forward_prefetch use_orig_params
    cpu_ram_efficient_loading sync_module_states activation_checkpointing activation_checkpointing_offload"""
)
MESH_DIMENSIONS = ("dp_replicate", "dp_shard", "tp", "cp", "sp")
_PARALLELISM = name_list(
    """dp_replicate_size dp_shard_size tp_size cp_size cp_backend cp_comm_strategy sp_size sp_backend
    sp_seq_length sp_seq_length_is_variable sp_attn_implementation"""
)
_DYNAMO = ("backend", "mode", "use_fullgraph", "use_dynamic", "use_regional_compilation")
SECTION_KEYS = {
    "deepspeed_config": (*INLINE_DEEPSPEED, *_OTHER_DEEPSPEED),
    "fsdp_config": tuple(f"fsdp_{key}" for key in _FSDP),
    "parallelism_config": tuple(f"parallelism_config_{key}" for key in _PARALLELISM),
    "dynamo_config": tuple(f"dynamo_{key}" for key in _DYNAMO),
    "mpirun_config": ("mpirun_hostfile",),
}
FILE_ONLY = ("fsdp_ignored_modules",)  # read from a section, with no flag of its own

# Flags that choose what distributed_type chooses in a file.
TYPE_FLAGS = {"use_deepspeed": "DEEPSPEED", "use_fsdp": "FSDP", "multi_gpu": "MULTI_GPU"}
_SECTION_FLAGS = tuple(key for keys in SECTION_KEYS.values() for key in keys)
_OTHER_FLAGS = name_list(
    """config_file quiet cpu tpu mixed_precision num_processes num_machines gpu_ids
    num_cpu_threads_per_process enable_cpu_affinity use_parallelism_config use_megatron_lm same_network
    machine_rank main_process_ip main_process_port tee log_dir role rdzv_backend rdzv_conf max_restarts
    monitor_interval module no_python debug tpu_use_cluster tpu_use_sudo vm env main_training_function
    downcast_bf16 aws_access_key_id aws_secret_access_key"""
)
FLAGS = (*TYPE_FLAGS, *_SECTION_FLAGS, *_OTHER_FLAGS)
UNLISTED_FLAG_PREFIXES = ("fp8_", "megatron_lm_")

DISTRIBUTED_TYPES = name_list(
    """NO MULTI_GPU FSDP DEEPSPEED MULTI_CPU MULTI_NPU MULTI_MLU MULTI_SDAA MULTI_MUSA MULTI_XPU MULTI_HPU
    MULTI_NEURON XLA MEGATRON_LM"""
)
PRECISIONS = ("no", "bf16", "fp16", "fp8")
DYNAMO_BACKENDS = name_list(
    """NO EAGER AOT_EAGER INDUCTOR AOT_TS_NVFUSER NVPRIMS_NVFUSER CUDAGRAPHS OFI FX2TRT ONNXRT TENSORRT
    AOT_TORCHXLA_TRACE_ONCE TORCHXLA_TRACE_ONCE TVM HPU_BACKEND NEURON"""
)
WRAP_POLICIES = ("TRANSFORMER_BASED_WRAP", "SIZE_BASED_WRAP", "NO_WRAP")
# Old files give these three by number, counted from 1.
SHARDING_STRATEGIES = ("FULL_SHARD", "SHARD_GRAD_OP", "NO_SHARD", "HYBRID_SHARD", "HYBRID_SHARD_ZERO2")
STATE_DICT_TYPES = ("FULL_STATE_DICT", "LOCAL_STATE_DICT", "SHARDED_STATE_DICT")
BACKWARD_PREFETCHES = ("BACKWARD_PRE", "BACKWARD_POST")
