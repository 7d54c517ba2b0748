"""Plans for a machine use what has been measured of its cards, and no other plan does."""

import json
from dataclasses import replace

import pytest

from ckptlaunch.estimate.rates import EFFICIENCY
from ckptlaunch.hardware import measurements
from ckptlaunch.hardware.measurements import Measurement, card_name, store_measurements
from ckptlaunch.hardware.visible_gpus import visible_devices
from tests.support.commands import GIB, cli, plan_json
from tests.support.launching import on_pretend_cards

JOB = ("--model", "8b", "--mode", "lora", "--strategy", "fsdp", "--micro-batch", 1, "--offload", "none")
JOB += ("--activation-checkpointing", "full", "--sync-each-batch", "false")
FROM_THE_TABLE = {"gpu_context": None, "gpu_tflops": None, "gpu_link": 350, "host_link": 45}
USUAL_CONTEXT = int(1.2 * GIB)


@pytest.fixture(autouse=True)
def _two_cards(here, monkeypatch):
    monkeypatch.setenv("CKPTLAUNCH_CACHE", str(here / "cache"))
    with on_pretend_cards(2, "h100"):
        yield


def measure(**of_the_second):
    devices = visible_devices()
    first = Measurement(
        day="2026-03-04",
        context=GIB // 2,
        context_with_peers=2 * GIB,
        tflops=400.0,
        host_link=20.0,
        gpu_link=90.0,
        peers=[card_name(device) for device in devices],
    )
    folder = store_measurements(devices, [first, replace(first, **of_the_second)])
    return folder / f"{card_name(devices[0])}.json"


def figures(plan):
    return {key: plan["job"][key] for key in FROM_THE_TABLE}


def said(*arguments):
    return " ".join(cli("plan", *arguments).output.split())


def test_the_worst_card_decides_and_the_plan_says_so():
    before = plan_json(*JOB)
    measure(tflops=300.0, host_link=25.0, context_with_peers=3 * GIB)
    after = plan_json(*JOB)
    assert figures(before) == FROM_THE_TABLE
    assert figures(after) == {"gpu_context": 3 * GIB, "gpu_tflops": 300, "gpu_link": 90, "host_link": 20}
    assert {after["sources"][key] for key in FROM_THE_TABLE} == {"this machine"}
    assert after["memory"]["required_bytes"] - before["memory"]["required_bytes"] == 3 * GIB - USUAL_CONTEXT
    assert "Measured on this machine by `ckptlaunch selftest` on 2026-03-04: gpu_context 3.0 GiB" in said(
        *JOB
    )


def test_a_card_at_its_usual_matrix_rate_is_as_fast_as_the_tables_and_a_slower_one_is_slower():
    def seconds(*flags):
        return plan_json(*JOB, *flags)["speed"]["step_seconds"]

    usual_tflops = 989 * EFFICIENCY["hopper"].matmul
    usual, at_half, at_a_quarter = (seconds("--gpu-tflops", usual_tflops / times) for times in (1, 2, 4))
    in_products = at_half - usual
    assert usual == pytest.approx(seconds())
    assert 0.3 * usual < in_products < usual
    assert at_a_quarter == pytest.approx(usual + 3 * in_products, rel=0.01)


def test_one_card_takes_its_own_figures_and_a_small_context_lowers_no_margin():
    before = plan_json(*JOB, "--gpus", 1)
    measure(tflops=300.0)
    after = plan_json(*JOB, "--gpus", 1)
    assert figures(after) == {"gpu_context": GIB // 2, "gpu_tflops": 400, "gpu_link": 350, "host_link": 20}
    assert after["memory"]["required_bytes"] == before["memory"]["required_bytes"]


def test_cards_that_were_not_measured_together_keep_the_tables_link():
    measure(peers=["another"])
    assert plan_json(*JOB)["job"]["gpu_link"] == 350


def test_a_stated_value_wins():
    measure()
    assert plan_json(*JOB, "--host-link", 7)["job"]["host_link"] == 7
    assert "host_link" not in said(*JOB, "--host-link", 7)


@pytest.mark.parametrize(
    "flags",
    [("--gpus", 4), ("--gpus", 2, "--nodes", 2), ("--gpu-type", "h200"), ("--slurm", "--gpu-type", "h100")],
)
def test_a_plan_for_another_machine_takes_none(flags):
    measure()
    assert figures(plan_json(*JOB, *flags)) == FROM_THE_TABLE


def test_other_cards_that_share_the_cache_take_none():
    measure()
    with on_pretend_cards(2, "t4"):
        assert plan_json(*JOB)["job"]["gpu_tflops"] is None


def test_a_stored_plan_keeps_its_figures_until_its_cards_change():
    unmeasured = plan_json(*JOB, "--out", "unmeasured")
    measure()
    measured = plan_json(*JOB, "--out", "measured")
    measure(tflops=100.0)
    for folder, then in (("unmeasured", unmeasured), ("measured", measured)):
        now = plan_json("--plan", folder)
        assert (figures(now), now["memory"], now["speed"]) == (figures(then), then["memory"], then["speed"])
    assert figures(plan_json("--plan", "measured", "--gpus", 8)) == FROM_THE_TABLE


def test_figures_from_another_torch_are_not_used(monkeypatch):
    measure()
    monkeypatch.setattr(measurements, "installed", lambda: {"torch": "9.0"})
    assert figures(plan_json(*JOB)) == FROM_THE_TABLE
    assert "not used, as they were measured with another torch" in said(*JOB)


def with_value(key, value):
    def damage(path):
        stored = json.loads(path.read_text())
        path.write_text(json.dumps(stored | {"measured": stored["measured"] | {key: value}}))

    return damage


def as_folder(path):
    path.unlink()
    path.mkdir()


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_text(path.read_text()[:-20]),
        lambda path: path.write_bytes(b"\xff\x00"),
        lambda path: path.write_text("[]"),
        lambda path: path.write_text('{"format": 1}'),
        as_folder,
        with_value("tflops", 0),
        with_value("tflops", float("nan")),
        with_value("host_link", "20"),
        with_value("context", 100 * GIB),
        with_value("peers", None),
        with_value("day", "yesterday"),
    ],
)
def test_a_damaged_file_is_named_and_not_used(damage):
    path = measure()
    damage(path)
    assert figures(plan_json(*JOB)) == FROM_THE_TABLE
    assert f"{path} is damaged" in said(*JOB)
