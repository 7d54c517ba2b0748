"""Calls the command line in this process."""

import json

from click.testing import CliRunner

from ckptlaunch.cli import main

GIB = 2**30


def cli(*arguments):
    """Runs a command in this process. An exception that would be a traceback fails the test."""
    return CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)


def plan_json(*arguments):
    result = cli("plan", "--json", *arguments)
    assert result.exit_code in (0, 1), result.stderr
    return json.loads(result.stdout)


def refusal(*arguments):
    """The message of a command that must exit 2, on one line."""
    result = cli(*arguments)
    assert result.exit_code == 2, result.output
    return " ".join(result.stderr.split())
