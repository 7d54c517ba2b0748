"""Each rule trips on its fault, passes the near miss, and is listed in the manual."""

import pytest

from ckptlaunch.check.rules import RULES
from ckptlaunch.check.rules.__main__ import tables
from tests.check.check_cases import CASES, case_id, findings
from tests.support.paths import ROOT


def severities(case, repaired):
    files, words = case.write(repaired)
    return {found["severity"] for found in findings(*files, *words) if found["rule"] == case.rule}


@pytest.mark.parametrize("case", CASES, ids=case_id)
def test_the_fault_trips_the_rule_and_the_near_miss_does_not(case, here):
    assert case.severity in severities(case, repaired=False)
    assert severities(case, repaired=True) <= {"note"} - {case.severity}


def test_every_rule_has_a_case_at_its_worst_severity():
    covered = {(case.rule, case.severity) for case in CASES}
    assert {(rule.name, rule.severity) for rule in RULES} <= covered


def test_the_manual_lists_the_rules_as_they_are():
    manual = (ROOT / "docs" / "check.md").read_text()
    assert manual.endswith(tables() + "\n"), "paste in the output of `python -m ckptlaunch.check.rules`"
