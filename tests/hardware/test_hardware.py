"""The GPU table's names, and detection through a stand-in nvidia-smi and cgroup files."""

import os

import pytest

from ckptlaunch.hardware import detect
from ckptlaunch.hardware.gpus import GPUS, lookup
from tests.support.commands import GIB, cli, plan_json, refusal


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        ("NVIDIA A100-SXM4-80GB", "a100-80gb"),
        ("NVIDIA A100 80GB PCIe", "a100-80gb-pcie"),
        ("NVIDIA A100-PCIE-40GB", "a100-40gb-pcie"),
        ("NVIDIA H100 80GB HBM3", "h100-80gb"),
        ("NVIDIA H100 PCIe", "h100-80gb-pcie"),
        ("NVIDIA H100 NVL", "h100-nvl"),
        ("Tesla T4", "t4"),
        ("Tesla V100-SXM2-32GB", "v100-32gb"),
        ("NVIDIA GeForce RTX 4090", "rtx-4090"),
        ("NVIDIA RTX 6000 Ada Generation", "rtx-6000-ada"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtx-pro-6000"),
        ("NVIDIA GH200 480GB", "gh200"),
        ("NVIDIA A10G", "a10g"),
        ("AMD Instinct MI300X", "mi300x"),
        ("RTX4090", "rtx-4090"),
        ("a6000", "rtx-a6000"),
        ("A100 80 GB", "a100-80gb"),
        ("rtx-4090-48gb", None),
    ],
)
def test_cards_as_nvidia_smi_and_people_spell_them(spelling, name):
    assert getattr(lookup(spelling), "name", None) == name


def test_the_table():
    assert len(GPUS) >= 20
    assert all(lookup(name) is gpu for name, gpu in GPUS.items())
    assert "79.15" in cli("gpus").stdout


def test_a_card_outside_the_table_needs_its_memory():
    assert "Did you mean" in refusal("plan", "--model", "1b", "--gpu-type", "h10000")
    plan = plan_json("--model", "1b", "--gpu-type", "mystery", "--gpu-memory", "20GiB")
    assert plan["memory"]["capacity_bytes"] == 20 * GIB
    assert any("not in the GPU table" in warning for warning in plan["warnings"])


@pytest.fixture
def four_cards(tmp_path, monkeypatch, request):
    card = getattr(request, "param", "NVIDIA GeForce RTX 4090, 24564, 24000, 8.9")
    lines = "".join(f"{n}, GPU-{n}abc, {card}\\n" for n in range(4))
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{lines}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.parametrize(
    ("visible", "count"), [(None, 4), ("1,3", 2), ("GPU-2a", 1), ("0,9,1", 1), ("", 0), ("-1", 0)]
)
def test_this_machine_honours_cuda_visible_devices(four_cards, monkeypatch, visible, count):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    plan = plan_json("--model", "1b")
    expected = (count, "rtx-4090", "this machine") if count else (1, "a100-80gb", "default")
    assert (plan["job"]["gpus"], plan["job"]["gpu_type"], plan["sources"]["gpu_type"]) == expected
    assert (plan["job"]["host_memory"] is not None) == bool(count)


def test_the_jobs_own_cuda_visible_devices_counts(four_cards):
    assert plan_json("--model", "1b", "--env", "CUDA_VISIBLE_DEVICES=0,1")["job"]["gpus"] == 2


@pytest.mark.parametrize("four_cards", ["NVIDIA GeForce RTX 2080 Ti, 11264, 11000, 7.5"], indirect=True)
def test_an_old_card_outside_the_table_gets_no_bf16(four_cards):
    job = plan_json("--model", "1b")["job"]
    assert (job["dtype"], job["mixed_precision"]) == ("fp16", "fp16")


def test_a_plan_for_other_hardware_is_not_limited_by_this_host(four_cards):
    job = plan_json("--model", "1b", "--gpu-type", "h200")["job"]
    assert (job["gpus"], job["host_memory"]) == (1, None)


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/job/step", {"job/memory.max": GIB, "job/step/memory.max": "max"}),
        ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": GIB}),
    ],
)
def test_a_container_limits_host_memory(tmp_path, membership, limits):
    for name, text in {
        "proc/self/cgroup": membership,
        **{f"sys/fs/cgroup/{n}": v for n, v in limits.items()},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert detect.host_memory(tmp_path) == GIB
