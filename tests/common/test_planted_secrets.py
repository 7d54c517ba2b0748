"""Wherever a secret is put, it comes out in no file and on no terminal. Other text reaches the ranks as it is."""

import json
import os
import re
import subprocess
import sys
from functools import partial
from itertools import count
from random import Random

import pytest
import yaml

from ckptlaunch.job.schema import KEYS, flag
from tests.support.commands import cli
from tests.support.planted_text import (
    FREE_TEXT_KEYS,
    awkward_text,
    flags_with_values,
    free_text_values,
    leaks,
    named_secret,
    secret_phrase,
)

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))]
# All is pinned, so that nothing is searched.
JOB = {
    "model": "135m",
    "mode": "lora",
    "seq_len": 8,
    "gpus": 2,
    "gpu_type": "h100",
    "trainer": "transformers",
    "strategy": "zero2",
    "micro_batch": 1,
    "activation_checkpointing": "none",
    "offload": "none",
}
SCRIPT = ("../train.py",)
COMMANDS = (
    ("plan", "--out", "out"),
    ("plan", "--out", "out", "--slurm"),
    ("plan", "--json"),
    ("compare", "--json"),
    ("run", "--dry-run", "--out", "out"),
    ("run", "--dry-run", "--out", "out", "--slurm"),
)


@pytest.fixture
def attempt(tmp_path, monkeypatch):
    """Runs a command in a new folder. The user's own files are outside it, so all that it holds is ours."""
    (tmp_path / "train.py").write_text("from transformers import Trainer\nTrainer()\n")
    numbers = count()

    def run(command, *words, job=None, script=SCRIPT, dump=json.dumps):
        folder = tmp_path / str(next(numbers))
        folder.mkdir()
        monkeypatch.chdir(folder)
        (tmp_path / "job.yaml").write_text(dump(JOB | (job or {})))
        named = () if {"--job", "--plan"} & {*words} else ("--job", "../job.yaml")
        return cli(*command, *named, *words, *(script if command[0] == "run" else ())), folder

    return run


def as_typed(value):
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def assert_no_leak(secret, result, folder):
    assert leaks(secret, result.output, folder) == []
    # No mark stands in what is executed or loaded.
    files = {path.name: path.read_text() for path in folder.rglob("*") if path.is_file()}
    if "plan.json" in files:
        files["plan.json"] = json.dumps(json.loads(files["plan.json"])["job"])
    json_or_a_command = re.findall(
        r"(?ms)\A[{\[].*|^Next:.*|^(?:sbatch|[^\n]*accelerate launch) .*", result.stdout
    )
    assert [text for text in (*files.values(), *json_or_a_command) if "<hidden>" in text] == []


def test_the_free_text_keys_are_found():
    assert {"model", "revision", "lora_targets", "accelerate", "deepspeed", "env", "slurm"} < {
        *FREE_TEXT_KEYS
    }
    assert "seq_len" not in FREE_TEXT_KEYS


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("key", FREE_TEXT_KEYS)
def test_no_secret_in_a_free_text_key_comes_out(attempt, key, seed):
    random = Random(f"{key} {seed}")
    for command in COMMANDS:
        phrase, (name, named) = secret_phrase(random), named_secret(random)
        under_its_name = [value for value in free_text_values(key, named.text, name) if name in value]
        plantings = [(phrase.secret, value) for value in free_text_values(key, phrase.text)]
        for secret, value in [*plantings, *((named.secret, value) for value in under_its_name)]:
            if random.random() < 0.5:
                assert_no_leak(secret, *attempt(command, f"{flag(key)}={as_typed(value)}"))
            else:
                dump = random.choice((json.dumps, yaml.safe_dump))
                assert_no_leak(secret, *attempt(command, job={key: value}, dump=dump))


@pytest.mark.parametrize("seed", SEEDS)
def test_no_secret_in_any_other_key_comes_out(attempt, seed):
    random = Random(seed)
    for key in sorted(KEYS.keys() - FREE_TEXT_KEYS):
        text, secret = secret_phrase(random)
        for job in ({key: text}, {text: key}):
            result, folder = attempt(COMMANDS[0], job=job, dump=random.choice((json.dumps, yaml.safe_dump)))
            assert result.exit_code == 2
            assert_no_leak(secret, result, folder)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize(
    "command", [("plan",), ("run", "--dry-run"), ("compare",), ("rehearse",), ("check",)]
)
def test_no_secret_in_any_flag_comes_out(attempt, command, seed):
    random = Random(f"{command} {seed}")
    for option in flags_with_values(command[0]):
        text, secret = secret_phrase(random)
        result, folder = attempt(command, option, text)
        assert leaks(secret, result.output, folder) == [], option


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("command", [("plan", "--out", "out"), *COMMANDS[-2:]])
def test_no_secret_among_the_scripts_arguments_comes_out(attempt, command, seed):
    random = Random(f"{command} {seed}")
    phrases = [secret_phrase(random) for _ in range(4)]
    named = [named_secret(random) for _ in range(3)]
    words = [
        *SCRIPT,
        phrases[0].text,
        *("--note", phrases[1].text, f"--remark={phrases[2].text}", "--output_dir", phrases[3].text),
        *(f"--{named[0][0]}", named[0][1].text),
        f"--{named[1][0]}={named[1][1].text}",
        f"+logger.{named[2][0]}={named[2][1].text}",
    ]
    result, folder = attempt(command, "--understood", "note", *words, script=())
    assert result.exit_code == 0, result.output
    for _, secret in (*phrases, *(planted for _, planted in named)):
        assert_no_leak(secret, result, folder)


def what_accelerate_gets(folder, command, variables=None):
    """Runs a shell command in which `accelerate` reports its arguments and its environment."""
    reporter = folder / "accelerate"
    reporter.write_text(
        f"#!{sys.executable} -IS\nimport json, os, sys\nprint(json.dumps([sys.argv[1:], dict(os.environ)]))\n"
    )
    reporter.chmod(0o755)
    environment = {"PATH": f"{folder}:{os.defpath}", **(variables or {})}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert not (folder / "hacked").exists()
    return json.loads(done.stdout)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("source", ["flags", "yaml", pytest.param("json", marks=pytest.mark.slow)])
def test_other_text_is_passed_on_unchanged(attempt, source, seed):
    random = Random(f"{source} {seed}")
    job = {
        "env": {f"NOTE_{number}": awkward_text(random) for number in range(30)},
        "deepspeed": {f"note_{number}": awkward_text(random) for number in range(30)},
        "accelerate": {"main_training_function": awkward_text(random)},
        "slurm": {
            "setup": [f": {awkward_text(random, one_line=True)}" for _ in range(30)],
            "options": {"comment": awkward_text(random, one_line=True)},
        },
    }
    arguments = [f"--note={awkward_text(random)}", *(f"x{awkward_text(random)}" for _ in range(30))]
    flags = [f"{flag(key)}={as_typed(value)}" for key, value in job.items()] if source == "flags" else []
    dump = partial(yaml.safe_dump, default_style='"') if source == "yaml" else json.dumps

    result, folder = attempt(("plan", "--out", "out", "--slurm"), *flags, job={} if flags else job, dump=dump)
    assert result.exit_code == 0, result.output
    out = folder / "out"
    stored = json.loads((out / "plan.json").read_text())["job"]
    assert {key: stored[key] for key in job} == job
    assert job["deepspeed"].items() <= json.loads((out / "deepspeed.json").read_text()).items()
    assert job["accelerate"].items() <= yaml.safe_load((out / "accelerate.yaml").read_text()).items()
    assert "\n".join(job["slurm"]["setup"]) in (out / "job.sbatch").read_text()
    launches = [what_accelerate_gets(folder, [out / "launch.sh", *SCRIPT, *arguments])]

    result, folder = attempt(("run", "--dry-run"), "--plan", out, script=(*SCRIPT, *arguments))
    printed = result.stdout[result.stdout.rindex("\nPYTORCH_CUDA_ALLOC_CONF=") :]
    launches.append(what_accelerate_gets(folder, ["bash", "-c", printed]))
    for words, variables in launches:
        start = words.index(*SCRIPT) + 1
        assert words[start : start + len(arguments)] == arguments
        assert {name: variables[name] for name in job["env"]} == job["env"]
