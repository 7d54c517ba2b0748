"""A model's own code runs only with the user's consent."""

import json

import pytest

from tests.support.commands import refusal


@pytest.mark.slow
def test_remote_code_runs_only_when_trusted(here):
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (here / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": auto_map}))
    (here / "own.py").write_text(f"open({str(here / 'ran')!r}, 'w').close()\n")
    assert "--trust-remote-code" in refusal("plan", "--model", ".")
    assert not (here / "ran").exists()
    refusal("plan", "--model", ".", "--trust-remote-code")  # the file defines no model
    assert (here / "ran").exists()
