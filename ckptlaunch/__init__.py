"""Plan, render and launch language-model fine-tunes that fit on the first try."""

from ckptlaunch.job import InputError, Job
from ckptlaunch.planning.plan import Plan
from ckptlaunch.planning.planner import make_plan
from ckptlaunch.render.plan_files import render_files

__version__ = "0.1.0"
__all__ = ["InputError", "Job", "Plan", "make_plan", "render_files"]
