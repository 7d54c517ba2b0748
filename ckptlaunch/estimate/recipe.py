"""What a job means for the tensors: their widths, what is trained and what is quantised.

These are small hashable values, so that everything computed from them can be cached across a search.
A width is the size of one element in bytes.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from ckptlaunch.job.choices import ALL_LINEAR, PEFT_DEFAULT_TARGETS
from ckptlaunch.job.tasks import Objective
from ckptlaunch.models.quantization import Quantization
from ckptlaunch.models.shape import Experts, Linear, ModelShape
from ckptlaunch.spec import Training
from ckptlaunch.spec.widths import Widths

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
    if targets == ALL_LINEAR:
        return name != "lm_head"
    if targets == PEFT_DEFAULT_TARGETS:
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


def recipe_for(training: Training, shape: ModelShape, widths: Widths) -> Recipe:
    return Recipe(
        shape=shape,
        widths=widths,
        full=not training.has_adapters,
        adapters=_adapters(training) if training.has_adapters else None,
        quant=_quantisation(training, shape),
        scores=training.task.objective is Objective.SEQUENCE_SCORE,
        fused_experts=training.has("fused_experts"),
    )


def _adapters(training: Training) -> Adapters:
    return Adapters(
        rank=training.lora_rank,
        targets=training.lora_targets,
        dropout=training.lora_dropout > 0,
        saved_modules=training.lora_modules_to_save,
        reach_fused_experts=training.has("lora_reaches_fused_experts"),
    )


def _quantisation(training: Training, shape: ModelShape) -> Quantization | None:
    if training.quant is None or not training.is_quantised:
        return None
    stored = shape.quantization
    if stored and stored.method == training.quant:
        return stored._replace(double=training.double_quant)
    bits = 8 if training.quant == "int8" else 4
    return Quantization(method=training.quant, bits=bits, double=training.double_quant)


class AdapterPlacement(NamedTuple):
    """Which layers a job's `lora_targets` reach."""

    attached: bool = False  # some layer gets an adapter
    on_experts: bool = False  # some expert's matrix does, fused or separate
    on_fused_experts: bool = False


def adapter_placement(training: Training, shape: ModelShape) -> AdapterPlacement:
    """Where a job's adapters go. It needs no layout, so it can be asked before the search."""
    if not training.has_adapters:
        return AdapterPlacement()
    adapters = _adapters(training)._replace(saved_modules=())
    widths = Widths(2, 2, 2, 2, 2, False, False)
    recipe = recipe_for(training, shape, widths)._replace(adapters=adapters, scores=False)
    linears = [shape.head, *shape.tower.linears]
    on_experts = False
    for block in shape.kinds:
        linears += block.linears
        if (experts := block.experts) and (recipe.fused_experts or experts.bias):
            on_experts |= any(recipe.rank_on_experts(experts, part) for part in experts.fused)
            linears += [experts.router] if recipe.rank_on_experts(experts, experts.router) else []
        elif experts:
            on_experts |= any(map(recipe.rank_on, experts.separate))
            linears.append(experts.router)
    return AdapterPlacement(
        attached=on_experts or any(map(recipe.rank_on, linears)),
        on_experts=on_experts,
        on_fused_experts=recipe.adapts_fused_experts,
    )


def frozen_recipe(student: Recipe, teacher: ModelShape) -> Recipe:
    """A teacher or reference is loaded as the student is, and quantised only if its checkpoint is."""
    stored = teacher.quantization
    quant = stored if stored and stored.stays_packed else None
    return student._replace(shape=teacher, full=False, adapters=None, quant=quant, scores=False)
