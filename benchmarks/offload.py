"""Peak memory and step time of activation offload, against checkpointing alone and the alternatives.

    python benchmarks/offload.py [--workload NAME] [--rounds N] [--bandwidth GB_PER_SECOND]

Without a GPU the models are scaled down and the copies go over a simulated link.
Exits 1 if a target is missed.
"""

import argparse
import gc
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from offload_workloads import WORKLOADS, Workload
from simulated_link import PeakMemory, SimulatedLink, keep_freed_memory
from torch.utils.checkpoint import checkpoint

from ckptlaunch.runtime import checkpoint_blocks

TARGET_SPEED = 0.95
# What NVIDIA Modulus reports for the blocking copy on an A100. The simulated link is set to match it.
BLOCKING_SPEED = 0.63
BASELINE, BLOCKING, OURS = "checkpointing", "save_on_cpu", "ours"

Context = Callable[[], AbstractContextManager[Any]]
Method = Callable[[Workload, SimulatedLink | None], Context]
"""Sets the blocks up, and returns the context for each step to run in."""


class Unavailable(Exception):
    """A method cannot run here; the message says why."""


def no_checkpointing(workload: Workload, link: SimulatedLink | None) -> Context:
    return nullcontext


def stock_checkpointing(workload: Workload, around: Callable[[torch.Tensor], Any] = nullcontext) -> Context:
    def forward(block: torch.nn.Module, hidden: torch.Tensor, **shared: Any) -> Any:
        with around(hidden):
            return checkpoint(partial(type(block).forward, block, **shared), hidden, use_reentrant=False)

    for block in workload.blocks:
        block.forward = partial(forward, block)
    return nullcontext


def save_on_cpu(workload: Workload, link: SimulatedLink | None) -> Context:
    hooks = link.save_on_host if link else partial(torch.autograd.graph.save_on_cpu, pin_memory=True)
    return stock_checkpointing(workload, lambda _: hooks())


def trl(workload: Workload, link: SimulatedLink | None) -> Context:
    if link:
        raise Unavailable("needs a GPU")
    from trl.models.activation_offloading import get_act_offloading_ctx_manager

    stock_checkpointing(workload)
    manager = get_act_offloading_ctx_manager(workload.model, warn_if_no_head=False)
    return lambda: manager


def deepspeed(workload: Workload, link: SimulatedLink | None) -> Context:
    if link:
        raise Unavailable("needs a GPU")
    from deepspeed.runtime.activation_checkpointing.offload_activations import CheckpointHiddenStatesOffload

    manager = CheckpointHiddenStatesOffload()
    stock_checkpointing(workload, lambda hidden: nullcontext(manager.mark(hidden)))
    return lambda: manager


def ours(workload: Workload, link: SimulatedLink | None, overlap: bool = True) -> Context:
    checkpoint_blocks(workload.blocks, offload=True, overlap=overlap, link=link and (lambda _: link))
    return nullcontext


PEERS: dict[str, Method] = {"TRL": trl, "DeepSpeed": deepspeed}
METHODS: dict[str, Method] = {
    "no checkpointing": no_checkpointing,
    BASELINE: lambda workload, _: stock_checkpointing(workload),
    BLOCKING: save_on_cpu,
    **PEERS,
    "ours, overlap=False": partial(ours, overlap=False),
    OURS: ours,
}


@dataclass
class Trial:
    """One method on its own copy of the model."""

    workload: Workload
    context: Context
    link: SimulatedLink | None
    peak_bytes: int = 0
    seconds: list[float] = field(default_factory=list)
    stalled_seconds: list[float] = field(default_factory=list)

    def step(self) -> None:
        with self.context():
            self.workload.loss().backward()
        # Gradients stay allocated, as they do under accumulation.
        self.workload.model.zero_grad(set_to_none=False)

    def clock(self) -> tuple[float, float]:
        if self.link:
            return self.link.now(), self.link.stalled_seconds
        torch.cuda.synchronize()
        return time.perf_counter(), 0.0

    def time_step(self) -> None:
        start, stalled_before = self.clock()
        self.step()
        end, stalled_after = self.clock()
        self.seconds.append(end - start)
        self.stalled_seconds.append(stalled_after - stalled_before)

    def measure_peak(self) -> None:
        if self.link:
            weights = list(self.workload.model.parameters())
            with PeakMemory(self.link, weights + [weight.grad for weight in weights]) as memory:
                self.step()
            self.peak_bytes = memory.peak_bytes
        else:
            torch.cuda.reset_peak_memory_stats()
            self.step()
            self.peak_bytes = torch.cuda.max_memory_allocated()


@contextmanager
def skipping(name: str, skipped: dict[str, str]) -> Iterator[None]:
    try:
        yield
    except Unavailable as reason:
        skipped[name] = str(reason)
    except ImportError:
        skipped[name] = "not installed"
    except torch.OutOfMemoryError:
        skipped[name] = "out of memory"
    except Exception as error:
        # A peer that breaks in a new release should not cost the other rows.
        if name not in PEERS:
            raise
        skipped[name] = f"failed with {error!r}"


def start_trial(build: Callable[[], Workload], method: Method, link: SimulatedLink | None) -> Trial:
    torch.manual_seed(0)
    workload = build()
    trial = Trial(workload, method(workload, link), link)
    trial.step()  # Fills the pools and pays for the checksums.
    trial.measure_peak()
    return trial


def matching_bandwidth(baseline: Trial) -> float:
    """Bytes a second at which copying each checkpoint out and back in line gives BLOCKING_SPEED."""
    moved = 2 * len(baseline.workload.blocks) * baseline.workload.checkpoint_bytes
    return moved / (statistics.median(baseline.seconds[-3:]) * (1 / BLOCKING_SPEED - 1))


def run_simulated(
    build: Callable[[], Workload], rounds: int, bandwidth: float | None
) -> tuple[dict[str, Trial], dict[str, str]]:
    link = SimulatedLink(bandwidth or float("inf"))
    trials, skipped = {}, {}
    for name, method in METHODS.items():
        with skipping(name, skipped):
            trials[name] = start_trial(build, method, link)
    # The methods take turns, and the link follows the baseline, because a CPU's speed drifts.
    # The pair that the target is about runs back to back, and three times as often.
    others = [name for name in trials if name not in (BASELINE, OURS)]
    for index in range(rounds if BASELINE in trials else 0):
        for name in [BASELINE, OURS, *(others if index < rounds / 3 else [])]:
            trials[name].time_step()
            if name == BASELINE and bandwidth is None:
                link.bytes_per_second = matching_bandwidth(trials[name])
    return trials, skipped


def run_on_gpu(build: Callable[[], Workload], rounds: int) -> tuple[dict[str, Trial], dict[str, str]]:
    trials, skipped = {}, {}
    for name, method in METHODS.items():
        gc.collect()
        torch.cuda.empty_cache()
        with skipping(name, skipped):
            trial = start_trial(build, method, None)
            for _ in range(rounds):
                trial.time_step()
            # Its weights would count towards the next method's peak.
            trial.workload.model.to("meta")
            trials[name] = trial
    return trials, skipped


def speed(trial: Trial, baseline: Trial) -> float:
    return statistics.median(base / own for base, own in zip(baseline.seconds, trial.seconds, strict=False))


def report(trials: dict[str, Trial], skipped: dict[str, str]) -> bool:
    """Print the table and say whether both targets are met."""
    if missing := [name for name in (BASELINE, BLOCKING, OURS) if name in skipped]:
        print(f"No comparison: {missing[0]} could not run ({skipped[missing[0]]}).")
        return False
    baseline, link = trials[BASELINE], trials[BASELINE].link
    if link:
        print(f"SIMULATED on a CPU, scaled down, over a link of {link.bytes_per_second / 1e9:.3f} GB/s")
    else:
        print(f"Measured on {torch.cuda.get_device_name()}")
    print(f"{baseline.workload.description}\n")
    print(f"{'method':<22}{'peak MiB':>10}{'step ms':>10}{'speed':>8}" + (f"{'stalled':>9}" if link else ""))
    for name in METHODS:
        if name in skipped:
            print(f"{name:<22}  skipped: {skipped[name]}")
            continue
        trial = trials[name]
        row = f"{name:<22}{trial.peak_bytes / 2**20:>10.1f}{statistics.median(trial.seconds) * 1e3:>10.0f}"
        stalled = f"{sum(trial.stalled_seconds) / sum(trial.seconds):>9.1%}" if link else ""
        print(f"{row}{speed(trial, baseline):>7.3f}×{stalled}")

    reached = speed(trials[OURS], baseline)
    extra = (trials[OURS].peak_bytes - trials[BLOCKING].peak_bytes) / baseline.workload.checkpoint_bytes
    fast, small = reached >= TARGET_SPEED, extra <= 2
    print(f"\nAt least {TARGET_SPEED}× the speed of checkpointing: ", end="")
    print("met" if fast else f"MISSED by {TARGET_SPEED - reached:.3f}")
    print(f"At most two checkpoints above {BLOCKING}: {'met' if small else 'MISSED'} ({extra:+.2f})\n")
    return fast and small


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workload", choices=WORKLOADS, help="default: both")
    parser.add_argument("--rounds", type=int, help="timed steps (default: 5, or 30 simulated)")
    parser.add_argument(
        "--bandwidth",
        type=float,
        help=f"simulate a link of so many GB/s (default: what slows the blocking copy to {BLOCKING_SPEED}×)",
    )
    options = parser.parse_args()
    for name in ("rounds", "bandwidth"):
        if (value := getattr(options, name)) is not None and not value > 0:
            parser.error(f"--{name} must be above 0, not {value}")

    on_gpu = torch.cuda.is_available() and options.bandwidth is None
    if not on_gpu:
        torch.set_num_threads(1)  # The simulated clock counts one thread's time.
        keep_freed_memory()
    met = []
    for name in [options.workload] if options.workload else WORKLOADS:
        build = partial(WORKLOADS[name], torch.device("cuda" if on_gpu else "cpu"))
        if on_gpu:
            met.append(report(*run_on_gpu(build, options.rounds or 5)))
        else:
            bandwidth = options.bandwidth and options.bandwidth * 1e9
            met.append(report(*run_simulated(build, options.rounds or 30, bandwidth)))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
