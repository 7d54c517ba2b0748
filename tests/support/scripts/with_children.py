"""A healthy script that does what is named with other processes, or with its output."""

import contextlib
import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist


def leaves_processes():
    subprocess.Popen(["sleep", "600"])
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    os.system("nohup sleep 600 &")
    multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,), daemon=True).start()
    if os.fork() == 0:
        time.sleep(600)


def leaves_a_deaf_talker():
    subprocess.Popen(["sh", "-c", "trap '' TERM; while :; do echo still here >&2; sleep 0.1; done"])


def leaves_a_saver():
    def save():
        time.sleep(13)
        Path("saved").touch()

    multiprocessing.get_context("fork").Process(target=save).start()


def fail(*_):
    raise torch.OutOfMemoryError("CUDA out of memory, in a child")


def has_children_that_fail():
    for end in (lambda: sys.exit(0), lambda: sys.exit(1), fail):
        if (child := os.fork()) == 0:
            end()
        os.waitpid(child, 0)
    worker = multiprocessing.get_context("fork").Process(target=fail)
    worker.start()
    worker.join()
    with contextlib.suppress(torch.OutOfMemoryError):
        list(torch.utils.data.DataLoader([1], num_workers=1, collate_fn=fail, multiprocessing_context="fork"))
    for path in Path("run").rglob("rank-*.json"):
        assert "exit_code" not in path.read_text()
    time.sleep(float(sys.argv[2]))


def prints_one_endless_line():
    for _ in range(int(sys.argv[2])):
        for stream in (sys.stdout, sys.stderr):
            stream.write("x" * 2**19)


has_peers = int(os.environ.get("WORLD_SIZE", "1")) > 1
if has_peers:
    dist.init_process_group("gloo")
globals()[sys.argv[1]]()
if has_peers:
    dist.barrier()
print("the script's last words")
