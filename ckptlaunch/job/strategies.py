"""The table of strategies. Other code asks a strategy for its properties, and never for its name."""

from dataclasses import dataclass
from enum import StrEnum

from ckptlaunch.job.choices import Offload


class Backend(StrEnum):
    """A library that shards."""

    FSDP = "fsdp"
    DEEPSPEED = "deepspeed"


@dataclass(frozen=True, kw_only=True, eq=False)
class Strategy:
    """A way to spread training over ranks."""

    name: str
    summary: str  # what it does, as a plan's reason says it
    aliases: tuple[str, ...] = ()
    backend: Backend | None = None  # None where every rank holds everything
    one_process: bool = False

    # What each rank holds only a part of. Every backend shards the optimizer's state.
    shards_gradients: bool = False
    shards_weights: bool = False
    keeps_gathered_weights: bool = False  # from a block's forward until its backward
    shards_within_node: bool = False  # and the nodes are copies of each other

    state_offloads: tuple[Offload, ...] = ()  # the ways in which it can move weights or optimizer state
    useful_on_one_gpu: bool = False  # as nothing simpler offloads in its way, or keeps its master weights

    # Its name in the libraries.
    fsdp1_name: str | None = None
    zero_stage: int | None = None

    rehearsal_stand_in: str | None = None  # the nearest strategy that runs without weights, if it does not

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return strategy_named, (self.name,)  # a copy must be the table's own row, as rows compare by identity

    @property
    def is_sharded(self) -> bool:
        return self.backend is not None

    @property
    def uses_ddp(self) -> bool:
        return not self.is_sharded and not self.one_process

    @property
    def uses_fsdp(self) -> bool:
        return self.backend is Backend.FSDP

    @property
    def uses_deepspeed(self) -> bool:
        return self.backend is Backend.DEEPSPEED

    @property
    def partitions_on_load(self) -> bool:
        """Whether the model is built inside DeepSpeed's `zero.Init`, which cuts up each weight as it is made."""
        return self.uses_deepspeed and self.shards_weights

    @property
    def needs_the_least_memory(self) -> bool:
        """Whether no strategy of its backend shards more."""
        return self.shards_weights and not self.keeps_gathered_weights and not self.shards_within_node

    @property
    def can_offload_params(self) -> bool:
        return any(offload.params for offload in self.state_offloads)


_OPTIMIZER = Offload(optimizer=True)
_PARAMS = Offload(params=True)
_ALL_STATE = Offload(optimizer=True, params=True)

# From the simplest to the strangest, which is how the planner breaks a tie.
_TABLE = (
    Strategy(
        name="single",
        summary="one GPU holds everything",
        one_process=True,
        useful_on_one_gpu=True,
    ),
    Strategy(
        name="ddp",
        summary="each GPU holds the whole model, and only gradients are exchanged",
        fsdp1_name="NO_SHARD",
    ),
    Strategy(
        name="fsdp",
        summary="weights, gradients and optimizer state are sharded",
        aliases=("full_shard",),
        backend=Backend.FSDP,
        shards_gradients=True,
        shards_weights=True,
        state_offloads=(_ALL_STATE,),
        useful_on_one_gpu=True,
        fsdp1_name="FULL_SHARD",
    ),
    Strategy(
        name="fsdp-grad-op",
        summary="everything is sharded, but gathered weights stay whole until backward",
        aliases=("shard_grad_op",),
        backend=Backend.FSDP,
        shards_gradients=True,
        shards_weights=True,
        keeps_gathered_weights=True,
        state_offloads=(_ALL_STATE,),
        fsdp1_name="SHARD_GRAD_OP",
    ),
    Strategy(
        name="fsdp-hybrid",
        summary="each node shards its own copy of the model",
        aliases=("hybrid_shard",),
        backend=Backend.FSDP,
        shards_gradients=True,
        shards_weights=True,
        shards_within_node=True,
        state_offloads=(_ALL_STATE,),
        fsdp1_name="HYBRID_SHARD",
        rehearsal_stand_in="fsdp",
    ),
    Strategy(
        name="zero1",
        summary="optimizer state is sharded",
        backend=Backend.DEEPSPEED,
        state_offloads=(_OPTIMIZER,),
        zero_stage=1,
        rehearsal_stand_in="ddp",
    ),
    Strategy(
        name="zero2",
        summary="optimizer state and gradients are sharded",
        backend=Backend.DEEPSPEED,
        shards_gradients=True,
        state_offloads=(_OPTIMIZER,),
        useful_on_one_gpu=True,
        zero_stage=2,
        rehearsal_stand_in="ddp",
    ),
    Strategy(
        name="zero3",
        summary="weights, gradients and optimizer state are sharded",
        backend=Backend.DEEPSPEED,
        shards_gradients=True,
        shards_weights=True,
        state_offloads=(_OPTIMIZER, _PARAMS, _ALL_STATE),
        useful_on_one_gpu=True,
        zero_stage=3,
        rehearsal_stand_in="fsdp",
    ),
)
STRATEGIES = {strategy.name: strategy for strategy in _TABLE}


def strategy_named(name: str) -> Strategy:
    return STRATEGIES[name]


def unsharded_strategy(*, one_process: bool) -> Strategy:
    return next(row for row in _TABLE if not row.is_sharded and row.one_process == one_process)


def leanest_strategy(backend: Backend) -> Strategy:
    return next(row for row in _TABLE if row.backend is backend and row.needs_the_least_memory)


def fsdp2_strategy(*, reshards_after_forward: bool, has_replicas: bool) -> Strategy:
    """The strategy that FSDP2's two settings make. Where none has both, it is the one that keeps its weights."""
    alike = [row for row in _TABLE if row.uses_fsdp and row.keeps_gathered_weights != reshards_after_forward]
    return next((row for row in alike if row.shards_within_node == has_replicas), alike[0])


def fsdp1_strategy(fsdp1_name: str) -> Strategy:
    """The strategy that FSDP1 has this name for. HYBRID_SHARD_ZERO2 has none of its own, and gets the nearest."""
    nearest = fsdp2_strategy(reshards_after_forward=False, has_replicas=True)
    return next((row for row in _TABLE if row.fsdp1_name == fsdp1_name), nearest)


def zero_strategy(stage: int) -> Strategy | None:
    return next((row for row in _TABLE if row.zero_stage == stage), None)
