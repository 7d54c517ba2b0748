"""What runs between the passes that train: generation, and passes without gradients."""

from ckptlaunch.estimate import generation
from ckptlaunch.estimate.frozen_models import Timing
from ckptlaunch.estimate.holdings import FrozenHoldings, Holdings
from ckptlaunch.estimate.moment import Moment, moment_of
from ckptlaunch.estimate.strategies import footprint_of
from ckptlaunch.estimate.strategies.footprint import Inference
from ckptlaunch.estimate.weights import weights_of
from ckptlaunch.spec import Spec
from ckptlaunch.spec.widths import SINGLE

_MERGING_COPIES = 3  # for vLLM: the unpacked weight, its adapter's product, and their sum


def running(rank: Holdings, timing: Timing) -> list[FrozenHoldings]:
    return [frozen for frozen in rank.frozen if frozen.model.timing is timing]


def fullest_without_gradients(rank: Holdings, frozen: FrozenHoldings) -> tuple[int, int]:
    """The gathered weights, and the pass's own tensors, when the two together are most."""
    spec = rank.spec
    has_generated = spec.training.generates and spec.training.vllm == "none"
    if frozen.model.has_own_weights:
        left = rank.footprint.gathered.left if has_generated else 0
        gathered = frozen.footprint.gathered.beside(Inference.throughout(left))
    elif has_generated and spec.gathers_whole_to_generate:  # after which ZeRO-3 learns its order anew
        gathered = footprint_of(rank.settings._replace(zero3_loses_its_trace=True)).gathered.first_pass
    else:
        gathered = (
            rank.footprint.gathered.later_passes if has_generated else rank.footprint.gathered.first_pass
        )
    tensors = frozen.tensors.beside(_logits_of_the_last_pass(spec, frozen))
    return max(zip(gathered, tensors, strict=True), key=sum)


def _logits_of_the_last_pass(spec: Spec, frozen: FrozenHoldings) -> Inference:
    """Before its fused head, TRL's loop kept one micro-batch's logits until the next one's were made."""
    workload = frozen.model.workload
    if workload.loss != "selective" or spec.generated_per_rank <= spec.layout.micro_batch:
        return Inference()
    widths = workload.recipe.widths
    width = SINGLE if widths.autocast else widths.weights
    logits = workload.batch * workload.completion * workload.recipe.shape.vocab * width
    return Inference.throughout(logits)


def _between_passes(rank: Holdings, *, buffers: int = 0, working: int = 0, cache: int = 0) -> Moment:
    """A moment before a pass that trains. If that is not its step's first, the earlier ones' gradients wait."""
    spec = rank.spec
    starts_a_step = spec.training.generates and spec.trained_per_generation % spec.samples_per_rank == 0
    are_among_idle = spec.layout.strategy.uses_deepspeed and spec.layout.strategy.shards_gradients
    gradients = 0
    if not (starts_a_step or are_among_idle):
        gradients = max(one_pass.forward.gradients[0] for one_pass in rank.footprint.passes)
    buffers += rank.footprint.idle
    return moment_of(rank, gradients=gradients, buffers=buffers, working=working, cache=cache)


def generating(rank: Holdings, rows: int) -> Moment:
    spec, gathered = rank.spec, rank.footprint.gathered
    if spec.training.vllm != "none":
        return _sending_weights(rank)
    in_prefill = gathered.first_pass if spec.eval_batch else gathered.after_backward
    in_passes = [in_prefill, gathered.later_passes]
    if spec.gathers_whole_to_generate:
        in_passes = [Inference.throughout(gathered.whole_model)] * 2
    elif spec.training.has_adapters:  # PEFT calls the inner model
        between_blocks = max(gathered.later_passes.between_blocks, gathered.round_the_root)
        in_passes[1] = gathered.later_passes._replace(between_blocks=between_blocks)
    passes = generation.fullest_passes(generation.generation_of(spec, rank.workload, rows))
    return max(
        _between_passes(rank, buffers=buffers, working=working, cache=held.cache)
        for weights, held in zip(in_passes, passes, strict=True)
        for buffers, working in zip(weights, held.working, strict=True)
    )


def _sending_weights(rank: Holdings) -> Moment:
    """vLLM generates within its own share. The rank only sends it the weights, one at a time."""
    layout, gathered = rank.spec.layout, rank.footprint.gathered
    if not rank.spec.training.has_adapters:
        return _between_passes(rank, buffers=gathered.one_weight)
    is_whole = layout.strategy.partitions_on_load or layout.uses_fsdp1
    merging = _MERGING_COPIES * weights_of(rank.workload.recipe).largest_in_a_block * SINGLE
    return _between_passes(
        rank, buffers=gathered.whole_model if is_whole else gathered.one_weight, working=merging
    )


def generation_phase(rank: Holdings) -> Moment:
    return generating(rank, rank.spec.generated_per_rank)


def passes_without_gradients(rank: Holdings, timing: Timing) -> list[Moment]:
    fullest = (fullest_without_gradients(rank, frozen) for frozen in running(rank, timing))
    return [_between_passes(rank, buffers=gathered, working=working) for gathered, working in fullest]


def log_probabilities(rank: Holdings) -> Moment:
    """The old policy's and the reference's, of what has just been generated."""
    return max(passes_without_gradients(rank, Timing.AFTER_GENERATION))


def rewards(rank: Holdings) -> Moment:
    return max(passes_without_gradients(rank, Timing.FOR_REWARDS))
