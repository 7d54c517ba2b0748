"""When no setup has room: the smallest changes that give one room. Each is planned, and kept only if it does."""

import math
from collections.abc import Collection, Iterator
from functools import cache
from typing import NamedTuple

from ckptlaunch.common.units import GIB
from ckptlaunch.estimate.memory import estimate_memory
from ckptlaunch.hardware.gpus import GPUS, Gpu
from ckptlaunch.job.schema import MAX_GPUS
from ckptlaunch.job.strategies import Backend, leanest_strategy
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.planning.aiming import Try, first_place
from ckptlaunch.planning.gains import faster_kernels
from ckptlaunch.planning.generation_ideas import leaner_generation, shorter_completions
from ckptlaunch.planning.ideas import LENGTH_STEP, SHORTEST, Attempt, Change, Fitting, Idea, first_that_fits
from ckptlaunch.planning.layouts import micro_batches
from ckptlaunch.planning.loop_sharding import why_loop_stays_whole
from ckptlaunch.planning.machine_defaults import GPUS_PER_NODE
from ckptlaunch.planning.pins import Pins
from ckptlaunch.planning.reformulations import AS_THE_FILES_STAND, NOT_UNDERSTOOD, tile_counts, wider_contexts
from ckptlaunch.planning.resolution import Resolution
from ckptlaunch.planning.rules.cautions import runs_flash_attention_3
from ckptlaunch.planning.sample_images import fewest_tokens
from ckptlaunch.planning.standing import share_over
from ckptlaunch.spec import Spec, Training
from ckptlaunch.spec.job_keys import with_keys
from ckptlaunch.spec.layout import FOLLOWS_MICRO_BATCH

_WHAT_IS_TRAINED = {
    "seq_len",
    "mode",
    "optimizer",
    "dtype",
    "master_weights",
    "mixed_precision",
    "global_batch",
    "train_vision",
    "lora_dora",
    "completion_len",
    "generation_batch",
    "vllm",
}
_UNLIMITED = 2**60
_SMALL_CLUSTERS = (2, 4, 8, 16, 24, 32, 48)
_LARGE_CLUSTERS = tuple(2**power for power in range(6, MAX_GPUS.bit_length()))
_MOST_GROWTH = 128  # times the job's own GPUs


class Suggestion(NamedTuple):
    change: Change  # to the job as it was asked for
    why: str
    changes_training: bool
    required_bytes: int
    host_bytes: int


def suggestions(
    resolution: Resolution, given: Collection[str], miss: Spec, shape: ModelShape, attempt: Attempt
) -> list[Suggestion]:
    """Those that leave the training alone come first. `given` names the keys that the request holds."""
    spec, pins = resolution.spec, resolution.pins
    ideas = (
        *_loosened_pins(spec, pins),
        *_reformulations(spec, pins),
        *_leaner_kernels(spec, shape),
        *leaner_generation(spec, given, shape, attempt),
        *_more_hardware(spec, pins, given, attempt),
        *_shorter(spec, shape, attempt),
        *_lighter_training(spec, pins, miss),
    )
    found = []
    for change, why in ideas:
        if fitting := attempt(change):
            changes_batch = fitting.spec.training.global_batch != spec.training.global_batch
            suggestion = Suggestion(
                change=change,
                why=why,
                changes_training=changes_batch or not _WHAT_IS_TRAINED.isdisjoint(change),
                required_bytes=fitting.memory.required_bytes,
                host_bytes=fitting.memory.host_bytes,
            )
            found.append(suggestion)
    return sorted(found, key=lambda suggestion: suggestion.changes_training)


def _loosened_pins(spec: Spec, pins: Pins) -> Iterator[Idea]:
    if not spec.training.uses_accelerate:  # the layout is the script's own
        return
    if pins.activation_checkpointing not in (None, "full"):
        yield {"activation_checkpointing": "full"}, "checkpoint every layer"
    least = micro_batches(spec, Pins())[0]
    if (pins.micro_batch or 1) > least or pins.grad_accum is not None:
        yield (
            {"micro_batch": least, "grad_accum": spec.samples_per_rank // least},
            "smaller passes, with the same global batch",
        )
    if spec.layout.eval_batch != FOLLOWS_MICRO_BATCH and spec.eval_batch > 1:
        yield {"eval_batch": 1}, "a smaller evaluation batch"
    leanest = {"strategy": leanest_strategy(pins.backend or Backend.FSDP).name}
    doubt = why_loop_stays_whole(spec, pins) if spec.training.is_own_loop else None
    if doubt and not spec.layout.strategy.is_sharded:
        yield leanest, f"shard the weights, though {doubt}"
    elif pins.strategy and not pins.strategy.needs_the_least_memory:
        yield leanest, "shard the weights too"
    if pins.offload is not None:
        yield {"offload": ("activations",)}, "offload to host memory"
        yield {"offload": ("activations", "optimizer", "params")}, "offload to host memory"
    if pins.strategy and pins.strategy.uses_fsdp and not pins.sync_each_batch:
        yield {"sync_each_batch": True}, "keep gradients sharded between passes"


def _reformulations(spec: Spec, pins: Pins) -> Iterator[Idea]:
    """Those that the search was not free to try, and that the user may still ask for."""

    def is_the_users_call(key: str) -> bool:
        return not pins.leaves_open(key) and pins.ruled_out.get(key) in (
            None,
            NOT_UNDERSTOOD,
            AS_THE_FILES_STAND,
        )

    layout, training = spec.layout, spec.training
    # Where `run` cannot fuse the loss, Liger can.
    can_fuse = is_the_users_call("loss") or not training.takes_chunked_loss
    if layout.loss != "fused" and training.task.has_fused_loss and can_fuse:
        yield {"loss": "fused"}, "a fused loss never holds the whole logits"
    tiles = max(tile_counts(training.seq_len // layout.context_parallel), default=1)
    if is_the_users_call("mlp_tiles") and tiles > layout.mlp_tiles:
        yield {"mlp_tiles": tiles}, "run each MLP in pieces"
    if is_the_users_call("context_parallel") and (sizes := wider_contexts(spec)):
        change = {"context_parallel": sizes[-1]}
        if pins.grad_accum is not None:  # so that the global batch stays
            change["grad_accum"] = pins.grad_accum * sizes[-1] // layout.context_parallel
        yield change, "share each sequence between GPUs"
    if (
        is_the_users_call("checkpoint_format")
        and layout.checkpoint_format == "full"
        and not training.is_own_loop
    ):
        yield {"checkpoint_format": "sharded"}, "never gather a checkpoint on the host"


def _leaner_kernels(spec: Spec, shape: ModelShape) -> Iterator[Idea]:
    training = spec.training
    for change, cost in faster_kernels(spec, shape):
        yield change, f"fused kernels hold less; it {cost}"
    caps_scores = any(attention.softcap for attention in shape.attentions)  # which SDPA cannot do
    if training.attention == "eager" and caps_scores:
        if spec.machine.gpu.has_flash_attention:
            yield {"attention": "flash"}, "FlashAttention never holds the attention scores"
    elif training.attention == "eager":
        yield {"attention": "sdpa"}, "SDPA never holds the attention scores"


def _more_hardware(spec: Spec, pins: Pins, given: Collection[str], attempt: Attempt) -> Iterator[Idea]:
    if not spec.machine.gpu.shares_host_memory and (roomy := attempt({"host_memory": _UNLIMITED})):
        needed = roomy.memory.host_bytes / (1 - spec.machine.headroom)
        if needed > (spec.machine.host_memory or 0):
            yield {"host_memory": math.ceil(needed / GIB) * GIB}, "more host memory"
    if change := first_that_fits(list(_more_gpus(spec, pins, given)), attempt):
        yield change, "the smallest usual count that fits"
    if not spec.machine.on_cpu and (change := first_that_fits(list(_larger_cards(spec, given)), attempt)):
        yield change, "the smallest card that fits"


def _more_gpus(spec: Spec, pins: Pins, given: Collection[str]) -> Iterator[Change]:
    """Counts that clusters come in, and that the user's global batch divides over."""
    machine = spec.machine
    counts = (*_SMALL_CLUSTERS, *(count for count in _LARGE_CLUSTERS if count <= _MOST_GROWTH * machine.gpus))
    per_node = machine.gpus_per_node if machine.nodes > 1 else GPUS_PER_NODE
    for count in (count for count in counts if count > machine.gpus):
        one_pass = count // math.gcd(count, pins.context_parallel or 1) * (pins.micro_batch or 1)
        if "global_batch" in given and spec.training.global_batch % one_pass:
            continue
        change: Change = {"gpus": count}
        if "nodes" in given:
            change["nodes"] = math.ceil(count / per_node)
        if pins.strategy and pins.strategy.one_process:
            change["strategy"] = leanest_strategy(Backend.FSDP).name
        yield change


def cards_to_suggest(training: Training) -> list[Gpu]:
    """The usual cards for training on which the job's attention runs, from the smallest."""
    cards = [gpu for gpu in GPUS.values() if gpu.has_bf16 and not gpu.shares_host_memory]
    if training.attention == "flash3":
        cards = list(filter(runs_flash_attention_3, cards))
    return sorted(cards, key=lambda gpu: gpu.memory)


def _larger_cards(spec: Spec, given: Collection[str]) -> Iterator[Change]:
    for gpu in cards_to_suggest(spec.training):
        if gpu.memory > spec.machine.gpu_memory:
            change: Change = {"gpu_type": gpu.name}
            if "gpu_memory" in given:
                change["gpu_memory"] = gpu.memory
            yield change


def _shorter(spec: Spec, shape: ModelShape, attempt: Attempt) -> Iterator[Idea]:
    if spec.training.generates:
        yield from shorter_completions(spec.training, attempt)
        return
    next_shorter = (spec.training.seq_len - 1) // LENGTH_STEP * LENGTH_STEP
    shortest = max(SHORTEST, fewest_tokens(spec.training, shape))
    lengths = range(next_shorter, shortest - 1, -LENGTH_STEP)
    # One layout is stretched as far as it goes, and then any other gets a try at the next length.
    place = len(lengths)
    while place and (fitting := attempt({"seq_len": lengths[place - 1]})):
        place = _stretched(fitting, lengths[:place])
    if place < len(lengths):
        yield {"seq_len": lengths[place]}, "the longest sequence that fits"


def _stretched(fitting: Fitting, lengths: range) -> int:
    """The place of the longest of these falling lengths at which a layout has room. It has at the last."""

    @cache
    def attempt(place: int) -> Try:
        memory = estimate_memory(with_keys(fitting.spec, {"seq_len": lengths[place]}), fitting.shapes)
        return Try(share_over(memory), goes_on=not memory.has_room)

    return first_place(0, len(lengths) - 1, attempt)


def _lighter_training(spec: Spec, pins: Pins, miss: Spec) -> Iterator[Idea]:
    training = spec.training
    half = "fp16" if training.mixed_precision == "fp16" else "bf16"
    if not training.has_adapters:
        yield {"mode": "lora"}, "train adapters, not every weight"
        yield {"optimizer": "adamw_bnb_8bit"}, "8-bit optimizer state"
        if miss.master_weights:
            all_half = {"master_weights": False, "dtype": half, "mixed_precision": "no"}
            yield all_half, "16-bit weights and optimizer state"
    elif pins.dtype == "fp32":
        yield {"dtype": half}, "16-bit frozen weights"
    if training.images and training.train_vision:
        yield {"train_vision": False}, "freeze the vision tower"
    if training.lora_dora:
        yield {"lora_dora": False}, "plain LoRA, without DoRA's norms"
    if not training.is_quantised:
        yield {"mode": "qlora"}, "adapters on 4-bit weights"
