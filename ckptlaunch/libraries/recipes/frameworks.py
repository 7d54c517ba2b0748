"""Which framework a recipe or a command belongs to, and what that framework brings with it."""

import contextlib
import re
from collections.abc import Collection, Sequence
from itertools import pairwise
from pathlib import Path, PurePath

from ckptlaunch.common.documents import read_text
from ckptlaunch.common.errors import InputError
from ckptlaunch.libraries.configs.settings import Config, Setting
from ckptlaunch.libraries.recipes.axolotl import AXOLOTL
from ckptlaunch.libraries.recipes.llama_factory import LLAMA_FACTORY
from ckptlaunch.libraries.recipes.recipe_reading import Framework, Reading
from ckptlaunch.libraries.versions import installed

FRAMEWORKS = (LLAMA_FACTORY, AXOLOTL)
_IMPORT = re.compile(r"^[ \t]*(?:from|import) ([\w.]+)", re.MULTILINE)


def framework_of(keys: Collection[str]) -> Framework | None:
    return next((framework for framework in FRAMEWORKS if framework.recognises(keys)), None)


def framework_started_by(words: Sequence[str]) -> Framework | None:
    """The framework whose trainer a command starts: as a program, as a module, or through a script."""
    programs = {PurePath(words[0]).name, *(word for word in words if word.endswith("-cli"))}
    modules = [module for flag, module in pairwise(words) if flag in ("-m", "--module")]
    if script := next((word for word in words if word.endswith(".py")), None):
        with contextlib.suppress(InputError):
            modules += _IMPORT.findall(read_text(Path(script)))
    for framework in FRAMEWORKS:
        if framework.command[0] in programs or any(
            name.startswith(framework.training_modules) for name in modules
        ):
            return framework
    return None


def read_recipe(layers: Sequence[Config], *, card_has_bf16: bool) -> Reading | None:
    """Reads arguments, weakest first, if they are a framework's."""
    framework = framework_of({key for layer in layers for key in layer.data})
    if framework is None:
        return None
    recipe = Reading(framework, tuple(layers), card_has_bf16)
    framework.read(recipe)
    return recipe


def libraries_of(framework: Framework) -> dict[str, str]:
    """The releases that it runs with. Where it is installed, they are the installed ones."""
    return {} if framework.package in installed() else dict(framework.libraries)


def stock_deepspeed(framework: Framework, pointer: Setting) -> Config | None:
    """What stands in for a DeepSpeed file that is not here, if the framework ships one of that name."""
    by_name = {PurePath(path).name: stock for path, stock in framework.stock_deepspeed.items()}
    stock = by_name.get(PurePath(str(pointer.value)).name)
    return stock and Config(pointer.file, stock.config, {(): pointer.line} if pointer.line else {})
