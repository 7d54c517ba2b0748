"""What a job does to each weight of a model: whether it is trained, adapted or quantised, and its width."""

from functools import lru_cache
from typing import NamedTuple

from ckptlaunch.estimate.lora_targets import HEAD, is_pattern, is_target
from ckptlaunch.job.tasks import Objective
from ckptlaunch.models.block_parts import BareWeight, Experts, Linear
from ckptlaunch.models.quantization import Quantization
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.models.vision import is_in_tower
from ckptlaunch.spec import Training
from ckptlaunch.spec.widths import SINGLE, Widths

_SCORE_HEAD = "score"
_CLASSIFIERS = frozenset({_SCORE_HEAD, "classifier"})  # PEFT trains these whole, unasked
_HEAD_NAMES = frozenset({HEAD, "embed_out"})
_EMBEDDING_NAMES = frozenset({"embed_tokens", "wte", "embed_in"})


class Adapters(NamedTuple):
    """A job's LoRA settings, as PEFT applies them to one type of model."""

    rank: int
    targets: tuple[str, ...]
    model_type: str  # decides PEFT's default targets
    dropout: bool
    dora: bool  # each adapted linear layer also trains a magnitude for each output
    saved_modules: tuple[str, ...]  # PEFT trains a whole copy of each
    reach_fused_experts: bool

    @property
    def saves_head(self) -> bool:
        return not _HEAD_NAMES.isdisjoint(self.saved_modules)

    @property
    def saves_embedding(self) -> bool:
        return not _EMBEDDING_NAMES.isdisjoint(self.saved_modules)

    def saves(self, linear: Linear) -> bool:
        """Whether PEFT trains a whole copy of a layer."""
        if linear.name == HEAD:
            return self.saves_head
        return linear.name in _CLASSIFIERS or linear.short_name in self.saved_modules

    def rank_on(self, linear: Linear) -> int:
        """The rank of the adapter on a layer; 0 for none."""
        if is_target(self.targets, self.model_type, linear.name, linear.path) and not self.saves(linear):
            return self.rank
        return 0

    def rank_on_bare(self, weight: BareWeight) -> int:
        """The rank for each slice of a bare weight, which stands for as many layers as it has old names."""
        return sum(map(self.rank_on, weight.old_layers)) if self.reach_fused_experts else 0

    def rank_on_fused(self, experts: Experts, part: Linear) -> int:
        """The rank, for each expert, on the router or on a 3-D tensor of fused experts.

        PEFT rewrites targets that named the separate experts of transformers 4, and no others reach them.
        """
        if not self.reach_fused_experts or experts.always_fused:
            return 0
        if part == experts.router:
            return self.rank_on(part)
        separate = experts.separate
        if part == experts.down:
            return self.rank_on(separate.down)
        assert separate.gate is not None
        return 2 * self.rank_on(separate.gate)  # it stands for two layers


class Recipe(NamedTuple):
    """A model as a job holds it."""

    shape: ModelShape
    widths: Widths
    full: bool  # every weight is trained
    adapters: Adapters | None
    quant: Quantization | None
    labels: int  # the outputs of a classifier's or reward model's head; 0 for the vocabulary's head
    fused_experts: bool  # transformers 5 holds all of a block's experts in two 3-D tensors
    trains_tower: bool  # as it trains the rest

    def trains(self, linear: Linear) -> bool:
        return self.adapters.saves(linear) if self.adapters else self.full

    def rank_on(self, linear: Linear) -> int:
        return self.adapters.rank_on(linear) if self.adapters else 0

    def rank_on_fused(self, experts: Experts, part: Linear) -> int:
        return self.adapters.rank_on_fused(experts, part) if self.adapters else 0

    def rank_on_bare(self, weight: BareWeight) -> int:
        return self.adapters.rank_on_bare(weight) if self.adapters else 0

    @property
    def of_tower(self) -> "Recipe":
        return self if self.trains_tower else self._replace(full=False, adapters=None)

    def fuses(self, experts: Experts) -> bool:
        return self.fused_experts or experts.always_fused

    @property
    def scores(self) -> bool:
        return self.labels > 0

    @property
    def trains_head(self) -> bool:
        return self.adapters.saves_head if self.adapters else self.full

    @property
    def trains_embedding(self) -> bool:
        return self.adapters.saves_embedding if self.adapters else self.full

    @property
    def gradient_width(self) -> int:
        """The width that backward makes a trained weight's gradient in."""
        return self.widths.weights if self.full else self.widths.adapters

    @property
    def stream_width(self) -> int:
        """The width of the hidden states between blocks."""
        if self.quant and self.widths.autocast and self.shape.uses_layer_norm:
            return SINGLE  # autocast's LayerNorm gives fp32, which a 4-bit layer keeps
        if self.quant and self.widths.autocast and self.adapters and self.adapters.dora:
            return max(self.widths.adapters, self.widths.weights)  # PEFT does not cast DoRA's result back
        return self.widths.weights

    @property
    def head(self) -> Linear:
        return Linear(_SCORE_HEAD, self.shape.hidden, self.labels) if self.scores else self.shape.head

    @property
    def tied(self) -> bool:
        """Whether the head uses the embedding's own tensor. PEFT's trainable copy of either does not."""
        untied_by_peft = not self.full and (self.trains_head or self.trains_embedding)
        return self.shape.tied and not self.scores and not untied_by_peft

    @property
    def tied_gradient_bytes(self) -> int:
        """The head's share of a tied weight's gradient, which waits through backward for the embedding's."""
        if self.full and self.tied:
            return self.shape.vocab * self.shape.hidden * self.widths.weights
        return 0


@lru_cache(maxsize=64)
def recipe_for(training: Training, shape: ModelShape, widths: Widths) -> Recipe:
    """The recipe of the model that is trained."""
    return Recipe(
        shape=shape,
        widths=widths,
        full=not training.has_adapters,
        adapters=_adapters(training, shape) if training.has_adapters else None,
        quant=_quantisation(training, shape),
        labels=training.head_outputs if training.task.objective is Objective.SEQUENCE_SCORE else 0,
        fused_experts=training.has("fused_experts"),
        trains_tower=training.train_vision,
    )


def frozen_recipe(trained: Recipe, shape: ModelShape) -> Recipe:
    """The recipe of a teacher or reference: loaded as the trained model is, and quantised only if its checkpoint is."""
    stored = shape.quantization
    quant = stored if stored and stored.stays_packed else None
    return trained._replace(shape=shape, full=False, adapters=None, quant=quant, labels=0)


def _adapters(training: Training, shape: ModelShape) -> Adapters:
    adapters = Adapters(
        rank=training.lora_rank,
        targets=training.lora_targets,
        model_type=shape.model_type,
        dropout=training.lora_dropout > 0,
        dora=training.lora_dora,
        saved_modules=training.lora_modules_to_save,
        reach_fused_experts=training.has("lora_reaches_fused_experts"),
    )
    old_layers = [old for block in shape.kinds for bare in block.bare_weights for old in bare.old_layers]
    if not (old_layers and adapters.reach_fused_experts and is_pattern(adapters.targets)):
        return adapters
    # In a model whose experts it adapts, PEFT cuts a pattern down to the last names of what it matches.
    layers = (
        *old_layers,
        *(linear for part in (*shape.kinds, shape.tower, shape.others) for linear in part.linears),
    )
    return adapters._replace(
        targets=tuple(sorted({each.short_name for each in layers if adapters.rank_on(each)}))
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
    on_fused_experts: bool = False  # or some other bare weight, which takes no dropout and no DoRA either
    on_tower: bool = False  # whatever `train_vision` says
    refused: tuple[str, ...] = ()  # those of the shape's `refused_targets` that they name


def adapter_placement(training: Training, shape: ModelShape) -> AdapterPlacement:
    """Where a job's adapters go. It needs no layout, so it can be asked before the search."""
    if not training.has_adapters:
        return AdapterPlacement()
    adapters = _adapters(training, shape)._replace(saved_modules=())
    linears = (
        shape.head,
        *(each for part in (*shape.kinds, shape.tower, shape.others) for each in part.linears),
    )
    adapted = list(filter(adapters.rank_on, linears))
    on_other_layers = bool(adapted)
    on_fused = on_separate = False
    for block in shape.kinds:
        on_fused |= any(map(adapters.rank_on_bare, block.bare_weights))
        experts = block.experts
        if experts and (training.has("fused_experts") or experts.always_fused):
            on_other_layers |= adapters.rank_on_fused(experts, experts.router) > 0
            on_fused |= any(adapters.rank_on_fused(experts, part) for part in (experts.gate_up, experts.down))
        elif experts:
            on_other_layers |= adapters.rank_on(experts.router) > 0
            on_separate |= any(map(adapters.rank_on, experts.separate.linears))
    return AdapterPlacement(
        attached=on_other_layers or on_fused or on_separate,
        on_experts=on_fused or on_separate,
        on_fused_experts=on_fused,
        on_tower=any(is_in_tower(linear.path) for linear in adapted),
        refused=tuple(sorted({linear.short_name for linear in adapted} & set(shape.refused_targets))),
    )
