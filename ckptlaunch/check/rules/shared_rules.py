"""The planner's rules about a job, each reported at the setting that is at fault."""

from collections.abc import Iterator
from functools import lru_cache

from ckptlaunch.check.launch import Launch
from ckptlaunch.check.launch_request import launch_request
from ckptlaunch.check.rules.definition import Fault, Faults, Function, Rule
from ckptlaunch.common.errors import InputError
from ckptlaunch.job.choices import CALIBRATED_QUANTS
from ckptlaunch.job.origin import Origin
from ckptlaunch.libraries.configs.settings import Setting
from ckptlaunch.libraries.task_arguments import COLOCATE_ARGUMENTS, GENERATION_ARGUMENTS
from ckptlaunch.libraries.trainer_table import ARGUMENTS, SHORT_DTYPES, TORCH_DTYPES
from ckptlaunch.planning.resolution import resolve
from ckptlaunch.planning.rules import cautions, obstacles
from ckptlaunch.planning.rules.job_rule import Case, JobRule, Severity

# No rule reads these, and a fault in them must not hide the other faults.
_LEFT_OUT = (
    "gpus",
    "nodes",
    "global_batch",
    "micro_batch",
    "grad_accum",
    "generation_batch",
    "steps_per_generation",
    "accelerate",
    "deepspeed",
)
_STORAGE_ARGUMENTS = ("bnb_4bit_quant_storage", "bnb_4bit_quant_storage_dtype")


@lru_cache(maxsize=1)  # each rule asks for it
def job_case(launch: Launch) -> Case | None:
    """The launch's job for the rules. Its origins hold only the keys that are known, as against assumed."""
    request = launch_request(launch, launch.shape).with_values(dict.fromkeys(_LEFT_OUT), Origin.DEFAULT)
    if context := request.values.get("context_parallel"):
        request = request.with_values({"gpus": context}, Origin.DEFAULT)
    if launch.plan and launch.gpu and "gpu_type" not in request.values:
        detected = {"gpu_type": launch.gpu.name, "gpu_memory": launch.plan.spec.machine.gpu_memory}
        request = request.with_values(detected, Origin.MACHINE)
    try:
        resolution = resolve(request, launch.shape, find_devices=list)
    except InputError:
        return None
    known = dict(request.origins)
    if resolution.spec.training.quant in CALIBRATED_QUANTS:
        known.setdefault("quant", resolution.origins["quant"])  # it is the checkpoint's
    if launch.uses_sharding_library and not resolution.spec.layout.strategy.is_sharded:
        known.pop("strategy", None)  # it is only counted as DDP
    if launch.trainer == "trl":
        known.pop("reentrant", None)  # TRL switches to the kind that the strategy needs
    memory = launch.plan.memory if launch.plan and not launch.assumes_the_card else None
    return Case(resolution.spec, known, launch.shape, memory)


def _setting_of(key: str, launch: Launch) -> Setting:
    if key == "strategy":
        return launch.strategy_setting
    if key == "context_parallel":
        return launch.configs.context_parallel
    if key == "model" and not launch.argument(*ARGUMENTS[key].names).given:
        return launch.strategy_setting
    if key == "mixed_precision":
        return launch.precision
    if key == "activation_checkpointing":
        return launch.checkpointing
    if key in ("mode", "quant"):
        switches = [launch.argument(name) for name in ("load_in_4bit", "load_in_8bit")]
        return next(
            (each for each in switches if each.switch), launch.argument("load_in_4bit", "load_in_8bit")
        )
    if key == "sync_each_batch":
        return launch.sync_each_batch
    if key == "vllm":
        return launch.argument(COLOCATE_ARGUMENTS["vllm_memory"], "use_vllm")
    if key == "attention":
        return launch.argument(ARGUMENTS[key].name, "use_flash_attn")
    if key == "seq_len" and launch.task.usual_generations:
        key = "completion_len"
    if key in ARGUMENTS:
        return launch.argument(*ARGUMENTS[key].names)
    return launch.argument((GENERATION_ARGUMENTS | COLOCATE_ARGUMENTS).get(key, key))


# A job cannot say everything that files can. These add the faults of a rule that only files have.


def _tf32_on_an_old_card(launch: Launch) -> Faults:
    if launch.gpu and not launch.gpu.has_bf16 and (tf32 := launch.argument("tf32")).switch:
        yield Fault(tf32, f"The Trainer refuses tf32 on the {launch.gpu.name}.", "Delete it.")


def _four_bits_packed_into_integers(launch: Launch) -> Faults:
    is_sharded = launch.fsdp or launch.stage == 3
    if not is_sharded or launch.job_value("mode") != "qlora" or launch.job_value("quant") == "int8":
        return
    storage = launch.argument(*_STORAGE_ARGUMENTS)
    switch = _setting_of("quant", launch)
    is_refused = launch.fsdp and launch.fsdp.version == 1
    outcome = "FSDP1 refuses them" if is_refused else "they are not sharded"
    fix = "Set bnb_4bit_quant_storage to the dtype that the run computes in, such as bfloat16."
    if str(storage.value) not in SHORT_DTYPES and (storage.given or switch.switch):
        message = f"4-bit weights are packed into integers unless told otherwise, so {outcome}."
        yield Fault(storage if storage.given else switch, message, fix, None if is_refused else "warning")
    elif not storage.given and launch.job_value("quant") not in CALIBRATED_QUANTS:
        message = f"If the script leaves the 4-bit weights packed into integers, {outcome}."
        yield Fault(launch.strategy_setting, message, fix, "note")


def _storage_of_another_dtype(launch: Launch) -> Faults:
    if launch.job_value("mode") != "qlora":
        return
    storage = launch.argument(*_STORAGE_ARGUMENTS)
    stored_as = SHORT_DTYPES.get(str(storage.value))
    precision = launch.precision.value
    if launch.fsdp and launch.fsdp.version == 1:
        dtype = launch_request(launch, launch.shape).values.get("dtype")
        if dtype and stored_as not in (None, dtype):
            message = f"FSDP1 cannot flatten {storage.value} storage together with {dtype} weights."
            yield Fault(storage, message, f"Set dtype to {storage.value} too.")
    elif (
        launch.uses_sharding_library and precision in ("bf16", "fp16") and stored_as not in (None, precision)
    ):
        message = f"The {storage.value} storage is cast to {precision}, which destroys the 4-bit weights."
        yield Fault(storage, message, f"Set it to {TORCH_DTYPES[precision]}.")


_ONLY_IN_FILES: dict[JobRule, Function] = {
    cautions.needs_newer_gpu: _tf32_on_an_old_card,
    obstacles.qlora_integer_storage: _four_bits_packed_into_integers,
    obstacles.fsdp_mixed_dtypes: _storage_of_another_dtype,
}
# A plan warns of the rest. These stop a run, where it is the script's own arguments that have them.
_CHECKED_BEFORE_A_RUN = (cautions.needs_newer_gpu, obstacles.fp16_trainable_weights)


def _saves_the_optimizer(launch: Launch) -> bool:
    return not (launch.never_saves or launch.argument("save_only_model").switch)


def _may_accumulate(launch: Launch) -> bool:
    return launch.argument("gradient_accumulation_steps").positive != 1


_HARMS_ONLY_IF = {
    obstacles.fsdp1_cannot_save_optimizer: _saves_the_optimizer,
    obstacles.fsdp1_offload_drops_gradients: _may_accumulate,
}


def _as_a_sentence(what: str) -> str:
    """A plan puts these words after a colon. A name at their start, such as fp16, keeps its small letter."""
    starts_with_a_word = what.startswith(("the ", "this ", "without ", "context ", "stock "))
    return f"{what[0].upper()}{what[1:]}." if starts_with_a_word else f"{what}."


def _for_files(rule: JobRule, severity: Severity) -> Rule:
    def faults(launch: Launch) -> Iterator[Fault]:
        if rule in _HARMS_ONLY_IF and not _HARMS_ONLY_IF[rule](launch):
            return
        case = job_case(launch)
        for problem in rule.find(case) if case else ():
            if case and all(key in case.origins for key in problem.keys):
                at = _setting_of(problem.keys[0], launch)
                yield Fault(at, _as_a_sentence(problem.what), problem.fix, problem.severity)
        if rule in _ONLY_IN_FILES:
            yield from _ONLY_IN_FILES[rule](launch)

    return Rule(
        name=rule.name,
        severity=severity,
        summary=rule.summary,
        function=faults,
        repaired_by_run=rule not in _CHECKED_BEFORE_A_RUN,
        weighed_by_plan=rule in cautions.CAUTIONS,
    )


SHARED_RULES = [
    _for_files(rule, rule.severity) for rule in (*obstacles.OBSTACLES, *cautions.CAUTIONS) if rule.severity
]
