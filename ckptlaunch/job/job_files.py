"""Job files, stored plans and presets, each read into clean values."""

from pathlib import Path
from typing import Any

from ckptlaunch.common.documents import Document, read_document
from ckptlaunch.common.errors import InputError, did_you_mean, shown
from ckptlaunch.job.schema import key_named, parse_value

DEFAULT_JOB_FILE = Path("ckptlaunch.yaml")
PLAN_FORMAT = 1
_KEYS_WITH_TYPED_VALUES = ("accelerate", "deepspeed")  # passed on to the libraries as they stand


def data_folder(name: str) -> Path:
    """`templates` or `presets`: inside the package in a wheel, beside it in a checkout."""
    package = Path(__file__).parent.parent
    return package / name if (package / name).is_dir() else package.parent / name


def read_job_file(path: Path) -> dict[str, Any]:
    document = read_document(path)
    if "format" in document.data and "job" in document.data:
        return _plan_job(document)
    if document.duplicates:
        key, first, second = document.duplicates[0]
        raise InputError(f"{path}:{second}: {'.'.join(key)} is already set on line {first}. Keep one.")
    job = _clean(document, ())
    for name in ("model", "teacher"):
        # A folder beside the job file is found from any working directory.
        if name in job and (path.parent / job[name]).exists() and not Path(job[name]).exists():
            job[name] = str(path.parent / job[name])
    return job


def read_plan(folder: Path) -> tuple[dict[str, Any], list[str]]:
    """A stored plan's job, and those of its keys that were only our defaults."""
    path = folder if folder.is_file() else folder / "plan.json"
    if not path.exists():
        raise InputError(f"{folder} holds no plan.json. Write one with `ckptlaunch plan --out {folder}`.")
    document = read_document(path)
    job, sources = _plan_job(document), document.data.get("sources")
    return job, [key for key in job if isinstance(sources, dict) and sources.get(key) == "default"]


def _plan_job(document: Document) -> dict[str, Any]:
    if not isinstance(document.data.get("job"), dict):
        raise InputError(f"{document.name} is not a plan: it has no job. Write it again with --out.")
    if (found := document.data.get("format")) != PLAN_FORMAT:
        raise InputError(
            f"{document.name} has format {shown(found)}, and this release reads format {PLAN_FORMAT}. "
            "Upgrade ckptlaunch."
        )
    return _clean(document, ("job",))


def _clean(document: Document, within: tuple[str, ...]) -> dict[str, Any]:
    """Every problem in the file is reported at once."""
    texts, data = (tree[within[0]] if within else tree for tree in (document.texts, document.data))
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
    if problems:
        raise InputError("\n".join(problems[:10]))
    return job


def preset_names() -> list[str]:
    return sorted(path.parent.name for path in data_folder("presets").glob("*/job.yaml"))


def read_preset(name: str) -> dict[str, Any]:
    names = preset_names()
    if name.lower() not in names:
        raise InputError(
            f"No preset {shown(name)}.{did_you_mean(name, names)} `ckptlaunch presets` lists them."
        )
    return read_job_file(data_folder("presets") / name.lower() / "job.yaml")
