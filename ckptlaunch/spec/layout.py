"""How a job is trained. None of it changes what is learnt."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ckptlaunch.job.choices import CheckpointFormat, Checkpointing, Dtype, Loss, Offload
from ckptlaunch.job.strategies import Strategy

FOLLOWS_MICRO_BATCH: Literal["follows micro_batch"] = "follows micro_batch"

# The job keys that the search chooses, in the order in which a plan shows them.
SEARCHED_KEYS = (
    "strategy",
    "micro_batch",
    "grad_accum",
    "activation_checkpointing",
    "offload",
    "sync_each_batch",
    "dtype",
    "loss",
    "mlp_tiles",
    "context_parallel",
    "checkpoint_format",
    "vllm_memory",
    "vllm_sleep",
)
# Those that compute the same in other pieces, each with its value when it is switched off.
REFORMULATION_KEYS = {"loss": "plain", "mlp_tiles": 1, "context_parallel": 1}
# A plan's summaries leave these out while they have these values.
SWITCHED_OFF = {**REFORMULATION_KEYS, "checkpoint_format": "full"}
# The main ones of those. The others follow from them, or matter under one strategy only.
SETUP_KEYS = ("strategy", "micro_batch", "activation_checkpointing", "offload")


@dataclass(frozen=True, kw_only=True)
class Layout:
    """Each field is the job key of the same name."""

    # The search chooses these.
    strategy: Strategy
    micro_batch: int
    activation_checkpointing: Checkpointing
    offload: Offload
    sync_each_batch: bool
    dtype: Dtype  # under mixed precision this decides only where the master weights are kept
    loss: Loss
    mlp_tiles: int
    context_parallel: int
    checkpoint_format: CheckpointFormat
    vllm_memory: float | None  # None without vLLM, and likewise the next three
    vllm_sleep: bool | None
    vllm_tensor_parallel: int | None
    vllm_gpus: int | None

    # These are the user's, or defaults.
    fsdp_version: Literal[1, 2]
    reentrant: bool
    offload_overlap: bool
    ddp_bucket_view: bool
    gather_for_generation: bool | None  # None for a job that generates nothing
    reduce_dtype: Dtype | None  # None: gradients are reduced in the dtype that they are made in

    # Read these two through the Spec's properties of the same names, which work them out.
    padded: bool | Literal["follows micro_batch"]
    eval_batch: int | Literal["follows micro_batch"]

    def changed(self, changes: Mapping[str, Any]) -> "Layout":
        """As `dataclasses.replace`, which is too slow for the thousands of layouts that a search makes."""
        layout = object.__new__(Layout)
        vars(layout).update(vars(self), **changes)
        if len(vars(layout)) != len(vars(self)):
            raise TypeError(f"A layout has no {', '.join(changes.keys() - vars(self).keys())}.")
        return layout

    @property
    def uses_fsdp1(self) -> bool:
        return self.strategy.uses_fsdp and self.fsdp_version == 1

    @property
    def uses_fsdp2(self) -> bool:
        return self.strategy.uses_fsdp and self.fsdp_version == 2

    @property
    def overwrites_synced_gradients(self) -> bool:
        """FSDP1 copies each synced gradient over the one on the host, and so cannot add up several."""
        return self.uses_fsdp1 and self.offload.moves_state

    @property
    def checkpoints(self) -> bool:
        return self.activation_checkpointing != "none"

    def checkpointed_layers(self, layers: int) -> int:
        """How many of a model's layers are checkpointed."""
        if isinstance(self.activation_checkpointing, int):
            return min(self.activation_checkpointing, layers)
        return layers if self.checkpoints else 0

    @property
    def optimizer_on_host(self) -> bool:
        if self.strategy.uses_fsdp:
            return self.offload.moves_state  # its one switch moves weights, gradients and optimizer together
        return self.strategy.uses_deepspeed and self.offload.optimizer

    @property
    def weights_on_host(self) -> bool:
        if self.strategy.uses_fsdp:
            return self.offload.moves_state
        return self.strategy.can_offload_params and self.offload.params
