"""A random sample of a stream of rows, in bounded memory, and the rows that hold the most text."""

from typing import Any, NamedTuple

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ckptlaunch.common.units import MIB
from ckptlaunch.data.child.row_formats import is_known_column

# A set within both limits is measured whole.
MOST_BYTES = 24 * MIB  # of text, which takes some seconds to tokenise
MOST_ROWS = 100_000
_FEWEST_ROWS = 32  # however large they are
_ENOUGH_ROWS = 4000  # to tokenise, of a sample
_LARGEST_ROWS = 32
_BYTES_IN_A_TOKEN = 4  # for a row that is tokenised already

# Each row draws a lot, and the sample is the rows with the lowest.
_ENTRY = np.dtype([("lot", float), ("number", int), ("size", int)])


class Row(NamedTuple):
    number: int  # from 1
    size: int
    values: dict[str, Any]


class _Kept:
    """The rows whose lots are below a limit, which falls as they outgrow their room."""

    def __init__(self, most_rows: int, most_bytes: int, fewest_rows: int) -> None:
        self._most_rows = most_rows
        self._most_bytes = most_bytes
        self._fewest_rows = fewest_rows
        self._limit = np.inf
        self._parts: list[tuple[NDArray[Any], Any]] = []
        self._rows = 0
        self._bytes = 0

    def offer(self, entries: NDArray[Any], table: Any) -> None:
        below = np.flatnonzero(entries["lot"] < self._limit)
        if below.size == 0:
            return
        self._parts.append((entries[below], table.take(below)))
        self._rows += below.size
        self._bytes += int(entries["size"][below].sum())
        if self._rows > 2 * self._most_rows or self._bytes > 2 * self._most_bytes:
            self._trim()

    def _trim(self) -> None:
        if not self._parts:
            return
        by_lot = np.sort(np.concatenate([entries for entries, _ in self._parts]), order="lot")
        within_bytes = int(np.searchsorted(by_lot["size"].cumsum(), self._most_bytes, side="right"))
        room = min(max(within_bytes, self._fewest_rows), self._most_rows)
        if room >= by_lot.size:
            return
        self._limit = by_lot["lot"][room]
        staying = [
            (entries, table, np.flatnonzero(entries["lot"] < self._limit)) for entries, table in self._parts
        ]
        self._parts = [(entries[below], table.take(below)) for entries, table, below in staying if below.size]
        self._rows = room
        self._bytes = int(by_lot["size"][:room].sum())

    def rows(self) -> list[Row]:
        self._trim()
        return [
            Row(int(entry["number"]), int(entry["size"]), values)
            for entries, table in self._parts
            for entry, values in zip(entries, _decoded(table), strict=True)
        ]


class RowSample:
    def __init__(self) -> None:
        self.rows = 0  # so far, like the next
        self.bytes = 0
        self._random = np.random.default_rng(0)  # so that the same data gives the same plan
        self._drawn = _Kept(MOST_ROWS, MOST_BYTES, _FEWEST_ROWS)
        self._largest = _Kept(_LARGEST_ROWS, MOST_BYTES // 2, fewest_rows=1)

    def take(self, table: Any) -> None:
        entries = np.empty(table.num_rows, _ENTRY)
        entries["lot"] = self._random.random(table.num_rows)
        entries["number"] = self.rows + 1 + np.arange(table.num_rows)
        entries["size"] = sum(_text_bytes(column.combine_chunks()) for column in table.columns)
        self._drawn.offer(entries, table)
        entries["lot"] -= entries["size"]
        self._largest.offer(entries, table)
        self.rows += table.num_rows
        self.bytes += int(entries["size"].sum())

    def drawn(self) -> list[Row]:
        """All the rows, or else a sample. Every few by size tell nearly as much as the whole sample, and sooner."""
        rows = self._drawn.rows()
        if len(rows) == self.rows:
            return rows
        step = max(len(rows) // _ENOUGH_ROWS, 1)
        return sorted(rows, key=lambda row: row.size)[step // 2 :: step]

    def largest(self) -> list[Row]:
        """They are likely to hold the longest sample, but not sure to, as tokens differ in size."""
        return self._largest.rows()


def _text_bytes(array: Any) -> NDArray[Any]:
    """The size of each element, with all that is nested in it."""
    kind = array.type
    if isinstance(array, pa.ExtensionArray):
        return _text_bytes(array.storage)
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return np.asarray(pc.binary_length(array).fill_null(0), dtype=int)
    if pa.types.is_struct(kind):
        return sum(map(_text_bytes, array.flatten()), np.zeros(len(array), int))
    if pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind):
        ends = np.asarray(pc.list_value_length(array).fill_null(0)).cumsum()
        up_to = np.concatenate([[0], _text_bytes(array.flatten()).cumsum()])
        return np.asarray(np.diff(up_to[ends], prepend=0))
    return np.full(len(array), _BYTES_IN_A_TOKEN)


def _decoded(table: Any) -> list[dict[str, Any]]:
    """`datasets` holds values of mixed shapes as JSON text."""
    rows: list[dict[str, Any]] = table.to_pylist()
    if "json" not in str(table.schema):
        return rows
    return list(map(datasets.Features.from_arrow_schema(table.schema).decode_example, rows))


def unwrapped(table: Any) -> Any:
    """The records of a JSON file that keeps them in a list under one key, such as "data". Else the table."""
    if table.num_rows != 1 or any(map(is_known_column, table.column_names)):
        return table
    for records in _decoded(table)[0].values():
        first = records[0] if isinstance(records, list) and records else None
        if isinstance(first, dict) and any(map(is_known_column, first)):
            return datasets.Dataset.from_list(records).data.table
    return table
