"""Replay the known parts that a trace names, with the code that a formula uses for them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ckptlaunch.estimate.replay.attention import attend
from ckptlaunch.estimate.replay.experts import adapted_weight, grouped_product, weighted_sum
from ckptlaunch.estimate.replay.head import head_weight
from ckptlaunch.estimate.replay.linear import dense, linear
from ckptlaunch.estimate.replay.mlp import block_mlp, mlp
from ckptlaunch.estimate.replay.norms import norm, stream_norm
from ckptlaunch.estimate.replay.ops import Ops
from ckptlaunch.estimate.replay.tape import Tensor
from ckptlaunch.models.block_parts import Linear, Mlp, Norm
from ckptlaunch.models.traced_shape import attention_of, bare_weight_of


class PartCall(NamedTuple):
    part: Mapping[str, Any]
    inputs: Sequence[Tensor]
    outputs: int  # elements
    held: list[Tensor | None]  # takes what the part's caller holds until the unit's forward ends


def _linear(ops: Ops, call: PartCall) -> Tensor:
    [x] = call.inputs
    if not call.part["is_head"]:
        return linear(ops, x, Linear(**call.part["layer"]))
    logits = linear(ops, x, ops.recipe.head, head_weight(ops))
    if ops.workload.keep_logits:
        ops.until_backward_ends.append(logits.storage)
    return logits


def _embedding(ops: Ops, call: PartCall) -> Tensor:
    trained = ops.recipe.trains_embedding if call.part["of_tokens"] else ops.recipe.full
    return ops.gather(ops.weight(call.part["size"], ops.widths.weights, trained=trained), call.outputs)


def _norm(ops: Ops, call: PartCall) -> Tensor:
    [x] = call.inputs
    layer = Norm("rms", call.part["size"])
    is_of_stream = layer.size == ops.recipe.shape.hidden
    return stream_norm(ops, x, layer) if is_of_stream else norm(ops, x, layer)


def _mlp(ops: Ops, call: PartCall) -> Tensor:
    [x] = call.inputs
    part = call.part
    layers = Mlp(
        up=Linear(**part["up"]),
        down=Linear(**part["down"]),
        activation=part["activation"],
        gate=Linear(**part["gate"]) if "gate" in part else None,
        gate_in_up=part.get("gate_in_up", False),
    )
    return block_mlp(ops, x, layers) if part["is_tiled"] else mlp(ops, x, layers)


def _attention(ops: Ops, call: PartCall) -> Tensor:
    q, k, v = call.inputs
    output, weights = attend(ops, q, k, v, attention_of(call.part))
    call.held.append(weights)
    return output


def _product(ops: Ops, call: PartCall) -> Tensor:
    """A product with a bare weight, or with the whole adapted copy of it that PEFT builds."""
    x, weight = call.inputs
    if call.part["weight"]:
        bare = bare_weight_of(call.part["weight"])
        if rank := ops.recipe.rank_on_bare(bare):
            adapted = adapted_weight(ops, bare.slice, stacked=bare.stacked, rank=rank)
            weight = ops.cast(adapted, weight.width)
            call.held.append(weight)
    if call.part["grouped"]:
        return grouped_product(ops, x, weight, call.outputs, call.part["inner"])
    return dense(ops, x, weight, call.part["inner"])


def _weighted_sum(ops: Ops, call: PartCall) -> Tensor:
    rows, shares = call.inputs
    return weighted_sum(ops, rows, shares, like=Tensor(None, call.outputs, rows.width))


PARTS: dict[str, Callable[[Ops, PartCall], Tensor]] = {
    "linear": _linear,
    "embedding": _embedding,
    "norm": _norm,
    "mlp": _mlp,
    "attention": _attention,
    "product": _product,
    "weighted_sum": _weighted_sum,
}
