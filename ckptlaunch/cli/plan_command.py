"""`ckptlaunch plan`"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ckptlaunch.cli.job_request import plan_for, read_request, with_words
from ckptlaunch.cli.recipe_files import recipe_to_plan
from ckptlaunch.cli.slurm_options import SlurmCommand, for_slurm, slurm_words, wants_slurm
from ckptlaunch.cli.typed_options import given_options, typed_words
from ckptlaunch.common.secrets.hiding_streams import print_json
from ckptlaunch.job.origin import Origin
from ckptlaunch.job.schema import change_flags
from ckptlaunch.models.resolve import loadable_name
from ckptlaunch.planning.plan import Plan

if TYPE_CHECKING:
    from ckptlaunch.cli.shell_script_plan import ShellPlan
    from ckptlaunch.commands.training_command import ShellJob

_WORDS_THAT_NAME_A_RECIPE = 3  # axolotl train recipe.yaml


@click.command(cls=SlurmCommand, short_help="Estimate memory and choose the fastest setup that fits.")
@click.option(
    "--out", type=click.Path(path_type=Path), metavar="DIR", help="Write the configs and launch.sh here."
)
@click.option("--overwrite", is_flag=True, help="Replace files in --out that you have edited.")
@click.option("--json", "as_json", is_flag=True, help="Print the plan as JSON.")
@click.argument("script", nargs=-1, type=click.UNPROCESSED, metavar="[COMMAND...]")
def plan(out: Path | None, overwrite: bool, as_json: bool, script: tuple[str, ...], **options: Any) -> None:
    """Estimate memory and choose the fastest setup that fits. Needs no GPU and no weights.

    COMMAND is a training script with its arguments, a whole command as `run` takes it, or a shell script. A shell
    script is read and never run.

    \b
      ckptlaunch plan --model 70b --gpus 8 --mode qlora
      ckptlaunch plan --model Qwen/Qwen3-8B --gpu-type rtx-4090 --out configs
      ckptlaunch plan train.py --model_name_or_path Qwen/Qwen3-8B --use_peft
      ckptlaunch plan --job recipe.yaml --gpus 8 --gpu-type h100-80gb
      ckptlaunch plan --gpu-type h100-80gb train.sh
    """
    job = _job_in(script, options) if script else None
    if job and job.command.framework:
        from ckptlaunch.cli.shell_script_plan import plan_framework_job

        raise SystemExit(plan_framework_job(job, read_request(options), out, as_json=as_json))
    if recipe := recipe_to_plan(options, script):
        from ckptlaunch.cli.recipe_plan import plan_recipe

        raise SystemExit(plan_recipe(recipe, options, out, overwrite=overwrite, as_json=as_json))
    to_slurm = wants_slurm(options)
    result, of_shell = _planned(options, script, job)
    if out is not None:
        from ckptlaunch.launch.folder import write_folder
        from ckptlaunch.render.plan_files import render_files
        from ckptlaunch.render.sbatch import render_slurm_files

        write_folder(
            out, render_slurm_files(result, bool(script)) if to_slurm else render_files(result), overwrite
        )
    if as_json:
        print_json(result.to_dict() | ({"run_command": of_shell.run_command(options)} if of_shell else {}))
    else:
        _show(result, options, script, out, of_shell)
    raise SystemExit(1 if result.fits is False else 0)


def _job_in(words: tuple[str, ...], options: dict[str, Any]) -> "ShellJob | None":
    """The job of a shell script, or of a command that says more than which recipe a framework is to train."""
    from ckptlaunch.commands.shell_files import names_a_shell_script
    from ckptlaunch.commands.training_command import ShellJob, is_command, parse_command

    if names_a_shell_script(words):
        from ckptlaunch.commands.shell_jobs import first_shell_job

        return first_shell_job(words, read_request(options).values)
    if (
        is_command(words)
        and len(words) > _WORDS_THAT_NAME_A_RECIPE
        and (command := parse_command(words)).framework
    ):
        return ShellJob(command, Path.cwd(), "the command")
    return None


def _planned(
    options: dict[str, Any], words: tuple[str, ...], job: "ShellJob | None"
) -> tuple[Plan, "ShellPlan | None"]:
    request = read_request(options)
    if job:
        from ckptlaunch.cli.shell_script_plan import plan_shell_job

        of_shell = plan_shell_job(job, request, options)
        return of_shell.plan, of_shell
    if words:
        request = with_words(request, words).request
    return plan_for(for_slurm(request, options) if wants_slurm(options) else request), None


def _show(
    result: Plan,
    options: dict[str, Any],
    script: tuple[str, ...],
    out: Path | None,
    of_shell: "ShellPlan | None",
) -> None:
    from ckptlaunch.cli.report import show_plan
    from ckptlaunch.cli.screen import Screen
    from ckptlaunch.render.vllm_server import server_commands

    screen = Screen()
    show_plan(screen, result)
    screen.line()
    if out is not None:
        scripts = ", launch.sh and job.sbatch" if wants_slurm(options) else " and launch.sh"
        screen.line(f"Wrote the configs{scripts} to {out}.")
        if required := result.spec.overrides.public.required_env:
            screen.line(f"They hold no secret, so export {', '.join(required)} before you launch.")
    if of_shell:
        of_shell.show_run_command(screen, options)
    has_a_next_step = bool(result.suggestions) if result.fits is False else of_shell is None
    if not has_a_next_step:
        return
    words = _next_command(result, options, script, out)
    commands = server_commands(result.spec, result.shape) if result.fits and result.shape else None
    if commands:
        screen.line("Start vLLM's server first:")
        screen.command(commands.server)
    screen.line("Next:")
    screen.command([*commands.before_training, *words] if commands else words)


def _next_command(
    result: Plan, options: dict[str, Any], script: tuple[str, ...], out: Path | None
) -> list[str]:
    given = given_options(options)
    if result.fits is False:
        change = result.suggestions[0].change
        kept = {name: value for name, value in given.items() if name not in change}
        return [
            "ckptlaunch",
            "plan",
            *typed_words(kept),
            *slurm_words(options),
            *change_flags(change),
            *script,
        ]
    model = result.spec.training.model
    is_loadable = model is not None and loadable_name(model) is not None
    script_words = script or ("train.py",)
    if out is not None and result.fits and is_loadable:
        if wants_slurm(options):
            return ["sbatch", str(out / "job.sbatch"), *script_words]
        return ["ckptlaunch", "run", "--plan", str(out), *script_words]
    if server_cards := result.spec.layout.vllm_gpus:
        given |= {"gpus": result.spec.machine.gpus, "vllm_gpus": server_cards}
    if not script:  # `run` assumes nothing about a script, so it is told what this plan assumed
        assumed = (key for key in ("mode", "seq_len") if result.origins[key] is Origin.DEFAULT)
        given |= {key: getattr(result.spec.training, key) for key in assumed}
        if "model" in given and not is_loadable:
            given["model"] = "MODEL"
    return ["ckptlaunch", "run", *typed_words(given), *slurm_words(options), *script_words]
