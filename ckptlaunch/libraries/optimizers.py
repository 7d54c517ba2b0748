"""What each of the Trainer's optimizers keeps for a parameter."""

from typing import NamedTuple

from ckptlaunch.common.errors import InputError, did_you_mean, shown


class Optimizer(NamedTuple):
    moments: int
    moment_bytes: float | None = None  # None: the parameter's own dtype
    # Whole-model temporaries in a step. torch's `foreach` Adam takes the root of every second moment at once.
    foreach_temporaries: int = 0
    # fp32 temporaries of one parameter at a time.
    tensor_temporaries: int = 0
    factored: bool = False  # a row and a column vector for each matrix
    library: str | None = None
    paged: bool = (
        False  # state in unified memory, which torch does not count and the driver moves to the host
    )


_BLOCKWISE_8BIT = 1 + 4 / 256  # one fp32 scale for each 256 values


def _bitsandbytes(moments: int, bits: int, paged: bool = False) -> Optimizer:
    return Optimizer(moments, _BLOCKWISE_8BIT if bits == 8 else 4, library="bitsandbytes", paged=paged)


OPTIMIZERS = {
    "adamw_torch": Optimizer(2, foreach_temporaries=1),
    "adamw_torch_fused": Optimizer(2),
    "adamw_torch_8bit": Optimizer(2, _BLOCKWISE_8BIT, library="torchao"),
    "adamw_torch_4bit": Optimizer(2, 0.5 + 4 / 128, library="torchao"),
    "adafactor": Optimizer(0, factored=True, tensor_temporaries=2),
    "sgd": Optimizer(0),
    "adagrad": Optimizer(1, foreach_temporaries=2),
    "rmsprop": Optimizer(1, foreach_temporaries=1),
    "adamw_bnb_8bit": _bitsandbytes(2, 8),
    "adamw_8bit": _bitsandbytes(2, 8),
    "paged_adamw_8bit": _bitsandbytes(2, 8, paged=True),
    "paged_adamw_32bit": _bitsandbytes(2, 32, paged=True),
    "lion_8bit": _bitsandbytes(1, 8),
    "lion_32bit": _bitsandbytes(1, 32),
    "paged_lion_8bit": _bitsandbytes(1, 8, paged=True),
    "paged_lion_32bit": _bitsandbytes(1, 32, paged=True),
    "ademamix": _bitsandbytes(3, 32),
    "ademamix_8bit": _bitsandbytes(3, 8),
    "paged_ademamix_8bit": _bitsandbytes(3, 8, paged=True),
    "paged_ademamix_32bit": _bitsandbytes(3, 32, paged=True),
    "rmsprop_bnb": _bitsandbytes(1, 32),
    "rmsprop_bnb_8bit": _bitsandbytes(1, 8),
    "rmsprop_bnb_32bit": _bitsandbytes(1, 32),
    "schedule_free_adamw": Optimizer(2, foreach_temporaries=1, library="schedulefree"),
    "schedule_free_radam": Optimizer(2, foreach_temporaries=1, library="schedulefree"),
    "schedule_free_sgd": Optimizer(1, library="schedulefree"),
}

SGD_WITH_MOMENTUM = "sgd_momentum"  # for a hand-written loop: the Trainer has no name for it

# Names that the Trainer takes and whose state depends on settings that a job does not hold.
UNMODELLED = (
    *("adamw_torch_xla", "adamw_torch_npu_fused", "adamw_anyprecision", "stable_adamw", "grokadamw"),
    *("galore_adamw", "galore_adamw_8bit", "galore_adafactor", "galore_adamw_layerwise"),
    *("galore_adamw_8bit_layerwise", "galore_adafactor_layerwise", "lomo", "adalomo"),
    *("apollo_adamw", "apollo_adamw_layerwise"),
)


def find_optimizer(name: str) -> Optimizer:
    if name == SGD_WITH_MOMENTUM:
        return Optimizer(1)
    if name in UNMODELLED:
        return OPTIMIZERS["adamw_torch"]
    if name not in OPTIMIZERS:
        hint = (
            did_you_mean(name, OPTIMIZERS) or " Use a name from TrainingArguments.optim, such as adamw_torch."
        )
        raise InputError(f"optimizer: unknown name {shown(name)}.{hint}")
    return OPTIMIZERS[name]
