"""A checkpoint in a format that cannot be trained over trains as its plain weights do."""

import importlib.util
import json
import subprocess

import pytest

from ckptlaunch import Job, make_plan, render_files
from ckptlaunch.launch.folder import write_folder
from tests.support.launching import launch_environment, on_pretend_cards
from tests.support.long_rows import habits, launch, one_process, script
from tests.support.quantised_checkpoints import save_quantised
from tests.support.trained import Trained

needs_compressed_tensors = pytest.mark.skipif(
    not importlib.util.find_spec("compressed_tensors"), reason="compressed-tensors is not installed"
)
pytestmark = pytest.mark.slow


def assert_trained_as_plain(folder, plain, variables):
    ours, reference = Trained(folder, plain), Trained(one_process(plain, **variables), plain)
    assert ours.losses == pytest.approx(reference.losses, abs=1e-4)
    assert ours.distance_from(reference) < 1e-4


@pytest.mark.parametrize(
    ("method", "strategy", "mode"),
    [
        ("fp8", "fsdp", "full"),
        ("mxfp4", "fsdp", "lora"),
        ("fp8", "zero3", "lora"),
        pytest.param("compressed-tensors", "fsdp", "full", marks=needs_compressed_tensors),
    ],
)
def test_run_dequantises(tiny, tmp_path, method, strategy, mode):
    quantised, plain = save_quantised(tiny, method)
    variables = habits(mode=mode)
    run = launch(quantised, tmp_path, variables, "--strategy", strategy).ends_with(0)
    assert f"dequantising the {method} checkpoint" in run.said
    assert_trained_as_plain(tmp_path, plain, variables)
    if mode == "full":
        assert "quantization_config" not in json.loads((tmp_path / "out" / "config.json").read_text())


def test_launch_sh_dequantises_on_a_card_that_has_fp8(tiny, tmp_path):
    quantised, plain = save_quantised(tiny, "fp8")
    job = Job(model=str(quantised), gpu_type="h100", gpus=1, mode="full", seq_len=61, global_batch=8)
    job = Job(**job.given() | {"mixed_precision": "no", "dtype": "fp32", "kernels": "none"})
    write_folder(tmp_path / "plan", render_files(make_plan(job)))
    with on_pretend_cards(1):
        command = ["bash", tmp_path / "plan" / "launch.sh", *script(quantised, 8)]
        environment = launch_environment() | habits()
        done = subprocess.run(
            list(map(str, command)), cwd=tmp_path, env=environment, capture_output=True, text=True
        )
    assert done.returncode == 0, done.stderr[-6000:]
    assert_trained_as_plain(tmp_path, plain, habits())
