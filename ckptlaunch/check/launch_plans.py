"""Estimate a launch as its files stand, and plan the same training afresh."""

from dataclasses import replace

from ckptlaunch.check.launch import Launch
from ckptlaunch.check.launch_request import launch_request
from ckptlaunch.common.errors import CannotEstimateError, InputError
from ckptlaunch.job.origin import Origin
from ckptlaunch.job.schema import flag, spelled
from ckptlaunch.models.resolve import find_model
from ckptlaunch.planning.plan import Plan
from ckptlaunch.planning.planner import plan_request
from ckptlaunch.planning.reformulations import AS_THE_FILES_STAND
from ckptlaunch.spec.job_keys import keys_of
from ckptlaunch.spec.layout import REFORMULATION_KEYS, SEARCHED_KEYS

# How the files train, as against what. Their dtype and their reformulations stay, since the script has a part in them.
_CHOSEN_AFRESH = (
    *(key for key in SEARCHED_KEYS if key != "dtype" and key not in REFORMULATION_KEYS),
    "backend",
    "fsdp_version",
    "reentrant",
    "offload_overlap",
    "accelerate",
    "deepspeed",
)
_WORTH_SAYING = (
    "mode",
    "seq_len",
    "gpus",
    "gpu_type",
    "dtype",
    "mixed_precision",
    "strategy",
    "micro_batch",
    "activation_checkpointing",
)


def with_plan(launch: Launch) -> Launch:
    """The launch with the plan of its files. A model that a flag names must exist; any other failure is a finding."""
    model = launch.job_value("model")
    if model is None:
        return launch
    try:
        # A file under inspection cannot vouch for a model's code, so only the flag lets it run.
        may_run_its_code = launch.flags.get("trust_remote_code", False)
        shape = find_model(model, launch.job_value("revision") or "main", may_run_its_code)
    except InputError as error:
        if "model" in launch.flags and not isinstance(error, CannotEstimateError):
            raise
        return replace(launch, why_no_plan=str(error))
    launch = replace(launch, shape=shape)
    if launch.names_deepspeed_file and launch.deepspeed is None:
        return replace(launch, why_no_plan="The DeepSpeed file was not found.")
    try:
        return replace(launch, plan=plan_request(launch_request(launch, shape)))
    except InputError as error:
        return replace(launch, why_no_plan=str(error))


def assumed_flags(plan: Plan) -> list[str]:
    """The values that no file states and that matter to the estimate, as flags."""
    values = keys_of(plan.spec)
    unstated = (
        key for key in _WORTH_SAYING if plan.origins[key].is_assumed or plan.origins[key] is Origin.PLANNER
    )
    return [f"{flag(key)} {spelled(values[key])}" for key in unstated]


def better_plan(launch: Launch, pinned: Plan) -> Plan | None:
    """What `plan` chooses for the same training: the same global batch, optimizer and precision."""
    request, training = launch_request(launch, pinned.shape), pinned.spec.training
    fixed = ["global_batch", "mixed_precision", "gpus", "master_weights"]
    unknown = tuple(name for name in pinned.not_understood if name in launch.arguments)
    if unknown or not training.task.split_is_free:
        fixed.append("micro_batch")
    if unknown and pinned.spec.layout.checkpoints:
        fixed.append("activation_checkpointing")
    # Those in the configs go with the configs. The new files must do without `run`, and without a sight of the script.
    ruled_out = dict.fromkeys(REFORMULATION_KEYS, AS_THE_FILES_STAND)
    request = replace(request, found_unknown=unknown, ruled_out=ruled_out)
    values = keys_of(pinned.spec)
    afresh = request.with_values({key: None for key in _CHOSEN_AFRESH if key not in fixed}, Origin.PLANNER)
    for key in fixed:
        afresh = afresh.with_values({key: values[key]}, request.origins.get(key, Origin.CONFIG_FILES))
    if training.is_own_loop and launch.deepspeed:
        clipping = launch.deepspeed.at("gradient_clipping").number
        overrides = {"gradient_clipping": clipping} if clipping else {}
        afresh = afresh.with_values({"deepspeed": overrides}, Origin.CONFIG_FILES)
    try:
        return plan_request(afresh)
    except InputError:
        return None
