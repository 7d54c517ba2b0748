"""What a rehearsal costs: Llama 3.1 70B, fully fine-tuned, as rank 0 of 64 H100s.

    python benchmarks/rehearsal.py [--repeats N]

The script is hard-coded, so the command also discovers its job. The targets are under 2 GiB of host memory and
at most 8 times the time that importing the Trainer takes. The two are run in turn, and the medians compared.
"""

import argparse
import contextlib
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

from ckptlaunch.common.units import GIB
from ckptlaunch.models.catalogue import CATALOGUE

MEMORY_TARGET, TIME_TARGET = 2 * GIB, 8
SCRIPT = """\
import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

model = AutoModelForCausalLM.from_pretrained("llama-70b", dtype=torch.bfloat16)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(128000, (512, 4096))]
arguments = TrainingArguments("out", per_device_train_batch_size=1, gradient_accumulation_steps=4, bf16=True)
Trainer(model, arguments, train_dataset=rows).train()
"""
IMPORT = [sys.executable, "-c", "from transformers import Trainer"]
REHEARSE = [
    sys.executable,
    "-m",
    "ckptlaunch",
    "rehearse",
    "--json",
    "--gpus",
    "64",
    "--gpu-type",
    "h100-80gb",
]


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    memory: int  # the most that the whole process tree held at once


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def cost_of(command, folder):
    start, cpu_start, memory = time.perf_counter(), cpu_seconds(), 0
    with (folder / "stdout").open("w") as stdout, (folder / "stderr").open("w") as stderr:
        process = psutil.Popen(command, cwd=folder, stdout=stdout, stderr=stderr)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            memory = max(
                memory, sum(p.memory_info().rss for p in (process, *process.children(recursive=True)))
            )
        time.sleep(0.05)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command, (folder / "stderr").read_text())
    return Cost(time.perf_counter() - start, cpu_seconds() - cpu_start, memory)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    os.environ["HF_HUB_OFFLINE"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "llama-70b").mkdir()
        (folder / "llama-70b" / "config.json").write_text(json.dumps(CATALOGUE["meta-llama/Llama-3.1-70B"]))
        (folder / "train.py").write_text(SCRIPT)
        cost_of(IMPORT, folder)  # warms the file cache
        pairs = [(cost_of(IMPORT, folder), cost_of([*REHEARSE, "train.py"], folder)) for _ in range(repeats)]
        report = json.loads((folder / "stdout").read_text())

    job, peak = report["job"], report["memory"]["peak_allocated_bytes"]
    print(
        f"{report['model']['parameters'] / 1e9:.1f}B parameters, {job['strategy']}, micro-batch {job['micro_batch']}: "
        f"traced {peak / GIB:.2f} GiB, formula {report['rehearsal']['formula_bytes'] / GIB:.2f} GiB\n"
    )
    baseline, rehearsal = (
        Cost(
            median(c.seconds for c in costs),
            median(c.cpu_seconds for c in costs),
            max(c.memory for c in costs),
        )
        for costs in zip(*pairs, strict=True)
    )
    print(f"{'':20}{'wall':>8}{'CPU':>9}{'host memory':>14}")
    for name, cost in (("import the Trainer", baseline), ("rehearse", rehearsal)):
        print(f"{name:20}{cost.seconds:6.1f} s{cost.cpu_seconds:7.1f} s{cost.memory / GIB:10.2f} GiB")
    ratio = rehearsal.seconds / baseline.seconds
    print(f"{'ratio':20}{ratio:7.1f}x{rehearsal.cpu_seconds / baseline.cpu_seconds:8.1f}x")
    met = ratio <= TIME_TARGET and rehearsal.memory < MEMORY_TARGET
    print(f"\nTargets of {TIME_TARGET}x and {MEMORY_TARGET // GIB} GiB: {'met' if met else 'missed'}")
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
