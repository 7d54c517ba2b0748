"""The part of a Spec that a strategy's formula reads, and the sizes that all formulas work out from it."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from ckptlaunch.estimate import margin
from ckptlaunch.estimate.dequantising_cost import dequantising_bytes, is_dequantised
from ckptlaunch.estimate.recipe import Recipe
from ckptlaunch.estimate.weights import Weights, weights_of
from ckptlaunch.job.choices import Dtype
from ckptlaunch.job.strategies import Strategy
from ckptlaunch.job.tasks import ReferencePass
from ckptlaunch.libraries.optimizers import Optimizer, find_optimizer
from ckptlaunch.libraries.zero_settings import ZeroSettings, zero_settings
from ckptlaunch.spec import Spec
from ckptlaunch.spec.widths import SINGLE, WIDTHS

_UNLIKE_PASSES = 3  # a step's first, its last, and any between them


class StrategySettings(NamedTuple):
    """The batch's size and checkpointing are left out, so one footprint serves much of a search."""

    recipe: Recipe
    strategy: Strategy
    shards: int  # ranks that one copy of the model is divided over
    replicas: int  # such copies
    local_ranks: int  # on one node

    without_gradient: int  # trainable elements that no batch reaches; they have no moments either
    optimizer: Optimizer
    fp32_embedding_moments: bool  # though the optimizer's other moments are 8-bit
    passes: int  # of a step: 1, 2, or 3 for any more
    sync_each_batch: bool
    reduce_width: int  # that gradients travel in
    optimizer_on_host: bool
    weights_on_host: bool

    on_cpu: bool
    loaded_dtype: Dtype
    loads_on_host: bool  # a quantised model that one card cannot hold whole
    shares_loaded_weights: bool  # among the ranks of a node, which only `run` can arrange
    quantises_on_card: bool  # though it loads on the host; likewise
    cast_by_engine: bool  # DeepSpeed turns the loaded weights into the mixed precision
    fsdp_zeroes_other_ranks: bool  # transformers replaces what they loaded
    fsdp2_upcasts_on_one_rank: bool
    zero_flattens_on_host: bool  # stages 1 and 2 join the trained weights into one buffer
    zero3_reads_on_one_rank: bool
    zero3_loses_its_trace: bool  # the trained model runs passes without gradients between those with them
    saves_shards: bool  # each rank writes and reads its own part of a checkpoint

    ddp_bucket_view: bool
    fsdp_version: int
    fsdp2_splits_root: bool  # accelerate wraps the embeddings and the head apart; a script may not
    zero: ZeroSettings | None

    @property
    def loaded_width(self) -> int:
        return WIDTHS[self.loaded_dtype]

    @property
    def escapes_zero_init(self) -> bool:
        """Whether the model loads whole even under ZeRO-3, as any does that has a quantisation config."""
        return self.recipe.quant is not None or is_dequantised(self.recipe)

    def pinned(self, size: int) -> int:
        """The host memory that an offloaded tensor takes. Without a GPU nothing is pinned."""
        return size if self.on_cpu else margin.pinned_size(size)


def settings_for(spec: Spec, recipe: Recipe, *, under_run: bool = True) -> StrategySettings:
    training = spec.training
    layout = spec.layout
    zero = None
    if layout.strategy.uses_deepspeed:
        zero = zero_settings(spec.overrides.deepspeed, recipe.shape.hidden)
    shares = under_run and spec.shares_loaded_weights
    asks_one_rank_to_load = training.uses_accelerate and not training.is_quantised and not shares
    return StrategySettings(
        recipe=recipe,
        strategy=layout.strategy,
        shards=spec.mesh.ranks_per_copy,
        replicas=spec.mesh.replicate,
        local_ranks=spec.machine.gpus_per_node,
        without_gradient=_without_gradient(spec, recipe),
        optimizer=find_optimizer(training.optimizer),
        fp32_embedding_moments=_has_fp32_embedding_moments(spec),
        passes=min(spec.grad_accum, _UNLIKE_PASSES),
        sync_each_batch=layout.sync_each_batch,
        reduce_width=_reduce_width(spec, recipe),
        optimizer_on_host=layout.optimizer_on_host,
        weights_on_host=layout.weights_on_host,
        on_cpu=spec.machine.on_cpu,
        loaded_dtype=layout.dtype,
        loads_on_host=_loads_on_host(spec, recipe),
        shares_loaded_weights=shares,
        quantises_on_card=under_run and training.uses_accelerate and not spec.machine.on_cpu,
        cast_by_engine=zero is not None and training.mixed_precision not in ("no", layout.dtype),
        fsdp_zeroes_other_ranks=asks_one_rank_to_load and not training.has("fsdp_keeps_loaded_weights"),
        fsdp2_upcasts_on_one_rank=training.uses_accelerate and training.has("fsdp2_upcasts_on_one_rank"),
        zero_flattens_on_host=_zero_flattens_on_host(spec, recipe),
        zero3_reads_on_one_rank=training.has("zero3_reads_on_one_rank"),
        zero3_loses_its_trace=layout.strategy.partitions_on_load and _loses_its_trace(spec),
        saves_shards=layout.checkpoint_format == "sharded",
        ddp_bucket_view=layout.ddp_bucket_view,
        fsdp_version=layout.fsdp_version,
        fsdp2_splits_root=training.uses_accelerate and training.has("fsdp2_splits_root"),
        zero=zero,
    )


def _has_fp32_embedding_moments(spec: Spec) -> bool:
    """A Trainer asks bitsandbytes for them, by the weight. Under ZeRO the optimizer sees only flat partitions."""
    training = spec.training
    if training.is_own_loop or spec.layout.strategy.uses_deepspeed:
        return False
    return find_optimizer(training.optimizer).library == "bitsandbytes" and training.has(
        "fp32_embedding_moments"
    )


def _zero_flattens_on_host(spec: Spec, recipe: Recipe) -> bool:
    strategy, machine = spec.layout.strategy, spec.machine
    if not strategy.uses_deepspeed or strategy.shards_weights or machine.on_cpu:
        return False
    if not spec.training.has("zero_flattens_on_the_card"):
        return True
    weights = weights_of(recipe)
    flat_buffer = weights.trained * recipe.widths.trained
    return model_bytes(recipe, weights) + flat_buffer + margin.context(machine) > machine.gpu_memory


def _loses_its_trace(spec: Spec) -> bool:
    """Whether no pass that trains ever finds ZeRO-3 knowing the order in which modules run."""
    training = spec.training
    is_its_own_reference = (
        training.has_adapters and training.teacher is None and training.reference == "computed"
    )
    if spec.gathers_whole_to_generate:
        # It records the next pass anew. If that one has no backward, the first that trains throws the record away.
        scores_first = spec.scores_old_policy or is_its_own_reference
        passes_to_learn = 2 if scores_first else 1
        return spec.trained_per_generation <= passes_to_learn * spec.layout.micro_batch
    if training.reference == "precomputed" and training.teacher is None:
        return True  # the engine that TRL wraps it in for that leaves its hooks, which know only a forward
    in_the_loss = training.task.reference_pass is ReferencePass.IN_THE_LOSS
    return training.task.scores_mismatched_pairs or (is_its_own_reference and in_the_loss)


def _without_gradient(spec: Spec, recipe: Recipe) -> int:
    if spec.layout.strategy.uses_deepspeed or spec.layout.uses_fsdp1:
        return 0  # their flat buffers have a place for every trainable weight
    weights = weights_of(recipe)
    return weights.trained_on_nothing + (0 if spec.training.images else weights.trained_on_images)


def _reduce_width(spec: Spec, recipe: Recipe) -> int:
    dtype = spec.layout.reduce_dtype
    if spec.layout.strategy.uses_deepspeed:
        dtype = spec.overrides.deepspeed.get("communication_data_type")
    if isinstance(dtype, str) and dtype in WIDTHS:
        return WIDTHS[dtype]
    return recipe.gradient_width


def _loads_on_host(spec: Spec, recipe: Recipe) -> bool:
    """Whether a quantised model is too large for one card, where it would be whole before it is sharded.

    Only FSDP can take it from the host unit by unit. DeepSpeed's engine moves all of it to the card first.
    """
    if recipe.quant is None or not spec.layout.strategy.uses_fsdp:
        return False
    whole = whole_load_peak(recipe, weights_of(recipe), WIDTHS[spec.layout.dtype])
    machine = spec.machine
    return margin.required(whole, machine) > margin.less_headroom(machine.gpu_memory, machine.headroom)


def stored_bytes(recipe: Recipe, weights: Weights) -> int:
    """The whole model at rest, but for its scales."""
    return weights.stored_bytes(recipe.widths.frozen, recipe.widths.trained)


def model_bytes(recipe: Recipe, weights: Weights) -> int:
    """The whole model at rest."""
    return stored_bytes(recipe, weights) + weights.scales


def whole_load_peak(recipe: Recipe, weights: Weights, loaded_width: int) -> int:
    """The most that an unsharded model holds as it loads. A weight that is to be packed arrives unquantised."""
    arriving = weights.largest * loaded_width if recipe.quant else 0
    arriving += dequantising_bytes(recipe, weights, loaded_width)  # on the card, if the script loads it there
    return model_bytes(recipe, weights) + arriving


def pinned_tensors(settings: StrategySettings, sizes: Iterable[int], width: int) -> int:
    """One rank's shards of tensors of these sizes, each pinned by itself."""
    return sum(settings.pinned(-(-size // settings.shards) * width) for size in sizes)


def pinned_shards(settings: StrategySettings, weights: Weights) -> int:
    """One rank's shards of all the weights, each pinned by itself."""
    widths = settings.recipe.widths
    total = 0
    for unit, count in Counter(weights.units).items():
        trained = pinned_tensors(settings, unit.trainable, widths.trained)
        frozen = pinned_tensors(settings, unit.frozen_tensors, widths.frozen)
        packed = pinned_tensors(settings, unit.packed_tensors, 1)
        total += count * (trained + frozen + packed)
    return total


class OptimizerState(NamedTuple):
    on_gpu: int = 0
    on_host: int = 0


def stepped(settings: StrategySettings, weights: Weights) -> int:
    """The elements that get a gradient."""
    return weights.trained - settings.without_gradient


def whole_moments(settings: StrategySettings, weights: Weights, width: int) -> int:
    """The state of an optimizer that steps all the trainable weights, in this width, before it is sharded."""
    optimizer = settings.optimizer
    if optimizer.factored:
        return weights.factored * SINGLE
    in_fp32 = weights.trained_embeddings if settings.fp32_embedding_moments else 0
    one_moment = in_fp32 * SINGLE + (weights.trained - in_fp32) * (optimizer.moment_bytes or width)
    return int(optimizer.moments * one_moment)


def optimizer_state(settings: StrategySettings, weights: Weights, width: int) -> OptimizerState:
    """One rank's share of the moments of an optimizer that steps weights of this width."""
    in_use = whole_moments(settings, weights, width) * stepped(settings, weights) // max(weights.trained, 1)
    share = in_use // settings.shards
    if settings.optimizer_on_host or settings.optimizer.paged:
        return OptimizerState(on_host=share)
    return OptimizerState(on_gpu=share)


def step_temporaries(settings: StrategySettings, weights: Weights) -> int:
    """What one rank's optimizer allocates while it steps the model's own trained weights."""
    optimizer = settings.optimizer
    width = settings.recipe.widths.trained
    of_all_tensors = optimizer.foreach_temporaries * stepped(settings, weights) * width
    copies_of_one = optimizer.tensor_temporaries
    if optimizer.factored and width < SINGLE:
        copies_of_one += 2  # Adafactor makes fp32 copies of a 16-bit weight and of its gradient
    of_one_tensor = copies_of_one * weights.largest_trained * SINGLE
    return (of_all_tensors + of_one_tensor) // settings.shards


def host_step_width(settings: StrategySettings) -> int:
    """The temporary bytes for each element of the tensor that an offloaded optimizer is stepping.

    On the CPU torch steps one tensor at a time. Unless it is fused, it makes a root and then a quotient of it.
    """
    optimizer = settings.optimizer
    is_fused = not optimizer.foreach_temporaries and not optimizer.tensor_temporaries
    return 0 if is_fused else 2 * SINGLE
