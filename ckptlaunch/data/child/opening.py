"""Open a file, a folder or a hub id with `datasets`, as a stream of tables that caches nothing."""

import glob
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import pyarrow.parquet

from ckptlaunch.common.errors import shown
from ckptlaunch.common.units import GIB, MIB
from ckptlaunch.data.child.text_files import (
    as_utf8,
    csv_options,
    encoding_of,
    excerpt,
    first_lines,
    holds_json_lines,
)
from ckptlaunch.data.data_protocol import DataError, Question, Source

MOST_BYTES_HERE = 2 * GIB  # that are scanned
_MOST_BYTES_FROM_THE_HUB = 64 * MIB
_ROWS_IN_A_TABLE = 256
_MOST_LINES_IN_A_TABLE = 4096
_BYTES_IN_A_TABLE = 4 * MIB
_SCRATCH = "datasets-cache"  # in the working directory, which the parent deletes
_BUILDERS = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".arrow": "arrow",
    ".txt": "text",
}
_NOT_UTF8 = "The data was read as {}. Save it as UTF-8, which is what a training script will expect."
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip")


class Rows(NamedTuple):
    tables: Iterator[Any]
    most_bytes: int
    stated_count: int | None = None  # of rows, where the files or the hub say
    file_bytes: int | None = None
    share_of_the_set: float = 1  # that the tables hold
    is_json_lines: bool = False  # a table has one column, of lines that are still to be parsed
    remarks: tuple[str, ...] = ()

    def share_done(self, rows: int, text_bytes: int) -> float:
        """Only for the progress bar. A file's bytes are roughly its text's."""
        if self.stated_count:
            return min(max(rows / self.stated_count, text_bytes / self.most_bytes), 1)
        return min(text_bytes / min(self.file_bytes or self.most_bytes, self.most_bytes), 1)


def open_rows(question: Question) -> Rows:
    datasets.disable_progress_bars()
    source = question.source
    if question.files:
        return _of_files(list(map(Path, question.files)))
    folder = Path(source.name)
    if not folder.is_absolute():
        return _of_the_hub(source)
    return _of_files(_saved_by_datasets(folder, source) or _files_of_the_split(source))


def _of_the_hub(source: Source) -> Rows:
    builder = datasets.load_dataset_builder(source.name, source.config, cache_dir=_SCRATCH)
    streams = builder.as_streaming_dataset()
    split = _split_named(source, streams)
    stated = (builder.info.splits or {}).get(split)
    return Rows(_tables(streams[split]), _MOST_BYTES_FROM_THE_HUB, (stated and stated.num_examples) or None)


def _saved_by_datasets(folder: Path, source: Source) -> list[Path]:
    """The files that `save_to_disk` wrote. Its own loader would restore a format that may need torch."""
    if (splits := folder / "dataset_dict.json").is_file():
        folder /= _split_named(source, json.loads(splits.read_bytes())["splits"])
    if not ((folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()):
        return []
    return [
        folder / entry["filename"]
        for entry in json.loads((folder / "state.json").read_bytes())["_data_files"]
    ]


def _files_of_the_split(source: Source) -> list[Path]:
    builder = datasets.load_dataset_builder(source.name, source.config, cache_dir=_SCRATCH)
    by_split = builder.config.data_files
    return list(map(Path, by_split[_split_named(source, by_split)]))


def _split_named(source: Source, splits: Iterable[str]) -> str:
    names = list(map(str, splits))
    if source.split:
        candidates = [name for name in names if name == source.split]
    else:
        candidates = [name for name in names if name == "train" or len(names) == 1]
    if not candidates:
        raise DataError(
            f"it has no split {shown(source.split or 'train')}, only {', '.join(names)}. Name that split's "
            "files, or give a script that names it."
        )
    return candidates[0]


def _of_files(files: list[Path]) -> Rows:
    builder = _builder_for(files)
    size = sum(file.stat().st_size for file in files)
    if size == 0:
        raise DataError("it is empty. Check that it is the right file.")
    if builder == "parquet":
        count = sum(pyarrow.parquet.read_metadata(file).num_rows for file in files)
        return Rows(_tables(_stream(builder, files)), MOST_BYTES_HERE, stated_count=count)
    if builder == "arrow":
        return Rows(_tables(_stream(builder, files)), MOST_BYTES_HERE, file_bytes=size)
    encodings = ["utf-8" if _is_compressed(file) else encoding_of(file) for file in files]
    remarks = tuple(_NOT_UTF8.format(encoding) for encoding in sorted(set(encodings) - {"utf-8"}))
    files = list(map(as_utf8, files, encodings))
    is_json_lines = builder == "json" and holds_json_lines(files[0])
    if is_json_lines or builder == "text":
        return _of_lines(files)._replace(is_json_lines=is_json_lines, remarks=remarks)
    options = csv_options(files[0]) if builder == "csv" else {}
    return Rows(
        _tables(_stream(builder, files, **options)), MOST_BYTES_HERE, file_bytes=size, remarks=remarks
    )


def _of_lines(files: list[Path]) -> Rows:
    """JSON Lines are read as text too. Only those that are drawn are then parsed, and their keys may differ."""
    size = sum(file.stat().st_size for file in files)
    share = 1.0
    if size > MOST_BYTES_HERE and not any(map(_is_compressed, files)):
        files = [excerpt(files)]
        share = files[0].stat().st_size / size
    longest = max(map(len, first_lines(files[0])), default=1)
    lines_in_a_table = min(max(_BYTES_IN_A_TABLE // longest, 1), _MOST_LINES_IN_A_TABLE)
    tables = _tables(_stream("text", files, encoding="utf-8-sig"), lines_in_a_table)
    return Rows(tables, MOST_BYTES_HERE, file_bytes=round(size * share), share_of_the_set=share)


def _stream(builder: str, files: list[Path], **options: Any) -> Any:
    patterns = [glob.escape(str(file)) for file in files]
    return datasets.load_dataset(
        builder, data_files=patterns, split="train", streaming=True, cache_dir=_SCRATCH, **options
    )


def _is_compressed(file: Path) -> bool:
    return file.suffix.lower() in _COMPRESSED


def _builder_for(files: list[Path]) -> str:
    endings = {(Path(file.stem) if _is_compressed(file) else file).suffix.lower() for file in files}
    builders = {_BUILDERS.get(ending, "") for ending in endings}
    if "" in builders:
        raise DataError(f"a file's name must end in one of {', '.join(_BUILDERS)}. Save it as one of those.")
    if len(builders) > 1:
        raise DataError(f"it mixes {' and '.join(sorted(endings))} files. Name one kind, as in data/*.jsonl.")
    return builders.pop()


def _tables(stream: Any, rows: int = _ROWS_IN_A_TABLE) -> Iterator[Any]:
    tables: Iterator[Any] = stream.with_format("arrow").iter(batch_size=rows)
    return tables
