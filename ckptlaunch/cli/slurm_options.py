"""`--slurm`, which `plan` and `run` share."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import click

from ckptlaunch.cli.options import JobCommand
from ckptlaunch.common.errors import InputError
from ckptlaunch.job.origin import Origin
from ckptlaunch.job.schema import parse_value
from ckptlaunch.planning.request import Request


class SlurmCommand(JobCommand):
    """Here --slurm stands bare. The job key's own form, `--slurm '{options: ...}'`, works too."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.params = [
            *(option for option in self.params if option.name != "slurm"),
            click.Option(
                ["--slurm", "to_slurm"], is_flag=True, help="For a SLURM cluster, through job.sbatch."
            ),
            click.Option(
                ["--slurm-option"], multiple=True, metavar="NAME=VALUE", help="An #SBATCH directive."
            ),
            click.Option(
                ["--slurm-setup"], multiple=True, metavar="LINE", help="A line such as `module load cuda`."
            ),
            click.Option(["--slurm-key", "slurm"], hidden=True),
        ]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        def spelled_out(word: str, following: str) -> str:
            valued = word.startswith("--slurm={") or (word == "--slurm" and following.startswith("{"))
            return word.replace("--slurm", "--slurm-key", 1) if valued else word

        return super().parse_args(
            ctx, [spelled_out(*pair) for pair in zip(args, [*args[1:], ""], strict=False)]
        )


def wants_slurm(options: Mapping[str, Any]) -> bool:
    return any(options[name] for name in ("to_slurm", "slurm", "slurm_option", "slurm_setup"))


def for_slurm(request: Request, options: Mapping[str, Any]) -> Request:
    """The request for a cluster's nodes, with the SLURM options added to the job's own."""
    if "gpu_type" not in request.values:
        raise InputError(
            "--slurm plans for the cluster's nodes, not this one. Add --gpu-type, and --gpus; `ckptlaunch gpus` "
            "lists the types."
        )
    own = request.values.get("slurm", {"setup": [], "options": {}})
    pairs = dict(option.partition("=")[::2] for option in options["slurm_option"])
    added = parse_value("slurm", {"setup": list(options["slurm_setup"]), "options": pairs})
    slurm = {"setup": [*own["setup"], *added["setup"]], "options": {**own["options"], **added["options"]}}
    return replace(request, for_cluster=True).with_values({"slurm": slurm}, Origin.FLAG)


def slurm_words(options: Mapping[str, Any]) -> Sequence[str]:
    """These options as they would be typed."""
    words = ["--slurm", *filter(None, [options["slurm"]])] if wants_slurm(options) else []
    for name in ("slurm_option", "slurm_setup"):
        words += [word for value in options[name] for word in ("--" + name.replace("_", "-"), value)]
    return words
