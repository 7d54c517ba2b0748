"""Which library versions are in use, and the one table of what differs between versions."""

import os
import re
import sys
from collections.abc import Mapping
from functools import cache

from ckptlaunch.common.errors import InputError
from ckptlaunch.common.tested import TESTED

# The oldest that `run` launches with. Older ones can still be planned for.
OLDEST = {
    "torch": "2.8",
    "transformers": "5.5.4",
    "accelerate": "1.15",
    "peft": "0.18",
    "trl": "1.0",
    "deepspeed": "0.19.3",
    "bitsandbytes": "0.48",
}

# Feature: the library, and the first release in which the feature was seen. Where the exact release
# is not known, the side of the gap that needs more memory is taken.
_SINCE = {
    "fused_adamw_by_default": ("torch", "2.8"),
    "linear_cross_entropy": ("torch", "2.13"),  # with options that run it in chunks
    "cpu_attention_groups_queries": ("torch", "2.12"),  # before, SDPA may fall back to its math kernel
    "gloo_averages": ("torch", "2.13"),  # in 2.8, its reduce-scatter sums instead
    "ring_takes_a_group": ("torch", "2.9"),  # before, it took a mesh
    "context_parallel_package": ("torch", "2.10"),  # ring attention moved into it
    "sdpa_prefers_cudnn": ("torch", "2.11"),  # on Hopper and later; inferred from published speeds
    "shared_loss_function": ("transformers", "4.46"),  # 16-bit logits outlive their fp32 copy
    "loss_shifts_labels": ("transformers", "4.49"),  # before, it shifted a copy of the logits
    "fp32_embedding_moments": ("transformers", "4.50"),  # the Trainer asks an 8-bit optimizer for them
    "sdpa_groups_queries": ("transformers", "4.54"),  # before, K and V were always expanded
    "liger_fuses_mlps": ("transformers", "4.51"),  # older published runs fused norms and rotary only
    "bigcode_drops_cache": ("transformers", "4.56"),  # before, it kept its KV cache while training
    "fused_experts": ("transformers", "5.0"),  # one 3-D tensor, which bitsandbytes leaves alone
    "non_reentrant_by_default": ("transformers", "5.0"),
    "chunked_loss_by_run": ("transformers", OLDEST["transformers"]),  # before, a fused loss is Liger's
    "auto_classes_pass_dtype_on": ("transformers", "5.12"),
    "checkpoint_every_n_layers": ("transformers", "5.16"),
    "checkpoint_offload": ("transformers", "5.17"),
    "softcap_needs_eager": ("transformers", "5.20"),
    "activation_checkpointing_argument": ("transformers", "5.23"),  # was gradient_checkpointing
    "sdpa_packs_one_query": ("transformers", "5.23"),  # decoding no longer repeats keys and values
    "hub_kernels_by_default": ("transformers", "5.25"),  # on a GPU, from_pretrained fetches them unasked
    "experts_unsort_before_weighting": ("transformers", "5.25"),  # and save their rows in both orders
    "experts_summed_in_chunks": ("transformers", "5.27"),
    "weight_converters": ("transformers", "5.0"),  # from_pretrained makes one weight at a time
    "distributed_config": ("transformers", "5.27"),  # the only way to tensor parallelism
    "fsdp_keeps_loaded_weights": ("transformers", "5.27"),  # before, other ranks replaced theirs with zeros
    "zero3_reads_on_one_rank": ("transformers", "5.27"),
    "eval_strategy_only": ("transformers", "4.56"),  # evaluation_strategy is gone
    "version_5_arguments": ("transformers", "5.0"),  # many old arguments are gone
    "zero3_saves_adapters": ("transformers", "5.0"),
    "checkpointing_reaches_frozen_inputs": ("transformers", "5.0"),
    "train_sampling_strategy": ("transformers", "5.10"),  # was group_by_length
    "trainer_fsdp2_by_default": ("transformers", "5.10"),
    "warmup_steps_only": ("transformers", "5.15"),  # warmup_ratio and logging_dir are gone
    "trl_dtype_only": ("trl", "0.27"),  # torch_dtype is gone
    "fsdp_checkpoint_offload": ("accelerate", "1.15"),
    "deepspeed_needs_warmup": ("deepspeed", "0.19.6"),
    "deepspeed_removed_features": ("deepspeed", "0.20.3"),
    "fsdp2_upcasts_on_one_rank": ("accelerate", "1.16"),
    "fsdp2_splits_root": ("accelerate", "1.14"),  # embeddings and head are units of their own
    "lora_reaches_fused_experts": ("peft", "0.19"),
    "peft_misnames_fsdp1_adapters": ("peft", "0.20"),  # so that loading them does nothing
    "trl_casts_adapters": ("trl", "0.26"),  # to bf16, over a quantised model
    "trl_casts_only_under_bf16": ("trl", "1.20"),
    "trl_fused_head": ("trl", "1.15"),
    "trl_fused_head_on_cpu": ("trl", "1.16"),  # before, it had only Triton's kernels
    "trl_grpo_needs_no_reference": ("trl", "0.19"),  # before, its default beta was 0.04
    "trl_leaves_prompts_whole": ("trl", "0.26"),  # before, it cut them to max_prompt_length
    "trl_colocates_by_default": ("trl", "1.0"),
    "trl_longer_completions": ("trl", "1.10"),  # 512 tokens by default, not 256
    "trl_pads_for_cudnn": ("trl", "1.16"),  # to a multiple of 128, under SDPA on Hopper and later
    "trl_bf16_by_default": ("trl", "0.19"),
    "trl_checkpoints_by_default": ("trl", "0.22"),
    "trl_groups_span_passes": ("trl", "0.17"),  # before, each pass had to hold whole groups
    "trl_groups_span_ranks": ("trl", "0.15"),  # before, a batch counted prompts and not completions
    "trl_precomputes_under_zero3": ("trl", "1.9"),
    "trl_corrects_vllm_in_the_loss": ("trl", "1.20"),  # before, GRPO scored the old policy for it
    "trl_distils_on_policy": ("trl", "1.10"),  # with a trainer that is no longer experimental
    "zero3_non_reentrant_lora": ("deepspeed", "0.19.3"),
    "zero_flattens_on_the_card": ("deepspeed", "0.19.3"),  # if there is room; before, always on the host
}


@cache
def release(version: str) -> tuple[int, ...]:
    """`2.13.0+cpu` is (2, 13, 0)."""
    match = re.match(r"\d+(\.\d+)*", version)
    numbers = [int(number) for number in match[0].split(".")] if match else []
    return tuple([*numbers, 0, 0, 0][:3])


def has(feature: str, versions: Mapping[str, str]) -> bool:
    library, since = _SINCE[feature]
    return release(versions[library]) >= release(since)


def is_between(version: str, first: str, fixed: str | None = None) -> bool:
    """Whether a release is `first` or later, and earlier than `fixed`."""
    return release(first) <= release(version) and (fixed is None or release(version) < release(fixed))


@cache
def installed() -> dict[str, str]:
    """Read from the names of dist-info folders: importlib.metadata would add a fifth to `plan`'s time."""
    found: dict[str, str] = {}
    for folder in sys.path:
        try:
            entries = os.listdir(folder or ".")  # noqa: PTH208
        except OSError:
            continue
        for entry in entries:
            if entry.endswith(".dist-info"):
                name, _, version = entry.removesuffix(".dist-info").partition("-")
                found.setdefault(name.lower(), version.partition("+")[0])
    return found


def in_use(named: Mapping[str, str]) -> dict[str, str]:
    """Those that the job names, else those installed, else the newest tested."""
    return {library: named.get(library) or installed().get(library) or TESTED[library] for library in TESTED}


def installed_has(feature: str) -> bool:
    """Whether the library that this process would import has the feature, whatever versions a job names."""
    return has(feature, in_use({}))


def require(library: str, purpose: str) -> None:
    version = installed().get(library)
    if version is None:
        raise InputError(f"{purpose} needs {library}, which is not installed. Run `pip install {library}`.")
    if release(version) < release(OLDEST.get(library, "0")):
        raise InputError(
            f"{purpose} needs {library} {OLDEST[library]} or later, and {version} is installed. "
            f"Run `pip install -U {library}`."
        )
