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
from ckptlaunch.rehearsal.child.batch_images import ImageLoad, heaviest, images_in
from ckptlaunch.weightless.hollow import HollowMode, is_hollow

_SURVEY_SECONDS = 5
_SURVEY_BATCHES = 5000
_ITEMS_SEARCHED = 64  # a list of more is samples, and not the fields of a batch


@dataclass
class Survey:
    """What one loader's batches are like, over every rank's share of the data."""

    lengths: set[int] = field(default_factory=set)
    batches: int = 0
    padding: bool = False
    always_pads: bool = False  # even the longest sample of a batch, as `padding="max_length"` does
    complete: bool = False
    images: ImageLoad | None = None  # the most in one sample
    saw_all_images: bool = False


def token_ids(batch: Any) -> torch.Tensor | None:
    """Finds a batch's token ids: its `input_ids`, or else its first table of integers."""
    if isinstance(batch, torch.Tensor):
        return batch if batch.ndim == 2 and not batch.is_floating_point() else None
    if isinstance(batch, Mapping):
        batch = [batch.get("input_ids"), *batch.values()]
    if isinstance(batch, list | tuple):
        for item in batch[:_ITEMS_SEARCHED]:
            if (ids := token_ids(item)) is not None:
                return ids
    return None


def is_flattened(batch: Any) -> bool:
    """Whether the batch's samples are joined in one row, as TRL's padding-free collator does."""
    return isinstance(batch, Mapping) and "cu_seq_lens_q" in batch and len(batch["input_ids"]) == 1


def attention_mask(batch: Any) -> torch.Tensor | None:
    mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    return mask if isinstance(mask, torch.Tensor) and mask.ndim == 2 and not is_hollow(mask) else None


def stretched(batch: Any, old: int, new: int) -> Any:
    """Lengthens a batch from `old` tokens to `new`, by repeating the last column of each tensor."""

    def longer(value: Any, name: str = "") -> Any:
        if not isinstance(value, torch.Tensor) or value.ndim < 2 or value.shape[1] != old:
            return value
        if name.startswith(("pixel_", "image_")):  # whose sizes match the length only by chance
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


class EmptyBatchError(Exception):
    """A batch has no tokens, at which a model fails in ways that do not say so."""


class Batches:
    """Stands between the script and its data loaders."""

    def __init__(self, mode: HollowMode, length: int | None) -> None:
        self.mode = mode
        self.length = length  # if there is one, batches are stretched to it or to the longest in the data
        self.truncation = 0  # the longest `max_length` that the script gave its tokenizer
        self.latest: Survey | None = None  # of the loader that last gave a batch
        self.passes = 0  # backward passes so far, which the session counts
        self._surveys: dict[Any, Survey] = {}

    def install(self) -> None:
        patching.around("torch.utils.data:DataLoader.__iter__")(self._batches_of)
        # This goes around the patch above, so that each new epoch passes through it.
        patching.around(
            "torch.utils.data:DataLoader.__iter__",
            "accelerate.data_loader:DataLoaderShard.__iter__",
            "accelerate.data_loader:DataLoaderDispatcher.__iter__",
        )(self._endless)

        @patching.around("transformers:PreTrainedTokenizerBase._get_padding_truncation_strategies")
        def note_truncation(decide: Any, *args: Any, **kwargs: Any) -> Any:
            decided = decide(*args, **kwargs)
            truncation = decided[1]
            if truncation.value != "do_not_truncate" and kwargs.get("max_length"):
                self.truncation = max(self.truncation, kwargs["max_length"])
            return decided

        @patching.around("torch.utils.data.dataloader:_SingleProcessDataLoaderIter._next_data")
        def fetch_real_data(fetch: Any, iterator: Any) -> Any:
            before = self.mode.reading_data, self.mode.collating
            self.mode.reading_data = self.mode.collating = True
            try:
                return fetch(iterator)
            finally:
                self.mode.reading_data, self.mode.collating = before

    def _endless(self, iterate: Any, loader: Any) -> Iterator[Any]:
        """Starts a training loader again and again, so that a short one lasts until the steps are traced."""
        while True:
            before = self.passes
            yield from iterate(loader)
            if self.passes == before:  # nothing was trained on it
                return

    def _batches_of(self, iterate: Any, loader: Any) -> Iterator[Any]:
        """Yields a loader's batches, each as long and as full as any will be."""
        loader.num_workers = 0  # workers would only add processes
        loader.timeout = 0
        if loader not in self._surveys:
            self._surveys[loader] = _survey(loader)
        survey = self._surveys[loader]
        full_batch = None
        full_rows = 0
        for batch in iterate(loader):
            self.latest = survey
            ids = token_ids(batch)
            if ids is None:
                yield batch
                continue
            if ids.shape[1] == 0:
                raise EmptyBatchError
            if len(ids) < full_rows:  # an epoch's last batch
                batch = full_batch
            else:
                batch = self._at_its_longest(batch, ids.shape[1], survey, loader)
                full_rows = len(ids)
            full_batch = copy.copy(batch) if isinstance(batch, Mapping) else batch  # a script may pop from it
            yield batch

    def _at_its_longest(self, batch: Any, length: int, survey: Survey, loader: Any) -> Any:
        if not self.length:
            return batch
        longest = max([self.length, *survey.lengths])
        if is_flattened(batch):
            longest *= _batch_size(loader) or 1
        return stretched(batch, length, longest) if longest > length else batch


def _batch_size(loader: Any) -> int | None:
    """The samples in each batch, or None for a loader whose data set makes the batches."""
    sampler = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)  # accelerate wraps it
    if sampler is None:
        return None
    return getattr(sampler, "batch_size", None) or 1


def _survey(loader: Any) -> Survey:
    """Collates as much of a loader's data as time allows, and notes the lengths and the padding."""
    data = loader.dataset.dataset if isinstance(loader.dataset, IterableDatasetShard) else loader.dataset
    # Not `iter`, which is patched to come back here.
    batches = DataLoader(data, _batch_size(loader), collate_fn=loader.collate_fn)._get_iterator()
    survey = Survey()
    deadline = time.monotonic() + _SURVEY_SECONDS
    for batch in itertools.islice(batches, _SURVEY_BATCHES):
        if (ids := token_ids(batch)) is None:
            return survey
        survey.batches += 1
        survey.images = survey.images or images_in(batch, samples=1)
        survey.lengths.add(int(batch["max_length_q"]) if is_flattened(batch) else ids.shape[1])
        if (mask := attention_mask(batch)) is not None and not mask.all():
            survey.padding = True
            if not mask.all(dim=1).any():
                survey.always_pads = True
        if time.monotonic() > deadline:
            break
    else:
        survey.complete = survey.batches < _SURVEY_BATCHES
    if not survey.complete and (lengths := _sample_lengths(data)):
        longest_sample = data[lengths.index(max(lengths))]
        if (ids := token_ids(loader.collate_fn([longest_sample]))) is not None:
            survey.lengths.add(ids.shape[1])
        survey.complete = True
    if survey.images:
        _survey_images(survey, data, loader)
    return survey


def _survey_images(survey: Survey, data: Any, loader: Any) -> None:
    """Collates the samples one by one, since a batch does not say which of them an image belongs to."""
    samples = DataLoader(data, _batch_size(loader) and 1, collate_fn=loader.collate_fn)._get_iterator()
    deadline = time.monotonic() + _SURVEY_SECONDS
    loads = []
    for sample in samples:
        ids = token_ids(sample)
        loads.append(images_in(sample, samples=1 if _batch_size(loader) or ids is None else len(ids)))
        if time.monotonic() > deadline:
            break
    else:
        survey.saw_all_images = True
    survey.images = heaviest(loads) or survey.images


def _sample_lengths(data: Any) -> list[int]:
    """Reads the length of each sample without collating it, where the data set is tokenised already."""
    if isinstance(data, list) and isinstance(data[0], Mapping) and "input_ids" in data[0]:
        return [len(sample["input_ids"]) for sample in data]
    if hasattr(data, "__len__") and "input_ids" in (getattr(data, "column_names", None) or ()):
        tables = data.select_columns("input_ids").with_format("arrow").iter(4096)
        columns = (table["input_ids"].combine_chunks() for table in tables)
        return [length for column in columns for length in column.value_lengths().to_pylist()]
    return []
