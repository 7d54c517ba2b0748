"""After a GPU has run out of memory: a plan that needs less, trains the same, and loads the same checkpoints."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import product
from typing import Any

from ckptlaunch.estimate import vllm
from ckptlaunch.estimate.memory import estimate_memory
from ckptlaunch.job.choices import Checkpointing, Offload
from ckptlaunch.job.origin import Origin
from ckptlaunch.job.schema import json_values, parse_values
from ckptlaunch.models.resolve import Shapes, find_shapes
from ckptlaunch.planning.layouts import can_sync_each_pass, micro_batches
from ckptlaunch.planning.pins import SPLIT_KEYS, Pins
from ckptlaunch.planning.plan import Estimate, Plan
from ckptlaunch.planning.reformulations import tile_counts
from ckptlaunch.planning.search import Candidate, best_of, estimated
from ckptlaunch.spec import Spec
from ckptlaunch.spec.job_keys import differing_keys, with_keys, without_derived
from ckptlaunch.spec.layout import FOLLOWS_MICRO_BATCH, REFORMULATION_KEYS, SEARCHED_KEYS, SETUP_KEYS

# The estimate has just proved too low, so a retry that only shaves it would fail again.
_WORTHWHILE_SHARE = 0.8
_PASS_PHASES = ("forward", "loss", "backward")


def with_values(plan: Plan, values: Mapping[str, Any]) -> Plan:
    """The plan with some of its job's values replaced, estimated as it then stands."""
    if not values:
        return plan
    spec = with_keys(plan.spec, parse_values(values))
    if plan.shape is None:
        return replace(plan, spec=spec)
    shapes = find_shapes(spec.training, plan.shape)
    again = estimated(spec, shapes)
    return replace(
        plan, spec=spec, estimate=Estimate(shapes, again.memory, again.speed), alternatives=(), gains=()
    )


def made_leaner(plan: Plan, change: Mapping[str, Any]) -> Plan:
    # The comparisons behind the planner's reasons were with the setup that has failed.
    chosen = (
        key
        for key in (*SETUP_KEYS, "sync_each_batch", *REFORMULATION_KEYS)
        if plan.origins[key] is Origin.PLANNER
    )
    reasons = dict.fromkeys(chosen, "as in the last attempt") | dict.fromkeys(
        change, "the last attempt ran out of memory"
    )
    origins = {key: Origin.PLANNER for key in plan.kept_for_care if key in change}
    # The ranks apply the rest of a layout whoever chose it, but leave a script its own evaluation batch.
    if "eval_batch" in change:
        origins["eval_batch"] = Origin.RETRY
    origins |= {key: Origin.RETRY for key in ("vllm_memory", "gather_for_generation") if key in change}
    newly_on = {key: reasons[key] for key in (*REFORMULATION_KEYS, "gather_for_generation") if key in change}
    lowered = replace(
        plan,
        reasons={key: reasons.get(key, why) for key, why in plan.reasons.items()} | newly_on,
        origins={**plan.origins, **origins},
        suggestions=(),
    )
    return with_values(lowered, without_derived(change, lowered.origins))


def is_pinned_whole(plan: Plan) -> bool:
    """Whether the user left the planner none of the setup to choose."""
    return all(_is_pinned(plan, key) for key in SETUP_KEYS)


def _is_pinned(plan: Plan, key: str) -> bool:
    if key in SPLIT_KEYS:
        return not all(plan.origins[each].is_ours for each in SPLIT_KEYS)
    return not (plan.origins[key].is_ours or key in plan.kept_for_care)


def _keeps_the_pins(plan: Plan, variant: Spec) -> bool:
    changed = differing_keys(plan.spec, variant)
    return not any(_is_pinned(plan, key) for key in SEARCHED_KEYS if key in changed)


def leaner_evaluation(plan: Plan, *, keeps_pins: bool = False) -> dict[str, Any]:
    """The change that halves the evaluation batch. Empty if it cannot be halved."""
    origin = plan.origins["eval_batch"]
    is_stated = not (origin.is_ours or origin.is_assumed)
    # Generation draws from the seed, so another batch would change what is trained on next.
    draws_from_the_seed = plan.spec.training.generates
    if plan.spec.eval_batch <= 1 or (keeps_pins and is_stated) or draws_from_the_seed:
        return {}
    return {"eval_batch": plan.spec.eval_batch // 2}


def leaner_training(plan: Plan, shapes: Shapes, *, keeps_pins: bool = False) -> dict[str, Any]:
    """The fastest change that frees a fifth of a pass's memory, else the one that frees most. Empty if none does."""
    failed = estimated(plan.spec, shapes)

    def leaner_of(variants: Iterable[Spec]) -> list[Candidate]:
        return [
            found
            for found in (estimated(variant, shapes) for variant in variants)
            if found.memory.fits_host
            and found.memory.required_bytes <= failed.memory.required_bytes
            and _pass_bytes(found) < _pass_bytes(failed)
        ]

    variants = list(_variants(plan))
    variants += [
        each.with_layout(**change) for change in _smaller_vllm_shares(plan, shapes) for each in variants
    ]
    variants = [variant for variant in variants if not keeps_pins or _keeps_the_pins(plan, variant)]
    leaner = leaner_of(variants)
    # A rank may still find that the script does not allow these, which would waste the retry.
    if all(_pass_bytes(found) > _WORTHWHILE_SHARE * _pass_bytes(failed) for found in leaner):
        changes = list(_reformulations(plan))
        leaner += leaner_of(variant.with_layout(**change) for variant in variants for change in changes)
    if not leaner:
        return {}
    leaner = [found for found in leaner if found.memory.has_room] or leaner
    target = max(_WORTHWHILE_SHARE * _pass_bytes(failed), min(map(_pass_bytes, leaner)))
    best = best_of([found for found in leaner if _pass_bytes(found) <= target], shapes.trained.layers)
    return json_values(differing_keys(plan.spec, best.spec))


def leaner_generation(plan: Plan, shapes: Shapes, phase: str, *, keeps_pins: bool = False) -> dict[str, Any]:
    """The change that frees memory in a phase of generating. Empty if only a change to the training would."""
    spec = plan.spec
    changes: list[dict[str, Any]] = list(_smaller_vllm_shares(plan, shapes))
    if phase == "log_probabilities":  # a micro-batch at a time
        changes += [{"micro_batch": size} for size in reversed(_micro_batches(plan)[:-1])]
    if spec.layout.gather_for_generation and plan.origins["gather_for_generation"].is_ours:
        changes.append({"gather_for_generation": False})
    needed = estimate_memory(spec, shapes).phases.get(phase, 0)
    for variant in (spec.with_layout(**change) for change in changes):
        is_allowed = not keeps_pins or _keeps_the_pins(plan, variant)
        if is_allowed and estimate_memory(variant, shapes).phases.get(phase, 0) < needed:
            return json_values(differing_keys(spec, variant))
    return {}


def _smaller_vllm_shares(plan: Plan, shapes: Shapes) -> Iterator[dict[str, Any]]:
    """A colocated vLLM with half of its cache."""
    share = plan.spec.layout.vllm_memory
    if plan.spec.training.colocates_vllm and share:
        engine = vllm.engine_of(plan.spec, shapes.trained)
        if (smaller := engine.share_for(max(engine.sequences(share) // 2, 1))) < share:
            yield {"vllm_memory": smaller}


def _pass_bytes(candidate: Candidate) -> int:
    return max(candidate.memory.phases[phase] for phase in _PASS_PHASES)


def _variants(plan: Plan) -> Iterator[Spec]:
    """The layouts that keep the sharding and the offload of state, which decide what a checkpoint holds."""
    spec = plan.spec
    syncs = {spec.layout.sync_each_batch, True} if can_sync_each_pass(spec) else {spec.layout.sync_each_batch}
    for size, sync, (checkpointing, offload) in product(_micro_batches(plan), syncs, _checkpointing(plan)):
        variant = spec.with_layout(
            micro_batch=size, sync_each_batch=sync, activation_checkpointing=checkpointing, offload=offload
        )
        has_own_eval_batch = spec.layout.eval_batch != FOLLOWS_MICRO_BATCH and not spec.training.generates
        if size < spec.layout.micro_batch and has_own_eval_batch:
            variant = variant.with_layout(eval_batch=min(spec.eval_batch, size))
        yield variant


def _reformulations(plan: Plan) -> Iterator[dict[str, Any]]:
    """A fused loss, more tiles, or both, where they are ours to switch on. Neither changes a checkpoint."""
    layout = plan.spec.layout
    tiles = max([layout.mlp_tiles, *tile_counts(plan.spec.training.seq_len // layout.context_parallel)])
    changes = {
        key: value
        for key, value in (("loss", "fused"), ("mlp_tiles", tiles))
        if value != getattr(layout, key) and plan.origins[key].is_ours and key not in plan.ruled_out
    }
    if not plan.not_understood:
        yield from ({key: value} for key, value in changes.items())
        if len(changes) > 1:
            yield changes


def _micro_batches(plan: Plan) -> list[int]:
    spec = plan.spec
    if not spec.training.split_is_free or plan.origins["micro_batch"].is_scripts_own:
        return [spec.layout.micro_batch]
    return [size for size in micro_batches(spec, Pins()) if size <= spec.layout.micro_batch]


def _checkpointing(plan: Plan) -> Iterator[tuple[Checkpointing, Offload]]:
    layout = plan.spec.layout
    yield layout.activation_checkpointing, layout.offload
    if not plan.spec.training.uses_accelerate:
        return
    if plan.origins["activation_checkpointing"].is_scripts_own and _is_pinned(
        plan, "activation_checkpointing"
    ):
        return
    yield "full", layout.offload
    offload_is_forbidden = plan.origins["offload"].is_demand and not layout.offload
    if not (offload_is_forbidden or layout.reentrant or layout.offload.activations):
        yield "full", replace(layout.offload, activations=True)
