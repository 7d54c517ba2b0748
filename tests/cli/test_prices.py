"""`price`, and the fastest and the cheapest way to finish."""

import json

import pytest

from tests.support.commands import cli, plan_json, refusal

JOB = ("--model", "1b", "--mode", "lora", "--seq-len", 1024)
CARDS = ("--gpu-type", "a100-80gb,h100")


def compared(*flags):
    return json.loads(cli("compare", "--json", *flags).stdout)


def marked(plans, mark):
    return [(plan["job"]["gpu_type"], plan["job"]["gpus"]) for plan in plans if plan[mark]]


def test_the_cost_is_the_gpu_hours_at_the_price():
    job = (*JOB, "--gpus", 4, "--gpu-type", "h100")
    speed = plan_json(*job, "--tokens", "2B", "--price", 2.5)["speed"]
    assert speed["cost"] == pytest.approx(2e9 / speed["tokens_per_second_per_gpu"] / 3600 * 2.5)
    assert plan_json(*job, "--price", 2.5)["speed"]["cost"] is None
    assert plan_json(*job, "--tokens", "2B")["speed"]["cost"] is None


@pytest.mark.parametrize(("prices", "cheapest"), [("1,9", "a100-80gb"), ("2,2", "h100")])
def test_compare_marks_the_fastest_and_the_cheapest(prices, cheapest):
    plans = compared(*JOB, *CARDS, "--gpus", "1,4", "--tokens", "1B", "--price", prices)
    assert marked(plans, "fastest") == [("h100-80gb", 4)]
    [least] = [plan for plan in plans if plan["cheapest"]]
    assert least["job"]["gpu_type"].startswith(cheapest)
    assert least["speed"]["cost"] == min(plan["speed"]["cost"] for plan in plans)


def test_what_does_not_fit_is_never_marked():
    job = (
        "--model",
        "8b",
        "--mode",
        "lora",
        "--gpu-type",
        "t4,h100",
        "--offload",
        "none",
        "--price",
        "0.001,9",
    )
    plans = compared(*job)
    assert [plan["fits"] for plan in plans] == [False, True]
    assert marked(plans, "cheapest") == [("h100-80gb", 1)]
    assert "fastest and cheapest" in cli("compare", *job).stdout


def test_each_card_needs_a_price_of_its_own(here):
    assert "one price for each --gpu-type" in refusal("compare", *JOB, *CARDS, "--price", 2)
    assert "with a point" in refusal("compare", *JOB, "--price", "2,50")
    (here / "ckptlaunch.yaml").write_text("price: 2\n")
    assert "one price for several cards" in refusal("compare", *JOB, *CARDS)


def test_a_price_does_not_follow_a_plan_to_another_card(here):
    cli("plan", *JOB, "--gpu-type", "h100", "--price", 3, "--out", "plan")
    assert plan_json("--plan", "plan")["job"]["price"] == 3
    assert plan_json("--plan", "plan", "--gpu-type", "a100-80gb")["job"]["price"] is None
