"""What the rehearsal tests share."""

import json
import shutil

from ckptlaunch.models.catalogue import CATALOGUE, catalogue_name
from tests.support.commands import cli


def rehearsed(*arguments, exit_code=0):
    result = cli("rehearse", "--json", *arguments)
    assert result.exit_code == exit_code, result.stderr
    return json.loads(result.stdout)


def peak(report):
    return report["memory"]["peak_allocated_bytes"]


def write_config(folder, name, **changes):
    """A model folder with a config and no weights."""
    folder.mkdir(exist_ok=True)
    config = CATALOGUE[catalogue_name(name)] | {"dtype": None} | changes
    (folder / "config.json").write_text(json.dumps(config))


def with_the_tiny_model(tiny, folder):
    shutil.copytree(tiny / "model", folder / "model")
    return folder
