"""Setups that would crash, or would not do what their estimate assumes. The search never chooses one."""

from ckptlaunch.estimate.recipe import adapter_placement
from ckptlaunch.job.choices import CALIBRATED_QUANTS, FOUR_BIT_QUANTS
from ckptlaunch.libraries.dequantising import DEQUANTISED_ON_LOAD
from ckptlaunch.libraries.optimizers import find_optimizer
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.planning.rules.generation_rules import GENERATION_OBSTACLES
from ckptlaunch.planning.rules.job_rule import Case, Problem, Problems, caveat, job_rule, rules_in
from ckptlaunch.planning.rules.reformulation_obstacles import REFORMULATION_OBSTACLES
from ckptlaunch.spec import Spec
from ckptlaunch.spec.widths import HALF

# The formats that PEFT has layers for, and that are not counted.
_TAKE_ADAPTERS = ("hqq", "eetq", "aqlm", "torchao")


@job_rule("error")
def checkpoint_is_already_quantised(case: Case) -> Problems:
    """QLoRA on a checkpoint in another quantised format, such as MXFP4 or FP8."""
    stored = case.shape.quantization if case.shape else None
    takes_lora = stored and (stored.method in DEQUANTISED_ON_LOAD or stored.method in _TAKE_ADAPTERS)
    if stored and takes_lora and case.spec.training.is_quantised:
        other = "or name a 16-bit checkpoint of the model."
        yield Problem(
            f"transformers does not quantise this {stored.method} checkpoint again",
            keys=("mode",),
            fix=f"Use plain LoRA, {other}",
            flag_fix=f"Use --mode lora, {other}",
            is_of_the_mode=True,
            is_refused=True,
        )


@job_rule("error")
def checkpoint_cannot_be_trained(case: Case) -> Problems:
    """A quantised checkpoint that transformers cannot dequantise, in full or in a format that takes no adapters."""
    stored = case.shape.quantization if case.shape else None
    if stored is None or stored.stays_packed or stored.method in DEQUANTISED_ON_LOAD:
        return
    takes_adapters = stored.method in _TAKE_ADAPTERS
    if not (takes_adapters and case.spec.training.has_adapters):
        fix = "Name a 16-bit checkpoint of the model"
        yield Problem(
            f"the weights of this {stored.method} checkpoint can be neither trained nor dequantised",
            keys=("model",),
            fix=f"{fix}.",
            flag_fix=f"{fix}, or use --mode lora." if takes_adapters else f"{fix}.",
            is_of_the_mode=True,
            is_refused=True,
        )


@job_rule("error")
def layer_takes_no_adapter(case: Case) -> Problems:
    """Targets that reach a layer on which PEFT fails, or DoRA on fused experts."""
    training, shape = case.spec.training, case.shape
    if not (shape and (shape.refused_targets or training.lora_dora)):
        return
    placement = adapter_placement(training, shape)
    for name in placement.refused:
        others = " ".join(each for each in shape.linear_names if each not in shape.refused_targets)
        yield Problem(
            f"the targets reach {name}, and {shape.refused_targets[name]}",
            keys=("lora_targets",),
            fix=f"Target some of these: {others}.",
            flag_fix=f"Use --lora-targets {others.replace(' ', ',')}.",
            is_refused=True,
        )
    if training.lora_dora and placement.on_fused_experts:
        yield Problem(
            "PEFT has no DoRA for fused experts",
            keys=("lora_dora", "lora_targets"),
            fix="Turn use_dora off, or target attention alone.",
            flag_fix="Use --lora-dora false, or target attention alone.",
            is_refused=True,
        )


@caveat
def compile_is_untried(case: Case) -> Problems:
    """Compiled blocks under a strategy that swaps their weights from hooks of its own."""
    training, layout = case.spec.training, case.spec.layout
    if training.compile and (
        layout.strategy.partitions_on_load or (layout.uses_fsdp1 and training.has_adapters)
    ):
        where = "ZeRO-3" if layout.strategy.uses_deepspeed else "FSDP1 with adapters"
        yield Problem(f"compiled blocks are not known to work under {where}")


@job_rule("error")
def optimizer_cannot_shard(case: Case) -> Problems:
    """A bitsandbytes optimizer under FSDP2, a GPU-only optimizer on the host, or Adafactor over shards."""
    name, layout = case.spec.training.optimizer, case.spec.layout
    optimizer = find_optimizer(name)
    if optimizer.library == "bitsandbytes" and layout.uses_fsdp2:
        yield Problem(
            f"{name} cannot step FSDP2's sharded tensors",
            keys=("optimizer", "strategy"),
            fix="Use adamw_torch_fused, or DeepSpeed.",
        )
    elif optimizer.library in ("bitsandbytes", "torchao") and layout.offload.moves_state:
        yield Problem(
            f"{name} runs on the GPU only, so it cannot be offloaded",
            keys=("optimizer", "offload"),
            fix="Use adamw_torch.",
            severity="warning",
        )
    elif optimizer.factored and layout.strategy.is_sharded:
        yield Problem(
            "Adafactor factors whole matrices, which sharding cuts up",
            keys=("optimizer", "strategy"),
            fix="Use adamw_torch_fused.",
            severity="warning",
        )


@job_rule("warning")
def fsdp1_cannot_save_optimizer(case: Case) -> Problems:
    """A bitsandbytes optimizer under FSDP1, whose state can be neither saved nor resumed."""
    name = case.spec.training.optimizer
    if find_optimizer(name).library == "bitsandbytes" and case.spec.layout.uses_fsdp1:
        yield Problem(
            f"FSDP1 cannot checkpoint the state of {name}, so the run fails at a save or at a resume",
            keys=("optimizer", "strategy"),
            fix="Set save_only_model, or use adamw_torch_fused or DeepSpeed.",
        )


@job_rule("error")
def fsdp1_offload_drops_gradients(case: Case) -> Problems:
    """With offload, FSDP1 overwrites the gradients each time that it syncs them, so only a step's last pass counts."""
    layout = case.spec.layout
    if layout.sync_each_batch and layout.overwrites_synced_gradients:
        yield Problem(
            "FSDP1 with offload keeps only the last pass's gradients if it syncs on every pass",
            keys=("sync_each_batch", "strategy", "offload"),
            fix="Turn sync_each_batch off, or use FSDP2.",
            flag_fix="Use --sync-each-batch false, or --fsdp-version 2.",
            is_refused=True,
        )


@caveat
def fsdp1_offload_needs_a_gpu(case: Case) -> Problems:
    """FSDP1's offload pins memory, and tells its two copies of a gradient apart by their device."""
    if case.spec.layout.overwrites_synced_gradients and case.spec.machine.on_cpu:
        yield Problem("FSDP1 cannot offload on CPU ranks")


@job_rule("error")
def fp16_trainable_weights(case: Case) -> Problems:
    """fp16 mixed precision with trainable weights that are loaded in 16 bits, outside FSDP and DeepSpeed."""
    training, widths = case.spec.training, case.spec.widths
    if training.mixed_precision != "fp16" or case.spec.layout.strategy.is_sharded:
        return
    if training.has_half_adapters:  # the next two rules name the cause
        return
    # PEFT's trainable copy of a module keeps the model's dtype.
    trains_copies = training.has_adapters and bool(training.lora_modules_to_save)
    if widths.trained == HALF or (trains_copies and widths.frozen == HALF):
        yield Problem(
            "fp16 mixed precision cannot unscale the gradients of 16-bit weights",
            keys=("dtype", "mixed_precision", "strategy"),
            fix="Load the weights as float32.",
        )


@job_rule("error")
def fp16_qlora_in_old_trl(case: Case) -> Problems:
    """Before TRL 1.20, QLoRA's adapters are made bf16 even under fp16, which then fails outside DeepSpeed."""
    training = case.spec.training
    is_scaled_by_torch = training.mixed_precision == "fp16" and not case.spec.layout.strategy.uses_deepspeed
    if is_scaled_by_torch and training.has_half_adapters and training.adapter_dtype is None:
        yield Problem(
            f"TRL {training.versions['trl']} makes QLoRA's adapters bf16, whose gradients fp16 cannot unscale",
            keys=("mixed_precision", "mode"),
            fix="Upgrade to TRL 1.20 or later.",
            flag_fix="Run `pip install -U trl`, for release 1.20 or later.",
            is_refused=True,
        )


@caveat
def fp16_with_half_adapters(case: Case) -> Problems:
    """16-bit adapters under fp16 mixed precision, outside DeepSpeed."""
    spec = case.spec
    is_scaled_by_torch = spec.training.mixed_precision == "fp16" and not spec.layout.strategy.uses_deepspeed
    if is_scaled_by_torch and spec.training.adapter_dtype is not None and spec.training.has_half_adapters:
        yield Problem(
            "fp16 mixed precision cannot unscale the gradients of 16-bit adapters",
            flag_fix="Keep the adapters in fp32, or use --mixed-precision bf16 or no.",
            is_refused=True,
        )


@job_rule("warning")
def deepspeed_widens_weights(case: Case) -> Problems:
    """16-bit weights under DeepSpeed with neither bf16 nor fp16 turned on."""
    training, layout = case.spec.training, case.spec.layout
    if layout.strategy.uses_deepspeed and not training.is_mixed and layout.dtype != "fp32":
        yield Problem(
            "without mixed precision DeepSpeed makes 16-bit weights or their gradients fp32",
            keys=("dtype", "mixed_precision", "strategy"),
            fix="Turn bf16 on.",
        )


@job_rule("error")
def qlora_integer_storage(case: Case) -> Problems:
    """Quantised weights stored as integers, which FSDP1 refuses and FSDP2 and ZeRO-3 leave whole."""
    layout = case.spec.layout
    if layout.strategy.shards_weights and case.spec.training.quant == "int8":
        yield Problem(
            "int8 weights are integers, which cannot be sharded",
            keys=("quant", "strategy"),
            fix="Use 4 bits.",
            severity=None if layout.uses_fsdp1 else "warning",
        )


@job_rule("error")
def quantised_checkpoint_cannot_shard(case: Case) -> Problems:
    """A checkpoint that is already 4-bit keeps its own storage dtype, which sharding leaves whole or destroys."""
    spec, strategy = case.spec, case.spec.layout.strategy
    stored = case.shape.quantization if case.shape else None
    if stored is None or stored.method not in FOUR_BIT_QUANTS:
        return
    if stored.storage is None and strategy.shards_weights:
        what = f"this checkpoint's 4-bit weights are stored as integers, which {strategy.name} cannot shard"
    elif stored.storage not in (None, spec.quant_storage) and strategy.is_sharded:
        what = f"this checkpoint's 4-bit weights are stored as {stored.storage}, and {strategy.name} would cast them"
    else:
        return
    fix = "Name the 16-bit checkpoint, which is quantised as it loads, or use DDP."
    yield Problem(what, keys=("strategy",), fix=fix, flag_fix=fix, is_refused=True)


@job_rule("warning")
def quantised_buffers_not_sharded(case: Case) -> Problems:
    """GPTQ and AWQ layers keep their weights in buffers, which FSDP and ZeRO-3 leave whole."""
    quant = case.spec.training.quant
    if case.spec.layout.strategy.shards_weights and quant in CALIBRATED_QUANTS:
        yield Problem(
            f"stock {quant} layers keep their weights in buffers, which are not sharded unless "
            "the script makes them parameters",
            keys=("strategy", "quant"),
            fix="Use DDP, or quantise a 16-bit checkpoint with bitsandbytes.",
        )


@job_rule("warning")
def fsdp1_adapters_in_own_loop(case: Case) -> Problems:
    """Adapters under FSDP1 in a hand-written loop, which does not set PEFT's wrap policy by itself."""
    training = case.spec.training
    if case.spec.layout.uses_fsdp1 and training.has_adapters and training.is_own_loop:
        yield Problem(
            "FSDP1 needs PEFT's wrap policy for adapters, which only the Trainer sets by itself",
            keys=("strategy", "mode", "trainer"),
            fix="Use FSDP2, or set PEFT's fsdp_auto_wrap_policy in the script.",
        )


@job_rule("error")
def fsdp_mixed_dtypes(case: Case) -> Problems:
    """4-bit storage of a dtype that FSDP1 cannot flatten with the other weights, or that FSDP2 or DeepSpeed casts."""
    training = case.spec.training
    if case.spec.layout.uses_fsdp1 and training.is_quantised and training.kbit_upcast:
        yield Problem(
            "FSDP1 cannot flatten fp32 norms together with 4-bit weights",
            keys=("strategy", "kbit_upcast"),
            fix="Leave out the call of prepare_model_for_kbit_training, which makes the norms fp32.",
        )


@job_rule("error")
def fsdp1_qlora_needs_autocast(case: Case) -> Problems:
    """QLoRA over 16-bit weights under FSDP1, with no mixed precision."""
    training, layout = case.spec.training, case.spec.layout
    has_fp32_adapters = training.quant in FOUR_BIT_QUANTS and not training.has_half_adapters
    if layout.uses_fsdp1 and has_fp32_adapters and not training.is_mixed and layout.dtype != "fp32":
        yield Problem(
            "the Trainer has FSDP1 gather fp32 adapters in 16 bits, and nothing casts their inputs",
            keys=("mixed_precision", "strategy"),
            fix="Turn bf16 or fp16 on, or use FSDP2.",
        )


@job_rule("error")
def peft_zero3_checkpoint_mode(case: Case) -> Problems:
    """Before DeepSpeed 0.19.3, adapters under ZeRO-3 need reentrant checkpointing."""
    training, layout = case.spec.training, case.spec.layout
    is_affected = layout.strategy.partitions_on_load and training.has_adapters and not layout.reentrant
    if is_affected and not training.has("zero3_non_reentrant_lora"):
        yield Problem(
            "this DeepSpeed release fails on adapters with non-reentrant checkpointing",
            keys=("activation_checkpointing", "reentrant", "strategy", "mode"),
            fix="Upgrade DeepSpeed, or set use_reentrant to true.",
        )


OBSTACLES = (*REFORMULATION_OBSTACLES, *GENERATION_OBSTACLES, *rules_in(globals()))


def obstacle(spec: Spec, shape: ModelShape | None) -> Problem | None:
    """The worst thing that stands in the way of a job, if anything does."""
    case = Case(spec, shape=shape)
    problems = [problem for rule in OBSTACLES for problem in rule.find(case)]
    return max(problems, key=lambda problem: problem.is_refused, default=None)
