"""The cause of a failure, as it is read from what the machine recorded."""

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
