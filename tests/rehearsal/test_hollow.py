"""Hollow tensors hold what real ones would, and leave data real."""

import importlib

import pytest
import torch

from ckptlaunch.weightless.hollow import HollowMode, NeedsValuesError, hollow, is_hollow
from ckptlaunch.weightless.meter import Meter


def training_peak():
    with Meter().running() as meter:
        model = torch.nn.Sequential(
            torch.nn.Embedding(300, 128),
            torch.nn.Linear(128, 512),
            torch.nn.GELU(),
            torch.nn.Linear(512, 300),
        )
        optimizer, ids = torch.optim.AdamW(model.parameters()), torch.arange(256)
        for _ in range(2):
            keep = ids % 3 > 0
            torch.nn.functional.cross_entropy(model(ids)[keep], ids[keep]).backward()
            optimizer.step()
    return meter.peak, model[1].weight


def test_training_peaks_as_it_does_on_real_tensors():
    real_peak, real_weight = training_peak()
    with HollowMode():
        hollow_peak, hollow_weight = training_peak()
    assert (is_hollow(real_weight), is_hollow(hollow_weight)) == (False, True)
    assert hollow_peak == pytest.approx(real_peak, rel=0.001)


def test_data_is_computed_beside_a_terabyte_of_weights():
    with HollowMode():
        weights = torch.empty(2**19, 2**19)
        lengths = torch.tensor([3, 1, 2])
        mask = torch.arange(4) < lengths[:, None]
        rows = torch.nn.functional.embedding(mask.long(), weights)
        assert mask.sum(1).tolist() == [3, 1, 2]
        assert rows[mask].shape == (6, 2**19)
        assert rows[rows[..., 0] > 0].shape == (12, 2**19)  # unknown, so all of them
        assert torch.isfinite(rows).all()
        assert not torch.isnan(rows).any()
        with torch.inference_mode():
            assert is_hollow(rows.transpose(0, 1).contiguous().to(torch.bfloat16))


def test_a_result_that_shares_an_inputs_storage_is_counted_once():
    importlib.import_module("torch.distributed.fsdp")  # which defines the operation
    if "Tensor all_gather_output" not in str(torch.ops.fsdp.all_gather_copy_in.default._schema):
        pytest.skip("in this torch the operation makes its own buffer")
    with HollowMode(), Meter().running() as meter:
        shard, whole = torch.empty(2**20), torch.empty(2**22)
        own, _ = torch.ops.fsdp.all_gather_copy_in([shard], whole, [2**20], 2**20, 1)
    assert (own.shape, own.storage_offset()) == ((2**20,), 2**20)
    assert meter.peak == 4 * (2**20 + 2**22)


def test_a_wrong_shape_is_an_error_and_a_needed_value_is_another():
    with HollowMode():
        with pytest.raises(RuntimeError) as wrong:
            hollow((8, 4), torch.float32) @ hollow((5, 8), torch.float32)
        assert not isinstance(wrong.value, NeedsValuesError)
        with pytest.raises(NeedsValuesError, match="nonzero"):
            hollow((8, 4), torch.float32).nonzero()
