"""The cause of a failure, as it is read from what the machine recorded."""

import json

import pytest

from ckptlaunch.hardware.detect import oom_kills
from ckptlaunch.launch.diagnosis import Ending, diagnose


def test_the_kernels_own_count_confirms_an_oom_kill(tmp_path):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/job/step\n")
    (tmp_path / "sys/fs/cgroup/job").mkdir(parents=True)
    (tmp_path / "sys/fs/cgroup/job/memory.events").write_text("max 9\noom 3\noom_kill 1\n")
    report = {"node": 0, "exit_code": 1, "ranks": [], "died": {"rank": 0, "returncode": -9, "ended": 0}}
    counted, uncounted = (
        diagnose(Ending(0, [report], 1, oom_kills=kills)) for kills in (oom_kills(tmp_path), 0)
    )
    assert "the kernel's OOM killer ended it" in counted.explanation
    assert "may also have been killed by hand" in uncounted.explanation


def diagnosis_of(error):
    rank = {"rank": 0, "exit_code": 1, "ended": 0, "errors": [error]}
    return diagnose(Ending(0, [{"node": 0, "exit_code": 1, "ranks": [rank]}], 1))


def test_every_published_error_gets_its_cause(third_party_files):
    lines = (third_party_files / "faults" / "errors.jsonl").read_text().splitlines()
    errors = [json.loads(line) for line in lines]
    assert len(errors) >= 35
    assert [diagnosis_of(error["text"]).cause for error in errors] == [error["cause"] for error in errors]


@pytest.mark.parametrize(
    ("error", "cause", "in_next_step"),
    [
        ("RuntimeError: Triton Error [HIP]:  Code: 2, Messsage: out of memory", "gpu-oom", "--retries"),
        (
            "RuntimeError: CUDA driver error: invalid argument",
            "expandable-segments",
            "expandable_segments:False",
        ),
        ("AssertionError: Torch not compiled with CUDA enabled", "torch-cannot-use-gpu", "Install a torch"),
        ("CUDA error: uncorrectable NVLink error detected during the execution", "gpu-fault", "--resume"),
        (
            "Loss.cu:250: block: [0,0,0], thread: [3,0,0] Assertion `t >= 0` failed.",
            "device-assert",
            "resized",
        ),
        ("fatal error: Python.h: No such file or directory", "triton-build", "python3-dev"),
        ("GatedRepoError: 403 Client Error", "gated-model", "HF_TOKEN"),
        ("Expected to mark a variable ready only once", "ddp-unused-weights", "use_reentrant"),
        (
            "ncclInvalidUsage\nDuplicate GPU detected : rank 1 and rank 0",
            "duplicate-gpu",
            "CUDA_VISIBLE_DEVICES",
        ),
        ("NCCL WARN Bootstrap : no socket interface found", "network-setup", "GLOO_SOCKET_IFNAME"),
        ("ncclSystemError\nFailed to CUDA calloc 6291456 bytes", "gpu-oom", "--retries"),
        ("Failed to recv, got 0 bytes. Connection was likely closed.", "lost-peer", "other nodes' logs"),
        ("AssertionError: the labels are out of range", "script-error", "traceback"),
    ],
)
def test_an_error_gets_its_cause_and_a_next_step(error, cause, in_next_step):
    diagnosis = diagnosis_of(error)
    assert diagnosis.cause == cause
    assert in_next_step in diagnosis.next_step
