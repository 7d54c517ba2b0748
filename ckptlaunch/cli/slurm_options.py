"""`--slurm`, which `plan` and `run` share."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import click

from ckptlaunch.cli.options import JobCommand, none_if_absent
from ckptlaunch.common.errors import InputError
from ckptlaunch.job.origin import Origin
from ckptlaunch.job.repeats import parse_repeated
from ckptlaunch.planning.request import Request


class SlurmCommand(JobCommand):
    """Adds the SLURM options. --slurm stands bare, or takes the job key's value: `--slurm '{options: ...}'`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        others = [option for option in self.params if option.name != "slurm"]
        self.params = [*others, *_slurm_options()]

    def _take_option(self, words: list[str], own: dict[str, click.Option]) -> str:
        """Respells a --slurm that has a mapping as the hidden --slurm-key."""
        word, following = [*words[:2], ""][:2]
        if word.startswith("--slurm={") or (word == "--slurm" and following.startswith("{")):
            words[0] = word.replace("--slurm", "--slurm-key", 1)
        return super()._take_option(words, own)


def _slurm_options() -> list[click.Option]:
    return [
        click.Option(
            ["--slurm", "to_slurm"],
            is_flag=True,
            help="Plan for a SLURM cluster, and launch through job.sbatch.",
        ),
        click.Option(["--slurm-option"], multiple=True, metavar="NAME=VALUE", help="An #SBATCH directive."),
        click.Option(
            ["--slurm-setup"], multiple=True, metavar="LINE", help="A line such as `module load cuda`."
        ),
        click.Option(["--slurm-key", "slurm"], multiple=True, hidden=True, callback=none_if_absent),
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
    directives = (directive.partition("=") for directive in options["slurm_option"])
    parts = [
        {"setup": list(options["slurm_setup"])},
        *({"options": {name: value}} for name, _, value in directives),
    ]
    added = parse_repeated("slurm", parts)
    slurm = {"setup": [*own["setup"], *added["setup"]], "options": {**own["options"], **added["options"]}}
    return replace(request, for_cluster=True).with_values({"slurm": slurm}, Origin.FLAG)


def slurm_words(options: Mapping[str, Any]) -> Sequence[str]:
    """These options as they would be typed."""
    if not wants_slurm(options):
        return []
    words = ["--slurm"]
    if options["slurm"]:
        words = [word for mapping in options["slurm"] for word in ("--slurm", mapping)]
    for directive in options["slurm_option"]:
        words += ["--slurm-option", directive]
    for line in options["slurm_setup"]:
        words += ["--slurm-setup", line]
    return words
