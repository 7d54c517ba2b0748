"""What a Trainer script left in its `out` folder, for comparing one way of running it with another."""

import json
import subprocess
import sys

import torch
from safetensors.torch import load_file

from tests.support.launching import launch_environment


class Trained:
    def __init__(self, folder, first_weights):
        """`first_weights` is the folder of the model from which it started."""
        history = json.loads((folder / "out" / "trainer_state.json").read_text())["log_history"]
        self.losses = [entry["loss"] for entry in history if "loss" in entry]
        self.gradient_norms = [entry["grad_norm"] for entry in history if "loss" in entry]
        (saved,) = (folder / "out").glob("*model.safetensors")
        weights = load_file(saved)
        if saved.name == "model.safetensors":
            first = load_file(first_weights / "model.safetensors")
            self.update = {
                name: weight.float() - first[name] for name, weight in weights.items() if name in first
            }
        else:  # an adapter's B starts at zero
            self.update = {name: weight.float() for name, weight in weights.items() if "lora_B" in name}

    def distance_from(self, reference):
        """How far the weights ended from the reference's, as a share of how far those moved."""
        assert self.update.keys() == reference.update.keys()
        ours, theirs = (
            torch.cat([each.update[name].flatten() for name in self.update]) for each in (self, reference)
        )
        return float((ours - theirs).norm() / theirs.norm())


def run_in_one_process(folder, *command, variables=None):
    """Runs a script without ckptlaunch."""
    folder.mkdir()
    words = [sys.executable, *map(str, command)]
    environment = launch_environment() | (variables or {})
    done = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
