"""Fork, and make the copy look like a Python that has just been started with a command."""

import atexit
import concurrent.futures.thread
import contextlib
import gc
import importlib
import io
import os
import runpy
import signal
import site
import sys
import tempfile
import threading
import time
import traceback
import warnings
import weakref
from pathlib import Path

from tests.support.warm.interception import import_settings, starting_python_with

_OWN_PACKAGES = ("ckptlaunch", "tests", "sitecustomize")


class Forker:
    """Made in the warm process once the libraries are imported. Every fork inherits it for its own children."""

    def __init__(self, variables_at_start):
        self.settings = import_settings(os.environ)
        self.set_by_imports = dict(os.environ.items() - variables_at_start.items())
        self.installed_path = sys.path[1:]  # the warm process is started without PYTHONPATH

    def start(self, command, *, as_orphan=False):
        """Returns the id of a child that runs the command, or None if the libraries would load differently.

        `as_orphan` makes the child wait until this process has ended and another has adopted it.
        """
        if import_settings(self.set_by_imports | command.variables) != self.settings:
            return None
        wait_end, ready_end = os.pipe()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        leaving_parent = os.getpid() if as_orphan else None
        pid = os.fork()
        if pid == 0:
            self._live_as_child(command, mask, leaving_parent)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.close(ready_end)
        # This returns when the child closes its descriptors, and so has its session and group.
        os.read(wait_end, 1)
        os.close(wait_end)
        return pid

    def _live_as_child(self, command, mask, leaving_parent):
        """Never returns, since the frames below belong to the parent."""
        exit_code = 1
        try:
            _disown_parents_objects()
            _reset_signals(mask)
            _become_process(command)
            while os.getppid() == leaving_parent:
                time.sleep(0.001)
            self._become_interpreter(command)
            with starting_python_with(self.start):
                exit_code = _run(command.words)
                _shut_down()
        except BaseException:
            traceback.print_exc()
        finally:
            if exit_code < 0:
                signal.signal(-exit_code, signal.SIG_DFL)
                signal.raise_signal(-exit_code)
            os._exit(exit_code)

    def _become_interpreter(self, command):
        os.environ.clear()
        os.environ.update(self.set_by_imports | command.variables)
        tempfile.tempdir = None
        sys.dont_write_bytecode = bool(os.environ.get("PYTHONDONTWRITEBYTECODE"))
        _open_streams(command.unbuffered)
        _reseed()
        warnings.filterwarnings("error", module=r"ckptlaunch(\.|$)")  # as in pytest's own process

        is_module = command.words[0] == "-m"
        first = Path.cwd() if is_module else Path(command.words[0]).resolve().parent
        added = [
            Path(entry).absolute() for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry
        ]
        sys.path[:] = [str(first), *map(str, added), *self.installed_path]
        for name in list(sys.modules):
            if name.partition(".")[0] in _OWN_PACKAGES:
                del sys.modules[name]
        importlib.invalidate_caches()
        site.execsitecustomize()


def _disown_parents_objects():
    """Keeps the parent's objects from being finalised here, which would close files and delete its folders."""
    gc.freeze()
    gc.enable()
    for finalizer in list(weakref.finalize._registry):
        finalizer.detach()
    concurrent.futures.thread._threads_queues.clear()  # a pool's threads, which the exit would wait for


def _reset_signals(mask):
    """As after exec: handlers are gone, and what was ignored or blocked still is."""
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) == signal.SIG_DFL:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _become_process(command):
    """What Popen does between fork and exec."""
    copies = [os.dup(descriptor) for descriptor in command.streams]
    for own, copy in enumerate(copies):
        os.dup2(copy, own)
    os.chdir(command.folder)
    if command.new_session:
        os.setsid()
    if command.process_group is not None:
        os.setpgid(0, command.process_group)
    if command.prepare:
        command.prepare()
    inherited = {int(path.name) for path in Path("/proc/self/fd").iterdir()}
    for descriptor in inherited - {0, 1, 2, *command.passed_descriptors}:
        with contextlib.suppress(OSError):  # the one that listed the folder is closed already
            os.close(descriptor)


def _open_streams(unbuffered):
    def text_stream(descriptor, **options):
        binary = os.fdopen(descriptor, "wb", buffering=0 if unbuffered else -1, closefd=False)
        return io.TextIOWrapper(binary, sys.stdout.encoding, write_through=unbuffered, **options)

    sys.stdin = sys.__stdin__ = os.fdopen(0, closefd=False)
    sys.stdout = sys.__stdout__ = text_stream(1, line_buffering=os.isatty(1))
    sys.stderr = sys.__stderr__ = text_stream(2, line_buffering=True, errors="backslashreplace")


def _reseed():
    """Ranks that drew the same numbers would hide weights that are never broadcast."""
    sys.modules["torch"].default_generator.seed()
    sys.modules["numpy"].random.seed()


def _run(words):
    """Runs a script or module as Python does. Returns its exit code, or minus the signal that it must die of."""
    try:
        if words[0] == "-m":
            sys.argv = words[1:]
            runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        else:
            sys.argv = words
            runpy.run_path(words[0], run_name="__main__")
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return (stop.code or 0) % 256
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException as error:
        sys.excepthook(type(error), error, error.__traceback__)
        return -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _shut_down():
    """The part of Python's exit that others can see. Taking the modules apart would only cost seconds."""
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
