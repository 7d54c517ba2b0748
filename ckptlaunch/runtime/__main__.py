"""What accelerate starts on each rank: `python -m ckptlaunch.runtime RUN_FOLDER [--ignore-fit] SCRIPT ARGS...`."""

import importlib.util
import os
import sys
import time
import traceback
from pathlib import Path
from typing import Any

import torch

from ckptlaunch.common.patching import MissingNameError
from ckptlaunch.common.run_folder import run_secrets
from ckptlaunch.common.secrets import hide
from ckptlaunch.libraries.script import read_script
from ckptlaunch.runtime import accelerator
from ckptlaunch.runtime.cpu import use_cpu_ranks
from ckptlaunch.runtime.preemption import release_sigterm
from ckptlaunch.runtime.rank import Rank
from ckptlaunch.runtime.recorder import Recorder
from ckptlaunch.runtime.user_script import run_script

_LONGEST_ERROR = 4000


def _uses_transformers(rank: Rank) -> bool:
    """Importing it takes seconds, which a loop over some other kind of model is spared."""
    job = rank.job
    other_kind = not rank.estimated and job.trainer == "custom" and job.mode == "full"
    wanted = not other_kind or "from_pretrained" in rank.script.names
    return wanted and importlib.util.find_spec("transformers") is not None


def apply_plan(rank: Rank, recorder: Recorder) -> None:
    accelerator.install(rank, recorder)
    if _uses_transformers(rank):
        from ckptlaunch.runtime import loading, trainer

        loading.Loader(rank).install()
        trainer.install(rank)


def _run_under_plan(words: tuple[str, ...], rank: Rank, recorder: Recorder, survive_sigterm: bool) -> None:
    try:
        if rank.job.gpu_type == "cpu":
            use_cpu_ranks(_uses_transformers(rank))
        apply_plan(rank, recorder)
        recorder.watch_updates()
        if _uses_transformers(rank):
            from ckptlaunch.runtime import resume

            resume.install(rank, recorder, survive_sigterm)
        run_script(words)
    except MissingNameError as error:
        rank.stop(str(error), 2)


def _ending(error: BaseException, secrets: list[str]) -> dict[str, Any]:
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error, SystemExit):
        code = error.code % 256 if isinstance(error.code, int) else int(error.code is not None)
        ours = Path(frames[-1].filename).parent == Path(__file__).parent
        return {"exit_code": code, "stopped_by_plan": ours}
    chain: list[BaseException] = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    texts = ("".join(traceback.format_exception_only(each)).strip() for each in chain)
    libraries = (str(Path(__file__).parents[1]), sys.base_prefix + os.sep + "lib", "<")
    own = [f for f in frames if "-packages" not in f.filename and not f.filename.startswith(libraries)]
    return {
        "exit_code": 1,
        "errors": [hide(text, secrets)[:_LONGEST_ERROR] for text in texts],
        "where": f"{own[-1].filename}:{own[-1].lineno}" if own else None,
    }


def main(folder: str, *words: str) -> None:
    ignore_fit = words[0] == "--ignore-fit"
    words = words[ignore_fit:]
    survive_sigterm = release_sigterm()
    rank = Rank.from_folder(Path(folder), read_script(words), ignore_fit)
    recorder, planned = Recorder(Path(folder).resolve(), rank.number), rank.job.to_dict()
    recorder.write()
    ending: dict[str, Any] = {"exit_code": 0}
    try:
        _run_under_plan(words, rank, recorder, survive_sigterm)
    except BaseException as error:
        ending = _ending(error, run_secrets(words, os.environ))
        raise
    finally:
        in_force = {key: value for key, value in rank.job.to_dict().items() if value != planned[key]}
        recorder.write(**ending, ended=time.time(), in_force=in_force)
        if ending["exit_code"] == 0 and torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()  # left to the interpreter's exit, gloo can abort


if __name__ == "__main__":
    main(*sys.argv[1:])
