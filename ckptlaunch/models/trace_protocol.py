"""The JSON that `models.traced_shape` and its child process, `weightless.architecture`, exchange.

Answers are cached on disk, so a change to any of these records needs a new `FORMAT`.
"""

from typing import Any, TypedDict

from ckptlaunch.job.choices import Attention

FORMAT = 2

LENGTHS = (128, 256, 384)  # three evenly spaced points fix a + b × length + c × length²
BATCH = 256  # large, so that no peak moves from weights to activations between the lengths


class RemoteCode(TypedDict):
    """Where a model's own code is, when the user has allowed it to run."""

    location: str
    revision: str


class TracedAdapters(TypedDict):
    rank: int
    targets: list[str]
    dropout: bool
    width: int


class TraceSetting(TypedDict):
    """All that a trace of activations depends on."""

    weight_width: int
    autocast: bool
    adapters: TracedAdapters | None
    attention: Attention
    padded: bool


class TraceRequest(TypedDict):
    config: dict[str, Any]
    remote: RemoteCode | None
    settings: list[TraceSetting]


class TracedLinear(TypedDict):
    name: str
    inputs: int
    outputs: int
    bias: bool


class TracedWeights(TypedDict):
    linears: list[TracedLinear]
    parameters: int  # in all, with those of the linear layers


class Structure(TypedDict):
    """A model's weights."""

    model_type: str
    vocab: int
    hidden: int
    tied: bool
    kinds: dict[str, TracedWeights]  # each distinct block, by a name
    order: list[str]  # that name, for each layer
    rest: TracedWeights  # all but the blocks, the token embedding and the head


class UnitFigures(TypedDict):
    """A block or the head in one pass. All but `flops` are bytes, and the unit's input counts as its own."""

    forward_peak: int
    kept: int  # from its forward until its backward
    backward_peak: int
    input: int
    flops: int  # of its forward


class TracedPass(TypedDict):
    """One forward and backward pass of `BATCH` sequences."""

    blocks: dict[str, UnitFigures]  # by kind
    head: UnitFigures
    shared: int  # bytes of masks, position biases and an encoder's output, as if each sequence had its own


class TraceAnswer(TypedDict, total=False):
    """Holds the first two keys, or one of the last two."""

    structure: Structure
    passes: list[list[TracedPass]]  # for each setting, one for each of `LENGTHS`
    missing_name: str  # what a library lacks that the trace must patch
    error: str
