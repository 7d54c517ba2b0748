"""The parts of one block of a model. Each block has its own, so a model may mix several kinds.

A part says which weights it has, and how its code is written as far as that changes which tensors are alive.
`estimate.replay` has the code that goes with each.
"""

from typing import Literal, NamedTuple, TypeAlias

NormKind = Literal[
    "rms",  # casts back to the input's dtype, then scales; only this kind has a hub kernel
    "rms_fp32",  # scales in fp32, then casts back
    "gemma",  # likewise, with the weight as the second operand
    "layer",  # nn.LayerNorm
    "bare",  # a LayerNorm in fp32 with no weights
]
Rotary = Literal[
    "half",  # rotates the two halves of each head
    "partial",  # slices part of each head off, rotates that, and joins them again
    "fp32",  # as "half", with fp32 tables
    "pairs",  # rotates two halves apart, and joins them
    "none",
]
Wiring = Literal[
    "pre",  # a norm before each branch
    "post",  # a norm after each branch
    "sandwich",  # both
    "parallel",  # both branches read the block's input, each through a norm of its own
    "shared",  # both branches read the output of one norm
]
ExpertStyle = Literal["mixtral", "qwen", "deepseek", "gpt_oss"]  # they route and gate differently

ACTIVATIONS = ("silu", "swish", "gelu", "gelu_pytorch_tanh", "gelu_new", "relu")  # those that are replayed


class Linear(NamedTuple):
    """An `nn.Linear`: what bitsandbytes quantises and LoRA adapts."""

    name: str  # its path in the block
    inputs: int
    outputs: int
    bias: bool = False
    path: str = ""  # in the whole model, with `{}` for the block's number; empty where that is not known

    @property
    def short_name(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def columns(self) -> int:
        """The parameters of one output: its weights, and its bias if there is one."""
        return self.inputs + 1 if self.bias else self.inputs

    @property
    def parameters(self) -> int:
        return self.columns * self.outputs


class Norm(NamedTuple):
    kind: NormKind
    size: int  # of the rows that it normalises

    @property
    def parameters(self) -> int:
        if self.kind == "bare":
            return 0
        return 2 * self.size if self.kind == "layer" else self.size


class SeparateProjections(NamedTuple):
    """Queries, keys and values, each from a layer of its own."""

    query: Linear
    key: Linear
    value: Linear
    query_norm: Norm | None = None
    key_norm: Norm | None = None

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.query, self.key, self.value

    @property
    def norms(self) -> tuple[Norm | None, ...]:
        return self.query_norm, self.key_norm


class JoinedProjections(NamedTuple):
    """Queries, keys and values, cut from the output of one layer."""

    qkv: Linear
    cut_by: Literal["split", "slices"]
    cached_in_transformers4: bool = False  # the model kept its KV cache even while it trained

    @property
    def linears(self) -> tuple[Linear, ...]:
        return (self.qkv,)

    @property
    def norms(self) -> tuple[Norm | None, ...]:
        return ()


class LatentProjections(NamedTuple):
    """DeepSeek's: keys and values are expanded from one low-rank vector, and queries may be too."""

    compress_query: Linear | None
    query_norm: Norm | None
    query: Linear
    compress: Linear  # gives the latent vector, and the rotary part of the keys
    latent_norm: Norm
    expand: Linear

    @property
    def linears(self) -> tuple[Linear, ...]:
        always = (self.query, self.compress, self.expand)
        return (self.compress_query, *always) if self.compress_query else always

    @property
    def norms(self) -> tuple[Norm | None, ...]:
        return self.query_norm, self.latent_norm


Projections: TypeAlias = SeparateProjections | JoinedProjections | LatentProjections


class Heads(NamedTuple):
    """The heads of an attention layer."""

    queries: int
    keys: int  # and as many of values
    size: int  # of a query or key head
    value_size: int
    rotary_size: int  # the part of `size` that is rotated


class SelfAttention(NamedTuple):
    """Causal softmax attention."""

    heads: Heads
    projections: Projections
    output: Linear
    rotary: Rotary
    window: int | None = None
    dropout: bool = False
    softcap: bool = False  # the scores go through a tanh
    sinks: bool = False  # each head has a learned extra score
    fp32_softmax: bool = True

    @property
    def linears(self) -> tuple[Linear, ...]:
        return *self.projections.linears, self.output

    @property
    def other_parameters(self) -> int:
        sinks = self.heads.queries if self.sinks else 0
        return sinks + sum(norm.parameters for norm in self.projections.norms if norm)


# What mixes tokens with each other. A new kind has `linears` and `other_parameters`, joins this union, and
# has an entry in `estimate.replay.block`.
Mixer: TypeAlias = SelfAttention


class Mlp(NamedTuple):
    up: Linear
    down: Linear
    activation: str
    gate: Linear | None = None
    gate_in_up: bool = False  # `up` is twice as wide, and half of its output is the gate
    dropout: bool = False  # the branch's dropout is inside this module, and so inside its tiles

    @property
    def linears(self) -> tuple[Linear, ...]:
        return (self.gate, self.up, self.down) if self.gate else (self.up, self.down)


class Experts(NamedTuple):
    """A mixture of gated MLPs."""

    style: ExpertStyle
    total: int
    active: int  # for each token
    hidden: int
    width: int
    activation: str
    shared: Mlp | None = None  # every token goes through this one

    @property
    def bias(self) -> bool:
        return self.style == "gpt_oss"

    @property
    def always_fused(self) -> bool:
        """Whether they were 3-D tensors in transformers 4 too."""
        return self.style == "gpt_oss"

    @property
    def router(self) -> Linear:
        name = "mlp.router" if self.style == "gpt_oss" else "mlp.gate"
        return Linear(name, self.hidden, self.total, bias=self.bias)

    @property
    def gate_up(self) -> Linear:
        """One expert's slice of the first of the two 3-D tensors that hold them all."""
        return Linear("mlp.experts.gate_up_proj", self.hidden, 2 * self.width, bias=self.bias)

    @property
    def down(self) -> Linear:
        """One expert's slice of the second."""
        return Linear("mlp.experts.down_proj", self.width, self.hidden, bias=self.bias)

    @property
    def separate(self) -> Mlp:
        """One expert as transformers 4 built it. `lora_targets` still uses these names."""
        gate, up, down = (
            ("w1", "w3", "w2") if self.style == "mixtral" else ("gate_proj", "up_proj", "down_proj")
        )
        return Mlp(
            gate=Linear(f"mlp.experts.{gate}", self.hidden, self.width),
            up=Linear(f"mlp.experts.{up}", self.hidden, self.width),
            down=Linear(f"mlp.experts.{down}", self.width, self.hidden),
            activation=self.activation,
        )

    @property
    def linears(self) -> tuple[Linear, ...]:
        """The layers that are `nn.Linear` in every release, which the router and the routed experts are not."""
        return self.shared.linears if self.shared else ()

    @property
    def routed_parameters(self) -> int:
        return self.router.parameters + self.total * (self.gate_up.parameters + self.down.parameters)


_NORMS_OF_A_BLOCK: dict[Wiring, int] = {"pre": 2, "post": 2, "sandwich": 4, "parallel": 2, "shared": 1}


class Block(NamedTuple):
    """One layer of a known family: a mixer and a feed-forward branch, each added to the residual stream."""

    mixer: Mixer
    feed_forward: Mlp | Experts
    norm: Norm
    wiring: Wiring = "pre"
    dropout: bool = False  # on each branch's output
    scaled_branches: bool = False
    holds_mixer_output: bool = False  # in a variable of its own, until the block returns

    @property
    def linears(self) -> tuple[Linear, ...]:
        """In the order in which they are called."""
        return self.mixer.linears + self.feed_forward.linears

    @property
    def experts(self) -> Experts | None:
        return self.feed_forward if isinstance(self.feed_forward, Experts) else None

    @property
    def attentions(self) -> tuple[SelfAttention, ...]:
        mixers: tuple[object, ...] = (self.mixer,)
        return tuple(mixer for mixer in mixers if isinstance(mixer, SelfAttention))

    @property
    def has_known_mlp(self) -> bool:
        """Whether it has a dense MLP, which can run in tiles."""
        return isinstance(self.feed_forward, Mlp)

    @property
    def bare_weights(self) -> tuple["BareWeight", ...]:
        """It has none but its experts', which `experts` describes."""
        return ()

    @property
    def other_parameters(self) -> int:
        """Those outside linear layers and experts: norms, mostly."""
        return self.mixer.other_parameters + _NORMS_OF_A_BLOCK[self.wiring] * self.norm.parameters

    @property
    def parameters(self) -> int:
        routed = self.experts.routed_parameters if self.experts else 0
        return sum(linear.parameters for linear in self.linears) + routed + self.other_parameters


class BareWeight(NamedTuple):
    """A weight of two or more dimensions that is no linear layer's, such as a stack of fused experts."""

    name: str
    path: str  # as a `Linear`'s
    rows: int
    columns: int
    stacked: int = 1
    # Of the layers that it was in transformers 4, by which PEFT still adapts it.
    old_names: tuple[str, ...] = ()

    @property
    def parameters(self) -> int:
        return self.rows * self.columns * self.stacked

    @property
    def slice(self) -> Linear:
        return Linear(self.name, self.columns, self.rows)

    @property
    def old_layers(self) -> tuple[Linear, ...]:
        """Under the names and paths that `lora_targets` is matched against."""

        def renamed(path: str, old_name: str) -> str:
            return f"{path.removesuffix('.weight').rpartition('.')[0]}.{old_name}"

        return tuple(
            self.slice._replace(name=renamed(self.name, old), path=renamed(self.path, old))
            for old in self.old_names
        )


class OpaqueBlock(NamedTuple):
    """Weights whose code has no formula: a block of a traced model, or a vision tower."""

    linears: tuple[Linear, ...] = ()
    bare_weights: tuple[BareWeight, ...] = ()
    other_parameters: int = 0

    # Of a traced block.
    trace_name: str = ""  # which of the traced blocks it is like
    attentions: tuple[SelfAttention, ...] = ()
    has_known_mlp: bool = False

    @property
    def experts(self) -> None:
        """Its fused experts are among the bare weights."""

    @property
    def parameters(self) -> int:
        in_linears = sum(linear.parameters for linear in self.linears)
        return in_linears + sum(weight.parameters for weight in self.bare_weights) + self.other_parameters
