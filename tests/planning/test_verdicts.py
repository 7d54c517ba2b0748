"""The bands of the verdict, the headroom that the search keeps, and how each command says them."""

from dataclasses import replace

import pytest

from ckptlaunch import Job, make_plan
from ckptlaunch.cli.report import show_plan
from ckptlaunch.cli.screen import Screen
from tests.support.commands import cli, plan_json, refusal

OPEN = {"model": "1b", "gpu_type": "a100-80gb", "global_batch": 4}
PINNED = OPEN | {
    "strategy": "single",
    "micro_batch": 2,
    "activation_checkpointing": "none",
    "offload": "none",
}


def flags(job):
    return [word for key, value in job.items() for word in (f"--{key}", value)]


def filling(share, job=PINNED):
    """The job on a card of which it requires this share."""
    return job | {"gpu_memory": int(make_plan(Job(**job)).memory.required_bytes / share)}


@pytest.mark.parametrize(
    ("share", "verdict", "fits", "headline"),
    [
        (0.949, "fits", True, "Fits: "),
        (0.951, "tight", True, "Tight: "),
        (0.999, "tight", True, "Tight: "),
        (1.001, "tight", False, "Tight: "),
        (1.08, "tight", False, "Tight: "),
        (1.10, "no", False, "Does not fit: "),
    ],
)
def test_the_bands_on_the_card(share, verdict, fits, headline):
    words = flags(filling(share))
    plan = plan_json(*words)
    assert (plan["verdict"], plan["fits"], plan["not_understood"]) == (verdict, fits, [])
    assert bool(plan["suggestions"]) == (verdict != "fits")
    result = cli("plan", *words)
    assert result.stdout.startswith(headline)
    assert result.exit_code == (0 if fits else 1)
    assert ("would give it room" in result.stdout) == (verdict == "tight")


@pytest.mark.parametrize(("share", "verdict"), [(0.949, "fits"), (0.99, "tight"), (1.001, "no")])
def test_the_bands_on_the_host(share, verdict):
    job = PINNED | {"host_memory": int(make_plan(Job(**PINNED)).memory.host_bytes / share)}
    plan = make_plan(Job(**job))
    assert plan.verdict == verdict
    assert ("of host memory" in cli("plan", *flags(job)).stdout.splitlines()[0]) == (verdict != "fits")
    assert any("host_memory" in each.change for each in plan.suggestions) == (verdict != "fits")
    assert all(make_plan(Job(**job | each.change)).verdict == "fits" for each in plan.suggestions)


@pytest.mark.parametrize("headroom", [0, 0.05, 0.3])
def test_the_search_leaves_the_headroom_and_no_more(headroom):
    plan = make_plan(Job(model="8b", gpu_type="a100-80gb", seq_len=8192, headroom=headroom))
    assert plan.verdict == "fits"
    assert 0.94 - headroom < plan.memory.required_bytes / plan.memory.capacity_bytes <= 1 - headroom


def test_a_full_host_is_no_reason_to_fill_the_card():
    job = filling(0.99, OPEN)
    plan = make_plan(Job(**job, host_memory=make_plan(Job(**job)).memory.host_bytes + 1))
    assert (plan.verdict, plan.memory.has_room_on_gpu) == ("tight", True)


@pytest.mark.parametrize("headroom", ["1", "-0.1", "5%", "lots"])
def test_a_headroom_that_is_no_share_is_refused(headroom):
    assert "headroom: expected a number from 0 up to 1" in refusal(
        "plan", *flags(OPEN), f"--headroom={headroom}"
    )


@pytest.mark.parametrize("share", [0.5, 0.99, 2])
def test_what_is_not_understood_makes_any_estimate_unknown(share, capsys):
    plan = replace(make_plan(Job(**filling(share))), not_understood=("--new_flag", "OwnTrainer"))
    assert (plan.to_dict()["verdict"], plan.fits) == ("unknown", share < 1)
    show_plan(Screen(), plan)
    shown = capsys.readouterr().out
    assert shown.startswith("Unknown: --new_flag, OwnTrainer are not understood.")
    assert "Fits" not in shown


def test_compare_and_check_call_a_tight_setup_tight(here):
    job = filling(0.97)
    assert "tight: single b2" in cli("compare", "--mode", "lora", *flags(job)).stdout
    assert cli("plan", *flags(job), "--out", "configs").exit_code == 0
    machine = {key: job[key] for key in ("model", "gpu_type", "gpu_memory")}
    files = ("configs/accelerate.yaml", "configs/training_args.yaml")
    shown = cli(
        "check", *flags(machine), "--trainer", "transformers", "--mode", "lora", "--seq-len", 2048, *files
    ).stdout
    assert "Tight: " in shown
    assert "would choose this setup, which leaves headroom" in shown


def test_a_teachers_gathered_weights_do_not_grow_with_the_evaluation_batch():
    job = PINNED | {"teacher": "70b", "strategy": "zero3", "gpus": 4, "micro_batch": 1, "seq_len": 16}
    one, two = (make_plan(Job(**job, eval_batch=size, padded=True)).memory for size in (1, 2))
    assert 0 < two.phases["evaluation"] - one.phases["evaluation"] < 2**27
