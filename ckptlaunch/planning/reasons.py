"""The reason for each choice in a plan. Where the search decided, it is the comparison with the plainer choice."""

from dataclasses import replace

from ckptlaunch.common.units import gib, percent
from ckptlaunch.estimate.memory import estimate_memory
from ckptlaunch.job.choices import Offload
from ckptlaunch.job.origin import Origin
from ckptlaunch.job.schema import spelled
from ckptlaunch.job.strategies import Strategy, unsharded_strategy
from ckptlaunch.planning.alternatives import with_next_micro_batch
from ckptlaunch.planning.defeats import Defeat, defeat_of
from ckptlaunch.planning.kernel_choice import kernels_reason
from ckptlaunch.planning.layouts import with_micro_batch
from ckptlaunch.planning.loop_sharding import is_asked_to_shard, why_loop_stays_whole
from ckptlaunch.planning.resolution import Resolution
from ckptlaunch.planning.rules.obstacles import obstacle
from ckptlaunch.planning.search import Candidate, Search
from ckptlaunch.spec import Spec
from ckptlaunch.spec.layout import SWITCHED_OFF

_NO_HEADROOM_FROM_IT = "it would not leave the headroom free either"
_LEAST_GAIN_SHOWN = 0.001


def reasons(resolution: Resolution, spec: Spec, search: Search | None) -> dict[str, str]:
    """One line for each choice, by its job key. There is no search where there is no estimate."""
    pins = resolution.pins
    explainer = _explainer(resolution, spec, search)
    explanations = {
        "strategy": explainer.strategy,
        "fsdp_version": explainer.fsdp_version,
        "micro_batch": explainer.micro_batch,
        "grad_accum": explainer.grad_accum,
        "activation_checkpointing": explainer.checkpointing,
        "offload": explainer.offload,
        "sync_each_batch": explainer.sync,
        "dtype": explainer.dtype,
        "loss": explainer.loss,
        "mlp_tiles": explainer.tiles,
        "context_parallel": explainer.context,
        "checkpoint_format": explainer.checkpoint_format,
    }
    for key in ("mlp_tiles", "context_parallel", "checkpoint_format"):
        if getattr(spec.layout, key) == SWITCHED_OFF[key]:
            del explanations[key]
    if not spec.training.task.has_fused_loss and not pins.has("loss"):
        del explanations["loss"]
    elif not pins.leaves_open("loss"):
        explanations["loss"] = lambda: pins.ruled_out.get("loss", "the trainer's own")
    if not (spec.layout.uses_fsdp1 and resolution.origins["fsdp_version"] is Origin.DEFAULT):
        del explanations["fsdp_version"]
    if not (spec.layout.strategy.uses_fsdp and spec.grad_accum > 1):
        del explanations["sync_each_batch"]
    stays_whole = spec.training.is_own_loop and not is_asked_to_shard(resolution.spec, pins)
    if stays_whole and (doubt := why_loop_stays_whole(resolution.spec, pins)):
        explanations["strategy"] = lambda: f"{spec.layout.strategy.summary}; not sharded, as {doubt}"
    if pins.grad_accum is not None:
        explanations["micro_batch"] = lambda: "it follows from the global batch and grad_accum"
    lines = {
        key: _set_by(resolution, key) if pins.has(key) else explain() for key, explain in explanations.items()
    }
    if resolution.origins.get("loss") is Origin.DEFAULT:
        lines["loss"] = "TRL's own" if spec.fused_loss == "trl" else "it comes with Liger's kernels"
    shape = search.shapes.trained if search else None
    if of_kernels := kernels_reason(spec, shape, resolution.origins, _set_by(resolution, "kernels")):
        lines["kernels"] = of_kernels
    for key in ("vllm", "vllm_memory", "vllm_sleep", "vllm_gpus") if spec.training.vllm != "none" else ():
        if key in resolution.origins and not resolution.origins[key].is_assumed:
            lines[key] = _set_by(resolution, key)
    if spec.training.compile:
        lines["compile"] = _set_by(resolution, "compile")
    return lines


def _set_by(resolution: Resolution, key: str) -> str:
    if key in resolution.overridden:
        overrides = resolution.spec.overrides
        given = [name for name in ("accelerate", "deepspeed") if getattr(overrides, name)]
        return f"set by the {' and '.join(given)} overrides"
    origin = resolution.origins[key]
    return "set by a flag" if origin is Origin.FLAG else f"set by the {origin}"


def _explainer(resolution: Resolution, spec: Spec, search: Search | None) -> "_Uncompared":
    if search is None:
        return _Uncompared(spec, "the plainest choice, as there is no estimate")
    chosen = search.estimated(spec)
    if not chosen.memory.fits:
        return _Uncompared(spec, "this setup comes closest to fitting")
    return _Compared(resolution, search, chosen)


class _Uncompared:
    """The reasons that need no comparison. `fallback` stands for the others."""

    def __init__(self, spec: Spec, fallback: str = "") -> None:
        self.spec = spec
        self.fallback = fallback

    def strategy(self) -> str:
        return self.fallback

    def micro_batch(self) -> str:
        return self.fallback

    def checkpointing(self) -> str:
        return self.fallback

    def offload(self) -> str:
        return self.fallback

    def loss(self) -> str:
        return self.fallback

    def tiles(self) -> str:
        return self.fallback

    def context(self) -> str:
        return self.fallback

    def checkpoint_format(self) -> str:
        return "the host cannot gather a whole checkpoint"

    def fsdp_version(self) -> str:
        return f"{self.spec.training.optimizer} cannot step FSDP2's tensors"

    def grad_accum(self) -> str:
        spec = self.spec
        terms = f"{spec.mesh.data_parallel} × {spec.layout.micro_batch} × {spec.grad_accum}"
        return f"{terms} makes the global batch of {spec.training.global_batch}"

    def sync(self) -> str:
        if self.spec.layout.sync_each_batch:
            return "gradients are reduced on every pass"
        return "gradients are held whole, and reduced once a step"

    def dtype(self) -> str:
        spec = self.spec
        weights = "fp32" if spec.layout.dtype == "fp32" else "16-bit"
        loaded = f"{weights} where not quantised" if spec.training.is_quantised else f"{weights} weights"
        if spec.layout.dtype != "fp32":
            return f"{loaded}, and fp32 for what is trained" if spec.master_weights else loaded
        return loaded if spec.training.has_adapters else "the weights are their own fp32 master copy"


class _Compared(_Uncompared):
    """The reasons for a setup that fits.

    "The job would", or a strategy's name, speaks of the plan that pinning the other choice would give.
    The others speak of the same setup with one choice changed.
    """

    def __init__(self, resolution: Resolution, search: Search, chosen: Candidate) -> None:
        super().__init__(chosen.spec)
        self.resolution = resolution
        self.search = search
        self.chosen = chosen

    def strategy(self) -> str:
        strategy, placements = self.spec.layout.strategy, self.search.placements
        if not strategy.is_sharded:
            return strategy.summary
        plain = unsharded_strategy(one_process=self.spec.machine.gpus == 1)
        if unsharded := [each for each in placements if each.layout.strategy is plain]:
            return f"{self._what_it_shards()}; {plain.name} {self._at_best(unsharded)}"
        return f"{self._what_it_shards()}; {self._why_not_tried(plain)}"

    def _what_it_shards(self) -> str:
        if self.spec.machine.gpus > 1:
            return self.spec.layout.strategy.summary
        return (
            "it is needed for the offload"
            if self.spec.layout.offload.moves_state
            else "one GPU has nothing to shard"
        )

    def _why_not_tried(self, plain: Strategy) -> str:
        pins = self.resolution.pins
        if pins.backend:
            return f"backend {pins.backend} is {_set_by(self.resolution, 'backend')}"
        if pins.offload and pins.offload.moves_state:
            return f"{plain.name} cannot offload {spelled(replace(pins.offload, activations=False).names)}"
        as_pinned = {key: getattr(self.resolution.spec.layout, key) for key in SWITCHED_OFF}
        unsharded = self.spec.with_layout(strategy=plain, offload=Offload(), **as_pinned)
        if problem := obstacle(unsharded, self.search.shapes.trained):
            return f"under {plain.name}, {problem.what}"
        return f"{plain.name} would keep {'' if unsharded.master_weights else 'no '}fp32 master weights"

    def micro_batch(self) -> str:
        larger = with_next_micro_batch(self.search, self.spec)
        if larger is None:
            return "one pass holds all of a GPU's samples"
        return f"a micro-batch of {larger.spec.layout.micro_batch} {self._would(larger)}"

    def checkpointing(self) -> str:
        layout, pinned_offload = self.spec.layout, self.resolution.pins.offload
        if not layout.checkpoints:
            has_room = self.chosen.memory.has_room
            return "there is room, so nothing is recomputed" if has_room else _NO_HEADROOM_FROM_IT
        if pinned_offload and pinned_offload.activations:
            return "the pinned offload of activations needs it"
        offload = replace(layout.offload, activations=False)
        without = self.spec.with_layout(activation_checkpointing="none", offload=offload)
        return f"without it this {self._would(self.search.estimated(without))}"

    def offload(self) -> str:
        if not self.spec.layout.offload:
            return "there is room without it" if self.chosen.memory.has_room else _NO_HEADROOM_FROM_IT
        on_the_gpu = [each for each in self.search.placements if not each.layout.offload]
        return f"without it the job {self._at_best(on_the_gpu)}"

    def sync(self) -> str:
        for other in with_micro_batch(self.spec, self.resolution.pins, self.spec.layout.micro_batch):
            if other.layout != self.spec.layout:
                when = "on every pass" if other.layout.sync_each_batch else "once a step"
                return f"reducing gradients {when} {self._would(self.search.estimated(other))}"
        return super().sync()

    def loss(self) -> str:
        if self.spec.layout.loss == "plain":
            return f"a fused loss {self._would_with(loss='fused')}"
        return f"with whole logits the job {self._at_best(self.search.placements, loss='plain')}"

    def tiles(self) -> str:
        return f"without them this {self._would_with(mlp_tiles=1)}"

    def context(self) -> str:
        if self.resolution.spec.layout.context_parallel > 1:
            return "the global batch has fewer samples than there are GPUs"
        return f"without it the job {self._at_best(self.search.placements, context_parallel=1)}"

    def checkpoint_format(self) -> str:
        whole = estimate_memory(self.spec.with_layout(checkpoint_format="full"), self.search.shapes)
        return f"gathering a whole checkpoint would take {gib(whole.host_bytes)} of host memory"

    def _would_with(self, **change: object) -> str:
        return self._would(self.search.estimated(self.spec.with_layout(**change)))

    def _at_best(self, placements: list[Spec], **held: object) -> str:
        outcome = self._would(self.search.best(placements, **held))
        origin = self.resolution.origins.get("micro_batch")
        # For a script that is not understood, each micro-batch is searched by itself.
        return f"{outcome} at this micro-batch" if origin and not origin.is_demand else outcome

    def _would(self, other: Candidate) -> str:
        """How the other candidate falls short of the chosen one, in the comparison that it lost."""
        memory = other.memory
        need = f"need {gib(memory.required_bytes)}"
        host_need = f"need {gib(memory.host_bytes)} of host memory"
        too_little = f"leaving under {percent(memory.headroom)} free"
        fills_the_host = "more than such a node usually has" if memory.needs_unusual_host else too_little
        own_seconds, seconds = self.chosen.speed.step_seconds, other.speed.step_seconds
        as_fast = _as_fast(gain=own_seconds / seconds - 1)
        return {
            Defeat.GPU: f"would {need}",
            Defeat.HOST: f"would {host_need}",
            Defeat.GPU_HEADROOM: f"would {need}, {too_little}",
            Defeat.HOST_HEADROOM: f"would {host_need}, {fills_the_host}",
            Defeat.CONTEXT: "would need context parallelism",
            Defeat.TILES: "would need tiled MLPs",
            Defeat.SPEED: f"would take {percent(seconds / own_seconds - 1)} longer",
            Defeat.SIMPLICITY: f"would {as_fast}, and less simple",
            Defeat.MEMORY: f"would {as_fast}, and {need}",
            Defeat.NOTHING: "would be no better",
        }[defeat_of(other, self.chosen, self.search.layers)]


def _as_fast(gain: float) -> str:
    """Words for a gain in speed that is within the tie margin."""
    if gain <= 0:
        return "be no faster"
    return "be as fast" if gain < _LEAST_GAIN_SHOWN else f"be only {percent(gain)} faster"
