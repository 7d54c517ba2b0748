"""Profiles for an architecture that has no formula, and for any model's vision tower, by replaying their traces."""

import math
from collections.abc import Sequence
from functools import lru_cache

from ckptlaunch.estimate.liger import NO_LIGER_LAYERS
from ckptlaunch.estimate.profile import (
    Profile,
    block_profile_of,
    of_each_block,
    replayed_profile,
    total_work,
)
from ckptlaunch.estimate.replay.head import head
from ckptlaunch.estimate.replay.ops import Ops
from ckptlaunch.estimate.replay.tape import Tensor
from ckptlaunch.estimate.replay.traced import Scale, TracedUnit
from ckptlaunch.estimate.workload import Workload
from ckptlaunch.models.block_parts import OpaqueBlock
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.models.trace_protocol import Setting, Trace, Unit
from ckptlaunch.spec import Spec


def slow_kernels(spec: Spec, shape: ModelShape) -> tuple[str, ...]:
    """The packages for want of which some of a model's layers run torch's slow and hungry fallback."""
    running = shape.kernels_that_run(from_hub=spec.relies_on_hub_kernels)
    return tuple(package for package in shape.kernel_packages if package not in running)


def traced_profiles(
    workload: Workload, at_the_head: Workload, checkpointed: int, *, training: bool
) -> tuple[Profile, ...]:
    recipe = workload.recipe

    def profile(layer: int, *, is_checkpointed: bool, input_needs_grad: bool = True) -> Profile:
        block = recipe.shape.blocks[layer]
        assert isinstance(block, OpaqueBlock)
        return _block(workload, block.trace_name, is_checkpointed, input_needs_grad, training)

    blocks = of_each_block(recipe.shape, checkpointed, profile)
    first, feeds_gradients = _before_blocks(workload, training)
    if training and not feeds_gradients and not checkpointed and not workload.images:
        blocks[0] = profile(0, is_checkpointed=False, input_needs_grad=False)
    return first, *blocks, _head(at_the_head, training)


def _setting(workload: Workload) -> Setting:
    recipe = workload.recipe
    return Setting(
        weight_width=recipe.stream_width,  # wider than the weights only after a quantised layer
        autocast=recipe.widths.autocast,
        trained=recipe.full,
        linears_keep_dtype=recipe.widths.autocast and recipe.quant is not None,
    )


def _language_model(workload: Workload) -> tuple[Trace, Scale]:
    shape = workload.recipe.shape
    assert shape.tracer is not None
    assert shape.structure is not None
    eager = workload.attention == "eager" and shape.structure["has_own_attention"]
    kernels = shape.kernels_that_run(from_hub=workload.hub_kernels)
    trace = shape.tracer.trace(_setting(workload)._replace(eager=eager, kernels=kernels))
    return trace, Scale.of(trace, batch=workload.batch, length=workload.length)


def _unit_profile(
    ops: Ops, unit: Unit, scale: Scale, *, checkpointed: bool, input_needs_grad: bool
) -> Profile:
    forward = TracedUnit(ops, unit, scale)
    if unit["input"] is None:
        return replayed_profile(ops, forward)
    return block_profile_of(
        ops,
        forward,
        checkpointed=checkpointed,
        input_needs_grad=input_needs_grad,
        x_numel=scale(unit["input"]["numel"]),
        x_width=unit["input"]["width"],
    )


@lru_cache(maxsize=1024)
def _block(
    workload: Workload, kind: str, checkpointed: bool, input_needs_grad: bool, training: bool
) -> Profile:
    trace, scale = _language_model(workload)
    # A kind that did not run, such as cross-attention with nothing to attend to, is counted as one that did.
    unit = trace["blocks"].get(kind) or trace["blocks"][trace["order"][0]]
    ops = Ops(workload, training=training)
    runs = _runs_in_a_pass(workload.recipe.shape, trace, kind)
    once = _unit_profile(
        ops, unit, scale, checkpointed=checkpointed, input_needs_grad=input_needs_grad or runs > 1
    )
    if runs == 1:
        return once
    # Its gradients are made by the backward of its last run, and wait through all the others.
    whole = in_turn([once] * runs)
    return whole._replace(kept=whole.kept + ops.gradients)


def _runs_in_a_pass(shape: ModelShape, trace: Trace, kind: str) -> int:
    """A looped model goes through its blocks several times."""
    assert shape.structure is not None
    return max(math.ceil(trace["order"].count(kind) / shape.structure["order"].count(kind)), 1)


@lru_cache(maxsize=256)
def _before_blocks(workload: Workload, training: bool) -> tuple[Profile, bool]:
    """The embeddings with all that lies between the blocks, and whether they have anything to train."""
    trace, scale = _language_model(workload)
    ops = Ops(workload._replace(compiled=False), training=training)
    embeddings = replayed_profile(ops, TracedUnit(ops, trace["before"], scale))
    between = _between_blocks(workload, trace, scale, training=training, needs_grad=True)
    whole = in_turn([embeddings, *between])
    return whole._replace(kept=whole.kept + scale(trace["shared"])), ops.gradients > 0


def _between_blocks(
    workload: Workload, trace: Trace, scale: Scale, *, training: bool, needs_grad: bool
) -> list[Profile]:
    plain = workload._replace(compiled=False)
    return [
        _unit_profile(
            Ops(plain, training=training), unit, scale, checkpointed=False, input_needs_grad=needs_grad
        )
        for unit in trace["between"]
    ]


@lru_cache(maxsize=256)
def _head(workload: Workload, training: bool) -> Profile:
    trace, scale = _language_model(workload)
    ops = Ops(workload._replace(compiled=False), training=training)
    structure = workload.recipe.shape.structure
    assert structure is not None
    last_layers = TracedUnit(ops, trace["after"], scale)

    def forward(x: Tensor) -> Tensor:
        if not structure["has_head"]:  # the trace went on to the loss
            return last_layers(x)
        if trace["own_loss"] and workload.loss == "cross_entropy":
            return TracedUnit(ops, trace["own_loss"], scale)(last_layers(x))
        output = head(ops, last_layers(x))
        if output.logits and workload.keep_logits:
            ops.until_backward_ends.append(output.logits.storage)
        return output.loss

    x = trace["after"]["input"]
    assert x is not None
    return block_profile_of(
        ops, forward, checkpointed=False, input_needs_grad=True, x_numel=scale(x["numel"]), x_width=x["width"]
    )


@lru_cache(maxsize=256)
def tower_profile(workload: Workload, *, checkpointed: bool, training: bool) -> Profile:
    """The vision tower on all the images of a pass, up to the tokens that it hands to the language model."""
    shape = workload.recipe.shape
    assert shape.tracer is not None
    assert shape.vision is not None
    sequences, patches = shape.vision.tower_input(workload.image_pixels)
    recipe = workload.recipe.of_tower
    workload = workload._replace(recipe=recipe, compiled=False, liger=NO_LIGER_LAYERS, mlp_tiles=1)
    trace = shape.tracer.trace(
        _setting(workload)._replace(of_tower=True, eager=workload.attention == "eager")
    )
    scale = Scale.of(trace, batch=workload.images * sequences, length=patches)
    has_graph = recipe.full or any(map(recipe.rank_on, shape.tower.linears))

    def profile(unit: Unit, *, is_checkpointed: bool = False) -> Profile:
        ops = Ops(workload, training=training)
        return _unit_profile(ops, unit, scale, checkpointed=is_checkpointed, input_needs_grad=has_graph)

    of_kind = {
        kind: profile(unit, is_checkpointed=checkpointed and has_graph)
        for kind, unit in trace["blocks"].items()
    }
    between = _between_blocks(workload, trace, scale, training=training, needs_grad=has_graph)
    blocks = [of_kind[kind] for kind in trace["order"]]
    whole = in_turn([profile(trace["before"]), *blocks, *between, profile(trace["after"])])
    features = trace["after"]["output"]
    return whole._replace(cached=whole.cached + scale(features["numel"]) * features["width"])


def in_turn(profiles: Sequence[Profile]) -> Profile:
    """Several units as one, each of which runs while those before it hold what they keep."""
    kept = cached = forward_peak = backward_peak = with_gradients = 0
    for profile in profiles:
        forward_peak = max(forward_peak, kept + cached + profile.forward_peak)
        backward_peak = max(backward_peak, kept + profile.backward_peak)
        with_gradients = max(with_gradients, kept + profile.backward_peak_with_gradients)
        kept += profile.kept
        cached += profile.cached
    return Profile(
        forward_peak=forward_peak,
        kept=kept,
        cached=cached,
        backward_peak=backward_peak,
        backward_peak_with_gradients=with_gradients,
        left=sum(profile.left for profile in profiles),
        work=total_work(profiles, [1] * len(profiles)),
    )
