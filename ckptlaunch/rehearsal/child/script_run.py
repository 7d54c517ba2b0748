"""Run the script under a session, and say whose fault it is if it fails."""

import errno
import gc
import os
import traceback
from pathlib import Path
from typing import Any, NoReturn

import ckptlaunch
from ckptlaunch.common.patching import MissingNameError
from ckptlaunch.job import Job
from ckptlaunch.libraries.script import read_script
from ckptlaunch.rehearsal.child.native_files import redirect_native_files
from ckptlaunch.rehearsal.child.no_saves import keep_off_the_hub
from ckptlaunch.rehearsal.child.parent import Parent
from ckptlaunch.rehearsal.containment.file_view import FileView
from ckptlaunch.rehearsal.containment.scratch import Scratch
from ckptlaunch.spec.job_keys import spec_from_keys
from ckptlaunch.weightless.hollow import NeedsValuesError

_NO_GPU = ("not compiled with CUDA", "No CUDA GPUs", "no NVIDIA driver", "active drivers", "'CUDA' backend")
_REFUSALS = (errno.EACCES, errno.EROFS, errno.EOVERFLOW, errno.EXDEV)  # how containment says no


def _failure(error: BaseException) -> dict[str, str]:
    """Says whose fault an error is, with the traceback that Python would print for the script alone."""
    from ckptlaunch.rehearsal.child.batches import EmptyBatchError

    if isinstance(error, EmptyBatchError):
        return {"failure": "empty"}
    report = traceback.TracebackException.from_exception(error)
    _drop_our_frames(report)
    if isinstance(error, NeedsValuesError) or any(text in str(error) for text in _NO_GPU):
        report.stack[:] = [frame for frame in report.stack if f"{os.sep}torch{os.sep}" not in frame.filename]
        return {"failure": "weightless", "detail": "".join(report.format())}
    if isinstance(error, OSError) and error.errno in _REFUSALS:
        return {"failure": "refused", "detail": "".join(report.format())}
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


def rehearse(
    request: dict[str, Any], words: list[str], parent: Parent, scratch: Scratch, view: FileView | None
) -> NoReturn:
    gc.disable()  # importing the libraries makes no garbage, and a great many objects
    keep_off_the_hub()  # before the imports below, which bind its functions
    from ckptlaunch.rehearsal.child.devices import KeepOnCpu
    from ckptlaunch.rehearsal.child.patch_order import install_patches
    from ckptlaunch.rehearsal.child.session import Session
    from ckptlaunch.runtime.rank import Rank
    from ckptlaunch.runtime.user_script import run_script

    def end(**result: Any) -> NoReturn:
        parent.end(**result, in_force=rank.in_force if rank else {})

    rank = Rank(request["plan"], read_script(words), ignore_fit=True) if "plan" in request else None
    spec = rank.planned if rank else spec_from_keys(Job(**request["job"]).given())
    session = Session(
        spec,
        planned=rank is not None,
        steps=request["steps"],
        kernel_packages=request["kernel_packages"],
        say=parent.say,
        end=end,
    )
    install_patches(session, rank, scratch.path)
    if view is not None:
        redirect_native_files(view)
    gc.freeze()
    gc.enable()
    parent.say("running the script's set-up")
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
