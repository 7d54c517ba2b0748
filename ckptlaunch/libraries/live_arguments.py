"""Read job keys off a real TrainingArguments, which no longer knows which of its values were given."""

from enum import Enum
from typing import Any, NamedTuple

from ckptlaunch.libraries.trainer_table import (
    ARGUMENTS,
    DEFAULT_EVAL_BATCH,
    EVAL_BATCH,
    LIGER,
    LIGER_OPTIONS,
    PARALLELISM,
    evaluates,
    readable_job_keys,
    trainer_defaults,
)

_READ_KEYS = ("micro_batch", "grad_accum", "optimizer", "seq_len", "compile")


class LiveArguments(NamedTuple):
    """A script's arguments, by job key."""

    values: dict[str, Any]
    defaults: dict[str, Any]
    evaluates: bool

    def is_explicit(self, key: str) -> bool:
        """Whether the script must have set the key, as it is not at its default."""
        return key in self.values and self.values[key] != self.defaults.get(key)

    @property
    def samples_per_rank(self) -> int:
        return _samples_per_rank(self.values)

    @property
    def sets_its_batch(self) -> bool:
        return self.samples_per_rank != _samples_per_rank(self.defaults)


def _samples_per_rank(keys: dict[str, Any]) -> int:
    return int(keys["micro_batch"] * keys["grad_accum"])


def read_live_arguments(args: Any) -> LiveArguments:
    names = [ARGUMENTS[key].name for key in _READ_KEYS]
    names += ["bf16", "fp16", LIGER, LIGER_OPTIONS, EVAL_BATCH, PARALLELISM, "eval_strategy", "do_eval"]
    arguments = {name: _plain(getattr(args, name, None)) for name in names}
    values = {"mixed_precision": "no", "optimizer": arguments["optim"], **readable_job_keys(arguments)}

    defaults = {**trainer_defaults(trainer_kind(args)), "eval_batch": DEFAULT_EVAL_BATCH, "compile": False}
    # These two differ between TRL's configs and between releases, so the class is asked.
    declared = type(args).__dataclass_fields__
    for key in ("optimizer", "seq_len"):
        if field := declared.get(ARGUMENTS[key].name):
            defaults[key] = _plain(field.default)
    return LiveArguments(values, defaults, evaluates(arguments))


def trainer_kind(trainer_or_arguments: object) -> str:
    """The job's `trainer` for a Trainer, or for its arguments."""
    classes = type(trainer_or_arguments).__mro__
    return "trl" if any(each.__module__.startswith("trl.") for each in classes) else "transformers"


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, Enum) else value
