"""TRL's config classes: the arguments of each, past and present, and the class that a set of arguments is for.

The dates were read from the wheel of each minor release since 0.12. A test holds the rest to the installed TRL.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ckptlaunch.job.tasks import TASK_OF_TRL_TRAINER, TASKS, Task
from ckptlaunch.libraries.name_lists import name_list
from ckptlaunch.libraries.versions import release

DELETE = "Delete it."


class Removed(NamedTuple):
    since: str  # the first release without it
    fix: str = DELETE


@dataclass(frozen=True, kw_only=True, eq=False)
class TrlConfig:
    name: str
    arguments: tuple[str, ...]  # today's, beyond the Trainer's
    markers: tuple[str, ...] = ()  # without one of these, arguments are not taken to be for this class
    loss_types: tuple[str, ...] = ()
    added: Mapping[str, str] = field(default_factory=dict)  # the first release with each argument
    removed: Mapping[str, Removed] = field(default_factory=dict)

    @property
    def trainer(self) -> str:
        return self.name.replace("Config", "Trainer")

    @property
    def task(self) -> Task:
        return TASK_OF_TRL_TRAINER[self.trainer]

    def has(self, argument: str, version: str) -> bool:
        if release(version) < release(self.added.get(argument, "0")):
            return False
        if argument in self.removed:
            return release(version) < release(self.removed[argument].since)
        return argument in self.arguments


def _added(names_by_release: Mapping[str, str]) -> dict[str, str]:
    return {name: version for version, names in names_by_release.items() for name in name_list(names)}


def _dropped(since: str, names: str, fix: str = DELETE) -> dict[str, Removed]:
    return dict.fromkeys(name_list(names), Removed(since, fix))


# Of ModelConfig and of the arguments that TRL's scripts add, whatever they train.
OF_EVERY_SCRIPT = name_list(
    """model_name_or_path model_revision dtype attn_implementation use_peft lora_r lora_alpha lora_dropout
    lora_target_modules lora_target_parameters lora_modules_to_save lora_task_type use_rslora use_dora load_in_8bit
    load_in_4bit bnb_4bit_quant_type use_bnb_nested_quant bnb_4bit_quant_storage dataset_name dataset_config
    dataset_train_split dataset_test_split dataset_streaming ignore_bias_buffers"""
)
ADDED_TO_EVERY_SCRIPT = _added(
    {"0.16": "use_dora", "0.21": "lora_target_parameters", "0.23": "dtype", "0.26": "bnb_4bit_quant_storage"}
)
REWARDS = ("reward_funcs", "reward_model_name_or_path")  # the scripts that generate in groups add these
# SimPO's and CPO's. Their trainers score pairs as DPO's does, and their config classes are not listed here.
OF_OTHER_PAIRED_TRAINERS = ("gamma_beta_ratio", "simpo_gamma", "cpo_alpha")
# Scripts for any task declare these, so they say little about which one a recipe is for.
IN_ANY_RECIPE = name_list("max_length trust_remote_code dataset_num_proc eos_token pad_token max_new_tokens")

_OF_ALL = "model_init_kwargs trust_remote_code pad_to_multiple_of"
_OF_A_SYNCED_REFERENCE = "sync_ref_model ref_model_mixup_alpha ref_model_sync_steps"
_OF_PREFERENCES = f"""{_OF_ALL} {_OF_A_SYNCED_REFERENCE} router_aux_loss_coef disable_dropout dataset_num_proc
    max_length precompute_ref_log_probs precompute_ref_batch_size loss_type beta activation_offloading"""
_OF_GENERATION = f"""{_OF_ALL} disable_dropout max_completion_length ds3_gather_for_generation shuffle_dataset
    temperature top_p top_k min_p generation_kwargs chat_template_kwargs repetition_penalty cache_implementation
    use_vllm vllm_mode vllm_model_impl vllm_enable_sleep_mode vllm_structured_outputs_regex vllm_server_base_url
    vllm_server_host vllm_server_port vllm_server_timeout vllm_group_port vllm_gpu_memory_utilization
    vllm_max_model_length vllm_tensor_parallel_size beta log_completions num_completions_to_print
    log_unique_prompts"""
_OF_GROUPS = f"""{_OF_GENERATION} {_OF_A_SYNCED_REFERENCE} router_aux_loss_coef num_generations num_generations_eval
    generation_batch_size steps_per_generation num_iterations epsilon epsilon_high reward_weights
    mask_truncated_completions log_multimodal use_transformers_continuous_batching
    transformers_continuous_batching_config use_transformers_paged"""
_MARK_GROUPS = (
    *REWARDS,
    *name_list(
        """num_generations max_completion_length generation_batch_size steps_per_generation reward_weights
        use_vllm vllm_mode mask_truncated_completions"""
    ),
)
_SHORTEN_PROMPTS = "Delete it, and filter out long prompts in the data set, since nothing cuts them now."
_LIGER = "Rename it to use_liger_kernel."
_STRUCTURED_OUTPUTS = "Rename it to vllm_structured_outputs_regex."
_UNIQUE_PROMPTS = "Rename it to log_unique_prompts."

SFT = TrlConfig(
    name="SFTConfig",
    arguments=name_list(
        f"""{_OF_ALL} router_aux_loss_coef chat_template_path dataset_text_field dataset_kwargs dataset_num_proc
        eos_token max_length truncation_mode shuffle_dataset packing packing_strategy padding_free eval_packing
        completion_only_loss assistant_only_loss loss_type activation_offloading pad_token"""
    ),
    loss_types=name_list("nll dft chunked_nll"),
    added=_added(
        {
            "0.16": "max_length padding_free",
            "0.17": "eos_token pad_token completion_only_loss",
            "0.18": "pad_to_multiple_of activation_offloading",
            "0.19": "chat_template_path packing_strategy assistant_only_loss",
            "0.23": "loss_type",
            "0.26": "shuffle_dataset",
            "1.0": "truncation_mode",
        }
    ),
    removed={
        **_dropped("0.18", "dataset_batch_size num_of_sequences chars_per_token"),
        "use_liger": Removed("0.18", _LIGER),
        "max_seq_length": Removed("0.20", "Rename it to max_length."),
    },
)
DPO = TrlConfig(
    name="DPOConfig",
    arguments=name_list(
        f"""{_OF_PREFERENCES} truncation_mode padding_free pad_token loss_weights ld_alpha f_divergence_type
        f_alpha_divergence_coef label_smoothing use_weighting discopop_tau"""
    ),
    markers=(
        *OF_OTHER_PAIRED_TRAINERS,
        *name_list(
            """beta max_prompt_length precompute_ref_log_probs ld_alpha rpo_alpha f_divergence_type reference_free
            ref_model ref_model_init_kwargs sync_ref_model use_weighting"""
        ),
    ),
    loss_types=name_list(
        """sigmoid hinge ipo exo_pair nca_pair robust bco_pair sppo_hard aot aot_pair aot_unpaired apo_zero apo_down
        discopop sigmoid_norm udpo"""
    ),
    added=_added(
        {
            "0.14": "padding_free",
            "0.18": "ld_alpha",
            "0.19": "use_liger_loss",
            "0.20": "loss_weights",
            "0.29": "pad_to_multiple_of activation_offloading",
        }
    ),
    removed={
        "max_target_length": Removed("0.14"),
        "use_num_logits_to_keep": Removed("0.17"),
        "padding_value": Removed("0.26"),
        "use_liger_loss": Removed("0.28", _LIGER),
        **_dropped(
            "0.29",
            """base_model_attribute_name force_use_ref_model generate_during_eval label_pad_token_id
            model_adapter_name ref_adapter_name ref_model_init_kwargs reference_free tools use_logits_to_keep""",
        ),
        **_dropped(
            "0.29", "max_prompt_length max_completion_length", "Delete it: max_length cuts the whole sample."
        ),
        "rpo_alpha": Removed("0.29", "Add the supervised loss to loss_type, and weigh it in loss_weights."),
    },
)
KTO = TrlConfig(
    name="KTOConfig",
    arguments=name_list(f"{_OF_PREFERENCES} desirable_weight undesirable_weight"),
    markers=name_list("beta desirable_weight undesirable_weight"),
    loss_types=name_list("kto apo_zero_unpaired"),
    added=_added({"1.6": "activation_offloading", "1.7": f"pad_to_multiple_of {_OF_A_SYNCED_REFERENCE}"}),
    removed={
        **_dropped(
            "0.27", "max_prompt_length max_completion_length", "Delete it: max_length cuts the whole sample."
        ),
        **_dropped("0.27", "truncation_mode is_encoder_decoder"),
        **_dropped("0.28", "label_pad_token_id padding_value ref_model_init_kwargs"),
        "use_liger_loss": Removed("0.28", _LIGER),
        "generate_during_eval": Removed("1.2"),
    },
)
GRPO = TrlConfig(
    name="GRPOConfig",
    arguments=name_list(
        f"""{_OF_GROUPS} cast_lm_head_to_fp32 delta sapo_temperature_neg sapo_temperature_pos vespo_k_pos
        vespo_lambda_pos vespo_k_neg vespo_lambda_neg importance_sampling_level multi_objective_aggregation
        scale_rewards loss_type top_entropy_quantile entropy_coef use_adaptive_entropy entropy_coef_min
        entropy_coef_max entropy_coef_delta entropy_target max_tool_calling_iterations
        vllm_importance_sampling_correction vllm_importance_sampling_mode vllm_importance_sampling_clip_max
        vllm_importance_sampling_clip_min vllm_importance_sampling_cap off_policy_mask_threshold
        use_bias_correction_kl log_completions_hub_repo"""
    ),
    markers=(*_MARK_GROUPS, "scale_rewards", "importance_sampling_level"),
    loss_types=name_list("grpo dr_grpo dapo bnpo cispo sapo luspo vespo"),
    added=_added(
        {
            "0.15": f"ds3_gather_for_generation reward_weights log_completions {_OF_A_SYNCED_REFERENCE}",
            "0.16": """top_p top_k min_p repetition_penalty cache_implementation vllm_server_host vllm_server_port
                vllm_server_timeout num_iterations epsilon epsilon_high scale_rewards""",
            "0.17": "disable_dropout shuffle_dataset loss_type mask_truncated_completions use_liger_loss",
            "0.18": """generation_batch_size steps_per_generation vllm_server_base_url vllm_mode
                vllm_tensor_parallel_size delta""",
            "0.19": "generation_kwargs",
            "0.20": "importance_sampling_level top_entropy_quantile",
            "0.23": "vllm_enable_sleep_mode vllm_importance_sampling_correction vllm_importance_sampling_cap",
            "0.25": "cast_lm_head_to_fp32 chat_template_kwargs",
            "0.26": "num_generations_eval vllm_max_model_length vllm_importance_sampling_mode log_unique_prompts",
            "0.27": "vllm_structured_outputs_regex multi_objective_aggregation off_policy_mask_threshold",
            "1.0": "pad_to_multiple_of",
            "1.8": "entropy_coef use_adaptive_entropy",
        }
    ),
    removed={
        "vllm_device": Removed("0.18", "Delete it, and choose colocate or server in vllm_mode."),
        **_dropped("0.18", "vllm_dtype vllm_enable_prefix_caching"),
        "vllm_max_model_len": Removed("0.18", "Delete it, and give that limit to vLLM itself."),
        "wandb_log_unique_prompts": Removed("0.27", _UNIQUE_PROMPTS),
        "use_liger_loss": Removed("0.28", _LIGER),
        "max_prompt_length": Removed("0.28", _SHORTEN_PROMPTS),
        "vllm_guided_decoding_regex": Removed("0.28", _STRUCTURED_OUTPUTS),
    },
)
RLOO = TrlConfig(
    name="RLOOConfig",
    arguments=name_list(f"{_OF_GROUPS} normalize_advantages reward_clip_range"),
    markers=(*_MARK_GROUPS, "normalize_advantages", "reward_clip_range", "rloo_k"),
    added=_added(
        {
            "0.22": "num_generations max_completion_length generation_batch_size steps_per_generation use_vllm",
            "0.24": "vllm_enable_sleep_mode",
            "0.26": "num_generations_eval",
            "0.27": "vllm_max_model_length",
        }
    ),
    removed={
        "rloo_k": Removed("0.25", "Rename it to num_generations."),
        "kl_coef": Removed("0.25", "Rename it to beta."),
        "cliprange": Removed("0.25", "Rename it to epsilon."),
        "response_length": Removed("0.25", "Rename it to max_completion_length."),
        "num_ppo_epochs": Removed("0.25", "Rename it to num_iterations."),
        **_dropped("0.25", "num_mini_batches total_episodes token_level_kl missing_eos_penalty stop_token"),
        "wandb_log_unique_prompts": Removed("0.27", _UNIQUE_PROMPTS),
        "vllm_guided_decoding_regex": Removed("0.28", _STRUCTURED_OUTPUTS),
        "max_prompt_length": Removed("0.29", _SHORTEN_PROMPTS),
    },
)
REWARD = TrlConfig(
    name="RewardConfig",
    arguments=name_list(
        f"""{_OF_ALL} chat_template_path disable_dropout dataset_num_proc eos_token pad_token max_length
        center_rewards_coefficient activation_offloading"""
    ),
    markers=("center_rewards_coefficient",),
)
_OF_A_TEACHER = "teacher_model_name_or_path teacher_model_init_kwargs"
DISTILLATION = TrlConfig(
    name="DistillationConfig",
    arguments=name_list(
        f"{_OF_GENERATION} {_OF_A_TEACHER} teacher_model_revision max_tool_calling_iterations"
    ),
    markers=("teacher_model_name_or_path",),
)
GKD = TrlConfig(
    name="GKDConfig",
    arguments=(
        *SFT.arguments,
        *name_list(f"{_OF_A_TEACHER} temperature lmbda beta max_new_tokens disable_dropout seq_kd"),
    ),
    markers=("teacher_model_name_or_path",),
)
# Of two that suit some arguments equally, the first is meant.
CONFIGS = (SFT, DPO, GRPO, KTO, RLOO, REWARD, DISTILLATION, GKD)
EVER_KNOWN = frozenset(name for config in CONFIGS for name in (*config.arguments, *config.removed))


def config_for(arguments: Mapping[str, Any], labels: str = "", task: Task | None = None) -> TrlConfig | None:
    """The class that knows the most of these arguments, among those of `task` if that is known.

    Where the arguments suit two classes as well, `labels` settles it: a file's name, say, or an `output_dir`.
    """
    named = {TASKS.get(word) for word in re.findall(r"[a-z]+", labels.lower())}
    if task:
        candidates = [config for config in CONFIGS if config.task is task]
    elif "teacher_model_name_or_path" in arguments:
        candidates = [DISTILLATION, GKD]
    else:
        candidates = [SFT, *(config for config in CONFIGS if _is_marked(config, arguments, named))]
    telling = arguments.keys() - set(IN_ANY_RECIPE)

    def suitability(config: TrlConfig) -> tuple[int, bool, int]:
        ever_known = telling & {*config.arguments, *config.markers, *config.removed}
        losses = _losses(arguments) & set(config.loss_types)
        known_today = arguments.keys() & set(config.arguments)
        return len(ever_known) + len(losses), config.task in named, len(known_today)

    return max(candidates, key=suitability, default=None)


def _is_marked(config: TrlConfig, arguments: Mapping[str, Any], named: Collection[Task | None]) -> bool:
    if arguments.keys() & set(config.markers) or _losses(arguments) & set(config.loss_types):
        return True
    # A recipe that leaves every argument of its own class at the default can only be told by its names.
    return config.task in named and config.task.reference_pass is not None


def _losses(arguments: Mapping[str, Any]) -> set[str]:
    named = arguments.get("loss_type")
    return set(map(str, named)) if isinstance(named, list | tuple) else {str(named)}
