"""torch's ring attention: what its loops hold, beside what one call of the attention kernel saves and returns.

Keys and values travel from rank to rank, one shard at a time (`cp_comm_strategy: alltoall`), or are all
gathered first (`allgather`). Each rank has an early and a late chunk of the sequence. A shard from an earlier rank
shows half its keys to all the queries, and one from a later rank shows all its keys to half of them. The first
and the last rank are the two extremes.
"""

from functools import lru_cache
from typing import NamedTuple

from ckptlaunch.estimate.replay.tape import Storage, Tape, hold
from ckptlaunch.spec.widths import SINGLE

_UNLIKE_TURNS = 4  # a ring's first, its second, its last, and any between them


class Ring(NamedTuple):
    """One layer's attention on one rank."""

    queries: int  # elements
    keys_and_values: int  # likewise
    width: int
    ranks: int
    gathers: bool = False  # all the shards arrive at once

    @property
    def shard_bytes(self) -> int:
        return self.keys_and_values * self.width

    @property
    def sent_in_forward(self) -> int:
        return (self.ranks - 1) * self.shard_bytes

    @property
    def sent_in_backward(self) -> int:
        """The keys and values again, and their fp32 gradients, which go all the way round."""
        return self.sent_in_forward + self.ranks * self.keys_and_values * SINGLE


class RingCost(NamedTuple):
    peak: int  # bytes, with the results: the output, or the three gradients
    written: int  # bytes, over all its turns
    kernels: int


@lru_cache(maxsize=256)
def ring_forward(ring: Ring, being_sent: int = 0) -> RingCost:
    """`being_sent` is what NCCL holds of a shard until it has gone, which no trace can see."""
    cost = _of_fullest_rank([_forward(ring, is_last_rank=is_last) for is_last in (False, True)], ring)
    return cost._replace(peak=cost.peak + being_sent)


@lru_cache(maxsize=256)
def ring_backward(ring: Ring, kernel_scratch: int = 0) -> RingCost:
    """`kernel_scratch` is what the kernel's backward takes inside one call on a whole shard."""
    tapes = [_backward(ring, kernel_scratch, is_last_rank=is_last) for is_last in (False, True)]
    return _of_fullest_rank(tapes, ring)


def _of_fullest_rank(tapes: list[Tape], ring: Ring) -> RingCost:
    return RingCost(
        peak=max(tape.peak for tape in tapes),
        written=max(tape.written for tape in tapes) * ring.ranks // _turns(ring),
        kernels=max(tape.kernels for tape in tapes) * ring.ranks // _turns(ring),
    )


def _turns(ring: Ring) -> int:
    return min(ring.ranks, _UNLIKE_TURNS)


def _exchange(tape: Tape, ring: Ring, held: dict[str, Storage]) -> None:
    """Joins the keys and values to send them, and makes the buffer into which others arrive."""
    held["sent"] = tape.allocate(ring.shard_bytes)
    if not ring.gathers:
        held["arriving"] = tape.allocate(ring.shard_bytes)
    elif "arriving" not in held:
        held["arriving"] = tape.allocate(ring.ranks * ring.shard_bytes)


def _forward(ring: Ring, *, is_last_rank: bool) -> Tape:
    tape = Tape()
    shard_bytes = ring.shard_bytes
    held = {"shard": tape.allocate(shard_bytes)}  # the rank's own, made contiguous
    for turn in range(_turns(ring)):
        held["last shard"] = held["shard"]
        if turn > 0:
            held["shard"] = held["arriving"]
        if turn < _turns(ring) - 1:
            _exchange(tape, ring, held)
            del held["sent"]
        del held["last shard"]

        queries = ring.queries if turn == 0 or is_last_rank else ring.queries // 2
        held["output"] = tape.allocate(queries * ring.width)
        in_fp32 = held["output"] if ring.width == SINGLE else tape.allocate(queries * SINGLE)
        held["merged"] = in_fp32 if turn == 0 else _merged(tape, queries, ring.queries)
        del in_fp32
    if ring.width != SINGLE:
        tape.allocate(ring.queries * ring.width)
    return tape


def _merged(tape: Tape, queries: int, all_queries: int) -> Storage:
    """`merged - sigmoid(...) * (merged - output)`, which is then joined to any rows that it leaves out."""
    with hold(tape.allocate(queries * SINGLE)):
        weighted = tape.allocate(queries * SINGLE)
    with hold(weighted):
        updated = tape.allocate(queries * SINGLE)
    del weighted
    return updated if queries == all_queries else tape.allocate(all_queries * SINGLE)


def _backward(ring: Ring, kernel_scratch: int, *, is_last_rank: bool) -> Tape:
    tape = Tape()
    shard_bytes = ring.shard_bytes
    gradient_bytes = ring.keys_and_values * SINGLE
    held = {
        "query gradient": tape.allocate(ring.queries * SINGLE),
        "shard gradient": tape.allocate(gradient_bytes),
        "shard": tape.allocate(shard_bytes),
    }
    for turn in range(_turns(ring)):
        held["last shard"] = held["shard"]
        if turn > 0:
            held["shard"] = held["arriving"]
        if turn < _turns(ring) - 1:
            _exchange(tape, ring, held)
        del held["last shard"]

        halves_keys = turn > 0 and is_last_rank
        halves_queries = turn > 0 and not is_last_rank
        queries = ring.queries // 2 if halves_queries else ring.queries
        keys_and_values = ring.keys_and_values // 2 if halves_keys else ring.keys_and_values
        with hold(tape.allocate(kernel_scratch * queries // ring.queries)):
            held["this turn's gradients"] = tape.allocate((queries + keys_and_values) * ring.width)

        if turn > 0:
            held["shard gradient"] = held["arriving gradient"]
            del held["sent gradient"]
        if halves_keys:  # the updated half is joined to the other
            held["shard gradient"] = tape.allocate(gradient_bytes)
        held["sent gradient"] = tape.allocate(gradient_bytes)
        held["arriving gradient"] = tape.allocate(gradient_bytes)
        if halves_queries:
            held["query gradient"] = tape.allocate(ring.queries * SINGLE)
    if ring.width != SINGLE:
        held["query gradient"] = tape.allocate(ring.queries * ring.width)
        tape.allocate(shard_bytes)
    return tape
