"""The training arguments that belong with a plan, in the names of its library versions."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ckptlaunch.estimate import vllm
from ckptlaunch.job.choices import FOUR_BIT_QUANTS, Precision
from ckptlaunch.libraries.task_arguments import (
    COLOCATE_ARGUMENTS,
    GENERATION_ARGUMENTS,
    PRECOMPUTE,
    vllm_switches,
)
from ckptlaunch.libraries.trainer_table import (
    EVAL_BATCH,
    TORCH_DTYPES,
    adapter_switch,
    as_arguments,
    checkpointing_switch,
    precision_switches,
    quant_switches,
)
from ckptlaunch.libraries.versions import has
from ckptlaunch.planning.plan import Plan
from ckptlaunch.spec import Spec


class RenderedArgument(NamedTuple):
    name: str
    value: Any
    reason: str


Arguments = Iterator[RenderedArgument]


def training_arguments(plan: Plan) -> list[RenderedArgument]:
    """The arguments that launch.sh passes. For a hand-written loop, which parses none, there are none."""
    training = plan.spec.training
    if training.is_own_loop:
        return []
    arguments = [*_step(plan), *_checkpointing(plan), *_trainer_options(plan)]
    if training.uses_trl:
        arguments += [*_trl_model(plan.spec), *_trl_adapters(plan.spec), *_trl_quantisation(plan)]
        arguments += [*_trl_reference(plan), *_trl_generation(plan)]
    return arguments


def rendered_precision(spec: Spec) -> Precision:
    """No switch keeps FSDP2's shards in bf16 under mixed precision. Without it, the arithmetic is the same."""
    training = spec.training
    is_all_bf16 = spec.keeps_half_shards and not training.has_adapters and not training.is_own_loop
    return "no" if is_all_bf16 else training.mixed_precision


def _because(reason: str, arguments: Mapping[str, Any]) -> Arguments:
    return (RenderedArgument(name, value, reason) for name, value in arguments.items())


def _step(plan: Plan) -> Arguments:
    spec = plan.spec
    yield from _because(plan.reasons["micro_batch"], as_arguments(micro_batch=spec.layout.micro_batch))
    yield from _because(plan.reasons["grad_accum"], as_arguments(grad_accum=spec.grad_accum))
    bf16, fp16 = precision_switches(rendered_precision(spec)).items()
    yield RenderedArgument(*bf16, "the Trainer's own switch wins over accelerate's")
    yield RenderedArgument(*fp16, "goes with the line above")
    yield from _because(
        "the optimizer whose state the plan counts", as_arguments(optimizer=spec.training.optimizer)
    )


def _checkpointing(plan: Plan) -> Arguments:
    training, layout = plan.spec.training, plan.spec.layout
    name = checkpointing_switch(training.versions)
    yield RenderedArgument(name, layout.checkpoints, plan.reasons["activation_checkpointing"])
    if not layout.checkpoints:
        return
    options: dict[str, Any] = {"use_reentrant": layout.reentrant}
    if layout.offload.activations and training.has("checkpoint_offload"):
        options["offload"] = True
    if plan.shape:
        layers = plan.shape.layers
        spacing = checkpoint_spacing(layout.checkpointed_layers(layers), layers, training.versions)
        if spacing > 1:
            options["every_n_layers"] = spacing
    yield RenderedArgument(
        f"{name}_kwargs", options, "beside other options, use_reentrant would default to true"
    )


def checkpoint_spacing(checkpointed: int, layers: int, versions: Mapping[str, str]) -> int:
    """The Trainer's widest `every_n_layers` that still checkpoints this many layers."""
    return layers // checkpointed if has("checkpoint_every_n_layers", versions) else 1


def _trainer_options(plan: Plan) -> Arguments:
    spec, layout = plan.spec, plan.spec.layout
    if spec.eval_batch:
        yield RenderedArgument(EVAL_BATCH, spec.eval_batch, "the default of 8 may not fit")
    if layout.strategy.uses_ddp and plan.shape and plan.shape.uses_every_weight:
        why = "every trained weight is used, and the search for others costs time"
        yield RenderedArgument("ddp_find_unused_parameters", False, why)
    elif layout.strategy.uses_ddp:
        yield RenderedArgument("ddp_find_unused_parameters", True, "some weights may get no gradient")
    accumulation = {"gradient_accumulation_kwargs": {"sync_each_batch": layout.sync_each_batch}}
    if layout.sync_each_batch:
        why = "gradients are reduced on every pass, so no rank holds them whole"
        yield RenderedArgument("accelerator_config", accumulation, why)
    elif layout.strategy.uses_fsdp and spec.grad_accum > 1:
        why = "gradients are reduced once in each step, and the plan counts them whole until then"
        yield RenderedArgument("accelerator_config", accumulation, why)
    if spec.training.compile:
        yield RenderedArgument("torch_compile", True, "the whole model; `ckptlaunch run` compiles its blocks")
    yield from _because("the job's kernels; they need the liger-kernel package", spec.liger_arguments)


def _trl_model(spec: Spec) -> Arguments:
    training = spec.training
    if not training.generates:  # such a trainer cuts only its completions
        yield from _because("the longest sample that the plan counts", as_arguments(seq_len=training.seq_len))
    yield from _because("TRL would load float32 by default", as_arguments(dtype=spec.layout.dtype))
    if spec.mesh.context > 1:
        yield RenderedArgument(
            "pad_to_multiple_of", 2 * spec.mesh.context, "each GPU takes two pieces of a sample"
        )
    if training.attention != "sdpa":
        yield from _because("the kernel that the plan counts", as_arguments(attention=training.attention))


def _trl_reference(plan: Plan) -> Arguments:
    training = plan.spec.training
    if training.reference == "precomputed":
        yield RenderedArgument(PRECOMPUTE, True, "the plan counts no reference during training")
    elif (
        training.reference == "none" and training.task.reference_pass and plan.origins["reference"].is_demand
    ):
        yield RenderedArgument(
            "beta", 0.0, "any other value needs a reference, which the plan does not count"
        )


def _trl_generation(plan: Plan) -> Arguments:
    spec = plan.spec
    training = spec.training
    if not training.generates:
        return
    values = {
        "completion_len": training.completion_len,
        "num_generations": training.num_generations,
        "generation_batch": training.generation_batch,
        "iterations": training.iterations,
        "gather_for_generation": None if spec.layout.gather_for_generation else False,
    }
    arguments = {GENERATION_ARGUMENTS[key]: value for key, value in values.items() if value is not None}
    yield from _because("the generation that the plan counts", arguments | vllm_switches(training.vllm))
    if training.colocates_vllm and plan.shape:
        for key, name in COLOCATE_ARGUMENTS.items():
            yield RenderedArgument(name, getattr(spec.layout, key), plan.reasons.get(key, "the job's"))
        why = "vLLM starts only if its cache holds one sequence of this length"
        yield RenderedArgument("vllm_max_model_length", vllm.longest_sequence(spec, plan.shape), why)


def _trl_adapters(spec: Spec) -> Arguments:
    training = spec.training
    if not training.has_adapters:
        return
    adapters = as_arguments(
        lora_rank=training.lora_rank,
        lora_alpha=training.lora_alpha,
        lora_dropout=training.lora_dropout,
        lora_targets=training.lora_targets,
        lora_modules_to_save=training.lora_modules_to_save,
    )
    if training.lora_dora:
        adapters["use_dora"] = True
    yield from _because("the job's adapters", adapter_switch(training.mode) | adapters)


def _trl_quantisation(plan: Plan) -> Arguments:
    training = plan.spec.training
    if plan.shape and plan.shape.quantization:
        return  # the checkpoint brings its own
    why = "the job's quantisation"
    yield from _because(why, {name: True for name, is_on in quant_switches(training.quant).items() if is_on})
    if training.quant in FOUR_BIT_QUANTS:
        yield from _because(why, as_arguments(quant=training.quant, double_quant=training.double_quant))
        storage = TORCH_DTYPES[plan.spec.quant_storage]
        yield RenderedArgument(
            "bnb_4bit_quant_storage", storage, "weights packed into integers are not sharded"
        )
