"""Try a Trainer's collator on real samples, to see whether the size of a batch changes what is in it.

The trial runs in a forked process, as a data-loader worker does. Whatever it does to a random generator,
a counter or a cache is lost with that process.
"""

import contextlib
import json
import math
import os
import random
import selectors
import signal
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import cycle, islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch

from ckptlaunch.runtime.split_obstacles import inner_model, rows_per_sample

_SAMPLES = 32
_SCAN_SECONDS = 3
_TRIAL_SECONDS = 120
_LONGEST_ANSWER = 512
_IGNORED_LABEL = -100
# These only restate where the sequences of a joined row begin.
_BOUNDARY_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


class Trial(NamedTuple):
    obstacle: str | None = None  # why the two sizes are not interchangeable
    is_fatal: bool = False  # the other size would lose samples, or fail
    longest: int = 0  # tokens in the longest sample that was found


def try_collator(trainer: Any, dataset: Any, own_size: int, other_size: int) -> Trial:
    """Collates the same samples in batches of each size, and compares the tokens and labels."""
    try:
        with _keeping_file_positions():
            answer = _in_a_child(lambda: _Trier(trainer, dataset).compare(own_size, other_size))
    except OSError:  # the host cannot afford another process
        answer = b""
    return Trial(*json.loads(answer)) if answer else Trial("its collator could not be tried")


def _in_a_child(trial: Callable[[], Trial]) -> bytes:
    """The trial's result as JSON, or nothing if it fails or takes too long."""
    reader, writer = os.pipe()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about threads, as for any worker
        child = os.fork()
    if child == 0:
        _answer(writer, trial)
    os.close(writer)
    try:
        with selectors.DefaultSelector() as selector:
            selector.register(reader, selectors.EVENT_READ)
            return os.read(reader, _LONGEST_ANSWER) if selector.select(_TRIAL_SECONDS) else b""
    finally:
        os.close(reader)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def _answer(pipe: int, trial: Callable[[], Trial]) -> None:
    """Runs in the child, silently, and never returns to the script."""
    try:
        nowhere = os.open(os.devnull, os.O_WRONLY)
        for stream in (1, 2):
            os.dup2(nowhere, stream)
        torch.set_num_threads(1)  # the parent's threads are not here
        os.write(pipe, json.dumps(trial()).encode())
    finally:
        os._exit(0)


@contextlib.contextmanager
def _keeping_file_positions() -> Iterator[None]:
    """A child shares the position in each open file, and a data set may read from one."""
    files = [file for file in psutil.Process().open_files() if getattr(file, "mode", None) == "r"]
    try:
        yield
    finally:
        for file in files:
            with contextlib.suppress(OSError):
                os.lseek(file.fd, file.position, os.SEEK_SET)


def _random_states() -> tuple[Any, ...]:
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[1].tobytes(), numpy_state[2], torch.get_rng_state().tolist()


class _Trier:
    def __init__(self, trainer: Any, dataset: Any) -> None:
        self.rows_per_sample = rows_per_sample(trainer)
        self.model = inner_model(trainer)
        # As the Trainer does, drop the columns that the model does not take.
        self.is_table = any(kind.__module__ == "datasets.arrow_dataset" for kind in type(dataset).__mro__)
        if self.is_table:
            self.dataset = trainer._remove_unused_columns(dataset)
            self.collator = trainer.data_collator
        else:
            self.dataset = dataset
            self.collator = trainer._get_collator_with_removed_columns(trainer.data_collator)

    def compare(self, own_size: int, other_size: int) -> Trial:
        states = _random_states()
        shortest, longest = self._extremes()
        total = len(self.dataset)
        spread = range(0, total, max(total // _SAMPLES, 1))
        whole_batches = math.lcm(own_size, other_size)
        count = math.ceil(_SAMPLES / whole_batches) * whole_batches
        indices = list(islice(cycle([shortest, longest, total - 1, *spread]), count))
        own_batches = self._batches(indices, own_size)
        tokens = self._tokens_in(longest)
        own = self._contents(own_batches)
        try:
            other = self._contents(self._batches(indices, other_size))
        except Exception as error:
            why = f"its collator fails on a batch of {other_size} ({type(error).__name__})"
            return Trial(why, is_fatal=True, longest=tokens)
        if other["sequences"].total() != own["sequences"].total():
            why = f"its collator makes another number of sequences from batches of {other_size}"
            return Trial(why, is_fatal=True, longest=tokens)
        if _random_states() != states:
            return Trial("its collator or data set draws random numbers", longest=tokens)
        if other != own:
            return Trial(
                f"its collator gives other tokens or labels in batches of {other_size}", longest=tokens
            )
        if "joined" in own and not self._keeps_joined_sequences_apart():
            return Trial(
                "its collator joins samples, which this model may let see each other", longest=tokens
            )
        return Trial(longest=tokens)

    def _extremes(self) -> tuple[int, int]:
        """The indices of the shortest and the longest sample, of as many as can be read in a moment."""
        deadline = time.monotonic() + _SCAN_SECONDS
        sizes = []
        for size in self._sizes():
            sizes.append(size)
            if time.monotonic() > deadline:
                break
        return sizes.index(min(sizes)), sizes.index(max(sizes))

    def _sizes(self) -> Iterator[int]:
        if self.is_table and "input_ids" in self.dataset.column_names:
            for table in self.dataset.select_columns("input_ids").with_format("arrow").iter(4096):
                yield from table["input_ids"].combine_chunks().value_lengths().to_pylist()
            return
        for index in range(len(self.dataset)):
            sample = self.dataset[index]
            fields = sample.values() if isinstance(sample, Mapping) else [sample]
            yield sum(len(field) for field in fields if _has_length(field))

    def _batches(self, indices: Sequence[int], size: int) -> list[Any]:
        loader = torch.utils.data.DataLoader(
            self.dataset, size, sampler=indices, collate_fn=self.collator, generator=torch.Generator()
        )
        return list(loader._get_iterator())  # a rehearsal changes what `iter` gives

    def _tokens_in(self, index: int) -> int:
        try:
            return int(self._batches([index], 1)[0]["input_ids"].shape[-1])
        except Exception:  # a collator need not take a lone sample, nor give token ids
            return 0

    def _contents(self, batches: list[Any]) -> dict[str, Counter[Any]]:
        """What some batches hold, in a form that does not show their padding or which batch holds what."""
        contents: dict[str, Counter[Any]] = {"sequences": Counter()}
        for batch in batches:
            shape = batch["input_ids"].shape
            per_token = {}
            for key, value in batch.items():
                if key in _BOUNDARY_KEYS:
                    continue
                if getattr(value, "shape", None) == shape:
                    per_token[key] = value.tolist()
                else:
                    items = value.tolist() if hasattr(value, "tolist") else value
                    counter = contents.setdefault(f"field {key}", Counter())
                    if isinstance(items, list):
                        counter.update(map(repr, items))
                    else:  # one value for the whole batch
                        counter[repr(items)] = 1
            rows = [{key: table[row] for key, table in per_token.items()} for row in range(shape[0])]
            pieces = [self._sequences(row) for row in rows]
            if "position_ids" in per_token and "attention_mask" not in per_token:
                contents["joined"] = Counter()
            sequences = [sequence for piece in pieces for sequence in piece]
            # A batch of pairs has all the first members, then all the second.
            samples = len(sequences) // self.rows_per_sample
            contents["sequences"].update(tuple(sequences[first::samples]) for first in range(samples))
        return contents

    def _sequences(self, row: dict[str, list[Any]]) -> list[str]:
        """The sequences in one row, each without the padding at its end."""
        length = len(row["input_ids"])
        starts = [0]
        if "position_ids" in row and "attention_mask" not in row:
            starts += [place for place in range(1, length) if row["position_ids"][place] == 0]
        sequences = []
        for start, stop in pairwise([*starts, length]):
            end = stop
            while end > start and self._is_padding(row, end - 1):
                end -= 1
            is_predicted_across = start > 0 and row.get("labels", row["input_ids"])[start] != _IGNORED_LABEL
            if end > start or start == 0:
                fields = sorted((key, values[start:end]) for key, values in row.items())
                sequences.append(repr((is_predicted_across, fields)))
        return sequences

    def _is_padding(self, row: dict[str, list[Any]], place: int) -> bool:
        """Whether a token that only padding follows has no effect on the loss."""
        if "labels" in row and row["labels"][place] != _IGNORED_LABEL:
            return False
        if "attention_mask" in row:
            return not row["attention_mask"][place]
        return "labels" in row and self.model.can_generate()  # no earlier token of a causal model sees it

    def _keeps_joined_sequences_apart(self) -> bool:
        """Whether transformers' own attention, which reads `position_ids`, is all that mixes tokens."""
        has_shared_attention = getattr(self.model, "_supports_attention_backend", False)
        return bool(has_shared_attention) and not getattr(self.model, "_is_stateful", False)


def _has_length(field: Any) -> bool:
    return hasattr(field, "__len__") and getattr(field, "ndim", 1) > 0
