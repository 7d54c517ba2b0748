"""`ckptlaunch selftest`"""

import json
import signal
from functools import partial
from pathlib import Path
from typing import NoReturn

import click

from ckptlaunch.cli.screen import Screen, duration_text
from ckptlaunch.common.signals import handling_signals
from ckptlaunch.common.units import MIB, gib
from ckptlaunch.selftest.results import Check, Results
from ckptlaunch.selftest.row_file import add_rows, earlier_rows

_TIMEOUT = 300
_SURVEY_SECONDS = 40
_MOST_GPUS = 64
_DAY = 24 * 60 * 60


@click.command(short_help="Prove that this machine trains correctly, and measure its cards.")
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
@click.option(
    "--gpus",
    type=click.IntRange(1, _MOST_GPUS),
    metavar="N",
    help="How many GPUs to test. [all, or 2 CPU ranks]",
)
@click.option("--gpu-type", type=click.Choice(["cpu"]), help="Use CPU ranks, even if there are GPUs.")
@click.option("--only", multiple=True, metavar="NAME", help="Run the checks whose names begin with this.")
@click.option(
    "--rows",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Add each measured run to this JSONL file.",
)
@click.option(
    "--measure-for",
    type=click.IntRange(0, _DAY),
    default=_SURVEY_SECONDS,
    metavar="SECONDS",
    help=f"The time for measuring the memory of larger models. [{_SURVEY_SECONDS}]",
)
@click.option(
    "--timeout",
    type=click.IntRange(1, _DAY),
    default=_TIMEOUT,
    metavar="SECONDS",
    help=f"After this, a launch is taken to hang. [{_TIMEOUT}]",
)
def selftest(
    as_json: bool,
    gpus: int | None,
    gpu_type: str | None,
    only: tuple[str, ...],
    rows: Path | None,
    measure_for: int,
    timeout: int,
) -> None:
    """Train a tiny random model under each strategy, mode and offload, and compare it with one process.

    It needs no network. On GPUs it also measures memory and speed, and later plans for this machine use the figures.
    It exits 1 if a check fails.
    """
    from ckptlaunch.selftest.all_checks import choose_programme, run_checks
    from ckptlaunch.selftest.subject import find_subject

    subject = find_subject(gpus, on_cpu=gpu_type is not None)
    programme = choose_programme(subject, only)
    if rows:
        earlier_rows(rows)  # so that a refusal comes before the work
    screen = Screen(stderr=as_json)
    screen.line((f"Testing {subject.description}.", "bold"), " This takes a few minutes.")
    screen.line()
    with handling_signals((signal.SIGTERM, signal.SIGHUP), _exit):
        results = run_checks(
            subject, programme, timeout=timeout, survey_seconds=measure_for, show=partial(_show_check, screen)
        )
    _show_results(screen, results)
    if as_json:
        click.echo(json.dumps(results.to_dict(), indent=2))
    if rows:
        add_rows(rows, results.rows)
    raise SystemExit(1 if results.failed else 0)


def _exit(number: int) -> NoReturn:
    """Leaves by an exception, so that the launches are ended and the scratch folder is removed."""
    raise SystemExit(128 + number)


def _show_check(screen: Screen, check: Check) -> None:
    label = ("ok      ", "green") if check.passed else ("FAILED  ", "bold red")
    screen.line(label, (check.name, "bold"), f": {check.detail}", hang=8)


def _show_results(screen: Screen, results: Results) -> None:
    for name, detail in results.not_checked:
        screen.line(("Not checked: ", "yellow"), f"{name}. {detail}", hang=8)
    if results.rows_with_memory:
        _show_memory(screen, results)
    if results.cards:
        _show_cards(screen, results)
    screen.line()
    took = duration_text(results.seconds)
    if failed := [check.name for check in results.failed]:
        screen.line(
            (f"{len(failed)} of {len(results.checks)} checks failed in {took}: ", "bold red"),
            ", ".join(failed),
        )
        screen.line(f"Their output is kept in {results.logs}")
    else:
        screen.line(
            (f"Passed {len(results.checks)} of {len(results.checks)} checks in {took}.", "bold green")
        )


def _show_memory(screen: Screen, results: Results) -> None:
    rows = []
    for row in results.rows_with_memory:
        predicted, measured = row.predicted_bytes, row.peak_allocated_bytes or 1
        sizes = (f"{size / MIB:,.1f}" for size in (predicted, measured))
        rows.append((row.name, *sizes, f"{predicted / measured - 1:+.0%}"))
    screen.line()
    screen.table(("Peak memory, MiB", "Predicted", "Measured", "Error"), rows, right=(1, 2, 3))


def _show_cards(screen: Screen, results: Results) -> None:
    rows = [
        (
            number,
            gib(card.context),
            gib(card.context_with_peers),
            f"{card.tflops:g}",
            f"{card.gpu_link:g}" if card.gpu_link else "none",
            f"{card.host_link:g}",
        )
        for number, card in results.cards.items()
    ]
    screen.line()
    headings = ("GPU", "Context", "With peers", "TFLOPS", "GPU link GB/s", "host link GB/s")
    screen.table(headings, rows, right=(1, 2, 3, 4, 5))
    if results.stored_in:
        screen.line(f"Later plans for this machine use these figures. They are in {results.stored_in}")
    else:
        screen.line(f"These figures are not stored, as {results.why_not_stored}.")
