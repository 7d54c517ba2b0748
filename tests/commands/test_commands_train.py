"""Each form of command trains a tiny model on CPU ranks, as its launcher would have."""

import json
import subprocess
import sys

import pytest

from tests.support.launching import TRAINING, Run, assert_trained_undisturbed, logged_losses
from tests.support.paths import EXAMPLE, SUPPORT

pytestmark = pytest.mark.slow

JOB = ("--mode", "full", "--seq-len", 64)
FSDP = SUPPORT / "shell_project" / "configs" / "fsdp.yaml"
ZERO2 = {
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_clipping": "auto",
    "bf16": {"enabled": "auto"},
    "zero_optimization": {"stage": 2},
}
OWN_RANKS = """
import argparse, os, pathlib, torch
parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int, default=-1)
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
model(torch.ones(2)).sum().backward()
pathlib.Path(f"rank-{os.environ['LOCAL_RANK']}").write_text(f"{parser.parse_args().local_rank} {os.environ['NOTE']}")
"""


@pytest.mark.parametrize(
    ("launcher", "more", "ranks", "strategy"),
    [
        (["python"], [], 1, "single"),
        (["torchrun", "--standalone", "--nproc_per_node", 2], [], 2, "ddp"),
        (
            ["accelerate", "launch", "--config_file", FSDP, "--num_processes", 2, "--mixed_precision", "no"],
            [],
            2,
            "fsdp",
        ),
        (["deepspeed", "--num_gpus", 2], ["--deepspeed", "zero2.json"], 2, "zero2"),
    ],
    ids=["python", "torchrun", "accelerate", "deepspeed"],
)
def test_a_command_trains_what_one_plain_process_does(launcher, more, ranks, strategy, tiny, tmp_path):
    (tmp_path / "zero2.json").write_text(json.dumps(ZERO2))
    arguments = ("--model_name_or_path", tiny / "model", "--per_device_train_batch_size", 8 // ranks)
    run = Run(tmp_path, *JOB, *launcher, EXAMPLE, *arguments, *TRAINING, *more)
    assert run.each_rank("strategy") == [strategy] * ranks
    assert_trained_undisturbed(tmp_path, tiny)


def test_trl_sft_trains_what_its_script_does_in_one_plain_process(tiny, tmp_path):
    model = ("--model_name_or_path", tiny / "model", "--dataset_name", tiny / "data", "--max_length", 64)
    arguments = (*model, "--save_steps", 6, "--bf16", "false", *TRAINING)
    run = Run(tmp_path, "trl", "sft", *arguments, "--nproc_per_node", 2, "--per_device_train_batch_size", 2)
    assert (len(run.record["ranks"]), run.record["job"]["global_batch"]) == (2, 4)

    plain = tmp_path / "plain"
    plain.mkdir()
    alone = (*arguments, "--per_device_train_batch_size", 4, "--use_cpu")
    subprocess.run([sys.executable, "-m", "trl.scripts.sft", *map(str, alone)], cwd=plain, check=True)
    assert run.losses == pytest.approx(logged_losses(plain / "out"), rel=1e-4)


def test_trl_with_bf16_off_takes_the_launchers_precision(tiny, tmp_path):
    model = ("--model_name_or_path", tiny / "model", "--dataset_name", tiny / "data", "--max_length", 64)
    launcher = ("--num_processes", 1, "--mixed_precision", "bf16")
    run = Run(tmp_path, "trl", "sft", *model, *launcher, "--bf16", "false", *TRAINING)
    assert run.each_rank("mixed_precision") == ["bf16"]


def test_deepspeeds_command_tells_each_rank_its_number_and_the_variables(tmp_path):
    (tmp_path / "own.py").write_text(OWN_RANKS)
    Run(tmp_path, "NOTE=here", "deepspeed", "--num_gpus", 2, "own.py")
    assert [(tmp_path / f"rank-{rank}").read_text() for rank in (0, 1)] == ["0 here", "1 here"]
