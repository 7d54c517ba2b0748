"""The options that every planning command shares: one for each job key, made from the Job itself."""

from pathlib import Path
from typing import Any

import click

from ckptlaunch.common.errors import InputError, did_you_mean, shown
from ckptlaunch.job import values
from ckptlaunch.job.schema import KEYS, flag, key_named

_EVERYDAY_KEYS = ("model", "mode", "gpus", "gpu_type", "seq_len", "global_batch")
_EVERYDAY = (*_EVERYDAY_KEYS, "job", "preset", "plan", "out", "as_json", "dry_run", "help")
# The key at which each group of --help starts, and the group's heading.
_HEADINGS = {"model": "What to train", "gpus": "On what", "strategy": "How (each one given is a pin)"}


def job_options() -> list[click.Parameter]:
    path = click.Path(path_type=Path)
    return [
        *(
            click.Option([flag(name)], help=key.help, metavar="[BOOL]" if _is_switch(name) else "VALUE")
            for name, key in KEYS.items()
        ),
        click.Option(["--job"], type=path, metavar="FILE", help="A job file. [./ckptlaunch.yaml]"),
        click.Option(["--preset"], metavar="NAME", help="A name from `ckptlaunch presets`."),
        click.Option(["--plan"], type=path, metavar="DIR", help="A folder written by --out."),
        click.Option(
            ["--keep-script-settings"],
            is_flag=True,
            help="Pin the script's own batch split and checkpointing.",
        ),
    ]


def _is_switch(name: str) -> bool:
    return name in KEYS and KEYS[name].parse is values.boolean


class JobCommand(click.Command):
    """Takes the job options in any spelling, and lists them in groups."""

    takes_script = True  # the first word that is no option starts the script's own command line

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.params = [*self.params, *job_options()]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        own = {
            name: option
            for option in self.get_params(ctx)
            if isinstance(option, click.Option)
            for name in option.opts
        }
        words, clean = list(args), []
        while words and words[0] != "--":
            if not words[0].startswith("--") and words[0] not in own:
                if self.takes_script:
                    if words[0].startswith("-") and words[0] != "-m":
                        raise InputError(f"Unknown option {shown(words[0])}. --help lists the options.")
                    words.insert(0, "--")
                    break
                clean.append(words.pop(0))
            else:
                clean += _standard_form(words, own)
        return super().parse_args(ctx, clean + words)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        records = {
            option.name: option.get_help_record(ctx)
            for option in self.get_params(ctx)
            if isinstance(option, click.Option)
        }
        groups = {"Everyday options": [name for name in _EVERYDAY if name in records]}
        heading = ""
        for name in KEYS:
            heading = _HEADINGS.get(name, heading)
            group = groups.setdefault(heading, [])
            if name not in _EVERYDAY:
                group.append(name)
        groups["More options"] = [name for name in records if name and name not in (*KEYS, *_EVERYDAY)]
        for heading, names in groups.items():
            with formatter.section(heading):
                formatter.write_dl([record for name in names if (record := records[name])], col_max=28)


def _standard_form(words: list[str], own: dict[str, click.Option]) -> list[str]:
    """Takes one option and its value off the front of `words`, and returns them as click declares them."""
    spelling, equals, value = words.pop(0).partition("=")
    name = spelling.replace("_", "-")
    if name.startswith("--no-") and _is_switch(name[5:].replace("-", "_")):
        return [f"--{name[5:]}=false"]
    if name not in own:
        try:
            name = flag(key_named(name[2:]))
        except InputError:
            hint = did_you_mean(name, own) or " The script's own options go after the script."
            raise InputError(f"Unknown option {shown(spelling)}.{hint}") from None
    if equals or own[name].is_flag:
        return [name + equals + value]
    if _is_switch(str(own[name].name)) or name == "--activation-checkpointing":
        # These may stand bare, so the next word is their value only if it reads as one.
        try:
            KEYS[str(own[name].name)].parse(words[0])
        except (InputError, IndexError):
            if name == "--activation-checkpointing" and words and words[0].isalnum():
                raise
            return [f"{name}=true"]
    if not words or words[0].startswith("--"):
        raise InputError(f"{name} needs a value. --help lists them.")
    return [f"{name}={words.pop(0)}"]
