"""What accelerate starts on each rank: `python -m ckptlaunch.runtime RUN_FOLDER [--ignore-fit] SCRIPT ARGS...`."""

import importlib.util
import sys
import time
from pathlib import Path

import torch

from ckptlaunch.libraries.script import read_script
from ckptlaunch.runtime import accelerator
from ckptlaunch.runtime.cpu import use_cpu_ranks
from ckptlaunch.runtime.patching import run_script
from ckptlaunch.runtime.rank import Rank
from ckptlaunch.runtime.record import Recorder


def apply_plan(rank: Rank, recorder: Recorder) -> None:
    accelerator.install(rank, recorder)
    if importlib.util.find_spec("transformers"):
        from ckptlaunch.runtime import loading, trainer

        loading.Loader(rank).install()
        trainer.install(rank)


def main(folder: str, *words: str) -> None:
    ignore_fit = words[0] == "--ignore-fit"
    words = words[ignore_fit:]
    rank = Rank.from_folder(Path(folder), read_script(words), ignore_fit)
    recorder = Recorder(Path(folder).resolve(), rank.number)
    recorder.write()
    if rank.job.gpu_type == "cpu":
        use_cpu_ranks()
    apply_plan(rank, recorder)
    exit_code = 1
    try:
        run_script(words)
        exit_code = 0
    except SystemExit as stop:
        exit_code = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
        raise
    finally:
        recorder.write(exit_code=exit_code, ended=time.time())
        if exit_code == 0 and torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()  # left to the interpreter's exit, gloo can abort


if __name__ == "__main__":
    main(*sys.argv[1:])
