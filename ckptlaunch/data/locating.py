"""Find a data set and a tokenizer without reading them, each with a stamp that changes when it does."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from functools import cache
from itertools import islice
from pathlib import Path
from threading import Thread
from typing import NamedTuple

from ckptlaunch.common.errors import did_you_mean
from ckptlaunch.data.data_protocol import DataError, Source, TokenizerError
from ckptlaunch.models.resolve import loadable_name

_MOST_FILES = 20_000
_HUB_ID = r"\w[\w.-]{0,95}/\w[\w.-]{0,95}"
_FILE_ENDING = r"\.(jsonl?|ndjson|csv|tsv|txt|parquet|arrow|gz|zst)$"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_VOCABULARY = r"tokenizer\.json|tekken\.json|vocab\..*|.*\.(model|tiktoken)"
_OF_A_TOKENIZER = rf"{_VOCABULARY}|.*token.*|merges\.txt|chat_template.*|config\.json"


class Located(NamedTuple):
    name: str  # a hub id, or an absolute path
    stamp: object
    files: tuple[str, ...] = ()


def locate_data(source: Source, seconds: float) -> Located:
    """A path wins over a pattern, and that over a hub id. The hub has `seconds` to answer."""
    path = Path(os.path.expanduser(source.name)).absolute()  # noqa: PTH111  Path's raises on an unknown ~user
    if os.path.isdir(path):  # noqa: PTH112  likewise on an overlong name
        return Located(str(path), _stamps(_files_under(path)))
    if os.path.lexists(path):
        return _plain_files([path])
    if matches := sorted(islice(glob.iglob(str(path), recursive=True), _MOST_FILES + 1)):  # noqa: PTH207
        return _plain_files(list(map(Path, matches)))
    if not _may_be_on_the_hub(source.name):
        neighbours = [Path(name).name for name in glob.glob(f"{glob.escape(str(path.parent))}/*")]  # noqa: PTH207
        raise DataError(
            f"there is no such file or folder.{did_you_mean(path.name, neighbours)} Give a path, a pattern "
            "such as data/*.jsonl, or a hub id such as trl-lib/Capybara."
        )
    if commit := _commit_on_the_hub(source.name, seconds):
        return Located(source.name, commit)
    if downloaded := _downloaded_earlier(source):
        return _plain_files(downloaded)
    raise DataError(
        "it is no file or folder here, and the hub is offline, slow or has no such data set that you may read. "
        "Check the name, or run `hf auth login`."
    )


def locate_tokenizer(model: str, revision: str, seconds: float) -> Located:
    name = loadable_name(model)
    if name is None:
        raise TokenizerError(f"{model} is a size, which has no tokenizer. Give --model a hub id or a folder.")
    if Path(name).is_dir():
        files = sorted(path for path in Path(name).iterdir() if re.fullmatch(_OF_A_TOKENIZER, path.name))
        if not any(re.fullmatch(_VOCABULARY, path.name) for path in files):
            raise TokenizerError(f"the folder {name} holds no tokenizer. Save the model's tokenizer there.")
        return Located(str(Path(name).absolute()), _stamps(files))
    if config := _tokenizer_config(name, revision, seconds):
        return Located(name, Path(config).parent.name)  # the cache names that folder after the commit
    raise TokenizerError(
        f"the tokenizer of {name} is not in the cache, and the hub is offline, slow or refused it. If the model "
        "is gated, accept its terms and run `hf auth login`."
    )


def _plain_files(paths: list[Path]) -> Located:
    if not all(map(os.path.isfile, paths)):  # reading would drain a pipe
        raise DataError("it is not a plain file that can be opened. Name a file, or one folder.")
    return Located(str(paths[0]), _stamps(paths), tuple(map(str, paths)))


def _files_under(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))


def _stamps(paths: Iterable[Path]) -> list[tuple[str, int, int, int]]:
    """The time of the last change of status is there because a copy can keep a file's size and its date."""
    listed = list(islice(paths, _MOST_FILES + 1))
    if len(listed) > _MOST_FILES:
        raise DataError(f"it has over {_MOST_FILES:,} files. Name those to read, as in data/*.jsonl.")
    found = ((path, path.stat()) for path in listed if os.path.exists(path))  # noqa: PTH110
    return [(str(path), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in found]


def _may_be_on_the_hub(name: str) -> bool:
    return bool(re.fullmatch(_HUB_ID, name)) and not re.search(_FILE_ENDING, name, re.IGNORECASE)


@cache
def _commit_on_the_hub(name: str, seconds: float) -> str | None:
    from huggingface_hub import dataset_info

    return _answer_within(seconds, lambda: dataset_info(name, timeout=seconds).sha)


@cache
def _tokenizer_config(name: str, revision: str, seconds: float) -> str | None:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    def find() -> str:
        cached = try_to_load_from_cache(name, _TOKENIZER_CONFIG, revision=revision)
        return (
            cached
            if isinstance(cached, str)
            else str(hf_hub_download(name, _TOKENIZER_CONFIG, revision=revision))
        )

    return _answer_within(seconds, find)


def _answer_within(seconds: float, ask: Callable[[], str | None]) -> str | None:
    """None if the hub refuses or takes longer. Its client retries, and no timeout of its own covers a name lookup."""
    answer: Future[str | None] = Future()

    def wait_for_the_hub() -> None:
        try:
            answer.set_result(ask())
        except Exception:  # the HTTP client's errors differ between releases of huggingface_hub
            answer.set_result(None)

    Thread(target=wait_for_the_hub, daemon=True).start()
    try:
        return answer.result(seconds)
    except TimeoutError:
        return None


def _downloaded_earlier(source: Source) -> list[Path]:
    """The files that `load_dataset` made of a hub data set, from which a machine with no network trains."""
    from huggingface_hub.constants import HF_HOME

    def letters(name: str) -> str:  # `datasets` respells the name for its folder
        return re.sub(r"[\W_]", "", name).lower()

    root = Path(os.environ.get("HF_DATASETS_CACHE") or Path(HF_HOME, "datasets"))
    folders = [folder for folder in root.glob("*___*") if letters(folder.name) == letters(source.name)]
    versions = [
        version
        for folder in folders
        for version in folder.glob("*/*/*/")
        if version.parent.parent.name == (source.config or "default") and version.suffix != ".incomplete"
    ]
    if not versions:
        return []
    newest = max(versions, key=lambda version: version.stat().st_mtime)
    of_the_split = rf".+-{re.escape(source.split or 'train')}(-\d+-of-\d+)?\.arrow"
    return sorted(path for path in newest.iterdir() if re.fullmatch(of_the_split, path.name))
