"""Cut a rank's batches to another size, so that every step still holds the samples that it held."""

import math
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any


def regroup(loader: Any, samples: int, size: int) -> None:
    """Makes a prepared loader, which gives this rank `samples` in an epoch, give them in batches of `size`.

    A loader that was built with the new size would drop or repeat other samples at the end of an epoch.
    """
    inner = loader.base_dataloader
    vars(inner)["batch_sampler"] = _Regrouped(inner.batch_sampler, samples, size)  # torch forbids assignment


class _Regrouped:
    def __init__(self, batches: Any, samples: int, size: int) -> None:
        self._batches = batches
        self._samples = samples
        self._size = size

    def __len__(self) -> int:
        return math.ceil(self._samples / self._size)

    def __iter__(self) -> Iterator[list[int]]:
        indices = islice(chain.from_iterable(self._batches), self._samples)
        while batch := list(islice(indices, self._size)):
            yield batch

    def __getattr__(self, name: str) -> Any:
        """accelerate reaches through for the sampler, to tell it the epoch."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._batches, name)
