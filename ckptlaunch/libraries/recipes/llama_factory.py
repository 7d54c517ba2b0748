"""LLaMA-Factory's recipes, as its release 0.9.5 reads them."""

from collections.abc import Collection
from typing import Any

from ckptlaunch.job.tasks import SUPERVISED, UNMODELLED_TASK
from ckptlaunch.libraries import trainer_keys, trl_configs
from ckptlaunch.libraries.name_lists import name_list
from ckptlaunch.libraries.recipes.recipe_reading import (
    Edits,
    Framework,
    OwnAttention,
    Reading,
    StockDeepSpeed,
)
from ckptlaunch.libraries.trainer_table import CHECKPOINTING_SWITCHES, LIGER, TRAINER_DEFAULTS
from ckptlaunch.libraries.versions import installed

_MARKERS = name_list("finetuning_type cutoff_len lora_target pref_beta pref_loss")
_STAGES = {
    **{task.name: task for task in (SUPERVISED, trl_configs.DPO.task, trl_configs.KTO.task)},
    "pt": SUPERVISED,
    "rm": trl_configs.REWARD.task,
    "ppo": UNMODELLED_TASK,
}
_METHODS = ("lora", "full", "freeze", "oft")
_ATTENTION = {
    "auto": "sdpa",
    "sdpa": "sdpa",
    "disabled": "eager",
    "fa2": "flash_attention_2",
    "fa3": "flash_attention_3",
}
_DEFAULT_LENGTH = 2048
_DEFAULT_RANK = 8
_OTHER_OPTIMIZERS = ("use_galore", "use_apollo", "use_badam")
# The Trainer's own arguments pass through, but for these, which are read below or are LLaMA-Factory's own.
_PASSED_ON = {*trainer_keys.TRAINER, *trainer_keys.REMOVED} - {
    *CHECKPOINTING_SWITCHES,
    "overwrite_output_dir",
    "ddp_find_unused_parameters",
}


def _recognises(keys: Collection[str]) -> bool:
    if "stage" not in keys and any(key in keys for key in ("export_dir", "infer_backend")):
        return False  # it merges or serves a model
    return any(key in keys for key in _MARKERS) or ("stage" in keys and "template" in keys)


def _read(recipe: Reading) -> None:
    for key in recipe.keys:
        if key in _PASSED_ON:
            recipe.rename(key, key)
    for key in ("model_name_or_path", "model_revision"):
        recipe.rename(key, key)
    recipe.rename("max_length", "cutoff_len", _DEFAULT_LENGTH)
    recipe.rename(
        "per_device_train_batch_size", "per_device_train_batch_size", TRAINER_DEFAULTS["micro_batch"]
    )
    recipe.gpus = recipe.get("ray_num_workers").positive
    _read_stage(recipe)
    _read_method(recipe)
    _read_quantisation(recipe)
    _read_checkpointing(recipe)
    _read_kernels(recipe)
    _read_images(recipe)
    _find_refusals(recipe)


def _read_stage(recipe: Reading) -> None:
    stage = str(recipe.get("stage", SUPERVISED.name).value)
    recipe.task = _STAGES.get(stage, UNMODELLED_TASK)
    if stage not in _STAGES:
        recipe.refuse("stage", "has no such stage", f"Use one of {', '.join(_STAGES)}.")
    if recipe.task in (UNMODELLED_TASK, trl_configs.REWARD.task):
        recipe.doubt("stage")  # its reward models compute the whole logits beside their scores
    if recipe.task.reference_pass:
        recipe.rename("teacher_model_name_or_path", "ref_model")
    if recipe.get("pref_loss").value in ("orpo", "simpo"):
        recipe.doubt("pref_loss")  # these need no reference, and one is counted


def _read_method(recipe: Reading) -> None:
    method = recipe.get("finetuning_type", "lora")
    if method.value not in _METHODS:
        recipe.refuse("finetuning_type", "has no such method", f"Use one of {', '.join(_METHODS)}.")
    if method.value not in ("lora", "full"):
        recipe.doubt("finetuning_type")
    has_adapters = method.value in ("lora", "oft")
    recipe.put("use_peft", method.holding(has_adapters))
    recipe.rename("lora_r", "lora_rank", _DEFAULT_RANK)
    recipe.rename("lora_alpha", "lora_alpha", 2 * (recipe.get("lora_rank").positive or _DEFAULT_RANK))
    recipe.rename("lora_dropout", "lora_dropout", 0.0)
    recipe.rename("lora_target_modules", "lora_target", "all")
    recipe.rename("lora_modules_to_save", "additional_target")
    recipe.rename("use_dora", "use_dora")
    recipe.rename("ddp_find_unused_parameters", "ddp_find_unused_parameters", False if has_adapters else None)
    if recipe.is_on("pure_bf16"):
        recipe.job_keys["dtype"] = "bf16"
    else:
        recipe.upcasts_weights = not has_adapters


def _read_quantisation(recipe: Reading) -> None:
    bits = recipe.get("quantization_bit")
    method = recipe.get("quantization_method", "bnb").value
    recipe.rename("bnb_4bit_quant_type", "quantization_type", "nf4")
    recipe.rename("use_bnb_nested_quant", "double_quantization", True)
    if not bits.given:
        return
    if method not in ("bnb", "bitsandbytes") or bits.whole not in (4, 8):
        recipe.doubt("quantization_bit" if method in ("bnb", "bitsandbytes") else "quantization_method")
    recipe.put("load_in_8bit" if (bits.whole or 0) > 4 else "load_in_4bit", bits.holding(True))
    storage = "float16" if recipe.get("fp16").switch else "bfloat16"
    recipe.put("bnb_4bit_quant_storage", bits.holding(storage))


def _read_checkpointing(recipe: Reading) -> None:
    """It checkpoints by itself unless it is told not to. The Trainer's own switch then takes over."""
    by_the_trainer = recipe.get("gradient_checkpointing")
    if by_the_trainer.switch:
        recipe.put("gradient_checkpointing", by_the_trainer)
        recipe.get("disable_gradient_checkpointing")
        recipe.get("use_reentrant_gc")
        return
    checkpoints = not recipe.is_on("disable_gradient_checkpointing")
    recipe.put("gradient_checkpointing", recipe.get("disable_gradient_checkpointing").holding(checkpoints))
    options = {"use_reentrant": recipe.is_on("use_reentrant_gc", default=True)}
    recipe.put("gradient_checkpointing_kwargs", recipe.get("use_reentrant_gc").holding(options))
    recipe.own_names["use_reentrant"] = "use_reentrant_gc"


def _read_kernels(recipe: Reading) -> None:
    attention = recipe.get("flash_attn", "auto")
    if str(attention.value) not in _ATTENTION:
        recipe.refuse("flash_attn", "has no such attention", f"Use one of {', '.join(_ATTENTION)}.")
    recipe.put("attn_implementation", attention.holding(_ATTENTION.get(str(attention.value))))
    if recipe.is_on("neat_packing") and attention.value not in ("fa2", "fa3"):
        recipe.job_keys["padded"] = True  # a mask keeps the documents apart
    if recipe.is_on("enable_liger_kernel"):
        recipe.job_keys |= {"kernels": "liger", "loss": "fused" if recipe.task is SUPERVISED else "plain"}


def _own_attention(recipe: Reading, model_type: str) -> OwnAttention | None:
    asked = recipe.peek("flash_attn").value or "auto"
    if model_type == "gpt_oss":
        return OwnAttention("flash", "LLaMA-Factory always runs gpt-oss with a flash attention from the hub.")
    if model_type in ("youtu", "youtu_vl") and asked in ("auto", "sdpa"):
        return OwnAttention(
            "eager", f"LLaMA-Factory runs {model_type} with eager attention in place of SDPA."
        )
    if model_type != "gemma2" or asked not in ("auto", "fa2"):
        return None
    # Where it is not installed, this is another machine than the one that trains, and only the recipe can tell.
    is_installed_here = LLAMA_FACTORY.package in installed()
    has_flash = "flash_attn" in installed() if is_installed_here else asked == "fa2"
    rule = "LLaMA-Factory runs Gemma 2 with eager attention unless the flash-attn package is installed."
    if has_flash:
        return OwnAttention("flash", f"{rule} The estimate takes it to be installed.")
    return OwnAttention("eager", f"{rule} The estimate counts eager attention, which needs more memory.")


def _read_images(recipe: Reading) -> None:
    recipe.job_keys["train_vision"] = not recipe.is_on("freeze_vision_tower", default=True)
    if not recipe.is_on("freeze_multi_modal_projector", default=True):
        recipe.doubt("freeze_multi_modal_projector")
    recipe.rename("max_pixels", "image_max_pixels")
    if recipe.get("image_max_pixels").given:
        recipe.image_key = "image_max_pixels"


def _find_refusals(recipe: Reading) -> None:
    has_adapters = recipe.argument("use_peft")
    if recipe.peek("quantization_bit").given and not has_adapters:
        fix = "Set finetuning_type to lora, or delete it."
        recipe.refuse("quantization_bit", "trains a quantised model only through adapters", fix)
    for key in ("use_dora", "use_rslora", "pissa_init"):
        if recipe.peek(key).switch and not has_adapters:
            recipe.refuse(key, f"takes {key} only with LoRA", "Delete it.")
    for key in _OTHER_OPTIMIZERS:
        if recipe.peek(key).switch and has_adapters:
            recipe.refuse(
                key, f"refuses {key} together with LoRA", "Set finetuning_type to full, or delete it."
            )
    if recipe.peek("streaming").switch and not recipe.peek("max_steps").positive:
        recipe.refuse("streaming", "cannot tell how long a streamed data set is", "Set max_steps.")
    if recipe.peek("neat_packing").switch and recipe.get("stage", SUPERVISED.name).value != SUPERVISED.name:
        recipe.refuse("neat_packing", f"takes neat_packing only in stage {SUPERVISED.name}", "Delete it.")
    has_held_out_data = recipe.peek("eval_dataset").given or recipe.peek("val_size").number
    if recipe.peek("do_eval").switch and not has_held_out_data:
        recipe.refuse("do_eval", "has nothing to evaluate on", "Set val_size or eval_dataset.")


_MODES: dict[str, Edits] = {
    "lora": {"finetuning_type": "lora"},
    "qlora": {"finetuning_type": "lora", "quantization_bit": 4},
}


def _edits(recipe: Reading, key: str, value: Any) -> Edits | None:
    match key, value:
        case "activation_checkpointing", "full":
            return {"disable_gradient_checkpointing": False}
        case "activation_checkpointing", "none":
            own_switch = (
                {"gradient_checkpointing": False} if recipe.peek("gradient_checkpointing").switch else {}
            )
            return {"disable_gradient_checkpointing": True, **own_switch}
        case "mode", _:
            return _MODES.get(value)
        case ("kernels", "liger") | ("loss", "fused") if recipe.task is SUPERVISED:
            return {"enable_liger_kernel": True}
        case "attention", "flash" | "sdpa":
            return {"flash_attn": "fa2" if value == "flash" else value}
        case "train_vision", _:
            return {"freeze_vision_tower": not value}
    return None


LLAMA_FACTORY = Framework(
    name="LLaMA-Factory",
    package="llamafactory",
    command=("llamafactory-cli", "train"),
    training_modules=("llamafactory.train.tuner", "llamafactory.launcher", "llamafactory.cli"),
    takes_trainer_arguments=True,
    recognises=_recognises,
    read=_read,
    edits=_edits,
    own_attention=_own_attention,
    libraries={"transformers": "5.6.0", "accelerate": "1.11.0", "peft": "0.18.1", "trl": "0.24.0"},
    harmless=name_list(
        """template dataset eval_dataset dataset_dir media_dir train_on_prompt mask_history streaming buffer_size
        mix_strategy interleave_probs overwrite_cache preprocessing_batch_size preprocessing_num_workers max_samples
        ignore_pad_token_for_loss val_size eval_on_each_dataset packing tool_format default_system enable_thinking
        preserve_thinking tokenized_path data_shared_file_system loraplus_lr_ratio loraplus_lr_embedding use_rslora
        create_new_adapter pref_beta pref_ftx pref_bco_weight dpo_label_smoothing kto_chosen_weight
        kto_rejected_weight simpo_gamma ld_alpha ref_model use_swanlab swanlab_ disable_shuffling
        early_stopping_steps plot_loss include_effective_tokens_per_second cache_dir use_fast_tokenizer
        split_special_tokens low_cpu_mem_usage rope_scaling moe_aux_loss_coef hf_hub_token ms_hub_token om_hub_token
        print_param_status trust_remote_code image_min_pixels overwrite_output_dir master_addr master_port ray_
        resources_per_worker placement_strategy galore_ apollo_ badam_ freeze_trainable_ do_sample temperature top_p
        top_k max_new_tokens"""
    ),
    uncounted=name_list(
        """adapter_name_or_path use_unsloth use_unsloth_gc upcast_layernorm upcast_lmhead_output resize_vocab
        shift_attn video_max_pixels video_min_pixels video_fps video_maxlen freeze_language_model use_galore
        use_apollo use_badam use_muon use_adam_mini use_dft_loss use_asft_loss use_eaft_loss pissa_init
        compute_accuracy predict_with_generate ref_model_quantization_bit reward_model_quantization_bit
        export_quantization_bit use_llama_pro num_beams eval_num_beams max_length fp8"""
    ),
    terms={
        LIGER: "enable_liger_kernel",
        "attn_implementation": "flash_attn",
        "load_in_4bit": "quantization_bit",
    },
    stock_deepspeed={
        "examples/deepspeed/ds_z0_config.json": StockDeepSpeed(0),
        "examples/deepspeed/ds_z2_config.json": StockDeepSpeed(2),
        "examples/deepspeed/ds_z2_offload_config.json": StockDeepSpeed(2, ("optimizer",)),
        "examples/deepspeed/ds_z3_config.json": StockDeepSpeed(3),
        "examples/deepspeed/ds_z3_offload_config.json": StockDeepSpeed(3, ("optimizer", "params")),
    },
)
