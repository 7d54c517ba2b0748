"""The launchers' tables say what their real parsers say."""

import argparse
import importlib
from unittest import mock

import pytest

from ckptlaunch.commands import launchers
from ckptlaunch.commands.command_request import has_a_harmless_value
from ckptlaunch.commands.training_command import default_accelerate_config, parse_command
from ckptlaunch.libraries.accelerate_keys import UNLISTED_FLAG_PREFIXES


def torchrun():
    from torch.distributed.run import get_args_parser

    return get_args_parser()


def accelerate():
    from accelerate.commands.launch import launch_command_parser

    return launch_command_parser()


def built_by(module):
    """These modules build their parser and use it in one function."""
    parse = importlib.import_module(module).parse_args
    with mock.patch.object(argparse.ArgumentParser, "parse_args", lambda parser, *_, **__: parser):
        return parse([])


PARSERS = {
    "torchrun": (launchers.TORCHRUN, torchrun),
    "old": (launchers.OLD_TORCH_LAUNCHER, lambda: built_by("torch.distributed.launch")),
    "accelerate": (launchers.ACCELERATE, accelerate),
    "deepspeed": (launchers.DEEPSPEED, lambda: built_by("deepspeed.launcher.runner")),
}


def options_of(parser):
    # accelerate's options for Megatron and fp8 are left unknown on purpose.
    skipped = ("help", *UNLISTED_FLAG_PREFIXES)
    return [each for each in parser._actions if each.option_strings and not each.dest.startswith(skipped)]


@pytest.mark.parametrize("name", PARSERS)
def test_each_real_option_is_in_one_group_and_takes_what_it_takes(name):
    table, make_parser = PARSERS[name]
    parser = make_parser()
    actions = options_of(parser)
    assert sorted(table.options) == sorted({action.dest for action in actions})
    assert set(table.switches) == {action.dest for action in actions if action.nargs == 0}
    assert table.abbreviates == parser.allow_abbrev
    for action in actions:
        assert {table.option_spelled(spelling) for spelling in action.option_strings} == {action.dest}


@pytest.mark.parametrize(
    "options", ["--nno 2 -t 3", "--standalone --nproc-per-node=4 --nnodes 1:2 -m", "--rdzv_endpoint=a:1"]
)
def test_torchruns_command_is_split_where_torchrun_splits_it(options):
    words = [*options.split(), "train", "--nnodes", "9", "-m"]
    real, ours = torchrun().parse_args(words), parse_command(["torchrun", *words])
    assert ours.options == {name: getattr(real, name) for name in ours.options}
    assert ours.options and not ours.gaps
    assert ours.script_words[-4:] == (real.training_script, *real.training_script_args)


def test_trls_scripts_share_only_the_listed_options_with_its_launchers():
    from trl.cli.commands import TrainingCommand, get_commands

    of_launchers = {*launchers.TORCHRUN.options, *launchers.ACCELERATE.options}
    trainers = [command.name for command in get_commands() if isinstance(command, TrainingCommand)]
    assert "sft" in trainers
    for name in trainers:
        _, module = parse_command(["trl", name]).script_words
        own = {action.dest for action in importlib.import_module(module).make_parser()._actions}
        assert (own | {"env"}) & of_launchers == set(launchers.ALSO_OF_TRL_SCRIPTS)  # its YAML has `env`


def test_the_default_config_is_where_accelerate_looks():
    from accelerate.commands.config import default_config_file

    with mock.patch("os.path.isfile", return_value=True):
        assert str(default_accelerate_config({})) == default_config_file


def test_no_switch_is_taken_for_a_flag_with_a_harmless_value():
    from trl.scripts.sft import make_parser

    harmless = [action for action in make_parser()._actions if has_a_harmless_value(action.dest)]
    assert {"output_dir", "learning_rate", "run_name"} <= {action.dest for action in harmless}
    assert [action.dest for action in harmless if action.nargs in (0, "?")] == []
