"""Choose the runs that a selftest compares with one process."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import NamedTuple

from ckptlaunch.job.choices import Mode, Offload
from ckptlaunch.job.strategies import STRATEGIES, Backend, Strategy, leanest_strategy, unsharded_strategy
from ckptlaunch.selftest.results import NotChecked
from ckptlaunch.selftest.subject import why_unusable

_LIBRARIES_OF: dict[Mode, tuple[str, ...]] = {
    "full": (),
    "lora": ("peft",),
    "qlora": ("peft", "bitsandbytes"),
}


class Trial(NamedTuple):
    strategy: Strategy
    mode: Mode
    offload: Offload
    uses_trl: bool = False
    # A chunked loss, tiles, sharded checkpoints, and a ring if the ranks pair up.
    for_long_sequences: bool = False
    resumes_in_new_launch: bool = False  # the others resume in the same ranks, which saves the imports

    @property
    def name(self) -> str:
        name = "+".join((f"{self.strategy.name}-{self.mode}", *self.offload.names))
        if self.for_long_sequences:
            return f"long-{name}"
        return f"trl-{name}" if self.uses_trl else name


def choose_trials(ranks: int) -> tuple[list[Trial], list[NotChecked]]:
    """Each strategy runs, and each family of strategies runs in each mode and with each kind of offload."""
    not_checked = []
    modes: list[Mode] = []
    for mode in _LIBRARIES_OF:
        if why := why_not_mode(mode):
            not_checked.append(NotChecked(mode, why))
        else:
            modes.append(mode)
    strategies = []
    for strategy in STRATEGIES.values():
        if why := _why_not(strategy, ranks):
            not_checked.append(NotChecked(strategy.name, why))
        else:
            strategies.append(strategy)

    strategies.sort(key=lambda strategy: strategy.one_process)  # the first of a family gets the most trials
    trials: list[Trial] = []
    for backend in (None, *Backend):
        trials += _cover([strategy for strategy in strategies if strategy.backend is backend], modes)
    hardest_to_resume = next(trial for trial in trials if trial.strategy is leanest_strategy(Backend.FSDP))
    trials[trials.index(hardest_to_resume)] = hardest_to_resume._replace(resumes_in_new_launch=True)
    mode = "lora" if "lora" in modes else "full"  # with a frozen head, the chunked loss is torch's own
    trials.append(Trial(hardest_to_resume.strategy, mode, Offload(), for_long_sequences=True))
    if why := why_unusable("trl", "SFTTrainer"):
        not_checked.append(NotChecked("trl", why))
    else:
        trials.append(Trial(unsharded_strategy(one_process=True), "full", Offload(), uses_trl=True))
    return trials, not_checked


def why_not_mode(mode: Mode) -> str | None:
    reasons = (why_unusable(library, f"mode {mode}") for library in _LIBRARIES_OF[mode])
    return next(filter(None, reasons), None)


def _why_not(strategy: Strategy, ranks: int) -> str | None:
    if strategy.shards_within_node:
        return "It needs several nodes."
    if ranks == 1 and not strategy.useful_on_one_gpu:
        return "It needs several GPUs."
    return why_unusable("deepspeed", f"strategy {strategy.name}") if strategy.uses_deepspeed else None


def _cover(family: Sequence[Strategy], modes: Sequence[Mode]) -> Iterator[Trial]:
    """The first trial offloads nothing. The others offload all the state that they can, and the second activations."""
    count = max(len(family), len(modes), 2)
    for number, (strategy, mode) in enumerate(islice(zip(cycle(family), cycle(modes)), count)):
        offload = Offload()
        if number > 0:
            fullest = max(strategy.state_offloads, key=lambda each: len(each.names), default=Offload())
            offload = replace(fullest, activations=number == 1)
        yield Trial(strategy, mode, offload)
