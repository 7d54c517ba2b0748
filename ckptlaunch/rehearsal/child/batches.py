"""Read how long a script's batches can get, and make each one that long."""

import copy
import itertools
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from accelerate.data_loader import IterableDatasetShard
from torch.utils.data import DataLoader

from ckptlaunch.common import patching
from ckptlaunch.rehearsal.child.hollow import HollowMode, is_hollow

_SURVEY_SECONDS, _SURVEY_BATCHES = 5, 5000


@dataclass
class Survey:
    """What one loader's batches are like, over every rank's share of the data."""

    lengths: set[int] = field(default_factory=set)
    batches: int = 0
    padding: bool = False
    always_pads: bool = False  # even the longest sample of a batch, as `padding="max_length"` does
    complete: bool = False


def token_ids(batch: Any) -> torch.Tensor | None:
    if isinstance(batch, torch.Tensor):
        return batch if batch.ndim == 2 and not batch.is_floating_point() else None
    if isinstance(batch, Mapping):
        batch = [batch.get("input_ids"), *batch.values()]
    items = batch if isinstance(batch, list | tuple) else ()
    return next((ids for item in items[:64] if (ids := token_ids(item)) is not None), None)


def is_flattened(batch: Any) -> bool:
    """Its samples are joined in one row, as TRL's padding-free collator does."""
    return isinstance(batch, Mapping) and "cu_seq_lens_q" in batch and len(batch["input_ids"]) == 1


def attention_mask(batch: Any) -> torch.Tensor | None:
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    return mask if isinstance(mask, torch.Tensor) and mask.ndim == 2 and not is_hollow(mask) else None


def stretched(batch: Any, old: int, new: int) -> Any:
    """Every tensor with a column for each token gets more columns, like its last."""

    def longer(value: Any, name: str = "") -> Any:
        if not isinstance(value, torch.Tensor) or value.ndim < 2 or value.shape[1] != old:
            return value
        more = value[:, -1:].repeat_interleave(new - old, dim=1)
        if name == "position_ids":
            more = more + torch.arange(1, new - old + 1)
        elif name == "labels" and value.ndim == 2:
            more = more.clamp(min=0)  # a loss may keep only the tokens that count
        return torch.cat([value, more], dim=1)

    if isinstance(batch, Mapping):
        result: Any = copy.copy(batch)
        result.update({name: longer(value, name) for name, value in batch.items()})
        return result
    return [longer(value) for value in batch] if isinstance(batch, list | tuple) else longer(batch)


class Batches:
    def __init__(self, mode: HollowMode, length: int | None) -> None:
        """With a `length`, batches are stretched to it, or to the longest in the data."""
        self.mode, self.length = mode, length
        self.truncation = 0  # the longest `max_length` that the script gave its tokenizer
        self.latest: Survey | None = None  # of the loader that last gave a batch
        self.passes = 0
        self._surveys: dict[Any, Survey] = {}

    def install(self) -> None:
        patching.around("torch.utils.data:DataLoader.__iter__")(self._batches_of)
        patching.around(
            "torch.utils.data:DataLoader.__iter__",
            "accelerate.data_loader:DataLoaderShard.__iter__",
            "accelerate.data_loader:DataLoaderDispatcher.__iter__",
        )(self._endless)

        @patching.around("transformers:PreTrainedTokenizerBase._get_padding_truncation_strategies")
        def note_truncation(decide: Any, *args: Any, **kwargs: Any) -> Any:
            decided = decide(*args, **kwargs)
            if decided[1].value != "do_not_truncate" and kwargs.get("max_length"):
                self.truncation = max(self.truncation, kwargs["max_length"])
            return decided

        @patching.around("torch.utils.data.dataloader:_SingleProcessDataLoaderIter._next_data")
        def really(fetch: Any, iterator: Any) -> Any:
            before, self.mode.reading_data = self.mode.reading_data, True
            try:
                return fetch(iterator)
            finally:
                self.mode.reading_data = before

    def _endless(self, iterate: Any, loader: Any) -> Iterator[Any]:
        """A training loader starts again, so that a short one does not end training before it is traced."""
        while True:
            before = self.passes
            yield from iterate(loader)
            if self.passes == before:
                return

    def _batches_of(self, iterate: Any, loader: Any) -> Iterator[Any]:
        loader.num_workers, loader.timeout = 0, 0  # workers would only add processes
        if loader not in self._surveys:
            self._surveys[loader] = _survey(loader)
        survey, fullest, most = self._surveys[loader], None, 0
        for batch in iterate(loader):
            self.latest = survey
            if (ids := token_ids(batch)) is not None:
                length = max(self.length, *survey.lengths, 0) if self.length else 0
                length *= _batch_size(loader) or 1 if is_flattened(batch) else 1
                if length > ids.shape[1]:
                    batch = stretched(batch, ids.shape[1], length)
                if len(ids) < most:  # an epoch's last batch
                    batch = fullest
                fullest, most = copy.copy(batch) if isinstance(batch, Mapping) else batch, max(most, len(ids))
            yield batch


def _batch_size(loader: Any) -> int | None:
    sampler = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)
    return None if sampler is None else getattr(sampler, "batch_size", None) or 1


def _survey(loader: Any) -> Survey:
    data = loader.dataset.dataset if isinstance(loader.dataset, IterableDatasetShard) else loader.dataset
    whole = DataLoader(data, _batch_size(loader), collate_fn=loader.collate_fn)._get_iterator()
    survey, deadline = Survey(), time.monotonic() + _SURVEY_SECONDS
    for batch in itertools.islice(whole, _SURVEY_BATCHES):
        if (ids := token_ids(batch)) is None:
            return survey
        survey.batches += 1
        survey.lengths.add(int(batch["max_length_q"]) if is_flattened(batch) else ids.shape[1])
        if (mask := attention_mask(batch)) is not None and not mask.all():
            survey.padding = True
            survey.always_pads |= not mask.all(dim=1).any()
        if time.monotonic() > deadline:
            break
    else:
        survey.complete = survey.batches < _SURVEY_BATCHES
    if not survey.complete and (lengths := _sample_lengths(data)):
        longest = token_ids(loader.collate_fn([data[lengths.index(max(lengths))]]))
        survey.lengths |= set() if longest is None else {longest.shape[1]}
        survey.complete = True
    return survey


def _sample_lengths(data: Any) -> list[int]:
    """Where a data set is tokenised already, so that no sample need be collated."""
    if isinstance(data, list) and isinstance(data[0], Mapping) and "input_ids" in data[0]:
        return [len(sample["input_ids"]) for sample in data]
    if hasattr(data, "__len__") and "input_ids" in (getattr(data, "column_names", None) or ()):
        tables = data.select_columns("input_ids").with_format("arrow").iter(4096)
        return [
            n for table in tables for n in table["input_ids"].combine_chunks().value_lengths().to_pylist()
        ]
    return []
