"""`ckptlaunch plan`"""

from pathlib import Path
from typing import Any

import click

from ckptlaunch.cli.job_request import plan_for, read_request
from ckptlaunch.cli.recipe_files import recipe_to_plan
from ckptlaunch.cli.slurm_options import SlurmCommand, for_slurm, slurm_words, wants_slurm
from ckptlaunch.common.secrets.hiding_streams import print_json
from ckptlaunch.job.origin import Origin
from ckptlaunch.job.schema import change_flags, flag
from ckptlaunch.models.resolve import loadable_name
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
      ckptlaunch plan --job recipe.yaml --gpus 8 --gpu-type h100-80gb
    """
    if recipe := recipe_to_plan(options, script):
        from ckptlaunch.cli.recipe_plan import plan_recipe

        raise SystemExit(plan_recipe(recipe, options, out, overwrite=overwrite, as_json=as_json))
    request = read_request(options, script)
    to_slurm = wants_slurm(options)
    result = plan_for(for_slurm(request, options) if to_slurm else request)
    if out is not None:
        from ckptlaunch.launch.folder import write_folder
        from ckptlaunch.render.plan_files import render_files
        from ckptlaunch.render.sbatch import render_slurm_files

        write_folder(
            out, render_slurm_files(result, bool(script)) if to_slurm else render_files(result), overwrite
        )
    if as_json:
        print_json(result.to_dict())
    else:
        _show(result, options, script, out)
    raise SystemExit(1 if result.fits is False else 0)


def _show(result: Plan, options: dict[str, Any], script: tuple[str, ...], out: Path | None) -> None:
    from ckptlaunch.cli.report import show_plan
    from ckptlaunch.cli.screen import Screen

    screen = Screen()
    show_plan(screen, result)
    screen.line()
    if out is not None:
        scripts = ", launch.sh and job.sbatch" if wants_slurm(options) else " and launch.sh"
        screen.line(f"Wrote the configs{scripts} to {out}.")
        if required := result.spec.overrides.public.required_env:
            screen.line(f"They hold no secret, so export {', '.join(required)} before you launch.")
    if result.fits is False and not result.suggestions:
        return
    words = _next_command(result, options, script, out)
    screen.line("Next:")
    screen.command(words)


def _next_command(
    result: Plan, options: dict[str, Any], script: tuple[str, ...], out: Path | None
) -> list[str]:

    given = {
        name: value for name, value in options.items() if value not in (None, False) and "slurm" not in name
    }
    if result.fits is False:
        change = result.suggestions[0].change
        kept = {name: value for name, value in given.items() if name not in change}
        return ["ckptlaunch", "plan", *_typed(kept), *slurm_words(options), *change_flags(change), *script]
    model = result.spec.training.model
    is_loadable = model is not None and loadable_name(model) is not None
    script_words = script or ("train.py",)
    if out is not None and result.fits and is_loadable:
        if wants_slurm(options):
            return ["sbatch", str(out / "job.sbatch"), *script_words]
        return ["ckptlaunch", "run", "--plan", str(out), *script_words]
    if not script:  # `run` assumes nothing about a script, so it is told what this plan assumed
        assumed = (key for key in ("mode", "seq_len") if result.origins[key] is Origin.DEFAULT)
        given |= {key: getattr(result.spec.training, key) for key in assumed}
        if "model" in given and not is_loadable:
            given["model"] = "MODEL"
    return ["ckptlaunch", "run", *_typed(given), *slurm_words(options), *script_words]


def _typed(options: dict[str, Any]) -> list[str]:
    words = []
    for name, value in options.items():
        for each in value if isinstance(value, tuple) else [value]:
            words += [flag(name)] if each is True else [flag(name), str(each)]
    return words
