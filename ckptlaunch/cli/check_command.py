"""`ckptlaunch check`"""

import json
from collections.abc import Sequence
from os.path import realpath
from pathlib import Path
from typing import Any

import click

from ckptlaunch.check.checker import Report, check_files
from ckptlaunch.check.config_files import saving_faults
from ckptlaunch.check.findings import SEVERITIES, Finding
from ckptlaunch.check.launch import Launch
from ckptlaunch.check.launch_plans import assumed_flags, better_plan
from ckptlaunch.cli.job_request import read_request
from ckptlaunch.cli.options import JobCommand
from ckptlaunch.cli.report import change_flags
from ckptlaunch.cli.screen import NO_BREAK, Screen
from ckptlaunch.common.errors import InputError
from ckptlaunch.common.units import gib
from ckptlaunch.estimate.memory import Memory
from ckptlaunch.job.schema import spelled
from ckptlaunch.launch.folder import write_folder
from ckptlaunch.planning.plan import Plan
from ckptlaunch.planning.search import TIE_MARGIN
from ckptlaunch.render.plan_files import render_files
from ckptlaunch.spec.job_keys import keys_of
from ckptlaunch.spec.layout import SEARCHED_KEYS

_FORMAT = 1
_STYLES = {"error": "bold red", "warning": "yellow", "note": "cyan"}


class _CheckCommand(JobCommand):
    takes_script = False

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """click would run the files and the script's arguments together."""
        split = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:split])
        ctx.params["arguments"] = args[split + 1 :]
        return rest


@click.command(cls=_CheckCommand, short_help="Find the faults in accelerate, DeepSpeed and Trainer configs.")
@click.option(
    "--out", type=click.Path(path_type=Path), metavar="DIR", help="Write the setup that `plan` would choose."
)
@click.option("--overwrite", is_flag=True, help="Replace files in --out that you have edited.")
@click.option("--each", is_flag=True, help="Check each file alone, and pass over those that are no configs.")
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
@click.argument(
    "files", nargs=-1, type=click.Path(path_type=Path, readable=False), metavar="FILE... [-- ARGS...]"
)
def check(
    files: tuple[Path, ...],
    arguments: list[str],
    out: Path | None,
    overwrite: bool,
    each: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Check config files, or folders of them, with the script's arguments after --. Your files are not changed.

    \b
      ckptlaunch check accelerate.yaml ds_z3.json
      ckptlaunch check fsdp.yaml --model 8b --gpu-type l40s -- --bf16 --use_peft
    """
    if not files and not arguments:
        raise InputError("Nothing to check. Name a config file, as in `ckptlaunch check accelerate.yaml`.")
    report = check_files(files, arguments, read_request(options), each)
    if report.unreadable and not report.launches:
        raise InputError("\n".join(report.unreadable))
    estimated = [(launch, launch.plan) for launch in report.launches if launch.plan]
    # Among many launches each gets its verdict, and only a single one is planned afresh.
    better = better_plan(*estimated[0]) if len(estimated) == 1 or (estimated and len(files) <= 2) else None
    if out is not None:
        _write(report, better, out, overwrite)
    _remark(report)
    if as_json:
        answer = {
            "format": _FORMAT,
            "findings": [finding._asdict() for finding in report.findings],
            "plan": estimated[0][1].to_dict() if estimated else None,
            "better_plan": better and better.to_dict(),
        }
        click.echo(json.dumps(answer, indent=2))
    else:
        _show(Screen(), report, estimated, better, out)
    raise SystemExit(
        2 if report.unreadable else int(any(found.severity == "error" for found in report.findings))
    )


def show_findings(screen: Screen, findings: Sequence[Finding]) -> None:
    for finding in findings:
        place = finding.file if finding.line is None else f"{finding.file}:{finding.line}"
        # Not wrapped, so that an editor or grep finds the place, the severity and the rule on one line.
        screen.console.print(place, end=": ", style="bold", soft_wrap=True)
        screen.console.print(
            f"{finding.severity} [{finding.rule}]", style=_STYLES[finding.severity], soft_wrap=True
        )
        screen.line(finding.message, indent=2)
        screen.line(("Fix: ", "bold"), finding.fix, indent=2, hang=7)


def _write(report: Report, better: Plan | None, out: Path, overwrite: bool) -> None:
    if better is None:
        failure = next((launch.why_no_plan for launch in report.launches if launch.why_no_plan), None)
        raise InputError(
            f"--out has no plan to write. {failure or 'Give --model, and the files of one launch.'}"
        )
    files = render_files(better)
    read = {realpath(config_file.path) for launch in report.launches for config_file in launch.files}
    if any(realpath(out / name) in read for name in (*files, "deepspeed.json")):
        raise InputError(f"--out {out} would replace files that were checked. Choose another folder.")
    write_folder(out, files, overwrite)


def _remark(report: Report) -> None:
    for problem in report.unreadable:
        click.echo(f"Error: {problem}", err=True)
    for config_file in {
        config_file.path: config_file for launch in report.launches for config_file in launch.files
    }.values():
        for fault in saving_faults(config_file):
            remark = f"{config_file.path} {fault}. It was checked as you meant it, but the libraries cannot read it so."
            Screen(stderr=True).line(remark, hang=2)


def _show(
    screen: Screen,
    report: Report,
    estimated: list[tuple[Launch, Plan]],
    better: Plan | None,
    out: Path | None,
) -> None:
    show_findings(screen, report.findings)
    if report.findings:
        screen.line()
    for launch, plan in estimated:
        _show_estimate(screen, launch, plan, named=len(estimated) > 1)
        if better and plan is estimated[0][1]:
            _show_better(screen, plan, better)
        screen.line()
    if out is not None:
        screen.line(
            f"Wrote that setup to {out}. Keep passing your other arguments, such as the learning rate."
        )
        config = estimated[0][0].deepspeed
        if dropped := [name for name in ("optimizer", "scheduler") if config and config.at(name).given]:
            screen.line(f"It has no {' or '.join(dropped)} section: the script's own arguments decide.")
    counts = {
        severity: sum(found.severity == severity for found in report.findings) for severity in SEVERITIES
    }
    said = (
        ", ".join(_counted(count, severity) for severity, count in counts.items() if count) or "No findings"
    )
    files = len({realpath(config_file.path) for launch in report.launches for config_file in launch.files})
    screen.line((said, "bold"), f" in {_counted(files, 'file')}." if files else ".")


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _setup(plan: Plan) -> str:
    values = keys_of(plan.spec)
    choices = (
        f"{key.replace('activation_', '').replace('_', ' ')} {spelled(values[key])}"
        for key in SEARCHED_KEYS
        if values[key] and key != "dtype"
    )
    return ", ".join(choice.replace(" ", NO_BREAK) for choice in choices)


def _need(memory: Memory) -> str:
    if memory.fits_gpu and not memory.fits_host:
        return f"{gib(memory.host_bytes)} of {gib(memory.host_capacity_bytes or 0)} of host memory"
    return f"{gib(memory.required_bytes)} of {gib(memory.capacity_bytes)}"


def _show_estimate(screen: Screen, launch: Launch, plan: Plan, named: bool) -> None:
    job = plan.job
    if named:
        screen.line((launch.files[0].document.name, "bold"))
    verdict = ("Fits", "bold green") if plan.fits else ("Does not fit", "bold red")
    screen.line(verdict, f": {_need(plan.estimated().memory)} with {job.gpus} × {job.gpu_type}", hang=2)
    screen.line(
        f"{job.model} · {job.mode} · {job.seq_len:,} tokens · global batch {job.global_batch}", indent=2
    )
    screen.line(_setup(plan), indent=2)
    if assumed := assumed_flags(plan):
        screen.line(
            "Not stated, so taken as: ", " ".join(a.replace(" ", NO_BREAK) for a in assumed), indent=2, hang=4
        )


def _show_better(screen: Screen, pinned: Plan, better: Plan) -> None:
    gain = pinned.estimated().speed.step_seconds / better.estimated().speed.step_seconds
    if not better.fits:
        screen.line(
            ("No other setup fits", "bold"),
            f": the nearest needs {_need(better.estimated().memory)}.",
            hang=2,
        )
        for suggestion in better.suggestions[:3]:
            screen.line(
                f"{' '.join(change_flags(suggestion.change))} would: {suggestion.why}", indent=2, hang=4
            )
    elif pinned.fits and gain <= TIE_MARGIN:
        screen.line("`ckptlaunch plan` finds nothing faster.")
    else:
        outcome = f"about {gain:.2f}× the speed" if pinned.fits else "it fits"
        screen.line(
            ("`ckptlaunch plan` would choose", "bold"),
            f": {outcome}, in {_need(better.estimated().memory)}",
            hang=2,
        )
        screen.line(_setup(better), indent=2)
