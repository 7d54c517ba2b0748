"""A real SLURM of two nodes on loopback, in a scratch folder."""

import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.support.launching import free_port, wait_for

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch")
_PATH = f"{os.environ['PATH']}{os.pathsep}/usr/sbin"
_HOST = socket.gethostname().partition(".")[0]
_CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.sock,cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmdPidFile={folder}/%n.pid
SlurmctldPidFile={folder}/controller.pid
SlurmdLogFile={folder}/%n.log
SlurmctldLogFile={folder}/controller.log
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[1]} CPUs=2 RealMemory=8000
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port={ports[2]} CPUs=2 RealMemory=8000
PartitionName=train Nodes=n1,n2 State=UP
"""


def can_start():
    if os.geteuid() != 0 or not all(shutil.which(program, path=_PATH) for program in PROGRAMS):
        return False
    try:
        return socket.gethostbyname(_HOST).startswith("127.")  # the daemons listen on this address
    except OSError:
        return False


@contextlib.contextmanager
def cluster():
    """Yields the path of its slurm.conf."""
    with tempfile.TemporaryDirectory(prefix="slurm") as name, contextlib.ExitStack() as stack:
        folder = Path(name)  # short, as it holds sockets
        for part in ("state", "n1", "n2"):
            (folder / part).mkdir()
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o400)
        ports = [free_port() for _ in range(3)]
        (config := folder / "slurm.conf").write_text(_CONFIG.format(host=_HOST, ports=ports, folder=folder))
        variables = os.environ | {"SLURM_CONF": str(config), "PATH": _PATH}

        def start(*command):
            daemon = subprocess.Popen(
                command, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
            stack.callback(daemon.wait, 60)
            stack.callback(daemon.terminate)

        def ask(*command):
            return subprocess.run(command, env=variables, capture_output=True, text=True).stdout.split()

        files = (f"--{part}-file={folder}/munge.{part}" for part in ("key", "pid", "seed", "log"))
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.sock", *files)
        wait_for((folder / "munge.sock").exists, 30)
        start("slurmctld", "-D")
        start("slurmd", "-D", "-N", "n1")
        start("slurmd", "-D", "-N", "n2")
        wait_for(lambda: ask("sinfo", "--noheader", "--Node", "--format=%T") == ["idle", "idle"], 60)
        try:
            yield config
        finally:
            ask("scancel", "--partition=train")
            wait_for(lambda: not ask("squeue", "--noheader"), 90)
