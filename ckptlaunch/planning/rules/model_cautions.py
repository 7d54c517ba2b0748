"""What someone who knows the model would say about a job on it."""

from ckptlaunch.estimate.recipe import adapter_placement, recipe_for
from ckptlaunch.job.choices import BITSANDBYTES_QUANTS
from ckptlaunch.libraries.dequantising import DEQUANTISED_ON_LOAD
from ckptlaunch.planning.rules.job_rule import Case, Problem, Problems, caveat, job_rule, rules_in


@job_rule("warning")
def qlora_skips_moe_experts(case: Case) -> Problems:
    """bitsandbytes leaves fused experts unquantised, and they are most of the model."""
    training = case.spec.training
    has_fused_experts = case.shape and case.shape.has_experts and training.has("fused_experts")
    if has_fused_experts and training.quant in BITSANDBYTES_QUANTS:
        yield Problem(
            "bitsandbytes does not quantise fused experts, which are most of this model",
            keys=("mode",),
            fix="Use LoRA, which needs little more, and shard the model.",
        )


@job_rule("warning")
def dropout_on_fused_experts(case: Case) -> Problems:
    """PEFT refuses `lora_dropout` where the adapters reach fused experts."""
    training = case.spec.training
    if case.shape and training.lora_dropout and adapter_placement(training, case.shape).on_fused_experts:
        yield Problem(
            "PEFT refuses dropout for adapters on fused experts",
            keys=("lora_dropout", "lora_targets"),
            fix="Set lora_dropout to 0, or target attention alone.",
            flag_fix="Use --lora-dropout 0, or target attention alone.",
        )


@job_rule("warning")
def longer_than_positions(case: Case) -> Problems:
    """Sequences that are longer than the positions that the model has, or was trained for."""
    shape, length = case.shape, case.spec.training.seq_len
    if shape and shape.positions and length > shape.positions:
        yield Problem(
            f"{shape.name} has positions for {shape.positions} tokens, fewer than seq_len",
            keys=("seq_len",),
            fix=f"Cut the samples to {shape.positions} tokens.",
        )
    elif shape and shape.max_positions and length > shape.max_positions:
        fix = "Extend its rotary embedding (as with YaRN), or train on shorter samples."
        what = f"The positions of {shape.name} end at {shape.max_positions:,}, and seq_len is {length:,}"
        yield Problem(what, keys=("seq_len",), fix=fix, flag_fix=fix)


@job_rule("warning")
def model_overflows_fp16(case: Case) -> Problems:
    """fp16 for a family whose activations are known to pass its largest number, as Gemma's do."""
    spec, shape = case.spec, case.shape
    if not (shape and shape.overflows_in_fp16 and spec.widths.fp16):
        return
    has_bf16 = spec.machine.gpu.has_bf16
    yield Problem(
        f"{shape.model_type} overflows in fp16, which makes the loss NaN or infinite",
        keys=("mixed_precision" if spec.training.is_mixed else "dtype",),
        fix="Use bf16." if has_bf16 else "Train in fp32, or on a card that has bf16.",
        flag_fix="Use --mixed-precision bf16 --dtype bf16."
        if has_bf16
        else "Use --mixed-precision no --dtype fp32, or a card that has bf16.",
    )


@job_rule("warning")
def saved_module_unties_weights(case: Case) -> Problems:
    """`modules_to_save` names the head or the embeddings of a model that ties them."""
    training, shape = case.spec.training, case.shape
    if not (shape and shape.tied and training.has_adapters and training.lora_modules_to_save):
        return
    recipe = recipe_for(training, shape, case.spec.widths)
    if not recipe.tied and not recipe.scores:
        fix = "Give the adapters the option ensure_weight_tying, or turn tie_word_embeddings off before you merge."
        yield Problem(
            f"{shape.name} ties its head to its embeddings, and modules_to_save trains an untied copy",
            keys=("lora_modules_to_save",),
            fix=fix,
            flag_fix=fix,
        )


@caveat
def slow_fallback_kernels(case: Case) -> Problems:
    """Linear-attention or state-space layers that will run without their own kernels."""
    shape = case.shape
    if not (shape and shape.kernel_packages) or case.spec.machine.on_cpu:
        return
    from ckptlaunch.estimate.traced_profiles import slow_kernels  # most plans start faster without it

    if missing := slow_kernels(case.spec, shape):
        yield Problem(
            f"Some layers of {shape.model_type} will run torch's slow fallback, and that is what is counted",
            flag_fix=f"Install {' and '.join(missing)}.",
        )


@caveat
def model_is_taken_for(case: Case) -> Problems:
    """What is assumed about a model's images, or about its stored weights."""
    training, shape = case.spec.training, case.shape
    if shape and shape.has_vision_tower and not training.images:
        yield Problem(
            "The vision tower's weights are counted, but batches are taken to hold text alone",
            flag_fix="Give --images if they do not.",
        )
    if shape and shape.quantization and shape.quantization.method in DEQUANTISED_ON_LOAD:
        method = shape.quantization.method
        yield Problem(f"The checkpoint's {method} weights are counted as dequantised, which training needs")


MODEL_CAUTIONS = rules_in(globals())
