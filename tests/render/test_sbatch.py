"""The text of job.sbatch."""

import json
import re
import subprocess

import pytest

from tests.support.commands import cli, refusal

JOB = ("--model", "70b", "--gpus", 16, "--gpu-type", "h100-80gb")


def directives(folder):
    return re.findall(r"(?m)^#SBATCH (.*)", (folder / "job.sbatch").read_text())


def test_resources_come_from_the_plan_and_the_rest_from_the_user(here):
    (here / "ckptlaunch.yaml").write_text(
        "slurm:\n  setup: [module load cuda]\n  options: {partition: a, exclusive: true}\n"
    )
    own = ("--slurm-option", "comment=two words", "--slurm-setup", "source venv/bin/activate")
    assert "job.sbatch" in cli("plan", *JOB, "--slurm", *own, "--out", "plan").stdout
    found, text = directives(here / "plan"), (here / "plan" / "job.sbatch").read_text()
    assert {"--nodes=2", "--gpus-per-node=8", "--partition=a", "--exclusive", '--comment="two words"'} <= set(
        found
    )
    needed = json.loads((here / "plan" / "plan.json").read_text())["memory"]["host_bytes"]
    assert needed < int(re.search(r"--mem=(\d+)M", text)[1]) * 2**20 < 2 * needed
    assert "module load cuda\nsource venv/bin/activate\n" in text
    assert str(here) not in text
    subprocess.run(["bash", "-n", here / "plan" / "job.sbatch"], check=True)


def test_the_users_option_replaces_ours(here):
    cli("plan", *JOB, "--slurm", "{options: {gres: 'gpu:h100:8', mem: 1T}}", "--out", "plan")
    assert [line for line in directives(here / "plan") if re.match("--(mem|gres|gpus)", line)] == [
        "--mem=1T",
        "--gres=gpu:h100:8",
    ]


def test_an_edited_job_sbatch_is_kept(here):
    command = ("plan", *JOB, "--slurm", "--out", "plan")
    assert cli(*command).exit_code == cli(*command, "--seq-len", 1024).exit_code == 0
    with (here / "plan" / "job.sbatch").open("a") as file:
        file.write("# mine\n")
    assert re.search(r"Error: plan/job.sbatch: edited", refusal(*command))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--model", "8b"), "Add --gpu-type"),
        ((*JOB, "--slurm-option", "nodes=3"), "set by the plan"),
        ((*JOB, "--slurm-option", "time=1\nrm x"), "one short line"),
        ((*JOB, "--slurm-setup", "export WANDB_API_KEY=abcdef123"), "holds a secret"),
    ],
)
def test_bad_settings_write_nothing(here, arguments, words):
    assert words in refusal("plan", "--slurm", *arguments, "--out", "plan")
    assert list(here.iterdir()) == []


def test_the_tensors_of_cpu_ranks_are_asked_for_once(here):
    cpu_ranks = ("--model", "1b", "--mode", "full", "--gpus", 2, "--gpu-type", "cpu", "--gpu-memory", "64GiB")
    cli("plan", *cpu_ranks, "--slurm", "--out", "plan")
    memory = json.loads((here / "plan" / "plan.json").read_text())["memory"]
    assert memory["host_bytes"] > 2 * memory["required_bytes"]  # it holds both ranks' tensors already
    (asked,) = (int(line[6:-1]) * 2**20 for line in directives(here / "plan") if line.startswith("--mem="))
    assert 1.2 * memory["host_bytes"] < asked < 1.2 * memory["host_bytes"] + 2 * 2**30
