"""`selftest` passes on CPU ranks and on pretend cards, and names the check in which a fault has been planted."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import accuracy
import pytest
import torch

from ckptlaunch.common.signals import handling_signals
from ckptlaunch.estimate.margin import blas_workspace
from ckptlaunch.hardware.gpus import GPUS
from ckptlaunch.selftest import memory_survey
from ckptlaunch.selftest.tiny_weights import write_model
from tests.support.commands import GIB, cli, plan_json
from tests.support.launching import launch_environment, on_pretend_cards, running_in, wait_for
from tests.support.paths import SUPPORT

pytestmark = pytest.mark.slow

COMMAND = (sys.executable, "-m", "ckptlaunch", "selftest")
ON_CPU = ("--gpu-type", "cpu")
CHECKS_OF_CARDS = ["cards-matrix-products", "cards-host-copies", "cards-collectives"]
TRIALS = [
    "ddp-full",
    "single-lora+activations",
    "ddp-qlora",
    "fsdp-full",
    "fsdp-grad-op-lora+activations+optimizer+params",
    "fsdp-qlora+optimizer+params",
    "zero1-full",
    "zero2-lora+activations+optimizer",
    "zero3-qlora+optimizer+params",
    "long-fsdp-lora",
    "trl-single-full",
]


@pytest.fixture(autouse=True)
def scratch(here, monkeypatch):
    """Where the command keeps its scratch folder. Nothing that it measures outlives the test."""
    (here / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(here / "scratch"))
    monkeypatch.setenv("CKPTLAUNCH_CACHE", str(here / "cache"))
    return here / "scratch"


@pytest.fixture
def plant(monkeypatch):
    def plant(fault, check):
        monkeypatch.setenv("PYTHONPATH", str(SUPPORT / "faulty_site"), prepend=os.pathsep)
        monkeypatch.setenv("PLANTED_FAULT", fault)
        monkeypatch.setenv("FAULTY_CHECK", check)

    return plant


class Selftest:
    def __init__(self, *flags, exit_code):
        command = [*COMMAND, "--json", *map(str, flags)]
        done = subprocess.run(command, env=launch_environment(), capture_output=True, text=True)
        print(done.stderr)
        assert done.returncode == exit_code, done.stderr
        self.said = " ".join(done.stderr.split())
        self.result = json.loads(done.stdout)
        self.measured = self.result["measured"]
        self.passed = [check["name"] for check in self.result["checks"] if check["passed"]]
        self.failed = {
            check["name"]: check["detail"] for check in self.result["checks"] if not check["passed"]
        }


def left_in(scratch):
    return list(scratch.glob("ckptlaunch-selftest-*"))


def test_it_passes_on_cpu_ranks_and_leaves_nothing(here, scratch):
    test = Selftest(*ON_CPU, "--rows", "rows.jsonl", exit_code=0)
    assert test.result["format"] == 1
    assert test.passed == TRIALS
    assert [each["name"] for each in test.result["not_checked"]] == ["fsdp-hybrid", "cards", "memory"]
    assert (test.measured["cards"], test.measured["memory"]) == ([], [])
    assert not left_in(scratch) and not (here / "cache").exists()
    assert [row.run["id"].partition("-")[2] for row in accuracy.score(["rows.jsonl"])] == TRIALS


def test_it_passes_on_pretend_cards_and_its_rows_are_scored():
    with on_pretend_cards(2, "h100"):
        test = Selftest("--rows", "rows.jsonl", "--measure-for", 1, exit_code=0)
    assert test.passed == [*CHECKS_OF_CARDS, *TRIALS, "memory"]
    memory = test.measured["memory"]
    assert [each["name"] for each in memory] == [*TRIALS, "tiny-full"]
    assert "Peak memory, MiB Predicted Measured Error" in test.said
    # The rows are planned again on a machine without these cards, and without the model's folder.
    errors = [each["predicted_bytes"] / each["measured_bytes"] - 1 for each in memory]
    assert [row.memory_error for row in accuracy.score(["rows.jsonl"])] == pytest.approx(errors)


def test_it_passes_on_one_card_without_bf16():
    with on_pretend_cards(1, "t4"):
        test = Selftest("--measure-for", 1, exit_code=0)
    assert "1 × t4 in fp16" in test.said
    assert {"single-qlora", "fsdp-full", "zero2-full", "trl-single-full", "memory"} < set(test.passed)
    assert test.measured["cards"][0]["gpu_link"] is None


def test_the_survey_runs_each_kind_of_job(here, monkeypatch):
    """With the tiny model for each real one. The pretend card has no cuBLAS workspace, and wider dropout masks."""
    write_model(here / "model")
    shrunk = {"model": str(here / "model"), "seq_len": 64, "lora_dropout": 0}
    jobs = {name: keys | shrunk for name, keys in memory_survey.JOBS.items()}
    for keys in jobs.values():
        if isinstance(keys.get("activation_checkpointing"), int):
            keys["activation_checkpointing"] = 2
    monkeypatch.setattr(memory_survey, "JOBS", jobs)
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    with on_pretend_cards(1, "h100"):
        result = cli("selftest", "--only", "memory", "--measure-for", 600, "--json")
    print(result.stderr)
    assert result.exit_code == 0
    memory = json.loads(result.stdout)["measured"]["memory"]
    assert [each["name"] for each in memory] == ["tiny-full", *jobs]
    workspace = blas_workspace(GPUS["h100-80gb"])
    for each in memory:
        assert each["measured_bytes"] == pytest.approx(each["predicted_bytes"] - workspace, rel=0.15), each


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_it_passes_on_this_gpu_and_the_estimate_matches():
    Selftest("--rows", "rows.jsonl", exit_code=0)
    errors = [row.memory_error for row in accuracy.score(["rows.jsonl"]) if row.tight]
    assert errors and max(map(abs, errors)) < 0.05


def test_cards_are_measured_rightly_and_later_plans_use_the_figures(plant):
    plant("cards_have_known_figures", "cards")
    with on_pretend_cards(2, "h100"):
        test = Selftest("--only", "cards", exit_code=0)
        job = plan_json("--model", "8b")["job"]
        assert "Measured on this machine" in cli("plan", "--model", "8b").output
    rates = {"tflops": 0.002, "host_link": 0.03, "gpu_link": 0.04}
    contexts = {"context_bytes": GIB // 2, "context_with_peers_bytes": 2 * GIB}
    assert test.measured["cards"] == [{"number": number, **rates, **contexts} for number in "01"]
    assert [job[key] for key in ("gpu_tflops", "host_link", "gpu_link", "gpu_context")] == [
        *rates.values(),
        2 * GIB,
    ]


@pytest.mark.parametrize(
    ("fault", "check", "detail"),
    [
        ("gradients_are_not_shared", "ddp-full", "At step 1, before the checkpoint, the gradient norm is"),
        ("moments_are_not_resumed", "ddp-full", "At step 5, after resuming"),
        ("checkpoint_is_ignored", "fsdp-full", "It resumed at step 1, not at step 4."),
        ("saved_adapter_is_empty", "single-lora+activations", "The saved weights differ"),
        ("rank_crashes", "zero1-full", "a planted crash"),
    ],
)
def test_a_fault_on_cpu_ranks_fails_its_own_check_and_no_other(plant, fault, check, detail):
    plant(fault, check)
    test = Selftest(*ON_CPU, "--only", check, "--only", "trl", exit_code=1)
    assert (list(test.failed), test.passed) == ([check], ["trl-single-full"])
    assert detail in test.failed[check]
    assert f"FAILED {check}" in test.said
    assert "accelerate launch" in Path(test.result["logs"], check, "output.txt").read_text()


@pytest.mark.parametrize(
    ("fault", "check", "detail"),
    [
        ("gradients_are_not_shared", "ddp-full", "before the checkpoint"),
        ("moments_are_not_resumed", "ddp-full", "after resuming"),
        ("state_is_not_offloaded", "fsdp-qlora+optimizer+params", "ran its optimizer on the card"),
        ("memory_leaks", "memory", "tiny-full took"),
    ],
)
def test_a_fault_on_pretend_cards_shows_through_bf16(plant, fault, check, detail):
    plant(fault, check)
    with on_pretend_cards(2, "h100"):
        test = Selftest("--only", check, "--measure-for", 1, exit_code=1)
    assert list(test.failed) == [check]
    assert detail in test.failed[check]


def test_cards_that_sum_wrongly_are_neither_stored_nor_trained_on(plant, here):
    plant("second_card_sums_wrongly", "cards")
    with on_pretend_cards(2, "h100"):
        test = Selftest(exit_code=1)
    assert (list(test.failed), test.passed) == (CHECKS_OF_CARDS[2:], CHECKS_OF_CARDS[:2])
    assert not (here / "cache").exists()


def test_a_launch_that_hangs_is_ended_and_fails(plant):
    plant("rank_hangs", "ddp-full")
    test = Selftest(*ON_CPU, "--only", "ddp-full", "--timeout", 20, exit_code=1)
    assert "had not finished after 20 s" in test.failed["ddp-full"]
    wait_for(lambda: not running_in(Path(test.result["logs"], "ddp-full")), seconds=30)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_every_launch_and_removes_the_scratch_folder(plant, scratch, number):
    plant("rank_hangs", "ddp-full")
    # A shell's background job ignores SIGINT, and its children would inherit that.
    with handling_signals((signal.SIGINT,), sys.exit):
        process = subprocess.Popen([*COMMAND, *ON_CPU, "--only", "ddp-full"], env=launch_environment())
    try:
        wait_for(lambda: len(list(scratch.glob("*/ddp-full/hanging-*"))) == 2)
        ranks = running_in(left_in(scratch)[0] / "ddp-full")
        process.send_signal(number)
        assert process.wait(60) == 128 + number
    finally:
        process.kill()
    assert ranks and not any(rank.is_running() for rank in ranks)
    assert not left_in(scratch)
