"""What LLaMA-Factory and axolotl refuse in their own recipes."""

from itertools import islice

from ckptlaunch.check.launch import Launch
from ckptlaunch.check.rules.definition import Fault, Faults, rule
from ckptlaunch.common.errors import nearest, shown
from ckptlaunch.libraries.trainer_keys import TRAINER

_LIKE_A_MISSPELLING = 0.88  # a similarity, from 0 to 1
_MOST_SEARCHED = 200  # the search for a near name is slow, and no recipe has more keys
_NOT_UNDER_ZERO3 = ("pure_bf16", "use_unsloth", "predict_with_generate", "pissa_init")  # LLaMA-Factory's


@rule("error", in_own_words=True)
def framework_refuses(launch: Launch) -> Faults:
    """Keys that the framework refuses, such as quantisation without adapters, or axolotl's old `fsdp` list."""
    if (recipe := launch.recipe) is None:
        return
    name = recipe.framework.name
    for refusal in recipe.refusals:
        yield Fault(
            refusal.at,
            f"{name} {refusal.what}.",
            refusal.fix,
            None if refusal.in_every_release else "warning",
        )
    for key in _NOT_UNDER_ZERO3:
        if launch.stage == 3 and key in recipe.known_keys and (setting := recipe.peek(key)).switch:
            yield Fault(setting, f"{name} refuses {key} under ZeRO-3.", "Delete it, or use ZeRO-2.")


@rule("warning", in_own_words=True)
def misspelt_recipe_key(launch: Launch) -> Faults:
    """A key that is nearly one of the framework's, or that is the Trainer's name for one of them."""
    if (recipe := launch.recipe) is None:
        return
    known = recipe.known_keys | (set(TRAINER) if recipe.framework.takes_trainer_arguments else set())
    for setting in islice(recipe.unread(), _MOST_SEARCHED):
        if setting.key in known:
            continue
        if match := recipe.own_names.get(setting.key) or nearest(setting.key, known, _LIKE_A_MISSPELLING):
            message = f"{recipe.framework.name} has no {shown(setting.key)}, so it is refused or ignored."
            yield Fault(setting, message, f"Rename it to {match}.")
