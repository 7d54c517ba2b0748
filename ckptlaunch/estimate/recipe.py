"""What a job means for the tensors: their widths, what is trained and what is quantised.

These are small hashable values, so that everything computed from them can be cached across a search.
A width is the size of one element in bytes.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from ckptlaunch.hardware.gpus import Gpu
from ckptlaunch.job import Job
from ckptlaunch.libraries.versions import has
from ckptlaunch.models.shape import Experts, Linear, ModelShape, Quantization

WIDTHS = {"bf16": 2, "fp16": 2, "fp32": 4}
PEFT_DEFAULT_TARGETS = "peft-default"
_PEFT_DEFAULTS = ("q_proj", "v_proj", "c_attn", "query_key_value", "qkv_proj", "q", "v", "query", "value")
_STACKS = (
    "model.layers",
    "model.language_model.layers",
    "model.decoder.layers",
    "transformer.h",
    "gpt_neox.layers",
)
_HEAD_NAMES = {"lm_head", "embed_out"}
_EMBEDDING_NAMES = {"embed_tokens", "wte", "embed_in"}


class Widths(NamedTuple):
    frozen: int  # frozen, unquantised weights at rest
    trained: int  # trainable weights at rest; ZeRO's master copy comes on top
    weights: int  # the model's weights as the forward pass sees them
    adapters: int
    quant_compute: int
    autocast: bool
    fp16: bool


class Adapters(NamedTuple):
    rank: int
    targets: tuple[str, ...]
    dropout: bool
    saved_modules: tuple[str, ...]
    reach_fused_experts: bool


class Recipe(NamedTuple):
    shape: ModelShape
    widths: Widths
    full: bool
    adapters: Adapters | None
    quant: Quantization | None
    scores: bool  # a reward model: a one-output head in place of the vocabulary's
    fused_experts: bool

    def rank_on(self, linear: Linear) -> int:
        """The rank of the adapter on a layer; 0 for none."""
        if self.adapters is None or self.trains(linear):
            return 0
        return self.adapters.rank * _is_target(self.adapters.targets, linear.name)

    def rank_on_experts(self, experts: Experts, part: Linear) -> int:
        """PEFT rewrites targets that named the separate experts of transformers 4 to the fused tensors."""
        if self.adapters is None or not self.adapters.reach_fused_experts or experts.style == "gpt_oss":
            return 0
        if part == experts.router:
            return self.rank_on(part)
        gate, _, down = experts.separate
        return 2 * self.rank_on(gate) if part == experts.fused[0] else self.rank_on(down)

    @property
    def adapts_fused_experts(self) -> bool:
        mixtures = {block.experts for block in self.shape.blocks if block.experts and self.fused_experts}
        return any(self.rank_on_experts(experts, part) for experts in mixtures for part in experts.fused)

    def trains(self, linear: Linear) -> bool:
        if linear.name == "lm_head":
            return self.trains_head
        return self.full or linear.name == "score" or self._saves({linear.name.rpartition(".")[2]})

    def _saves(self, names: set[str]) -> bool:
        return self.adapters is not None and not names.isdisjoint(self.adapters.saved_modules)

    @property
    def trains_head(self) -> bool:
        return self.full or self._saves(_HEAD_NAMES)

    @property
    def trains_embedding(self) -> bool:
        return self.full or self._saves(_EMBEDDING_NAMES)

    @property
    def stream_width(self) -> int:
        """Of the hidden states between blocks. Autocast's LayerNorm gives fp32, which a 4-bit layer keeps."""
        layer_norm = self.shape.decoder is not None and self.shape.decoder.norm == "layer"
        return 4 if self.quant and self.widths.autocast and layer_norm else self.widths.weights

    @property
    def head(self) -> Linear:
        return Linear("score", self.shape.hidden, 1) if self.scores else self.shape.head

    @property
    def tied(self) -> bool:
        """The head uses the embedding's own tensor. PEFT's trainable copy of either does not."""
        untied_by_peft = not self.full and (self.trains_head or self.trains_embedding)
        return self.shape.tied and not self.scores and not untied_by_peft


@lru_cache(maxsize=4096)
def _is_target(targets: tuple[str, ...], name: str) -> bool:
    if targets == ("all-linear",):
        return name != "lm_head"
    if targets == (PEFT_DEFAULT_TARGETS,):
        targets = _PEFT_DEFAULTS
    path = name if name == "lm_head" else f"model.layers.0.{name}"
    if len(targets) == 1 and not re.fullmatch(r"[\w.]+", targets[0]):
        try:
            # A pattern that takes a layer in any block is counted as taking it in all.
            paths = (f"{stack}.{index}.{name}" for stack in _STACKS for index in range(128))
            return any(map(re.compile(targets[0]).fullmatch, [name] if name == "lm_head" else paths))
        except re.error:
            return False
    return any(f".{path}".endswith(f".{target}") for target in targets)


class Workload(NamedTuple):
    """One pass of one rank."""

    recipe: Recipe
    batch: int  # sequences, so twice the samples where they come in pairs
    length: int
    attention: str
    padded: bool
    grouped_queries: bool  # SDPA takes K and V unexpanded
    has_flash_kernel: bool
    loss: str  # see `loss_code`
    keep_logits: bool
    reentrant: bool
    linears_save_inputs: bool  # ZeRO-3's own linear function does, even for a frozen weight
    returns_cache: bool  # every block's q, k and v outlive it, even under checkpointing
    kernel_scratch: bool  # count what kernels allocate inside themselves, which no trace can see

    @property
    def tokens(self) -> int:
        return self.batch * self.length

    def has_mask(self, window: int | None) -> bool:
        """Whether attention gets a real mask tensor, which rules out SDPA's flash kernel."""
        if self.attention != "sdpa":
            return self.attention == "eager"
        return self.padded or (window is not None and self.length >= window)


def family_of(strategy: str) -> str | None:
    return "fsdp" if strategy.startswith("fsdp") else "deepspeed" if strategy.startswith("zero") else None


def offloads_state(job: Job) -> bool:
    """Whether the optimizer or the weights are on the host, as against activations alone."""
    return not {"optimizer", "params"}.isdisjoint(job.offload or ())


def widths_for(job: Job) -> Widths:
    loaded, mixed, family = WIDTHS[job.dtype], job.mixed_precision != "no", family_of(job.strategy)
    quantised = job.mode == "qlora"
    frozen = 4 if quantised and job.kbit_upcast and job.quant not in ("gptq", "awq") else loaded
    # PEFT makes adapters fp32, and TRL casts them back over a quantised model.
    adapters = 2 if quantised and job.trainer == "trl" and job.mixed_precision == "bf16" else 4
    trained = frozen if job.mode == "full" else adapters
    fp16 = "fp16" in (job.dtype, job.mixed_precision) and job.mixed_precision != "bf16"
    if family == "deepspeed":
        # The engine casts the whole model and runs it without autocast.
        width = 2 if mixed else 4 if job.strategy == "zero3" and not quantised else frozen
        adapters = 2 if mixed else adapters
        return Widths(
            width, width if job.mode == "full" else adapters, width, adapters, min(loaded, width), False, fp16
        )
    if family == "fsdp" and mixed:
        # accelerate upcasts what is trained, except under FSDP2 with 4-bit weights; FSDP gathers in 16 bits.
        # Its FSDP2 path adds no autocast.
        upcast = job.fsdp_version == 1 or not quantised
        return Widths(frozen, 4 if upcast else trained, 2, 2, 2, job.fsdp_version == 1, fp16)
    return Widths(frozen, trained, frozen, adapters, loaded, mixed, fp16)


def gives_master_weights(job: Job) -> bool:
    return family_of(job.strategy) == "deepspeed" or widths_for(job).trained == 4


def recipe_for(job: Job, shape: ModelShape) -> Recipe:
    fused_experts = has("fused_experts", job.versions)
    adapters = None
    if job.mode != "full":
        reach = has("lora_reaches_fused_experts", job.versions)
        adapters = Adapters(
            job.lora_rank, job.lora_targets, job.lora_dropout > 0, job.lora_modules_to_save, reach
        )
    quant = None
    if job.quant is not None and job.mode == "qlora":
        stored = shape.quantization
        quant = (
            stored
            if stored and stored.method == job.quant
            else Quantization(job.quant, 8 if job.quant == "int8" else 4)
        )
        quant = quant._replace(double=job.double_quant)
    return Recipe(
        shape, widths_for(job), job.mode == "full", adapters, quant, job.task == "reward", fused_experts
    )


def frozen_recipe(student: Recipe, teacher: ModelShape) -> Recipe:
    """A teacher or reference is loaded as the student is, and quantised only if its checkpoint is."""
    stored = teacher.quantization
    quant = stored if stored and stored.stays_packed else None
    return student._replace(shape=teacher, full=False, adapters=None, quant=quant, scores=False)


def attention_used(job: Job, shape: ModelShape) -> str:
    """transformers falls back from SDPA to eager for sinks and for capped scores."""
    decoder = shape.decoder
    capped = decoder is not None and decoder.score_softcap and has("softcap_needs_eager", job.versions)
    return "eager" if job.attention == "sdpa" and decoder and (decoder.sinks or capped) else job.attention


def loss_is_liger(job: Job) -> bool:
    """Recent TRL fuses its loss itself. For any other trainer a fused loss means liger-kernel."""
    return job.loss == "fused" and not (job.trainer == "trl" and has("trl_fused_head", job.versions))


def loss_code(job: Job, shape: ModelShape) -> str:
    """Which code turns hidden states into a loss. Each keeps different copies of the logits."""
    if job.task in ("reward", "distill"):
        return job.task
    if job.loss == "fused":
        return "liger" if loss_is_liger(job) else "tiled"
    if has("loss_shifts_labels", job.versions):
        return "plain"
    if shape.decoder is not None and shape.decoder.norm == "layer":
        return "shifted_as_is"  # the GPT families had a loss of their own, with no upcast
    return "shifted" if has("shared_loss_function", job.versions) else "shifted_upcast_first"


def workload_for(job: Job, shape: ModelShape, gpu: Gpu, kernel_scratch: bool = True) -> Workload:
    return Workload(
        recipe_for(job, shape),
        job.micro_batch * sequences_per_sample(job),
        job.seq_len,
        attention_used(job, shape),
        job.padded,
        has("sdpa_groups_queries", job.versions),
        gpu.has_flash_attention,
        loss_code(job, shape),
        job.keep_logits,
        job.reentrant,
        job.strategy == "zero3",
        shape.model_type == "gpt_bigcode" and not has("bigcode_drops_cache", job.versions),
        kernel_scratch,
    )


def sequences_per_sample(job: Job) -> int:
    return 2 if job.task in ("dpo", "reward") else 1


def checkpointed_layers(job: Job, shape: ModelShape) -> int:
    setting, layers = job.activation_checkpointing, len(shape.blocks)
    return min(setting, layers) if isinstance(setting, int) else layers if setting == "full" else 0
