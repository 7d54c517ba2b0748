"""What a family is, and the pieces that several families read alike."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ckptlaunch.models.block_parts import ACTIVATIONS, Heads, Linear, Mlp, SeparateProjections
from ckptlaunch.models.config import ModelConfig
from ckptlaunch.models.shape import ModelShape


class Family(NamedTuple):
    read: Callable[[ModelConfig], ModelShape | None]  # None for a variant that must be traced
    defaults: Mapping[str, Any] = {}  # what transformers assumes for keys that a config leaves out

    def shape(self, name: str, values: Mapping[str, Any]) -> ModelShape | None:
        config = ModelConfig(name, values, self.defaults)
        if config.is_on("add_cross_attention") or config.activation not in ACTIVATIONS:
            return None
        return self.read(config)


def read_heads(config: ModelConfig, *, hidden: int, queries: int, keys: int, rotary_share: float) -> Heads:
    """Heads of the config's size. `rotary_share` applies where the config states none."""
    size = config.size("head_dim", max(hidden // queries, 1))
    rotary_size = int(size * config.rotary_share(rotary_share))
    return Heads(queries=queries, keys=keys, size=size, value_size=size, rotary_size=rotary_size)


def separate_projections(hidden: int, heads: Heads, *, bias: bool) -> SeparateProjections:
    return SeparateProjections(
        query=Linear("self_attn.q_proj", hidden, heads.queries * heads.size, bias=bias),
        key=Linear("self_attn.k_proj", hidden, heads.keys * heads.size, bias=bias),
        value=Linear("self_attn.v_proj", hidden, heads.keys * heads.size, bias=bias),
    )


def plain_mlp(config: ModelConfig, up: str, down: str, *, hidden: int, width: int) -> Mlp:
    """Two layers with biases, and no gate."""
    return Mlp(
        up=Linear(up, hidden, width, bias=True),
        down=Linear(down, width, hidden, bias=True),
        activation=config.activation,
    )
