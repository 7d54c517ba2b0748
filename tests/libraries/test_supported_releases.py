"""What happens with a release of a library that is too old, or that lacks a name."""

import os
import re
import tomllib

import pytest

from ckptlaunch.libraries.versions import OLDEST, installed
from tests.support.commands import refusal
from tests.support.launching import Run
from tests.support.paths import ROOT, SCRIPTS

JOB = ("--model", "1b", "--mode", "lora", "--seq-len", 64)
SCRIPT = SCRIPTS / "hard_coded_lora.py"


@pytest.fixture
def claim_transformers(here, monkeypatch):
    """Makes the installed transformers pass for another release, here and in child processes."""

    def claim(version):
        record = here / "site" / f"transformers-{version}.dist-info"
        record.mkdir(parents=True)
        (record / "METADATA").write_text(f"Name: transformers\nVersion: {version}\n")
        monkeypatch.syspath_prepend(record.parent)
        monkeypatch.setenv("PYTHONPATH", str(record.parent), prepend=os.pathsep)
        installed.cache_clear()

    yield claim
    installed.cache_clear()


def test_the_package_declares_the_oldest_releases_that_it_accepts():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = project["dependencies"].copy()
    for extra in project["optional-dependencies"].values():
        requirements += extra
    declared = dict(re.findall(r"(\w+)>=([\d.]+)", " ".join(requirements)))
    assert {library: declared[library] for library in OLDEST} == OLDEST


@pytest.mark.parametrize("command", ["run", "rehearse"])
def test_a_release_below_the_range_is_refused(claim_transformers, command):
    claim_transformers("4.57.6")
    message = refusal(command, "--gpu-type", "cpu", *JOB, SCRIPT)
    assert "needs transformers 5.0 or later, and 4.57.6 is installed" in message
    assert "needs no rehearsal" not in message


def test_a_rehearsal_stops_with_a_message_when_a_name_has_moved(claim_transformers):
    claim_transformers("5.0.0")  # so the rehearsal looks for a name that only this release had
    message = refusal("rehearse", *JOB, SCRIPT)
    assert "transformers 5.0.0 has no transformers.PreTrainedModel._finalize_load_state_dict" in message
    assert "Traceback" not in message


def test_a_run_stops_with_a_message_when_a_name_has_moved(tiny, here):
    (here / "train.py").write_text(
        "from accelerate import Accelerator\n"
        "from ckptlaunch.common import patching\n"
        "patching.look_up('accelerate:Accelerator.gone')\n"
    )
    run = Run(here, "--model", tiny / "model", "--mode", "full", "--seq-len", 16, "train.py", exit_code=2)
    assert "has no accelerate.Accelerator.gone" in run.record["diagnosis"]["error"]
