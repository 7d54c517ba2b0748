import copy
import inspect
import pickle
from functools import partial

import pytest
import torch
from torch import nn

from ckptlaunch.common.errors import InputError
from ckptlaunch.runtime import checkpoint_blocks
from ckptlaunch.runtime.checkpointing import is_checkpointed
from ckptlaunch.runtime.offload.stash import OffloadError
from tests.runtime.offload.gradient_cases import (
    DEPTH,
    WIDTH,
    Block,
    batch,
    gradients,
    loss,
    plain,
    same,
    stack,
)

either_way = pytest.mark.parametrize("offload", [False, True])


def step(model):
    torch.manual_seed(1)
    model.zero_grad()
    loss(model(batch())).backward()
    return gradients(model)


def calls_in_a_step(model, module):
    calls = []
    module.register_forward_pre_hook(lambda *_: calls.append(None))
    step(model)
    return len(calls)


def test_the_model_looks_the_same_from_outside():
    model = stack()
    keys, signature = list(model.state_dict()), inspect.signature(model[0].forward)
    assert checkpoint_blocks(model[:2], offload=True).blocks == 2
    assert [is_checkpointed(block) for block in model] == [True, True, False, False, False]
    assert list(model.state_dict()) == keys
    assert type(model[0]) is Block
    assert inspect.signature(model[0].forward) == signature


@either_way
def test_a_blocks_own_hooks_stay_outside_the_recomputation(offload):
    model = stack()
    checkpoint_blocks(model, offload)
    assert calls_in_a_step(model, model[1]) == 1
    assert calls_in_a_step(model, model[1].body) == 2


def test_a_second_call_replaces_the_first():
    model = stack()
    first = checkpoint_blocks(model, offload=True)
    second = checkpoint_blocks([*model, *model], offload=True)
    assert calls_in_a_step(model, model[1].body) == 2
    assert (first.offloaded_bytes, second.offloaded_bytes) == (0, (DEPTH - 1) * batch().nbytes)
    assert second.blocks == DEPTH


def test_a_block_inside_a_block_is_not_checkpointed_twice():
    model = stack()
    checkpoint_blocks([module for block in model for module in (block, block.body)], offload=True)
    assert calls_in_a_step(model, model[1].body[0]) == 2


@either_way
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_runs_its_own_weights(clone, offload):
    model, reference = stack(), stack()
    handle = checkpoint_blocks(model, offload)
    step(model)
    copied_bytes = handle.offloaded_bytes
    twin = clone(model)
    for parameter in [*twin.parameters(), *reference.parameters()]:
        parameter.data.mul_(2)
    assert same(step(twin), step(reference))
    assert calls_in_a_step(twin, twin[1].body) == 2
    assert handle.offloaded_bytes == copied_bytes


def test_a_forward_set_by_another_library_is_kept():
    model, reference = stack(), stack()
    for block in [*model, *reference]:
        block.forward = partial(lambda block, x: 2 * Block.forward(block, x), block)
    checkpoint_blocks(model, offload=True)
    assert same(step(model), step(reference))


@either_way
def test_a_block_may_write_to_a_container_that_it_was_given(offload):
    class Appending(Block):
        def forward(self, x, earlier):
            earlier.append(self.body(x))
            return torch.stack(earlier).tanh().mean(0)

    def run(prepare):
        model = stack(Appending)
        prepare(model)
        x, earlier = batch(), []
        for block in model:
            x = block(x, earlier)
        loss(x).backward()
        assert len(earlier) == DEPTH
        return gradients(model)

    assert same(run(partial(checkpoint_blocks, offload=offload)), run(plain))


@either_way
def test_a_graph_network_with_sparse_integer_and_repeated_inputs(offload):
    class Messages(Block):
        def forward(self, senders, receivers, adjacency, function):
            assert senders is receivers
            return self.body(torch.sparse.mm(adjacency, senders)) + receivers[function]

    def run(prepare):
        model = stack(Messages)
        prepare(model)
        nodes, adjacency = torch.randn(7, WIDTH), torch.eye(7).roll(1, 0).to_sparse()
        for block in model:
            nodes = block(nodes, nodes, adjacency, function=torch.randperm(7, dtype=torch.int32))
        loss(nodes).backward()
        return gradients(model)

    assert same(run(partial(checkpoint_blocks, offload=offload)), run(plain))


@pytest.mark.parametrize("overwritten", [1, DEPTH - 1])
def test_an_input_modified_in_place_is_an_error_not_a_wrong_gradient(overwritten):
    model = stack()
    checkpoint_blocks(model, offload=True)
    x = batch()
    for index, block in enumerate(model):
        x = x.add_(block(x)) * 1 if index == overwritten else block(x)
    with pytest.raises(OffloadError, match=f"block {overwritten} .* in place"):
        loss(x).backward()


def test_training_goes_on_after_a_forward_that_raised():
    model = stack()
    checkpoint_blocks(model, offload=True)
    with pytest.raises(RuntimeError, match="shape"):
        model[2](model[:2](batch())[..., :3])
    assert same(step(model), step(stack()))


@pytest.mark.slow
@either_way
def test_a_compiled_model_has_the_same_gradients(offload):
    model = stack()
    handle = checkpoint_blocks(model, offload)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=not offload)
    torch.testing.assert_close(step(compiled), step(stack()))
    assert (handle.offloaded_bytes > 0) == offload


@pytest.mark.parametrize(
    ("blocks", "offload", "message"),
    [
        (Block(), False, r"list of modules, not one Block.*\[block\]"),
        (["layers.0"], False, "must be an nn.Module, not 'layers.0'"),
        ([nn.ModuleList()], False, "ModuleList has no forward"),
        ([Block()], "no", "True or False, not 'no'"),
    ],
)
def test_bad_input_names_the_cause(blocks, offload, message):
    with pytest.raises(InputError, match=message):
        checkpoint_blocks(blocks, offload)
