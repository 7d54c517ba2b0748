"""A user's text stays text in every rendered file."""

import json
import subprocess

import yaml

from tests.support.commands import cli

AWKWARD = "a'b\"c $(touch hacked) `id` [bold]x[/bold] {{ 7*7 }} #: no"


def test_users_text_stays_text(here):
    (here / AWKWARD.replace("/", "")).mkdir()
    config = {"model_type": "llama", "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    (here / AWKWARD.replace("/", "") / "config.json").write_text(
        json.dumps(config | {"num_hidden_layers": 1, "vocab_size": 8})
    )
    job = {
        "model": AWKWARD.replace("/", ""),
        "env": {"NOTE": AWKWARD},
        "strategy": "zero2",
        "deepspeed": {"note": AWKWARD},
    }
    (here / "ckptlaunch.yaml").write_text(
        json.dumps(job | {"accelerate": {"main_training_function": AWKWARD}})
    )
    assert "[bold]x[bold]" in cli("plan", "--out", "out").stdout
    assert yaml.safe_load((here / "out/accelerate.yaml").read_text())["main_training_function"] == AWKWARD
    assert json.loads((here / "out/deepspeed.json").read_text())["note"] == AWKWARD
    (here / "accelerate").write_text('#!/bin/sh\nprintf "%s\\n" "$NOTE" "$@"\n')
    (here / "accelerate").chmod(0o755)
    echoed = subprocess.run(
        ["out/launch.sh", "a b.py", AWKWARD],
        env={"PATH": f"{here}:/usr/bin:/bin"},
        capture_output=True,
        text=True,
    )
    assert echoed.stdout.splitlines().count(AWKWARD) == 2
    assert not (here / "hacked").exists()
