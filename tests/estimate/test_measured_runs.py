"""Accuracy against published GPU runs cannot slip unnoticed."""

from statistics import median

import accuracy
import pytest


@pytest.fixture(scope="module")
def rows():
    return accuracy.score()


def test_peak_memory_of_the_tight_runs(rows):
    errors = [abs(row.memory_error) for row in rows if row.tight and row.memory_error is not None]
    assert len(errors) == 140
    assert median(errors) <= 0.01
    assert max(errors) <= 0.05


def test_no_run_that_ran_out_of_memory_is_said_to_fit(rows):
    verdicts = {row.run["id"]: row.plan["fits"] for row in rows if row.run["outcome"] == "oom"}
    assert len(verdicts) == 25
    assert [name for name, fits in verdicts.items() if fits] == []


def test_most_completed_runs_are_said_to_fit(rows):
    verdicts = [row.plan["fits"] for row in rows if row.run["outcome"] == "ok"]
    assert sum(verdicts) >= 0.9 * len(verdicts) > 0


def test_the_verdicts_hold_their_bands():
    rows, left_out = accuracy.score_each([accuracy.MEASURED, accuracy.RECENT])
    assert len(rows) + len(left_out) == 300
    assert len(left_out) <= 39  # they need job keys, models or precisions that a job cannot yet have
    failed, completed = accuracy.verdict_counts(rows, "oom"), accuracy.verdict_counts(rows, "ok")
    assert failed["fits"] == 0 < failed.total()
    assert completed["no"] <= 0.05 * completed.total()
    assert completed["fits"] >= 0.70 * completed.total()


def test_speed_on_the_a100(rows):
    timed = [
        r for r in rows if r.tight and r.speed_error is not None and r.run["job"]["gpu_type"] == "a100-80gb"
    ]
    right, total = accuracy.pairs_in_order(timed)
    assert median(abs(row.speed_error) for row in timed) <= 0.15
    assert right >= 0.9 * total > 0
