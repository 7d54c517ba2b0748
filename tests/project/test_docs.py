"""The docs keep up with the product."""

import re
import shlex

import pytest

from ckptlaunch.job.schema import KEYS
from tests.support.commands import cli
from tests.support.paths import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_readme_shows_what_plan_really_prints(here):
    readme = (ROOT / "README.md").read_text()
    command = re.search(r"(?m)^ckptlaunch (plan .*)$", readme)[1]
    assert cli(*shlex.split(command)).stdout == re.search(r"(?s)```text\n(.*?)```", readme)[1]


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
