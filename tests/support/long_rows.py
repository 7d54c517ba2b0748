"""Run scripts/long_rows.py through `run` and in one plain process, and compare the two."""

import json
from functools import cache

import pytest
import torch

from tests.support.launching import Launch
from tests.support.paths import SCRIPTS
from tests.support.trained import Trained, run_in_one_process


def script(model, per_device):
    """Four steps of eight samples, over two epochs. The large epsilon keeps Adam from magnifying rounding."""
    return [
        *(SCRIPTS / "long_rows.py", "--model_name_or_path", model, "--output_dir", "out", "--bf16", "false"),
        *("--max_steps", 4, "--save_steps", 2, "--logging_steps", 1, "--per_device_eval_batch_size", 2),
        *("--learning_rate", "1e-2", "--adam_epsilon", "1e-2", "--per_device_train_batch_size", per_device),
    ]


def habits(trainer="trainer", mode="full", quirks=""):
    return {"TRAINER": trainer, "MODE": mode, "QUIRKS": quirks}


@cache
def one_process(model, **variables):
    folder = model.parent / "-".join(["long", model.name, *variables.values()])
    run_in_one_process(folder, *script(model, 8), "--use_cpu", variables=variables)
    return folder


def launch(model, folder, variables, *options, gpus=2, extra=(), name="terminal"):
    mode = "full" if variables["MODE"] == "full" else "lora"
    kind = "trl" if variables["TRAINER"] == "sft" else "transformers"
    job = ("--model", model, "--mode", mode, "--trainer", kind, "--seq-len", 61, "--gpus", gpus)
    job += ("--understood", "lora_target_modules")  # which spares a rehearsal of the script
    return Launch(folder, *job, *options, *script(model, 8 // gpus), *extra, variables=variables, name=name)


def found(folder):
    return json.loads((folder / "out" / "found.json").read_text())


def assert_matches_one_process(model, folder, variables, evaluation=1e-5):
    plain = one_process(model, **variables)
    ours, reference = Trained(folder, model), Trained(plain, model)
    assert ours.losses == pytest.approx(reference.losses, abs=1e-4)
    if torch.__version__ >= "2.13":  # under 2.8, a sharded Trainer logs the norm of one rank's shards
        assert ours.gradient_norms == pytest.approx(reference.gradient_norms, rel=1e-4)
    assert ours.distance_from(reference) < 1e-4
    assert found(folder)["eval_loss"] == pytest.approx(found(plain)["eval_loss"], abs=evaluation)
