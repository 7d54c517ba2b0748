"""transformers' `generate`: one prefill over all of a rank's prompts, and then one pass for each new token."""

from typing import NamedTuple

from ckptlaunch.estimate.activations import inference_of, work_of
from ckptlaunch.estimate.cached_state import cache_bytes, positions_kept
from ckptlaunch.estimate.profile import Work
from ckptlaunch.estimate.replay.ops import BOOL, INT64
from ckptlaunch.estimate.strategies.footprint import Inference
from ckptlaunch.estimate.workload import Workload
from ckptlaunch.models.block_parts import SelfAttention
from ckptlaunch.spec import Spec
from ckptlaunch.spec.widths import HALF, SINGLE

# Bytes for each entry of a row's vocabulary, while its next token is drawn.
_LEFT_BY_THE_LAST_DRAW = 2 * SINGLE  # its fp32 logits and its probabilities
_NOISE = SINGLE  # inside `multinomial`
# A job does not say whether it filters, so top-p is allowed for, which needs the most: the tempered scores,
# their sorted copy with its indices, the probabilities and their running sum.
_TOP_P = 4 * SINGLE + INT64
_TABLES_OF_TOKENS = 3  # the ids, their mask and their positions


class Generation(NamedTuple):
    """One call of `generate`."""

    prefill: Workload  # its batch is all the rows, and its length the prompt's
    completion: int
    repeats_keys: bool  # and values, for each query head, whenever it attends to its cache

    @property
    def rows(self) -> int:
        return self.prefill.batch

    def cache(self, length: int, *, slides: bool = True) -> int:
        """The cache has the width of the rotary tables, which is the weights' even under autocast."""
        recipe = self.prefill.recipe
        return self.rows * cache_bytes(recipe.shape, length, recipe.stream_width, slides=slides)


class Held(NamedTuple):
    """The tensors of generation in one of its passes."""

    cache: int
    working: Inference


def generation_of(spec: Spec, trained: Workload, rows: int) -> Generation:
    recipe = trained.recipe
    if spec.training.has_adapters:  # PEFT calls the inner model, and accelerate's autocast is on the outer
        recipe = recipe._replace(widths=recipe.widths._replace(autocast=False))
    prefill = trained.with_batch(rows)._replace(
        recipe=recipe,
        length=trained.length - trained.completion,
        loss="hidden",
        completion=0,
        keep_logits=False,
        compiled=False,
    )
    packs_queries = trained.attention == "sdpa" and spec.training.has("sdpa_packs_one_query")
    return Generation(prefill, trained.completion, repeats_keys=not packs_queries)


def fullest_passes(generation: Generation) -> tuple[Held, Held]:
    """The prefill, and the pass for the last token."""
    prefill = generation.prefill
    length = prefill.length + generation.completion
    # Until the first new token, a layer with a window holds a view of the whole prompt's keys and values.
    in_prefill = Held(generation.cache(prefill.length, slides=False), inference_of(prefill))
    return in_prefill, Held(generation.cache(length), _decoding(generation, length))


def _decoding(generation: Generation, length: int) -> Inference:
    workload = generation.prefill
    shape, widths = workload.recipe.shape, workload.recipe.widths
    in_attention = max((_reading_the_cache(generation, each, length) for each in shape.attentions), default=0)

    logits = SINGLE if widths.autocast else widths.weights  # accelerate widens what autocast gives
    scratch = _NOISE + _TOP_P if workload.kernel_scratch else 0
    drawing = generation.rows * shape.vocab * (logits + SINGLE + scratch)
    cast_head = shape.vocab * shape.hidden * HALF if widths.autocast and widths.weights == SINGLE else 0

    tokens = generation.rows * length * _TABLES_OF_TOKENS * INT64
    left_over = generation.rows * shape.vocab * _LEFT_BY_THE_LAST_DRAW
    one_token_each = inference_of(_one_token_each(generation))
    own = Inference(
        between_blocks=one_token_each.between_blocks,
        in_blocks=max(one_token_each.in_blocks, one_token_each.between_blocks + in_attention),
        at_head=max(drawing, one_token_each.at_head + cast_head + generation.rows * shape.vocab * logits),
    )
    return own.beside(Inference.throughout(tokens + left_over))


def _one_token_each(generation: Generation) -> Workload:
    """Outside attention, a token for each row is like one row of so many tokens."""
    return generation.prefill._replace(batch=1, length=generation.rows, images=0, padded=False)


def _reading_the_cache(generation: Generation, attention: SelfAttention, length: int) -> int:
    """The copies that one layer makes of its keys and values, in order to attend to them."""
    workload = generation.prefill
    heads, width = attention.heads, workload.recipe.stream_width
    positions = workload.batch * positions_kept(attention, length)
    appending = positions * heads.keys * heads.size * width  # `cat` makes the keys anew, and then the values
    per_head = positions * (heads.size + heads.value_size)
    if workload.attention == "flash":
        cast = per_head * heads.keys * HALF if width == SINGLE else 0
        return max(appending, cast + per_head * heads.keys * HALF)  # the latter without its padding
    heads_read = heads.queries if generation.repeats_keys else heads.keys
    repeated = per_head * heads_read * width if 1 < heads.keys < heads_read else 0
    cast = per_head * heads_read * HALF if workload.recipe.widths.autocast and width == SINGLE else 0
    return max(appending, repeated + cast + positions * (BOOL + width))


def prefill_work(generation: Generation) -> Work:
    return work_of(generation.prefill, 0, training=False)


def decoding_work(generation: Generation) -> Work:
    """Making one token for every row, halfway through the completion. Reading the weights is not in it."""
    prefill = generation.prefill
    work = work_of(_one_token_each(generation)._replace(loss="none"), 0, training=False)
    length = prefill.length + generation.completion // 2
    shape = prefill.recipe.shape
    copies = sum(
        layers * _reading_the_cache(generation, attention, length)
        for block, layers in shape.layers_of_kind.items()
        for attention in block.attentions
    )
    return work._replace(
        bytes_written=work.bytes_written + generation.cache(length) + copies,
        half_attention_flops=0,  # the rows do not attend to each other, and reading the cache outweighs it
        single_attention_flops=0,
        weight_bytes_read=0,
    )
