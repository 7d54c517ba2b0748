"""Which kernels a plan names, what it counts for them, and what its files tell the libraries."""

import os
import subprocess

import pytest

from ckptlaunch import Job, make_plan
from tests.support.commands import cli, plan_json, refusal
from tests.support.paths import EXAMPLE

MODEL = ("--model", "meta-llama/Llama-3.1-8B", "--mode", "lora", "--seq-len", 2048)
JOB = (*MODEL, "--gpu-type", "h100")


@pytest.fixture(autouse=True)
def _no_switches(monkeypatch):
    for name in (
        "USE_HUB_KERNELS",
        "DISABLE_KERNEL_MAPPING",
        "PYTORCH_CUDA_ALLOC_CONF",
        "PYTORCH_ALLOC_CONF",
    ):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("arguments", "kernels"),
    [
        (JOB, "hub"),
        ((*JOB, "--versions", "transformers=5.25.0"), "hub"),
        ((*JOB, "--versions", "transformers=5.24.0"), "none"),
        ((*MODEL, "--gpu-type", "cpu"), "none"),
        ((*JOB, "--env", "USE_HUB_KERNELS=no"), "none"),
        ((*JOB, "--env", "DISABLE_KERNEL_MAPPING=1"), "none"),
        ((*JOB, "--trainer", "transformers", "--loss", "fused"), "hub"),
        (
            (*JOB, "--trainer", "transformers", "--loss", "fused", "--versions", "transformers=4.48.1"),
            "liger",
        ),
        ((*JOB, "--trainer", "trl", "--loss", "fused", "--versions", "trl=1.0.0"), "liger"),
        ((*JOB, EXAMPLE, "--use_liger_kernel"), "liger"),
    ],
)
def test_the_plan_names_what_the_run_would_use(arguments, kernels):
    assert plan_json(*arguments)["job"]["kernels"] == kernels


def test_the_shells_switch_counts_and_is_given_as_the_reason(monkeypatch):
    assert "kernels hub transformers' default" in " ".join(cli("plan", *JOB).output.split())
    monkeypatch.setenv("USE_HUB_KERNELS", "0")
    assert "kernels none the environment turns" in " ".join(cli("plan", *JOB).output.split())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--gpu-type", "cpu"), "CPU ranks have no hub kernels"),
        (("--gpu-type", "h100", "--env", "USE_HUB_KERNELS=0"), "USE_HUB_KERNELS turns hub kernels off"),
        (
            ("--gpu-type", "h100", "--trainer", "trl", "--versions", "trl=1.0", "--loss", "fused"),
            "Use --kernels liger",
        ),
    ],
)
def test_hub_kernels_that_cannot_be_had_are_refused(arguments, words):
    assert words in refusal("plan", *MODEL, "--kernels", "hub", *arguments)


def saving(**keys):
    job = {"model": "meta-llama/Llama-3.1-8B", "mode": "lora", "gpu_type": "h100", "gpus": 2} | keys
    job = {"micro_batch": 1, "activation_checkpointing": "none", "strategy": "fsdp", "offload": "none"} | job
    plain, fused = (make_plan(Job(**job, kernels=kernels)).memory for kernels in ("none", "hub"))
    return plain.required_bytes - fused.required_bytes


def test_hub_kernels_lower_the_estimate():
    assert saving() > 0


@pytest.mark.parametrize(
    "keys",
    [
        {"offload": "optimizer,params"},
        {"trainer": "custom"},
        {"trust_remote_code": True},
        {"versions": {"transformers": "5.20.0"}},
        {"model": "google/gemma-2-9b"},
    ],
    ids=str,
)
def test_nothing_is_counted_on_where_the_norms_may_stay_plain(keys):
    assert saving(**keys) == 0


def exported(here, arguments, name, **variables):
    """A variable as launch.sh hands it to accelerate."""
    assert cli("plan", *JOB, *arguments, "--out", "plan").exit_code == 0
    (here / "accelerate").write_text(f'#!/bin/sh\nprintf %s "${name}"\n')
    (here / "accelerate").chmod(0o755)
    variables["PATH"] = f"{here}{os.pathsep}{os.defpath}"
    return subprocess.check_output(["plan/launch.sh", "train.py"], env=variables, text=True)


@pytest.mark.parametrize(
    ("arguments", "name", "value"),
    [
        ((), "USE_HUB_KERNELS", "1"),
        (("--kernels", "none"), "USE_HUB_KERNELS", "0"),
        (("--kernels", "liger"), "USE_HUB_KERNELS", "0"),
        (("--kernels", "none", "--attention", "flash"), "DISABLE_KERNEL_MAPPING", "1"),
        (("--kernels", "none", "--attention", "flash"), "USE_HUB_KERNELS", ""),
        ((), "PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True"),
        (("--env", "PYTORCH_ALLOC_CONF=backend:native"), "PYTORCH_CUDA_ALLOC_CONF", "backend:native"),
    ],
)
def test_launch_sh_agrees_with_the_plan(here, arguments, name, value):
    assert exported(here, arguments, name) == value


def test_launch_sh_keeps_the_allocator_options_of_the_shell(here):
    own = "expandable_segments:False"
    assert exported(here, (), "PYTORCH_CUDA_ALLOC_CONF", PYTORCH_ALLOC_CONF=own) == own
