"""What `check` and `plan` say about a recipe: how it was read, and what to change in it."""

from typing import Any

from ckptlaunch.check.launch import Launch
from ckptlaunch.check.launch_request import launch_request
from ckptlaunch.check.own_words import change_text, edits_for
from ckptlaunch.check.recipe_advice import recipe_advice
from ckptlaunch.cli.report import need_text
from ckptlaunch.cli.screen import Screen
from ckptlaunch.common.errors import InputError
from ckptlaunch.common.secrets import hide_within
from ckptlaunch.libraries.task_arguments import USUAL_PROMPT, task_defaults
from ckptlaunch.planning.plan import Plan

_WHAT_IT_TRAINS = ("model", "task", "mode", "seq_len", "micro_batch", "grad_accum")


def _framework_name(launch: Launch) -> str:
    if launch.recipe:
        return launch.recipe.framework.name
    return "TRL" if launch.trainer == "trl" else "Trainer"


def _job_as_read(launch: Launch) -> dict[str, Any]:
    """What the recipe trains. This much is known even where its model cannot be found."""
    if launch.plan:
        return {key: getattr(launch.plan.job, key) for key in _WHAT_IT_TRAINS}
    request = launch_request(launch, launch.shape)
    values = {**task_defaults(launch.task, launch.versions), **request.values, "task": launch.task.name}
    has_no_length = "seq_len" not in values or request.origins["seq_len"].is_assumed
    if launch.task.can_generate and "completion_len" in values and has_no_length:
        values["seq_len"] = USUAL_PROMPT + values["completion_len"]
    return {key: values.get(key) for key in _WHAT_IT_TRAINS}


def recipe_summary(launch: Launch) -> str:
    job = _job_as_read(launch)
    parts = [job["model"], job["task"], job["mode"], job["seq_len"] and f"{job['seq_len']:,} tokens"]
    if launch.plan:
        parts.append(f"global batch {launch.plan.job.global_batch}")
    else:
        parts.append(f"micro-batch {job['micro_batch']} · accumulation {job['grad_accum']}")
    return f"{_framework_name(launch)} recipe: {' · '.join(filter(None, parts))}"


def recipe_as_json(launch: Launch) -> dict[str, Any]:
    advice = None if launch.assumes_the_card else recipe_advice(launch)
    return {
        "framework": _framework_name(launch),
        "job": hide_within(_job_as_read(launch)),
        "changes": edits_for(launch, advice.change) if advice else {},
    }


def show_advice(screen: Screen, launch: Launch) -> None:
    advice = recipe_advice(launch)
    if advice is None or launch.plan is None:
        return
    before, after = launch.plan.estimated(), advice.plan.estimated()
    if before.memory.has_room:
        aim = f"For about {before.speed.step_seconds / after.speed.step_seconds:.2f}× the speed"
    else:
        aim = "To give it room" if before.memory.fits else "To make it fit"
    change = change_text(launch, advice.change)
    screen.line((aim, "bold"), f", {change}. It then needs {need_text(after.memory)}.", hang=2)


def show_suggestions(screen: Screen, launch: Launch, plan: Plan) -> None:
    """Shows those of a plan's suggestions that the recipe can say, each once and apart from the advice."""
    by_text = {change_text(launch, suggestion.change): suggestion for suggestion in plan.suggestions}
    if advice := recipe_advice(launch):
        by_text.pop(change_text(launch, advice.change), None)
    for text, suggestion in by_text.items():
        if text:
            cost = ", which changes what is trained" if suggestion.changes_training else ""
            screen.line(f"It has room if you {text}{cost}.", indent=2, hang=4)


def refuse_files_for_a_framework(launch: Launch) -> None:
    if launch.recipe:
        name = launch.recipe.framework.name
        raise InputError(
            f"--out writes files for accelerate and the Trainer, which {name} does not read. Leave it out, and "
            "make the changes that are printed in the recipe itself."
        )
