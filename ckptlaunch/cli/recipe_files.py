"""Tell a recipe from a job file, and refuse to launch another framework's trainer.

Every plan passes through here, so the readers of recipes are imported only once there may be one.
"""

import os
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckptlaunch.common.documents import DOCUMENT_SUFFIXES
from ckptlaunch.common.errors import InputError
from ckptlaunch.job.job_files import read_job_file

if TYPE_CHECKING:
    from ckptlaunch.check.config_files import ConfigFile
    from ckptlaunch.libraries.recipes.recipe_reading import Framework


def recipe_in_place_of_a_job(options: Mapping[str, Any]) -> Path | None:
    """What --job names, if that is a recipe. A file that can be read as a job is one."""
    path: Path | None = options["job"]
    if path is None:
        return None
    try:
        read_job_file(path)
    except InputError:
        _refuse_a_launchers_config(path)
        return path if _is_recipe(path) else None
    return None


def _refuse_a_launchers_config(path: Path) -> None:
    from ckptlaunch.check.config_files import MAIN_JOB_KEYS, Kind

    file = _config_at(path)
    if file is None or not file.document.data.keys().isdisjoint(MAIN_JOB_KEYS):
        return  # it is a job file with a key in the wrong place
    if what := {Kind.ACCELERATE: "an accelerate", Kind.DEEPSPEED: "a DeepSpeed"}.get(file.kind):
        raise InputError(
            f"{path} is {what} config, which does not say what to train. Give it to `ckptlaunch check`, "
            "together with the recipe or with --model."
        )


def recipe_to_plan(options: Mapping[str, Any], words: Sequence[str]) -> Path | None:
    """The recipe that --job names, that stands alone in place of a script, or that a framework's command trains."""
    if not words:
        return recipe_in_place_of_a_job(options)
    first, last = Path(words[0]), Path(words[-1])
    if len(words) > 1 and first.suffix in DOCUMENT_SUFFIXES and _is_recipe(first):
        raise InputError(f"{first} is a recipe, and takes no arguments. Put the options before it.")
    if (
        options["job"]
        or last.suffix not in DOCUMENT_SUFFIXES
        or not (len(words) == 1 or _framework_started_by(words))
    ):
        return None
    return last if _is_recipe(last) else None


def refuse_recipe_as_job(options: Mapping[str, Any]) -> None:
    if path := recipe_in_place_of_a_job(options):
        name = shlex.quote(str(path))
        raise InputError(
            f"{path} is a recipe, which only `ckptlaunch plan --job {name}` and `ckptlaunch check {name}` read by "
            f"itself. To train with one of TRL's, give it to the script: `ckptlaunch run train.py --config {name}`."
        )


def refuse_other_trainers(options: Mapping[str, Any], words: Sequence[str]) -> None:
    """Stops at the command of a framework that sets up its own training, and at a recipe of one."""
    from ckptlaunch.libraries.recipes.frameworks import framework_of

    framework = _framework_started_by(words) if words else None
    recipe = recipe_in_place_of_a_job(options) or recipe_to_plan(options, words)
    if recipe and not framework:
        from ckptlaunch.check.config_files import read_config_file

        framework = framework_of(read_config_file(recipe).document.data)
        if framework is None:
            refuse_recipe_as_job({"job": recipe})
    if framework:
        name = shlex.quote(
            str(recipe or next((word for word in words if word.endswith(DOCUMENT_SUFFIXES)), "RECIPE.yaml"))
        )
        raise InputError(
            f"ckptlaunch does not launch {framework.name}'s trainer, which sets up its own training. Check the "
            f"recipe with `ckptlaunch check {name}`, and start it with `{' '.join(framework.command)} {name}`."
        )


def _framework_started_by(words: Sequence[str]) -> "Framework | None":
    from ckptlaunch.libraries.recipes.frameworks import framework_started_by

    return framework_started_by(words)


def _config_at(path: Path) -> "ConfigFile | None":
    from ckptlaunch.check.config_files import read_config_file

    try:
        return read_config_file(path) if os.path.isfile(path) else None  # noqa: PTH113
    except InputError:
        return None


def _is_recipe(path: Path) -> bool:
    from ckptlaunch.check.config_files import MAIN_JOB_KEYS, Kind
    from ckptlaunch.libraries.recipes.frameworks import framework_of

    file = _config_at(path)
    if file is None or file.kind is not Kind.ARGUMENTS:
        return False
    keys = file.document.data.keys()
    return framework_of(keys) is not None or keys.isdisjoint(MAIN_JOB_KEYS)
