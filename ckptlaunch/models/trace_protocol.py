"""What a trace of a model's code holds. `weightless` writes it as JSON, and `estimate.replay.traced` replays it.

A trace splits each unit, such as a block, into calls of parts that the estimator knows, and the glue between them.
The known parts are linear layers, attention and a few more. They are only named, so one trace serves any adapters,
quantisation and attention kernel. The glue is measured, at three lengths.

Traces are cached on disk and shipped with the catalogue, so a change to these records needs a new `FORMAT`.
"""

from typing import Any, Literal, NamedTuple, TypedDict

FORMAT = 3

# A figure at each of a trace's three lengths. They are once, twice and three times the shortest.
Curve = list[int]

# The tensors that a known part takes or gives have numbers. The unit's input has this one.
UNIT_INPUT = 0


def parabola(curve: Curve) -> tuple[float, float, float]:
    """The a, b and c of a + b × n + c × n², where n is the length in units of the shortest.

    A figure that grows more and more slowly is continued in a straight line, which can only be too high.
    """
    once, twice, thrice = curve
    square = max((thrice - 2 * twice + once) / 2, 0)
    linear = max(thrice - twice - 5 * square, 0)
    return max(thrice - 3 * linear - 9 * square, 0), linear, square


class RemoteCode(TypedDict):
    """Where a model's own code is, when the user has allowed it to run."""

    location: str
    revision: str


class Setting(NamedTuple):
    """All that the glue depends on. Each setting is traced when it is first needed."""

    of_tower: bool = False  # and not of the language model
    weight_width: int = 2
    autocast: bool = False
    trained: bool = False  # the weights need gradients
    linears_keep_dtype: bool = False  # under autocast, as quantised layers do
    eager: bool = False  # of attention that is not a known part
    kernels: tuple[str, ...] = ()  # the packages whose kernels run in place of torch's fallbacks


class Request(TypedDict):
    config: dict[str, Any]
    remote: RemoteCode | None
    setting: Setting | None  # None asks for the structure


class Piece(TypedDict):
    """A tensor. `id` numbers its storage, and is None for one that the unit does not own."""

    id: int | None
    numel: Curve
    width: int
    needs_grad: bool


class Glue(TypedDict):
    """A stretch of operations, by the bytes that are live in it. Tensors with a number are not among them."""

    step: Literal["glue"]
    peaks: list[Curve]  # the highest of these is its peak
    level: Curve  # at its end
    bare_peaks: list[Curve]  # the same two where nothing is saved for backward
    bare_level: Curve
    saves: bool


class Event(TypedDict, total=False):
    """Something that happens to a numbered tensor, or the finished gradient of a weight that the glue uses."""

    step: Literal["make", "drop", "save", "release", "gradient"]
    id: int
    size: Curve


class Call(TypedDict):
    """A call of a known part."""

    step: Literal["call"]
    part: dict[str, Any]  # its `kind`, and the fields of its record in `block_parts`
    inputs: list[Piece]
    output: Piece
    backward: "CallBackward | None"


class CallBackward(TypedDict):
    before: list[Glue | Event]  # since the backward of the next call
    gradient: int | None  # of the output
    is_last_use: bool  # of that gradient
    input_gradients: list[int | None]


class GlueWork(TypedDict):
    half_flops: Curve
    single_flops: Curve
    attention_flops: Curve
    written: Curve
    kernels: Curve


class Unit(TypedDict):
    """One forward and backward pass through a stretch of the model."""

    input: Piece | None
    output: Piece
    forward: list[Glue | Event | Call]
    output_gradient: int | None
    backward_end: list[Glue | Event]  # after the backward of the first call
    input_gradient: int | None
    forward_work: GlueWork
    backward_work: GlueWork


class Trace(TypedDict):
    """The language model or the tower, under one setting."""

    batch: int
    length: int  # the shortest
    pools_batch: bool  # only the product of the batch and the length counts

    before: Unit  # the first block
    blocks: dict[str, Unit]  # by kind
    order: list[str]  # the kinds as they ran
    between: list[Unit]  # whatever the model does between two blocks
    after: Unit  # the last block, up to the head
    own_loss: Unit | None  # the head and the loss, unless they are transformers' usual ones
    shared: Curve  # bytes that the blocks hold together, and that no unit counts


class Weights(TypedDict):
    """Each entry has the fields of its record in `block_parts`."""

    linears: list[dict[str, Any]]
    tensors: list[dict[str, Any]]
    vectors: int  # the parameters of all the others


class Kind(TypedDict):
    weights: Weights
    attentions: list[dict[str, Any]]
    has_known_mlp: bool


class Structure(TypedDict):
    """What a model is made of."""

    traced_with: str  # the release of transformers
    model_type: str
    vocab: int
    hidden: int
    tied: bool
    has_head: bool
    scaled_logits: bool
    logit_softcap: bool
    kinds: dict[str, Kind]  # each distinct block, by the number of its first layer
    order: list[str]  # the kind of each layer
    tower: Weights
    others: Weights  # all but the blocks, the tower, the token embedding and the head

    has_experts: bool
    has_own_attention: bool  # some block's attention is glue
    supports_context_parallel: bool
    kernel_packages: list[str]
    refused_targets: dict[str, str]  # the linear layers that cannot take an adapter, and why
    vision: dict[str, Any] | None


class Answer(TypedDict, total=False):
    """Holds `error`, or else traces and, if it was asked for, the structure."""

    structure: Structure
    traces: list[tuple[Setting, Trace]]
    error: str
    is_unknown_type: bool
