"""What accelerate starts on each rank: `python -m ckptlaunch.runtime RUN_FOLDER [--ignore-fit] SCRIPT ARGS...`."""

import importlib.util
import sys
import time
import traceback
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch

from ckptlaunch.common.patching import MissingNameError
from ckptlaunch.common.secrets import hide
from ckptlaunch.libraries.script import read_script
from ckptlaunch.runtime import accelerator, last_word
from ckptlaunch.runtime.cpu import use_cpu_ranks
from ckptlaunch.runtime.own_training import OwnTraining, stop_if_the_plan_is_bypassed
from ckptlaunch.runtime.preemption import release_sigterm
from ckptlaunch.runtime.rank import BAD_INPUT, Rank
from ckptlaunch.runtime.recorder import Recorder
from ckptlaunch.runtime.secret_settings import restore_secret_settings
from ckptlaunch.runtime.user_script import is_users_code, run_script

_LONGEST_ERROR = 4000


def _uses_transformers(rank: Rank) -> bool:
    """Whether to patch transformers. Importing it takes seconds, which a loop over another kind of model is spared."""
    training = rank.spec.training
    is_another_kind = not rank.estimated and training.is_own_loop and not training.has_adapters
    if is_another_kind and "from_pretrained" not in rank.script.names:
        return False
    return importlib.util.find_spec("transformers") is not None


def apply_plan(rank: Rank, recorder: Recorder) -> None:
    """Patches the libraries so that the script loads and trains as the plan says."""
    accelerator.install(rank, recorder)
    if _uses_transformers(rank):
        from ckptlaunch.runtime import auto_classes, loading, trainer

        auto_classes.pass_dtype_on()
        loading.Loader(rank).install()
        trainer.install(rank, recorder)


def _looking_after_the_script(rank: Rank, recorder: Recorder) -> AbstractContextManager[object]:
    """Watches over what the script does by hand: its own loop, and its own saving. A rehearsal needs neither."""
    if not rank.spec.training.uses_accelerate:
        OwnTraining(rank, recorder).install()
        return nullcontext()
    stop_if_the_plan_is_bypassed(rank, recorder)
    strategy, is_loop = rank.spec.layout.strategy, rank.spec.training.is_own_loop
    if not (strategy.is_sharded if is_loop else strategy.shards_weights):
        return nullcontext()
    from ckptlaunch.runtime import loop_guards
    from ckptlaunch.runtime.whole_weights import WholeWeights

    if is_loop:
        loop_guards.install(rank)
    saving = WholeWeights(rank, recorder)
    saving.install(_uses_transformers(rank))
    return saving.meetings.until_all_finish()


def _run_under_plan(words: tuple[str, ...], rank: Rank, recorder: Recorder, survive_sigterm: bool) -> None:
    restore_secret_settings(rank.spec)
    try:
        if rank.spec.machine.on_cpu:
            use_cpu_ranks(_uses_transformers(rank))
        apply_plan(rank, recorder)
        recorder.watch_updates()
        last_word.install(rank, recorder)
        if _uses_transformers(rank):
            from ckptlaunch.runtime.resume import Checkpoints

            Checkpoints(rank, recorder, survive_sigterm).install()
        with _looking_after_the_script(rank, recorder):
            run_script(words)
    except MissingNameError as error:
        rank.stop(str(error), BAD_INPUT)


def _ending(error: BaseException) -> dict[str, Any]:
    """Describes what ended the script, for the launcher's diagnosis."""
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error, SystemExit):
        raised_by_us = Path(frames[-1].filename).parent == Path(__file__).parent
        return {"exit_code": _exit_code(error), "stopped_by_plan": raised_by_us}
    texts = ["".join(traceback.format_exception_only(each)).strip() for each in _with_its_causes(error)]
    places = [f"{frame.filename}:{frame.lineno}" for frame in frames if is_users_code(frame.filename)]
    return {
        "exit_code": 1,
        "errors": [hide(text)[:_LONGEST_ERROR] for text in texts],
        "where": places[-1] if places else None,
    }


def _exit_code(stop: SystemExit) -> int:
    """The code with which Python will exit."""
    if isinstance(stop.code, int):
        return stop.code % 256
    return 0 if stop.code is None else 1


def _with_its_causes(error: BaseException) -> list[BaseException]:
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return chain


def main(folder: str, *words: str) -> None:
    ignore_fit = words[0] == "--ignore-fit"
    if ignore_fit:
        words = words[1:]
    survive_sigterm = release_sigterm()
    rank = Rank.from_folder(Path(folder), read_script(words), ignore_fit)
    recorder = Recorder(Path(folder).resolve(), rank.number)
    recorder.write()
    ending: dict[str, Any] = {"exit_code": 0}
    try:
        _run_under_plan(words, rank, recorder, survive_sigterm)
    except BaseException as error:
        ending = _ending(error)
        raise
    finally:
        recorder.write(**ending, ended=time.time(), **rank.findings())
        if ending["exit_code"] == 0 and recorder.is_in_the_rank and torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()  # left to the interpreter's exit, gloo can abort


if __name__ == "__main__":
    main(*sys.argv[1:])
