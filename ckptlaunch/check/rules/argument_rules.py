"""Training arguments that the Trainer refuses or no longer has."""

from collections.abc import Iterator
from itertools import islice

from ckptlaunch.check.launch import Launch
from ckptlaunch.check.rules.definition import Fault, Faults, not_a, not_one_of, rename_or_delete, rule
from ckptlaunch.common.errors import nearest, shown
from ckptlaunch.common.mappings import json_mapping
from ckptlaunch.libraries import trainer_keys as keys
from ckptlaunch.libraries import trl_configs
from ckptlaunch.libraries.configs.settings import Setting
from ckptlaunch.libraries.trainer_table import KEY_OF_ARGUMENT

_TRAINER = "the Trainer"
_NO_MISSPELLING = {
    *keys.TRAINER,
    *keys.TRL,
    *keys.REMOVED,
    *keys.RENAMED_BY_TRL,
    *keys.OF_OTHER_SCRIPTS,
    *trl_configs.EVER_KNOWN,
    *KEY_OF_ARGUMENT,
}
_MOST_SEARCHED = 500  # the search for a near name is slow, and no script has more arguments
_LIKE_A_MISSPELLING = 0.86  # a similarity, from 0 to 1
_COUNTS = ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps")
_NUMBERS = (*keys.DEFAULTS, "num_train_epochs", "max_steps", "save_steps", "eval_steps", "logging_steps")
_SWITCHES = ("bf16", "fp16", "tf32", "gradient_checkpointing", "activation_checkpointing", "use_liger_kernel")
_MAPPINGS = ("gradient_checkpointing_kwargs", "activation_checkpointing_kwargs", "lr_scheduler_kwargs")
_DEFAULT_SAVE_STEPS = 500


def library_arguments(launch: Launch) -> Iterator[Setting]:
    """The arguments that a library reads. The script may name and read its own as it likes."""
    if launch.trainer != "custom":
        yield from (setting for name, setting in launch.arguments.items() if name not in launch.own_arguments)


def _accepted(launch: Launch) -> list[str]:
    """The arguments that the launch's config class takes, in its release. A fix may name no other."""
    config, version = launch.trl_config, launch.versions["trl"]
    if config is None:
        return [*keys.TRAINER, *trl_configs.OF_EVERY_SCRIPT, *trl_configs.SFT.arguments]
    own = (name for name in (*config.arguments, *config.removed) if config.has(name, version))
    rewards = trl_configs.REWARDS if config.task.usual_generations else ()
    return [*keys.TRAINER, *trl_configs.OF_EVERY_SCRIPT, *own, *rewards]


def _has_lost(launch: Launch, name: str) -> bool:
    """Whether TRL has dropped the old name of an argument that it renamed."""
    if name in trl_configs.SFT.removed:
        return not trl_configs.SFT.has(name, launch.versions["trl"])
    return launch.has("trl_dtype_only")


@rule("error")
def removed_trainer_argument(launch: Launch) -> Faults:
    """An argument that this release of transformers or TRL does not have, such as `evaluation_strategy`."""
    release = f"transformers {launch.versions['transformers']}"
    renamed = launch.has("activation_checkpointing_argument")
    is_trl = launch.trainer == "trl"
    for setting in library_arguments(launch):
        name = setting.key
        removal = keys.REMOVED.get(name)
        if removal and launch.has(removal.feature):
            # TRL's scripts pass over unknown keys in a file, and nothing is lost with one that has no successor.
            is_in_a_file = setting.line is not None
            is_harmless = is_trl and is_in_a_file and removal.fix == trl_configs.DELETE
            if launch.recipe and "transformers" not in (launch.told("versions") or {}):
                is_harmless = True  # its framework also runs with releases that have it
            message = f"{release} has no {name}, so it is refused or ignored."
            yield Fault(setting, message, removal.fix, "warning" if is_harmless else None)
        elif name in keys.RENAMED_BY_TRL and _has_lost(launch, name) and not launch.is_fms_job:
            outcome = f"TRL has no {name}, so it is refused or ignored"
            successor = keys.RENAMED_BY_TRL[name]
            fix = f"Rename it to {successor}." if successor in _accepted(launch) else trl_configs.DELETE
            if is_trl:
                yield Fault(setting, f"{outcome}.", fix)
            else:
                yield Fault(setting, f"{outcome} unless the script declares it.", fix, "warning")
        elif name.startswith("activation_checkpointing") and name in keys.TRAINER and not renamed:
            old_name = name.replace("activation", "gradient")
            yield Fault(setting, f"{release} has no {name} yet.", f"Use {old_name}.")
        elif name == "gradient_checkpointing" and renamed and not launch.recipe:
            message = "gradient_checkpointing is deprecated, and goes in transformers 6."
            yield Fault(setting, message, "Rename it to activation_checkpointing.", "note")


@rule("warning")
def misspelt_argument(launch: Launch) -> Faults:
    """An argument that is nearly one of the Trainer's or TRL's. Others are taken to be the script's own."""
    if launch.recipe:
        return  # its own keys have a rule of their own
    for setting in islice(library_arguments(launch), _MOST_SEARCHED):
        name = setting.key.removeprefix("no_") if setting.value is True else setting.key
        if name in _NO_MISSPELLING or setting.key in _NO_MISSPELLING:
            continue
        if match := nearest(name, _accepted(launch), _LIKE_A_MISSPELLING):
            message = f"No library has {shown(setting.key)}, so it is refused or ignored unless the script declares it."
            yield Fault(setting, message, f"Rename it to {match}.")


@rule("error")
def invalid_argument(launch: Launch) -> Faults:
    """A value that the Trainer refuses, such as an unknown optimizer or an unquoted `save_strategy: no`."""
    for setting in library_arguments(launch):
        name = setting.key
        if name in keys.CHOICES and setting.value not in keys.CHOICES[name]:
            # adamw_hf was removed in the same release as evaluation_strategy.
            is_still_there = setting.value == "adamw_hf" and not launch.has("eval_strategy_only")
            if not is_still_there:
                yield not_one_of(setting, keys.CHOICES[name], _TRAINER)
        elif name in _COUNTS and not setting.positive:
            yield not_a(setting, "a whole number from 1", _TRAINER)
        elif name in _NUMBERS and setting.number is None:
            yield not_a(setting, "a number", _TRAINER)
        elif name in _SWITCHES and setting.switch is None:
            yield not_a(setting, "true or false", _TRAINER)
        elif name in _MAPPINGS and json_mapping(setting.value) is None:
            yield not_a(setting, "a mapping; as a flag, JSON with double quotes", _TRAINER)
    for setting in launch.nested("accelerator_config").settings():
        if setting.key not in keys.ACCELERATOR_CONFIG:
            if setting.key == "sync_each_batch":
                fix = "Move it under gradient_accumulation_kwargs."
            else:
                fix = rename_or_delete(setting.key, keys.ACCELERATOR_CONFIG)
            yield Fault(setting, f"The Trainer refuses {shown(setting.key)} in accelerator_config.", fix)


@rule("error")
def conflicting_arguments(launch: Launch) -> Faults:
    """Arguments that the Trainer refuses together, or with this strategy."""
    argument = launch.argument
    for one, other in (("fp16", "bf16"), ("load_in_8bit", "load_in_4bit")):
        if argument(one).switch and argument(other).switch:
            yield Fault(argument(one), f"{one} and {other} cannot both be on.", "Keep one.")
    best = argument("load_best_model_at_end")
    if best.switch:
        if argument("save_only_model").switch and (launch.fsdp or launch.deepspeed):
            message = "FSDP and DeepSpeed cannot load the best model from save_only_model."
            yield Fault(best, message, "Drop one.")
        yield from _saves_off_the_evaluations(launch, best)
    search = argument("auto_find_batch_size")
    if search.switch and launch.stage == 3:
        message = "The Trainer refuses auto_find_batch_size under ZeRO-3."
        yield Fault(search, message, "Set the batch size yourself.")
    quantised = argument("load_in_4bit", "load_in_8bit")
    trl_adds_no_adapters = launch.trainer == "trl" and not argument("use_peft").switch
    if quantised.switch and launch.job_value("mode") == "qlora" and trl_adds_no_adapters:
        message = "The Trainer refuses a quantised model without adapters."
        yield Fault(quantised, message, "Add use_peft.", "warning")


def _saves_off_the_evaluations(launch: Launch, best: Setting) -> Faults:
    """The faults of saves that do not fall on evaluations, so that none can be called the best."""
    evaluation = launch.argument("eval_strategy", "evaluation_strategy").value or "no"
    saving = launch.argument("save_strategy").value or "steps"
    eval_steps = launch.argument("eval_steps", "logging_steps").positive
    save_steps = launch.argument("save_steps").number or _DEFAULT_SAVE_STEPS
    if saving not in ("best", evaluation):
        message = (
            f"load_best_model_at_end needs eval_strategy ({shown(evaluation)}) to equal save_strategy "
            f"({shown(saving)})."
        )
        yield Fault(best, message, "Make them equal.")
    elif saving == "steps" and eval_steps and save_steps % eval_steps != 0:
        message = "load_best_model_at_end needs save_steps to be a multiple of eval_steps."
        yield Fault(best, message, "Change one.")


@rule("warning", repaired_by_run=True)
def eval_batch_larger(launch: Launch) -> Faults:
    """Evaluation runs at a larger batch than training, 8 by default, and may be what runs out of memory."""
    eval_batch = launch.argument_keys.get("eval_batch")
    train_batch = launch.number("per_device_train_batch_size")
    if not (launch.evaluates and eval_batch and train_batch and eval_batch > train_batch):
        return
    setting = launch.argument("per_device_eval_batch_size", "eval_strategy", "do_eval")
    message = (
        f"Evaluation takes {eval_batch} samples on each GPU and training takes {train_batch:g}, so memory "
        "may run out at the first evaluation."
    )
    fix = f"Set per_device_eval_batch_size to {train_batch:g}."
    fits_anyway = launch.plan and launch.plan.fits
    yield Fault(setting, message, fix, "note" if fits_anyway else None)
