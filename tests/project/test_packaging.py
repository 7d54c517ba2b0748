"""The wheel and a git install each work outside the checkout, with their templates and presets."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.paths import ROOT


def run(*command, **options):
    done = subprocess.run([str(word) for word in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_an_install_works_outside_the_checkout(tmp_path, source):
    if source == "wheel":  # built from the source archive, so that is checked too
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", ROOT)
        (requirement,) = (tmp_path / "dist").glob("*.whl")
    elif shutil.which("git") and (ROOT / ".git").exists():
        requirement = f"git+file://{ROOT}"
    else:
        pytest.skip("not a git checkout")
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, requirement)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    where = run(
        sys.executable,
        "-c",
        "from ckptlaunch.job.job_files import data_folder; print(data_folder('templates'))",
        **outside,
    )
    assert where.strip() == str(site / "ckptlaunch" / "templates")
    run(
        site / "bin" / "ckptlaunch",
        "plan",
        "--preset",
        "mistral-7b-full-zero2-4x80gb",
        "--out",
        "out",
        **outside,
    )
    assert '"stage": 2' in (tmp_path / "out" / "deepspeed.json").read_text()
