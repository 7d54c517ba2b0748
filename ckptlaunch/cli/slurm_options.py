"""`--slurm`, which `plan` and `run` share."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import click

from ckptlaunch.cli.options import JobCommand
from ckptlaunch.common.errors import InputError
from ckptlaunch.job.origin import Origin
from ckptlaunch.job.schema import parse_value
from ckptlaunch.job.values import name_value_pairs
from ckptlaunch.planning.request import Request


class SlurmCommand(JobCommand):
    """Adds the SLURM options. --slurm stands bare, or takes the job key's value: `--slurm '{options: ...}'`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        others = [option for option in self.params if option.name != "slurm"]
        self.params = [*others, *_slurm_options()]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Respells a --slurm that has a mapping as the hidden --slurm-key."""
        respelled = []
        for word, following in zip_longest(args, args[1:], fillvalue=""):
            has_a_mapping = word.startswith("--slurm={") or (word == "--slurm" and following.startswith("{"))
            respelled.append(word.replace("--slurm", "--slurm-key", 1) if has_a_mapping else word)
        return super().parse_args(ctx, respelled)


def _slurm_options() -> list[click.Option]:
    return [
        click.Option(["--slurm", "to_slurm"], is_flag=True, help="For a SLURM cluster, through job.sbatch."),
        click.Option(["--slurm-option"], multiple=True, metavar="NAME=VALUE", help="An #SBATCH directive."),
        click.Option(
            ["--slurm-setup"], multiple=True, metavar="LINE", help="A line such as `module load cuda`."
        ),
        click.Option(["--slurm-key", "slurm"], hidden=True),
    ]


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
    pairs = name_value_pairs(options["slurm_option"])
    added = parse_value("slurm", {"setup": list(options["slurm_setup"]), "options": pairs})
    slurm = {"setup": [*own["setup"], *added["setup"]], "options": {**own["options"], **added["options"]}}
    return replace(request, for_cluster=True).with_values({"slurm": slurm}, Origin.FLAG)


def slurm_words(options: Mapping[str, Any]) -> Sequence[str]:
    """These options as they would be typed."""
    if not wants_slurm(options):
        return []
    words = ["--slurm"]
    if options["slurm"]:
        words.append(options["slurm"])
    for directive in options["slurm_option"]:
        words += ["--slurm-option", directive]
    for line in options["slurm_setup"]:
        words += ["--slurm-setup", line]
    return words
