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
    r"|Cuda failure (2 )?'out of memory'|Failed to CUDA calloc|Triton Error \[(CUDA|HIP)\]:.* out of memory"
    r"|CUDNN_STATUS_ALLOC_FAILED|CUDA_ERROR_OUT_OF_MEMORY",
)
HOST_OOM = Cause(
    name="host-oom",
    explanation="The host ran out of memory.",
    next_step="Ask for more RAM, or set --host-memory to the RAM that is really there, so that the plan offloads "
    "less. Fewer data-loader workers help too.",
    pattern=r"DefaultCPUAllocator: (can't allocate|not enough) memory|^MemoryError|Cannot allocate memory"
    r"|DataLoader worker \(pid \d+\) is killed by signal: Killed",
)
LOST_PEER = Cause(
    name="lost-peer",
    explanation="It lost its connection to another rank or node.",
    next_step="Read the other nodes' logs for the first error, and check the network between them.",
    pattern=r"Connection (closed|reset) by (remote )?peer|ncclRemoteError|remote process exited|DistNetworkError"
    r"|Failed to recv, got 0 bytes",
)
# Earlier ones win: an error that is raised while another is handled holds both texts.
_SHOWN_IN_OUTPUT = (
    Cause(
        name="shared-memory",
        explanation="/dev/shm is too small.",
        next_step="Start the container with --shm-size=8g, mount a memory-backed volume there, or "
        "use fewer data-loader workers.",
        pattern=r"(insufficient|out of|unable to allocate) shared memory|while creating shared memory segment"
        r"|unable to write to file </torch_|failed to extend /dev/shm",
    ),
    Cause(
        name="expandable-segments",
        explanation="The driver refused a call, as vGPUs, WSL 2 and Jetson do for the allocator's expandable segments.",
        next_step="Run again with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:False. The allocator then wastes more "
        "memory, so raise --headroom too.",
        pattern=r"CUDA driver error: (operation not supported|unknown error|out of memory|invalid argument)",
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
        explanation="fp16 mixed precision cannot train weights that are themselves fp16 or bf16.",
        next_step="Load the model with --dtype fp32, or use --mixed-precision bf16. For QLoRA on a card without "
        "bf16, install TRL 1.20 or later, which leaves the adapters in fp32.",
        pattern=r"Attempting to unscale FP16 gradients|_unscale_cuda.? not implemented for 'BFloat16'",
    ),
    Cause(
        name="torch-cannot-use-gpu",
        explanation="This build of torch does not work with this driver or this card.",
        next_step="Install a torch that is built for the CUDA version that nvidia-smi shows, or update the driver. "
        "Builds for CUDA 13 have dropped the V100 and the P100.",
        pattern=r"NVIDIA driver on your system is too old|no kernel image is available|Found no NVIDIA driver"
        r"|CUDA driver version is insufficient|Torch not compiled with CUDA enabled|No (CUDA|HIP) GPUs are available"
        r"|PTX was compiled with an unsupported toolchain|unsupported display driver / cuda driver combination",
    ),
    Cause(
        name="gpu-fault",
        explanation="The GPU or its link reported a hardware error.",
        next_step="Look for Xid errors in the kernel's log, and report the node. Then run again on another, with "
        "--resume and the same --out.",
        pattern=r"uncorrectable (ECC|NVLink) error|GPU has fallen off the bus|cudaErrorECCUncorrectable",
    ),
    Cause(
        name="device-assert",
        explanation="A kernel met a value that is out of range, which is usually a token id, a label or a position.",
        next_step="Check that the embeddings were resized for any added tokens, and that no sample is longer than "
        "the model's positions. CUDA_LAUNCH_BLOCKING=1 shows the line.",
        pattern=r"device-side assert triggered|thread: \[[\d,]+\] Assertion `",
    ),
    Cause(
        name="triton-build",
        explanation="Triton could not compile its helper, which needs a C compiler and Python's headers.",
        next_step="Install gcc and the python3-dev package of this Python, or set CC.",
        pattern=r"Failed to find C compiler|fatal error: Python\.h|cuda_utils\.c'.*non-zero exit status",
    ),
    Cause(
        name="gated-model",
        explanation="The hub refused a gated model or data set.",
        next_step="Accept its terms on its page, then run `hf auth login` or export HF_TOKEN on every node.",
        pattern=r"(trying to|Cannot) access (a )?gated repo|GatedRepoError|is a gated dataset",
    ),
    Cause(
        name="ddp-unused-weights",
        explanation="DDP found a trained weight that got no gradient in a pass, or got two.",
        next_step="Freeze what the loss does not use, or set the script's ddp_find_unused_parameters. If it "
        "checkpoints by itself, give that use_reentrant=False.",
        pattern=r"Expected to have finished reduction in the prior iteration|mark a variable ready only once",
    ),
    Cause(
        name="duplicate-gpu",
        explanation="Two ranks were on the same GPU.",
        next_step="Check that CUDA_VISIBLE_DEVICES names each GPU once, that the script sets no device or device_map "
        "of its own, and that SLURM starts one task on each node.",
        pattern=r"Duplicate GPU detected",
    ),
    Cause(
        name="nccl-timeout",
        explanation="An exchange between the ranks timed out: some rank never reached it, or the ranks cannot "
        "reach each other.",
        next_step="Look for work that only some ranks do, such as a slow save or uneven data, and raise the script's "
        "ddp_timeout if the wait is expected. At the first step, try NCCL_P2P_DISABLE=1 or "
        "NCCL_SOCKET_IFNAME, with NCCL_DEBUG=INFO.",
        pattern=r"Watchdog caught collective operation timeout|watchdog got stuck"
        r"|Timed out waiting \d+ms for (recv|send)|store->get\(.*\) got error: (Socket Timeout|wait timeout)",
    ),
    LOST_PEER,
    Cause(
        name="network-setup",
        explanation="NCCL or gloo could not connect the ranks, usually as it chose the wrong network interface.",
        next_step="Set both NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to the interface that joins the nodes, and try "
        "NCCL_IB_DISABLE=1. NCCL_DEBUG=INFO shows the call that failed.",
        pattern=r"ncclSystemError|unhandled system error|Gloo connectFullMesh failed|no socket interface found",
    ),
)
SCRIPT_ERROR = Cause(
    name="script-error",
    explanation="The script failed.",
    next_step="Its traceback or its last output is above, and in the log.",
)
PLAN = Cause(
    name="plan",
    explanation="ckptlaunch stopped it, as the script cannot run as this plan says.",
    next_step="Make the change that the error asks for.",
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
