"""The values that a job's keys may take, as types. Strategies and tasks have tables of their own."""

from collections.abc import Collection
from dataclasses import dataclass, fields
from typing import Literal

Mode = Literal["full", "lora", "qlora"]
Dtype = Literal["bf16", "fp16", "fp32"]
Precision = Literal["bf16", "fp16", "no"]
Attention = Literal["sdpa", "flash", "flash3", "eager"]
TrainerKind = Literal["transformers", "trl", "custom"]
Loss = Literal["plain", "fused", "half"]  # half: written by hand, on the 16-bit logits
FusedLoss = Literal["torch", "trl", "liger"]  # whose code a fused loss is
CheckpointFormat = Literal["full", "sharded"]
Kernels = Literal["none", "hub", "liger"]
Reference = Literal["none", "computed", "precomputed"]  # its log-probabilities, that is
Vllm = Literal["none", "colocate", "server"]
Quant = Literal["nf4", "fp4", "int8", "gptq", "awq"]
Checkpointing = Literal["none", "full"] | int  # or a number of layers

FOUR_BIT_QUANTS: tuple[Quant, ...] = ("nf4", "fp4")
BITSANDBYTES_QUANTS: tuple[Quant, ...] = (*FOUR_BIT_QUANTS, "int8")
CALIBRATED_QUANTS: tuple[Quant, ...] = ("gptq", "awq")  # only a checkpoint can bring these

# Two values of `lora_targets` that name no layer.
ALL_LINEAR = ("all-linear",)
PEFT_DEFAULT_TARGETS = ("peft-default",)


@dataclass(frozen=True, kw_only=True)
class Offload:
    """What is moved to host memory. It is false when nothing is."""

    activations: bool = False
    optimizer: bool = False
    params: bool = False

    @classmethod
    def named(cls, names: Collection[str]) -> "Offload":
        return cls(**dict.fromkeys(names, True))

    @property
    def names(self) -> tuple[str, ...]:
        """As a job's `offload` key lists them."""
        return tuple(name for name in OFFLOAD_NAMES if getattr(self, name))

    @property
    def moves_state(self) -> bool:
        """Whether the optimizer or the weights are on the host, as against activations alone."""
        return self.optimizer or self.params

    def __bool__(self) -> bool:
        return self.activations or self.moves_state


OFFLOAD_NAMES = tuple(part.name for part in fields(Offload))
