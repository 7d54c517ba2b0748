"""Count the weights of each unit of a model: trained, frozen and quantised."""

import re
from functools import lru_cache
from typing import NamedTuple

from ckptlaunch.common.errors import InputError
from ckptlaunch.estimate.recipe import Recipe, recipe_for
from ckptlaunch.job.choices import CALIBRATED_QUANTS
from ckptlaunch.models.block_parts import BareWeight, Block, Experts, Linear, OpaqueBlock
from ckptlaunch.models.quantization import Quantization
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.spec import Spec
from ckptlaunch.spec.widths import HALF, SINGLE

_IN_A_BLOCK = re.compile(r"\.(blocks|layers)\.\d+\.")
_BITSANDBYTES_BLOCK = 64  # 4-bit values that share one scale
_DOUBLE_QUANT_BLOCK = 256  # 8-bit scales that share one scale of their own
_MOST_SEPARATE_EXPERTS = 2**16  # ZeRO's buckets are filled tensor by tensor


class UnitWeights(NamedTuple):
    """Counts of elements, but for `packed`, `packed_tensors` and `scales`."""

    trainable: tuple[int, ...]  # each trainable tensor, in the order of use
    trained: int  # their sum
    factored: int  # their rows plus columns, which is what Adafactor keeps
    frozen: int  # frozen, unquantised weights
    packed: int  # bytes of quantised weights
    scales: int  # bytes of their scales, which no strategy shards
    largest: int  # tensor of any kind
    largest_trained: int
    frozen_tensors: tuple[int, ...]
    packed_tensors: tuple[int, ...]
    fused: int  # experts that the checkpoint holds one by one, and that loading joins


class Weights(NamedTuple):
    """The units, and the whole model's figures of the same names."""

    units: tuple[UnitWeights, ...]
    trained: int
    factored: int
    frozen: int
    packed: int
    scales: int  # with the model's buffers, which are not sharded either
    largest: int
    largest_trained: int
    trainable_tensors: int
    trained_embeddings: int  # the trained elements that are in an `nn.Embedding`
    fused: int
    largest_in_a_block: int
    largest_packed: int  # bytes

    # Two parts of the first unit. FSDP wraps each block of a tower by itself, and leaves the rest in its root.
    side_blocks: UnitWeights
    in_root: UnitWeights
    # The trained elements that get a gradient only from a batch with images, and from no batch.
    trained_on_images: int
    trained_on_nothing: int  # in the blocks of another tower, such as one for sound

    def stored_bytes(self, frozen_width: int, trained_width: int) -> int:
        """Everything that sharding divides, which is all but the scales."""
        return self.frozen * frozen_width + self.trained * trained_width + self.packed


def trainable_parameters(spec: Spec, shape: ModelShape) -> int:
    return weights_of(recipe_for(spec.training, shape, spec.widths)).trained


@lru_cache(maxsize=64)
def weights_of(recipe: Recipe) -> Weights:
    shape = recipe.shape
    of_kind = [_block_weights(recipe, block) for block in shape.kinds]
    blocks = list(map(of_kind.__getitem__, shape.order_of_kinds))
    if recipe.quant and recipe.quant.skipped:  # which may name single blocks
        of_kind = blocks = [_block_weights(recipe, block, layer) for layer, block in enumerate(shape.blocks)]
    units = [_embedding_weights(recipe), *blocks, _head_weights(recipe)]
    tower_blocks, tower_rest = _split_at_blocks(shape.tower)
    other_blocks, other_rest = _split_at_blocks(shape.others)
    return Weights(
        units=tuple(units),
        trained=sum(unit.trained for unit in units),
        factored=sum(unit.factored for unit in units),
        frozen=sum(unit.frozen for unit in units),
        packed=sum(unit.packed for unit in units),
        scales=sum(unit.scales for unit in units) + shape.buffer_bytes,
        largest=max(unit.largest for unit in units),
        largest_trained=max(unit.largest_trained for unit in units),
        trainable_tensors=sum(len(unit.trainable) for unit in units),
        trained_embeddings=_trained_embeddings(recipe),
        fused=sum(unit.fused for unit in units),
        largest_in_a_block=max((unit.largest for unit in of_kind), default=0),
        largest_packed=max((size for unit in of_kind for size in unit.packed_tensors), default=0),
        side_blocks=_outside_weights(recipe, tower=tower_blocks, others=other_blocks),
        in_root=_outside_weights(recipe, tower=tower_rest, others=other_rest),
        trained_on_images=_block_weights(recipe.of_tower, shape.tower).trained,
        trained_on_nothing=_block_weights(recipe, other_blocks).trained,
    )


def _trained_embeddings(recipe: Recipe) -> int:
    shape = recipe.shape
    of_tokens = shape.vocab * shape.hidden if recipe.trains_embedding else 0
    if not recipe.full:
        return of_tokens
    further_tables = [weight for weight in shape.others.bare_weights if "embed" in weight.name]
    return of_tokens + shape.positions * shape.hidden + sum(table.parameters for table in further_tables)


def _embedding_weights(recipe: Recipe) -> UnitWeights:
    """The first unit. A tied head's tensor is counted here, and so is all that lies outside the blocks."""
    shape = recipe.shape
    tally = _Tally(recipe)
    tally.add_tensor(shape.vocab, shape.hidden, trained=recipe.trains_embedding)
    tally.add_tensor(shape.positions, shape.hidden, trained=recipe.full)
    tally.add_outside(tower=shape.tower, others=shape.others)
    return tally.total()


def _outside_weights(recipe: Recipe, *, tower: OpaqueBlock, others: OpaqueBlock) -> UnitWeights:
    tally = _Tally(recipe)
    tally.add_outside(tower=tower, others=others)
    return tally.total()


def _split_at_blocks(weights: OpaqueBlock) -> tuple[OpaqueBlock, OpaqueBlock]:
    """The linear layers that lie in a list of blocks, and all the other weights."""
    in_blocks = tuple(linear for linear in weights.linears if _IN_A_BLOCK.search(linear.path))
    others = tuple(linear for linear in weights.linears if not _IN_A_BLOCK.search(linear.path))
    return OpaqueBlock(linears=in_blocks), weights._replace(linears=others)


def _block_weights(recipe: Recipe, block: Block | OpaqueBlock, layer: int = 0) -> UnitWeights:
    tally = _Tally(recipe)
    tally.add_block(block, layer)
    return tally.total()


def _head_weights(recipe: Recipe) -> UnitWeights:
    shape = recipe.shape
    tally = _Tally(recipe)
    if shape.final_norm:
        tally.add_vector(shape.final_norm.parameters, trained=recipe.full)
    if recipe.scores and shape.structure and not shape.structure["has_head"]:
        return tally.total()  # the checkpoint has a classifier of its own, among the other weights
    if not shape.tied or recipe.scores:
        tally.add_linear(recipe.head, quant=None)
        return tally.total()
    if recipe.adapters and recipe.adapters.saves_head:
        tally.trainable.append(shape.vocab * shape.hidden)  # PEFT's copy; the original is the embedding's
    if shape.head_bias:
        tally.add_vector(shape.vocab, trained=recipe.full)
    tally.adapt(shape.head)
    return tally.total()


class _Tally:
    """Adds up the tensors of one unit."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.trainable: list[int] = []
        self.frozen: list[int] = []
        self.packed: list[int] = []
        self.factored = self.scales = self.largest = self.fused = 0

    def total(self) -> UnitWeights:
        return UnitWeights(
            trainable=tuple(self.trainable),
            trained=sum(self.trainable),
            factored=self.factored,
            frozen=sum(self.frozen),
            packed=sum(self.packed),
            scales=self.scales,
            largest=self.largest,
            largest_trained=max(self.trainable, default=0),
            frozen_tensors=tuple(self.frozen),
            packed_tensors=tuple(self.packed),
            fused=self.fused,
        )

    def add_block(self, block: Block | OpaqueBlock, layer: int = 0) -> None:
        quant = self.recipe.quant
        for linear in block.linears:
            is_skipped = quant is not None and quant.skips(self._path(linear, layer))
            self.add_linear(linear, None if is_skipped else quant)
        for weight in block.bare_weights:
            self._add_bare_weight(weight)
        if experts := block.experts:
            if self.recipe.fuses(experts):
                self._add_fused_experts(experts)
            else:
                self._add_separate_experts(experts)
        self.add_vector(block.other_parameters, trained=self.recipe.full)

    def add_outside(self, *, tower: OpaqueBlock, others: OpaqueBlock) -> None:
        whole = self.recipe
        self.add_block(others)
        self.recipe = whole.of_tower
        self.add_block(tower)
        self.recipe = whole

    def _path(self, linear: Linear, layer: int) -> str:
        stack = "model.language_model.layers" if self.recipe.shape.has_vision_tower else "model.layers"
        return (linear.path or f"{stack}.{{}}.{linear.name}").replace("{}", str(layer))

    def _add_bare_weight(self, weight: BareWeight) -> None:
        self.add_tensor(weight.rows, weight.columns, trained=self.recipe.full, stacked=weight.stacked)
        self.add_adapter(weight.slice, weight.stacked * self.recipe.rank_on_bare(weight))
        if weight.stacked > 1 and "expert" in weight.name:
            self.fused += weight.parameters

    def _add_fused_experts(self, experts: Experts) -> None:
        """These are bare parameters, which bitsandbytes leaves alone."""
        recipe = self.recipe
        router = experts.router
        self.add_tensor(router.outputs, router.columns, trained=recipe.full)
        self.add_adapter(router, recipe.rank_on_fused(experts, router))
        for part in (experts.gate_up, experts.down):
            self.add_tensor(part.outputs, part.columns, trained=recipe.full, stacked=experts.total)
            self.add_adapter(part, experts.total * recipe.rank_on_fused(experts, part))
            if not experts.always_fused:
                self.fused += experts.total * part.outputs * part.columns

    def _add_separate_experts(self, experts: Experts) -> None:
        """In transformers 4 they were ordinary linear layers."""
        if experts.total * self.recipe.shape.layers > _MOST_SEPARATE_EXPERTS:
            raise InputError(
                f"model: {self.recipe.shape.name} is over the limit of {_MOST_SEPARATE_EXPERTS:,} experts in all. "
                "That limit holds under transformers 4, where each has layers of its own. Plan it for transformers 5."
            )
        self.add_linear(experts.router, self.recipe.quant)
        for linear in experts.separate.linears * experts.total:
            self.add_linear(linear, self.recipe.quant)

    def add_linear(self, linear: Linear, quant: Quantization | None) -> None:
        trained = self.recipe.trains(linear)
        if quant and not trained:
            size = linear.inputs * linear.outputs
            self.largest = max(self.largest, size)
            self.packed.append(size * quant.bits // 8)
            self.scales += _scale_bytes(linear, quant)
        else:
            self.add_tensor(linear.outputs, linear.inputs, trained=trained)
        if linear.bias:
            self.add_vector(linear.outputs, trained=trained)
        self.adapt(linear)

    def adapt(self, linear: Linear) -> None:
        adapters = self.recipe.adapters
        if adapters and (rank := adapters.rank_on(linear)):
            self.add_adapter(linear, rank)
            if adapters.dora:
                self.trainable.append(linear.outputs)
                self.factored += linear.outputs

    def add_adapter(self, linear: Linear, rank: int) -> None:
        if rank:
            self.trainable += [rank * linear.inputs, rank * linear.outputs]
            self.factored += 2 * rank + linear.inputs + linear.outputs

    def add_vector(self, size: int, *, trained: bool) -> None:
        self.add_tensor(size, 1, trained=trained)

    def add_tensor(self, rows: int, columns: int, *, trained: bool, stacked: int = 1) -> None:
        size = rows * columns * stacked
        self.largest = max(self.largest, size)
        if trained and size:
            self.trainable.append(size)
            self.factored += (rows + columns) * stacked
        if not self.recipe.full:  # where PEFT trains a tensor whole, it keeps the original beside its copy
            self.frozen.append(size)


def _scale_bytes(linear: Linear, quant: Quantization) -> int:
    """What a quantised layer holds beside its packed weight."""
    if quant.method in CALIBRATED_QUANTS:
        groups = -(-linear.inputs // quant.group) * linear.outputs
        scales = groups * HALF
        zero_points = groups * quant.bits // 8
        group_indices = linear.inputs * 4 if quant.method == "gptq" else 0  # int32
        return scales + zero_points + group_indices
    if quant.method == "int8":
        return linear.outputs * SINGLE
    blocks = linear.inputs * linear.outputs // _BITSANDBYTES_BLOCK
    if quant.double:
        return blocks + blocks * SINGLE // _DOUBLE_QUANT_BLOCK
    return blocks * SINGLE
