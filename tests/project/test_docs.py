"""The docs keep up with the product."""

import json
import re
import shutil
import subprocess
import sys

import click
import pytest

from ckptlaunch.cli import main
from ckptlaunch.job.schema import KEYS
from tests.support.commands import cli
from tests.support.doc_commands import PAGES, shown_in
from tests.support.launching import launch_environment
from tests.support.paths import ROOT

COMMANDS = [shown for page in PAGES for shown in shown_in(page)]
TUTORIAL = ROOT / "docs" / "tutorial.md"


def name_of(shown):
    return f"{shown.page.stem}: {' '.join(shown.words)[:60]}"


@pytest.mark.parametrize("shown", [shown for shown in COMMANDS if shown.runs_anywhere], ids=name_of)
def test_a_command_that_only_asks_prints_what_the_page_shows(shown, here):
    result = cli(*shown.words)
    assert result.exit_code in (0, 1) and result.stdout, result.stderr
    assert not shown.output or shown.matches(result.stdout), f"Run `make docs`. It prints:\n{result.stdout}"


@pytest.mark.parametrize("shown", [shown for shown in COMMANDS if not shown.runs_anywhere], ids=name_of)
def test_any_other_command_has_only_options_that_exist(shown):
    name, *words = shown.words
    command = main.get_command(click.Context(main), name)
    takes_a_value = {
        spelling: not option.is_flag
        for option in command.params
        if isinstance(option, click.Option)
        for spelling in option.opts
    }
    remaining = iter(words)
    for word in remaining:
        begins_the_users_part = word == "--" or (name != "check" and not word.startswith("--"))
        if begins_the_users_part:
            break
        if word.startswith("--"):
            assert word in takes_a_value
            if takes_a_value[word]:
                next(remaining)


def test_the_readme_and_the_tutorial_show_real_output():
    pages = {shown.page.name for shown in COMMANDS if shown.runs_anywhere and shown.output}
    assert pages >= {"README.md", TUTORIAL.name}


@pytest.mark.slow
def test_the_tutorials_run_finishes_and_its_adapter_loads(tiny, here):
    (shown,) = [shown for shown in shown_in(TUTORIAL) if shown.words[0] == "run"]
    shutil.copytree(ROOT / "examples", here / "examples")
    words = [str(tiny / "model") if word.startswith("HuggingFaceTB/") else word for word in shown.words]
    command = [sys.executable, "-m", "ckptlaunch", *words]
    done = subprocess.run(command, env=launch_environment(), capture_output=True, text=True)
    assert done.returncode == 0 and "\nFinished" in done.stderr, done.stderr[-3000:]

    page = TUTORIAL.read_text()
    assert all((here / path).exists() for path in re.findall(r"`(my-[\w./-]+)`", page))
    assert [rank["strategy"] for rank in json.loads((here / "my-run/record.json").read_text())["ranks"]] == [
        "fsdp"
    ] * 2
    variables = {}
    exec(re.search(r"(?s)```python\n(.*?)```", page)[1], variables)
    assert any(weight.any() for name, weight in variables["model"].named_parameters() if "lora_B" in name)


def test_every_job_key_is_documented():
    page = (ROOT / "docs" / "jobs.md").read_text()
    assert [key for key in KEYS if f"`{key}`" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text())
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)$", path.read_text())
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]
