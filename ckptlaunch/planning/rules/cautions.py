"""What the user should hear about a job whatever its layout: faults in it, and caveats of its estimate."""

from ckptlaunch.common.units import gib
from ckptlaunch.estimate.memory import Memory
from ckptlaunch.estimate.workload import attention_used
from ckptlaunch.hardware.gpus import Gpu
from ckptlaunch.job.origin import Origin
from ckptlaunch.libraries.optimizers import is_modelled
from ckptlaunch.planning.rules.generation_rules import GENERATION_CAUTIONS
from ckptlaunch.planning.rules.job_rule import Case, Problem, Problems, caveat, job_rule, rules_in
from ckptlaunch.planning.rules.model_cautions import MODEL_CAUTIONS

_HOST_PHASES = {
    "load": "to load the model",
    "save": "to save a checkpoint",
    "resume": "to resume from a checkpoint",
}


def fullest_host_phase(memory: Memory) -> str:
    return max(memory.host_phases, key=memory.host_phases.__getitem__)


def host_need_text(memory: Memory) -> str:
    when = _HOST_PHASES.get(fullest_host_phase(memory), "during training")
    return f"A node needs {gib(memory.host_bytes)} of host memory {when}"


def runs_flash_attention_3(gpu: Gpu) -> bool:
    return gpu.generation == "hopper"


@job_rule("error")
def needs_newer_gpu(case: Case) -> Problems:
    """bf16, TF32 or FlashAttention on a card older than Ampere, or FlashAttention 3 on any but Hopper."""
    gpu, training = case.spec.machine.gpu, case.spec.training
    if not gpu.has_bf16 and "bf16" in (training.mixed_precision, case.spec.layout.dtype):
        yield Problem(
            f"The {gpu.name} has no bf16 hardware",
            keys=("mixed_precision" if training.mixed_precision == "bf16" else "dtype", "gpu_type"),
            fix="Use fp16, with fp32 trainable weights. As it is, the run starts on slow emulation.",
            flag_fix="Use --mixed-precision fp16 --dtype fp16.",
            severity="warning",
        )
    if training.uses_flash_attention and not gpu.has_flash_attention:
        yield Problem(
            f"FlashAttention does not run on the {gpu.name}",
            keys=("attention", "gpu_type"),
            fix="Use sdpa.",
            flag_fix="Use --attention sdpa.",
        )
    elif training.attention == "flash3" and not runs_flash_attention_3(gpu):
        yield Problem(
            f"FlashAttention 3 is made for Hopper cards, and the {gpu.name} is not one",
            keys=("attention", "gpu_type"),
            fix="Use flash_attention_2 or sdpa.",
            flag_fix="Use --attention flash or sdpa.",
        )


@caveat
def outside_the_tables(case: Case) -> Problems:
    """A card or an optimizer that is estimated as another."""
    gpu, optimizer = case.spec.machine.gpu, case.spec.training.optimizer
    if gpu.taken_for:
        yield Problem(
            f"{gpu.name} is not in the GPU table. It is given the speed and links of the nearest in memory, "
            f"{gpu.taken_for}, and bf16 is assumed unless this machine's card lacks it"
        )
    if not is_modelled(optimizer):
        yield Problem(
            f"The state of optimizer {optimizer} is not known. The figures have adamw_torch's in its place"
        )


@job_rule("warning")
def hidden_fp32_weights(case: Case) -> Problems:
    """TRL loads float32 weights unless `dtype` is set."""
    spec = case.spec
    by_default = spec.layout.dtype == "fp32" and case.origins.get("dtype") is Origin.SCRIPT_DEFAULT
    if by_default and spec.training.has_adapters and not spec.machine.on_cpu:
        yield Problem(
            "TRL loads fp32 weights unless told otherwise",
            keys=("dtype", "mode"),
            fix="Set dtype to bfloat16, which halves the frozen weights.",
            flag_fix="--dtype bf16 would halve them.",
        )


@caveat
def computes_in_fp32(case: Case) -> Problems:
    """A script that leaves mixed precision off, and loads fp32 weights."""
    spec = case.spec
    by_default = not spec.training.is_mixed and case.origins.get("mixed_precision") is Origin.SCRIPT_DEFAULT
    if by_default and spec.layout.dtype == "fp32" and not spec.machine.on_cpu:
        yield Problem(
            "The script does not turn mixed precision on, so it computes in fp32",
            flag_fix="--mixed-precision would be far faster.",
        )


@caveat
def fsdp_limits(case: Case) -> Problems:
    """What FSDP cannot do as the job asks."""
    layout = case.spec.layout
    if layout.strategy.uses_fsdp and layout.offload.optimizer != layout.offload.params:
        yield Problem(
            "FSDP offloads weights, gradients and optimizer state together, so all three are counted on the host"
        )
    if layout.uses_fsdp1 and case.spec.machine.on_cpu:
        yield Problem(
            "FSDP1 trains on CPU ranks but crashes when it saves",
            flag_fix="Use --fsdp-version 2 to try saving.",
        )


@caveat
def counted_as_another(case: Case) -> Problems:
    """A task or an attention kernel that is not estimated under its own name."""
    training, shape = case.spec.training, case.shape
    if training.task.caveat:
        yield Problem(training.task.caveat)
    if shape and training.attention == "sdpa" and attention_used(training, shape) != "sdpa":
        yield Problem(
            f"transformers runs {shape.model_type} with eager attention in place of SDPA, so that is what is counted"
        )


@caveat
def overrides_not_covered(case: Case) -> Problems:
    """Overrides that move memory in a way that the estimate does not follow."""
    overrides = case.spec.overrides
    if not (overrides.accelerate or overrides.deepspeed):
        return
    from ckptlaunch.libraries.configs.overrides import read_overrides, uncovered_overrides

    configs = read_overrides(overrides.accelerate, overrides.deepspeed, case.spec.layout.fsdp_version)
    if names := uncovered_overrides(configs):
        yield Problem(f"The estimate does not cover these overrides: {'; '.join(names)}")


@caveat
def unusual_host_memory(case: Case) -> Problems:
    """A job that needs more RAM than such a node usually has."""
    memory = case.memory
    if memory and memory.needs_unusual_host:
        yield Problem(
            host_need_text(memory), flag_fix="Give --host-memory to plan for the amount that you have."
        )


CAUTIONS = (*rules_in(globals()), *MODEL_CAUTIONS, *GENERATION_CAUTIONS)
