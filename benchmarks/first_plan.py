"""How long the first plan of a model takes, with an empty cache and no network.

    python benchmarks/first_plan.py

A catalogue name should take under a second. An unknown architecture should take at most three times as long as
`from transformers import Trainer`. It is made here from a catalogue model, by a change that no shipped trace has.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ckptlaunch.common.cache import CACHE_VARIABLE
from ckptlaunch.models.catalogue import CATALOGUE
from ckptlaunch.models.ship_traces import models_to_ship

PLAN = [sys.executable, "-m", "ckptlaunch", "plan", "--gpus", "8", "--gpu-type", "h100", "--model"]
MOST_SECONDS = 1
MOST_TIMES_THE_IMPORT = 3


def seconds(command):
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {CACHE_VARIABLE: cache, "HF_HUB_OFFLINE": "1"}
        start = time.perf_counter()
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        if done.returncode not in (0, 1):
            raise SystemExit(done.stderr)
        return time.perf_counter() - start


def main():
    listed = {name: seconds([*PLAN, name]) for name in CATALOGUE}
    slowest = max(listed, key=listed.get)
    print(f"{len(listed)} catalogue names: {min(listed.values()):.2f} to {listed[slowest]:.2f} s ({slowest})")

    baseline = min(seconds([sys.executable, "-c", "from transformers import Trainer"]) for _ in range(3))
    print(f"from transformers import Trainer: {baseline:.1f} s")
    ratios = []
    for model_type, config in {config["model_type"]: config for config in models_to_ship().values()}.items():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config | {"made_for": "a benchmark"}))
            ratios.append(seconds([*PLAN, folder]) / baseline)
        print(f"  {model_type:20} {ratios[-1]:.1f} times that")
    return int(listed[slowest] >= MOST_SECONDS or max(ratios) > MOST_TIMES_THE_IMPORT)


if __name__ == "__main__":
    sys.exit(main())
