"""What TRL's config classes and trainers refuse or assume, release by release."""

import math
from collections.abc import Callable
from typing import NamedTuple

from ckptlaunch.check.launch import COMMAND_LINE, Launch
from ckptlaunch.check.rules.argument_rules import library_arguments
from ckptlaunch.check.rules.definition import Fault, Faults, rule
from ckptlaunch.job.tasks import ReferencePass
from ckptlaunch.libraries import trainer_keys
from ckptlaunch.libraries.configs.settings import Setting
from ckptlaunch.libraries.task_arguments import PRECOMPUTE, PROMPT_LIMIT, USUAL_PROMPT, default_completion
from ckptlaunch.libraries.trainer_table import ARGUMENTS, DEFAULT_EVAL_BATCH, EVAL_BATCH, LIGER, TRL_DEFAULTS
from ckptlaunch.libraries.trl_configs import (
    ADDED_TO_EVERY_SCRIPT,
    DELETE,
    DPO,
    EVER_KNOWN,
    GRPO,
    IN_ANY_RECIPE,
    KTO,
    RLOO,
    SFT,
    TrlConfig,
)
from ckptlaunch.libraries.versions import is_between

_MICRO_BATCH = ARGUMENTS["micro_batch"].name
_PASSES = ARGUMENTS["grad_accum"].name
_GENERATION_BATCH = "generation_batch_size"
_STEPS = "steps_per_generation"


@rule("error")
def trl_argument_missing(launch: Launch) -> Faults:
    """An argument that the task's config class has lost, does not have yet, or never had."""
    config, version = launch.trl_config, launch.versions["trl"]
    if config is None:
        return
    added = {**ADDED_TO_EVERY_SCRIPT, **config.added}
    for setting in library_arguments(launch):
        name = setting.key
        if name in trainer_keys.RENAMED_BY_TRL or config.has(name, version):
            continue
        lacks = f"{config.name} has no {name} in TRL {version}, so it is refused or ignored"
        if name in added and not is_between(version, added[name]):
            yield Fault(setting, f"{lacks}.", f"Delete it, or use TRL {added[name]} or later.", "warning")
        elif name in config.removed:
            # TRL's scripts pass over unknown keys in a file, and stop at an unknown flag.
            is_a_flag = setting.file == COMMAND_LINE
            since, fix = config.removed[name]
            yield Fault(
                setting, f"{lacks}. It was removed in {since}.", fix, None if is_a_flag else "warning"
            )
        elif name == "max_length" and config.task.usual_generations:
            fix = "Delete it: max_completion_length limits what is generated."
            yield Fault(setting, f"{lacks} unless the script declares it.", fix, "warning")
        elif name in EVER_KNOWN and name not in IN_ANY_RECIPE and config is not SFT:
            yield Fault(setting, f"{lacks} unless the script declares it.", DELETE, "warning")


class _Batch(NamedTuple):
    """Completions that TRL divides into groups."""

    name: str
    per_rank: dict[str, int]  # the arguments whose product a rank takes


def _count(launch: Launch, name: str) -> int | None:
    setting = launch.argument(name)
    default = {**trainer_keys.DEFAULTS, EVAL_BATCH: DEFAULT_EVAL_BATCH}.get(name)
    return setting.positive if setting.given else default


def _batch(launch: Launch, name: str, *arguments: str) -> _Batch:
    return _Batch(name, {argument: _count(launch, argument) or 1 for argument in arguments})


@rule("error", repaired_by_run=True)
def trl_groups_do_not_divide(launch: Launch) -> Faults:
    """A batch, in training or evaluation, that `num_generations` does not divide. Before TRL 0.17, each pass must."""
    if not (launch.task.usual_generations and launch.knows_arguments and launch.has("trl_groups_span_ranks")):
        return
    stated = launch.argument("num_generations")
    group = stated.holding(stated.whole if stated.given else launch.task.usual_generations)
    if group.value is None or group.value < 2:
        message = "TRL stops unless num_generations is a whole number from 2, as it compares a prompt's completions."
        yield Fault(group, message, "Set it to 2 or more.")
        return
    total = launch.argument(_GENERATION_BATCH)
    if total.positive:
        yield from _faults_of_a_stated_batch(launch, total.holding(total.positive), group)
    elif launch.has("trl_groups_span_passes"):
        passes = _STEPS if launch.argument(_STEPS).given else _PASSES
        yield from _undivided(launch, _batch(launch, "The generation batch", _MICRO_BATCH, passes), group)
    else:
        name = f"In TRL {launch.versions['trl']} accumulation does not count, so the generation batch"
        yield from _undivided(launch, _batch(launch, name, _MICRO_BATCH), group)
    if _evaluates_in_groups(launch):
        own = launch.argument("num_generations_eval")
        eval_group = own.holding(own.positive) if own.positive else group
        yield from _undivided(launch, _batch(launch, "The evaluation batch", EVAL_BATCH), eval_group)


def _evaluates_in_groups(launch: Launch) -> bool:
    has_schedule = launch.argument("eval_strategy", "evaluation_strategy").value not in (None, "no", False)
    is_unchecked = is_between(launch.versions["trl"], "0.20", "0.22")
    return has_schedule and not is_unchecked


def _faults_of_a_stated_batch(launch: Launch, total: Setting, group: Setting) -> Faults:
    if launch.argument(_STEPS).given:
        yield Fault(total, f"TRL refuses {_GENERATION_BATCH} together with {_STEPS}.", "Keep one.")
        return
    micro_batch = _count(launch, _MICRO_BATCH) or 1
    one_pass = micro_batch * (launch.gpus or 1)
    multiple = math.lcm(one_pass, group.value)
    if total.value % multiple:
        message = (
            f"TRL stops, as {_GENERATION_BATCH} ({total.value}) must be a multiple of num_generations "
            f"({group.value}) and of {_MICRO_BATCH} ({micro_batch}) × GPUs ({launch.gpus or 'any'})."
        )
        yield Fault(total, message, f"Set it to {math.ceil(total.value / multiple) * multiple}.")


def _undivided(launch: Launch, batch: _Batch, group: Setting) -> Faults:
    per_rank = math.prod(batch.per_rank.values())
    total = per_rank * (launch.gpus or 1)
    if total % group.value == 0:
        return
    terms = " × ".join(f"{name} ({value})" for name, value in batch.per_rank.items())
    if launch.gpus is None:
        multiple = group.value // math.gcd(per_rank, group.value)
        message = (
            f"{batch.name} is {terms} × GPUs. {group.key} ({group.value}) divides it only if the number of "
            f"GPUs is a multiple of {multiple}."
        )
        yield Fault(group, message, "Give --gpus to check it.", "note")
        return
    name, value = list(batch.per_rank.items())[-1]
    step = group.value // math.gcd(total // value, group.value)
    fix = f"Set {name} to {math.ceil(value / step) * step}"
    # A divisor above the square root pairs with one below it, which keeps the search short.
    small = [size for size in range(1, min(math.isqrt(total), 2**16) + 1) if total % size == 0]
    if sizes := {*small, *(total // size for size in small)} - {1}:
        fix += f", or {group.key} to {min(sorted(sizes), key=lambda size: abs(size - group.value))}"
    message = (
        f"{batch.name} is {terms} × {launch.gpus} GPUs = {total}. TRL stops, as {group.key} ({group.value}) "
        "does not divide it."
    )
    yield Fault(group, message, f"{fix}.")


@rule("error", repaired_by_run=True)
def precomputed_reference_under_zero3(launch: Launch) -> Faults:
    """Before TRL 1.9, DPO and KTO cannot precompute the reference's log-probabilities under ZeRO-3."""
    setting = launch.argument(PRECOMPUTE)
    is_affected = launch.task.reference_pass is ReferencePass.IN_THE_LOSS and launch.stage == 3
    if setting.switch and is_affected and not launch.has("trl_precomputes_under_zero3"):
        message = f"Under ZeRO-3, TRL {launch.versions['trl']} refuses {PRECOMPUTE} or crashes on it."
        yield Fault(setting, message, "Set it to false, use ZeRO-2, or use TRL 1.9 or later.")


Condition = Callable[[Launch], object]


class _Refusal(NamedTuple):
    """An argument that some classes refuse, in some releases, under a condition."""

    configs: tuple[TrlConfig, ...]
    argument: str
    when: Condition
    why: str  # it completes "TRL refuses ARGUMENT"
    fix: str
    first: str = "0"
    fixed: str | None = None


def _on(*names: str) -> Condition:
    return lambda launch: all(launch.argument(name).switch for name in names)


def _syncs_with_adapters(launch: Launch) -> bool:
    return bool(launch.argument("sync_ref_model").switch) and launch.has_adapters


def _syncs_no_reference(launch: Launch) -> bool:
    beta = launch.argument("beta")
    has_none = beta.number == 0 if beta.given else not launch.task.usually_has_reference
    return bool(launch.argument("sync_ref_model").switch) and has_none


def _weights_do_not_match(names: str, weights: str) -> Condition:
    def differ(launch: Launch) -> bool:
        named, weighed = launch.argument(names).value, launch.argument(weights).value
        return isinstance(named, list) and isinstance(weighed, list) and len(named) != len(weighed)

    return differ


def _corrects_vllm(launch: Launch) -> bool:
    is_turned_off = launch.argument("vllm_importance_sampling_correction").switch is False
    return bool(launch.argument("use_vllm").switch) and not is_turned_off


def _cuts_vllms_sampling(launch: Launch) -> bool:
    top_p, min_p = launch.argument("top_p").number or 1, launch.argument("min_p").number or 0
    return _corrects_vllm(launch) and not launch.argument("top_k").number and (top_p < 1 or min_p > 0)


def _penalises_vllms_sampling(launch: Launch) -> bool:
    return _corrects_vllm(launch) and launch.argument("repetition_penalty").number not in (None, 1)


def _splits_vllm_unevenly(launch: Launch) -> bool:
    size = launch.argument("vllm_tensor_parallel_size").positive or 1
    return launch.job_value("vllm") == "colocate" and (launch.gpus or size) % size != 0


def _names_no_vllm_mode(launch: Launch) -> bool:
    is_known = launch.argument("vllm_mode").value in (None, "server", "colocate")
    return bool(launch.argument("use_vllm").switch) and not is_known


def _has_no_neighbour(launch: Launch) -> bool:
    return _count(launch, _MICRO_BATCH) == 1 and launch.argument("loss_type").value != "apo_zero_unpaired"


def _liger_with_adapters(launch: Launch) -> bool:
    return bool(launch.argument(LIGER).switch) and launch.has_adapters


_SYNC = "sync_ref_model"
_KEEP_ONE = "Keep one."
_NO_CORRECTION = "or set vllm_importance_sampling_correction to false."
# fmt: off
_REFUSALS = (
    _Refusal((DPO, KTO), _SYNC, _on(_SYNC, PRECOMPUTE), f"together with {PRECOMPUTE}", _KEEP_ONE),
    _Refusal((GRPO, RLOO), _SYNC, _syncs_with_adapters, "with adapters", DELETE, "0.28"),
    _Refusal((DPO, KTO), _SYNC, _syncs_with_adapters, "with adapters", DELETE),
    _Refusal((GRPO, RLOO), _SYNC, _syncs_no_reference, "while beta is 0, as there is then no reference",
             "Delete it, or raise beta.", "0.28"),
    _Refusal((GRPO, RLOO), "auto_find_batch_size", _on("auto_find_batch_size"),
             "where it generates in groups", DELETE, "1.9"),
    _Refusal((GRPO, RLOO), "reward_weights", _weights_do_not_match("reward_funcs", "reward_weights"),
             "that are not as many as the rewards", "Give one weight for each of reward_funcs."),
    _Refusal((DPO,), "loss_weights", _weights_do_not_match("loss_type", "loss_weights"),
             "that are not as many as the losses", "Give one weight for each loss_type."),
    _Refusal((GRPO,), "top_p", _cuts_vllms_sampling, "below 1, or any min_p, under vLLM while top_k is 0",
             f"Set top_k too, {_NO_CORRECTION}", "1.17"),
    _Refusal((GRPO,), "repetition_penalty", _penalises_vllms_sampling, "other than 1 under vLLM",
             f"Delete it, {_NO_CORRECTION}", "1.20"),
    _Refusal((GRPO, RLOO), "vllm_tensor_parallel_size", _splits_vllm_unevenly,
             "unless it divides the number of GPUs", "Choose a size that does.", "0.18"),
    _Refusal((GRPO, RLOO), "vllm_mode", _names_no_vllm_mode, "other than server or colocate",
             "Use one of the two.", "0.22"),
    _Refusal((KTO,), _MICRO_BATCH, _has_no_neighbour,
             "of 1, as KTO also pairs each prompt with its neighbour's completion", "Set it to 2 or more.", "1.3"),
    _Refusal((DPO,), LIGER, _on(LIGER, PRECOMPUTE), f"together with {PRECOMPUTE}", _KEEP_ONE, "0.29", "1.14"),
    _Refusal((KTO,), LIGER, _on(LIGER, PRECOMPUTE), f"together with {PRECOMPUTE}", _KEEP_ONE, "0.25", "1.14"),
    _Refusal((DPO,), LIGER, _liger_with_adapters, "with adapters", DELETE, "1.4", "1.8"),
    _Refusal((KTO,), LIGER, _liger_with_adapters, "with adapters", DELETE, "0.25", "1.8"),
)
# fmt: on


@rule("error")
def trl_refuses(launch: Launch) -> Faults:
    """Arguments that a trainer refuses in this release, such as a synced reference, or KTO's batch of 1."""
    version = launch.versions["trl"]
    for refusal in _REFUSALS:
        applies = launch.trl_config in refusal.configs and is_between(version, refusal.first, refusal.fixed)
        if applies and refusal.when(launch):
            message = f"TRL {version} refuses {refusal.argument} {refusal.why}."
            yield Fault(launch.argument(refusal.argument), message, refusal.fix)


@rule("note", repaired_by_run=True)
def trl_truncates(launch: Launch) -> Faults:
    """TRL cuts samples at 1024 tokens, and completions at a few hundred, unless a length is set."""
    config, version = launch.trl_config, launch.versions["trl"]
    if config is None or not launch.knows_arguments:
        return
    limits = {
        "max_length": ("sample", TRL_DEFAULTS["seq_len"]),
        "max_seq_length": ("sample", TRL_DEFAULTS["seq_len"]),
        "max_completion_length": ("completion", default_completion(launch.versions)),
    }
    name = next((name for name in limits if config.has(name, version)), None)
    stated = {key for layer in launch.argument_layers for key in layer.data}
    if name == "max_length" and "max_seq_length" in stated:
        return  # another rule reports the old name
    if name and name not in stated:
        what, tokens = limits[name]
        yield Fault(
            launch.argument(name), f"TRL cuts every {what} at {tokens} tokens by default.", f"Set {name}."
        )
    if (
        config.has(PROMPT_LIMIT, version)
        and PROMPT_LIMIT not in stated
        and not launch.has("trl_leaves_prompts_whole")
    ):
        message = f"TRL {version} cuts every prompt at {USUAL_PROMPT} tokens by default."
        yield Fault(launch.argument(PROMPT_LIMIT), message, f"Set {PROMPT_LIMIT}.")


@rule("warning", repaired_by_run=True)
def trl_old_default(launch: Launch) -> Faults:
    """An older TRL trains in fp32, keeps every activation, loads GRPO a reference, or waits for a vLLM server."""
    config, version = launch.trl_config, launch.versions["trl"]
    if config is None or not launch.knows_arguments:
        return
    if launch.precision.value == "no" and not (launch.precision.given or launch.argument("bf16").given):
        message = (
            f"TRL {version} trains without mixed precision unless it is asked for. Later releases use bf16."
        )
        yield Fault(launch.argument("bf16"), message, "Set bf16 to true.")
    fsdp_checkpoints = launch.fsdp and launch.fsdp.checkpointing.value
    if not (launch.checkpointing.given or launch.checkpointing.value or fsdp_checkpoints):
        message = f"TRL {version} keeps every activation unless it is told to checkpoint. Later releases checkpoint."
        fix = "Set gradient_checkpointing to true."
        yield Fault(launch.argument("gradient_checkpointing"), message, fix, "note")
    if config is GRPO and not (launch.has("trl_grpo_needs_no_reference") or launch.argument("beta").given):
        message = (
            f"In TRL {version} beta is 0.04 by default, so each batch also goes through a reference model."
        )
        yield Fault(launch.argument("beta"), message, "Set beta yourself. Later releases use 0.", "note")
    could_colocate = config.has("vllm_mode", version) and not launch.has("trl_colocates_by_default")
    if could_colocate and launch.argument("use_vllm").switch and not launch.argument("vllm_mode").given:
        message = (
            f"By default TRL {version} waits for a vLLM server. Later releases start vLLM beside the trainer."
        )
        yield Fault(launch.argument("use_vllm"), message, "Set vllm_mode to server or colocate.", "note")
