"""What `run` finds out about the machine before it launches, with a stand-in nvidia-smi."""

import os
import socket

import pytest

from ckptlaunch import Job, make_plan
from ckptlaunch.job import InputError
from ckptlaunch.launch.nodes import Node
from ckptlaunch.launch.preflight import check_machine
from ckptlaunch.libraries.script import read_script
from tests.support.commands import cli, plan_json, refusal
from tests.support.paths import EXAMPLE

JOB = ("--model", "Qwen/Qwen3-0.6B", "--mode", "lora", "--seq-len", 512)
A100, T4 = "NVIDIA A100-SXM4-80GB, 81920, {}, 8.0", "Tesla T4, 15360, 15000, 7.5"
IDLE = A100.format(81000)


@pytest.fixture
def gpus(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("bin")
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def install(*cards, peer_access="OK"):
        rows = "\n".join(f"{number}, GPU-{number}, {card}" for number, card in enumerate(cards))
        matrix = f" \tGPU0\tGPU1\n GPU0\tX\t{peer_access}\n GPU1\t{peer_access}\tX\n\nLegend:\n  X    = Self"
        (folder / "nvidia-smi").write_text(
            f'#!/bin/sh\n[ "$1" = topo ] && echo "{matrix}" || echo "{rows}"\n'
        )
        (folder / "nvidia-smi").chmod(0o755)

    return install


def warnings(*arguments, **job):
    return " ".join(check_machine(make_plan(Job(**job)), read_script([str(EXAMPLE), *arguments]), Node()))


@pytest.mark.parametrize(
    ("cards", "arguments", "words"),
    [
        ((), ("--gpu-type", "t4"), "this machine has no GPU"),
        ((IDLE,), ("--gpus", 2), "needs 2 GPUs on each node, and 1 are visible"),
        ((A100.format(900), IDLE), ("--gpus", 1), "set CUDA_VISIBLE_DEVICES=1"),
        ((A100.format(900),), (), "--gpu-memory 900MiB"),
        ((T4,), ("--gpu-type", "a100-80gb", "--mixed-precision", "bf16"), "no bf16 hardware"),
        ((IDLE,), ("--optimizer", "adamw_torch_8bit"), "pip install torchao"),
        (
            (IDLE, IDLE),
            ("--strategy", "zero2", "--env", "CXX=absent++", "--deepspeed", "{optimizer: {type: AdamW}}"),
            "needs absent++",
        ),
    ],
)
def test_a_launch_that_would_fail_is_refused_and_writes_nothing(gpus, here, cards, arguments, words):
    gpus(*cards)
    assert words in refusal("run", *JOB, *arguments, EXAMPLE)
    assert list(here.iterdir()) == []


def test_too_little_host_memory_or_disk_is_refused_together(gpus, here, monkeypatch):
    gpus(IDLE)
    monkeypatch.setenv("SLURM_MEM_PER_NODE", "512")
    with pytest.raises(InputError, match=r"(?s)this job may use 0.5 GiB.*One save takes"):
        warnings(
            "--output_dir", "/dev", model="400b", mode="full", gpu_memory="64000GiB", host_memory="64000GiB"
        )


def test_a_small_dev_shm_draws_a_warning():
    job = {"model": "135m", "gpu_type": "cpu", "gpus": 8192, "nodes": 1}
    assert "--shm-size" in warnings("--dataloader_num_workers", "2", **job)
    assert "--shm-size" not in warnings(**job)


def test_a_port_in_use_is_refused(here):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        place = (
            "--nodes",
            2,
            "--node-rank",
            0,
            "--main-address",
            "127.0.0.1",
            "--main-port",
            taken.getsockname()[1],
        )
        assert "is in use" in refusal("run", *JOB, "--gpu-type", "cpu", *place, EXAMPLE)


@pytest.mark.parametrize(("status", "warned"), [("OK", False), ("CNS", True)])
def test_missing_peer_access_draws_a_warning(gpus, status, warned):
    gpus(IDLE, IDLE, peer_access=status)
    assert ("GPUs 0 and 1 have no peer-to-peer" in warnings(model="1b")) == warned


def test_the_assumed_variables_are_shown_and_never_replace_the_users(gpus, here, monkeypatch):
    gpus(*["NVIDIA GeForce RTX 4090, 24564, 24200, 8.9"] * 2)
    command = ("run", *JOB, "--strategy", "fsdp", "--offload", "optimizer,params", "--dry-run", EXAMPLE)
    own = {"PYTORCH_ALLOC_CONF": "max_split_size_mb:64", "NCCL_P2P_DISABLE": "0", "OMP_NUM_THREADS": "3"}
    ours = ("PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True", "NCCL_P2P_DISABLE=1", "OMP_NUM_THREADS=")
    monkeypatch.delenv("OMP_NUM_THREADS")
    line = cli(*command).stdout.splitlines()[-1]
    assert all(setting in line for setting in ours)
    for name, value in own.items():
        monkeypatch.setenv(name, value)
    line = cli(*command).stdout.splitlines()[-1]
    assert not any(setting in line for setting in ours)
    assert "PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:64" in line  # torch 2.9 ignores the newer name
    said = warnings(model="1b")
    assert "Your PYTORCH_ALLOC_CONF is kept" in said
    assert "Your NCCL_P2P_DISABLE is kept" in said


def test_a_user_who_turns_expandable_segments_off_is_not_told_to_turn_them_on(gpus, monkeypatch):
    gpus(IDLE)
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:False")
    assert "expandable_segments:True" not in warnings(model="1b")
    assert plan_json("--model", "1b")["job"]["headroom"] == 0.15


def test_loading_through_the_host_gets_threads_and_a_note(gpus, here, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    job = ("--model", "meta-llama/Llama-3.1-70B", "--mode", "qlora", "--gpus", 4, "--gpu-type", "rtx-4090")
    said = cli("run", *job, "--seq-len", 512, "--dry-run", EXAMPLE).output
    assert "OMP_NUM_THREADS=" in said
    assert "loading the quantised model through the host" in " ".join(said.split())


def test_trls_fused_loss_needs_a_compiler_and_pythons_headers(gpus, monkeypatch, tmp_path):
    gpus(IDLE)
    monkeypatch.setenv("CC", "absent-cc")
    monkeypatch.setattr("sysconfig.get_path", lambda _: str(tmp_path))
    with pytest.raises(InputError, match=r"(?s)needs absent-cc.*needs Python\.h"):
        warnings(model="1b", trainer="trl", versions={"trl": "1.20.0"})
    assert "Triton" not in warnings(model="1b")


def test_slurm_never_plans_for_the_login_node(gpus):
    gpus(IDLE, IDLE)
    job = ("--model", "8b", "--gpu-type", "a100-80gb")
    local, cluster = plan_json(*job)["job"], plan_json(*job, "--slurm")["job"]
    assert (local["gpus"], cluster["gpus"], cluster["host_memory"]) == (2, 1, None)
