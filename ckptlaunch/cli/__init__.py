"""The command line. Each command is one module, imported only when it is called."""

import importlib
import sys
from collections.abc import Sequence
from typing import Any

import click

from ckptlaunch import __version__
from ckptlaunch.cli.system_errors import closed_streams_replaced, report_system_error
from ckptlaunch.common.secrets.hiding_streams import hiding_secrets
from ckptlaunch.job import InputError

_COMMANDS = ("plan", "run", "rehearse", "check", "compare", "selftest", "presets", "models", "gpus")
_EXIT_BAD_INPUT = 2
_EXIT_INTERRUPTED = 130  # as a shell reports Ctrl-C


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = importlib.import_module(f"ckptlaunch.cli.{cmd_name}_command")
        command: click.Command = getattr(module, cmd_name)
        return command

    @closed_streams_replaced()
    def main(self, args: Sequence[str] | None = None, *more: Any, **options: Any) -> Any:
        with hiding_secrets(sys.argv[1:] if args is None else args):
            try:
                return super().main(args, *more, **options)
            except OSError as error:
                report_system_error(error)
                sys.exit(_EXIT_BAD_INPUT)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except InputError as error:
            click.echo(f"Error: {error}", err=True)
            ctx.exit(_EXIT_BAD_INPUT)
        except KeyboardInterrupt:
            ctx.exit(_EXIT_INTERRUPTED)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="ckptlaunch")
def main() -> None:
    """Plan, render and launch a fine-tune that fits on the first try.

    \b
      ckptlaunch plan --model 70b --gpus 8 --mode qlora
      ckptlaunch run --model Qwen/Qwen3-8B --mode lora --seq-len 4096 train.py

    Exit codes: 0 yes, 1 the answer is no, 2 bad input.
    """
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")
