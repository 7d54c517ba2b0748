"""Make text files ready for `datasets`. Copies go into the working directory, which the parent deletes."""

import codecs
import csv
import shutil
import tempfile
from itertools import islice
from pathlib import Path
from typing import Any

import datasets
import fsspec

from ckptlaunch.common.units import MIB
from ckptlaunch.data.child.row_formats import is_known_column
from ckptlaunch.data.data_protocol import DataError

_EXCERPT_BYTES = 128 * MIB
_PLACES_IN_AN_EXCERPT = 2**14
_DELIMITERS = ",;\t|"
_FIRST_LINES = 20  # that show what kind of file it is
_LONGEST_FIRST_LINE = 4 * MIB


def encoding_of(file: Path) -> str:
    """Windows' tools also write UTF-16, and Excel writes the machine's code page, which is taken to be Western."""
    with file.open("rb") as stream:
        start = stream.read(MIB)
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    try:
        codecs.getincrementaldecoder("utf-8")().decode(start)
    except UnicodeDecodeError:
        return "windows-1252"
    return "utf-8"


def as_utf8(file: Path, encoding: str) -> Path:
    if encoding == "utf-8":
        return file
    with file.open(encoding=encoding) as text, _new_file(file, "w", encoding="utf-8") as copy:
        shutil.copyfileobj(text, copy)
    return Path(copy.name)


def _new_file(like: Path, mode: str, **options: Any) -> Any:
    return tempfile.NamedTemporaryFile(mode, suffix=like.suffix, dir=Path.cwd(), delete=False, **options)


def first_lines(file: Path) -> list[str]:
    with fsspec.open(file, "rt", compression="infer", encoding="utf-8-sig", expand=False) as stream:
        lines = iter(lambda: stream.readline(_LONGEST_FIRST_LINE), "")
        return list(islice(lines, _FIRST_LINES))


def holds_json_lines(file: Path) -> bool:
    """A file with one object is left to the JSON reader, as it may hold all the rows in a list."""
    objects = [line for line in first_lines(file) if line.startswith("{") and line.rstrip().endswith("}")]
    return len(objects) > 1


def excerpt(files: list[Path]) -> Path:
    """A file of the lines that start within short stretches, spread evenly over these files.

    Every line is as likely to be in it as any other, whatever its length and however the files are sorted.
    """
    sizes = [file.stat().st_size for file in files]
    stride = sum(sizes) // _PLACES_IN_AN_EXCERPT
    stretch = _EXCERPT_BYTES // _PLACES_IN_AN_EXCERPT
    before = 0
    with _new_file(files[0], "wb") as copy:
        for file, size in zip(files, sizes, strict=True):
            with file.open("rb") as stream:
                for start in range(-(before % stride), size, stride):
                    if start > 0:
                        stream.seek(start - 1)
                        stream.readline()  # the rest of a line that began earlier
                    while stream.tell() < start + stretch and (line := stream.readline()):
                        copy.write(line.removeprefix(codecs.BOM_UTF8).rstrip(b"\n") + b"\n")
            before += size
    return Path(copy.name)


def csv_options(file: Path) -> dict[str, Any]:
    """Where the header is and what parts it. Every cell is text, so that "NA" and "007" stay as they are."""
    headers = [
        (number, delimiter, next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter), []))
        for number, line in enumerate(first_lines(file))
        for delimiter in _DELIMITERS
    ]
    headers = [header for header in headers if any(header[2])]
    if not headers:
        raise DataError("it has no header. Name its columns in its first line.")
    known = [header for header in headers if any(map(is_known_column, header[2]))] or headers
    number, delimiter, names = min(known, key=lambda header: (header[0], -len(header[2])))
    names = [name if name and name not in names[:at] else f"column {at + 1}" for at, name in enumerate(names)]
    return {
        "sep": delimiter,
        "skiprows": number + 1,
        "header": None,
        "names": names,
        "index_col": False,
        "keep_default_na": False,
        "features": datasets.Features({name: datasets.Value("string") for name in names}),
    }
