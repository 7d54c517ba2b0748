"""Secrets reach the ranks, and no file and no screen."""

import json
import os
import subprocess
from random import Random

import pytest
import yaml

from ckptlaunch import Job, make_plan, render_files
from tests.support.commands import cli, plan_json, refusal
from tests.support.launching import launch_environment, run_command
from tests.support.paths import EXAMPLE, SCRIPTS
from tests.support.planted_text import awkward_text, leaks, named_secret, random_key, secret_phrase

KEY = "9f86d081884c7d659a2feaa0c55ad015"
TOKEN = "hf_" + "x" * 34
JOB = ("--model", "135m", "--mode", "full", "--seq-len", 8, "--gpus", 2, "--gpu-type", "h100")
ZERO = (*JOB, "--strategy", "zero2")


@pytest.fixture
def script(tmp_path_factory):
    path = tmp_path_factory.mktemp("script") / "train.py"
    path.write_text("from transformers import Trainer\nTrainer()\n")
    return path


def launch_sh(here, **variables):
    """Runs out/launch.sh with an `accelerate` that prints its environment."""
    (here / "accelerate").write_text("#!/bin/sh\nenv\n")
    (here / "accelerate").chmod(0o755)
    environment = {"PATH": f"{here}:{os.defpath}", **variables}
    return subprocess.run(["out/launch.sh", "train.py"], env=environment, capture_output=True, text=True)


def test_the_python_api_renders_no_secret():
    plan = make_plan(
        Job(model="1b", env={"HF_TOKEN": TOKEN, "WANDB_API_KEY": "abcdef123", "NCCL_DEBUG": "WARN"})
    )
    written = "".join(render_files(plan).values()) + json.dumps(plan.to_dict())
    assert TOKEN not in written
    assert "abcdef123" not in written
    assert "NCCL_DEBUG=WARN" in written


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, KEY) for name in ("WANDB_KEY", "HF_TOKEN_WRITE", "GH_PAT", "DB_PASS")),
        ("INDEX", f"https://{KEY}@host"),
    ],
)
def test_a_secret_variable_is_asked_for_by_name(here, script, name, value):
    result = cli("plan", *JOB, "--env", f"{name}={value}", "--out", "out")
    assert leaks(KEY, result.output, here) == []
    assert f"export {name} before you launch" in result.output
    assert f"Run `export {name}=...` first" in refusal("run", "--plan", "out", script)
    assert plan_json("--plan", "out", "--required-env", "none")["job"]["required_env"] == []
    stopped = launch_sh(here)
    assert (stopped.returncode, stopped.stdout) == (1, "")
    assert f"{name}: set it yourself" in stopped.stderr
    assert f"{name}={value}" in launch_sh(here, **{name: value}).stdout.splitlines()


def test_launch_sh_starts_with_variables_that_only_resemble_secrets(here):
    variables = {
        "EOS_TOKEN=</s>",
        "HF_HUB_DISABLE_IMPLICIT_TOKEN=1",
        "GOOGLE_APPLICATION_CREDENTIALS=/keys/a.json",
    }
    cli("plan", *JOB, *(f"--env={variable}" for variable in variables), "--out", "out")
    assert variables < set(launch_sh(here).stdout.splitlines())


def test_a_stored_plan_takes_slurms_secrets_from_the_submitting_shell(here, script):
    slurm = {"setup": [f"export HF_TOKEN={TOKEN}"], "options": {"export": f"ALL,WANDB_API_KEY={KEY},A=1"}}
    job = script.with_name("job.yaml")
    job.write_text(json.dumps({"slurm": slurm}))
    output = cli("plan", *JOB, "--job", job, "--out", "stored").output
    output += cli("plan", "--plan", "stored", "--slurm", "--out", "out").output
    assert leaks(TOKEN, output, here) == leaks(KEY, output, here) == []
    assert "#SBATCH --export=ALL,WANDB_API_KEY,A=1\n" in (here / "out/job.sbatch").read_text()
    setup = json.loads((here / "out/plan.json").read_text())["job"]["slurm"]["setup"]
    command = ["bash", "-c", "\n".join([*setup, "printenv HF_TOKEN"])]
    secrets = {"HF_TOKEN": TOKEN, "WANDB_API_KEY": KEY}
    assert subprocess.check_output(command, env={"PATH": os.defpath} | secrets, text=True) == f"{TOKEN}\n"
    for name in secrets:
        stopped = subprocess.run(command, env=secrets | {name: ""}, capture_output=True, text=True)
        assert stopped.returncode
        assert name in stopped.stderr


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (("--slurm-option", "export=ALL,WANDB_API_KEY=x"), "export=ALL,WANDB_API_KEY"),
        (("--slurm-setup", f"wandb login {KEY}"), 'wandb login "${LOGIN_TOKEN:?}"'),
        (("--slurm-setup", "wandb login KEY"), 'wandb login "${LOGIN_TOKEN:?}"'),
        (("--slurm-option", f"container-image=https://me:{KEY}@host"), "--env NAME=value"),
        (("--slurm-option", "export=NONE", "--env", f"GH_PAT={KEY}"), "keeps GH_PAT from the job"),
        (("--accelerate", f"{{rdzv_conf: 'password={KEY}'}}"), "accelerate holds a secret"),
        (("--revision", TOKEN), "revision holds a secret"),
    ],
)
def test_a_secret_that_could_not_arrive_is_refused(here, arguments, advice):
    message = refusal("plan", *JOB, *arguments, "--out", "out")
    assert advice in message
    assert [secret for secret in (KEY, TOKEN, "=x") if secret in message] == []
    assert list(here.iterdir()) == []


def test_comets_key_travels_in_the_variable_that_comet_reads(here, script):
    result = cli("plan", *ZERO, "--deepspeed", "{comet: {api_key: X1, project: p}}", "--out", "out")
    assert "X1" not in result.output + "".join(path.read_text() for path in (here / "out").iterdir())
    assert json.loads((here / "out/deepspeed.json").read_text())["comet"] == {"project": "p"}
    assert "export COMET_API_KEY=..." in refusal("run", "--plan", "out", script)
    assert "COMET_API_KEY: set it yourself" in launch_sh(here).stderr
    assert "COMET_API_KEY=X1" in launch_sh(here, COMET_API_KEY="X1").stdout


def test_launch_sh_stops_rather_than_drop_a_secret_setting(here):
    cli(
        "plan",
        *ZERO,
        "--deepspeed",
        f"{{tensorboard: {{output_path: 's3://id:{KEY}@logs'}}}}",
        "--out",
        "out",
    )
    stopped = launch_sh(here, CKPTLAUNCH_TENSORBOARD_OUTPUT_PATH_SECRET="s3://logs")
    assert (stopped.returncode, stopped.stdout) == (2, "")
    assert (
        "Export CKPTLAUNCH_TENSORBOARD_OUTPUT_PATH_SECRET, and use: ckptlaunch run --plan" in stopped.stderr
    )


@pytest.mark.parametrize("value", [KEY, "s3cr3tvalue", "short"])
def test_a_scripts_own_secret_flag_is_printed_as_a_variable(here, script, value):
    result = cli("run", "--dry-run", *JOB, "--understood", "wandb_key", script, "--wandb_key", value)
    assert leaks(value, result.output, here) == []
    assert '--wandb_key "${WANDB_KEY:?}"' in result.stdout


@pytest.mark.parametrize("options", [(), ("--json",), ("--out", "out")])
def test_check_repeats_no_secret_from_the_files_that_it_reads(here, script, options):
    config = script.with_name("ds.json")
    zero = {"stage": 3, "offload_param": {"device": KEY}}
    config.write_text(json.dumps({"zero_optimization": zero, "comet": {"api_key": KEY}, TOKEN: 1}))
    result = cli("check", *JOB, *options, config)
    assert result.output.count("<hidden>") >= 2
    assert leaks(KEY, result.output, here) == leaks(TOKEN, result.output, here) == []


def test_a_rehearsal_repeats_no_secret_from_the_scripts_error(here, script):
    failure = "raise PermissionError(f\"refused: {os.environ['WANDB_KEY']} {sys.argv[-1]}\")"
    script.write_text(f"import os, sys\n{failure}\n{script.read_text()}")
    result = cli("rehearse", *JOB, "--env", f"WANDB_KEY={KEY}", script, "--password", "hunter2!")
    assert "PermissionError: refused: <hidden> <hidden>" in result.output
    assert leaks(KEY, result.output, here) == leaks("hunter2!", result.output, here) == []


@pytest.mark.parametrize("strategy", ["single", pytest.param("zero2", marks=pytest.mark.slow)])
def test_a_rank_gets_everything_and_what_it_prints_is_filtered(tmp_path, strategy):
    random = Random(strategy)
    phrases = [secret_phrase(random) for _ in range(20)]
    named = dict(named_secret(random) for _ in range(10))
    inherited, in_a_flag, in_a_setting = (random_key(random) for _ in range(3))
    variables = {f"PHRASE_{number}": text for number, (text, _) in enumerate(phrases[:10])}
    variables |= {f"NOTE_{number}": awkward_text(random) for number in range(30)}
    variables |= {name: text for name, (text, _) in named.items() if name != "WANDB_KEY"}
    arguments = [f"x {text}" for text in (*(awkward_text(random) for _ in range(30)), *dict(phrases[10:]))]
    arguments += ["--wandb_key", in_a_flag]
    settings = {"comet": {"api_key": in_a_setting, "project": awkward_text(random)}}
    job = {"env": variables, "strategy": strategy} | ({"deepspeed": settings} if strategy == "zero2" else {})
    (tmp_path / "job.json").write_text(json.dumps(job))
    folder, given_file = tmp_path / "work", tmp_path / "given.json"
    folder.mkdir()
    words = ("--job", tmp_path / "job.json", "--trainer", "custom", SCRIPTS / "tells_secrets.py", given_file)
    done = subprocess.run(
        run_command(folder, *words, *arguments),
        cwd=folder,
        env=launch_environment()
        | {"WANDB_KEY": inherited, "NAMES_TO_TELL": " ".join(["WANDB_KEY", *variables])},
        capture_output=True,
        timeout=300,
    )
    output = (done.stdout + done.stderr).decode(errors="replace")
    assert done.returncode == 1, output
    given = json.loads(given_file.read_text())
    assert given["arguments"] == arguments
    assert given["variables"] == variables | {"WANDB_KEY": inherited}
    if strategy == "zero2":
        assert given["deepspeed"]["comet"] == settings["comet"]
    assert b"not text: \xff\xfe, and no end of line" in done.stdout
    assert "refused: <hidden> <hidden>" in (folder / "run/record.json").read_text()
    planted = (*phrases, *(each for name, each in named.items() if name != "WANDB_KEY"))
    for secret in (inherited, in_a_flag, in_a_setting, *(each.secret for each in planted)):
        assert leaks(secret, output, folder) == []


@pytest.mark.slow
def test_a_saved_job_names_its_secrets(here, tiny):
    words = (EXAMPLE, "--model_name_or_path", tiny / "model", "--output_dir", "out", "--hub_token", TOKEN)
    result = cli("rehearse", "--save", "--json", "--gpu-type", "cpu", "--env", f"GH_PAT={KEY}", *words)
    assert result.exit_code == 0, result.output
    assert leaks(KEY, result.output, here) == leaks(TOKEN, result.output, here) == []
    assert yaml.safe_load((here / "ckptlaunch.yaml").read_text())["required_env"] == ["GH_PAT"]
