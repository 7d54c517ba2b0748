"""The options that every planning command shares: one for each job key, made from the Job itself."""

from pathlib import Path
from typing import Any

import click

from ckptlaunch.common.errors import InputError, did_you_mean, shown
from ckptlaunch.job import values
from ckptlaunch.job.repeats import KEYS_THAT_ADD_UP
from ckptlaunch.job.schema import KEYS, flag, key_named, parse_value

_EVERYDAY_KEYS = ("model", "mode", "gpus", "gpu_type", "seq_len", "global_batch")
_EVERYDAY = (*_EVERYDAY_KEYS, "job", "preset", "plan", "out", "as_json", "dry_run", "help")
# The key at which each group of --help starts, and the group's heading.
_HEADINGS = {"model": "What to train", "gpus": "On what", "strategy": "How (each one given is a pin)"}
_WIDEST_OPTION_COLUMN = 28


def job_options() -> list[click.Parameter]:
    path = click.Path(path_type=Path, readable=False)  # their readers say why not
    return [
        *map(_key_option, KEYS),
        click.Option(["--job"], type=path, metavar="FILE", help="A job file. [./ckptlaunch.yaml]"),
        click.Option(["--preset"], metavar="NAME", help="A name from `ckptlaunch presets`."),
        click.Option(["--plan"], type=path, metavar="DIR", help="A folder written by --out."),
        click.Option(
            ["--keep-script-settings"],
            is_flag=True,
            help="Pin the script's own batch split and checkpointing.",
        ),
    ]


def _key_option(name: str) -> click.Option:
    return click.Option(
        [flag(name)],
        help=KEYS[name].help,
        metavar="[BOOL]" if _is_switch(name) else "VALUE",
        multiple=name in KEYS_THAT_ADD_UP,
        callback=none_if_absent,
    )


def none_if_absent(context: click.Context, option: click.Parameter, value: Any) -> Any:
    return None if value == () else value


def _is_switch(name: str) -> bool:
    return name in KEYS and KEYS[name].parse is values.boolean


class JobCommand(click.Command):
    """Takes the job options in any spelling, and lists them in groups."""

    takes_script = True  # the first word that is no option starts the script's own command line
    comma_lists: tuple[str, ...] = ()  # options that take a list here, so that their repeats add up

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.params = [*self.params, *job_options()]

    def _options(self, ctx: click.Context) -> list[click.Option]:
        return [parameter for parameter in self.get_params(ctx) if isinstance(parameter, click.Option)]

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Respells the options for click, and puts `--` before the script's command line."""
        own = {name: option for option in self._options(ctx) for name in option.opts}
        unread = list(args)
        respelled = []
        while unread and unread[0] != "--":
            word = unread[0]
            if word.startswith("--") or word in own:
                respelled.append(self._take_option(unread, own))
            elif not self.takes_script:
                respelled.append(unread.pop(0))
            elif word.startswith("-") and word != "-m":
                raise InputError(f"Unknown option {shown(word)}. --help lists the options.")
            else:
                respelled.append("--")
                break
        return super().parse_args(ctx, self._without_repeats(respelled, own) + unread)

    def _take_option(self, words: list[str], own: dict[str, click.Option]) -> str:
        return _standard_form(words, own)

    def _without_repeats(self, words: list[str], own: dict[str, click.Option]) -> list[str]:
        """Keeps one of each option that holds a single value. Of two values click would take the last."""
        kept: list[str] = []
        places: dict[click.Option, int] = {}
        for word in words:
            spelling, _, value = word.partition("=")
            option = own.get(spelling)
            if option is None or option.multiple or option.is_flag:
                kept.append(word)
            elif option not in places:
                places[option] = len(kept)
                kept.append(word)
            elif option.name in self.comma_lists:
                kept[places[option]] += f",{value}"
            else:
                _require_the_same(option, kept[places[option]].partition("=")[2], value)
        return kept

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        records = {option.name: option.get_help_record(ctx) for option in self._options(ctx)}
        groups = {"Everyday options": [name for name in _EVERYDAY if name in records]}
        heading = ""
        for name in KEYS:
            heading = _HEADINGS.get(name, heading)
            group = groups.setdefault(heading, [])
            if name not in _EVERYDAY:
                group.append(name)
        groups["More options"] = [name for name in records if name and name not in (*KEYS, *_EVERYDAY)]
        for heading, names in groups.items():
            rows = filter(None, (records[name] for name in names))  # a hidden option has no record
            with formatter.section(heading):
                formatter.write_dl(list(rows), col_max=_WIDEST_OPTION_COLUMN)


def _require_the_same(option: click.Option, first: str, second: str) -> None:
    name = str(option.name)
    if first == second or (name in KEYS and parse_value(name, first) == parse_value(name, second)):
        return
    raise InputError(f"{option.opts[0]} is given twice, as {shown(first)} and as {shown(second)}. Keep one.")


def _standard_form(words: list[str], own: dict[str, click.Option]) -> str:
    """Takes one option and its value off the front of `words`, and returns them as click declares them."""
    spelling, equals, value = words.pop(0).partition("=")
    name = spelling.replace("_", "-")
    if name.startswith("--no-"):
        negated = name.removeprefix("--no-")
        if _is_switch(negated.replace("-", "_")):
            if equals:
                raise InputError(f"{name} takes no value. Write --{negated} true or --{negated} false.")
            return f"--{negated}=false"
    if name not in own:
        try:
            name = flag(key_named(name.removeprefix("--")))
        except InputError:
            hint = did_you_mean(name, own) or " The script's own options go after the script."
            raise InputError(f"Unknown option {shown(spelling)}.{hint}") from None
    if equals or own[name].is_flag:
        return name + equals + value
    if _stands_bare(str(own[name].name), words):
        return f"{name}=true"
    if not words or words[0].startswith("--"):
        raise InputError(f"{name} needs a value. --help lists them.")
    return f"{name}={words.pop(0)}"


def _stands_bare(key: str, following: list[str]) -> bool:
    """Whether an option may go without a value, and the next word does not read as one."""
    is_checkpointing = key == "activation_checkpointing"
    if not (_is_switch(key) or is_checkpointing):
        return False
    if not following:
        return True
    try:
        KEYS[key].parse(following[0])
    except InputError:
        from ckptlaunch.commands.training_command import is_command

        if is_checkpointing and following[0].isalnum() and not is_command(following):
            raise  # a plain word is a mistyped value, and no script
        return True
    return False
