"""What `selftest` chooses to run, how it compares, and what it refuses. Nothing here launches."""

import json
import math
from itertools import product

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from ckptlaunch.hardware.measurements import Measurement
from ckptlaunch.job.strategies import STRATEGIES, Backend
from ckptlaunch.libraries import versions
from ckptlaunch.selftest import memory_survey
from ckptlaunch.selftest.likeness import Trained, compare
from ckptlaunch.selftest.results import CheckFailedError, Row
from ckptlaunch.selftest.row_file import add_rows
from ckptlaunch.selftest.subject import find_subject
from ckptlaunch.selftest.tiny_weights import saved_update, write_model
from ckptlaunch.selftest.trials import choose_trials
from ckptlaunch.selftest.workshop import Workshop
from tests.support.commands import refusal
from tests.support.launching import on_pretend_cards

MODES = ("full", "lora", "qlora")


@pytest.fixture
def without(monkeypatch):
    def uninstall(*libraries):
        left = {name: version for name, version in versions.installed().items() if name not in libraries}
        monkeypatch.setattr(versions, "installed", lambda: left)

    return uninstall


@pytest.mark.parametrize("ranks", [1, 2, 8])
def test_every_strategy_is_tried_or_named_and_each_family_has_each_mode_and_offload(ranks):
    trials, not_checked = choose_trials(ranks)
    tried = {trial.strategy.name for trial in trials}
    assert sorted([*tried, *(name for name, _ in not_checked)]) == sorted(STRATEGIES)
    families = (None, *Backend)
    assert {(trial.strategy.backend, trial.mode) for trial in trials} == set(product(families, MODES))
    offloads = {
        (trial.strategy.backend, name) for trial in trials for name in trial.offload.names or ["none"]
    }
    assert offloads == {
        *product(families, ("none", "activations")),
        *product(Backend, ("optimizer", "params")),
    }
    assert len({trial.name for trial in trials}) == len(trials)
    assert sum(trial.resumes_in_new_launch for trial in trials) == 1


def test_missing_libraries_are_named_and_the_rest_is_still_covered(without):
    without("deepspeed", "trl", "bitsandbytes")
    trials, not_checked = choose_trials(1)
    assert [trial.name for trial in trials] == [
        "single-full",
        "single-lora+activations",
        "fsdp-full",
        "fsdp-lora+activations+optimizer+params",
        "long-fsdp-lora",
    ]
    reasons = dict(not_checked)
    for name, library in (("qlora", "bitsandbytes"), ("zero3", "deepspeed"), ("trl", "trl")):
        assert f"pip install {library}" in reasons[name]


def test_with_full_training_alone_the_offloads_are_still_tried(without):
    without("peft", "deepspeed", "trl")
    assert [trial.offload.names for trial in choose_trials(1)[0] if trial.strategy.uses_fsdp] == [
        (),
        ("activations", "optimizer", "params"),
        (),
    ]


def test_it_needs_transformers(without):
    without("transformers")
    assert "pip install transformers" in refusal("selftest")


def test_bad_flags_are_refused_before_any_work(here):
    assert "They are ddp-full, " in refusal("selftest", "--gpu-type", "cpu", "--only", "memory")
    assert "Make it" in refusal("selftest", "--rows", here / "absent" / "rows.jsonl")
    assert "something other than measured runs" in refusal("selftest", "--rows", here)
    (here / "train.jsonl").write_text('{"text": "mine"}\n')
    assert "something other than measured runs" in refusal("selftest", "--rows", "train.jsonl")
    with on_pretend_cards(2):
        assert "this machine shows 2" in refusal("selftest", "--gpus", 3)


def test_rows_are_added_to_the_earlier_ones(here):
    for name in ("first", "second"):
        add_rows(here / "rows.jsonl", [Row(name, {"gpus": 1, "gpu_type": "t4"}, "ok", 5, 6)])
    rows = [json.loads(line) for line in (here / "rows.jsonl").read_text().splitlines()]
    assert [(row["id"], row["peak_allocated_bytes"]) for row in rows] == [
        ("1xt4-first", 6),
        ("1xt4-second", 6),
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_first_weights_are_exact_in_each_dtype_and_a_change_is_read_back(here, dtype):
    write_model(here / "model")
    weights = {
        name: weight.to(dtype) for name, weight in load_file(here / "model" / "model.safetensors").items()
    }
    weights["model.norm.weight"][3] = -0.5
    save_file(weights, here / "model.safetensors")
    update = saved_update(here, has_adapters=False)
    assert update["model.norm.weight"][3] == -1.5
    assert sum(np.count_nonzero(change) for change in update.values()) == 1


def test_a_save_that_is_cut_short_or_holds_one_ranks_shard_fails(here):
    write_model(here / "model")
    path = here / "model" / "model.safetensors"
    weights = load_file(path)
    save_file(weights | {"lm_head.weight": weights["lm_head.weight"][:128]}, here / "model.safetensors")
    with pytest.raises(CheckFailedError, match=r"lm_head.weight has the shape \(128, 128\)"):
        saved_update(here, has_adapters=False)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(CheckFailedError, match="missing or damaged"):
        saved_update(here / "model", has_adapters=False)


REFERENCE = Trained([5.0] * 6, [1.0] * 6, {"weight": np.array([3.0, 4.0])})


def test_the_distance_is_a_share_of_the_update_and_16_bits_may_differ_more():
    trial = REFERENCE._replace(update={"weight": np.array([3.0, 4.1])})
    assert "0.02 of their update" in compare(trial, REFERENCE, "bf16")
    with pytest.raises(CheckFailedError, match=r"by 0\.02 of their update"):
        compare(trial, REFERENCE, "no")


@pytest.mark.parametrize(
    "change",
    [
        {"losses": [math.nan] * 6},
        {"gradient_norms": [math.nan] * 6},
        {"gradient_norms": [math.inf] * 6},
        {"update": {"weight": np.array([math.nan, 4.0])}},
        {"update": {"weight": np.zeros(2)}},
    ],
)
def test_two_runs_that_are_broken_alike_do_not_pass(change):
    with pytest.raises(CheckFailedError):
        compare(REFERENCE._replace(**change), REFERENCE._replace(**change), "bf16")


def surveyed(here, card, tflops, seconds):
    measured = Measurement(
        day="", context=0, context_with_peers=0, tflops=tflops, host_link=1, gpu_link=None, peers=[]
    )
    with on_pretend_cards(1, card):
        workshop = Workshop(here, find_subject(None, on_cpu=False), timeout=1)
        return list(memory_survey.survey_plans(workshop, measured, seconds))


def test_a_large_card_with_time_surveys_every_job(here):
    assert surveyed(here, "h100", tflops=650, seconds=420) == ["tiny-full", *memory_survey.JOBS]


def test_a_small_card_surveys_what_fits_and_is_quick(here, without):
    without("bitsandbytes")
    names = surveyed(here, "t4", tflops=25, seconds=40)
    assert {"pythia-160m-full", "llama-1b-lora"} < set(names)
    assert {"llama-1b-qlora", "phi-3-mini-lora", "llama-8b-lora"}.isdisjoint(names)


def test_a_very_slow_device_surveys_only_the_tiny_model(here):
    assert surveyed(here, "h100", tflops=0.1, seconds=40) == ["tiny-full"]
