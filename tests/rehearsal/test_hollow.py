"""Hollow tensors hold what real ones would, and leave data real."""

import importlib
import subprocess
import sys

import pytest
import torch

from ckptlaunch.rehearsal.child.hollow import HollowMode, NeedsValuesError, hollow, is_hollow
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


OVERLAID = """\
import os, shutil, sys, tempfile
from pathlib import Path
import runpy

overlay = runpy.run_path(sys.argv[1])["Overlay"](Path(sys.argv[2]))
overlay.install()
with open("log", "a") as log:
    log.write("more")
assert Path("log").read_text() == "oldmore"
os.makedirs("new/deep")
Path("new/deep/part").write_text("data")
os.replace("new/deep/part", "new/whole")
shutil.copy2("new/whole", "kept/copy")
assert sorted(os.listdir("new")) == ["deep", "whole"] and Path("kept/copy").read_text() == "data"
with tempfile.NamedTemporaryFile(dir="."):
    pass
os.rename("log", "moved")
shutil.rmtree("kept")
assert not Path("kept/file").exists() and not Path("log").exists() and Path("moved").exists()
Path("kept").mkdir()
Path("my_cache").mkdir()
Path("my_cache/download").write_text("stays")
Path("missing/file").write_text("")
"""


def test_the_overlay_takes_every_change_but_those_to_a_cache(tmp_path):
    from ckptlaunch.rehearsal.child import overlay

    work = tmp_path / "work"
    (work / "kept").mkdir(parents=True)
    for name in ("log", "kept/file"):
        (work / name).write_text("old")
    command = [sys.executable, "-c", OVERLAID, overlay.__file__, tmp_path / "scratch"]
    done = subprocess.run(command, cwd=work, capture_output=True, text=True, check=False)
    assert done.stderr.splitlines()[-1].startswith("FileNotFoundError"), done.stderr
    assert "missing/file" in done.stderr.splitlines()[-1]
    files = {str(path.relative_to(work)): path.is_file() and path.read_text() for path in work.rglob("*")}
    assert files == {
        "log": "old",
        "kept": False,
        "kept/file": "old",
        "my_cache": False,
        "my_cache/download": "stays",
    }
