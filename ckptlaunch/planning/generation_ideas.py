"""The changes that may give room to a job that generates, or that has a reference."""

import math
from collections.abc import Collection, Iterator

from ckptlaunch.estimate import vllm
from ckptlaunch.job.tasks import ReferencePass
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.planning.ideas import LENGTH_STEP, SHORTEST, Attempt, Idea, first_that_fits
from ckptlaunch.planning.machine_defaults import GPUS_PER_NODE
from ckptlaunch.spec import Spec, Training


def leaner_generation(
    spec: Spec, given: Collection[str], shape: ModelShape, attempt: Attempt
) -> Iterator[Idea]:
    training, layout = spec.training, spec.layout
    if training.reference == "computed" and training.task.reference_pass is ReferencePass.IN_THE_LOSS:
        yield {"reference": "precomputed"}, "score the data with the reference once, before training"
    if not training.generates:
        return
    if training.colocates_vllm:
        least = vllm.engine_of(spec, shape).share_for(1)
        if "vllm_memory" in given and least <= vllm.LARGEST_SHARE:
            yield {"vllm_memory": least}, "the least share with which vLLM starts"
        if not layout.vllm_sleep:
            yield {"vllm_sleep": True}, "vLLM frees its share during training"
    if training.vllm != "none":
        sizes = (2**power for power in range(1, GPUS_PER_NODE.bit_length()))
        wider = [
            {"vllm_tensor_parallel": size} for size in sizes if size > (layout.vllm_tensor_parallel or 1)
        ]
        if change := next(filter(attempt, wider), None):
            yield change, "split vLLM's copy of the weights between cards"
        return
    if layout.gather_for_generation and layout.strategy.partitions_on_load:
        yield {"gather_for_generation": False}, "generate with sharded weights, which is slow"
    yield {"vllm": "colocate"}, "vLLM generates only as much at once as it has room for"
    least_batch = math.lcm(
        training.num_generations or 1,
        spec.machine.gpus * (layout.micro_batch if "micro_batch" in given else 1),
    )
    smaller = range(least_batch, spec.generation_batch or 0, least_batch) if training.num_generations else ()
    dividing = [{"generation_batch": size} for size in reversed(smaller) if training.global_batch % size == 0]
    if change := first_that_fits(dividing, attempt):
        yield change, "generate fewer completions at once"


def shorter_completions(training: Training, attempt: Attempt) -> Iterator[Idea]:
    next_shorter = ((training.completion_len or 0) - 1) // LENGTH_STEP * LENGTH_STEP
    changes = [
        {"completion_len": length, "seq_len": training.prompt_len + length}
        for length in range(next_shorter, SHORTEST - 1, -LENGTH_STEP)
    ]
    if change := first_that_fits(changes, attempt):
        yield change, "the longest completion that fits"
