"""Settle the global batch, which the planner never changes."""

import math
from typing import TYPE_CHECKING

from ckptlaunch.common.errors import InputError
from ckptlaunch.job.origin import Origin
from ckptlaunch.planning.draft import Draft
from ckptlaunch.planning.request import contradiction
from ckptlaunch.spec import Mesh

if TYPE_CHECKING:
    from ckptlaunch.planning.script_layers import ScriptBatch

_LEAST_DEFAULT = 32
# With fewer tokens for each GPU, a batch that is smaller than the number of GPUs is taken for a mistake.
_LONG_SHARE = 4096


def widest_mesh(draft: Draft) -> Mesh:
    """The ranks, with as few of them sharing each sequence as the job allows."""
    gpus = draft["gpus"]
    context = draft["context_parallel"] or _context_that_the_batch_needs(draft)
    if gpus % context:
        raise InputError(f"context_parallel ({context}) must divide gpus ({gpus}). Change one of them.")
    return Mesh.over(gpus, context=context)


def _context_that_the_batch_needs(draft: Draft) -> int:
    """A few long samples can occupy more GPUs than there are samples, if the GPUs share them."""
    gpus, total = draft["gpus"], draft["global_batch"]
    if total is None or total >= gpus or gpus % total or draft.origins["global_batch"].is_ours:
        return 1
    context: int = gpus // total
    return context if draft["seq_len"] // context >= _LONG_SHARE else 1


def fill_global_batch(draft: Draft, mesh: Mesh, script_batch: "ScriptBatch | None") -> None:
    """Takes the user's global batch, else the script's, else the first from 32 up that the pins divide."""
    micro_batch, grad_accum = draft["micro_batch"], draft["grad_accum"]
    step = mesh.data_parallel * (micro_batch or 1) * (grad_accum or 1)  # the batch must be a multiple of this
    split_is_pinned = micro_batch is not None and grad_accum is not None
    outdated = _drop_stored_default(draft, step, split_is_pinned=split_is_pinned)
    if split_is_pinned:
        draft.default("global_batch", step, draft.origins["grad_accum"])
    if script_batch is not None:
        _weigh_against_script(draft, mesh, script_batch)
    whole_groups = math.lcm(step, draft["num_generations"] or 1)
    draft.default("global_batch", math.ceil(_LEAST_DEFAULT / whole_groups) * whole_groups)

    total = draft["global_batch"]
    if outdated:
        draft.notes.append(
            f"global_batch: {outdated} → {total}, as the stored default does not split this way."
        )
    nearest = _nearest_possible(total, step, split_is_pinned=split_is_pinned)
    if total != nearest:
        sharing = f" ÷ context_parallel ({mesh.context})" if mesh.context > 1 else ""
        raise InputError(
            f"global_batch ({total}) must equal gpus ({mesh.ranks}){sharing} × micro_batch ({micro_batch or 'any'}) × "
            f"grad_accum ({grad_accum or 'any'}). Use --global-batch {nearest}, or change the others."
        )


def _nearest_possible(total: int, step: int, *, split_is_pinned: bool) -> int:
    return step if split_is_pinned else max(step, round(total / step) * step)


def _drop_stored_default(draft: Draft, step: int, *, split_is_pinned: bool) -> int | None:
    """Opens a stored plan's own default again if the user's values rule it out, and returns what it was."""
    stored = {key for key, origin in draft.origins.items() if origin is Origin.STORED_PLAN}
    if "global_batch" not in stored or stored & {"micro_batch", "grad_accum"}:  # those give way first
        return None
    total: int = draft["global_batch"]
    if total == _nearest_possible(total, step, split_is_pinned=split_is_pinned):
        return None
    del draft.values["global_batch"], draft.origins["global_batch"]
    return total


def _weigh_against_script(draft: Draft, mesh: Mesh, script_batch: "ScriptBatch") -> None:
    # Sharing sequences is our doing, and keeps the batch that the script has without it.
    is_its_own = draft.origins.get("context_parallel", Origin.PLANNER).comes_with_the_script
    ranks = mesh.data_parallel if is_its_own else mesh.ranks
    own = script_batch.samples_per_rank * ranks
    is_explicit = script_batch.origin is Origin.SCRIPT
    given, given_by = draft["global_batch"], draft.origins.get("global_batch")
    if given_by is None or (is_explicit and given_by.yields_to_script):
        draft.set("global_batch", own, script_batch.origin)
    elif given != own and is_explicit and given_by is Origin.JOB_FILE:
        made_of = f"{script_batch.samples_per_rank} on each rank × {ranks}"
        raise contradiction("global_batch", given, f"{own} ({made_of})")
    elif given != own:
        draft.notes.append(f"global_batch: {own} → {given}")
