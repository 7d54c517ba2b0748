"""Small training runs whose gradients must not depend on checkpointing.

Each takes `prepare`, which is applied to the blocks, and a device, and returns the gradients.
"""

from collections import namedtuple

import torch
from torch import nn

WIDTH = 16
DEPTH = 5
Pair = namedtuple("Pair", "left right")


class Block(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.body = nn.Sequential(
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, WIDTH),
            nn.GELU(),
            nn.Dropout(dropout),
            nn.Linear(WIDTH, WIDTH),
        )

    def forward(self, x):
        return x + self.body(x)


class LoraBlock(Block):
    def __init__(self):
        super().__init__()
        self.requires_grad_(False)
        self.adapter = nn.Sequential(nn.Dropout(0.1), nn.Linear(WIDTH, 2), nn.Linear(2, WIDTH))

    def forward(self, x):
        return super().forward(x) + self.adapter(x)


class NestedBlock(Block):
    def forward(self, items, *, named, table):
        first, [second, pair] = items
        mixed = self.body(first * table + second.sin() + pair.left * pair.right + named["edges"].cos())
        items = mixed.tanh(), [mixed.sin(), Pair(mixed.cos(), mixed * 0.5)]
        return items, {"edges": mixed * 0.1}


class LayoutBlock(Block):
    """Its result depends on its input's strides, so a layout that comes back changed is a wrong gradient."""

    def forward(self, x):
        return self.body(x * (1 + sum(x.stride()) / 1000))


def stack(kind=Block, device="cpu", **options):
    torch.manual_seed(0)
    return nn.Sequential(*(kind(**options) for _ in range(DEPTH))).to(device)


def batch(device="cpu", rows=6):
    return torch.randn(2, rows, WIDTH, device=device)


def loss(output):
    return output.float().square().mean()


def gradients(model):
    return [parameter.grad for parameter in model.parameters() if parameter.requires_grad]


def same(left, right):
    return all(torch.equal(one, other) for one, other in zip(left, right, strict=True))


def on_a_stack(steps):
    """A case made of what `steps(model, device)` does to a stack of blocks with dropout."""

    def case(prepare, device):
        model = stack(device=device, dropout=0.3)
        prepare(model)
        steps(model, device)
        # The random stream must also be left where the plain model leaves it.
        return [*gradients(model), batch(device)]

    case.__name__ = steps.__name__
    return case


@on_a_stack
def dropout(model, device):
    loss(model(batch(device))).backward()


@on_a_stack
def autocast(model, device):
    with torch.autocast(device, torch.bfloat16):
        output = model(batch(device))
    loss(output).backward()


@on_a_stack
def accumulation(model, device):
    for rows in (6, 3, 40, 7):
        loss(model(batch(device, rows))).backward()


@on_a_stack
def two_forwards_one_backward(model, device):
    (loss(model(batch(device))) - loss(model(batch(device, 9)))).backward()


@on_a_stack
def backwards_in_forward_order(model, device):
    for value in [loss(model(batch(device))) for _ in range(3)]:
        value.backward()


@on_a_stack
def evaluation_before_backward(model, device):
    value = loss(model(batch(device)))
    with torch.no_grad():
        model.eval()(batch(device))
    model.train()
    value.backward()


@on_a_stack
def backward_that_never_comes(model, device):
    model(batch(device))
    model[:2](batch(device))
    kept = model(batch(device))
    for _ in range(2):
        loss(model(batch(device))).backward()
    del kept


@on_a_stack
def retained_graph(model, device):
    value = loss(model(batch(device)))
    value.backward(retain_graph=True)
    value.backward()


@on_a_stack
def gradient_penalty(model, device):
    x = batch(device).requires_grad_()
    output = loss(model(x))
    (slope,) = torch.autograd.grad(output, x, create_graph=True)
    (output + loss(slope)).backward()


@on_a_stack
def repeated_and_skipped_blocks(model, device):
    x = batch(device)
    for index in (0, 4, 4, 1, 3, 2, 2):
        x = model[index](x)
    loss(x).backward()


def frozen_embeddings_with_lora(prepare, device):
    model = stack(LoraBlock, device)
    embedding = nn.Embedding(10, WIDTH, device=device).requires_grad_(False)
    prepare(model)
    loss(model(embedding(torch.arange(10, device=device)))).backward()
    return gradients(model)


def containers_and_keywords(prepare, device):
    model = stack(NestedBlock, device)
    prepare(model)
    leaves = [batch(device).requires_grad_() for _ in range(5)]
    first, second, left, right, table = leaves
    items, named = (first, [second, Pair(left, right)]), {"edges": batch(device)}
    for block in model:
        items, named = block(items, named=named, table=table)
    loss(items[0]).backward()
    return gradients(model) + [leaf.grad for leaf in leaves]


def non_contiguous_inputs(prepare, device):
    model = stack(LayoutBlock, device)
    prepare(model)
    layouts = [
        lambda x: x.transpose(0, 1),
        lambda x: x.repeat(1, 1, 2)[..., 1::2],
        lambda x: x[1:2].expand(4, -1, -1),
        lambda x: x.flatten()[3:].unfold(0, WIDTH, 5),
        lambda x: x.t().contiguous().t(),
    ]
    x = batch(device)
    for block, layout in zip(model, layouts, strict=True):
        x = block(layout(x))
    loss(x).backward()
    return gradients(model)


CASES = [
    dropout,
    autocast,
    accumulation,
    two_forwards_one_backward,
    backwards_in_forward_order,
    evaluation_before_backward,
    backward_that_never_comes,
    retained_graph,
    gradient_penalty,
    repeated_and_skipped_blocks,
    frozen_embeddings_with_lora,
    containers_and_keywords,
    non_contiguous_inputs,
]


def plain(blocks):
    """The `prepare` of the reference run."""
