"""The search: of all setups that keep the job's pins and fit, the fastest, or a simpler one as fast."""

from collections.abc import Iterator, Mapping
from itertools import product
from math import isqrt
from typing import NamedTuple

from ckptlaunch.common.errors import InputError
from ckptlaunch.estimate.legacy import (
    checkpointed_layers,
    estimate_memory,
    estimate_speed,
    family_of,
    gives_master_weights,
    offloads_state,
)
from ckptlaunch.estimate.memory import Memory
from ckptlaunch.estimate.speed import Speed
from ckptlaunch.hardware.gpus import find_gpu
from ckptlaunch.hardware.machine import machine_for
from ckptlaunch.job import Job
from ckptlaunch.job.schema import STRATEGIES, changed, spelled
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.planning.validity import obstacle

TIE_MARGIN = 1.03
_STATE_OFFLOADS: dict[str, list[tuple[str, ...]]] = {
    "zero1": [("optimizer",)],
    "zero2": [("optimizer",)],
    "zero3": [("optimizer",), ("params",), ("optimizer", "params")],
}


class Candidate(NamedTuple):
    job: Job
    memory: Memory
    speed: Speed


def setups(job: Job, excluded: Mapping[str, str]) -> list[Job]:
    """Each strategy and offload that keeps the pins, can work, and honours `master_weights`."""
    allowed = [setup for setup in _all_setups(job) if family_of(setup.strategy) not in excluded]
    if not allowed:
        why = next(iter(excluded.values()), "no strategy offers it")
        raise InputError(
            f"Nothing can run strategy {job.strategy or job.backend or 'any'} with offload "
            f"{spelled(job.offload or ())}: {why}."
        )
    working = [setup for setup in allowed if obstacle(setup) is None] or allowed
    wanted = job.master_weights
    if wanted is None:
        # TRL's 16-bit adapters over a quantised model are the script's own choice of precision.
        wanted = not (job.mode == "qlora" and job.trainer == "trl" and job.mixed_precision == "bf16")
    honouring = [setup for setup in working if setup.master_weights == wanted]
    if not honouring and job.master_weights is not None:
        setup = working[0]
        raise InputError(
            f"master_weights is {spelled(wanted)}, but {setup.mode} under {setup.strategy} with dtype "
            f"{setup.dtype} and "
            f"mixed_precision {job.mixed_precision} gives the opposite. Leave master_weights out, or change those."
        )
    return honouring or working


def _all_setups(job: Job) -> Iterator[Job]:
    for strategy in _strategies(job):
        family = family_of(strategy)
        state = [(), *([("optimizer", "params")] if family == "fsdp" else _STATE_OFFLOADS.get(strategy, []))]
        moved = [()] if job.activation_checkpointing == "none" or job.reentrant else [(), ("activations",)]
        offloads = [activations + rest for activations, rest in product(moved, state)]
        if job.offload is not None:
            offloads = (
                [job.offload] if job.offload in offloads or job.strategy or job.backend == "fsdp" else []
            )
        for offload in offloads:
            setup = changed(
                job, strategy=strategy, backend=family, offload=offload, dtype=job.dtype or _half(job)
            )
            if (
                job.dtype is None
                and job.mode == "full"
                and job.master_weights is not False
                and not gives_master_weights(setup)
            ):
                setup = changed(setup, dtype="fp32")
            yield changed(setup, master_weights=gives_master_weights(setup))


def _half(job: Job) -> str:
    if job.mixed_precision != "no":
        return job.mixed_precision
    gpu = find_gpu(job.gpu_type, job.gpu_memory)
    return (
        "fp32"
        if gpu.name == "cpu" and job.master_weights is not False
        else "bf16"
        if gpu.has_bf16
        else "fp16"
    )


def _strategies(job: Job) -> list[str]:
    if job.strategy:
        return [job.strategy]
    pointless = {"single"} if job.gpus > 1 else {"ddp", "fsdp-grad-op", "zero1"}
    pointless |= {"fsdp-hybrid"} if job.nodes in (1, job.gpus) else set()
    strategies = [strategy for strategy in STRATEGIES if strategy not in pointless]
    if job.backend:
        return [strategy for strategy in strategies if family_of(strategy) == job.backend]
    if job.trainer == "custom" and not offloads_state(job):
        return strategies[:1]  # a loop's own saving and clipping may not survive sharding
    return strategies


def micro_batches(job: Job) -> list[int]:
    samples = job.global_batch // job.gpus
    if job.micro_batch or job.grad_accum:
        return [job.micro_batch or samples // job.grad_accum]
    small = [size for size in range(1, isqrt(samples) + 1) if samples % size == 0]
    return sorted({*small, *(samples // size for size in small)})


def layouts(job: Job, setup: Job, micro_batch: int) -> list[Job]:
    """A setup at one batch split, with each way of syncing gradients. Only checkpointing is left open."""
    passes = job.global_batch // job.gpus // micro_batch
    all_pinned = None not in (
        job.strategy,
        job.activation_checkpointing,
        job.offload,
        job.micro_batch or job.grad_accum,
    )
    searched = passes > 1 and setup.backend == "fsdp" and not all_pinned and job.trainer != "custom"
    syncs = (
        [job.sync_each_batch] if job.sync_each_batch is not None else [True, False] if searched else [False]
    )
    split = {
        "micro_batch": micro_batch,
        "grad_accum": passes,
        "padded": micro_batch > 1 if job.padded is None else job.padded,
        "eval_batch": micro_batch if job.eval_batch is None else job.eval_batch,
    }
    return [changed(setup, sync_each_batch=sync, **split) for sync in syncs]


class Search:
    def __init__(
        self, job: Job, shape: ModelShape, teacher: ModelShape | None, excluded: Mapping[str, str]
    ) -> None:
        self.job, self.shape, self.teacher = job, shape, teacher
        self.machine, self.layers = machine_for(job), len(shape.blocks)
        self.setups = setups(job, excluded)
        self._fitting: dict[tuple[object, ...], list[Candidate]] = {}

    def checkpointing(self, layout: Job, layers: int) -> Job:
        if self.job.activation_checkpointing is not None:
            return layout
        everything = layers == self.layers or (
            layers and self.job.reentrant
        )  # the Trainer's own has no count
        return changed(layout, activation_checkpointing="full" if everything else layers or "none")

    def fewest_layers(self, layout: Job) -> int:
        return 1 if "activations" in layout.offload else 0

    def memory(self, job: Job) -> Memory:
        return estimate_memory(job, self.shape, self.machine, self.teacher)

    def speed(self, job: Job) -> Speed:
        return estimate_speed(job, self.shape, self.machine, self.teacher)

    def candidate(self, job: Job) -> Candidate:
        return Candidate(job, self.memory(job), self.speed(job))

    def fitting(self, layout: Job) -> list[Candidate]:
        """The layout with the fewest checkpointed layers that fit, and with all of them, which is simpler."""
        low, high = self.fewest_layers(layout), self.layers
        memory = self.memory(first := self.checkpointing(layout, low))
        if self.job.activation_checkpointing is not None or (memory.fits and low == 0):
            return [Candidate(first, memory, self.speed(first))] * memory.fits
        full = self.candidate(self.checkpointing(layout, high))
        if not full.memory.fits_gpu and full.memory.required_bytes > memory.required_bytes:
            high = low  # recomputing only adds to this peak
        elif (
            full.memory.required_bytes - full.memory.parts.get("temporaries", 0) > full.memory.capacity_bytes
        ):
            return []  # leaving the last blocks out could save one block's recomputation at most
        while low < high:
            memory = self.memory(self.checkpointing(layout, middle := (low + high) // 2))
            low, high = (
                (middle + 1, high) if not memory.fits_gpu and memory.checkpointing_helps else (low, middle)
            )
        fewest = self.candidate(self.checkpointing(layout, low))
        return [candidate for candidate in (fewest, full) if candidate.memory.fits]

    def leanest(self, setup: Job) -> Candidate:
        """The setup at the smallest micro-batch, or with no accumulation, and everything checkpointed."""
        sizes = micro_batches(self.job)
        ends = (layouts(self.job, setup, size)[0] for size in dict.fromkeys((sizes[0], sizes[-1])))
        return min(
            (self.candidate(self.checkpointing(layout, self.layers)) for layout in ends), key=_shortfall
        )

    def any_fit(self) -> Candidate | None:
        """Some candidate that fits, found without looking for the fastest."""
        return next((found for setup in self.setups if (found := self.leanest(setup)).memory.fits), None)

    def nearest_miss(self) -> Candidate:
        return min(
            map(self.leanest, self.setups), key=lambda found: (_shortfall(found), self.complexity(found))
        )

    def fastest(self, among: list[Job] | None = None) -> Candidate | None:
        sizes = micro_batches(self.job)
        everything = [
            layout
            for setup in among or self.setups
            for size in sizes
            for layout in layouts(self.job, setup, size)
        ]
        # Checkpointing only slows a layout down, so its speed without any is a bound.
        bounds = [
            self.speed(self.checkpointing(layout, self.fewest_layers(layout))).step_seconds
            for layout in everything
        ]
        found: list[Candidate] = []
        best = float("inf")
        for bound, layout in sorted(zip(bounds, everything, strict=True), key=lambda pair: pair[0]):
            if bound > best * TIE_MARGIN:
                break
            key = (layout.strategy, layout.offload, layout.micro_batch, layout.sync_each_batch)
            if key not in self._fitting:  # the alternatives search parts of the same space again
                self._fitting[key] = self.fitting(layout)
            found += self._fitting[key]
            best = min((candidate.speed.step_seconds for candidate in found), default=best)
        return self.pick(found)

    def pick(self, fitting: list[Candidate]) -> Candidate | None:
        """Of those within the tie margin of the fastest: the simplest, then the one with the most headroom."""
        best = min((candidate.speed.step_seconds for candidate in fitting), default=0)
        tied = (candidate for candidate in fitting if candidate.speed.step_seconds <= best * TIE_MARGIN)
        return min(
            tied,
            key=lambda c: (self.complexity(c), c.memory.required_bytes, c.speed.step_seconds, repr(c.job)),
            default=None,
        )

    def complexity(self, candidate: Candidate) -> tuple[int, int, int]:
        job, layers = candidate.job, checkpointed_layers(candidate.job, self.shape)
        some_layers = 0 if layers == 0 else 1 if layers == self.layers else 1 + layers
        # A sharding library on one GPU is a stranger thing than an offload.
        return (
            len(job.offload) + 2 * (job.gpus == 1 and job.backend is not None),
            STRATEGIES.index(job.strategy),
            some_layers,
        )


def _shortfall(candidate: Candidate) -> tuple[int, int]:
    """Orders those that fit first, then those short of host memory alone, then the rest."""
    memory = candidate.memory
    if memory.fits_gpu and not memory.fits_host:
        return 1, memory.host_bytes
    return 0 if memory.fits else 2, memory.required_bytes
