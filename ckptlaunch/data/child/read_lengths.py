"""From a question to the lengths: open the rows, draw a sample of them, and count its tokens."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ckptlaunch.data.child.opening import Rows, open_rows
from ckptlaunch.data.child.row_formats import RowReader, parsed_line
from ckptlaunch.data.child.row_sample import Row, RowSample, unwrapped
from ckptlaunch.data.child.token_counts import TokenCounter, cause_of
from ckptlaunch.data.data_protocol import Coverage, DataError, Lengths, Question

_BYTES_IN_A_GROUP = 2**18

Sign = Callable[[str, float | None], None]


def read_lengths(question: Question, sign: Sign) -> Lengths:
    sign("opening the data", None)
    with _blaming_the_files():
        rows = open_rows(question)
        reader, sample, is_scanned = _scan(rows, question, sign)
        drawn = _with_columns(sample.drawn(), rows)
    sign("loading the tokenizer", None)
    counter = TokenCounter(question)

    counts: Counter[tuple[int, ...]] = Counter()
    lacking_text = 0
    for done, (row, samples) in enumerate(
        zip(drawn, _measured(drawn, reader, counter), strict=True), start=1
    ):
        counts.update(samples)
        if row.values and not samples:
            lacking_text += 1
        sign("counting tokens", done / len(drawn))
    if not counts:
        raise DataError("none of its rows holds any text. Check that it is the right file.")

    coverage = _coverage(rows, is_scanned=is_scanned, has_all=len(drawn) == sample.rows)
    seen = list(counts)
    if coverage is not Coverage.ALL:
        largest = _with_columns(sample.largest(), rows)
        seen += [each for samples in _measured(largest, reader, counter) for each in samples]
    all_rows = sample.rows / rows.share_of_the_set if is_scanned else rows.stated_count
    remarks = [*rows.remarks, *counter.remarks]
    if lacking_text:
        remarks.append(f"{lacking_text:,} of {len(drawn):,} rows lack their text, and are left out.")
    return Lengths(
        counts=[(list(lengths), count) for lengths, count in sorted(counts.items())],
        coverage=coverage,
        samples=None if all_rows is None else round(all_rows * counts.total() / len(drawn)),
        longest_seen=max(map(max, seen)),
        columns=list(reader.used_columns),
        remarks=remarks,
    )


@contextmanager
def _blaming_the_files() -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except Exception as error:  # each of datasets' readers has errors of its own
        raise DataError(f"`datasets` cannot read it ({cause_of(error)}). Fix it, or save it again.") from None


def _scan(rows: Rows, question: Question, sign: Sign) -> tuple[RowReader, RowSample, bool]:
    """Goes through the rows without tokenising them. The last value says whether it came to their end."""
    reader = None
    sample = RowSample()
    for table in map(unwrapped, rows.tables):
        reader = reader or RowReader(_columns_of(table, rows), question.form, question.source.text_field)
        sample.take(
            table.select([name for name in table.column_names if rows.is_json_lines or reader.needs(name)])
        )
        sign("scanning the rows", rows.share_done(sample.rows, sample.bytes))
        if sample.bytes > rows.most_bytes:
            return reader, sample, False
    if reader is None:
        raise DataError("it has no rows. Check that it is the right file.")
    return reader, sample, True


def _columns_of(first_table: Any, rows: Rows) -> list[str]:
    if not rows.is_json_lines:
        return list(first_table.column_names)
    lines = [Row(number, 0, values) for number, values in enumerate(first_table.to_pylist(), start=1)]
    return list(dict.fromkeys(name for row in _with_columns(lines, rows) for name in row.values))


def _with_columns(drawn: list[Row], rows: Rows) -> list[Row]:
    if not rows.is_json_lines:
        return drawn
    parsed = []
    for row in drawn:
        with _naming(row):
            parsed.append(row._replace(values=parsed_line(row.values["text"])))
    return parsed


@contextmanager
def _naming(row: Row) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"in row {row.number:,}, {error}") from None


def _coverage(rows: Rows, *, is_scanned: bool, has_all: bool) -> Coverage:
    if not is_scanned:
        return Coverage.START
    return Coverage.ALL if has_all and rows.share_of_the_set == 1 else Coverage.RANDOM


def _measured(rows: list[Row], reader: RowReader, counter: TokenCounter) -> Iterator[list[tuple[int, ...]]]:
    """For each row, the lengths of the sequences in each sample that it makes."""
    for group in _groups(rows):
        texts = []
        for row in group:
            with _naming(row):
                texts.append([list(map(counter.rendered, sample)) for sample in reader.samples(row.values)])
        lengths = iter(counter.lengths([text for samples in texts for sample in samples for text in sample]))
        for samples in texts:
            yield [tuple(max(next(lengths), 1) for _ in sample) for sample in samples]


def _groups(rows: list[Row]) -> Iterator[list[Row]]:
    """Enough rows to keep the tokenizer's threads busy, and few enough that their tokens take little memory."""
    group: list[Row] = []
    size = 0
    for row in rows:
        group.append(row)
        size += row.size
        if size >= _BYTES_IN_A_GROUP:
            yield group
            group, size = [], 0
    yield group
