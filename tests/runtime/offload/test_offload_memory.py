import gc
import random
import weakref

import pytest
import torch
from torch import nn

from ckptlaunch.runtime import checkpoint_blocks
from ckptlaunch.runtime.offload.link import BlockingLink
from tests.runtime.offload.gradient_cases import DEPTH, WIDTH, Block, batch, loss, stack

CHECKPOINT_BYTES = batch().nbytes


@pytest.fixture(autouse=True)
def no_garbage_collector():
    """Memory must go when its last reference does, not at some later collection."""
    gc.disable()
    yield
    gc.enable()


def watch(tensor):
    return weakref.ref(tensor.untyped_storage())


def alive(watched):
    return [storage() is not None for storage in watched]


class ManyInputs(Block):
    def forward(self, x, pair, *, edges, noise):
        return self.body(x * pair[0] + pair[1]["inner"] * edges + noise)


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [True] * DEPTH),
        ({"offload": True}, [False] * (DEPTH - 1) + [True]),
        ({"offload": True, "keep_last": False}, [False] * DEPTH),
    ],
)
def test_inputs_are_released_after_forward(settings, expected, overlap):
    model = stack(ManyInputs)
    checkpoint_blocks(model, overlap=overlap, **settings)
    watched = []

    def call(block, x):
        inputs = [x, x + 1, x + 2, x + 3]
        watched.append([watch(tensor) for tensor in inputs])
        return block(x, (inputs[1], {"inner": inputs[2]}), edges=inputs[3], noise=0.5)

    x = batch().requires_grad_() * 2
    for block in model:
        x = call(block, x)
    assert [alive(inputs) for inputs in watched] == [[state] * 4 for state in expected]
    loss(x).backward()
    assert not any(any(alive(inputs)) for inputs in watched)


def test_a_blocks_own_input_is_released_even_if_it_needs_no_gradient():
    model = stack(ManyInputs)
    checkpoint_blocks(model, offload=True)
    x, watched = batch(), []
    for block in model:
        noise = batch()
        watched.append(watch(noise))
        x = block(x, (1, {"inner": 1}), edges=1, noise=noise)
    assert alive(watched) == [False] * (DEPTH - 1) + [True]


def test_shared_tensors_are_never_copied():
    model = stack(ManyInputs)
    handle = checkpoint_blocks(model, offload=True)
    masks, memory, weight = [batch(), batch()], batch().requires_grad_() * 2, nn.Parameter(batch())
    x = batch()
    for index, block in enumerate(model):
        # The masks alternate, as sliding and full attention do, and each block gets a view of its own.
        x = block(x, (weight, {"inner": memory}), edges=weight[0], noise=masks[index % 2][:, :])
    assert handle.offloaded_bytes == (DEPTH - 1) * CHECKPOINT_BYTES


def test_the_first_block_learns_that_its_masks_stay_and_sends_its_input_at_once():
    model = stack(ManyInputs)
    handle = checkpoint_blocks(model, offload=True)
    sent_under_first_block = []
    for _ in range(2):
        x, mask, before = batch(), batch(), handle.offloaded_bytes
        for block in model:
            x = block(x, (1, {"inner": 1}), edges=1, noise=mask)
            if block is model[0]:
                sent_under_first_block.append(handle.offloaded_bytes - before)
        loss(x).backward()
    assert sent_under_first_block == [0, CHECKPOINT_BYTES]
    assert handle.offloaded_bytes == 2 * (DEPTH - 1) * CHECKPOINT_BYTES


@pytest.mark.parametrize(("overlap", "limit"), [(True, 2), (False, 1)])
@pytest.mark.parametrize("keep_last", [True, False])
def test_at_most_two_checkpoints_are_on_the_device(overlap, limit, keep_last):
    watched, counts = weakref.WeakSet(), []

    class Watching(BlockingLink):
        def copy(self, copies):
            watched.update(to.untyped_storage() for to, _ in copies if to._base is None)
            super().copy(copies)

    def count(module, args):
        watched.add(args[0].untyped_storage())
        counts.append(len(watched))

    model = stack()
    for block in model:
        block.body.register_forward_pre_hook(count)
    checkpoint_blocks(model, offload=True, overlap=overlap, keep_last=keep_last, link=Watching)

    def forward():
        x = batch()
        for block in model:
            x = block(x)
        return loss(x)

    (forward() + forward()).backward()
    assert len(counts) == 4 * DEPTH
    assert max(counts[: 2 * DEPTH]) == max(counts[2 * DEPTH :]) == limit


def test_a_thousand_steps_of_varying_length_do_not_grow_the_pool():
    buffers, allocations = weakref.WeakSet(), []

    class Counting(BlockingLink):
        def allocate_host(self, nbytes):
            buffer = super().allocate_host(nbytes)
            buffers.add(buffer.untyped_storage())
            allocations.append(nbytes)
            return buffer

    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3)))
    handle = checkpoint_blocks(model, offload=True, link=Counting)
    longest = 50
    for rows in range(1, longest + 1):
        loss(model(batch(rows=rows))).backward()
    warm = len(allocations)

    lengths = random.Random(0)
    for step in range(1000):
        value = loss(model(batch(rows=lengths.randint(1, longest))))
        if step % 7:
            value.backward()
        del value
    assert len(allocations) == warm
    one_buffer = 1 << (batch(rows=longest).nbytes - 1).bit_length()
    assert handle.pool_bytes == sum(storage.nbytes() for storage in buffers) == 2 * one_buffer


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nothing_is_copied_without_gradients(mode):
    model = stack()
    handle = checkpoint_blocks(model, offload=True)
    with mode():
        model(batch())
    assert handle.offloaded_bytes == handle.pool_bytes == 0


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_gpu_peak_is_within_two_checkpoints_of_the_blocking_copy():
    x = batch("cuda", rows=2**16)

    def peak(**settings):
        model = nn.Sequential(*(Block() for _ in range(12))).cuda()
        checkpoint_blocks(model, **settings)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        loss(model(x)).backward()
        return torch.cuda.max_memory_allocated() - before

    peak()  # cuBLAS allocates its workspaces once.
    assert peak(offload=True) <= peak(offload=True, overlap=False) + 2 * x.nbytes < peak()
