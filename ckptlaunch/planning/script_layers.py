"""What a script says about its job: the values that it sets, and those that it leaves to its library."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ckptlaunch.job.origin import Origin
from ckptlaunch.job.tasks import SUPERVISED, task_named
from ckptlaunch.libraries import versions
from ckptlaunch.libraries.script import Script
from ckptlaunch.libraries.task_arguments import default_completion, task_keys
from ckptlaunch.libraries.trainer_table import (
    CHECKPOINTING_SWITCHES,
    DEFAULT_EVAL_BATCH,
    KEY_OF_ARGUMENT,
    evaluates,
    model_config_defaults,
    readable_job_keys,
    trainer_defaults,
)
from ckptlaunch.planning.layers import Layer
from ckptlaunch.planning.pins import SPLIT_KEYS

_TURN_CHECKPOINTING_ON = (
    "gradient_checkpointing_enable",
    "activation_checkpointing_enable",
    "prepare_model_for_kbit_training",
)


class ScriptBatch(NamedTuple):
    """A Trainer's own batch, which the plan keeps however it splits it."""

    samples_per_rank: int
    origin: Origin
    generated_per_rank: int | None = None  # if it sets `steps_per_generation`


class ScriptLayers(NamedTuple):
    stated: Layer
    defaults: Layer
    batch: ScriptBatch | None
    own_settings: dict[str, tuple[Any, Origin]]  # its micro-batch and its checkpointing, with their origins


def script_layers(
    script: Script,
    observed: Mapping[str, Any],
    *,
    asked_for: Collection[str],
    preset_keys: Collection[str],
    keep_settings: bool,
    named_versions: Mapping[str, str],
) -> ScriptLayers:
    """Reads a script's layers, less the batch split and the checkpointing where those are the planner's to choose.

    `observed` holds job keys that running the script showed, which count as set by it. `asked_for` names the
    keys of the flags and the job file.
    """
    in_use = versions.in_use(named_versions)
    stated = _without(_written_in_calls(script), asked_for) | _stated_by(script, in_use) | dict(observed)
    defaults = _left_to_its_library(script, stated.get("trainer"))
    if script.distils_on_policy:
        defaults["completion_len"] = default_completion(in_use)
    if script.generates and evaluates(script.settings):
        defaults["eval_batch"] = DEFAULT_EVAL_BATCH
    has_trainer = stated.get("trainer") not in ("custom", None)
    batch = None
    if has_trainer:
        own = defaults | stated
        origin = Origin.SCRIPT_DEFAULT if stated.keys().isdisjoint(SPLIT_KEYS) else Origin.SCRIPT
        passes = stated.pop("steps_per_generation", None)
        batch = ScriptBatch(
            own["micro_batch"] * own["grad_accum"], origin, passes and passes * own["micro_batch"]
        )
    else:
        defaults.setdefault("grad_accum", 1)
        knows_its_batch = "micro_batch" in {*defaults, *stated, *preset_keys, *asked_for}
        if not knows_its_batch and "global_batch" not in asked_for:
            own = {**script.flag_defaults, **script.settings}
            defaults |= readable_job_keys({"per_device_train_batch_size": own.get("batch_size")})
            defaults.setdefault("micro_batch", 1)  # the ranks check it against the first real batch

    task = task_named(stated.get("task", SUPERVISED.name))
    opened = set()
    if not keep_settings:
        opened.add("activation_checkpointing")
        if has_trainer and (task.split_is_free or script.distils_on_policy):
            opened.update(SPLIT_KEYS)
    if "global_batch" in asked_for or (has_trainer and "context_parallel" in asked_for):
        opened.add("grad_accum")
    return ScriptLayers(
        stated=Layer(Origin.SCRIPT, _without(stated, opened)),
        defaults=Layer(Origin.SCRIPT_DEFAULT, _without(defaults, opened)),
        batch=batch,
        own_settings=_own_settings(script, stated, defaults),
    )


def _own_settings(
    script: Script, stated: Mapping[str, Any], defaults: Mapping[str, Any]
) -> dict[str, tuple[Any, Origin]]:
    own = {"activation_checkpointing": ("none", Origin.SCRIPT_DEFAULT)}
    for origin, values in ((Origin.SCRIPT_DEFAULT, defaults), (Origin.SCRIPT, stated)):
        own |= {
            key: (values[key], origin) for key in ("micro_batch", "activation_checkpointing") if key in values
        }
    may_turn_it_on = not script.names.isdisjoint(_TURN_CHECKPOINTING_ON)
    if may_turn_it_on or not script.computed.isdisjoint(CHECKPOINTING_SWITCHES):
        own["activation_checkpointing"] = ("full", Origin.SCRIPT)
    return own


def _written_in_calls(script: Script) -> dict[str, Any]:
    """The dtype, attention and adapters that the script's calls spell out. Whether it makes them, a run shows."""
    keys = readable_job_keys(script.model_keywords)
    return _without(keys, ("mode", "quant", "trust_remote_code"))


def _stated_by(script: Script, in_use: Mapping[str, str]) -> dict[str, Any]:
    stated = readable_job_keys(script.settings) | task_keys(
        script.settings, script.task or SUPERVISED, in_use
    )
    if "prepare_model_for_kbit_training" in script.names:
        stated["kbit_upcast"] = True
    if script.trainer:
        stated["trainer"] = script.trainer
    if script.own_parallelism:
        stated["uses_accelerate"] = False
    if script.task:
        stated["task"] = script.task.name
    return stated


def _left_to_its_library(script: Script, trainer: str | None) -> dict[str, Any]:
    defaults = dict(trainer_defaults(trainer))
    if trainer == "custom":
        defaults["keep_logits"] = True  # `outputs = model(...)` is how most loops are written
        clipping = script.settings.get("max_grad_norm")
        if isinstance(clipping, int | float):
            defaults["deepspeed"] = {"gradient_clipping": clipping}
    if script.has_model_config:
        defaults |= model_config_defaults(script.settings)
    declared = {name: value for name, value in script.flag_defaults.items() if name in KEY_OF_ARGUMENT}
    if "use_peft" in script.switches:
        declared["use_peft"] = False
    return defaults | readable_job_keys(declared)


def _without(values: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}
