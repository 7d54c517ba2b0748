"""`accelerate launch`, run in this process so that a rank's real exit code is kept, and not just printed."""

import argparse
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

import psutil
from accelerate.commands.launch import launch_command, launch_command_parser
from accelerate.utils import prepare_simple_launcher_cmd_env
from torch._C._distributed_c10d import TCPStore
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from ckptlaunch.common import patching
from ckptlaunch.common.own_files import read_json, write_json
from ckptlaunch.common.run_folder import RunFolder
from ckptlaunch.common.signals import handling_signals
from ckptlaunch.launch.guardian import GRACE_SECONDS, signal_each
from ckptlaunch.launch.nodes import Node, is_loopback
from ckptlaunch.launch.peers import NodesDisagreeError, Peers, wait_for_main_node


class _Agent:
    """One node's launcher."""

    def __init__(self, folder: RunFolder) -> None:
        settings = read_json(folder.node_settings)
        self.folder = folder
        self.node = Node(**settings["node"])
        self.shared_settings = settings["shared"]
        self.hub_kernels_off = settings["hub_kernels_off"]  # the variables for that, if the plan has them on
        self.peers: Peers | None = None
        self.ended_the_ranks = False
        self.explained_the_wait = False

    def open_store(
        self, host: str, port: int, size: int, is_main: bool, timeout: timedelta, **more: Any
    ) -> Any:
        """Opens torchrun's store, and has the nodes compare their plans on it before any rank starts."""
        if not is_main:
            wait_for_main_node(self.node)
        elif is_loopback(host):  # torch would listen on every interface, with no authentication
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, port), family=family, backlog=4096)
            more["master_listen_fd"] = listener.detach()
        store = TCPStore(host, port, size, is_main, timeout, wait_for_workers=False, **more)
        if self.node.total > 1:
            self._agree_with(Peers(store, self.node))
        return store

    def _agree_with(self, peers: Peers) -> None:
        has_hub_kernels = bool(self.hub_kernels_off)
        agreed = peers.agree(
            self.shared_settings, self.folder.checkpoints.read(), has_hub_kernels=has_hub_kernels
        )
        if agreed.checkpoints:
            self.folder.checkpoints.write(agreed.checkpoints)
        if has_hub_kernels and not agreed.all_have_hub_kernels:
            os.environ.update(self.hub_kernels_off)  # which the ranks inherit
            print(
                "ckptlaunch: another node has no hub kernels, so none uses them.", file=sys.stderr, flush=True
            )
        self.peers = peers

    def watch(self) -> None:
        """Ends the ranks when they would only wait: for a node that has failed, or a rank that hangs as it exits."""
        time.sleep(1)
        while not self._is_hopeless():
            self._explain_a_long_exit()
            time.sleep(1)
        self.ended_the_ranks = True
        _keep_ending_children()

    def _is_hopeless(self) -> bool:
        failed_at = [rank["ended"] for rank in self.folder.ranks() if rank.get("exit_code")]
        if failed_at and time.time() - min(failed_at) > GRACE_SECONDS:
            return True
        return self.peers is not None and self.peers.another_has_failed()

    def _explain_a_long_exit(self) -> None:
        """Python waits for a finished script's own threads and processes. They may be saving, so they are left to."""
        ranks = self.folder.ranks()
        if self.explained_the_wait or not ranks or any(rank.get("exit_code") != 0 for rank in ranks):
            return
        if time.time() - max(rank["ended"] for rank in ranks) > GRACE_SECONDS and psutil.Process().children():
            self.explained_the_wait = True
            print(
                "ckptlaunch: the script has finished, and Python is waiting for its threads or multiprocessing "
                "children. Start them with daemon=True if the run should not wait.",
                file=sys.stderr,
                flush=True,
            )

    def launch(self, arguments: list[str]) -> dict[str, Any]:
        """Runs the ranks, and reports how they ended. `died` is the first exit that the launcher did not cause."""
        died: dict[str, Any]
        try:
            launch_command(launch_command_parser().parse_args(arguments))
        except ChildFailedError as error:
            rank, failure = error.get_first_failure()
            died = {"rank": rank, "returncode": failure.exitcode, "ended": failure.timestamp}
        except subprocess.CalledProcessError as error:
            died = {"rank": 0, "returncode": error.returncode, "ended": time.time()}
        except NodesDisagreeError as error:
            return {"exit_code": 2, "disagreement": str(error)}
        except KeyboardInterrupt:
            return {"exit_code": 128 + signal.SIGINT}
        except SystemExit as stop:  # how accelerate reports a signal
            return {"exit_code": stop.code if isinstance(stop.code, int) else 1}
        else:
            return {"exit_code": 0}
        return {"exit_code": 1, "died": None if self.ended_the_ranks else died}


def _run_lone_rank(arguments: argparse.Namespace) -> None:
    """Replaces accelerate's own, which reads the rank's stderr until the last process that inherited it has ended."""
    command, variables = prepare_simple_launcher_cmd_env(arguments)
    rank = subprocess.Popen(command, env=variables)

    def stop(number: int) -> None:
        if number != signal.SIGINT:  # Ctrl-C has reached the whole group
            rank.terminate()
        threading.Timer(GRACE_SECONDS, rank.kill).start()

    with handling_signals((signal.SIGINT, signal.SIGTERM, signal.SIGHUP), stop):
        if rank.wait():
            raise subprocess.CalledProcessError(rank.returncode, command)


def _keep_ending_children() -> NoReturn:
    """Sends SIGTERM once to each rank, even one that starts later, and SIGKILL after the grace period."""
    deadline = time.monotonic() + GRACE_SECONDS
    asked: set[psutil.Process] = set()
    while True:
        ranks = set(psutil.Process().children())
        signal_each(ranks - asked, signal.SIGTERM)
        asked |= ranks
        if time.monotonic() > deadline:
            signal_each(ranks, signal.SIGKILL)
        time.sleep(0.2)


def main(path: str, *arguments: str) -> int:
    # Kubeflow's settings for torchrun have been read already, and would overrule the plan's.
    for name in [name for name in os.environ if name.startswith("PET_")]:
        del os.environ[name]
    agent = _Agent(RunFolder(Path(path)))
    try:
        patching.replace(
            "torch.distributed.elastic.rendezvous.static_tcp_rendezvous:TCPStore", by=agent.open_store
        )
        patching.replace("accelerate.commands.launch:simple_launcher", by=_run_lone_rank)
        # This barrier waits five minutes for a node that has failed. The exchange of reports takes its place.
        patching.replace(
            "torch.distributed.elastic.agent.server.api:SimpleElasticAgent._exit_barrier", by=lambda _: None
        )
    except patching.MissingNameError as error:
        print(f"ckptlaunch: {error}", file=sys.stderr)
        return 2
    threading.Thread(target=agent.watch, daemon=True).start()
    report = agent.launch(list(arguments))
    report |= {"node": agent.node.rank, "ranks": agent.folder.ranks()}
    write_json(agent.folder.reports, [report])
    if agent.peers:
        write_json(agent.folder.reports, agent.peers.exchange(report))
    return int(report["exit_code"])


if __name__ == "__main__":
    exit_code = main(*sys.argv[1:])
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(exit_code)  # the watching thread may be inside the store, which aborts an orderly exit
