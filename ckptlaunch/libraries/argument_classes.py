"""Every argument of the Trainer, TRL, PEFT, bitsandbytes and the Accelerator, by what it does to memory.

This is an allow-list: a name that is in no class is not understood. A test fails when a library gains one.
"""

from ckptlaunch.libraries.name_lists import name_list
from ckptlaunch.libraries.task_arguments import KEY_OF_TASK_ARGUMENT
from ckptlaunch.libraries.trainer_table import (
    CHECKPOINTING_SWITCHES,
    EVAL_BATCH,
    KEY_OF_ARGUMENT,
    LIGER,
    MODE_SWITCHES,
    USE_KERNELS,
)

# The estimate counts these, or the plan takes their place.
COUNTED = frozenset(
    (
        *KEY_OF_ARGUMENT,
        *KEY_OF_TASK_ARGUMENT,
        *MODE_SWITCHES,
        *CHECKPOINTING_SWITCHES,
        *(f"{name}_kwargs" for name in CHECKPOINTING_SWITCHES),
        EVAL_BATCH,
        LIGER,
        USE_KERNELS,
        *name_list(
            """bf16 fp16 mixed_precision eval_strategy do_eval fsdp fsdp_config deepspeed accelerator_config
            batch_size max_prompt_length use_vllm vllm_mode precompute_ref_log_probs beta padding_free
            quantization_config bnb_4bit_quant_storage bnb_4bit_compute_dtype bnb_4bit_use_double_quant
            r target_modules modules_to_save"""
        ),
    )
)

# These move no memory, or only lower it.
_OF_THE_TRAINER = """output_dir num_train_epochs max_steps learning_rate lr_scheduler_type lr_scheduler_kwargs
    warmup_steps weight_decay adam_beta1 adam_beta2 adam_epsilon average_tokens_across_devices max_grad_norm
    bf16_full_eval fp16_full_eval tf32 neftune_noise_alpha torch_empty_cache_steps auto_find_batch_size
    logging_strategy logging_steps logging_first_step log_on_each_node logging_nan_inf_filter
    include_num_input_tokens_seen log_level log_level_replica disable_tqdm report_to run_name project
    trackio_space_id trackio_bucket_id trackio_static_space_id eval_steps eval_delay prediction_loss_only
    eval_on_start eval_do_concat_batches eval_use_gather_object eval_accumulation_steps batch_eval_metrics
    save_only_model save_strategy save_steps save_on_each_node save_total_limit enable_jit_checkpoint push_to_hub
    hub_token hub_private_repo hub_model_id hub_strategy hub_always_push hub_revision load_best_model_at_end
    metric_for_best_model greater_is_better ignore_data_skip restore_callback_states_from_checkpoint
    full_determinism seed data_seed use_cpu dataloader_drop_last dataloader_num_workers dataloader_pin_memory
    dataloader_persistent_workers dataloader_prefetch_factor dataloader_multiprocessing_context dataloader_in_order
    remove_unused_columns label_names train_sampling_strategy length_column_name ddp_find_unused_parameters
    ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph ddp_backend ddp_timeout debug skip_memory_metrics
    do_train resume_from_checkpoint local_rank sortish_sampler generation_max_length generation_num_beams
    generation_config"""
_OF_OLDER_TRAINERS = """warmup_ratio logging_dir group_by_length overwrite_output_dir save_safetensors
    include_tokens_per_second"""
_OF_TRL = """config env router_aux_loss_coef dataset_text_field dataset_kwargs dataset_num_proc eos_token pad_token
    truncation_mode shuffle_dataset packing packing_strategy eval_packing completion_only_loss assistant_only_loss
    disable_dropout loss_weights ld_alpha f_divergence_type f_alpha_divergence_coef
    label_smoothing discopop_tau sync_ref_model ref_model_mixup_alpha ref_model_sync_steps
    center_rewards_coefficient desirable_weight undesirable_weight lora_task_type use_rslora dataset_name
    dataset_config dataset_train_split dataset_test_split dataset_streaming ignore_bias_buffers datasets streaming
    test_split_size teacher_model_revision"""
_OF_GENERATION = """temperature top_p top_k min_p repetition_penalty reward_funcs chat_template_kwargs
    max_new_tokens max_tool_calling_iterations num_generations_eval epsilon epsilon_high delta
    score_centering num_sampler_logprobs token_budget max_concurrent_rollouts max_staleness weight_sync_steps
    rollout_worker_timeout log_completions num_completions_to_print log_unique_prompts log_multimodal
    log_completions_hub_repo sapo_temperature_neg sapo_temperature_pos vespo_k_pos vespo_lambda_pos vespo_k_neg
    vespo_lambda_neg importance_sampling_level reward_weights multi_objective_aggregation scale_rewards
    mask_truncated_completions top_entropy_quantile entropy_coef use_adaptive_entropy entropy_coef_min
    entropy_coef_max entropy_coef_delta entropy_target off_policy_mask_threshold use_bias_correction_kl
    normalize_advantages reward_clip_range transformers_continuous_batching_config vllm_model_impl
    vllm_structured_outputs_regex vllm_server_base_url vllm_server_timeout vllm_server_host
    vllm_server_port vllm_group_port vllm_max_model_length vllm_max_model_len
    vllm_device
    vllm_importance_sampling_correction vllm_importance_sampling_mode vllm_importance_sampling_cap
    vllm_importance_sampling_clip_min vllm_importance_sampling_clip_max"""
_OF_PEFT = """task_type peft_type auto_mapping peft_version base_model_name_or_path revision inference_mode
    exclude_modules fan_in_fan_out bias lora_bias layers_to_transform layers_pattern alpha_pattern megatron_core
    qalora_group_size runtime_config ensure_weight_tying"""
_OF_LOADING = """pretrained_model_name_or_path device_map low_cpu_mem_usage token cache_dir local_files_only
    use_safetensors use_fast_tokenizer tokenizer_name num_labels id2label label2id llm_int8_threshold"""
_OF_THE_ACCELERATOR = """device_placement split_batches cpu dataloader_config rng_types log_with project_dir
    project_config gradient_accumulation_plugin step_scheduler_with_optimizer kwargs_handlers"""
# Many scripts declare these themselves, and they say only where the data is, how long to train, or what to log.
_OF_SCRIPTS_OWN = """data data_dir data_path data_file train_file validation_file eval_file text_file dataset
    dataset_config_name dataset_split max_train_samples max_eval_samples preprocessing_num_workers overwrite_cache
    lr epochs num_epochs steps max_train_steps num_warmup_steps log_interval output save_dir with_tracking
    dataset_mixture dataset_mixer dataset_splits dataset_prompt_column train_dir eval_dir chat_template system_prompt
    wandb_entity wandb_project wandb_run_group hub_model_revision"""
HARMLESS = frozenset(
    name
    for names in (
        _OF_THE_TRAINER,
        _OF_OLDER_TRAINERS,
        _OF_TRL,
        _OF_GENERATION,
        _OF_PEFT,
        _OF_LOADING,
        _OF_THE_ACCELERATOR,
        _OF_SCRIPTS_OWN,
    )
    for name in name_list(names)
)

# These move memory in a way that the estimate does not follow, once they are switched on.
UNKNOWN_WHEN_ON = frozenset(
    name_list(
        """optim_args optim_target_modules label_smoothing_factor
        liger_kernel_config use_cache include_for_metrics parallelism_config do_predict
        predict_with_generate chat_template_path activation_offloading precompute_ref_batch_size use_weighting
        generation_kwargs cache_implementation
        cast_lm_head_to_fp32 use_transformers_continuous_batching use_transformers_paged
        lmbda seq_kd
        lora_target_parameters target_parameters rank_pattern megatron_config trainable_token_indices
        loftq_config eva_config corda_config astra_config lora_ga_config velora_config alora_invocation_tokens
        use_qalora monteclora_config layer_replication use_bdlora arrow_config kasa_config llm_int8_skip_modules
        llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight deepspeed_plugin deepspeed_plugins fsdp_plugin
        torch_tp_plugin megatron_lm_plugin dynamo_plugin"""
    )
)

# These are understood at the values listed, and at no other.
UNDERSTOOD_VALUES = {
    "loss_type": name_list(
        """nll chunked_nll sigmoid hinge ipo exo_pair nca_pair robust bco_pair sppo_hard aot aot_unpaired apo_zero
        apo_down discopop sft sigmoid_norm udpo kto apo_zero_unpaired grpo dapo bnpo dr_grpo cispo sapo luspo vespo"""
    ),
    "init_lora_weights": name_list("true false gaussian"),  # the others decompose each weight as it loads
    "torch_compile_backend": ("inductor",),
    "dynamo_backend": ("inductor",),
    "torch_compile_mode": ("default", "max-autotune-no-cudagraphs"),  # CUDA graphs keep memory of their own
    "pad_to_multiple_of": name_list("auto 1 2 4 8 16 32 64 128"),
}

# Each key of these mappings is an argument of `from_pretrained`.
HOLD_LOADING_ARGUMENTS = ("model_init_kwargs", "teacher_model_init_kwargs")

# With these keywords a trainer generates in ways of the script's own, or in several turns.
OWN_GENERATION = frozenset(("tools", "environment_factory", "rollout_func"))
# `generation_kwargs` is understood if it has no other keys than these.
SAMPLING_OPTIONS = frozenset(
    name_list(
        """temperature top_p top_k min_p repetition_penalty do_sample min_new_tokens min_tokens suppress_tokens
        eos_token_id pad_token_id stop stop_strings stop_token_ids seed"""
    )
)
ON_POLICY_SHARE_OF_GKD = 0.5  # its default `lmbda`
PEFT_CONFIGS = ("LoraConfig", "PeftConfig")  # any other method of PEFT's is not understood

CLASSED = COUNTED | HARMLESS | UNKNOWN_WHEN_ON | {*UNDERSTOOD_VALUES, *HOLD_LOADING_ARGUMENTS}
