"""Job files, stored plans and presets, each read into clean values."""

from pathlib import Path
from typing import Any, NamedTuple

from ckptlaunch.common.documents import Document, read_document
from ckptlaunch.common.errors import InputError, did_you_mean, shown
from ckptlaunch.common.mappings import section
from ckptlaunch.job.origin import Origin
from ckptlaunch.job.schema import key_named, parse_value
from ckptlaunch.job.values import KEYS_OF_PATHS

DEFAULT_JOB_FILE = Path("ckptlaunch.yaml")
PLAN_FORMAT = 1
_MOST_PROBLEMS = 10  # in one message
_KEYS_WITH_TYPED_VALUES = ("accelerate", "deepspeed")  # passed on to the libraries as they stand
# What a plan meant that was written when these keys did not exist.
_BEFORE_IT_WAS_SEARCHED = {"mlp_tiles": 1, "context_parallel": 1, "checkpoint_format": "full"}


def data_folder(name: str) -> Path:
    """`templates` or `presets`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent.parent
    return package / name if (package / name).is_dir() else package.parent / name


class StoredJob(NamedTuple):
    """The job in a job file or in a plan.json."""

    values: dict[str, Any]
    origins: dict[str, Origin]  # as a plan recorded them; a job file has none


def read_job_file(path: Path) -> StoredJob:
    """Reads a job file, or a plan.json that is given as one."""
    document = read_document(path)
    if "format" in document.data and "job" in document.data:
        return _plan_job(document)
    if document.duplicates:
        repeated, first, second = document.duplicates[0]
        raise InputError(f"{path}:{second}: {'.'.join(repeated)} is already set on line {first}. Keep one.")
    job = _clean(document, ())
    for key in job.keys() & set(KEYS_OF_PATHS):
        if isinstance(job[key], tuple):
            job[key] = tuple(_found_beside(path, name) for name in job[key])
        else:
            job[key] = _found_beside(path, job[key])
    return StoredJob(job, {})


def _found_beside(job_file: Path, name: str) -> str:
    """A folder beside the job file is found from any working directory."""
    beside = job_file.parent / name
    return str(beside) if beside.exists() and not Path(name).exists() else name


def read_plan(folder: Path) -> StoredJob:
    """Reads the job of the plan in a folder."""
    path = folder if folder.is_file() else folder / "plan.json"
    if not path.exists():
        raise InputError(f"{folder} holds no plan.json. Write one with `ckptlaunch plan --out {folder}`.")
    return _plan_job(read_document(path))


def _plan_job(document: Document) -> StoredJob:
    if not isinstance(document.data.get("job"), dict):
        raise InputError(f"{document.name} is not a plan: it has no job. Write it again with --out.")
    _refuse_other_format(document)
    values = _clean(document, ("job",))
    sources = section(document.data, "sources")
    origins = {key: _origin_named(sources.get(key)) for key in values}
    if sources:  # a plan that was written by hand leaves open whatever it does not name
        unnamed = {key: value for key, value in _BEFORE_IT_WAS_SEARCHED.items() if key not in sources}
        values = unnamed | values
        origins = dict.fromkeys(unnamed, Origin.PLANNER) | origins
    return StoredJob(values, origins)


def _refuse_other_format(document: Document) -> None:
    found = document.data.get("format")
    if found == PLAN_FORMAT:
        return
    if isinstance(found, int) and found > PLAN_FORMAT:
        raise InputError(
            f"{document.name} has format {shown(found)}, and this release reads format {PLAN_FORMAT}. "
            "Upgrade ckptlaunch."
        )
    what = "missing" if found is None else f"{'the text ' if isinstance(found, str) else ''}{shown(found)}"
    raise InputError(
        f"{document.name}:{document.line(('format',))}: format is {what}, and must be a number without quotes. "
        f'Write "format": {PLAN_FORMAT}.'
    )


def _origin_named(source: object) -> Origin:
    """A source that is missing or unknown was written by hand, so its value is the user's own."""
    return next((origin for origin in Origin if origin == source), Origin.JOB_FILE)


def _clean(document: Document, within: tuple[str, ...]) -> dict[str, Any]:
    """Parses the job keys of a document, and reports every problem at once."""
    texts = section(document.texts, *within)
    data = section(document.data, *within)
    job: dict[str, Any] = {}
    problems = []
    for spelling, value in texts.items():
        try:
            name = key_named(spelling)
            if name in job:
                raise InputError(f"{spelling} sets {name} a second time. Keep one.")
            if value is not None:
                job[name] = parse_value(name, data[spelling] if name in _KEYS_WITH_TYPED_VALUES else value)
        except InputError as error:
            problems.append(f"{document.name}:{document.line((*within, spelling))}: {error}")
        if len(problems) == _MOST_PROBLEMS:
            break
    if problems:
        raise InputError("\n".join(problems))
    return job


def preset_names() -> list[str]:
    return sorted(path.parent.name for path in data_folder("presets").glob("*/job.yaml"))


def read_preset(name: str) -> dict[str, Any]:
    names = preset_names()
    if name.lower() not in names:
        raise InputError(
            f"No preset {shown(name)}.{did_you_mean(name, names)} `ckptlaunch presets` lists them."
        )
    return read_job_file(data_folder("presets") / name.lower() / "job.yaml").values
