"""What the estimate shows, given a model, and what it leaves out."""

from ckptlaunch.check.launch import Launch
from ckptlaunch.check.own_words import change_text
from ckptlaunch.check.recipe_advice import least_hardware, recipe_advice, way_to_fit
from ckptlaunch.check.rules.definition import Fault, Faults, rule
from ckptlaunch.common.units import gib
from ckptlaunch.estimate.memory import estimate_memory
from ckptlaunch.libraries.configs.uncovered import uncovered
from ckptlaunch.planning.rules.cautions import fullest_host_phase, host_need_text
from ckptlaunch.planning.rules.job_rule import Severity
from ckptlaunch.spec.job_keys import with_keys

_LARGE_SHARE = 0.25  # of the card
_BETTER = "Add --out DIR for the setup that `ckptlaunch plan` would choose."


def _milder_if_uncovered(launch: Launch) -> Severity | None:
    """What the estimate leaves out may be what makes the job fit."""
    has_savings_of_its_own = launch.recipe and launch.recipe.may_save_memory
    return "warning" if any(uncovered(launch.configs)) or has_savings_of_its_own else None


@rule("error", repaired_by_run=True)
def does_not_fit(launch: Launch) -> Faults:
    """The job needs more memory than the GPU has."""
    plan = launch.plan
    if plan is None or (memory := plan.memory) is None or memory.fits_gpu or launch.assumes_the_card:
        return
    need = (
        f"It needs {gib(memory.required_bytes)} on each GPU, and the {plan.spec.machine.gpu.name} has "
        f"{gib(memory.capacity_bytes)}."
    )
    if memory.tensors_fit:
        need += " Its tensors fit, but the allocator's usual waste does not, so such runs only sometimes complete."
    fix = _BETTER
    resident = memory.parts.get("weights", 0) + memory.parts.get("optimizer", 0)
    if resident > memory.capacity_bytes and not plan.spec.layout.strategy.shards_weights:
        need += f" Weights and optimizer state alone take {gib(resident)}, so a smaller batch will not help."
        fix = f"Shard the weights with FSDP or ZeRO-3, or offload. {_BETTER}"
    elif max(memory.phases, key=memory.phases.__getitem__) == "evaluation":
        need += " The peak is in evaluation."
        fix = "Lower per_device_eval_batch_size."
    if launch.is_recipe and (launch.recipe or recipe_advice(launch) or fix == _BETTER):
        fix = _in_own_words(launch, fix)
    yield Fault(launch.strategy_setting, need, fix, _milder_if_uncovered(launch))


def _in_own_words(launch: Launch, usual_fix: str) -> str:
    way = way_to_fit(launch)
    if launch.recipe:
        return way or "Change several things at once: more GPUs, adapters, or shorter samples."
    return f"{way} {_BETTER}" if way else usual_fix


@rule("note", repaired_by_run=True)
def least_hardware_needed(launch: Launch) -> Faults:
    """A recipe or a shell script names no card, so it is told what it needs and not whether it fits."""
    if hardware := least_hardware(launch):
        fix = "Give --gpu-type and --gpus to check it against your machine."
        yield Fault(launch.strategy_setting, hardware.summary, fix)


@rule("error", repaired_by_run=True, weighed_by_plan=True)
def host_memory_exhausted(launch: Launch) -> Faults:
    """Offload, loading or a full save needs more RAM than a node has, or than is usual."""
    plan = launch.plan
    if plan is None or (memory := plan.memory_without_run) is None:
        return
    phase = fullest_host_phase(memory)
    setting = launch.offloads("optimizer") or launch.strategy_setting
    fix = "Offload less, or use more nodes."
    if launch.fsdp and phase in ("save", "resume") and not plan.spec.layout.offload:
        if launch.fsdp.state_dict.value != "FULL_STATE_DICT":
            return
        setting = launch.fsdp.state_dict
        fix = "Save sharded checkpoints, and merge one afterwards."
    elif phase == "load":
        fix = "Load the checkpoint in its own dtype, or use `ckptlaunch run`, whose ranks share one copy."
    need = host_need_text(memory)
    if not memory.fits_host:
        message = (
            f"{need}. It has {gib(memory.host_capacity_bytes or 0)}, so the run is killed with no traceback."
        )
        yield Fault(setting, message, fix, _milder_if_uncovered(launch))
    elif memory.needs_unusual_host:
        message = f"{need}, which is more than many nodes have."
        yield Fault(
            setting,
            message,
            "Give --host-memory to check it.",
            "note" if launch.assumes_the_card else "warning",
        )


@rule("warning", repaired_by_run=True, weighed_by_plan=True)
def logits_dominate_memory(launch: Launch) -> Faults:
    """The logits take a large share of the GPU, which sharding and checkpointing do not reduce."""
    plan = launch.plan
    if plan is None or plan.memory is None or plan.spec.layout.loss != "plain":
        return
    if (logits := plan.memory.parts.get("logits", 0)) > _LARGE_SHARE * plan.memory.capacity_bytes:
        message = f"The loss holds {gib(logits)} of logits, which sharding and checkpointing do not reduce."
        fix = "Use a fused loss (`ckptlaunch run`, or use_liger_kernel), or a smaller micro-batch."
        if launch.recipe:
            fuse = change_text(launch, {"loss": "fused"})
            lower = "per_device_train_batch_size" if plan.spec.layout.micro_batch > 1 else "max_length"
            fix = f"For a fused loss, {fuse}. Or lower {lower}." if fuse else f"Lower {lower}."
        is_no_fault = plan.fits or launch.assumes_the_card
        yield Fault(
            launch.argument("per_device_train_batch_size"), message, fix, "note" if is_no_fault else None
        )


@rule("warning", weighed_by_plan=True, repaired_by_run=True)
def every_rank_loads_full_model(launch: Launch) -> Faults:
    """FSDP's RAM-efficient loading is off, so each rank reads the whole model into RAM."""
    if launch.fsdp is None or launch.job_value("mode") == "qlora" or launch.gpus == 1:
        return
    if not (setting := launch.fsdp.one_rank_loads).value:
        message = "Every rank reads the whole model, so loading takes the model's size in RAM for each GPU of a node."
        yield Fault(setting, message, f"Set {setting.key} to true.")


@rule("error", repaired_by_run=True, weighed_by_plan=True)
def quantised_load_not_sharded(launch: Launch) -> Faults:
    """A 4-bit model is loaded whole before FSDP2 shards it, and one GPU cannot hold it."""
    plan = launch.plan
    if plan is None or plan.estimate is None or plan.spec.layout.uses_fsdp1 or launch.assumes_the_card:
        return
    # A plan also loads on the host to keep its headroom, which is no fault of the files.
    to_the_line = with_keys(plan.spec, {"headroom": 0.0})
    if estimate_memory(to_the_line, plan.estimate.shapes).loads_on_host:
        message = "Each GPU loads the whole quantised model before it is sharded, and runs out of memory."
        fix = "Pass device_map='cpu' to from_pretrained, as `ckptlaunch run` does."
        if launch.recipe:  # axolotl has a loader of its own for this
            message += f" {launch.recipe.framework.name} may avoid that if one rank loads for all."
            fix = "Turn cpu_ram_efficient_loading on in the FSDP settings."
        yield Fault(launch.strategy_setting, message, fix, "warning" if launch.recipe else None)


@rule("warning", repaired_by_run=True, weighed_by_plan=True)
def not_estimated(launch: Launch) -> Faults:
    """The estimate could not be made, or leaves something out: tensor parallelism, Ulysses, ZeRO++, NVMe."""
    if launch.why_no_plan:
        message = f"Memory was not estimated. {launch.why_no_plan}"
        yield Fault(launch.strategy_setting, message, "Correct that, or give --model.", "note")
    elif launch.plan:
        for setting, what in uncovered(launch.configs):
            yield Fault(setting, f"The estimate does not cover {what}.", "Take its figures as a rough guide.")
