"""The shape of an architecture that has no formula, from the structure that its trace lists."""

from collections.abc import Mapping
from typing import Any

from ckptlaunch.libraries.versions import installed
from ckptlaunch.models.block_parts import (
    BareWeight,
    Heads,
    Linear,
    OpaqueBlock,
    SelfAttention,
    SeparateProjections,
)
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.models.trace_protocol import Kind, Weights
from ckptlaunch.models.tracer import Tracer
from ckptlaunch.models.vision import Vision

_NO_LAYER = Linear("", 0, 0)
KERNEL_PACKAGES = {  # each with the distribution that has its code
    "causal-conv1d": "causal_conv1d",
    "flash-linear-attention": "fla_core",
    "mamba-ssm": "mamba_ssm",
}


def traced_shape(name: str, tracer: Tracer) -> ModelShape:
    structure = tracer.structure
    kinds = {key: _block(key, kind) for key, kind in structure["kinds"].items()}
    return ModelShape(
        name=name,
        model_type=structure["model_type"],
        hidden=structure["hidden"],
        vocab=structure["vocab"],
        blocks=tuple(kinds[key] for key in structure["order"]),
        tied=structure["tied"],
        scaled_logits=structure["scaled_logits"],
        logit_softcap=structure["logit_softcap"],
        tower=_weights(structure["tower"]),
        others=_weights(structure["others"]),
        vision=Vision(**structure["vision"]) if structure["vision"] else None,
        structure=structure,
        installed_kernels=installed_kernels(),
        tracer=tracer,
    )


def installed_kernels() -> tuple[str, ...]:
    """The packages of kernels for linear-attention and state-space layers that this environment has."""
    return tuple(package for package, distribution in KERNEL_PACKAGES.items() if distribution in installed())


def _block(key: str, kind: Kind) -> OpaqueBlock:
    return _weights(kind["weights"])._replace(
        trace_name=key,
        attentions=tuple(map(attention_of, kind["attentions"])),
        has_known_mlp=kind["has_known_mlp"],
    )


def _weights(weights: Weights) -> OpaqueBlock:
    return OpaqueBlock(
        linears=tuple(Linear(**linear) for linear in weights["linears"]),
        bare_weights=tuple(map(bare_weight_of, weights["tensors"])),
        other_parameters=weights["vectors"],
    )


def bare_weight_of(fields: Mapping[str, Any]) -> BareWeight:
    return BareWeight(**{**fields, "old_names": tuple(fields["old_names"])})


def attention_of(part: Mapping[str, Any]) -> SelfAttention:
    """The attention kernel alone. Its layers and its rotation are other steps of the trace."""
    queries, keys, size, value_size = part["heads"]
    return SelfAttention(
        heads=Heads(queries=queries, keys=keys, size=size, value_size=value_size, rotary_size=0),
        projections=SeparateProjections(_NO_LAYER, _NO_LAYER, _NO_LAYER),
        output=_NO_LAYER,
        rotary="pairs" if part["is_by_head"] else "none",  # which says how the queries are laid out
        window=part["window"],
        dropout=part["dropout"],
        softcap=part["softcap"],
        sinks=part["sinks"],
    )
