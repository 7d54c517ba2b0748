"""Every command, flag, exit code, JSON key and Python name of the release is still there. More may be added."""

import importlib
import json
import pkgutil
import re
import subprocess
import sys

import pytest

from ckptlaunch import InputError, Job, Plan, make_plan, render_files
from tests.compatibility.release import (
    RELEASE,
    answer_to,
    key_types,
    lost_keys,
    names_listed_by,
    parameters_of,
    read_json,
    rules_in,
    write_inputs,
)
from tests.support.commands import cli, plan_json

SURFACE = read_json(RELEASE / "surface.json")
JOB_KEYS = SURFACE["job_keys"]
ALIASES = [(alias, key) for key, facts in JOB_KEYS.items() for alias in facts["aliases"]]
SWITCHES = [key for key, facts in JOB_KEYS.items() if facts["words"].get("true") is True]
STORED_JOB = read_json(RELEASE / "plans" / "one-gpu" / "plan.json")["job"]
SMALL_JOB = ("--model", "135m", "--gpu-type", "l40s", "--gpus", 1, "--global-batch", 1)


def dashed(name):
    return "--" + name.replace("_", "-")


def takes(command, *words):
    """Whether the command reads these words as options of its own, and so gets as far as `--help`."""
    result = cli(command, *words, "--help")
    return result.exit_code == 0 and result.stdout.startswith("Usage:")


@pytest.mark.parametrize("command", SURFACE["flags"])
def test_a_command_takes_its_flags(command):
    flags = SURFACE["flags"][command]
    uses = [(flag,) for flag in flags["bare"]]
    uses += [(flag, "1") for flag in flags["valued"]]
    if "--model" in flags["valued"]:
        uses += [(dashed(alias), "1") for alias, _ in ALIASES]
    assert [use for use in uses if not takes(command, *use)] == []
    assert takes(command)
    assert not takes(command, "--no-such-flag", "1")


@pytest.mark.parametrize("command", ["plan", "run"])
def test_flags_may_be_spelled_with_underscores_and_an_equals_sign(command):
    spellings = ["--" + flag[2:].replace("-", "_") for flag in SURFACE["flags"][command]["valued"]]
    assert [spelling for spelling in spellings if not takes(command, f"{spelling}=1")] == []


@pytest.mark.parametrize(("alias", "key"), ALIASES)
def test_an_alias_sets_its_key_as_a_flag_and_in_a_job_file(here, alias, key):
    value = STORED_JOB[key]
    typed = ",".join(value) if isinstance(value, list) else value
    others = {name: stored for name, stored in STORED_JOB.items() if name != key}
    (here / "ckptlaunch.yaml").write_text(json.dumps(others))
    for flag in (f"--{alias}", dashed(alias)):
        plan = plan_json(flag, typed)
        assert (plan["job"][key], plan["sources"][key]) == (value, "flag")

    (here / "ckptlaunch.yaml").write_text(json.dumps(others | {alias: value}))
    plan = plan_json()
    assert (plan["job"][key], plan["sources"][key]) == (value, "job file")


@pytest.mark.parametrize("key", SWITCHES)
def test_a_switch_stands_bare_or_after_no(here, key):
    job = (*SMALL_JOB, "--mode", "qlora" if key in ("double_quant", "kbit_upcast") else "full")
    assert plan_json(dashed(key), *job)["job"][key] is True
    assert plan_json(dashed(f"no_{key}"), *job)["job"][key] is False


def test_the_flags_with_two_forms_keep_both(here):
    assert plan_json("--activation-checkpointing", *SMALL_JOB)["job"]["activation_checkpointing"] == "full"
    slurm = plan_json("--slurm", "{options: {partition: train}}", *SMALL_JOB)["job"]["slurm"]
    assert slurm["options"] == {"partition": "train"}


def test_the_words_that_a_key_takes_mean_the_same():
    for key, facts in JOB_KEYS.items():
        assert {word: Job(**{key: word}).to_dict()[key] for word in facts["words"]} == facts["words"], key


@pytest.mark.parametrize("command", SURFACE["answers"])
def test_a_command_keeps_its_exit_code_and_json_keys(tiny, here, command):
    write_inputs(here, tiny)
    # The release kept no headroom, and counted no kernels. With either, the search chooses another setup, whose
    # values have other types.
    same_choices = re.sub(r"^plan ", "plan --headroom 0 --kernels none ", command)
    released, today = SURFACE["answers"][command], answer_to(same_choices)
    assert today["exit_code"] == released["exit_code"]
    assert lost_keys(released["keys"], today["keys"]) == []


def test_a_key_is_lost_when_it_is_removed_or_changes_type_but_not_when_others_are_added():
    released = key_types({"ranks": [{"steps": 1}], "fits": True, "peak": None})
    extended = key_types({"ranks": [{"steps": 2.5, "node": 0}], "fits": False, "peak": 1, "cost": 1})
    broken = key_types({"ranks": [{"step": 1}], "fits": "yes"})
    assert lost_keys(released, extended) == []
    assert lost_keys(released, broken) == ["$.ranks[].steps", "$.fits", "$.peak"]


@pytest.mark.parametrize("command", SURFACE["listed"])
def test_presets_models_and_gpus_keep_their_names(command):
    assert set(SURFACE["listed"][command]) - set(names_listed_by(command)) == set()


def test_the_rules_of_check_keep_their_names():
    tables = subprocess.check_output([sys.executable, "-m", "ckptlaunch.check.rules"], text=True)
    assert set(SURFACE["rules"]) - set(rules_in(tables)) == set()


@pytest.mark.parametrize("package", SURFACE["exports"])
def test_a_package_exports_its_names(package):
    module = importlib.import_module(package)
    exported = {name for name in module.__all__ if hasattr(module, name)}
    assert set(SURFACE["exports"][package]) - exported == set()


@pytest.mark.parametrize("name", SURFACE["other_names"])
def test_a_name_in_the_manual_can_be_imported(name):
    assert pkgutil.resolve_name(name) is not None


@pytest.mark.parametrize("name", SURFACE["parameters"])
def test_a_function_can_be_called_as_before(name):
    released, today = SURFACE["parameters"][name], parameters_of(name)
    for parameter, facts in released.items():
        assert set(facts) <= set(today.get(parameter, ())), parameter
    assert [added for added in today.keys() - released.keys() if "optional" not in today[added]] == []


def test_a_plan_has_its_documented_members():
    plan = make_plan(
        Job(model="8b", gpus=8, gpu_type="h100-80gb", host_memory="1TiB", mode="full", seq_len="4k")
    )
    assert isinstance(plan, Plan)
    assert isinstance(plan.job, Job)
    assert plan.fits is True
    assert (plan.job.seq_len, plan.job.strategy) == (4096, plan.to_dict()["job"]["strategy"])
    assert type(plan.job.strategy) is str
    assert json.loads(render_files(plan)["plan.json"]) == plan.to_dict()


def test_bad_input_is_a_value_error():
    with pytest.raises(InputError) as raised:
        Job(mode="no-such-mode")
    assert isinstance(raised.value, ValueError)


def test_the_checkpointing_handle_has_its_documented_members():
    from torch import nn

    from ckptlaunch.runtime import checkpoint_blocks

    handle = checkpoint_blocks([nn.Linear(2, 2)], offload=True)
    assert (handle.blocks, handle.offloaded_bytes, handle.pool_bytes) == (1, 0, 0)
