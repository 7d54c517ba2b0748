"""Run a selftest's checks in order: the cards, the trials, and then the memory."""

import contextlib
import shutil
import tempfile
import time
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import NamedTuple

from ckptlaunch.common.errors import InputError, shown
from ckptlaunch.selftest.card_checks import CARDS, check_cards
from ckptlaunch.selftest.memory_survey import MEMORY, survey_memory
from ckptlaunch.selftest.results import Check, NotChecked, Results, Row
from ckptlaunch.selftest.subject import Subject
from ckptlaunch.selftest.trial_runs import run_trials
from ckptlaunch.selftest.trials import Trial, choose_trials
from ckptlaunch.selftest.workshop import Workshop


class Programme(NamedTuple):
    checks_cards: bool
    trials: list[Trial]
    surveys_memory: bool
    not_checked: list[NotChecked]


def choose_programme(subject: Subject, only: Sequence[str]) -> Programme:
    """All that the machine can do, or the checks whose names begin with one of `only`."""
    trials, not_checked = choose_trials(subject.ranks)
    names = [trial.name for trial in trials]
    if subject.on_cpu:
        not_checked += [NotChecked(name, "It needs a GPU.") for name in (CARDS, MEMORY)]
    else:
        names = [CARDS, *names, MEMORY]
    # The three checks of the cards come from one launch.
    beginnings = tuple(CARDS if each.startswith(f"{CARDS}-") else each for each in only)
    for beginning in beginnings:
        if not any(name.startswith(beginning) for name in names):
            raise InputError(
                f"No check's name here begins with {shown(beginning)}. They are {', '.join(names)}."
            )
    if only:
        names = [name for name in names if name.startswith(beginnings)]
    return Programme(
        checks_cards=CARDS in names or MEMORY in names,  # the survey chooses its jobs by the card's speed
        trials=[trial for trial in trials if trial.name in names],
        surveys_memory=MEMORY in names,
        not_checked=[] if only else not_checked,
    )


def run_checks(
    subject: Subject,
    programme: Programme,
    *,
    timeout: int,
    survey_seconds: int,
    show: Callable[[Check], None],
) -> Results:
    """Shows each check as it ends. The scratch folder is kept only if one has failed."""
    start = time.monotonic()
    results = Results(not_checked=list(programme.not_checked))
    folder = Path(tempfile.mkdtemp(prefix="ckptlaunch-selftest-"))
    try:
        found = _findings(Workshop(folder, subject, timeout), programme, results, survey_seconds)
        with contextlib.closing(found):
            for finding in found:
                if isinstance(finding, Check):
                    results.checks.append(finding)
                    show(finding)
                elif isinstance(finding, Row):
                    results.rows.append(finding)
                else:
                    results.not_checked.append(finding)
        results.logs = folder if results.failed else None
    finally:
        if results.logs is None:
            shutil.rmtree(folder, ignore_errors=True)
    results.seconds = time.monotonic() - start
    return results


def _findings(
    workshop: Workshop, programme: Programme, results: Results, survey_seconds: int
) -> Generator[Check | NotChecked | Row, None, None]:
    if programme.checks_cards:
        yield from check_cards(workshop, results)
    if results.failed:  # each later launch would fail or hang for the same reason
        yield NotChecked(
            "training and memory", "The cards must pass first. --only runs a trial all the same."
        )
        return
    if programme.trials:
        yield from run_trials(workshop, programme.trials)
    if programme.surveys_memory:
        first_card = next(iter(results.cards.values()))
        yield from survey_memory(workshop, first_card, survey_seconds)
