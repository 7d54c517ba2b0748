"""A plan's folder can be moved and read again, and a user's edits to it are kept."""

import json

import pytest

from tests.support.commands import cli, plan_json, refusal


def test_a_folder_holds_no_absolute_path_and_plans_again_to_the_same_result(here, tiny):
    first = plan_json("--model", tiny / "model", "--gpus", 2, "--strategy", "zero3", "--out", here / "out")
    assert {path.name for path in (here / "out").iterdir()} == {
        "plan.json",
        "accelerate.yaml",
        "deepspeed.json",
        "training_args.yaml",
        "launch.sh",
    }
    assert not any(str(here.parent) in path.read_text() for path in (here / "out").iterdir())
    assert json.loads((here / "out" / "plan.json").read_text()) == first
    again = plan_json("--plan", "out")
    assert (again["job"], again["memory"], again["speed"]) == (first["job"], first["memory"], first["speed"])


@pytest.mark.parametrize("name", ["accelerate.yaml", "deepspeed.json", "launch.sh", "plan.json"])
def test_an_edited_file_is_never_overwritten_unasked(here, name):
    assert cli("plan", "--model", "1b", "--strategy", "zero2", "--out", "out").exit_code == 0
    assert cli("plan", "--model", "3b", "--strategy", "zero3", "--out", "out").exit_code == 0
    with (here / "out" / name).open("a") as file:
        file.write(" \n")
    before = {path.name: path.read_text() for path in (here / "out").iterdir()}
    assert f"{name}: edited" in refusal("plan", "--model", "1b", "--strategy", "zero2", "--out", "out")
    assert {path.name: path.read_text() for path in (here / "out").iterdir()} == before
    assert cli("plan", "--model", "1b", "--strategy", "single", "--out", "out", "--overwrite").exit_code == 0
    assert (here / "out" / "deepspeed.json").exists() == (name == "deepspeed.json")
