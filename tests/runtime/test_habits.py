"""Scripts with all sorts of habits learn the same under `run` as under plain Python or torchrun."""

import re
import subprocess
import sys
from functools import cache

import pytest
import torch

from tests.support.habits import HABITS, NOT_UNDERSTOOD
from tests.support.launching import Run, free_port, launch_environment, torchrun_environment
from tests.support.paths import SCRIPTS

pytestmark = pytest.mark.usefixtures("habits_variables")
SLOW = pytest.mark.slow
CASES = [
    pytest.param(kind, name, ranks, marks=[SLOW] if ranks > 1 or kind == "dpo" else [], id=f"{name}-{ranks}")
    for ranks in (1, 2)
    for kind, habits in HABITS.items()
    for name in habits
]


@cache
def plain(tiny, kind, ranks):
    """The folder in which the habits of a kind have been trained without ckptlaunch."""
    folder = tiny / f"habits-{kind}-{ranks}" / "plain"
    folder.mkdir(parents=True)
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        str(ranks),
        "--master-port",
        str(free_port()),
    ]
    variables = torchrun_environment() if ranks > 1 else launch_environment()
    done = subprocess.run(
        [sys.executable, *(launcher if ranks > 1 else []), SCRIPTS / f"habits_of_{kind}.py"],
        cwd=folder,
        env=variables | {"ACCELERATE_USE_CPU": "true", "ACCELERATE_TORCH_DEVICE": "cpu"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return folder


def launch(tiny, folder, kind, *options, names=(), exit_code=0):
    job = ("--model", tiny / "model", "--mode", "full", "--seq-len", 32)
    return Run(folder, *job, *options, SCRIPTS / f"habits_of_{kind}.py", *names, exit_code=exit_code)


@cache
def planned(tiny, kind, ranks):
    return launch(tiny, plain(tiny, kind, ranks).with_name("planned"), kind, "--gpus", ranks)


def assert_same_training(name, folder, plain_folder):
    ours, theirs = torch.load(folder / f"{name}.pt"), torch.load(plain_folder / f"{name}.pt")
    assert (ours["steps"], ours["arguments"]) == (theirs["steps"], theirs["arguments"])
    assert (ours["update"] - theirs["update"]).norm() < 1e-3 * theirs["update"].norm()
    return ours["passes"], theirs["passes"]


@pytest.mark.parametrize(("kind", "name", "ranks"), CASES)
def test_the_weights_are_those_of_a_plain_launch(tiny, kind, name, ranks):
    run = planned(tiny, kind, ranks)
    passes, own_passes = assert_same_training(name, run.folder, plain(tiny, kind, ranks))
    said = re.search(rf"habit {name}:(.*?)(habit (?!{name}:)\w+:|$)", run.said)[1]
    assert "runs without weights" not in run.said  # the ranks had no rehearsal to go by
    reason = HABITS[kind][name].stands_as
    if reason == NOT_UNDERSTOOD:
        assert passes == own_passes
        assert reason in said
    elif reason:
        assert passes == own_passes
        assert re.search(rf"stands, as [^.]*{reason}[^.]*\. The plan's \d × \d would", said)
        assert "`--micro-batch" in said
    else:
        assert passes < own_passes
        assert "stands" not in said


def test_the_record_holds_what_the_ranks_observed(tiny):
    [split_anew] = planned(tiny, "sft", 1).record["ranks"]
    assert (split_anew["device"], split_anew["mixed_precision"]) == ("cpu", "no")
    assert (split_anew["own_split_stood"], split_anew["own_split_reason"]) == (False, None)


@SLOW
@pytest.mark.parametrize("strategy", ["fsdp", "zero2"])
def test_sharded_ranks_split_the_last_step_of_an_epoch_alike(tiny, tmp_path, strategy):
    run = launch(tiny, tmp_path, "trainer", "--gpus", 2, "--strategy", strategy, names=["short_last_step"])
    passes, own_passes = assert_same_training("short_last_step", run.folder, plain(tiny, "trainer", 2))
    assert passes < own_passes


def test_a_named_micro_batch_is_applied_unless_the_loader_ignores_it(tiny, tmp_path):
    names = ["own_loss_in_a_subclass", "own_loader"]
    run = launch(tiny, tmp_path, "trainer", "--micro-batch", 4, names=names, exit_code=2)
    assert torch.load(tmp_path / "own_loss_in_a_subclass.pt")["passes"] == 4
    assert "the split 4 × 2 cannot be applied, as the script's loader makes batches of 3" in run.said
    assert not (tmp_path / "own_loader.pt").exists()


@SLOW
def test_a_named_micro_batch_is_refused_if_the_collator_would_lose_samples(tiny, tmp_path):
    run = launch(
        tiny, tmp_path, "trainer", "--micro-batch", 4, names=["collates_the_first_sample"], exit_code=2
    )
    assert "cannot be applied, as its collator makes another number of sequences" in run.said
