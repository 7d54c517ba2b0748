"""Exact ways to hold less at once: a fused loss, tiled MLPs and context parallelism. When may each be chosen?"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckptlaunch.common.errors import InputError
from ckptlaunch.job.schema import flag
from ckptlaunch.job.strategies import Backend, leanest_strategy
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.planning.pins import Pins
from ckptlaunch.planning.request import Request
from ckptlaunch.planning.rules.job_rule import Case
from ckptlaunch.planning.rules.reformulation_obstacles import REFORMULATION_OBSTACLES
from ckptlaunch.planning.stored_plans import BY_THE_SEARCH
from ckptlaunch.spec import Spec
from ckptlaunch.spec.layout import REFORMULATION_KEYS

if TYPE_CHECKING:
    from ckptlaunch.libraries.objections import Objection

Change = Mapping[str, Any]  # of a layout's fields

NOT_UNDERSTOOD = "not all of the job is understood"
AS_THE_FILES_STAND = "the files do not ask for it"
FOUND_BY_THE_RANKS = "the ranks could not apply it to this script"
# A shorter piece of a sequence saves next to nothing, and leaves a GPU idle between its kernels.
_SHORTEST_PIECE = 512
_MOST_TILES = 64


def ruled_out(
    request: Request, spec: Spec, pins: Pins, shape: ModelShape | None, not_understood: Sequence[str]
) -> dict[str, str]:
    """For each reformulation that the planner may not switch on, the first reason."""
    reasons = dict(request.ruled_out)
    for key, why in (*_by_the_job(spec, pins, shape), *_by_the_script(request, spec, shape)):
        reasons.setdefault(key, why)
    if not_understood:
        reasons = dict.fromkeys(REFORMULATION_KEYS, NOT_UNDERSTOOD) | reasons
    return reasons


def _by_the_job(spec: Spec, pins: Pins, shape: ModelShape | None) -> Iterator[tuple[str, str]]:
    training = spec.training
    if not training.uses_accelerate:
        yield from ((key, "the script's layout is its own") for key in REFORMULATION_KEYS)
    if training.is_own_loop:
        yield "loss", "a hand-written loop computes its own"
        yield "context_parallel", "a hand-written loop must cut its own batches"
    if not training.takes_chunked_loss:
        yield "loss", "the trainer's own; only Liger could fuse it"
    if pins.grad_accum is not None and not (pins.has("context_parallel") or pins.pins_everything):
        yield "context_parallel", "it would change the pinned grad_accum"
    if "parallelism_config" in spec.overrides.accelerate:
        yield "context_parallel", "the accelerate overrides lay out the ranks"
    sharded = spec.with_layout(strategy=leanest_strategy(Backend.FSDP), mlp_tiles=1, context_parallel=1)
    for key in ("mlp_tiles", "context_parallel"):
        case = Case(sharded.with_layout(**{key: 2}), shape=shape)
        yield from ((key, problem.what) for rule in REFORMULATION_OBSTACLES for problem in rule.find(case))


def _by_the_script(request: Request, spec: Spec, shape: ModelShape | None) -> Iterator[tuple[str, str]]:
    script = request.script
    if script:
        yield from ((each.key, each.what) for each in script.objections)
    model = spec.training.model
    # TRL's collator pads by itself.
    if script and model and not (spec.training.uses_trl or script.padding_sides):
        from ckptlaunch.libraries.objections import tokenizer_pads_left

        if tokenizer_pads_left(Path(model)):
            yield (
                "context_parallel",
                "the model's tokenizer pads on the left, and ring attention drops the mask",
            )
    if shape and shape.has_experts and spec.training.uses_trl and not (script and script.turns_balancing_off):
        yield "context_parallel", "TRL adds the experts' balancing loss, unless router_aux_loss_coef is 0"


def refuse_what_the_script_forbids(request: Request, spec: Spec) -> None:
    """Raises InputError for a pin under which the script would certainly fail, or train wrongly."""
    for choice, objection in overruled_objections(request, spec):
        if objection.is_certain:
            fix = f"Change that, or leave out {flag(objection.key)}."
            raise InputError(f"{choice} cannot be used: {objection.what}. {fix}")


def overruled_objections(request: Request, spec: Spec) -> Iterator[tuple[str, "Objection"]]:
    """The script's objections to what the job has switched on, each after that choice in words."""
    is_on = {"loss": spec.fused_loss == "torch", "context_parallel": spec.layout.context_parallel > 1}
    for objection in request.script.objections if request.script else ():
        if is_on[objection.key]:
            yield f"{objection.key} {getattr(spec.layout, objection.key)}", objection


def objects_to_stored_choices(request: Request) -> bool:
    """Whether a stored plan chose a reformulation that would not be chosen for the script it is now used with."""
    if request.script is None or request.stored_is_final or request.reopens_choices:
        return False
    stored = request.stored
    chosen = {
        key
        for key, plain in REFORMULATION_KEYS.items()
        if stored.origins.get(key) in BY_THE_SEARCH and stored.values[key] != plain
    }
    is_not_understood = request.found_unknown or (request.doubts and request.doubts.names)
    return bool(
        chosen and (is_not_understood or any(each.key in chosen for each in request.script.objections))
    )


def rounds(spec: Spec, pins: Pins) -> Iterator[list[Change]]:
    """The reformulations to try, in groups. A group is tried only if none before it leaves room.

    The loss is weighed by speed in every group. Tiles come before context parallelism, as they ask nothing of the data.
    """
    losses = [{"loss": loss} for loss in ("plain", "fused")] if pins.leaves_open("loss") else [{}]
    own = spec.layout.context_parallel
    for sizes in ([own], wider_contexts(spec) if pins.leaves_open("context_parallel") else []):
        untiled = [{"context_parallel": size, "mlp_tiles": spec.layout.mlp_tiles} for size in sizes]
        tiled = [
            {"context_parallel": size, "mlp_tiles": counts[-1]}
            for size in sizes
            if pins.leaves_open("mlp_tiles") and (counts := tile_counts(spec.training.seq_len // size))
        ]
        for group in filter(None, (untiled, tiled)):
            yield [{**change, **loss} for change in group for loss in losses]


def wider_contexts(spec: Spec) -> list[int]:
    """The larger numbers of GPUs that could share each sequence: doublings of the job's own, and all of them."""
    gpus, own = spec.machine.gpus, spec.layout.context_parallel
    doublings = (own << times for times in range(1, gpus.bit_length()))
    sizes = sorted(size for size in {*doublings, gpus} if size > own and gpus % size == 0)
    return [size for size in sizes if spec.training.seq_len // size >= _SHORTEST_PIECE]


def tile_counts(length: int) -> list[int]:
    """The numbers of tiles that are worth trying on one GPU's part of a sequence, from the fewest."""
    most = min(length // _SHORTEST_PIECE, _MOST_TILES)
    return [2**power for power in range(1, most.bit_length())]
