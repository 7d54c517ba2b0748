"""What TRL or vLLM would refuse about a job that generates, and what its estimate cannot promise.

`check` finds the same faults in a recipe by rules that know each TRL release, so most of these report no finding.
"""

import math

from ckptlaunch.common.units import gib
from ckptlaunch.estimate import vllm
from ckptlaunch.planning.rules.job_rule import Case, Problem, Problems, caveat, job_rule


@caveat
def generation_batch_splits_a_group(case: Case) -> Problems:
    """A generation batch that is no whole number of groups, or groups of one completion."""
    spec = case.spec
    group = spec.training.num_generations
    if not (group and spec.training.task.usual_generations and spec.generation_batch):
        return
    if group == 1:
        yield Problem(
            "a completion is judged against the others of its prompt, so num_generations must be at least 2",
            keys=("num_generations",),
            fix="Set num_generations to 2 or more.",
            flag_fix="Use --num-generations 2 or more.",
            is_refused=True,
        )
    elif spec.generation_batch % group and spec.training.has("trl_groups_span_ranks"):
        one_pass = spec.mesh.data_parallel * spec.layout.micro_batch
        step = math.lcm(group, one_pass if "micro_batch" in case.origins else spec.mesh.data_parallel)
        next_size = -(-spec.generation_batch // step) * step
        flag = "--generation-batch" if spec.training.generation_batch else "--global-batch"
        yield Problem(
            f"the {spec.generation_batch} completions that are generated at once are not a multiple of "
            f"num_generations ({group})",
            keys=("num_generations",),
            fix=f"Make the generation batch {next_size}, or choose a num_generations that divides it.",
            flag_fix=f"Use {flag} {next_size}, or a --num-generations that divides {spec.generation_batch}.",
            is_refused=True,
        )


@caveat
def vllm_cannot_start(case: Case) -> Problems:
    """A tensor-parallel size that does not divide the GPUs or the heads, or vLLM beside 8-bit weights."""
    spec = case.spec
    if not spec.training.generates or spec.training.vllm == "none":
        return
    cards = spec.layout.vllm_tensor_parallel or 1
    splits_ranks = not spec.training.colocates_vllm or spec.machine.gpus % cards == 0
    if not splits_ranks or (case.shape and not vllm.splits_heads(case.shape, cards)):
        what = "the model's attention heads" if splits_ranks else f"the {spec.machine.gpus} GPUs"
        yield Problem(
            f"vLLM's tensor-parallel size of {cards} does not divide {what}",
            keys=("vllm_tensor_parallel",),
            fix="Choose a vllm_tensor_parallel_size that does.",
            flag_fix="Choose a --vllm-tensor-parallel that does.",
            is_refused=True,
        )
    if spec.training.colocates_vllm and spec.training.quant == "int8":
        yield Problem(
            "TRL cannot send 8-bit weights to a colocated vLLM",
            keys=("quant", "vllm"),
            fix="Load the model in 4 or 16 bits.",
            flag_fix="Use --quant nf4, or --mode lora.",
            is_refused=True,
        )


@job_rule("error")
def vllm_share_too_small(case: Case) -> Problems:
    """A share of the card that cannot hold vLLM's own copy of the weights and one sequence."""
    spec = case.spec
    if not (case.shape and case.memory) or case.memory.vllm_starts:
        return
    engine = vllm.engine_of(spec, case.shape)
    share, least = spec.layout.vllm_memory or vllm.LARGEST_SHARE, engine.share_for(1)
    is_enough = least <= vllm.LARGEST_SHARE
    yield Problem(
        f"vLLM needs {gib(least * engine.capacity)} of a card for its weights and one sequence, and its share of "
        f"{share} is {gib(share * engine.capacity)}",
        keys=("vllm",),
        fix=f"Raise vllm_gpu_memory_utilization to {least}."
        if is_enough
        else "Raise vllm_tensor_parallel_size.",
        flag_fix=f"Use --vllm-memory {least} or more." if is_enough else "Raise --vllm-tensor-parallel.",
    )


@caveat
def kto_needs_two_samples(case: Case) -> Problems:
    """KTO at a micro-batch of 1, which leaves its default loss no mismatched pair."""
    if case.spec.layout.micro_batch < case.spec.training.least_micro_batch:
        yield Problem(
            "KTO's default loss pairs each prompt with another's completion, and TRL refuses a micro-batch of 1",
            keys=("micro_batch",),
            fix="Set per_device_train_batch_size to 2 or more.",
            flag_fix="Use --micro-batch 2 or more.",
        )


@caveat
def vllm_is_unmeasured(case: Case) -> Problems:
    """A job that generates with vLLM."""
    if case.spec.training.generates and case.spec.training.vllm != "none":
        yield Problem("vLLM's memory and speed are unmeasured: they follow from its source and from TRL's")


GENERATION_OBSTACLES = (generation_batch_splits_a_group, vllm_cannot_start)
GENERATION_CAUTIONS = (vllm_share_too_small, kto_needs_two_samples, vllm_is_unmeasured)
