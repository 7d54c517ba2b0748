"""What each of the Trainer's optimizers keeps for a parameter."""

from typing import NamedTuple

from ckptlaunch.common.errors import InputError, did_you_mean, shown
from ckptlaunch.libraries.name_lists import name_list


class Optimizer(NamedTuple):
    moments: int
    moment_bytes: float | None = None  # None: the parameter's own dtype
    # Whole-model temporaries in a step. torch's `foreach` Adam takes the root of every second moment at once.
    foreach_temporaries: int = 0
    # fp32 temporaries of one parameter at a time.
    tensor_temporaries: int = 0
    factored: bool = False  # a row and a column vector for each matrix
    library: str | None = None
    # The state is in unified memory, which torch does not count and the driver moves to the host.
    paged: bool = False


# Bytes for one value of a moment.
_FP32 = 4
_BLOCKWISE_8BIT = 1 + _FP32 / 256  # one fp32 scale for each 256 values
_BLOCKWISE_4BIT = 0.5 + _FP32 / 128


def _bitsandbytes(*, moments: int, bits: int, paged: bool = False) -> Optimizer:
    moment_bytes = _BLOCKWISE_8BIT if bits == 8 else _FP32
    return Optimizer(moments=moments, moment_bytes=moment_bytes, library="bitsandbytes", paged=paged)


OPTIMIZERS = {
    "adamw_torch": Optimizer(moments=2, foreach_temporaries=1),
    "adamw_torch_fused": Optimizer(moments=2),
    "adamw_torch_8bit": Optimizer(moments=2, moment_bytes=_BLOCKWISE_8BIT, library="torchao"),
    "adamw_torch_4bit": Optimizer(moments=2, moment_bytes=_BLOCKWISE_4BIT, library="torchao"),
    "adafactor": Optimizer(moments=0, factored=True, tensor_temporaries=2),
    "sgd": Optimizer(moments=0),
    "adagrad": Optimizer(moments=1, foreach_temporaries=2),
    "rmsprop": Optimizer(moments=1, foreach_temporaries=1),
    "adamw_bnb_8bit": _bitsandbytes(moments=2, bits=8),
    "adamw_8bit": _bitsandbytes(moments=2, bits=8),
    "paged_adamw_8bit": _bitsandbytes(moments=2, bits=8, paged=True),
    "paged_adamw_32bit": _bitsandbytes(moments=2, bits=32, paged=True),
    "lion_8bit": _bitsandbytes(moments=1, bits=8),
    "lion_32bit": _bitsandbytes(moments=1, bits=32),
    "paged_lion_8bit": _bitsandbytes(moments=1, bits=8, paged=True),
    "paged_lion_32bit": _bitsandbytes(moments=1, bits=32, paged=True),
    "ademamix": _bitsandbytes(moments=3, bits=32),
    "ademamix_8bit": _bitsandbytes(moments=3, bits=8),
    "paged_ademamix_8bit": _bitsandbytes(moments=3, bits=8, paged=True),
    "paged_ademamix_32bit": _bitsandbytes(moments=3, bits=32, paged=True),
    "rmsprop_bnb": _bitsandbytes(moments=1, bits=32),
    "rmsprop_bnb_8bit": _bitsandbytes(moments=1, bits=8),
    "rmsprop_bnb_32bit": _bitsandbytes(moments=1, bits=32),
    "schedule_free_adamw": Optimizer(moments=2, foreach_temporaries=1, library="schedulefree"),
    "schedule_free_radam": Optimizer(moments=2, foreach_temporaries=1, library="schedulefree"),
    "schedule_free_sgd": Optimizer(moments=1, library="schedulefree"),
}

TORCH_ADAMW = ("adamw_torch", "adamw_torch_fused")  # DeepSpeed's own Adam can stand in for these
SGD_WITH_MOMENTUM = "sgd_momentum"  # for a hand-written loop: the Trainer has no name for it

# Names that the Trainer takes and whose state depends on settings that a job does not hold.
UNMODELLED = name_list(
    """adamw_torch_xla adamw_torch_npu_fused adamw_anyprecision stable_adamw grokadamw galore_adamw
    galore_adamw_8bit galore_adafactor galore_adamw_layerwise galore_adamw_8bit_layerwise
    galore_adafactor_layerwise lomo adalomo apollo_adamw apollo_adamw_layerwise"""
)
# Some that scripts make themselves. `custom` stands for any other.
_OF_SCRIPTS = name_list("custom muon dion soap shampoo sophia adan lamb came prodigy")

# The classes that a script may make itself, and whose state is no more than that of one in the table.
MODELLED_CLASSES = name_list(
    """Adam AdamW SGD Adafactor Adagrad RMSprop Adam8bit AdamW8bit PagedAdamW PagedAdamW8bit PagedAdamW32bit
    FusedAdam DeepSpeedCPUAdam DummyOptim"""
)


def is_modelled(name: str) -> bool:
    return name not in UNMODELLED and name not in _OF_SCRIPTS


def find_optimizer(name: str) -> Optimizer:
    """The optimizer of this name. AdamW stands in for one that is not modelled, whose plan says `unknown`."""
    if name == SGD_WITH_MOMENTUM:
        return Optimizer(moments=1)
    if not is_modelled(name):
        return OPTIMIZERS["adamw_torch"]
    if name not in OPTIMIZERS:
        hint = (
            did_you_mean(name, OPTIMIZERS)
            or " Use a name from TrainingArguments.optim, such as adamw_torch, or custom."
        )
        raise InputError(f"optimizer: unknown name {shown(name)}.{hint}")
    return OPTIMIZERS[name]
