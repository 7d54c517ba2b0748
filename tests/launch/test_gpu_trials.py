"""What preflight tries on a card, here a pretend one, and the runs that follow."""

import os

import pytest

from ckptlaunch import Job, make_plan
from ckptlaunch.job.origin import Origin
from ckptlaunch.libraries.versions import installed_has
from ckptlaunch.planning.layers import Layer
from ckptlaunch.planning.planner import plan_request
from ckptlaunch.planning.replanning import without_hub_kernels
from ckptlaunch.planning.request import Request
from tests.support.commands import cli
from tests.support.kernel_hub import kernel_hub
from tests.support.launching import (
    TRAINING,
    Launch,
    Run,
    assert_trained_undisturbed,
    free_port,
    full_job,
    on_pretend_cards,
)
from tests.support.paths import EXAMPLE

pytestmark = pytest.mark.skipif(not installed_has("hub_kernels_by_default"), reason="transformers is too old")
slow = pytest.mark.slow
IN_FP32 = ("--mixed-precision", "no", "--dtype", "fp32")
SCRIPT = (EXAMPLE, *TRAINING, "--save_strategy", "no")


@pytest.fixture(autouse=True)
def _no_switches(monkeypatch):
    for name in ("USE_HUB_KERNELS", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
        monkeypatch.delenv(name, raising=False)


@slow
def test_with_no_network_the_run_trains_without_hub_kernels(tiny, tmp_path):
    with on_pretend_cards(1):
        run = Run(tmp_path, *full_job(tiny), *IN_FP32, *SCRIPT)
    assert "Hub kernels are turned off" in run.said
    assert (run.record["job"]["kernels"], run.each_rank("kernels")) == ("none", ["none"])
    assert "USE_HUB_KERNELS-0" in (tmp_path / "run" / "launch.sh").read_text()
    assert_trained_undisturbed(tmp_path, tiny)


@slow
def test_hub_kernels_that_a_flag_demands_are_not_dropped(tiny, tmp_path):
    with on_pretend_cards(1):
        run = Run(tmp_path, *full_job(tiny), "--kernels", "hub", *SCRIPT, exit_code=2)
    assert "asks for hub kernels, and they cannot be used here" in run.said
    assert list(tmp_path.iterdir()) == []


@slow
@pytest.mark.parametrize("strategy", ["fsdp", "ddp"])
def test_each_kernel_is_fetched_once_and_every_rank_uses_it(tiny, tmp_path, strategy):
    with on_pretend_cards(2), kernel_hub(tmp_path / "hub") as downloads:
        run = Run(tmp_path, *full_job(tiny), *IN_FP32, "--strategy", strategy, *SCRIPT)
    fetched = sorted(name.partition("/")[0] for name in downloads if name.endswith(".py"))
    assert fetched == ["activation", "liger-kernels", "rotary"]
    assert (run.record["job"]["kernels"], run.each_rank("kernels")) == ("hub", ["hub", "hub"])
    assert_trained_undisturbed(tmp_path, tiny)


@slow
def test_a_norm_with_no_build_for_this_torch_is_not_counted_on(tiny, tmp_path):
    with on_pretend_cards(1), kernel_hub(tmp_path / "hub", without_a_build=["liger-kernels"]):
        run = Run(tmp_path, *full_job(tiny), *SCRIPT)
    assert "the hub has no build" in run.said
    assert run.record["job"]["kernels"] == "none"


@slow
def test_a_rank_notices_that_its_model_got_no_kernels(tiny, tmp_path):
    script = tmp_path / "train.py"
    on_the_host = EXAMPLE.read_text().replace(
        "(script.model_name_or_path),", "(script.model_name_or_path).train(),"
    )
    script.write_text(on_the_host.replace("Path(__file__)", f"Path({str(EXAMPLE)!r})"))
    with on_pretend_cards(1), kernel_hub(tmp_path / "hub"):
        run = Run(tmp_path, *full_job(tiny), script, *SCRIPT[1:])
    assert "kernels is none, not hub. It needs" in run.said
    assert run.record["job"]["kernels"] == "none"


@slow
def test_nodes_go_without_hub_kernels_if_one_has_none(tiny, tmp_path):
    place = ("--nodes", 2, "--gpus", 2, "--main-address", "127.0.0.1", "--main-port", free_port())
    job = (*place, *full_job(tiny), *IN_FP32, "--strategy", "fsdp", *SCRIPT)
    with on_pretend_cards(1):
        offline = Launch(tmp_path, "--node-rank", 1, *job, name="offline")
        with kernel_hub(tmp_path / "hub"):
            online = Launch(tmp_path, "--node-rank", 0, *job, name="online").ends_with(0)
        offline.ends_with(0)
    assert "another node has no hub kernels" in online.said
    assert [rank["kernels"] for rank in online.record["ranks"]] == ["none", "none"]
    assert_trained_undisturbed(tmp_path, tiny)


@slow
def test_a_stored_plan_is_adapted_as_job_sbatch_runs_it(tiny, here):
    assert cli("plan", *full_job(tiny), "--gpu-type", "h100", "--out", here / "plan").exit_code == 0
    assert "USE_HUB_KERNELS-1" in (here / "plan" / "launch.sh").read_text()
    with on_pretend_cards(1):
        run = Run(here, "--plan", "plan", "--as-planned", "--resume", *SCRIPT)
    assert (run.record["job"]["kernels"], run.each_rank("kernels")) == ("none", ["none"])


def test_without_them_the_plan_is_the_one_for_plain_layers():
    job = {"model": "meta-llama/Llama-3.1-8B", "mode": "lora", "gpu_type": "h100", "gpus": 1, "seq_len": 8192}
    request = Request(layers=(Layer(Origin.PYTHON, Job(**job).given()),))
    with_them, plain = plan_request(request), make_plan(Job(**job, kernels="none"))
    assert with_them.spec.layout != plain.spec.layout
    again = without_hub_kernels(with_them, request)
    assert (again.spec, again.memory) == (plain.spec, plain.memory)


# What a virtual GPU does at its first allocation.
REFUSING_DRIVER = """
import os, sys
if "expandable_segments:True" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", ""):
    import torch
    zeros = torch.zeros

    def refuse(*sizes, **options):
        if options.get("device") == "cuda":
            raise RuntimeError("CUDA driver error: operation not supported")
        return zeros(*sizes, **options)

    torch.zeros = refuse
"""


@slow
@pytest.mark.cold
def test_expandable_segments_are_turned_off_where_the_driver_refuses_them(tiny, tmp_path, monkeypatch):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(REFUSING_DRIVER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    with on_pretend_cards(1):
        run = Run(tmp_path, *full_job(tiny), "--kernels", "none", *SCRIPT)
    assert "Expandable segments are turned off, as this machine refuses them (CUDA driver error" in run.said
    job = run.record["job"]
    assert (job["env"], job["headroom"]) == ({"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"}, 0.15)
