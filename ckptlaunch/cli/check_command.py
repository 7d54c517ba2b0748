"""`ckptlaunch check`"""

from collections import Counter
from collections.abc import Sequence
from os.path import realpath
from pathlib import Path
from typing import Any, NamedTuple

import click

from ckptlaunch.check.checker import Report
from ckptlaunch.check.config_files import ConfigFile, real_paths, saving_faults
from ckptlaunch.check.findings import SEVERITIES, Finding
from ckptlaunch.check.launch import Launch
from ckptlaunch.check.launch_plans import assumed_flags, better_plan
from ckptlaunch.check.recipe_advice import need_on_each_gpu, recipe_advice
from ckptlaunch.cli.job_request import read_request
from ckptlaunch.cli.options import JobCommand
from ckptlaunch.cli.recipe_files import recipe_in_place_of_a_job
from ckptlaunch.cli.recipe_report import (
    recipe_as_json,
    recipe_summary,
    refuse_files_for_a_framework,
    show_advice,
    show_suggestions,
)
from ckptlaunch.cli.report import need_text, not_understood_text, show_verdict
from ckptlaunch.cli.screen import NO_BREAK, Screen
from ckptlaunch.cli.shell_script_check import check_with_shell_scripts
from ckptlaunch.common.errors import InputError
from ckptlaunch.common.secrets.hiding_streams import print_json
from ckptlaunch.job.schema import change_flags, spelled
from ckptlaunch.launch.folder import write_folder
from ckptlaunch.planning.plan import Plan
from ckptlaunch.planning.search import TIE_MARGIN
from ckptlaunch.render.plan_files import render_files
from ckptlaunch.spec.job_keys import keys_of
from ckptlaunch.spec.layout import SEARCHED_KEYS, SWITCHED_OFF

_FORMAT = 1
_STYLES = {"error": "bold red", "warning": "yellow", "note": "cyan"}
_SUGGESTIONS_SHOWN = 3


class _Estimated(NamedTuple):
    """A launch whose memory could be worked out."""

    launch: Launch
    plan: Plan


class _CheckCommand(JobCommand):
    takes_script = False

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Takes the script's arguments off first, as click would run them and the files together."""
        split = args.index("--") if "--" in args else len(args)
        rest = super().parse_args(ctx, args[:split])
        ctx.params["arguments"] = args[split + 1 :]
        return rest


@click.command(cls=_CheckCommand, short_help="Find the faults in accelerate, DeepSpeed and Trainer configs.")
@click.option(
    "--out", type=click.Path(path_type=Path), metavar="DIR", help="Write the setup that `plan` would choose."
)
@click.option("--overwrite", is_flag=True, help="Replace files in --out that you have edited.")
@click.option("--each", is_flag=True, help="Check each file alone, and pass over those that are not configs.")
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
      ckptlaunch check recipe.yaml --gpus 8 --gpu-type h100-80gb
      ckptlaunch check train.sh
      ckptlaunch check fsdp.yaml --model 8b --gpu-type l40s -- --bf16 --use_peft
    """
    if recipe := recipe_in_place_of_a_job(options):
        files, options = (*files, recipe), options | {"job": None}
    if not files and not arguments:
        raise InputError("Nothing to check. Name a config file, as in `ckptlaunch check accelerate.yaml`.")
    report = check_with_shell_scripts(files, arguments, read_request(options), each)
    if report.unreadable and not report.launches:
        raise InputError("\n".join(report.unreadable))
    estimated = [_Estimated(launch, launch.plan) for launch in report.launches if launch.plan]
    # Among many launches each gets its verdict, and only a single one is planned afresh.
    is_one_launch = len(estimated) == 1 or len(files) <= 2
    better = _better(*estimated[0]) if estimated and is_one_launch else None
    if out is not None:
        _write(report, better, out, overwrite)
    _remark_on_files(report)
    if as_json:
        answer = {
            "format": _FORMAT,
            "findings": [finding._asdict() for finding in report.findings],
            "plan": estimated[0].plan.to_dict() if estimated else None,
            "better_plan": better and better.to_dict(),
            "recipe": next((recipe_as_json(launch) for launch in report.launches if launch.is_recipe), None),
        }
        print_json(answer)
    else:
        _show(Screen(), report, estimated, better, out)
    raise SystemExit(_exit_code(report))


def _better(launch: Launch, plan: Plan) -> Plan | None:
    """Another framework's recipe can only change in the ways that it has keys for."""
    if launch.recipe is None:
        return better_plan(launch, plan)
    advice = recipe_advice(launch)
    return advice.plan if advice else None


def _exit_code(report: Report) -> int:
    if report.unreadable:
        return 2
    has_errors = any(finding.severity == "error" for finding in report.findings)
    return 1 if has_errors else 0


def _files_read(report: Report) -> list[ConfigFile]:
    return [file for launch in report.launches for file in launch.files]


def show_findings(screen: Screen, findings: Sequence[Finding]) -> None:
    for finding in findings:
        place = finding.file if finding.line is None else f"{finding.file}:{finding.line}"
        # Not wrapped, so that an editor or grep finds the place, the severity and the rule on one line.
        screen.console.print(place, end=": ", style="bold", soft_wrap=True)
        label = f"{finding.severity} [{finding.rule}]"
        screen.console.print(label, style=_STYLES[finding.severity], soft_wrap=True)
        screen.line(finding.message, indent=2)
        screen.line(("Fix: ", "bold"), finding.fix, indent=2, hang=7)


def _write(report: Report, better: Plan | None, out: Path, overwrite: bool) -> None:
    for launch in report.launches:
        refuse_files_for_a_framework(launch)
    if better is None:
        failures = (launch.why_no_plan for launch in report.launches if launch.why_no_plan)
        why = next(failures, "Give --model, and the files of one launch.")
        raise InputError(f"--out has no plan to write. {why}")
    files = render_files(better)
    read = real_paths(_files_read(report))
    if any(realpath(out / name) in read for name in (*files, "deepspeed.json")):
        raise InputError(f"--out {out} would replace files that were checked. Choose another folder.")
    write_folder(out, files, overwrite)


def _remark_on_files(report: Report) -> None:
    """Says on stderr which files could not be read, and which are saved in a way that the libraries refuse."""
    for problem in report.unreadable:
        click.echo(f"Error: {problem}", err=True)
    by_path = {file.path: file for file in _files_read(report)}
    for path, file in by_path.items():
        for fault in saving_faults(file):
            remark = f"{path} {fault}. It was checked as you meant it, but the libraries cannot read it so."
            Screen(stderr=True).line(remark, hang=2)


def _show(
    screen: Screen,
    report: Report,
    estimated: list[_Estimated],
    better: Plan | None,
    out: Path | None,
) -> None:
    show_findings(screen, report.findings)
    if report.findings:
        screen.line()
    for launch, plan in estimated:
        _show_estimate(screen, launch, plan, named=len(estimated) > 1)
        if launch.is_recipe and not launch.assumes_the_card and plan is estimated[0].plan:
            show_advice(screen, launch)
        if better and plan is estimated[0].plan and not (launch.recipe or launch.assumes_the_card):
            _show_better(screen, launch, plan, better)
        screen.line()
    for launch in report.launches:
        if launch.is_recipe and launch.why_no_plan:
            screen.line(recipe_summary(launch), hang=2)
    if out is not None:
        _show_written(screen, estimated[0].launch, out)
    _show_totals(screen, report)


def _show_written(screen: Screen, launch: Launch, out: Path) -> None:
    screen.line(f"Wrote that setup to {out}. Keep passing your other arguments, such as the learning rate.")
    config = launch.deepspeed
    dropped = [name for name in ("optimizer", "scheduler") if config and config.at(name).given]
    if dropped:
        screen.line(f"It has no {' or '.join(dropped)} section: the script's own arguments decide.")


def _show_totals(screen: Screen, report: Report) -> None:
    counts = Counter(finding.severity for finding in report.findings)
    totals = ", ".join(_counted(counts[severity], severity) for severity in SEVERITIES if counts[severity])
    file_count = len(real_paths(_files_read(report)))
    ending = f" in {_counted(file_count, 'file')}." if file_count else "."
    screen.line((totals or "No findings", "bold"), ending)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _setup(plan: Plan) -> str:
    """The plan's choices in a few words, each kept on one line."""
    values = keys_of(plan.spec)
    choices = (
        f"{key.replace('activation_', '').replace('_', ' ')} {spelled(values[key])}"
        for key in SEARCHED_KEYS
        if values[key] and key != "dtype" and values[key] != SWITCHED_OFF.get(key)
    )
    return ", ".join(choice.replace(" ", NO_BREAK) for choice in choices)


def _show_estimate(screen: Screen, launch: Launch, plan: Plan, named: bool) -> None:
    job = plan.job
    if named:
        screen.line((launch.files[0].document.name, "bold"))
    memory = plan.estimated().memory
    if launch.assumes_the_card and not plan.fits:
        screen.line(("Needs", "bold"), f" {need_on_each_gpu(plan)}. No card was named.")
        if plan.not_understood:
            screen.line(f"That is a rough figure, as {not_understood_text(plan)}.", hang=2)
    else:
        show_verdict(screen, plan, f"{need_text(memory)} with {job.gpus} × {job.gpu_type}")
    if launch.is_recipe:
        screen.line(recipe_summary(launch), indent=2, hang=4)
    else:
        what = f"{job.model} · {job.mode} · {job.seq_len:,} tokens · global batch {job.global_batch}"
        screen.line(what, indent=2)
    screen.line(_setup(plan), indent=2)
    if assumed := assumed_flags(plan):
        flags = " ".join(flag.replace(" ", NO_BREAK) for flag in assumed)
        screen.line("Not stated, so taken as: ", flags, indent=2, hang=4)


def _show_better(screen: Screen, launch: Launch, pinned: Plan, better: Plan) -> None:
    gain = pinned.estimated().speed.step_seconds / better.estimated().speed.step_seconds
    memory = better.estimated().memory
    need = need_text(memory)
    if not better.fits:
        screen.line(("No other setup fits", "bold"), f": the nearest needs {need}.", hang=2)
        if launch.is_recipe:
            show_suggestions(screen, launch, better)
            return
        for suggestion in better.suggestions[:_SUGGESTIONS_SHOWN]:
            flags = " ".join(change_flags(suggestion.change))
            screen.line(f"{flags} would give it room: {suggestion.why}", indent=2, hang=4)
        return
    if not pinned.fits:
        outcome = "fits" if memory.has_room else "fits tightly"
    elif memory.has_room and not pinned.estimated().memory.has_room:
        outcome = f"leaves headroom, at about {gain:.2f}× the speed"
    elif gain > TIE_MARGIN:
        outcome = f"runs at about {gain:.2f}× the speed"
    else:
        screen.line("`ckptlaunch plan` finds nothing faster.")
        return
    screen.line(
        ("`ckptlaunch plan` would choose", "bold"), f" this setup, which {outcome} and needs {need}:", hang=2
    )
    screen.line(_setup(better), indent=2)
