"""A loop with data-loader workers, whose last rank dies at its third step in the way that is named."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

GPU_OOM = (
    "CUDA out of memory. Tried to allocate 1.96 GiB. GPU 1 has a total capacity of 79.15 GiB of which "
    "1.12 GiB is free."
)
NCCL_TIMEOUT = (
    "[rank1]:[E ProcessGroupNCCL.cpp:632] [Rank 1] Watchdog caught collective operation timeout: "
    "WorkNCCL(SeqNum=7, OpType=ALLREDUCE, NumelIn=1, NumelOut=1, Timeout(ms)=600000) ran for 600041 "
    "milliseconds before timing out."
)


def script_error():
    return {}["labels"]


def gpu_oom():
    raise torch.OutOfMemoryError(GPU_OOM)


def oom_killer():
    os.kill(os.getpid(), signal.SIGKILL)


def nccl_timeout():
    print(NCCL_TIMEOUT, file=sys.stderr, flush=True)
    os.abort()


def disk_full():
    Path("/dev/full").write_bytes(b"weights")


def deepspeed_build():
    from deepspeed.ops.op_builder.cpu import CPUAdamBuilder

    os.environ["TORCH_EXTENSIONS_DIR"] = str(Path.cwd())
    builder = CPUAdamBuilder()
    builder.cxx_args = lambda: ["-include", "no-such-header.h"]
    builder.load()


def fp16_overflow():
    from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler

    scaler = DynamicLossScaler(1, scale_window=9, min_scale=1, delayed_shift=1, consecutive_hysteresis=False)
    scaler.update_scale(overflow=True)


def hang_on_exit():
    threading.Thread(target=time.sleep, args=(600,)).start()
    sys.exit(5)


def wait():
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    print("waiting\r", end="")
    Path(f"waiting-{os.environ.get('MASTER_PORT')}").touch()
    time.sleep(600)


def wait_deaf():
    wait()


def survive():
    pass


if sys.argv[1] == "wait_deaf":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
ranks = int(os.environ.get("WORLD_SIZE", "1"))
if ranks > 1:
    dist.init_process_group("gloo")
for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(16, 4), num_workers=1)):
    if step == 2 and int(os.environ.get("RANK", "0")) == ranks - 1:
        globals()[sys.argv[1]]()
    if ranks > 1:
        dist.all_reduce(batch)
