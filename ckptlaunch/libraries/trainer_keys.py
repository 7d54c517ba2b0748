"""The arguments of the Trainer and of TRL's scripts, past and present. A test holds them to the libraries."""

from typing import Any, NamedTuple

from ckptlaunch.libraries.name_lists import name_list
from ckptlaunch.libraries.optimizers import OPTIMIZERS, UNMODELLED
from ckptlaunch.libraries.trainer_table import TRAINER_DEFAULTS, as_arguments
from ckptlaunch.libraries.trl_configs import CONFIGS, DELETE, OF_EVERY_SCRIPT, REWARDS

TRAINER = name_list(
    """accelerator_config activation_checkpointing activation_checkpointing_kwargs adam_beta1 adam_beta2
    adam_epsilon auto_find_batch_size average_tokens_across_devices batch_eval_metrics bf16 bf16_full_eval
    data_seed dataloader_drop_last dataloader_in_order dataloader_multiprocessing_context dataloader_num_workers
    dataloader_persistent_workers dataloader_pin_memory dataloader_prefetch_factor ddp_backend
    ddp_broadcast_buffers ddp_bucket_cap_mb ddp_find_unused_parameters ddp_static_graph ddp_timeout debug
    deepspeed disable_tqdm do_eval do_predict do_train enable_jit_checkpoint eval_accumulation_steps eval_delay
    eval_do_concat_batches eval_on_start eval_steps eval_strategy eval_use_gather_object fp16 fp16_full_eval fsdp
    fsdp_config full_determinism gradient_accumulation_steps gradient_checkpointing gradient_checkpointing_kwargs
    greater_is_better hub_always_push hub_model_id hub_private_repo hub_revision hub_strategy hub_token
    ignore_data_skip include_for_metrics include_num_input_tokens_seen label_names label_smoothing_factor
    learning_rate length_column_name liger_kernel_config load_best_model_at_end local_rank log_level
    log_level_replica log_on_each_node logging_first_step logging_nan_inf_filter logging_steps logging_strategy
    lr_scheduler_kwargs lr_scheduler_type max_grad_norm max_steps metric_for_best_model neftune_noise_alpha
    num_train_epochs optim optim_args optim_target_modules output_dir parallelism_config
    per_device_eval_batch_size per_device_train_batch_size prediction_loss_only project push_to_hub
    remove_unused_columns report_to restore_callback_states_from_checkpoint resume_from_checkpoint run_name
    save_on_each_node save_only_model save_steps save_strategy save_total_limit seed skip_memory_metrics tf32
    torch_compile torch_compile_backend torch_compile_mode torch_empty_cache_steps trackio_bucket_id
    trackio_space_id trackio_static_space_id train_sampling_strategy use_cache use_cpu use_liger_kernel
    warmup_steps weight_decay"""
)
TRL = tuple(
    dict.fromkeys((*OF_EVERY_SCRIPT, *REWARDS, *(name for config in CONFIGS for name in config.arguments)))
)
# Names that other scripts seldom borrow, so that one of them marks a script as TRL's.
TRL_MARKERS = name_list(
    """use_peft packing_strategy dataset_text_field model_init_kwargs use_bnb_nested_quant completion_only_loss
    assistant_only_loss activation_offloading precompute_ref_log_probs dataset_num_proc dataset_train_split
    dataset_test_split eval_packing"""
)
# Common scripts declare these themselves, so they are no misspellings.
OF_OTHER_SCRIPTS = name_list(
    """dataset_config_name max_eval_samples max_train_samples max_new_tokens max_prompt_length lora_rank
    lora_target use_bnb_4bit_quant_type bnb_4bit_quant_storage_dtype use_nested_quant log_interval eval_split
    dataset_split eval_datasets eval_dataset dataset_names dataset_dir chat_template model_path data_path
    num_epochs max_train_steps num_warmup_steps lr_scheduler use_lora use_qlora target_modules modules_to_save
    hub_model_revision"""
)


class Removal(NamedTuple):
    """An argument that the Trainer once had."""

    feature: str  # the one that marks the releases without it
    fix: str


_DROPPED_IN_VERSION_5 = name_list(
    """fp16_backend fp16_opt_level half_precision_backend jit_mode_eval mp_parameters overwrite_output_dir
    past_index ray_scope save_safetensors tpu_metrics_debug tpu_num_cores use_ipex use_legacy_prediction_loop
    use_mps_device"""
)
_FIXES_BY_FEATURE = {
    "eval_strategy_only": {
        "evaluation_strategy": "Rename it to eval_strategy.",
        "dispatch_batches": "Move it into accelerator_config.",
        "split_batches": "Move it into accelerator_config.",
    },
    "train_sampling_strategy": {"group_by_length": "Use train_sampling_strategy group_by_length."},
    "warmup_steps_only": {
        "warmup_ratio": "Rename it to warmup_steps, which reads a value below 1 as a ratio.",
        "logging_dir": "Set the TENSORBOARD_LOGGING_DIR variable.",
    },
    "version_5_arguments": {
        "adafactor": "Use optim adafactor.",
        "fsdp_min_num_params": "Move it into fsdp_config.",
        "fsdp_transformer_layer_cls_to_wrap": "Delete it: the model names its own layers.",
        "include_inputs_for_metrics": "Use include_for_metrics inputs.",
        "include_tokens_per_second": "Rename it to include_num_input_tokens_seen.",
        "no_cuda": "Rename it to use_cpu.",
        "per_gpu_eval_batch_size": "Rename it to per_device_eval_batch_size.",
        "per_gpu_train_batch_size": "Rename it to per_device_train_batch_size.",
        "push_to_hub_model_id": "Rename it to hub_model_id.",
        "push_to_hub_organization": "Put the organisation in hub_model_id.",
        "push_to_hub_token": "Rename it to hub_token.",
        "torchdynamo": "Rename it to torch_compile_backend.",
        **dict.fromkeys(_DROPPED_IN_VERSION_5, DELETE),
    },
}
REMOVED = {
    name: Removal(feature, fix) for feature, fixes in _FIXES_BY_FEATURE.items() for name, fix in fixes.items()
}
RENAMED_BY_TRL = {"max_seq_length": "max_length", "torch_dtype": "dtype", "use_liger": "use_liger_kernel"}

_INTERVALS = ("no", "steps", "epoch")
CHOICES = {
    "optim": (*OPTIMIZERS, *UNMODELLED),
    "eval_strategy": _INTERVALS,
    "logging_strategy": _INTERVALS,
    "save_strategy": (*_INTERVALS, "best"),
    "lr_scheduler_type": name_list(
        """linear cosine cosine_with_restarts polynomial constant constant_with_warmup inverse_sqrt
        reduce_lr_on_plateau cosine_with_min_lr cosine_warmup_with_min_lr warmup_stable_decay greedy"""
    ),
}
# The defaults of what a DeepSpeed config must agree with.
DEFAULTS: dict[str, Any] = {
    **as_arguments(micro_batch=TRAINER_DEFAULTS["micro_batch"], grad_accum=TRAINER_DEFAULTS["grad_accum"]),
    "max_grad_norm": 1.0,
    "learning_rate": 5e-5,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "adam_epsilon": 1e-8,
    "weight_decay": 0.0,
    "warmup_steps": 0,
}
ACCELERATOR_CONFIG = name_list(
    """split_batches dispatch_batches even_batches use_seedable_sampler non_blocking
    gradient_accumulation_kwargs use_configured_state"""
)
# The Trainer's own fsdp_config, whose keys may also start with fsdp_.
FSDP_CONFIG = name_list(
    """version min_num_params transformer_layer_cls_to_wrap cpu_offload auto_wrap_policy
    cpu_ram_efficient_loading state_dict_type activation_checkpointing reshard_after_forward forward_prefetch
    backward_prefetch use_orig_params sync_module_states limit_all_gathers xla xla_fsdp_v2 xla_fsdp_grad_ckpt
    xla_fsdp_settings"""
)
