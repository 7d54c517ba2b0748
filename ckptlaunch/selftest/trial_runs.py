"""Launch the trials, and the one plain process with which they are compared."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ckptlaunch.common.own_files import read_json
from ckptlaunch.job.choices import Mode
from ckptlaunch.selftest.likeness import SAVED_AT, STEPS, compare, read_trained
from ckptlaunch.selftest.results import Check, CheckFailedError, Row
from ckptlaunch.selftest.task_files import REPORT, report_of_rank
from ckptlaunch.selftest.tiny_weights import CONFIG
from ckptlaunch.selftest.trials import Trial
from ckptlaunch.selftest.workshop import Workshop

_REFERENCE = "one-process"
_SEQ_LEN = 32
_MICRO_BATCH = 2
_LEAST_PASSES = 2


def run_trials(workshop: Workshop, trials: Sequence[Trial]) -> Iterator[Check | Row]:
    """Yields each trial's check, in order, and the row of each that passed."""
    modes = list(dict.fromkeys(trial.mode for trial in trials))
    with ThreadPoolExecutor(workshop.subject.launches_at_once()) as pool:
        try:
            reference = pool.submit(_train_references, workshop, modes)
            launches = [pool.submit(_launch, workshop, trial) for trial in trials]
            for trial, launch in zip(trials, launches, strict=True):
                try:
                    row = launch.result()
                    detail = _compare(workshop, trial, reference.result())
                except CheckFailedError as error:
                    yield Check(trial.name, False, str(error))
                else:
                    yield Check(trial.name, True, detail)
                    yield row
        except BaseException:
            workshop.close()  # or the pool would wait for every launch
            raise


def _task(workshop: Workshop) -> dict[str, Any]:
    return {
        "model": str(workshop.model),
        "precision": workshop.subject.precision,
        "seq_len": _SEQ_LEN,
        "global_batch": workshop.subject.ranks * _MICRO_BATCH * _LEAST_PASSES,
        "steps": STEPS,
        "saved_at": SAVED_AT,
    }


def _train_references(workshop: Workshop, modes: Sequence[Mode]) -> Path:
    folder = workshop.folder_for(_REFERENCE, _task(workshop) | {"modes": modes})
    try:
        workshop.run_alone(folder, "plain_process")
    except CheckFailedError as error:
        raise _no_reference(str(error)) from None
    return folder


def _no_reference(why: str) -> CheckFailedError:
    return CheckFailedError(f"One plain process, with which it is compared, could not train. {why}")


def _compare(workshop: Workshop, trial: Trial, references: Path) -> str:
    if error := read_json(references / REPORT).get(trial.mode):
        raise _no_reference(error)
    ours = read_trained(workshop.folder / trial.name, trial.mode)
    return compare(ours, read_trained(references / trial.mode, trial.mode), workshop.subject.precision)


def _launch(workshop: Workshop, trial: Trial) -> Row:
    ranks = 1 if trial.strategy.one_process else workshop.subject.ranks
    task = _task(workshop) | {"mode": trial.mode}
    job = workshop.subject.job_keys(ranks) | {
        **{key: task[key] for key in ("model", "mode", "seq_len", "global_batch")},
        "strategy": trial.strategy.name,
        "offload": trial.offload.names,
        "activation_checkpointing": "full" if trial.offload else "none",
        "micro_batch": _MICRO_BATCH,
    }
    if trial.for_long_sequences:
        job |= {
            "loss": "fused",
            "mlp_tiles": 2,
            "context_parallel": 2 if ranks % 2 == 0 else 1,
            "checkpoint_format": "sharded",
        }
    script = "trl_trial" if trial.uses_trl else "trainer_trial"
    if trial.resumes_in_new_launch:
        workshop.launch(workshop.folder_for(trial.name, task | {"parts": ["start"]}), job, script)
        folder = workshop.folder_for(trial.name, task | {"parts": ["finish"]})
        record = workshop.launch(folder, job, script, "--resume")
    else:
        folder = workshop.folder_for(trial.name, task | {"parts": ["start", "finish"]})
        record = workshop.launch(folder, job, script)

    reports = [read_json(folder / report_of_rank(rank)) for rank in range(ranks)]
    _refuse_another_run(trial, record, reports)
    return Row(
        name=trial.name,
        job=record["job"],
        outcome=record["outcome"],
        predicted_bytes=record["predicted"]["peak_allocated_bytes"],
        peak_allocated_bytes=max(report["peak_allocated_bytes"] for report in reports) or None,
        model_config=CONFIG,
    )


def _refuse_another_run(trial: Trial, record: dict[str, Any], reports: Sequence[Any]) -> None:
    """A run that offloaded nothing, or that started again from step 1, would also match one process."""
    for rank, report in zip(record["ranks"], reports, strict=True):
        if not report:
            raise CheckFailedError(f"Rank {rank['rank']} ended before it had finished training.")
        if report["first_step"] != SAVED_AT + 1:
            raise CheckFailedError(f"It resumed at step {report['first_step']}, not at step {SAVED_AT + 1}.")
        if trial.offload.activations and not rank["offloaded_bytes"]:
            raise CheckFailedError(f"Rank {rank['rank']} offloaded no activations.")
        if trial.for_long_sequences and not (rank["chunked_loss"] and rank["mlp_tiles"] > 1):
            raise CheckFailedError(f"Rank {rank['rank']} did not chunk its loss and tile its MLPs.")
        if trial.offload.optimizer and "cuda" in report["stepped_on"]:
            raise CheckFailedError(f"Rank {rank['rank']} ran its optimizer on the card, not on the host.")
