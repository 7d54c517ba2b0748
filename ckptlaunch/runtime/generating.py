"""Make TRL's trainers that generate obey the plan, and follow them from phase to phase."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch

from ckptlaunch.common import patching
from ckptlaunch.estimate import vllm
from ckptlaunch.job.origin import Origin
from ckptlaunch.libraries.task_arguments import (
    COLOCATE_ARGUMENTS,
    GENERATION_ARGUMENTS,
    PRECOMPUTE,
    task_keys,
    vllm_switches,
)
from ckptlaunch.libraries.versions import in_use, installed_has
from ckptlaunch.models.resolve import find_shapes
from ckptlaunch.runtime.rank import Rank
from ckptlaunch.runtime.recorder import Recorder

During = Callable[[str], AbstractContextManager[object]]  # marks a block as one of a plan's phases

_SET_BY_ARGUMENTS = ("completion_len", "num_generations", "iterations", "gather_for_generation")


def planned_arguments(rank: Rank, args: Any) -> dict[str, Any]:
    """Those that settle the reference, generation and vLLM, for a config that TRL has yet to finish."""
    training = rank.spec.training
    own = task_keys(vars(args), training.task, in_use({}))
    arguments: dict[str, Any] = {}
    if "reference" in own and hasattr(args, PRECOMPUTE):
        arguments[PRECOMPUTE] = _settled(rank, args, "reference", PRECOMPUTE, own) == "precomputed"
    elif "reference" in own:  # no flag can say what `beta` is to be
        rank.confirm("reference", own["reference"])
    if not (training.generates and "completion_len" in own):
        return arguments

    prompt = training.prompt_len
    for key in (key for key in _SET_BY_ARGUMENTS if key in own):
        name = GENERATION_ARGUMENTS[key]
        arguments[name] = _settled(rank, args, key, name, own)
    rank.note("seq_len", prompt + arguments[GENERATION_ARGUMENTS["completion_len"]])
    if hasattr(args, "generation_batch_size") and rank.asked_for("generation_batch"):
        arguments |= _generation_batch(rank, args)
    return arguments | _vllm_arguments(rank, args, own)


def _is_explicit(args: Any, name: str) -> bool:
    return bool(getattr(args, name) != type(args).__dataclass_fields__[name].default)


def _settled(rank: Rank, args: Any, key: str, name: str, own: Mapping[str, Any]) -> Any:
    return rank.settle(key, own[key], explicit=_is_explicit(args, name))


def _generation_batch(rank: Rank, args: Any) -> dict[str, Any]:
    one_pass = args.per_device_train_batch_size * rank.spec.mesh.data_parallel
    own = args.generation_batch_size or (args.steps_per_generation or 0) * one_pass
    size = rank.settle("generation_batch", own, explicit=True) if own else rank.spec.generation_batch
    arguments = {"generation_batch_size": size, "steps_per_generation": None}
    if size % one_pass:  # TRL would refuse it before the plan's split is in force
        samples = args.per_device_train_batch_size * args.gradient_accumulation_steps
        arguments |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": samples}
    return arguments


def _vllm_arguments(rank: Rank, args: Any, own: Mapping[str, Any]) -> dict[str, Any]:
    mode = _settled(rank, args, "vllm", "use_vllm", own)
    arguments = vllm_switches(mode)
    if mode != "colocate":
        return arguments
    for key, name in COLOCATE_ARGUMENTS.items():
        planned = getattr(rank.spec.layout, key)
        if planned is not None and rank.origins[key] is Origin.PLANNER and not _is_explicit(args, name):
            arguments[name] = planned
        else:
            arguments[name] = rank.settle(key, getattr(args, name), explicit=_is_explicit(args, name))
    if args.vllm_max_model_length is None and rank.estimated:
        shape = find_shapes(rank.spec.training).trained
        arguments["vllm_max_model_length"] = vllm.longest_sequence(rank.spec, shape)
    return arguments


def generates(trainer: Any) -> bool:
    return hasattr(trainer, "_generate_and_score_completions")


def compare_trainer(rank: Rank, trainer: Any) -> None:
    """Notes what only the finished trainer shows."""
    if generates(trainer) and not rank.spec.training.generates:
        rank.note_unknown([type(trainer).__name__])
    elif len(models := reward_models(trainer)) != len(rank.spec.training.reward_models):
        rank.note("reward_models", models)


def reward_models(trainer: Any) -> tuple[str, ...]:
    models: list[Any] = [
        each for each in getattr(trainer, "reward_funcs", ()) if isinstance(each, torch.nn.Module)
    ]
    # DeepSpeed's engine has a config of its own.
    return tuple(getattr(model, "module", model).config.name_or_path for model in models)


def batch_of_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keywords of a model's call. The distillation trainer passes its prompts and completions apart."""
    for inputs in args:
        if isinstance(inputs, Mapping) and "completion_ids" in inputs:
            return {
                "input_ids": torch.cat([inputs["prompt_ids"], inputs["completion_ids"]], dim=1),
                "attention_mask": torch.cat([inputs["prompt_mask"], inputs["completion_mask"]], dim=1),
            }
    return kwargs


def follow_phases(during: During) -> None:
    """Runs generation, the passes for log-probabilities, and scoring by reward models, each `during` its phase."""

    def in_phase(phase: str) -> Callable[..., Any]:
        def run(original: Any, *args: Any, **kwargs: Any) -> Any:
            with during(phase):
                return original(*args, **kwargs)

        return run

    patching.around(
        "trl:GRPOTrainer._generate_and_score_completions", "trl:RLOOTrainer._generate_and_score_completions"
    )(in_phase("generation"))
    if installed_has("trl_distils_on_policy"):
        patching.around("trl:DistillationTrainer._generate_and_score_completions")(in_phase("generation"))
    patching.around("trl:GRPOTrainer._calculate_rewards", "trl:RLOOTrainer._calculate_rewards")(
        in_phase("rewards")
    )

    @patching.around(
        "trl:GRPOTrainer._get_per_token_logps_and_entropies",
        "trl:RLOOTrainer._get_per_token_logps_and_entropies",
    )
    def score(original: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            return original(*args, **kwargs)
        return in_phase("log_probabilities")(original, *args, **kwargs)


def install(rank: Rank, recorder: Recorder) -> None:
    follow_phases(recorder.within_a_step)

    @patching.around("transformers:GenerationMixin.generate")
    def check_prompts(generate: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        """TRL cuts no prompt, so a longer one than was planned for shows only here."""
        prompts = kwargs.get("input_ids")
        planned, completion = rank.spec.generated_lengths[0], rank.spec.training.completion_len or 0
        if recorder.phase == "generation" and prompts is not None and prompts.shape[1] > planned:
            rank.note("seq_len", prompts.shape[1] + completion)
            rank.confirm_fit()
        return generate(model, *args, **kwargs)
