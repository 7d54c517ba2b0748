"""A script that parallelises itself is launched, and described as it is."""

import subprocess
import sys

import pytest

from tests.support.launching import Run, free_port, torchrun_environment
from tests.support.paths import SCRIPTS
from tests.support.tiny_model import TINY_PARAMETERS

OWN_RANKS = SCRIPTS / "own_ranks.py"
slow = pytest.mark.slow


def described(tiny):
    return ("--model", tiny / "model", "--mode", "full", "--seq-len", 16)


def results(folder):
    return {path.name: path.read_text() for path in (*folder.glob("loaded-*"), folder / "losses.json")}


@pytest.mark.parametrize(
    ("wrapper", "ranks", "strategy", "parameters"),
    [
        ("fsdp2", 2, "fsdp", TINY_PARAMETERS // 2),
        pytest.param("ddp", 1, "ddp", TINY_PARAMETERS, marks=slow),
        pytest.param("fsdp1", 2, "fsdp", TINY_PARAMETERS // 2, marks=slow),
    ],
)
def test_it_runs_as_under_torchrun(tiny, tmp_path, wrapper, ranks, strategy, parameters):
    script = (OWN_RANKS, tiny / "model", wrapper)
    run = Run(tmp_path / "ours", *described(tiny), "--gpus", ranks, *script)
    job = run.record["job"]
    assert (job["strategy"], job["offload"], job["global_batch"]) == (strategy, [], 6 * ranks)
    assert "differs from the plan" not in run.said
    observed = {
        "strategy": strategy,
        "local_parameters": parameters,
        "micro_batch": 3,
        "grad_accum": 2,
        "steps": 3,
    }
    assert {key: run.each_rank(key) for key in observed} == {
        key: [value] * ranks for key, value in observed.items()
    }

    torchrun = (sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1")
    command = [*torchrun, "--master-port", str(free_port()), "--nproc-per-node", str(ranks), *script]
    subprocess.run(command, cwd=tmp_path, env=torchrun_environment(), check=True, capture_output=True)
    assert results(tmp_path / "ours") == results(tmp_path)


@slow
def test_a_strategy_that_a_rehearsal_rules_out_is_refused_before_launch(tiny, tmp_path):
    options = (*described(tiny), "--gpus", 2, "--strategy", "fsdp")
    run = Run(tmp_path, *options, OWN_RANKS, tiny / "model", "ddp", exit_code=2)
    assert "strategy fsdp cannot reach this script" in run.said
    assert not (tmp_path / "run").exists()


@slow
def test_the_ranks_stop_a_script_that_was_described_wrongly(tiny, tmp_path):
    vouched = ("--understood", "own_training_loop,argument-1,argument-2")
    options = (*described(tiny), *vouched, "--gpus", 2, "--strategy", "fsdp")
    run = Run(tmp_path, *options, OWN_RANKS, tiny / "model", "ddp", exit_code=2)
    assert "strategy fsdp cannot be applied: the script sets ddp" in run.said


@slow
def test_the_ranks_stop_a_loop_that_the_plan_never_reached(tiny, tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\nlayer = torch.nn.Linear(2, 2)\n"
        "getattr(layer(torch.ones(2)).sum(), 'backward')()\ntorch.optim.SGD(layer.parameters()).step()\n"
    )
    run = Run(tmp_path, "--trainer", "custom", "--gpus", 2, "--strategy", "ddp", "train.py", exit_code=2)
    assert "no model has gone through accelerate" in run.said
