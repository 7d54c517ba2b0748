"""The estimate of host memory against the resident memory of real ranks, on random models of 100M parameters.

    python benchmarks/host_memory.py [NAME...]

On the tests' pretend cards, it compares the ranks' tensors with those of the estimate and their margin. The target
is an estimate that is never under the peak, and at most 10% over it. On CPU ranks, it compares all that the
command's processes hold with the plan's whole figure, which must never be under. It needs Linux and 5 GiB.
"""

import argparse
import contextlib
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
from resident_meter import PHASES, Board, watch_processes

sys.path.insert(0, str(Path(__file__).parents[1]))

from ckptlaunch import Job, make_plan
from ckptlaunch.common.units import MIB
from ckptlaunch.estimate import margin
from tests.support.launching import launch_environment, on_pretend_cards
from tests.support.warm.interception import starting_python_with
from tests.support.warm.warm_process import WarmProcess

TARGET = 0.10
SCRIPT = Path(__file__).with_name("host_memory_script.py")
SIZES = {"vocab_size": 12_000, "hidden_size": 768, "num_hidden_layers": 12}
HEADS = {"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 64}
MODELS = {
    "dense": {"model_type": "llama", "intermediate_size": 2304},
    "experts": {
        "model_type": "qwen3_moe",
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 288,
    },
}
# The CPU's libraries would keep the scratch space of the products that a pretend card does.
NO_CACHED_SCRATCH = {
    "MKL_DISABLE_FAST_MM": "1",
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "0",
    "LRU_CACHE_CAPACITY": "1",
}
TORCH_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
JOB = {
    "model": "dense",
    "mode": "full",
    "gpus": 2,
    "strategy": "fsdp",
    "dtype": "bf16",
    "mixed_precision": "bf16",
    "seq_len": 16,
    "micro_batch": 1,
    "grad_accum": 1,
    "activation_checkpointing": "none",
    "offload": [],
}
LORA = {"mode": "lora", "lora_targets": ["q_proj", "v_proj"]}
QLORA = {"mode": "qlora", "lora_targets": ["q_proj", "v_proj"]}
CPU = {"gpu_type": "cpu", "mixed_precision": "no", "dtype": "fp32"}
STATE = ["optimizer", "params"]


class Case(NamedTuple):
    keys: dict
    phases: tuple[str, ...]
    under_run: bool = True  # or else with launch.sh
    on_a_small_card: bool = False  # which cannot hold the quantised model whole
    rank_zero_first: bool = False  # the worst order: the others convert the embeddings beside a whole copy


CASES = {
    "converted": Case(LORA | {"dtype": "fp32"}, ("load", "save"), rank_zero_first=True),
    "converted-4": Case(LORA | {"dtype": "fp32", "gpus": 4}, ("load",), rank_zero_first=True),
    "converted-launch.sh": Case({"dtype": "fp32"}, ("load",), under_run=False),
    "fused": Case(LORA | {"model": "experts"}, ("load",)),
    "fused-launch.sh": Case({"model": "experts", "mixed_precision": "no"}, ("load", "save"), under_run=False),
    "quantised": Case(QLORA, ("load", "save"), on_a_small_card=True),
    "quantised-4": Case(QLORA | {"gpus": 4}, ("load",), on_a_small_card=True),
    "quantised-offload": Case(QLORA | {"offload": STATE}, ("load", "training"), on_a_small_card=True),
    "ddp": Case({"dtype": "fp32", "strategy": "ddp"}, ("save",)),
    "fsdp": Case({}, ("load", "save", "resume")),
    "fsdp-offload": Case({"offload": STATE}, ("load", "training", "save")),
    "zero2-offload": Case(
        {"strategy": "zero2", "offload": ["optimizer"]}, ("load", "training", "save", "resume")
    ),
    "zero3-offload": Case({"strategy": "zero3", "offload": STATE}, ("load", "training", "save", "resume")),
    "cpu-converted": Case(CPU | LORA, ("peak",)),
    "cpu-fused": Case(CPU | LORA | {"model": "experts", "dtype": "bf16"}, ("peak",)),
    "cpu-quantised": Case(CPU | QLORA, ("peak",)),
    "cpu-offload": Case(CPU | {"offload": STATE}, ("peak",)),
}


def make_models(folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    for name, settings in MODELS.items():
        config = AutoConfig.for_model(**SIZES, **HEADS, **settings)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / name)


def job_of(case: Case, models: Path) -> dict:
    job = {"gpu_type": "h100"} | JOB | case.keys
    job["model"] = str(models / job["model"])
    if case.on_a_small_card:
        on_a_large_card = make_plan(Job(**job)).memory
        job |= {"gpu_memory": on_a_large_card.context_bytes + on_a_large_card.phases["load"], "headroom": 0.0}
    return job


def estimated(case: Case, job: dict) -> dict[str, int]:
    plan = make_plan(Job(**job))
    memory = plan.memory if case.under_run else plan.memory_without_run
    assert memory.loads_on_host == case.on_a_small_card
    if plan.spec.machine.on_cpu:
        return {"peak": max(memory.host_phases[phase] for phase in PHASES)}
    return {phase: size - margin.processes(plan.spec.machine) for phase, size in memory.host_phases.items()}


def measured(case: Case, job: dict, folder: Path) -> dict[str, int]:
    (folder / "job.yaml").write_text(json.dumps(job))
    ckptlaunch = [sys.executable, "-m", "ckptlaunch"]
    options = ["--job", "job.yaml", "--out", "run"]
    script = [str(SCRIPT), "--model_name_or_path", job["model"], "--dtype", TORCH_DTYPES[job["dtype"]]]
    script += ["--rank_zero_first", str(case.rank_zero_first)]
    script += ["--output_dir", "out", "--report_to", "none", "--max_steps"]
    if not case.under_run:
        subprocess.run([*ckptlaunch, "plan", *options], cwd=folder, check=True, capture_output=True)
        return launch(["bash", "run/launch.sh", *script, "2"], job, folder)
    peaks = launch([*ckptlaunch, "run", "--ignore-fit", *options, *script, "2"], job, folder)
    if "resume" in case.phases:
        peaks["resume"] = launch([*ckptlaunch, "run", "--resume", *options, *script, "3"], job, folder)[
            "load"
        ]
    return peaks | {"peak": max(peaks.values())}


def launch(command: list[str], job: dict, folder: Path) -> dict[str, int]:
    board = Board(folder, job["gpus"], new=True)
    log = folder / "log.txt"
    with log.open("w") as output, devices_for(job):
        variables = launch_environment() | {"USE_HUB_KERNELS": "0"}
        process = psutil.Popen(command, cwd=folder, env=variables, stdout=output, stderr=output)
        if job["gpu_type"] == "cpu":
            watch_processes(board, process)
        if process.wait():
            sys.exit(log.read_text()[-4000:])
    return board.peaks()


@contextlib.contextmanager
def devices_for(job: dict) -> Iterator[None]:
    if job["gpu_type"] == "cpu":  # forked ranks would share their libraries' pages
        with starting_python_with(lambda command: None):
            yield
    else:
        with on_pretend_cards(job["gpus"]):
            yield


def compare(name: str, models: Path, folder: Path) -> int:
    """Prints a case's rows, and returns how many of them miss their target."""
    case = CASES[name]
    job = job_of(case, models)
    estimate, peaks = estimated(case, job), measured(case, job, folder)
    most = math.inf if job["gpu_type"] == "cpu" else TARGET
    misses = 0
    for phase in case.phases:
        error = estimate[phase] / peaks[phase] - 1
        row = f"{name:22}{phase:10}{peaks[phase] / MIB:8.0f} MiB{estimate[phase] / MIB:8.0f} MiB{error:+9.1%}"
        if not 0 <= error <= most:
            misses += 1
            row += "  missed"
        print(row, flush=True)
    return misses


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(CASES)}; all by default")
    names = parser.parse_args().names or list(CASES)
    if unknown := [name for name in names if name not in CASES]:
        parser.error(f"there is no case {unknown[0]}")
    os.environ.update(NO_CACHED_SCRATCH)
    misses = 0
    with (
        tempfile.TemporaryDirectory() as temporary,
        contextlib.closing(WarmProcess()) as warm,
        starting_python_with(warm.start),
    ):
        models = Path(temporary)
        make_models(models)
        print(f"{'':22}{'phase':10}{'measured':>12}{'estimated':>12}{'error':>9}")
        for name in names:
            with tempfile.TemporaryDirectory(dir=temporary) as folder:
                misses += compare(name, models, Path(folder))
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
