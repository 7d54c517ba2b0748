"""axolotl's recipes, as its release 0.21 reads them. Keys of earlier releases are read as those meant them."""

from collections.abc import Collection
from typing import Any

from ckptlaunch.common.mappings import json_mapping
from ckptlaunch.job.tasks import CLASSIFICATION, SUPERVISED, UNMODELLED_TASK
from ckptlaunch.libraries import trainer_keys, trl_configs
from ckptlaunch.libraries.name_lists import name_list
from ckptlaunch.libraries.recipes.recipe_reading import Edits, Framework, Reading, StockDeepSpeed, is_off
from ckptlaunch.libraries.task_arguments import COLOCATE_ARGUMENTS, PRECOMPUTE, PROMPT_LIMIT
from ckptlaunch.libraries.trainer_table import EVAL_BATCH, LIGER

_MARKERS = name_list("base_model sequence_len micro_batch_size sample_packing lora_target_linear")
_NAMED_WITH_A_MODEL = name_list("datasets pretraining_dataset adapter val_set_size")
_DPO, _GRPO = trl_configs.DPO.task, trl_configs.GRPO.task
_RL_TASKS = {
    **{task.name: task for task in (_DPO, _GRPO, trl_configs.KTO.task)},
    "ipo": _DPO,
    "gdpo": _GRPO,
}
_PAIRED_WITHOUT_A_REFERENCE = ("orpo", "simpo")
_DEFAULT_LENGTH = 512
_PEFTS_RANK = 8
_SAME_AS_THE_TRAINERS = name_list(
    """learning_rate weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm max_steps save_only_model
    resume_from_checkpoint accelerator_config deepspeed lora_alpha lora_modules_to_save
    lora_target_parameters"""
)
# TRL's arguments that a finding or a suggestion may name, and that a recipe keeps in its `trl` section.
_IN_THE_TRL_SECTION = name_list(
    "max_completion_length num_generations generation_batch_size use_vllm vllm_mode vllm_enable_sleep_mode"
)
_IN_THE_VLLM_SECTION = (COLOCATE_ARGUMENTS["vllm_memory"], COLOCATE_ARGUMENTS["vllm_tensor_parallel"])
_OLD_ATTENTION_SWITCHES = {
    "flash_attention": "flash_attention_2",
    "sdp_attention": "sdpa",
    "eager_attention": "eager",
}
_CUT_CROSS_ENTROPY = "axolotl.integrations.cut_cross_entropy.CutCrossEntropyPlugin"
_LIGER = "axolotl.integrations.liger.LigerPlugin"
_LIGERS_LAYERS = ("liger_rope", "liger_rms_norm", "liger_glu_activation")
_LIGERS_LOSS = "liger_fused_linear_cross_entropy"
# The keys of fsdp_config, less any fsdp_ in front, with the Trainer's names for them.
_FSDP_KEYS = {
    "offload_params": "cpu_offload",
    **{
        key: key
        for key in name_list(
            """activation_checkpointing cpu_ram_efficient_loading state_dict_type auto_wrap_policy use_orig_params
            transformer_layer_cls_to_wrap min_num_params reshard_after_forward"""
        )
    },
}
_HARMLESS_IN_FSDP = name_list(
    """version sharding_strategy final_state_dict_type cpu_offload_pin_memory limit_all_gathers sync_module_states
    backward_prefetch forward_prefetch"""
)
_EXCLUSIVE = (
    ("warmup_steps", "warmup_ratio"),
    ("save_steps", "saves_per_epoch"),
    ("eval_steps", "evals_per_epoch"),
    ("batch_size", "gradient_accumulation_steps"),
    ("val_set_size", "test_datasets"),
    ("sample_packing", "rl"),
    ("deepspeed", "fsdp_config"),
)


def _recognises(keys: Collection[str]) -> bool:
    markers = [key for key in _MARKERS if key in keys]
    return len(markers) > 1 or ("base_model" in keys and any(key in keys for key in _NAMED_WITH_A_MODEL))


def _read(recipe: Reading) -> None:
    for key in _SAME_AS_THE_TRAINERS:
        recipe.rename(key, key)
    recipe.rename("model_name_or_path", "base_model")
    recipe.rename("model_revision", "revision_of_model")
    recipe.rename("max_length", "sequence_len", _DEFAULT_LENGTH)
    if recipe.is_on("use_ray"):
        recipe.gpus = recipe.get("ray_num_workers").positive
    _read_batch(recipe)
    _read_task(recipe)
    _read_adapters(recipe)
    _read_stepping(recipe)
    _read_checkpointing(recipe)
    _read_attention(recipe)
    _read_plugins(recipe)
    _read_fsdp(recipe)
    _doubt_widened_embeddings(recipe)
    if recipe.peek("sample_packing").switch and not _checkpoints(recipe):
        # A published run of this kind ran out of memory on 80 GB, where our count of its tensors is 58 GiB.
        recipe.doubt("sample_packing")
    if recipe.get("processor_type").given:
        recipe.image_key = "processor_type"
    if recipe.is_on("freeze_mm_modules"):
        recipe.job_keys["train_vision"] = False
    for one, other in _EXCLUSIVE:
        if not (is_off(recipe.peek(one)) or is_off(recipe.peek(other))):
            recipe.refuse(one, f"refuses {one} together with {other}", "Keep one.")


def _read_batch(recipe: Reading) -> None:
    recipe.rename("per_device_train_batch_size", "micro_batch_size", 1)
    micro_batch = recipe.get("micro_batch_size").positive or 1
    passes = max(1, (recipe.get("batch_size").positive or 1) // micro_batch)
    recipe.rename("gradient_accumulation_steps", "gradient_accumulation_steps", passes)
    recipe.own_names[EVAL_BATCH] = "eval_batch_size"
    eval_batch = recipe.get("eval_batch_size", micro_batch)
    held_out = (recipe.get("val_set_size"), recipe.get("test_datasets"))
    if source := next((setting for setting in held_out if not is_off(setting)), None):
        recipe.put("do_eval", source.holding(True))
        recipe.put(EVAL_BATCH, eval_batch)


def _read_task(recipe: Reading) -> None:
    method = recipe.get("rl")
    if recipe.is_on("reward_model"):
        recipe.task = trl_configs.REWARD.task
    elif recipe.is_on("process_reward_model"):
        recipe.task = CLASSIFICATION
    elif str(method.value) in _RL_TASKS:
        recipe.task = _RL_TASKS[method.value]
    elif method.given:
        recipe.task = _DPO if method.value in _PAIRED_WITHOUT_A_REFERENCE else UNMODELLED_TASK
        recipe.doubt("rl")
    recipe.rename("num_labels", "num_labels")
    recipe.rename(PRECOMPUTE, PRECOMPUTE)
    options = json_mapping(recipe.get("trl").value) or {}
    # Unlike the Trainer, it does not have DDP search for unused weights. It leaves TRL's trainers their default.
    recipe.rename("ddp_find_unused_parameters", "ddp_find_unused_parameters", None if method.given else False)
    if method.given:
        recipe.trainer = "trl"
    if recipe.task is _GRPO:
        _read_generation(recipe, options)


def _read_generation(recipe: Reading, options: Collection[str]) -> None:
    recipe.put(PROMPT_LIMIT, recipe.get("sequence_len", _DEFAULT_LENGTH))
    for key in (*options, *_IN_THE_TRL_SECTION):
        recipe.put(key, recipe.peek("trl", key))
        recipe.own_names[key] = f"trl.{key}"
    for argument in _IN_THE_VLLM_SECTION:
        key = argument.removeprefix("vllm_")
        recipe.put(argument, recipe.peek("vllm", key))
        recipe.own_names[argument] = f"vllm.{key}"
    mode = recipe.peek("trl", "vllm_mode")
    if recipe.peek("trl", "use_vllm").switch and not mode.given:
        recipe.put("vllm_mode", mode.holding("server"))  # it talks to `axolotl vllm-serve`
    if not recipe.peek("adapter").given:
        recipe.job_keys["reference"] = "computed"  # it loads a second copy, whatever beta is


def _read_adapters(recipe: Reading) -> None:
    adapter = recipe.get("adapter")
    recipe.put("use_peft", adapter.holding(adapter.given))
    if adapter.value not in (None, "lora", "qlora"):
        recipe.doubt("adapter")
    recipe.rename("lora_r", "lora_r", _PEFTS_RANK)
    recipe.rename("lora_dropout", "lora_dropout", 0.0)
    recipe.rename("use_dora", "peft_use_dora")
    recipe.rename("lora_target_modules", "lora_target_modules")
    if recipe.is_on("lora_target_linear"):
        recipe.put("lora_target_modules", recipe.get("lora_target_linear").holding("all-linear"))
    elif not recipe.peek("lora_target_modules").given:
        recipe.job_keys["lora_targets"] = ("peft-default",)

    four_bits, eight_bits = recipe.is_on("load_in_4bit"), recipe.is_on("load_in_8bit")
    if adapter.value == "qlora" and (eight_bits or not four_bits):
        recipe.refuse(
            "adapter", "loads qlora only in 4 bits", "Set load_in_4bit to true, and load_in_8bit to false."
        )
    elif not adapter.given and (four_bits or eight_bits):
        key = "load_in_4bit" if four_bits else "load_in_8bit"
        recipe.refuse(key, "trains a quantised model only through adapters", "Set adapter, or delete it.")
    elif adapter.value == "lora" and four_bits:
        recipe.doubt("load_in_4bit")  # its own 4-bit settings apply only to qlora
    recipe.put("load_in_4bit", recipe.get("load_in_4bit").holding(adapter.value == "qlora"))
    recipe.put("load_in_8bit", recipe.get("load_in_8bit").holding(adapter.value == "lora" and eight_bits))
    bitsandbytes = recipe.get("bnb_config_kwargs")
    options = dict(json_mapping(bitsandbytes.value) or {})
    double = options.pop("bnb_4bit_use_double_quant", True)
    defaults = {"use_bnb_nested_quant": double, "bnb_4bit_quant_storage": "bfloat16"}
    for name, value in (defaults | options).items():
        recipe.put(name, bitsandbytes.holding(value))


def _read_stepping(recipe: Reading) -> None:
    """The weights are loaded in the precision that the run computes in, and stay so."""
    bf16, fp16 = recipe.get("bf16", "auto"), recipe.get("fp16")
    if bf16.value == "auto":
        bf16 = bf16.holding(recipe.card_has_bf16 and not fp16.switch)
        fp16 = fp16 if fp16.given else bf16.holding(not bf16.value)
    if fp16.switch and not bf16.switch:
        recipe.put("fp16", fp16)
        dtype = "fp16"
    else:
        recipe.put("bf16", bf16)
        dtype = "bf16" if bf16.switch else "fp32"
    if recipe.is_on("bfloat16"):
        dtype = "bf16"
    elif dtype == "fp32" and (recipe.is_on("float16") or recipe.argument("load_in_8bit")):
        dtype = "fp16"
    recipe.job_keys["dtype"] = dtype
    recipe.put("tf32", recipe.get("tf32").holding(recipe.get("tf32").switch))

    optimizer = recipe.get("optimizer", "adamw_torch_fused")
    recipe.own_names["optim"] = "optimizer"
    if optimizer.value in trainer_keys.CHOICES["optim"]:
        recipe.put("optim", optimizer)
    else:
        recipe.doubt("optimizer")  # one of its own
    compiles = recipe.get("torch_compile")
    recipe.put("torch_compile", compiles.holding(True) if compiles.value == "auto" else compiles)


def _read_checkpointing(recipe: Reading) -> None:
    checkpointing = recipe.get("gradient_checkpointing", False)
    if checkpointing.value in ("offload", "offload_disk", "unsloth"):
        recipe.doubt("gradient_checkpointing")  # its offload may take the place of recomputing
        checkpointing = checkpointing.holding(True)
    recipe.put("gradient_checkpointing", checkpointing)
    recipe.rename("gradient_checkpointing_kwargs", "gradient_checkpointing_kwargs", {"use_reentrant": False})


def _read_attention(recipe: Reading) -> None:
    attention = recipe.get("attn_implementation")
    for key, implementation in _OLD_ATTENTION_SWITCHES.items():
        if recipe.is_on(key) and not attention.given:
            attention = recipe.get(key).holding(implementation)
    recipe.put("attn_implementation", attention)
    if recipe.is_on("sample_packing"):
        if "flash" not in str(attention.value):
            recipe.job_keys["padded"] = True  # a mask keeps the documents apart
    elif recipe.task is SUPERVISED and recipe.is_on("pad_to_sequence_len", default=True):
        recipe.job_keys["padded"] = True  # even a lone sample is, to sequence_len or else to a multiple of 64


def _plugins(recipe: Reading) -> list[str]:
    named = recipe.get("plugins").value or []
    return [str(plugin) for plugin in named] if isinstance(named, list) else [str(named)]


def _read_plugins(recipe: Reading) -> None:
    """Cut Cross Entropy, like Liger's loss, never holds the whole logits."""
    plugins = _plugins(recipe)
    if set(plugins) - {_CUT_CROSS_ENTROPY, _LIGER}:
        recipe.doubt("plugins")
    cuts = recipe.is_on("cut_cross_entropy", default=True) and _CUT_CROSS_ENTROPY in plugins
    layers = [recipe.is_on(key) for key in _LIGERS_LAYERS]
    fuses = recipe.is_on(_LIGERS_LOSS) and _LIGER in plugins
    recipe.job_keys["kernels"] = "liger" if _LIGER in plugins and all(layers) else "none"
    if recipe.task is SUPERVISED:
        recipe.job_keys["loss"] = "fused" if cuts or fuses else "plain"


def _read_fsdp(recipe: Reading) -> None:
    words, section = recipe.get("fsdp"), recipe.get("fsdp_config")
    options = {key.removeprefix("fsdp_"): value for key, value in (json_mapping(section.value) or {}).items()}
    version = recipe.get("fsdp_version", options.get("version") or (1 if words.given else 2))
    if not (options or words.value):
        return
    if words.value or version.whole == 1:
        what = "has dropped FSDP1 and the fsdp list, and refuses them since 0.20"
        fix = "Delete the list and set fsdp_version to 2, or stay with axolotl 0.19."
        recipe.refuse("fsdp" if words.value else "fsdp_version", what, fix, in_every_release=False)
    config = {"version": version.value, "auto_wrap_policy": "TRANSFORMER_BASED_WRAP"}
    for key, value in options.items():
        if key in _FSDP_KEYS and value is not None:
            config[_FSDP_KEYS[key]] = value
        elif key not in _HARMLESS_IN_FSDP and value:
            recipe.doubt(f"fsdp_config.{key}")
    recipe.put("fsdp", words if words.value and version.whole == 1 else section.holding(True))
    recipe.put("fsdp_config", section.holding(config))
    recipe.own_names["cpu_offload"] = "offload_params"


def _doubt_widened_embeddings(recipe: Reading) -> None:
    """It makes the embeddings and the head fp32, and in some setups leaves them so."""
    has_fsdp = recipe.argument("fsdp") is not None
    is_quantised = recipe.argument("load_in_4bit")
    attention_needs_16_bits = recipe.argument("attn_implementation") not in (None, "sdpa", "eager")
    needs_one_dtype = recipe.argument("use_peft") or has_fsdp or attention_needs_16_bits
    cuts_the_loss = _CUT_CROSS_ENTROPY in _plugins(recipe)
    casts_back = cuts_the_loss or (needs_one_dtype and not (is_quantised and has_fsdp))
    skips = recipe.is_on("embeddings_skip_upcast") and is_quantised
    is_cast_anyway = recipe.argument("deepspeed") or recipe.job_keys["dtype"] == "fp32"
    if not (casts_back or skips or is_cast_anyway):
        recipe.doubt("fp32_embeddings")


def _fsdp_checkpoints(recipe: Reading) -> bool:
    return bool((recipe.argument("fsdp_config") or {}).get("activation_checkpointing"))


def _checkpoints(recipe: Reading) -> bool:
    return _fsdp_checkpoints(recipe) or not is_off(recipe.peek("gradient_checkpointing"))


def _edits(recipe: Reading, key: str, value: Any) -> Edits | None:
    match key, value:
        case "activation_checkpointing", "full" | "none":
            if _fsdp_checkpoints(recipe) or (value == "none" and recipe.peek("sample_packing").switch):
                return None
            return {"gradient_checkpointing": value == "full"}
        case "grad_accum", _ if recipe.peek("batch_size").given:
            return {}  # it follows from batch_size, and axolotl refuses the two together
        case "reference", "precomputed":
            return {PRECOMPUTE: True}
        case "mode", "lora":
            return {"adapter": "lora", "lora_r": _PEFTS_RANK, "lora_alpha": 2 * _PEFTS_RANK}
        case "mode", "qlora":
            adapters = {} if recipe.argument("use_peft") else _edits(recipe, "mode", "lora") or {}
            return adapters | {"adapter": "qlora", "load_in_4bit": True}
        case "loss", "fused" if recipe.task is SUPERVISED:
            return {"plugins": [*_plugins(recipe), _CUT_CROSS_ENTROPY]}
        case "attention", "flash" | "sdpa":
            return {"attn_implementation": "flash_attention_2" if value == "flash" else value}
        case "train_vision", False:
            return {"freeze_mm_modules": True}
    return None


AXOLOTL = Framework(
    name="axolotl",
    package="axolotl",
    command=("axolotl", "train"),
    training_modules=("axolotl.cli", "axolotl.train"),
    recognises=_recognises,
    read=_read,
    edits=_edits,
    libraries={"transformers": "5.20.1", "accelerate": "1.15.0", "peft": "0.21.2", "trl": "1.14.1"},
    harmless=name_list(
        """strict model_type type_of_model base_model_config tokenizer_ trust_remote_code hf_use_auth_token output_dir
        hub_ save_safetensors datasets pretraining_dataset dataset_ shuffle_ skip_prepare_dataset dataloader_
        remove_unused_columns push_dataset_to_hub streaming train_on_inputs group_by_length chat_template
        chat_template_ eot_tokens default_system_message special_tokens tokens resize_token_embeddings_to_32x
        sample_packing_ eval_sample_packing pad_to_sequence_len curriculum_sampling min_sample_len max_prompt_len
        excess_length_strategy num_epochs lr_scheduler lr_ cosine_ embedding_lr embedding_lr_scale warmup_steps
        warmup_ratio loraplus_ peft_use_rslora lora_fan_in_fan_out neftune_noise_alpha eval_steps evals_per_epoch
        eval_strategy evaluation_strategy eval_on_start eval_table_size eval_max_new_tokens eval_causal_lm_metrics
        save_steps saves_per_epoch save_strategy save_total_limit save_first_step auto_resume_from_checkpoints
        load_best_model_at_end metric_for_best_model greater_is_better early_stopping_patience loss_watchdog_
        logging_ wandb_ use_wandb mlflow_ use_mlflow hf_mlflow_log_artifacts comet_ use_comet trackio_ use_trackio
        otel_ use_otel_metrics use_tensorboard include_tkps include_tokens_per_second debug seed full_determinism
        local_rank ddp ddp_timeout ddp_broadcast_buffers gc_steps gc_collect_steps torch_empty_cache_steps
        ray_ resources_per_worker reinit_weights rl_beta dpo_label_smoothing dpo_loss_type dpo_loss_weights
        kto_desirable_weight kto_undesirable_weight center_rewards_coefficient orpo_alpha simpo_gamma cpo_alpha
        liger_layer_norm experimental_skip_move_to_device fsdp_final_state_dict_type float16
        peft_ensure_weight_tying"""
    ),
    uncounted=name_list(
        """activation_offloading layer_offloading unfrozen_parameters lora_model_dir lora_mlp_kernel lora_qkv_kernel
        lora_o_kernel lora_embedding_kernel liger_cross_entropy liger_rms_norm_gated chunked_cross_entropy tiled_mlp
        context_parallel_size tensor_parallel_size sequence_parallel_degree eval_sequence_len flex_attention
        sage_attention xformers_attention s2_attention quantize_moe_experts use_kernels do_causal_lm_eval float32
        optim_target_modules torch_compile_mode adam_beta3 adam_epsilon2 experts_implementation cls_model_config"""
    ),
    terms={LIGER: _LIGERS_LOSS, "ensure_weight_tying": "peft_ensure_weight_tying"},
    stock_deepspeed={
        "deepspeed_configs/zero1.json": StockDeepSpeed(1),
        "deepspeed_configs/zero2.json": StockDeepSpeed(2, ("optimizer",)),
        "deepspeed_configs/zero3_bf16.json": StockDeepSpeed(3),
        "deepspeed_configs/zero3.json": StockDeepSpeed(3),
        "deepspeed_configs/zero3_bf16_cpuoffload_params.json": StockDeepSpeed(3, ("params",)),
        "deepspeed_configs/zero3_bf16_cpuoffload_all.json": StockDeepSpeed(3, ("optimizer", "params")),
    },
)
