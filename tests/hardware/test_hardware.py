"""The GPU table's names, and detection through a stand-in nvidia-smi and cgroup files."""

import csv
import json
import os

import pytest

from ckptlaunch.hardware import detect, visible_gpus
from ckptlaunch.hardware.gpu_names import find_gpu, lookup
from ckptlaunch.hardware.gpus import GPUS
from ckptlaunch.hardware.visible_gpus import Device
from tests.support.commands import GIB, cli, plan_json, refusal
from tests.support.paths import EXAMPLE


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
        ("Tesla V100-PCIE-32GB", "v100-32gb-pcie"),
        ("NVIDIA A800 80GB PCIe", "a800-80gb-pcie"),
        ("NVIDIA H800 PCIe", "h800-pcie"),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "rtx-pro-6000"),
        ("AMD Instinct MI300X VF", "mi300x"),
        ("NVIDIA GeForce RTX 4080 SUPER", "rtx-4080"),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", "rtx-4070-ti-super"),
        ("4090D", "rtx-4090-d"),
        ("4060ti", "rtx-4060-ti-8gb"),
        ("NVIDIA H20-3e", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA A100-SXM4-40GB MIG 3g.20gb", None),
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
    [warning] = [warning for warning in plan["warnings"] if "not in the GPU table" in warning]
    assert "rtx-4000-ada" in warning


def test_a_consumer_card_outside_the_table_gets_no_peer_to_peer():
    assert not find_gpu("NVIDIA GeForce RTX 3080 Ti", 12 * GIB).peer_to_peer
    assert find_gpu("NVIDIA RTX 5000 Ada Generation", 32 * GIB).peer_to_peer


def test_the_published_cards_are_in_the_table_and_no_larger_there(third_party_files):
    with (third_party_files / "measured" / "cards.tsv").open() as file:
        cards = list(csv.DictReader(file, delimiter="\t"))
    assert len(cards) >= 30
    for card in cards:
        gpu = GPUS[card["name"].split()[0]]
        capacity = float(card["capacity_gib"])
        assert 0.95 * capacity < gpu.gibibytes <= capacity, gpu.name
        assert gpu.half_tflops == pytest.approx(float(card["half_tflops"] or gpu.half_tflops), rel=0.01)
        assert gpu.memory_bandwidth == pytest.approx(float(card["bandwidth_gbs"]), rel=0.01)
        assert Device("0", "GPU-0", card["smi_name"], int(capacity * GIB), 0, 8).gpu_type == gpu.name


def test_unified_memory_counts_once():
    job = ("--model", "8b", "--mode", "lora", "--gpu-type")
    assert (
        plan_json(*job, "gb10")["memory"]["host_bytes"] > plan_json(*job, "gb10")["memory"]["required_bytes"]
    )
    too_large = ("--model", "14b", "--mode", "full", "--gpu-type")
    assert plan_json(*too_large, "h100")["job"]["offload"] != []
    assert json.loads(cli("plan", "--json", *too_large, "gb10").stdout)["fits"] is False


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """Installs a stand-in that runs these shell commands."""

    def install(commands):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{commands}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return install


@pytest.fixture
def four_cards(nvidia_smi, request):
    card = getattr(request, "param", "NVIDIA GeForce RTX 4090, 24564, 24000, 8.9")
    nvidia_smi("\n".join(f"echo '{n}, GPU-{n}abc, {card}'" for n in range(4)))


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


@pytest.mark.parametrize("four_cards", ["NVIDIA GeForce RTX 2070, 8192, 8000, 7.5"], indirect=True)
def test_an_old_card_outside_the_table_gets_no_bf16(four_cards):
    job = plan_json("--model", "1b")["job"]
    assert (job["dtype"], job["mixed_precision"]) == ("fp16", "fp16")


def test_a_plan_for_other_hardware_is_not_limited_by_this_host(four_cards):
    job = plan_json("--model", "1b", "--gpu-type", "h200")["job"]
    assert (job["gpus"], job["host_memory"]) == (1, None)
    assert "which has 4 × rtx-4090" in " ".join(
        cli("plan", "--model", "1b", "--gpu-type", "h200").output.split()
    )


@pytest.mark.parametrize("four_cards", ["NVIDIA A100 80GB PCIe, 81920, 81000, 8.0"], indirect=True)
@pytest.mark.parametrize(
    ("options", "planned"),
    [
        (("a100",), ("a100-80gb-pcie", 4)),
        (("a100-80gb",), ("a100-80gb-pcie", 4)),
        (("a100-40gb",), ("a100-40gb", 1)),
        (("A100-SXM4-80GB",), ("a100-80gb", 1)),
        (("a100-80gb", "--gpus", 64), ("a100-80gb", 64)),
    ],
)
def test_a_name_without_its_size_or_bus_means_this_machines_cards(four_cards, options, planned):
    job = plan_json("--model", "1b", "--gpu-type", *options)["job"]
    assert (job["gpu_type"], job["gpus"]) == planned


TRAINING = ("--model", "Qwen/Qwen3-8B", "--mode", "lora", "--seq-len", 64, "--dry-run", EXAMPLE)
IN_A_POD = (
    "echo '0, GPU-a, NVIDIA A100-SXM4-40GB, [Insufficient Permissions], [Insufficient Permissions], 8.0'"
)
SLICED = (
    """case $1 in *mig*) echo Enabled;; *) echo '0, GPU-a, NVIDIA A100-SXM4-40GB, 40960, 40000, 8.0';; esac"""
)


def test_a_failing_nvidia_smi_never_becomes_cpu_ranks(nvidia_smi, here):
    nvidia_smi("echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18")
    message = refusal("run", *TRAINING)
    assert "version mismatch" in message
    assert "--gpu-type cpu" in message
    on_cpu = ("--gpu-type", "cpu", "--host-memory", "128GiB")
    assert cli("run", *on_cpu, *TRAINING).exit_code == 0
    assert "version mismatch" in " ".join(cli("plan", "--model", "1b").output.split())
    assert plan_json("--model", "1b", "--gpu-type", "h200")["fits"]
    assert "version mismatch" in " ".join(cli("gpus").stdout.split())


@pytest.fixture
def torch_finds(monkeypatch):
    """Makes the child process that asks torch for its devices print this."""

    def install(listing):
        monkeypatch.setattr(visible_gpus, "_TORCH_QUERY", f"print({listing!r})")

    return install


@pytest.mark.parametrize("listing", [IN_A_POD, SLICED], ids=["in a pod", "on the host"])
def test_a_mig_slice_is_sized_by_torch_or_is_an_error(nvidia_smi, torch_finds, here, listing):
    nvidia_smi(listing)
    torch_finds("0,0,NVIDIA A100-SXM4-40GB MIG 3g.20gb,20096,20000,8")
    assert 18 * GIB < plan_json("--model", "1b")["job"]["gpu_memory"] < 20 * GIB
    torch_finds("")
    assert "MIG slice, and torch finds no GPU" in refusal("run", *TRAINING)


@pytest.mark.parametrize(("variable", "first"), [("HIP_VISIBLE_DEVICES", "2"), ("ROCR_VISIBLE_DEVICES", "0")])
def test_one_process_sees_one_amd_card(here, monkeypatch, variable, first):
    monkeypatch.setenv(variable, "2,3")
    said = cli("run", "--gpu-type", "mi300x", "--gpus", 1, *TRAINING).output
    assert f"HIP_VISIBLE_DEVICES={first} " in said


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
