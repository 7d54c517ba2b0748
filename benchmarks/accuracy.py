"""Score the estimator against measured GPU runs.

    python benchmarks/accuracy.py [FILE...] [--details] [--rows] [--plot docs/accuracy.png]

By itself it prints the README's tables, in Markdown, for the runs of `measured.jsonl` and `recent.jsonl`. `--details`
breaks them down by strategy, mode and card. A FILE is scored in their place, and always in detail. It holds one run on
each line, as the file of `ckptlaunch selftest --rows` does, or it is a run's record.json.
"""

import argparse
import json
import os
import tempfile
from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from statistics import median

from ckptlaunch import InputError, Job, make_plan
from ckptlaunch.common.cache import CACHE_VARIABLE
from ckptlaunch.common.units import GIB
from ckptlaunch.job.schema import KEYS
from ckptlaunch.models.shape import ModelShape

MEASURED = Path(__file__).with_name("measured.jsonl")
RECENT = Path(__file__).with_name("recent.jsonl")
VERDICTS = ("fits", "tight", "no", "unknown")
SLOW_BY_DESIGN = ("ult",)  # its runs ask for deterministic algorithms, which a job cannot say
# What is known of a source's script, and was not put in its rows. The recent runs are scored without and with it.
KNOWN_OF_SOURCE = {
    "idris": {"loss": "half", "uses_accelerate": False},  # it calls `fully_shard` itself
    "ult": {"loss": "half"},
}
KNOWN_OF_RUN = {
    "trlissue-grpo-4b": {"versions": {"trl": "0.17.0", "transformers": "4.51.3"}}
}  # by the report's date


@dataclass
class Scored:
    run: dict
    plan: dict
    shape: ModelShape

    @property
    def tight(self):
        return self.run.get("grade", "tight") == "tight"

    @property
    def has_experts(self):
        return self.shape.has_experts

    def error(self, section, key):
        measured = self.run.get(key)
        return self.plan[section][key] / measured - 1 if measured and self.run["outcome"] == "ok" else None

    @property
    def memory_error(self):
        return self.error("memory", "peak_allocated_bytes")

    @property
    def speed_error(self):
        return self.error("speed", "tokens_per_second_per_gpu")


def source_of(run_id):
    return run_id.partition("-")[0]


def read_runs(paths):
    runs = []
    for path in paths:
        text = Path(path).read_text()
        runs += (
            [json.loads(text) | {"id": str(path)}]
            if str(path).endswith(".json")
            else map(json.loads, text.splitlines())
        )
    return runs


def plan_of(run):
    """A run whose model is gone carries its config."""
    if "model_config" not in run:
        return make_plan(Job(**run["job"]))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(run["model_config"]))
        return make_plan(Job(**run["job"] | {"model": folder}))


def scored(run):
    plan = plan_of(run)
    return Scored(run, plan.to_dict(), plan.shape)


def with_what_is_known(run):
    known = KNOWN_OF_SOURCE.get(source_of(run["id"]), {}) | KNOWN_OF_RUN.get(run["id"], {})
    return run | {"job": run["job"] | known}


def score_each(paths, *, amended=False):
    """The runs that can be planned, each with its plan, and the others, each with what stands in the way."""
    rows, left_out = [], []
    runs = read_runs(paths)
    for run in map(with_what_is_known, runs) if amended else runs:
        if unknown := [key for key in run["job"] if key not in KEYS]:
            left_out.append((run, f"no job key {', '.join(unknown)}"))
            continue
        try:
            rows.append(scored(run))
        except InputError as error:
            left_out.append((run, str(error)))
    return rows, left_out


def score(paths=(MEASURED,)):
    """Scores runs of which every one must be planned."""
    return [scored(run) for run in read_runs(paths)]


def verdict_counts(rows, outcome):
    return Counter(row.plan["verdict"] for row in rows if row.run["outcome"] == outcome)


def summary(errors):
    sizes = [abs(error) for error in errors]
    return f"{len(sizes):4} runs   median {median(sizes):6.2%}   worst {max(errors, key=abs):+7.2%}"


def pairs_in_order(rows):
    """Of the pairs of one model whose measured speeds differ by over 15%: how many are ordered rightly, of how many."""
    right = total = 0
    for one, other in combinations(rows, 2):
        measured = one.run["tokens_per_second_per_gpu"] / other.run["tokens_per_second_per_gpu"]
        if one.run["job"]["model"] == other.run["job"]["model"] and max(measured, 1 / measured) > 1.15:
            total += 1
            right += (measured > 1) == (
                one.plan["speed"]["tokens_per_second_per_gpu"]
                > other.plan["speed"]["tokens_per_second_per_gpu"]
            )
    return right, total


def grouped(rows, key):
    groups = defaultdict(list)
    for row in rows:
        groups[key(row.plan["job"])].append(row)
    return sorted(groups.items())


def report(rows):
    def strategy(job):
        return f"fsdp{job['fsdp_version']}" if job["backend"] == "fsdp" else job["strategy"]

    measured = [row for row in rows if row.memory_error is not None]
    tight = [row for row in measured if row.tight]
    print("Peak allocated memory")
    loose = [row for row in measured if not row.tight]
    for name, group in [
        ("tight", tight),
        *grouped(tight, strategy),
        *grouped(tight, lambda job: job["mode"]),
        ("loose", loose),
    ]:
        if group:
            print(f"  {name:12}{summary([row.memory_error for row in group])}")
    print("Tokens a second, tight runs")
    for name, group in grouped(
        [row for row in rows if row.tight and row.speed_error is not None], lambda job: job["gpu_type"]
    ):
        right, total = pairs_in_order(group)
        print(f"  {name:12}{summary([row.speed_error for row in group])}   {right} of {total} pairs in order")


def errors_of_all_grades(rows):
    timed = [
        row for row in rows if row.speed_error is not None and source_of(row.run["id"]) not in SLOW_BY_DESIGN
    ]
    return {
        "memory": [row.memory_error for row in rows if row.memory_error is not None],
        "speed": [row.speed_error for row in timed],
        "MoE speed": [row.speed_error for row in timed if row.has_experts],
    }


def report_all_grades(title, rows):
    print(title)
    for name, errors in errors_of_all_grades(rows).items():
        if errors:
            print(f"  {name:12}{summary(errors)}")


def report_rows(rows):
    for row in rows:
        memory, speed = (
            "" if error is None else f"{error:+.1%}" for error in (row.memory_error, row.speed_error)
        )
        print(
            f"{row.run['id']:40}{row.run.get('grade', ''):9}{row.plan['memory']['peak_phase']:10} "
            f"memory {memory:>7}   speed {speed:>7}"
        )


def report_verdicts(rows, left_out, *, name_each):
    print(f"{'Verdicts':14}{''.join(f'{verdict:>8}' for verdict in VERDICTS)}{'left out':>10}")
    for outcome, opposite in (("oom", "fits"), ("ok", "no")):
        counts = verdict_counts(rows, outcome)
        cells = "".join(f"{counts[verdict]:8}" for verdict in VERDICTS)
        missing = sum(run["outcome"] == outcome for run, _ in left_out)
        wrong = [
            row.run["id"] for row in rows if (row.run["outcome"], row.plan["verdict"]) == (outcome, opposite)
        ]
        print(f"  {outcome:12}{cells}{missing:10}   {' '.join(wrong)}")
    for run, why in left_out if name_each else []:
        print(f"  left out: {run['id']}: {why}")


def markdown_row(*cells):
    return f"| {' | '.join(map(str, cells))} |"


def error_cells(errors):
    worst = max(errors, key=abs)
    direction = "too high" if worst > 0 else "too low"
    return len(errors), f"{median(map(abs, errors)):.1%}", f"{abs(worst):.1%} {direction}"


def readme_tables(older, recent):
    """The error and the verdicts of every published run, each as its row stands."""
    every_run = older + recent
    groups = (  # each with what the step-time model took from it
        ("every setting known", [row for row in older if row.tight], "Yes, and fitted to them"),
        ("a setting in doubt", [row for row in older if not row.tight], "Yes"),
        ("recent cards and libraries", recent, "Yes, and fitted to most"),
        ("**all runs**", every_run, "Yes"),
    )
    lines = [
        "| Estimate | Runs | Median error | Worst error | Developed against them |",
        "|---|---:|---:|---:|---|",
    ]
    for name, rows, _ in groups:
        errors = [row.memory_error for row in rows if row.memory_error is not None]
        lines.append(markdown_row(f"Peak memory, {name}", *error_cells(errors), "Yes"))
    for name, rows, use in groups:
        errors = [row.speed_error for row in rows if row.speed_error is not None]
        lines.append(markdown_row(f"Speed, {name}", *error_cells(errors), use))

    lines += [
        "",
        "| The real run | Runs | Fits | Tight | Does not fit | Unknown |",
        "|---|---:|---:|---:|---:|---:|",
    ]
    for name, outcome in (("Ran out of memory", "oom"), ("Completed", "ok")):
        counts = verdict_counts(every_run, outcome)
        lines.append(markdown_row(name, counts.total(), *(counts[verdict] for verdict in VERDICTS)))
    return "\n".join(lines)


def plot(rows, path):
    import matplotlib.pyplot as plt

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4.2), layout="constrained")
    for tight, style in (
        (False, {"color": "0.6", "marker": "x"}),
        (True, {"color": "#1f5fa8", "marker": "o"}),
    ):
        group = [row for row in rows if row.tight == tight and row.memory_error is not None]
        measured = [row.run["peak_allocated_bytes"] / GIB for row in group]
        predicted = [row.plan["memory"]["peak_allocated_bytes"] / GIB for row in group]
        left.scatter(
            measured, predicted, s=16, label=f"{'tight' if tight else 'loose'} ({len(group)} runs)", **style
        )
        right.scatter(measured, [100 * row.memory_error for row in group], s=16, **style)
    left.axline((1, 1), (80, 80), color="0.3", linewidth=0.6, zorder=0)
    left.set(xscale="log", yscale="log", xlabel="measured peak (GiB)", ylabel="predicted peak (GiB)")
    left.legend(frameon=False)
    right.axhspan(-1, 1, color="0.9", zorder=0)
    right.set(xscale="log", xlabel="measured peak (GiB)", ylabel="error (%); the band is ±1%")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="*")
    parser.add_argument("--details", action="store_true", help="break the errors down")
    parser.add_argument("--rows", action="store_true", help="print the details, and every run too")
    parser.add_argument("--plot", metavar="PNG", help="draw predicted against measured")
    arguments = parser.parse_args()
    rows, left_out = score_each(arguments.files or [MEASURED])
    recent, recent_left_out = ([], []) if arguments.files else score_each([RECENT])
    if arguments.plot:
        plot(rows, arguments.plot)
    if not (arguments.files or arguments.details or arguments.rows):
        if missing := left_out + recent_left_out:
            run, why = missing[0]
            raise SystemExit(f"The tables must cover every run, and {run['id']} cannot be planned: {why}")
        print(readme_tables(rows, recent))
        return
    if arguments.rows:
        report_rows(rows + recent)
    report(rows)

    name, of_all_grades = ("All runs", rows) if arguments.files else ("Recent runs", recent)
    report_all_grades(f"{name}, as their rows stand", of_all_grades)
    if any(source_of(row.run["id"]) in KNOWN_OF_SOURCE for row in of_all_grades):
        amended, _ = score_each(arguments.files or [RECENT], amended=True)
        report_all_grades(f"{name}, with what else is known of their scripts", amended)
    report_verdicts(rows + recent, left_out + recent_left_out, name_each=arguments.rows)


@contextmanager
def without_local_measurements():
    """What has been measured of this machine's cards says nothing of the cards in a row."""
    with tempfile.TemporaryDirectory() as empty_cache:
        os.environ[CACHE_VARIABLE] = empty_cache
        yield


if __name__ == "__main__":
    with without_local_measurements():
        main()
