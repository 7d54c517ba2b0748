"""What a script or a recipe says about its data: where it is, how long it trains on it, and how it is batched."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, Any, NamedTuple

from ckptlaunch.common.errors import InputError
from ckptlaunch.data.data_protocol import Source
from ckptlaunch.job import values
from ckptlaunch.job.origin import Origin
from ckptlaunch.libraries.name_lists import name_list
from ckptlaunch.libraries.trainer_table import is_on

if TYPE_CHECKING:
    from ckptlaunch.libraries.script import Script

TRAINER_EPOCHS = 3  # the default of `num_train_epochs`
_DATA_ARGUMENTS = name_list(
    """dataset_name train_file train_data train_data_path training_data_path data_path dataset_path data_file
    text_file dataset data"""
)


class Packing(StrEnum):
    """TRL's ways to fill a row with several samples."""

    WHOLE = "bfd"  # a sample that is longer than a row is cut
    SPLIT = "bfd_split"  # it goes on in another row
    WRAPPED = "wrapped"  # all text is joined, and sliced into rows


class Feeding(NamedTuple):
    """How a trainer takes its samples. The defaults are those of a job with no script."""

    most_steps: int | None = None  # which take the place of the epochs
    most_samples: int | None = None
    packing: Packing | None = None
    is_padding_free: bool = False
    groups_by_length: bool = False


@dataclass(frozen=True, kw_only=True)
class OwnData:
    owner: str  # "script" or "recipe"
    arguments: Mapping[str, Any]
    data_arguments: tuple[str, ...]  # those that may name the data, the likeliest first
    has_trainers_epochs: bool  # where the arguments state none
    joins_all_text: bool = False
    may_reshape_rows: bool  # code that we do not follow stands between the rows and the tokenizer

    @classmethod
    def of_script(cls, script: "Script") -> "OwnData":
        has_own_code = not script.names.isdisjoint(("map", "filter", "select"))
        is_formatted = "formatting_func" in script.trainer_keywords or "chat_template_path" in script.settings
        has_trainer = script.trainer not in ("custom", None)
        return cls(
            owner="script",
            arguments={**script.flag_defaults, **script.settings},
            data_arguments=tuple(sorted(_DATA_ARGUMENTS, key=lambda name: name not in script.settings)),
            has_trainers_epochs=has_trainer and "num_train_epochs" not in script.computed,
            # As in transformers' run_clm.py, where the name is from.
            joins_all_text="block_size" in script.flags,
            may_reshape_rows=script.trainer != "trl" or has_own_code or is_formatted,
        )

    @classmethod
    def of_recipe(cls, keys: Mapping[str, Any], *, is_of_a_framework: bool) -> "OwnData":
        """LLaMA-Factory's `dataset` is no path, and a framework has templates and defaults of its own."""
        return cls(
            owner="recipe",
            arguments=keys,
            data_arguments=() if is_of_a_framework else tuple(_DATA_ARGUMENTS),
            has_trainers_epochs=not is_of_a_framework,
            may_reshape_rows=is_of_a_framework or "chat_template_path" in keys,
        )

    @property
    def is_mixture(self) -> bool:
        """Whether it has TRL's or axolotl's list of data sets, which takes the place of `dataset_name`."""
        return isinstance(self.arguments.get("datasets"), list) and bool(self.arguments["datasets"])

    @property
    def source(self) -> Source | None:
        if self.is_mixture:
            return self._only_set_of_the_mixture()
        name = self._first(values.text, *self.data_arguments)
        return name and Source(
            name=name,
            config=self._first(values.text, "dataset_config", "dataset_config_name"),
            split=self._first(values.text, "dataset_train_split", "dataset_split", "train_split"),
            text_field=self.text_field,
        )

    def _only_set_of_the_mixture(self) -> Source | None:
        first, *others = self.arguments["datasets"]
        if others or not isinstance(first, dict) or not all(isinstance(each, str) for each in first.values()):
            return None
        if "path" not in first or not first.keys() <= {"path", "name", "split", "type", "ds_type"}:
            return None
        return Source(first["path"], first.get("name"), first.get("split"), self.text_field)

    @property
    def text_field(self) -> str | None:
        field: str | None = self._first(values.text, "dataset_text_field", "text_column", "text_column_name")
        return field

    @property
    def tokenizer(self) -> str | None:
        name: str | None = self._first(values.text, "tokenizer_name", "tokenizer_name_or_path")
        return name

    @property
    def epochs(self) -> tuple[float, Origin] | None:
        """None if only a run would show them."""
        if stated := self._first(values.epochs, "num_train_epochs", "num_epochs", "epochs"):
            return stated, Origin.SCRIPT
        return (TRAINER_EPOCHS, Origin.SCRIPT_DEFAULT) if self.has_trainers_epochs else None

    @property
    def feeding(self) -> Feeding:
        sampling = values.word(self.arguments.get("train_sampling_strategy"))
        return Feeding(
            most_steps=self._first(values.token_total, "max_steps", "max_train_steps"),
            most_samples=self._first(values.token_total, "max_train_samples", "max_samples"),
            packing=self._packing,
            is_padding_free=is_on(self.arguments, "padding_free"),
            groups_by_length=sampling == "group_by_length" or is_on(self.arguments, "group_by_length"),
        )

    @property
    def _packing(self) -> Packing | None:
        if any(is_on(self.arguments, name) for name in ("packing", "sample_packing", "neat_packing")):
            return Packing(self._first(values.choice(*Packing), "packing_strategy") or Packing.WHOLE)
        return Packing.WRAPPED if self.joins_all_text else None

    def _first(self, parse: values.Parser, *names: str) -> Any:
        """The first of these arguments that has a value which means something. A `max_steps` of -1 has none."""
        for name in names:
            value = self.arguments.get(name)
            if not isinstance(value, bool) and values.word(value) not in ("none", "null"):
                with suppress(InputError):
                    return parse(value)
        return None
