"""The text of job.sbatch."""

import json
import re
import shutil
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


def slurm_plan(here, *job):
    """The MiB that job.sbatch asks for, and the plan's memory."""
    cli("plan", *job, "--gpus", 8, "--gpu-type", "h100-80gb", "--slurm", "--out", "plan")
    (asked,) = (int(line[6:-1]) for line in directives(here / "plan") if line.startswith("--mem="))
    return asked, json.loads((here / "plan" / "plan.json").read_text())["memory"]


def test_the_memory_covers_launch_sh_where_a_node_can_grant_it(here):
    asked, _ = slurm_plan(here, "--model", "Qwen/Qwen3-30B-A3B", "--mode", "lora")
    assert asked > 8 * 54 * 1024  # each rank's fused experts


def test_a_job_does_not_fall_back_on_launch_sh_with_too_little_memory(here):
    asked, memory = slurm_plan(here, "--model", "70b", "--mode", "lora", "--dtype", "fp32")
    assert memory["host_bytes"] < asked * 2**20 < memory["host_bytes_without_run"]
    (here / "bin").mkdir()
    for name in ("sed", "dirname", "bash"):
        (here / "bin" / name).symlink_to(shutil.which(name))
    for name, line in {"scontrol": ":", "srun": "echo started"}.items():
        (here / "bin" / name).write_text(f"#!/bin/sh\n{line}\n")
        (here / "bin" / name).chmod(0o755)

    def job_with(mib):
        variables = {"SLURM_JOB_ID": "1", "SLURM_MEM_PER_NODE": str(mib), "CKPTLAUNCH_PLAN": "plan"}
        command = [here / "bin" / "bash", "plan/job.sbatch", "train.py"]
        return subprocess.run(command, env=variables | {"PATH": "bin"}, capture_output=True, text=True)

    refused = job_with(asked)
    assert (refused.returncode, refused.stdout) == (2, "")
    needed = int(re.search(r"--mem=(\d+)M", refused.stderr)[1])
    assert needed == pytest.approx(memory["host_bytes_without_run"] / 2**20, abs=1)
    assert job_with(needed).stdout == "started\n"
