"""Write the compatibility fixtures with a release's own code.

    python -m tests.compatibility.record_release CHECKOUT

CHECKOUT is a checkout of the release. The fixtures go to a folder named after its version, and are never edited.
"""

import contextlib
import importlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import click

A100 = "--gpu-type a100-80gb --host-memory 1TiB"
T4 = "--gpu-type t4 --gpus 1 --host-memory 64GiB"
SCRIPT = "-m trl.scripts.sft --model_name_or_path Qwen/Qwen3-8B --use_peft --max_length 1024"

PLAN_FOLDERS = {
    "one-gpu": (
        "--model Qwen/Qwen3-8B --mode qlora --seq-len 4k --gpus 1 --gpu-type rtx-4090 --host-memory 64GiB "
        "--lora-rank 32 --lora-alpha 64 --lora-dropout 0.1 --lora-targets q_proj,v_proj --quant fp4 "
        "--double-quant false --optimizer paged_adamw_8bit --trainer trl --tokens 500M --eval-batch 0"
    ),
    "fsdp2": (
        f"--model meta-llama/Llama-3.1-8B --mode full --seq-len 8k --gpus 8 {A100} --strategy fsdp "
        "--global-batch 64 --activation-checkpointing 20 --offload activations --reduce-dtype fp32 "
        "--gpu-link 200 --env NCCL_DEBUG=INFO --accelerate '{main_process_port: 29600}'"
    ),
    "zero3-slurm": (
        f"--model Qwen/Qwen2.5-32B --mode full --seq-len 2k --gpus 16 --nodes 2 {A100} --strategy zero3 "
        "--offload optimizer --node-link 400Gbps --deepspeed '{steps_per_print: 50}' "
        "--slurm --slurm-option partition=train --slurm-option time=4:00:00 --slurm-setup 'module load cuda'"
    ),
}
# Each way in which a command can end without a launch, and each shape of JSON.
COMMANDS = [
    "--help",
    "-h",
    "--version",
    "no-such-command",
    "presets",
    "models",
    "gpus",
    f"plan --json --model 8b --mode full --gpus 8 {A100} --tokens 1B",
    f"plan --json --model 8b --mode full {T4}",
    f"plan --json --gpus 2 {A100} {SCRIPT}",
    f"plan --json --gpus 2 {A100} --strategy ddp -m json.tool",
    "plan --model 8b --mode no-such-mode",
    "plan --no-such-flag",
    f"compare --json --model 1b --mode lora,qlora {T4}",
    f"compare --model 405b --mode full {T4}",
    "compare --model 8b --gpus none",
    "check --json fsdp.yaml",
    f"check --json fsdp.yaml --model 8b {A100} -- --bf16 --gradient_checkpointing --per_device_train_batch_size 1",
    "check --json faulty.yaml",
    "check --each fsdp.yaml model/config.json",
    "check no-such-file.yaml",
    f"run --dry-run --gpus 2 {A100} {SCRIPT}",
    f"run --dry-run {T4} --gpu-memory 4GiB {SCRIPT}",
    "run",
    f"rehearse --json {T4} train.py",
    f"rehearse {T4} --gpu-memory 64MiB train.py",
    "rehearse",
]
# Other packages' `__all__` only serve ckptlaunch's own imports: the manual says which names are public.
PACKAGES = ["ckptlaunch", "ckptlaunch.job", "ckptlaunch.runtime"]
# What the manual names besides. The oracle is left out: it is a tool for ckptlaunch's own tests.
FUNCTIONS = [
    "ckptlaunch:Job",
    "ckptlaunch:Job.to_dict",
    "ckptlaunch:Plan.to_dict",
    "ckptlaunch:make_plan",
    "ckptlaunch:render_files",
    "ckptlaunch.runtime:checkpoint_blocks",
    "ckptlaunch.runtime.checkpointing:is_checkpointed",
    "ckptlaunch.runtime.offload.link:Link.allocate_host",
    "ckptlaunch.runtime.offload.link:Link.trim_host",
    "ckptlaunch.runtime.offload.link:Link.copy",
    "ckptlaunch.runtime.offload.link:Link.wait_for_compute",
    "ckptlaunch.runtime.offload.link:Link.wait_for_copy",
]
OTHER_NAMES = [
    "ckptlaunch:__version__",
    "ckptlaunch.cli:main",
    "ckptlaunch.runtime.cpu",
    "ckptlaunch.runtime.offload.stash:OffloadError",
]


def flags():
    """For each command, the flags that take a value and those that stand bare, hidden ones included."""
    from ckptlaunch.cli import main

    context = click.Context(main)
    found = {}
    for name in main.list_commands(context):
        options = [each for each in main.get_command(context, name).params if isinstance(each, click.Option)]
        found[name] = {
            "valued": [flag for option in options if not option.is_flag for flag in option.opts],
            "bare": [flag for option in options if option.is_flag for flag in option.opts],
        }
    return found


def job_keys(checkout):
    """For each key, its other spellings and, if it takes only certain words, what each of those means."""
    from ckptlaunch import InputError, Job
    from ckptlaunch.job.schema import KEYS

    def meaning(key, word):
        with contextlib.suppress(InputError):
            return Job(**{key: word}).to_dict()[key]
        return None

    source = "".join(path.read_text() for path in (checkout / "ckptlaunch" / "job").glob("*.py"))
    candidates = sorted(set(re.findall(r"[a-z][a-z0-9_-]*", source)))
    found = {}
    for key, declared in KEYS.items():
        takes_any_word = meaning(key, "nonsense") is not None
        meanings = {} if takes_any_word else {word: meaning(key, word) for word in candidates}
        found[key] = {
            "aliases": list(declared.aliases),
            "words": {word: value for word, value in meanings.items() if value is not None},
        }
    return found


def surface(checkout):
    from tests.compatibility import release

    tables = subprocess.check_output([sys.executable, "-m", "ckptlaunch.check.rules"], text=True)
    return {
        "flags": flags(),
        "job_keys": job_keys(checkout),
        "answers": {command: release.answer_to(command) for command in COMMANDS},
        "listed": {command: release.names_listed_by(command) for command in ("presets", "models", "gpus")},
        "rules": release.rules_in(tables),
        "exports": {package: importlib.import_module(package).__all__ for package in PACKAGES},
        "parameters": {name: release.parameters_of(name) for name in FUNCTIONS},
        "other_names": OTHER_NAMES,
    }


def record(checkout, scratch):
    import ckptlaunch
    from tests.compatibility import release
    from tests.support.commands import cli
    from tests.support.tiny_model import make_tiny_model

    assert Path(ckptlaunch.__file__).is_relative_to(checkout)
    target = release.RELEASE.with_name(ckptlaunch.__version__)
    (target / "jobs").mkdir(parents=True)
    tiny = make_tiny_model(scratch / "tiny")
    release.write_inputs(scratch, tiny)

    (target / "surface.json").write_text(json.dumps(surface(checkout), indent=1) + "\n")
    for name, options in PLAN_FOLDERS.items():
        result = cli("plan", *shlex.split(options), "--out", target / "plans" / name)
        assert result.exit_code == 0, result.output
    assert cli("rehearse", "--save", *T4.split(), "train.py").exit_code == 0
    shutil.copy("ckptlaunch.yaml", target / "jobs" / "saved-by-rehearse.yaml")
    shutil.copy(
        checkout / "presets" / "llama-3.1-70b-qlora-2x24gb" / "job.yaml", target / "jobs" / "preset.yaml"
    )
    run = release.interrupted_run(scratch / "training", tiny)
    shutil.copytree(
        run, target / "run", ignore=shutil.ignore_patterns("run.log")
    )  # the log names local paths


def main(checkout):
    sys.path.insert(0, str(checkout))
    os.environ.update(PYTHONPATH=str(checkout), HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        record(checkout, Path(scratch))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
