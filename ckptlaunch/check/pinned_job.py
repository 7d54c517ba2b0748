"""Turn a launch into a pinned job and estimate it, then plan the same training afresh."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ckptlaunch.check.launch import Estimate, Launch
from ckptlaunch.common.errors import CannotEstimateError, InputError
from ckptlaunch.job import Job
from ckptlaunch.job.schema import flag, spelled
from ckptlaunch.libraries.configs import FSDP1_STRATEGIES
from ckptlaunch.libraries.deepspeed_keys import BATCH_KEYS
from ckptlaunch.libraries.trainer_keys import DEFAULTS
from ckptlaunch.libraries.zero_settings import ZeroSettings, auto_sizes
from ckptlaunch.models.resolve import find_model
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.planning.plan import Plan
from ckptlaunch.planning.planner import plan_request
from ckptlaunch.planning.request import (
    DEFAULT,
    FLAG,
    JOB_FILE,
    MODEL_CONFIG_DEFAULTS,
    PLANNER,
    PRESET,
    SCRIPT_DEFAULT,
    TRL_LENGTH,
    Request,
    combine,
)

CONFIG_FILES = "config files"
_STRATEGIES = {name: strategy for strategy, name in FSDP1_STRATEGIES.items()}
_STRATEGIES |= {"NO_SHARD": "ddp", "HYBRID_SHARD_ZERO2": "fsdp-grad-op"}
_TRL_DEFAULTS = {"seq_len": TRL_LENGTH} | {
    key: v for key, v in MODEL_CONFIG_DEFAULTS.items() if key != "mode"
}
_HOW = (
    *(
        "strategy",
        "backend",
        "fsdp_version",
        "micro_batch",
        "grad_accum",
        "activation_checkpointing",
        "offload",
    ),
    *("reentrant", "offload_overlap", "sync_each_batch", "accelerate", "deepspeed"),
)
_WORTH_SAYING = ("mode", "seq_len", "gpus", "gpu_type", "dtype", "mixed_precision", "strategy", "micro_batch")


def estimate(launch: Launch) -> Estimate:
    """A model that was named by a flag must exist. Anything else that stops the estimate becomes a finding."""
    model = launch.fact("model")
    if model is None:
        return Estimate()
    try:
        # A file under inspection cannot vouch for a model's code, so only the flag lets it run.
        shape = find_model(
            model, launch.fact("revision") or "main", bool(launch.flags.get("trust_remote_code"))
        )
    except InputError as error:
        if "model" in launch.flags and not isinstance(error, CannotEstimateError):
            raise
        return Estimate(failure=str(error))
    if launch.names_deepspeed_file and launch.deepspeed is None:
        return Estimate(failure="The DeepSpeed file was not found.")
    try:
        plan = plan_request(_request(launch, shape), shape=shape)
    except InputError as error:
        return Estimate(failure=str(error))
    open_keys = [key for key in _WORTH_SAYING if plan.sources[key] in (DEFAULT, PLANNER, SCRIPT_DEFAULT)]
    open_keys += ["activation_checkpointing"] * (plan.sources["activation_checkpointing"] == PLANNER)
    return Estimate(plan, tuple(f"{flag(key)} {spelled(getattr(plan.job, key))}" for key in open_keys))


def better_plan(launch: Launch, pinned: Plan) -> Plan | None:
    """What `plan` chooses for the same training: the same global batch, optimizer and precision."""
    request = _request(launch, pinned.shape)
    kept = {key: value for key, value in request.job.given().items() if key not in _HOW}
    kept |= {key: getattr(pinned.job, key) for key in ("global_batch", "mixed_precision", "gpus")}
    if pinned.job.task not in ("sft", "dpo"):  # the result may depend on the split
        kept["micro_batch"] = pinned.job.micro_batch
    if pinned.job.trainer == "custom" and launch.deepspeed:
        clipping = launch.deepspeed.at("gradient_clipping").number
        kept["deepspeed"] = {"gradient_clipping": clipping} if clipping else {}
    kept["master_weights"] = pinned.job.master_weights
    sources = {key: request.sources.get(key, CONFIG_FILES) for key in kept}
    try:
        return plan_request(Request(Job(**kept), sources), shape=pinned.shape)
    except InputError:
        return None


def _request(launch: Launch, shape: ModelShape | None) -> Request:
    """Strongest first: flags, the files, the job file or plan, and the libraries' defaults."""
    assert shape is not None
    stated = launch.stated | _hardware(launch) | _batch(launch) | _checkpointing(launch, shape)
    stated |= _strategy(launch, stated)
    if launch.precision.value:
        stated["mixed_precision"] = "bf16" if launch.precision.value == "fp8" else launch.precision.value
    if launch.deepspeed and (launch.deepspeed.at("optimizer").value or uses_cpu_adam(launch)):
        stated["optimizer"] = "adamw_torch_fused"  # DeepSpeed's own Adam keeps the same two fp32 moments
    if launch.nested("accelerator_config").at("gradient_accumulation_kwargs", "sync_each_batch").switch:
        stated["sync_each_batch"] = True
    elif launch.knows_arguments:
        stated["sync_each_batch"] = False
    stated["trust_remote_code"] = False
    defaults = _library_defaults(launch, shape)
    if "global_batch" in launch.flags or ("global_batch" in launch.described and "grad_accum" not in stated):
        stated.pop("grad_accum", None)
        defaults.pop("grad_accum", None)
    if "grad_accum" in stated and not launch.job.global_batch:
        defaults.setdefault("micro_batch", 1)  # or our default global batch would pass for the script's
    flags = {**launch.flags, **({"gpus": 1} if launch.distributed_type == "NO" else {})}
    if flags.get("gpus", 0) % stated.get("nodes", 1):
        del stated["nodes"]
    request = combine(flags, stated, defaults | dict(launch.described))
    labels = {key: JOB_FILE if key in launch.described else SCRIPT_DEFAULT for key in request.sources}
    renamed = {FLAG: FLAG, JOB_FILE: CONFIG_FILES}
    sources = {key: labels[key] if was == PRESET else renamed[was] for key, was in request.sources.items()}
    return replace(request, sources=sources)


def _library_defaults(launch: Launch, shape: ModelShape) -> dict[str, Any]:
    if not (launch.accelerate or launch.deepspeed or launch.arguments):
        return {}  # a job file alone is planned as `plan` would
    # With no sign of adapters everything is trained, which is also the side that needs more memory.
    defaults: dict[str, Any] = {"trainer": launch.trainer, "offload_overlap": False}
    defaults |= {} if shape.quantization else {"mode": "full"}
    if launch.knows_arguments:
        defaults |= {
            "micro_batch": DEFAULTS["per_device_train_batch_size"],
            "grad_accum": DEFAULTS["gradient_accumulation_steps"],
            "eval_batch": 0,
        }
        defaults |= _TRL_DEFAULTS if launch.trainer == "trl" else {}
    return defaults


def _hardware(launch: Launch) -> dict[str, Any]:
    nodes, gpus = launch.option("num_machines").positive, launch.gpus
    if launch.distributed_type == "NO":
        nodes = 1
    if gpus is None and launch.deepspeed:
        total, micro, passes = (launch.deepspeed.at(key).positive for key in BATCH_KEYS)
        gpus = total // (micro * (passes or 1)) if total and micro else None
    if gpus and nodes:
        gpus -= gpus % nodes  # as the launcher rounds it
    return {key: value for key, value in {"gpus": gpus, "nodes": nodes}.items() if value}


def _batch(launch: Launch) -> dict[str, Any]:
    """From DeepSpeed's numbers, where the arguments give none."""
    if launch.deepspeed is None:
        return {}
    total, micro, passes = (launch.deepspeed.at(key).positive for key in BATCH_KEYS)
    micro, passes = launch.stated.get("micro_batch", micro), launch.stated.get("grad_accum", passes)
    if total and not (micro and passes):
        samples = total // (launch.gpus or _hardware(launch).get("gpus", 1))
        micro = micro or samples // (passes or 1)
        passes = passes or (micro and samples // micro)
    return {key: value for key, value in {"micro_batch": micro, "grad_accum": passes}.items() if value}


def _checkpointing(launch: Launch, shape: ModelShape) -> dict[str, Any]:
    if launch.fsdp and launch.fsdp.checkpointing.value:
        return {"activation_checkpointing": "full"}
    if not launch.knows_arguments:
        return {}
    if not launch.checkpointing.value:
        return {"activation_checkpointing": "none"}
    layers, spacing = len(shape.blocks), launch.checkpointing_options.at("every_n_layers").positive or 1
    amount: str | int = "full" if spacing == 1 else -(-layers // spacing)
    planned = launch.described.get("activation_checkpointing")
    # A spacing only comes near a number of layers. Where it is the one rendered for the plan, the plan's holds.
    if isinstance(planned, int) and spacing == (
        layers // planned if launch.has("checkpoint_every_n_layers") else 1
    ):
        amount = planned
    return {"activation_checkpointing": amount, "reentrant": launch.is_reentrant}


def _strategy(launch: Launch, stated: dict[str, Any]) -> dict[str, Any]:
    offload = list(_activation_offload(launch, stated.get("activation_checkpointing")))
    replicated = "single" if (stated.get("gpus") or launch.fact("gpus")) == 1 else "ddp"
    keys: dict[str, Any] = {"accelerate": {}, "deepspeed": {}}
    if launch.deepspeed and launch.stage in (1, 2, 3):
        keys |= {"strategy": f"zero{launch.stage}", "deepspeed": {"zero_optimization": _zero_sizes(launch)}}
        offload += ["optimizer"] * bool(launch.offloads("optimizer"))
        offload += ["params"] * bool(launch.offloads("param") and launch.stage == 3)
    elif launch.fsdp and launch.fsdp.strategy != "NO_SHARD":
        keys |= {"strategy": _STRATEGIES[launch.fsdp.strategy], "fsdp_version": launch.fsdp.version}
        offload += ["optimizer", "params"] * launch.fsdp.offload.value
    elif launch.distributed_type == "NO":
        keys["strategy"] = "single"
    elif launch.distributed_type or launch.deepspeed or launch.fsdp:
        keys["strategy"] = "ddp" if launch.distributed_type == "MULTI_GPU" else replicated
    elif launch.knows_arguments and "strategy" not in launch.described:
        keys["strategy"] = "ddp" if launch.is_ddp else "single"
    else:
        return {}
    return keys | {"offload": tuple(offload)}


def _activation_offload(launch: Launch, checkpointing: str | int | None) -> Iterator[str]:
    switches = (
        launch.checkpointing_options.at("offload"),
        launch.argument("activation_offloading"),
        launch.option("fsdp_activation_checkpointing_offload"),
    )
    # Where no file has a switch for it, only the plan can say.
    unsayable = not (launch.knows_arguments and launch.has("checkpoint_offload"))
    planned = unsayable and "activations" in launch.described.get("offload", ())
    if checkpointing != "none" and (planned or any(setting.switch for setting in switches)):
        yield "activations"


def _zero_sizes(launch: Launch) -> dict[str, Any]:
    """Every setting that moves memory, since a job's defaults for them are not DeepSpeed's."""
    assert launch.deepspeed is not None
    sizes: dict[str, Any] = ZeroSettings(overlap_comm=launch.stage == 3)._asdict()
    for key, default in list(sizes.items()):
        spellings = (
            launch.deepspeed.at("zero_optimization", name) for name in (key, key.removeprefix("stage3_"))
        )
        setting = next((setting for setting in spellings if setting.given), None)
        value = setting and (setting.switch if isinstance(default, bool) else setting.whole)
        if setting and setting.value == "auto" and key in auto_sizes(1):
            sizes[key] = "auto"
        elif value is not None and value >= 0:
            sizes[key] = value
    sizes["sub_group_size"] = max(sizes["sub_group_size"], 1)  # 0 and 1 both make a group of each tensor
    return sizes


def uses_cpu_adam(launch: Launch) -> bool:
    """Offload brings DeepSpeed's compiled CPU optimizer, unless the config opts out."""
    if launch.deepspeed is None or not launch.stage or not launch.offloads("optimizer"):
        return False
    if launch.deepspeed.at("optimizer").value:
        return not launch.deepspeed.at("optimizer", "params", "torch_adam").switch
    return launch.deepspeed.at("zero_force_ds_cpu_optimizer").value is not False
