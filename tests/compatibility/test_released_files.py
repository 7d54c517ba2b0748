"""The job files, plan folders and run folder that the release wrote are still read whole."""

import json
import shutil

import pytest
import yaml

from ckptlaunch import Job, make_plan
from tests.compatibility.release import (
    RELEASE,
    RESUMABLE_RUN,
    interrupted_run,
    key_types,
    lost_keys,
    read_json,
)
from tests.support.commands import cli, plan_json, refusal
from tests.support.launching import Launch, assert_trained_undisturbed, steps_taken
from tests.support.paths import EXAMPLE

HOW_IT_RUNS = (
    "gpus",
    "nodes",
    "strategy",
    "micro_batch",
    "grad_accum",
    "activation_checkpointing",
    "offload",
)


def assert_holds(job, stored):
    assert {key: job[key] for key in stored} == stored


def settings_in(path):
    """The values in a rendered config, without its comments."""
    return yaml.safe_load(path.read_text())


@pytest.mark.parametrize("name", ["preset.yaml", "saved-by-rehearse.yaml"])
def test_a_job_file_is_planned_with_all_its_values(tiny, here, name):
    shutil.copytree(tiny / "model", here / "model")
    path = RELEASE / "jobs" / name
    stored = settings_in(path)
    if "lora_targets" in stored:  # a file may give one name for a list of them
        stored["lora_targets"] = [stored["lora_targets"]]
    assert_holds(plan_json("--job", path)["job"], stored)
    assert_holds(json.loads(cli("check", "--json", path).stdout)["plan"]["job"], stored)


@pytest.fixture(params=["one-gpu", "fsdp2", "zero3-slurm"])
def released(request):
    return RELEASE / "plans" / request.param


@pytest.fixture
def folder(released, here):
    """A copy of a released plan folder."""
    return shutil.copytree(released, here / "plan")


def test_a_stored_plan_is_planned_again_with_all_its_values(folder):
    stored, today = read_json(folder / "plan.json"), plan_json("--plan", folder)
    assert_holds(today["job"], stored["job"])
    assert today["fits"] is stored["fits"] is True
    assert_holds(make_plan(Job(**stored["job"])).to_dict()["job"], stored["job"])


def test_check_reads_a_plan_folder_and_finds_no_error(folder):
    result = cli("check", "--json", folder)
    assert result.exit_code == 0, result.output
    stored = read_json(folder / "plan.json")["job"]
    assert_holds(json.loads(result.stdout)["plan"]["job"], {key: stored[key] for key in HOW_IT_RUNS})


def test_a_plan_folder_is_written_again_with_the_same_files_and_settings(released, folder):
    for_slurm = ["--slurm"] if (released / "job.sbatch").exists() else []
    result = cli("plan", "--plan", folder, *for_slurm, "--out", folder)  # no file counts as edited
    assert result.exit_code == 0, result.output
    assert {path.name for path in released.iterdir()} <= {path.name for path in folder.iterdir()}
    for name in ("accelerate.yaml", "training_args.yaml", "deepspeed.json"):
        if (released / name).exists():
            assert_holds(settings_in(folder / name), settings_in(released / name))


def test_an_edit_to_a_plan_folder_is_still_noticed(folder):
    with (folder / "accelerate.yaml").open("a") as config:
        config.write("debug: true\n")
    assert "accelerate.yaml: edited" in refusal("plan", "--plan", folder, "--out", folder)


@pytest.mark.parametrize("options", [(), ("--as-planned", "--resume")], ids=["by-hand", "from-job.sbatch"])
def test_run_takes_a_plan_folder(folder, here, options):
    stored = read_json(folder / "plan.json")["job"]
    place = ("--node-rank", 0, "--main-address", "127.0.0.1") if stored["nodes"] > 1 else ()
    script = ("-m", "trl.scripts.sft") if stored["trainer"] == "trl" else (EXAMPLE,)
    result = cli("run", "--dry-run", "--plan", folder, *options, *place, "--out", "run", *script)
    assert result.exit_code == 0, result.output
    assert "Your edits" not in result.output
    del stored["versions"]  # a run is planned for the installed libraries
    assert_holds(read_json(here / "run" / "plan.json")["job"], stored)


def test_the_job_in_a_record_is_planned_with_all_its_values(tiny, here):
    shutil.copytree(tiny / "model", here / "model")
    stored = read_json(RELEASE / "run" / "record.json")["job"]
    assert_holds(make_plan(Job(**stored)).to_dict()["job"], stored)


@pytest.fixture(scope="module")
def todays_run(tiny, tmp_path_factory):
    """The run folder that today's code leaves after the same mishaps as the released one."""
    return interrupted_run(tmp_path_factory.mktemp("interrupted"), tiny)


@pytest.mark.parametrize("name", ["plan.json", "record.json", "checkpoints.json", "retries.json"])
def test_a_run_stores_the_released_keys(todays_run, name):
    released, today = read_json(RELEASE / "run" / name), read_json(todays_run / name)
    assert lost_keys(key_types(released), key_types(today)) == []


def test_a_released_run_is_resumed_from_its_checkpoint_with_its_leaner_plan(tiny, todays_run, tmp_path):
    shutil.copytree(RELEASE / "run", tmp_path / "run")
    shutil.copytree(tiny / "model", tmp_path / "model")
    shutil.copytree(todays_run.with_name("out"), tmp_path / "out")  # the Trainer's own files
    record = Launch(tmp_path, *RESUMABLE_RUN).ends_with(0).record

    assert steps_taken(tmp_path) == [5, 6]
    assert_trained_undisturbed(tmp_path, tiny)
    (retry,) = read_json(RELEASE / "run" / "retries.json")
    (kept,) = record["retries"]
    assert_holds(kept, retry)
    assert_holds(record["job"], retry["change"])
    assert [rank["micro_batch"] for rank in record["ranks"]] == [1, 1]
