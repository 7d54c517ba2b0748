"""What a script must set by itself, because no file or flag reaches it."""

from collections.abc import Iterator

from ckptlaunch.job.choices import FOUR_BIT_QUANTS
from ckptlaunch.libraries.trainer_table import TORCH_DTYPES, as_arguments
from ckptlaunch.spec import Spec


def script_must_set(spec: Spec, has_tower: bool = False) -> Iterator[str]:
    """The duties of a script that is launched without `ckptlaunch run`."""
    training = spec.training
    if training.kernels == "hub" and not training.has("hub_kernels_by_default"):
        yield "from_pretrained(use_kernels=True)"
    if spec.mesh.context > 1:
        multiple = "" if training.uses_trl else f", to a multiple of {2 * spec.mesh.context} tokens"
        yield f"one sample in a row, padded on the right{multiple}: ring attention has no mask"
    if has_tower and not training.train_vision:
        yield "no adapters on the vision tower" if training.has_adapters else "a frozen vision tower"
        yield "the tower under torch.no_grad(), since checkpointing makes its input require a gradient"
    if training.has_adapters and training.adapter_dtype:
        yield f"adapters cast to torch.{TORCH_DTYPES[training.adapter_dtype]}"
    if spec.layout.checkpoint_format == "sharded" and not training.is_own_loop:
        yield "a checkpoint at the last step, for `accelerate merge-weights`, as save_model() writes no weights"
    if training.uses_trl:
        return
    if training.labels:
        yield f"from_pretrained(num_labels={training.labels})"
    if training.uses_flash_attention:
        (name,) = as_arguments(attention=training.attention).values()
        yield f'from_pretrained(attn_implementation="{name}")'
    if training.compile and training.is_own_loop:
        yield "torch.compile of each block"
    if training.is_own_loop:
        yield from loop_must_set(spec)
        if spec.layout.strategy.shards_weights and training.uses_accelerate:
            yield "saving through accelerator.get_state_dict(model) on every rank, which gathers the shards"
        yield f"activation checkpointing: {spec.layout.activation_checkpointing}, non-reentrant"
    dtype = TORCH_DTYPES[spec.layout.dtype]
    yield f"from_pretrained(dtype=torch.{dtype}), and samples of at most {training.seq_len} tokens"
    if training.has_adapters:
        kind = "DoRA" if training.lora_dora else "LoRA"
        yield f"{kind} of rank {training.lora_rank} on {', '.join(training.lora_targets)}"
    if training.quant in FOUR_BIT_QUANTS:
        storage = TORCH_DTYPES[spec.quant_storage]
        yield f"{training.quant} weights with bnb_4bit_quant_storage=torch.{storage}, or they are not sharded"


def loop_must_set(spec: Spec) -> Iterator[str]:
    """The duties that stay with a hand-written loop, even under `ckptlaunch run`."""
    training, layout = spec.training, spec.layout
    yield (
        f"a batch of {layout.micro_batch} on each rank, {spec.grad_accum} pass(es) in each step, "
        f"and the optimizer {training.optimizer}"
    )
    if layout.loss == "fused":
        yield "a fused loss, such as Liger's"
    if spec.mesh.context > 1:
        yield "accelerator.maybe_context_parallel around each forward and backward pass"
    if training.kernels == "liger":
        yield "Liger's layers"
    if not training.uses_accelerate:
        yield f"the strategy {layout.strategy.name}"
        return
    if layout.strategy.shards_weights:
        yield "one accelerator.prepare for the model and its optimizer, and each call of the model on every rank"
    if layout.strategy.uses_deepspeed:
        yield "accelerator.backward, with any accumulation through accelerator.accumulate"
        clipping = spec.overrides.deepspeed.get("gradient_clipping", "off")
        yield (
            f"clipping through the job's deepspeed.gradient_clipping (now {clipping}), as DeepSpeed ignores the loop's"
        )
