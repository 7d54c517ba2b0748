"""The weights of each unit of a model: its embeddings, each block, and its head."""

from functools import lru_cache
from typing import NamedTuple

from ckptlaunch.estimate.recipe import Recipe, recipe_for
from ckptlaunch.libraries.optimizers import Optimizer
from ckptlaunch.models.quantization import Quantization
from ckptlaunch.models.shape import Block, Linear, ModelShape
from ckptlaunch.spec import Spec

_BITSANDBYTES_BLOCK = 64  # 4-bit values that share one scale


class Unit(NamedTuple):
    trainable: tuple[int, ...]  # the size of each trainable tensor, in the order of use
    factored: int  # rows plus columns of the trainable tensors, which is what Adafactor keeps
    frozen: int  # elements of frozen, unquantised weights
    packed: int  # bytes of quantised weights
    scales: int  # bytes of their scales, which no strategy shards
    largest: int  # elements of the largest tensor
    trained: int  # sum(trainable)


class Weights(NamedTuple):
    units: tuple[Unit, ...]
    trained: int
    frozen: int
    packed: int
    scales: int  # with the model's buffers, which are not sharded either
    factored: int
    largest_trained: int
    largest: int

    def stored_bytes(self, frozen_width: int, trained_width: int) -> int:
        """Everything that sharding divides, which is all but the scales."""
        return self.frozen * frozen_width + self.trained * trained_width + self.packed

    def optimizer_bytes(self, optimizer: Optimizer, width: int) -> int:
        if optimizer.factored:
            return 4 * self.factored
        return int(optimizer.moments * (optimizer.moment_bytes or width) * self.trained)


class _Tally:
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.trainable: list[int] = []
        self.factored = self.frozen = self.packed = self.scales = self.largest = 0

    def tensor(self, rows: int, columns: int, trained: bool, copies: int = 1) -> None:
        size = rows * columns * copies
        self.largest = max(self.largest, size)
        if trained and size:
            self.trainable.append(size)
            self.factored += (rows + columns) * copies
        # PEFT keeps the original beside the copy that it trains.
        if not trained or not self.recipe.full:
            self.frozen += size

    def adapter(self, linear: Linear, rank: int) -> None:
        if rank:
            self.trainable += [rank * linear.inputs, rank * linear.outputs]
            self.factored += 2 * rank + linear.inputs + linear.outputs

    def linear(self, linear: Linear, quant: Quantization | None) -> None:
        trained = self.recipe.trains(linear)
        if quant is None or trained:
            self.tensor(linear.outputs, linear.inputs, trained)
        else:
            self._quantised(linear, quant)
        self.tensor(linear.outputs * linear.bias, 1, trained)
        self.adapter(linear, self.recipe.rank_on(linear))

    def _quantised(self, linear: Linear, quant: Quantization) -> None:
        size = linear.inputs * linear.outputs
        self.largest = max(self.largest, size)
        self.packed += size * quant.bits // 8
        if quant.method in ("gptq", "awq"):
            groups = -(-linear.inputs // quant.group) * linear.outputs
            # An fp16 scale and a packed zero point for each group; GPTQ adds an int32 group index.
            self.scales += (
                groups * 2 + groups * quant.bits // 8 + 4 * linear.inputs * (quant.method == "gptq")
            )
        elif quant.method == "int8":
            self.scales += 4 * linear.outputs
        else:
            blocks = size // _BITSANDBYTES_BLOCK
            self.scales += blocks + 4 * blocks // 256 if quant.double else 4 * blocks

    def block(self, block: Block) -> "_Tally":
        recipe = self.recipe
        for linear in block.linears:
            self.linear(linear, recipe.quant)
        if (experts := block.experts) and (recipe.fused_experts or experts.bias):
            self.tensor(experts.total, experts.hidden + experts.bias, recipe.full)
            self.adapter(experts.router, recipe.rank_on_experts(experts, experts.router))
            for part in experts.fused:
                self.tensor(part.outputs, part.inputs + part.bias, recipe.full, experts.total)
                self.adapter(part, experts.total * recipe.rank_on_experts(experts, part))
        elif experts:
            for linear in (experts.router, *experts.separate * experts.total):
                self.linear(linear, recipe.quant)
        self.tensor(block.other, 1, recipe.full)
        return self

    def unit(self) -> Unit:
        sizes = tuple(self.trainable)
        return Unit(sizes, self.factored, self.frozen, self.packed, self.scales, self.largest, sum(sizes))


def trainable_parameters(spec: Spec, shape: ModelShape) -> int:
    return weights_of(recipe_for(spec.training, shape, spec.widths)).trained


@lru_cache(maxsize=64)
def weights_of(recipe: Recipe) -> Weights:
    """A tied head's tensor is counted with the embeddings, and so is a vision tower."""
    shape = recipe.shape
    embedding = _Tally(recipe)
    embedding.tensor(shape.vocab, shape.hidden, recipe.trains_embedding)
    embedding.tensor(shape.positions, shape.hidden, recipe.full)
    embedding.block(shape.tower)

    head = _Tally(recipe)
    head.tensor(shape.final_norm, 1, recipe.full)
    if shape.tied and not recipe.scores:
        if recipe.trains_head and not recipe.full:
            head.trainable.append(shape.vocab * shape.hidden)
        head.tensor(shape.vocab * shape.head_bias, 1, recipe.full)
        head.adapter(shape.head, recipe.rank_on(shape.head))
    else:
        head.linear(recipe.head, None)

    blocks = {block: _Tally(recipe).block(block).unit() for block in shape.kinds}
    units = (embedding.unit(), *map(blocks.__getitem__, shape.blocks), head.unit())
    return Weights(
        units,
        trained=sum(unit.trained for unit in units),
        frozen=sum(unit.frozen for unit in units),
        packed=sum(unit.packed for unit in units),
        scales=sum(unit.scales for unit in units) + shape.buffer_bytes,
        factored=sum(unit.factored for unit in units),
        largest_trained=max(max(unit.trainable, default=0) for unit in set(units)),
        largest=max(unit.largest for unit in units),
    )
