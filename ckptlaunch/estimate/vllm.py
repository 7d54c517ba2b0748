"""What vLLM takes of a card, and what that holds. The rules are from TRL's and vLLM's source, and are unmeasured.

vLLM is given a share of the card's whole memory. It puts its own 16-bit copy of the weights there, tries one
pass to see how much that needs, and makes all the rest of the share its cache.
"""

import math
from typing import NamedTuple

from ckptlaunch.common.units import GIB
from ckptlaunch.estimate.cached_state import cache_bytes
from ckptlaunch.estimate.replay.ops import INT64
from ckptlaunch.models.block_parts import Block, OpaqueBlock
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.spec import Spec
from ckptlaunch.spec.widths import HALF, SINGLE

LARGEST_SHARE = 0.9  # vLLM's own default, for a card that it has to itself
# Its CUDA graphs and its own communicators lie outside the share, and stay while it sleeps.
# vLLM's documentation gives 1 to 3 GiB for the graphs.
OUTSIDE_THE_SHARE = 2 * GIB
_TOKENS_PER_PASS = 4096  # TRL's `max_num_batched_tokens`
_STREAM_COPIES = 4  # the residual, its norm, a branch's output and their sum
_SAMPLING = 4 * SINGLE + INT64  # for each logit: it, its log-probability, a sorted copy, indices and a sum
_SHARE_STEPS = 100  # a share is a whole percentage


class Engine(NamedTuple):
    """One card's part of one copy of vLLM."""

    capacity: int
    weights: int
    working: int
    per_sequence: int  # of the cache, at the job's full length
    rows: int  # the sequences that it is given at once

    def sequences(self, share: float) -> int:
        """How many sequences of full length the cache holds."""
        cache = int(share * self.capacity) - self.weights - self.working
        return max(cache // max(self.per_sequence, 1), 0)

    def share_for(self, sequences: int) -> float:
        needed = self.weights + self.working + sequences * self.per_sequence
        return math.ceil(needed / self.capacity * _SHARE_STEPS) / _SHARE_STEPS


def engine_of(spec: Spec, shape: ModelShape) -> Engine:
    training = spec.training
    cards = spec.layout.vllm_tensor_parallel or 1
    rows = spec.generated_per_rank * cards if training.colocates_vllm else spec.generation_batch or 0
    # Each card keeps at least one whole head of the keys and values.
    fewest_heads = min((attention.heads.keys for attention in shape.attentions), default=1)
    widest = max(map(_widest_output, shape.kinds)) // cards
    one_pass = _TOKENS_PER_PASS * (_STREAM_COPIES * shape.hidden + widest) * HALF
    return Engine(
        capacity=spec.machine.gpu_memory,
        weights=shape.parameters * HALF // cards,
        working=one_pass + rows * shape.vocab * _SAMPLING,
        per_sequence=cache_bytes(shape, training.seq_len, HALF) // min(cards, fewest_heads),
        rows=rows,
    )


def _widest_output(block: Block | OpaqueBlock) -> int:
    """For each token, the gate, the up projection and their product."""
    dense = max((linear.outputs for linear in block.linears), default=0)
    routed = block.experts.active * (block.experts.width + block.experts.hidden) if block.experts else 0
    return 3 * max(dense, routed)


def splits_heads(shape: ModelShape, cards: int) -> bool:
    """Whether vLLM can divide the model's attention between so many cards."""
    return all(attention.heads.queries % cards == 0 for attention in shape.attentions)


def largest_share_of(size: int, capacity: int) -> float:
    """The largest share of a card that is within so many bytes."""
    return min(math.floor(size / capacity * _SHARE_STEPS) / _SHARE_STEPS, LARGEST_SHARE)


def starts(spec: Spec, shape: ModelShape) -> bool:
    """False where the job has a vLLM that would refuse to start."""
    if not spec.training.generates or spec.training.vllm == "none":
        return True
    return engine_of(spec, shape).sequences(spec.layout.vllm_memory or LARGEST_SHARE) > 0


def longest_sequence(spec: Spec, shape: ModelShape) -> int:
    """The limit to give vLLM, which does not start unless its cache holds one sequence of that length.

    It is as far above the job's length as half the cache allows, so that an unforeseen prompt is not refused.
    """
    sequences = engine_of(spec, shape).sequences(spec.layout.vllm_memory or LARGEST_SHARE)
    length = spec.training.seq_len * max(sequences // 2, 1)
    return min(length, shape.max_positions or spec.training.seq_len)


def is_awake_in(phase: str, spec: Spec) -> bool:
    """It takes its whole share when it starts, even if it then sleeps."""
    return phase in ("load", "generation", "evaluation") or not spec.layout.vllm_sleep


def reserved_in(phase: str, spec: Spec) -> int:
    """What a colocated vLLM holds of each card in a phase."""
    if not spec.training.colocates_vllm:
        return 0
    share = int((spec.layout.vllm_memory or 0) * spec.machine.gpu_memory)
    return OUTSIDE_THE_SHARE + (share if is_awake_in(phase, spec) else 0)
