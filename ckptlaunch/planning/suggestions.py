"""When nothing fits: the smallest changes that would. Each is planned, and kept only if it fits."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from ckptlaunch.common.units import GIB
from ckptlaunch.hardware.gpus import GPUS
from ckptlaunch.job import Job
from ckptlaunch.job.schema import MAX_GPUS
from ckptlaunch.planning.plan import Suggestion
from ckptlaunch.planning.search import Candidate

T = TypeVar("T")
Change = dict[str, Any]
# Plans the job as it was asked for, with a change, and returns some setup that fits.
Attempt = Callable[[Change], Candidate | None]

_WHAT_IS_TRAINED = {
    "seq_len",
    "mode",
    "optimizer",
    "dtype",
    "master_weights",
    "mixed_precision",
    "global_batch",
}
_SHORTEST, _LENGTH_STEP = 64, 64


def suggestions(asked: Job, job: Job, miss: Candidate, attempt: Attempt) -> list[Suggestion]:
    """`asked` is the job as given, and `job` the same with defaults filled in."""
    found = []
    for change, why in _changes(asked, job, miss, attempt):
        if fitting := attempt(change):
            memory, changes_training = fitting.memory, not _WHAT_IS_TRAINED.isdisjoint(change)
            changes_training |= fitting.job.global_batch != job.global_batch
            found.append(Suggestion(change, why, changes_training, memory.required_bytes, memory.host_bytes))
    return sorted(found, key=lambda suggestion: suggestion.changes_training)


def _changes(asked: Job, job: Job, miss: Candidate, attempt: Attempt) -> Iterator[tuple[Change, str]]:
    yield from _loosened_pins(asked, job)
    if job.loss == "plain" and job.task in ("sft", "dpo"):
        yield {"loss": "fused"}, "a fused loss never holds the whole logits"
    if job.attention == "eager":
        yield {"attention": "sdpa"}, "SDPA never holds the attention scores"
    if job.host_memory is not None and (roomy := attempt({"host_memory": 2**60})):
        yield {"host_memory": -(-roomy.memory.host_bytes // GIB) * GIB}, "more host memory"
    if change := _first_that_fits(_more_gpus(asked, job), attempt):
        yield change, "the fewest GPUs that fit"
    cards = sorted((gpu for gpu in GPUS.values() if gpu.memory > job.gpu_memory), key=lambda gpu: gpu.memory)
    own_memory = asked.gpu_memory is not None
    larger = [
        {"gpu_type": gpu.name} | ({"gpu_memory": gpu.memory} if own_memory else {})
        for gpu in cards
        if gpu.has_bf16
    ]
    if job.gpu_type != "cpu" and (change := _first_that_fits(larger, attempt)):
        yield change, "the smallest card that fits"
    shorter = range((job.seq_len - 1) // _LENGTH_STEP * _LENGTH_STEP, _SHORTEST - 1, -_LENGTH_STEP)
    if length := _first(shorter, lambda length: attempt({"seq_len": length}) is not None):
        yield {"seq_len": length}, "the longest sequence that fits"
    if job.mode == "full":
        yield {"mode": "lora"}, "train adapters, not every weight"
        yield {"optimizer": "adamw_bnb_8bit"}, "8-bit optimizer state"
        if miss.job.master_weights:
            half = "fp16" if job.mixed_precision == "fp16" else "bf16"
            yield (
                {"master_weights": False, "dtype": half, "mixed_precision": "no"},
                "16-bit weights and optimizer state",
            )
    elif job.dtype == "fp32":
        yield {"dtype": "fp16" if job.mixed_precision == "fp16" else "bf16"}, "16-bit frozen weights"
    if job.mode != "qlora":
        yield {"mode": "qlora"}, "adapters on 4-bit weights"


def _loosened_pins(asked: Job, job: Job) -> Iterator[tuple[Change, str]]:
    if job.activation_checkpointing not in (None, "full"):
        yield {"activation_checkpointing": "full"}, "checkpoint every layer"
    if (job.micro_batch or 1) > 1 or job.grad_accum is not None:
        yield (
            {"micro_batch": 1, "grad_accum": job.global_batch // job.gpus},
            "smaller passes, the same global batch",
        )
    if (job.eval_batch or 1) > 1:
        yield {"eval_batch": 1}, "a smaller evaluation batch"
    if job.strategy not in (None, "fsdp", "zero3") or (job.strategy is None and job.trainer == "custom"):
        yield {"strategy": "zero3" if job.backend == "deepspeed" else "fsdp"}, "shard the weights too"
    if job.offload is not None:
        for offload in (("activations",), ("activations", "optimizer", "params")):
            yield {"offload": offload}, "offload to host memory"
    if job.sync_each_batch is not True and asked.strategy and asked.strategy.startswith("fsdp"):
        yield {"sync_each_batch": True}, "keep gradients sharded between passes"


def _more_gpus(asked: Job, job: Job) -> list[Change]:
    """Counts that clusters come in, and that the user's global batch divides over."""
    counts = [count for count in (2, 4, 8, 16, 24, 32, 48) if count > job.gpus]
    counts += [2**power for power in range(6, MAX_GPUS.bit_length()) if job.gpus < 2**power <= 128 * job.gpus]
    a_node = job.gpus // job.nodes if job.nodes > 1 else 8
    changes: list[Change] = []
    for count in counts:
        if asked.global_batch is None or asked.global_batch % (count * (job.micro_batch or 1)) == 0:
            change: Change = {"gpus": count} | ({"nodes": -(-count // a_node)} if asked.nodes else {})
            changes.append(change | ({"strategy": "fsdp"} if job.strategy == "single" else {}))
    return changes


def _first_that_fits(changes: list[Change], attempt: Attempt) -> Change | None:
    return _first(changes, lambda change: attempt(change) is not None)


def _first(options: Sequence[T], fits: Callable[[T], bool]) -> T | None:
    """Bisects options that are ordered from the smallest change to the largest."""
    if not options or not fits(options[-1]):
        return None
    return options[bisect_left(range(len(options) - 1), True, key=lambda index: fits(options[index]))]
