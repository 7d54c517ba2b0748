"""What happens with a release of a library that is too old, or that lacks a name."""

import os
import re
import tomllib

import pytest

from ckptlaunch.libraries.versions import OLDEST, installed, release
from tests.support.commands import refusal
from tests.support.launching import Run
from tests.support.paths import ROOT, SCRIPTS

JOB = ("--model", "1b", "--mode", "lora", "--seq-len", 64)
SCRIPT = SCRIPTS / "hard_coded_lora.py"
LOOKS_FOR_A_MOVED_NAME = """\
from accelerate import Accelerator
from ckptlaunch.common import patching
patching.look_up('accelerate:Accelerator.gone')
Accelerator()
"""


@pytest.fixture
def claim(here, monkeypatch):
    """Makes an installed library pass for another release, here and in child processes."""

    def claim(library, version):
        record = here / "site" / f"{library}-{version}.dist-info"
        record.mkdir(parents=True)
        (record / "METADATA").write_text(f"Name: {library}\nVersion: {version}\n")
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


def test_the_second_environment_has_exactly_the_oldest_releases():
    pinned = re.findall(r"(?m)^(\w+)==(.+)$", (ROOT / "constraints-oldest.txt").read_text())
    assert {library: release(version) for library, version in pinned} == {
        library: release(version) for library, version in OLDEST.items()
    }


@pytest.mark.parametrize("command", ["run", "rehearse"])
@pytest.mark.parametrize(
    ("library", "version", "oldest"),
    [("transformers", "5.5.3", "5.5.4"), ("accelerate", "1.14.0", "1.15"), ("torch", "2.7.1", "2.8")],
)
def test_a_release_below_the_range_is_refused(claim, command, library, version, oldest):
    claim(library, version)
    message = refusal(command, "--gpu-type", "cpu", *JOB, SCRIPT)
    assert f"needs {library} {oldest} or later, and {version} is installed" in message
    assert "needs no rehearsal" not in message


def test_a_rehearsal_stops_with_a_message_when_a_name_has_moved(here):
    (here / "train.py").write_text(LOOKS_FOR_A_MOVED_NAME)
    message = refusal("rehearse", *JOB, "train.py")
    assert f"accelerate {installed()['accelerate']} has no accelerate.Accelerator.gone" in message
    assert "Traceback" not in message


def test_a_run_stops_with_a_message_when_a_name_has_moved(tiny, here):
    (here / "train.py").write_text(LOOKS_FOR_A_MOVED_NAME)
    run = Run(here, "--model", tiny / "model", "--mode", "full", "--seq-len", 16, "train.py", exit_code=2)
    assert "has no accelerate.Accelerator.gone" in run.record["diagnosis"]["error"]
