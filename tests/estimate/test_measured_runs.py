"""Accuracy against published GPU runs cannot slip unnoticed."""

from statistics import median

import accuracy
import pytest
import speed_fit

from ckptlaunch.estimate import rates
from tests.support.paths import ROOT


@pytest.fixture(scope="module")
def rows():
    return accuracy.score()


@pytest.fixture(scope="module")
def recent():
    return accuracy.score([accuracy.RECENT])


def median_errors(rows):
    return {name: median(map(abs, errors)) for name, errors in accuracy.errors_of_all_grades(rows).items()}


def test_the_recent_runs_as_their_rows_stand(recent):
    errors = median_errors(recent)
    assert errors["memory"] <= 0.055  # over half of these rows name a loss that was not the one run
    assert errors["speed"] <= 0.15
    assert errors["MoE speed"] <= 0.25


def test_the_recent_runs_with_what_else_is_known_of_them():
    rows, left_out = accuracy.score_each([accuracy.RECENT], amended=True)
    assert left_out == []
    assert median_errors(rows)["memory"] <= 0.03
    assert accuracy.verdict_counts(rows, "oom")["fits"] == 0


@pytest.mark.slow
def test_the_speed_models_numbers_are_those_of_the_fit(monkeypatch):
    monkeypatch.setattr(rates, "EFFICIENCY", dict(rates.EFFICIENCY))  # the fit changes these as it goes
    for name in ("GROUPED_SHARE", "OVERLAP_WITH_EXPERTS"):
        monkeypatch.setattr(speed_fit.home_of(name), name, speed_fit.in_use(name))
    in_use = {name: speed_fit.in_use(name) for name in speed_fit.START}
    assert speed_fit.fit(speed_fit.timed_runs()) == pytest.approx(in_use, abs=0.03)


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


def test_the_verdicts_hold_their_bands(rows, recent):
    rows = rows + recent
    assert len(rows) == 300
    approved = [
        row.run["id"] for row in rows if row.run["outcome"] == "oom" and row.plan["verdict"] == "fits"
    ]
    assert approved == ["trlissue-grpo-4b"]  # its row leaves out that it ran on an older TRL
    completed = accuracy.verdict_counts(rows, "ok")
    assert completed["no"] <= 0.05 * completed.total()
    assert completed["fits"] >= 0.70 * completed.total()


def test_the_readme_has_the_tables_that_the_benchmark_prints(rows, recent):
    tables = accuracy.readme_tables(rows, recent)
    assert tables in (ROOT / "README.md").read_text(), f"Put these in README.md:\n{tables}"


def test_speed_on_the_a100(rows):
    timed = [
        r for r in rows if r.tight and r.speed_error is not None and r.run["job"]["gpu_type"] == "a100-80gb"
    ]
    right, total = accuracy.pairs_in_order(timed)
    assert median(abs(row.speed_error) for row in timed) <= 0.15
    assert right >= 0.9 * total > 0
