"""How many processes start, where, and whether they can find each other."""

from math import prod

from ckptlaunch.check.launch import Launch
from ckptlaunch.check.rules.definition import Fault, Faults, rule
from ckptlaunch.libraries.accelerate_keys import MESH_DIMENSIONS


@rule("warning")
def num_processes_missing(launch: Launch) -> Faults:
    """No `num_processes`, so the launch needs it as a flag."""
    setting = launch.option("num_processes")
    is_distributed = launch.option("distributed_type").value not in ("NO", None)
    if launch.accelerate and is_distributed and setting.value in (None, -1):
        message = "accelerate launch stops unless --num_processes is passed."
        yield Fault(setting, message, "Add num_processes, the GPUs of all nodes together.")


@rule("error")
def num_processes_is_total(launch: Launch) -> Faults:
    """`num_processes` does not match the nodes, the GPU ids or the GPUs that you named."""
    setting = launch.option("num_processes")
    total = setting.positive
    if total is None or launch.distributed_type in ("NO", None):
        return
    nodes = launch.option("num_machines").positive or 1
    per_node = total // nodes
    ids = launch.option("gpu_ids")
    listed = len(ids.value.split(",")) if isinstance(ids.value, str) and ids.value != "all" else None
    gpus = launch.flags.get("gpus", total)
    if total % nodes != 0:
        yield Fault(
            setting,
            f"num_processes counts all nodes, so {total} over {nodes} starts {per_node} on each and "
            "changes the global batch.",
            f"Use {nodes} × the GPUs of one node.",
        )
    elif listed == 1 and nodes == 1 and launch.distributed_type == "MULTI_GPU":
        yield Fault(ids, "MULTI_GPU refuses a single GPU id.", 'List more, or use distributed_type "NO".')
    elif listed and listed < per_node:
        message = f"{per_node} processes on a node would share {listed} GPU ids, and the extra ones crash."
        yield Fault(ids, message, "List one id for each process, or write all.")
    elif gpus != total:
        outcome = f"{gpus - total} stay idle" if gpus > total else "the extra processes crash"
        message = f"num_processes is {total} in all, and there are {gpus} GPUs: {outcome}."
        yield Fault(setting, message, f"Set it to {gpus}, or pass --num_processes {gpus}.", "warning")


@rule("error", repaired_by_run=True)
def rendezvous_fails(launch: Launch) -> Faults:
    """Several nodes have no address, port or rank by which to meet."""
    nodes = launch.option("num_machines").positive or 1
    if nodes == 1 or launch.accelerate is None:
        return
    launcher = launch.option("deepspeed_multinode_launcher")
    if launch.distributed_type == "DEEPSPEED" and launcher.value != "standard":
        if not launch.option("deepspeed_hostfile").value:
            message = (
                "DeepSpeed's own multi-node launcher is used, and it has no hostfile to find the nodes by."
            )
            yield Fault(launcher, message, "Set deepspeed_multinode_launcher to standard.", "warning")
        return
    address = launch.option("main_process_ip")
    if not address.value and not launch.launcher.is_flag(address):
        message = "The nodes have no main_process_ip, so they hang unless it is passed as a flag."
        yield Fault(address, message, "Add the address of node 0.", "warning")
    elif address.value in ("127.0.0.1", "localhost"):
        message = "main_process_ip is each node's own loopback, so nodes on different machines never meet."
        yield Fault(address, message, "Use the address of node 0.", "warning")
    port = launch.option("main_process_port")
    if port.whole == 0:
        yield Fault(port, "With port 0 each node picks another port, and they never meet.", "Use 29500.")
    rank = launch.option("machine_rank")
    if (rank.whole or 0) >= nodes:
        message = f"machine_rank is {rank.whole}, and {nodes} nodes count from 0."
        yield Fault(rank, message, f"Use 0 to {nodes - 1}.")
    elif not launch.launcher.is_flag(rank):
        message = "Nodes that share this file all get the same machine_rank, and hang."
        yield Fault(rank, message, "Pass each node its own --machine_rank.", "note")


@rule("warning", repaired_by_run=True)
def accidental_dataparallel(launch: Launch) -> Faults:
    """One process sees several GPUs, so the Trainer falls back to `nn.DataParallel`."""
    if launch.distributed_type != "NO" or launch.sets_variable("CUDA_VISIBLE_DEVICES"):
        return
    ids = launch.option("gpu_ids").value
    if ids in (None, "all"):
        seen = max(launch.told("gpus") or 1, launch.option("num_processes").positive or 1)
    else:
        seen = len(str(ids).split(","))
    if seen > 1 and launch.job_value("mode") != "qlora":
        yield Fault(
            launch.option("distributed_type"),
            f"One process starts and sees {seen} GPUs. The Trainer then uses the slow nn.DataParallel and "
            f"multiplies the batch by {seen}; TRL stops.",
            'Use MULTI_GPU, or gpu_ids: "0".',
        )


@rule("warning")
def multi_cpu_starts_one_process(launch: Launch) -> Faults:
    """`MULTI_CPU` without an MPI hostfile starts a single process."""
    setting = launch.option("num_processes")
    asks_for_several = (setting.positive or 1) > 1
    has_hostfile = launch.option("mpirun_hostfile").value
    if launch.distributed_type == "MULTI_CPU" and asks_for_several and not has_hostfile:
        message = f"MULTI_CPU starts one process, not {setting.positive}, unless it goes through mpirun."
        yield Fault(setting, message, "Add mpirun_config with an mpirun_hostfile.")


@rule("error")
def parallelism_mismatch(launch: Launch) -> Faults:
    """The sizes in `parallelism_config` do not suit the processes or the FSDP version."""
    sizes = {name: launch.option(f"parallelism_config_{name}_size").positive or 1 for name in MESH_DIMENSIONS}
    total = prod(sizes.values())
    if total == 1 or launch.distributed_type == "NO":
        return
    section = launch.option("parallelism_config")
    processes = launch.option("num_processes").positive
    if launch.fsdp:
        lacks_fsdp2 = launch.fsdp.version == 1
    else:
        lacks_fsdp2 = sizes["cp"] > 1  # without FSDP, only this size is refused
    if sizes["cp"] > 1 and sizes["sp"] > 1:
        yield Fault(section, "accelerate refuses context and sequence parallelism together.", "Keep one.")
    elif processes and total != processes and sizes["sp"] == 1:
        product = " × ".join(f"{name} {size}" for name, size in sizes.items() if size > 1)
        message = f"accelerate stops, as {product} is not num_processes ({processes})."
        yield Fault(section, message, "Make them equal.")
    elif lacks_fsdp2:
        message = "accelerate refuses these sizes without FSDP2."
        yield Fault(section, message, "Use FSDP with fsdp_version: 2.")
    elif sizes["dp_replicate"] > 1 and sizes["dp_shard"] == 1 and max(sizes["cp"], sizes["tp"]) > 1:
        message = (
            "accelerate refuses copies of the model beside a cp or tp size, unless each copy is sharded."
        )
        yield Fault(section, message, "Move the ranks from dp_replicate_size to dp_shard_size.")
    elif launch.fsdp and sizes["dp_shard"] == sizes["cp"] == 1:
        message = "accelerate stops, as FSDP has no ranks to shard over."
        yield Fault(section, message, "Raise dp_shard_size above 1.")


@rule("warning", repaired_by_run=True)
def nccl_p2p_hang(launch: Launch) -> Faults:
    """Several cards without peer-to-peer, and nothing turns it off."""
    gpu = launch.gpu
    if gpu is None or gpu.peer_to_peer or (launch.gpus or 1) == 1 or launch.sets_variable("NCCL_P2P_DISABLE"):
        return
    accelerate_turns_it_off = launch.accelerate and gpu.name.startswith("rtx-40")
    if not accelerate_turns_it_off:
        message = f"The {gpu.name} has no working peer-to-peer, so NCCL can hang at the first collective."
        yield Fault(launch.option("num_processes"), message, "Export NCCL_P2P_DISABLE=1.")
