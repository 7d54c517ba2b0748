"""One GPU, and DDP: every rank holds all weights, gradients and optimizer state."""

from operator import add

from ckptlaunch.estimate.strategies.footprint import (
    Footprint,
    Held,
    Pass,
    Setup,
    Traffic,
    finished_after,
    quantising_peak,
    state_bytes,
    step_temporaries,
)
from ckptlaunch.estimate.weights import Weights

_BROADCAST_BUFFERS = 2 * 250 * 2**20  # DDP copies rank 0's weights out through two buckets of 250 MiB
_BUCKET = 25 * 2**20


def footprint(setup: Setup, weights: Weights) -> Footprint:
    widths, units = setup.recipe.widths, len(weights.units)
    sizes = [unit.trained * widths.trained for unit in weights.units]
    total, ddp = sum(sizes), setup.strategy == "ddp"
    # DDP's buckets are a second copy of the gradients, unless the gradients are views into them.
    # Only a synced backward makes them views, so accumulation without sync keeps both.
    in_buckets = ddp and setup.bucket_view and (setup.passes == 1 or setup.sync_each_batch)
    buckets = total * (ddp and not in_buckets)
    buffers = [buckets] * units
    if in_buckets or setup.passes > 1:
        resident = Held([total] * units, buffers)
        one_pass = Pass(resident, resident, False, resident)
    else:
        finished = finished_after(sizes)
        reduced = list(map(add, finished, sizes))
        one_pass = Pass(Held([0] * units, buffers), Held(finished, buffers), True, Held(reduced, buffers))
    stored = weights.stored_bytes(widths.frozen, widths.trained) + weights.scales
    state, paged = state_bytes(setup, weights, widths.trained)
    broadcast = min(stored, max(_BROADCAST_BUFFERS, weights.largest * widths.frozen))
    return Footprint(
        weights=stored,
        optimizer=state,
        passes=(one_pass,),
        step_gradients=total,
        step_buffers=total * (ddp and not setup.bucket_view),
        step_temporaries=step_temporaries(setup.optimizer, weights, widths.trained, 1),
        idle=total * ddp,
        inference_buffers=0,
        load=max(quantising_peak(setup, weights), stored + ddp * max(total, broadcast)),
        save_buffers=0,
        host_resident=setup.local_ranks * paged,
        host_load=setup.local_ranks * stored,
        host_save=total,  # rank 0 copies what it writes
    )


def traffic(setup: Setup, weights: Weights, passes: int) -> Traffic:
    if setup.ranks == 1:
        return Traffic()
    gradients = weights.trained * setup.recipe.widths.trained
    syncs = passes if setup.sync_each_batch else 1
    all_reduce = 2 * gradients
    return Traffic(
        overlapped=all_reduce * (syncs - 1),
        last_backward=all_reduce,
        collectives=syncs * (1 + gradients / _BUCKET),
    )
