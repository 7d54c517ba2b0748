"""How long the whole `ckptlaunch plan` process takes, and how much memory, beside importing its libraries.

    python benchmarks/planning.py [--repeats 15]

The target is within twice the baseline, or three times where nothing fits, and under 100 MiB. A time is the
process's own processor time, user and system, so that other work on the machine hardly moves it.
"""

import argparse
import compileall
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from statistics import median

PLAN = [str(Path(sys.executable).with_name("ckptlaunch")), "plan"]
FULL = ["--mode", "full"]
LARGE_BATCH = ["--global-batch", "4096"]
ONE_NODE = ["--gpus", "8", "--gpu-type", "h100"]
COMMANDS = {
    "baseline": [sys.executable, "-c", "import click, jinja2, yaml, rich.console, rich.table"],
    "405B, 512 GPUs": [*PLAN, "--model", "405b", "--gpus", "512"],
    "405B, 5,120 GPUs": [*PLAN, "--model", "405b", "--gpus", "5120"],
    "405B full, 512 GPUs": [*PLAN, "--model", "405b", "--gpus", "512", "--mode", "full"],
    "405B, 512 GPUs, batch 4,096": [*PLAN, "--model", "405b", "--gpus", "512", *LARGE_BATCH],
    "405B full, 512 GPUs, batch 4,096": [*PLAN, "--model", "405b", "--gpus", "512", *LARGE_BATCH, *FULL],
    "8B full, a million tokens": [*PLAN, "--model", "Qwen3-8B", *FULL, *ONE_NODE, "--seq-len", "1024k"],
    "8B, 1 GPU (six batch splits)": [*PLAN, "--model", "8b"],
    "70B full, 1 GPU (nothing fits)": [*PLAN, "--model", "70b", "--mode", "full", "--host-memory", "64GiB"],
    "70B full, 1M tokens (nothing fits)": [*PLAN, "--model", "70b", *FULL, *ONE_NODE, "--seq-len", "1024k"],
}


def measure(command):
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in (0, 1):
        raise SystemExit(f"{' '.join(command)} failed")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--repeats", type=int, default=15)
    # pip compiles what it installs, the baseline's libraries among them. A checkout may lack its bytecode.
    compileall.compile_dir(find_spec("ckptlaunch").submodule_search_locations[0], quiet=1)
    # Interleaved, so that a busy moment on the machine hits every command alike.
    rounds = [
        {name: measure(command) for name, command in COMMANDS.items()}
        for _ in range(parser.parse_args().repeats)
    ]
    baseline = median(results["baseline"][0] for results in rounds)
    for name in COMMANDS:
        seconds, memory = (median(results[name][column] for results in rounds) for column in (0, 1))
        print(f"{name:36}{1000 * seconds:6.0f} ms  {seconds / baseline:5.2f}×  {memory:4.0f} MiB")


if __name__ == "__main__":
    main()
