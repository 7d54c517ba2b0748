"""`ckptlaunch plan`"""

import json
from pathlib import Path
from typing import Any

import click

from ckptlaunch.cli.job_request import plan_for, read_request
from ckptlaunch.cli.slurm_options import SlurmCommand, for_slurm, slurm_words, wants_slurm
from ckptlaunch.common.secrets import hide, secret_arguments
from ckptlaunch.job.schema import flag
from ckptlaunch.planning.plan import Plan


@click.command(cls=SlurmCommand, short_help="Estimate memory and choose the fastest setup that fits.")
@click.option(
    "--out", type=click.Path(path_type=Path), metavar="DIR", help="Write the configs and launch.sh here."
)
@click.option("--overwrite", is_flag=True, help="Replace files in --out that you have edited.")
@click.option("--json", "as_json", is_flag=True, help="Print the plan as JSON.")
@click.argument("script", nargs=-1, type=click.UNPROCESSED, metavar="[SCRIPT ARGS...]")
def plan(out: Path | None, overwrite: bool, as_json: bool, script: tuple[str, ...], **options: Any) -> None:
    """Estimate memory and choose the fastest setup that fits. Needs no GPU and no weights.

    \b
      ckptlaunch plan --model 70b --gpus 8 --mode qlora
      ckptlaunch plan --model Qwen/Qwen3-8B --gpu-type rtx-4090 --out configs
      ckptlaunch plan train.py --model_name_or_path Qwen/Qwen3-8B --use_peft
    """
    request, to_slurm = read_request(options, script), wants_slurm(options)
    result = plan_for(for_slurm(request, options) if to_slurm else request)
    if out is not None:
        from ckptlaunch.launch.folder import write_folder
        from ckptlaunch.render.plan_files import render_files
        from ckptlaunch.render.sbatch import render_slurm_files

        write_folder(
            out, render_slurm_files(result, bool(script)) if to_slurm else render_files(result), overwrite
        )
    if as_json:
        click.echo(json.dumps(result.to_dict(), indent=2))
    else:
        _show(result, options, script, out)
    raise SystemExit(int(result.fits is False))


def _show(result: Plan, options: dict[str, Any], script: tuple[str, ...], out: Path | None) -> None:
    from ckptlaunch.cli.report import change_flags, show_plan
    from ckptlaunch.cli.screen import Screen
    from ckptlaunch.models.resolve import loadable_name

    screen = Screen()
    show_plan(screen, result)
    screen.line()
    if out is not None:
        scripts = ", launch.sh and job.sbatch" if wants_slurm(options) else " and launch.sh"
        screen.line(f"Wrote the configs{scripts} to {out}.")
    change = result.suggestions[0].change if result.suggestions else {}
    if result.fits is False and not change:
        return
    given = {
        name: value
        for name, value in options.items()
        if value not in (None, False) and name not in change and "slurm" not in name
    }
    if result.fits is not False and not script:
        given.setdefault("mode", result.job.mode if result.sources["mode"] == "default" else None)
        given.setdefault("seq_len", result.job.seq_len if result.sources["seq_len"] == "default" else None)
        if "model" in given and loadable_name(result.job.model) is None:
            given["model"] = "MODEL"
    words = [
        word
        for name, value in given.items()
        if value is not None
        for word in (flag(name), str(value))[: 1 if value is True else 2]
    ]
    words += slurm_words(options)
    if change:
        words = ["ckptlaunch", "plan", *words, *change_flags(change), *script]
    elif out is not None and result.fits and loadable_name(result.job.model):
        start = (
            ["sbatch", str(out / "job.sbatch")]
            if wants_slurm(options)
            else ["ckptlaunch", "run", "--plan", str(out)]
        )
        words = [*start, *(script or ["train.py"])]
    else:
        words = ["ckptlaunch", "run", *words, *(script or ["train.py"])]
    screen.line("Next:")
    screen.command([hide(word, secret_arguments(words)) for word in words])
