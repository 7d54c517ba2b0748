"""`python -m ckptlaunch.rehearsal.child FOLDER SCRIPT ARGS...`, as `rehearsal/child_process.py` starts it.

FOLDER holds order.json, and gets a line in `progress` for each stage and at the end result.json.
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
from ckptlaunch.libraries.script import read_script
from ckptlaunch.rehearsal.child.containment import keep_off_the_hub
from ckptlaunch.rehearsal.child.hollow import NeedsValuesError

_NO_GPU = ("not compiled with CUDA", "No CUDA GPUs", "no NVIDIA driver", "active drivers", "'CUDA' backend")


def _failure(error: BaseException) -> dict[str, str]:
    """The traceback as Python would print it without us: from the script's first frame, and none of ours."""
    report = traceback.TracebackException.from_exception(error)
    ours, pending = str(Path(ckptlaunch.__file__).parent) + os.sep, [report]
    while pending:
        one = pending.pop()
        one.stack[:] = [
            f
            for f in one.stack
            if not f.filename.startswith((ours, "<frozen runpy"))
            and "torch_function" not in f"{f.name} {f.line}"
        ]
        pending += filter(None, (one.__cause__, one.__context__))
    weightless = isinstance(error, NeedsValuesError) or any(text in str(error) for text in _NO_GPU)
    if weightless:
        report.stack[:] = [f for f in report.stack if f"{os.sep}torch{os.sep}" not in f.filename]
    return {"failure": "weightless" if weightless else "script", "detail": "".join(report.format())}


def _end_with_the_parent(parent: int) -> None:
    """The parent enforces the limits, and cannot end this process if it is killed itself."""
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
    keep_off_the_hub()
    from ckptlaunch.rehearsal.child.devices import CudaIsHere
    from ckptlaunch.rehearsal.child.patch_order import install_patches
    from ckptlaunch.rehearsal.child.session import Session
    from ckptlaunch.runtime.rank import Rank
    from ckptlaunch.runtime.user_script import run_script

    def say(message: str) -> None:
        with (folder / "progress").open("a", encoding="utf-8") as progress:
            print(message, file=progress)

    def end(**result: Any) -> NoReturn:
        _end(folder, result | {"job": rank.job.to_dict()})

    order = json.loads((folder / "order.json").read_text(encoding="utf-8"))
    rank = Rank(order["plan"], read_script(words), ignore_fit=True)
    session = Session(rank.job, order["planned"], order["steps"], say, end)
    install_patches(rank, session, folder)
    gc.freeze()
    gc.enable()
    say("running the script's set-up")
    with session.mode, session.ledger.running():
        if rank.job.gpu_type != "cpu":
            session.patches.enter_context(CudaIsHere())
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
