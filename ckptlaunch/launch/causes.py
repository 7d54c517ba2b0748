"""The ways a run dies: how each reads in the libraries' own words, and what to do about it."""

import re
from collections.abc import Sequence
from typing import NamedTuple


class Cause(NamedTuple):
    """One way for a run to die."""

    name: str
    explanation: str
    next_step: str
    pattern: str = ""  # finds it in a line of output, if it shows there


GPU_OOM = Cause(
    name="gpu-oom",
    explanation="The GPU ran out of memory.",
    next_step="Add --retries 2 to go on with a leaner plan, or plan for less with --gpu-memory. "
    "Check that --seq-len is the longest sample, and that nothing else is using the GPU.",
    pattern=r"(CUDA|HIP) (error: )?out of memory|torch\.(cuda\.)?OutOfMemoryError|CUBLAS_STATUS_ALLOC_FAILED"
    r"|Cuda failure (2 )?'out of memory'",
)
HOST_OOM = Cause(
    name="host-oom",
    explanation="The host ran out of memory.",
    next_step="Ask for more RAM, or give --host-memory what there really is so that the plan offloads less. Fewer "
    "data-loader workers help too.",
    pattern=r"DefaultCPUAllocator: (can't allocate|not enough) memory|^MemoryError|Cannot allocate memory"
    r"|DataLoader worker \(pid \d+\) is killed by signal: Killed",
)
LOST_PEER = Cause(
    name="lost-peer",
    explanation="It lost its connection to another rank or node.",
    next_step="Read the other nodes' logs for the first error, and check the network between them.",
    pattern=r"Connection (closed|reset) by (remote )?peer|ncclRemoteError|remote process exited|DistNetworkError",
)
# Earlier ones win: an error that is raised while another is handled holds both texts.
_SHOWN_IN_OUTPUT = (
    Cause(
        name="shared-memory",
        explanation="/dev/shm is too small.",
        next_step="Start the container with --shm-size=8g, mount a memory-backed volume there, or "
        "use fewer data-loader workers.",
        pattern=r"(insufficient|out of|unable to allocate) shared memory|while creating shared memory segment"
        r"|unable to write to file </torch_",
    ),
    GPU_OOM,
    HOST_OOM,
    Cause(
        name="disk-full",
        explanation="A file could not be written, as when the disk or the quota is full.",
        next_step="Make room, or change the script's output_dir or save_total_limit. "
        "Then run again with --resume and the same --out.",
        pattern=r"No space left on device|Disk quota exceeded|PytorchStreamWriter failed writing"
        r"|inline_container\.cc.*unexpected pos|basic_ios::clear: iostream error|File too large",
    ),
    Cause(
        name="deepspeed-build",
        explanation="DeepSpeed could not compile one of its ops.",
        next_step="Install g++, ninja and the CUDA toolkit of torch's own version. "
        "Or take DeepSpeed's optimizer out of the script and the job's deepspeed key: torch's needs no compiler.",
        pattern=r"(CUDAMismatch|MissingCUDA|MissingROCm)Exception|Unable to JIT load the \w+ op|'ds_opt_adam'"
        r"|Error building extension '((cpu|fused)_\w+|async_io|deepspeed_\w+)'",
    ),
    Cause(
        name="fp16-overflow",
        explanation="fp16 overflowed at every loss scale.",
        next_step="Use --mixed-precision bf16 if the GPU has it, else a lower learning rate or --mixed-precision no.",
        pattern=r"Current loss scale already at minimum",
    ),
    Cause(
        name="fp16-weights",
        explanation="fp16 mixed precision cannot train weights that are themselves fp16.",
        next_step="Load the model with --dtype fp32, or use --mixed-precision bf16.",
        pattern=r"Attempting to unscale FP16 gradients",
    ),
    Cause(
        name="nccl-timeout",
        explanation="A collective timed out: some rank never reached it, or the ranks cannot reach each other.",
        next_step="Look for work that only some ranks do, such as a slow save or uneven data, and raise the script's "
        "ddp_timeout if it is meant. At the first step, try NCCL_P2P_DISABLE=1 or "
        "NCCL_SOCKET_IFNAME, with NCCL_DEBUG=INFO.",
        pattern=r"Watchdog caught collective operation timeout|watchdog got stuck"
        r"|Timed out waiting \d+ms for (recv|send)",
    ),
    LOST_PEER,
)
SCRIPT_ERROR = Cause(
    name="script-error",
    explanation="The script failed.",
    next_step="Its traceback or last words are above, and in the log.",
)
PLAN = Cause(
    name="plan",
    explanation="ckptlaunch stopped it, as the script cannot run to this plan.",
    next_step="Make the change named there.",
)
CRASH = Cause(
    name="crash",
    explanation="It was ended by a signal, from outside or from native code.",
    next_step="Run again with PYTHONFAULTHANDLER=1 to see where it was.",
)
LAUNCHER = Cause(
    name="launcher", explanation="The launcher failed.", next_step="Its error is above, and in the log."
)
LOST_NODE = Cause(
    name="lost-node",
    explanation="It was stopped, or lost its network.",
    next_step="Read that node's log, then run again with --resume.",
)
NODES = Cause(
    name="nodes-disagree",
    explanation="No rank was started.",
    next_step="Run the same command on every node, each with its own rank; `--plan DIR` gives all one plan. "
    "--join-timeout sets how long they wait.",
)
INTERRUPTED = Cause(
    name="interrupted",
    explanation="Every rank was stopped.",
    next_step="--resume with the same --out goes on from a Trainer's last checkpoint.",
)
PREEMPTED = Cause(
    name="preempted",
    explanation="The Trainer saved and stopped, as it was asked to.",
    next_step="--resume with the same --out goes on from there.",
)


def recognise(texts: Sequence[str]) -> tuple[Cause, str] | None:
    """The cause that these errors or lines of output show, and the line that shows it."""
    lines = [line for text in texts for line in text.splitlines()]
    for cause in _SHOWN_IN_OUTPUT:
        for line in lines:
            if re.search(cause.pattern, line):
                return cause, line
    return None
