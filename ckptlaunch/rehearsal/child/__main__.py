"""`python -m ckptlaunch.rehearsal.child FOLDER SCRIPT ARGS...`, as `rehearsal/child_process.py` starts it.

FOLDER holds request.json, and gets a line in `progress` for each stage and at the end result.json.
"""

import faulthandler
import gc
import json
import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any, NoReturn

import ckptlaunch
from ckptlaunch.common.patching import MissingNameError
from ckptlaunch.job import Job
from ckptlaunch.libraries.script import read_script
from ckptlaunch.rehearsal.child.containment import keep_off_the_hub
from ckptlaunch.rehearsal.child.hollow import NeedsValuesError
from ckptlaunch.spec.job_keys import spec_from_keys

_NO_GPU = ("not compiled with CUDA", "No CUDA GPUs", "no NVIDIA driver", "active drivers", "'CUDA' backend")


def _failure(error: BaseException) -> dict[str, str]:
    """Says whose fault an error is, with the traceback that Python would print for the script alone."""
    report = traceback.TracebackException.from_exception(error)
    _drop_our_frames(report)
    if isinstance(error, NeedsValuesError) or any(text in str(error) for text in _NO_GPU):
        report.stack[:] = [frame for frame in report.stack if f"{os.sep}torch{os.sep}" not in frame.filename]
        return {"failure": "weightless", "detail": "".join(report.format())}
    return {"failure": "script", "detail": "".join(report.format())}


def _drop_our_frames(report: traceback.TracebackException) -> None:
    package = str(Path(ckptlaunch.__file__).parent) + os.sep

    def is_ours(frame: traceback.FrameSummary) -> bool:
        calls_our_mode = "torch_function" in f"{frame.name} {frame.line}"
        return calls_our_mode or frame.filename.startswith((package, "<frozen runpy"))

    report.stack[:] = [frame for frame in report.stack if not is_ours(frame)]
    for earlier in (report.__cause__, report.__context__):
        if earlier is not None:
            _drop_our_frames(earlier)


def _end_with_the_parent(parent: int) -> None:
    """Kills this process group once the parent, which enforces the limits, has gone."""
    while os.getppid() == parent:
        time.sleep(1)
    os.killpg(0, signal.SIGKILL)


def _end(folder: Path, result: dict[str, Any]) -> NoReturn:
    """Writes the result and exits. An exception would let the script catch it, or save in a `finally`."""
    (folder / "result.json").write_text(json.dumps(result, default=str), encoding="utf-8")
    sys.stdout.flush()
    os._exit(0)


def _rehearse(folder: Path, words: list[str]) -> NoReturn:
    gc.disable()  # importing the libraries makes no garbage, and a great many objects
    keep_off_the_hub()  # before the imports below, which bind its functions
    from ckptlaunch.rehearsal.child.devices import KeepOnCpu
    from ckptlaunch.rehearsal.child.patch_order import install_patches
    from ckptlaunch.rehearsal.child.session import Session
    from ckptlaunch.runtime.rank import Rank
    from ckptlaunch.runtime.user_script import run_script

    def say(message: str) -> None:
        with (folder / "progress").open("a", encoding="utf-8") as progress:
            print(message, file=progress)

    def end(**result: Any) -> NoReturn:
        _end(folder, result | {"in_force": rank.in_force if rank else {}})

    request = json.loads((folder / "request.json").read_text(encoding="utf-8"))
    rank = Rank(request["plan"], read_script(words), ignore_fit=True) if "plan" in request else None
    spec = rank.planned if rank else spec_from_keys(Job(**request["job"]).given())
    session = Session(spec, planned=rank is not None, steps=request["steps"], say=say, end=end)
    install_patches(session, rank, folder)
    gc.freeze()
    gc.enable()
    say("running the script's set-up")
    with session.mode, session.ledger.running():
        if not spec.machine.on_cpu:
            session.patches.enter_context(KeepOnCpu())
        try:
            run_script(words)
        except SystemExit as stop:
            if stop.code:
                session.finish(failure="exit", detail=str(stop.code))
        except MissingNameError:
            raise  # no fault of the script's
        except Exception as error:
            session.finish(**_failure(error))
        session.finish()


def main(folder: Path, words: list[str]) -> None:
    faulthandler.enable()
    if os.getpgrp() == os.getpid():
        threading.Thread(target=_end_with_the_parent, args=(os.getppid(),), daemon=True).start()
    try:
        _rehearse(folder, words)
    except MissingNameError as error:
        _end(folder, {"failure": "library", "detail": str(error)})


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
