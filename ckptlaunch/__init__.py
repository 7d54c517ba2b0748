"""Plan, render and launch language-model fine-tunes that fit on the first try."""

import importlib
from typing import TYPE_CHECKING, Any

from ckptlaunch.job import InputError, Job

if TYPE_CHECKING:
    from ckptlaunch.planning.plan import Plan
    from ckptlaunch.planning.planner import make_plan
    from ckptlaunch.render.plan_files import render_files

__version__ = "0.1.0"
__all__ = ["InputError", "Job", "Plan", "make_plan", "render_files"]

# These are imported when they are first used, since each process of a launch imports this package.
_HOMES = {"Plan": "planning.plan", "make_plan": "planning.planner", "render_files": "render.plan_files"}

if not TYPE_CHECKING:  # or a type checker would let any misspelt name pass

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
