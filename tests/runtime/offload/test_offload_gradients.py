from functools import partial

import pytest
import torch

from ckptlaunch.runtime import checkpoint_blocks
from tests.runtime.offload.gradient_cases import CASES, plain, same

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
SETTINGS = {
    "no-offload": {},
    "overlapped": {"offload": True},
    "blocking": {"offload": True, "overlap": False},
    "last-moved": {"offload": True, "keep_last": False},
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpu])])
@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
@pytest.mark.parametrize("case", CASES)
def test_gradients_are_bit_equal_to_the_plain_models(case, settings, device):
    handles = []
    actual = case(lambda blocks: handles.append(checkpoint_blocks(blocks, **settings)), device)
    assert same(actual, case(plain, device))
    assert (handles[0].offloaded_bytes > 0) == ("offload" in settings)


@pytest.mark.gpu
@needs_gpu
def test_gradients_are_equal_when_copies_take_longer_than_the_blocks():
    def run(prepare):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(8))).cuda()
        prepare(model)
        for _ in range(3):
            model(torch.randn(2**19, 64, device="cuda")).square().mean().backward()
        return [parameter.grad for parameter in model.parameters()]

    assert same(run(partial(checkpoint_blocks, offload=True, verify=False)), run(plain))
