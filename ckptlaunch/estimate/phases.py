"""The phases of a run, and the fullest moment of each on one GPU.

To add a phase, write a function from `Holdings` to its fullest `Moment`, and give it an entry in `PHASES`.
"""

from collections.abc import Callable, Sequence
from itertools import count
from operator import add
from typing import NamedTuple

from ckptlaunch.estimate import side_phases
from ckptlaunch.estimate.activations import inference_peak
from ckptlaunch.estimate.folding import Gap
from ckptlaunch.estimate.frozen_models import Timing
from ckptlaunch.estimate.holdings import Holdings
from ckptlaunch.estimate.moment import Moment, moment_of
from ckptlaunch.estimate.strategies.footprint import HeldPerUnit, PassFootprint


def _at_unit(rank: Holdings, unit: int, strategy: HeldPerUnit, others: int, own: int) -> Moment:
    """A moment in a pass: what the strategy holds, what the other units hold, and the unit's own tensors."""
    return moment_of(
        rank,
        unit=unit,
        gradients=strategy.gradients[unit],
        buffers=strategy.buffers[unit],
        activations=others,
        working=own,
    )


def _fullest_unit(
    rank: Holdings, strategy: HeldPerUnit, others: Sequence[int], own: Sequence[int], *, with_head: bool
) -> Moment:
    """Of one moment in each unit's turn, the fullest, and the earliest of equals."""
    fold = rank.activations.fold
    held = map(strategy.totals.__getitem__, fold.units) if fold.gaps else strategy.totals
    totals = list(map(add, held, map(add, others, own)))
    if not with_head:
        totals.pop()
    for gap in fold.gaps:
        totals[gap.slot] = totals[0]  # so that it is never the first of the fullest
    slot = totals.index(max(totals))
    fullest = _at_unit(rank, fold.units[slot], strategy, others[slot], own[slot])
    for gap in fold.gaps:
        if not strategy.is_straight(gap.within):  # else the fullest is at one of the line's ends
            inside = _fullest_in_gap(rank, gap, strategy, others, own)
            fullest = max(fullest, inside, key=lambda moment: (moment.total, -moment.unit))
    return fullest


def _fullest_in_gap(
    rank: Holdings, gap: Gap, strategy: HeldPerUnit, others: Sequence[int], own: Sequence[int]
) -> Moment:
    units = gap.units
    before, after = others[gap.slot - units.step], others[gap.slot + units.step]
    growth = (after - before) // (len(units) + 1)
    totals = list(map(add, strategy.totals[units.start : units.stop : units.step], count(0, growth)))
    repeat = totals.index(max(totals))
    return _at_unit(rank, units[repeat], strategy, before + (repeat + 1) * growth, own[gap.slot])


def _own_in_backward(rank: Holdings, one_pass: PassFootprint) -> list[int]:
    return rank.activations.backward_with_gradients if one_pass.keeps_gradients else rank.activations.backward


def _load(rank: Holdings) -> Moment:
    loading = rank.footprint.load + rank.frozen_weights
    for frozen in side_phases.running(rank, Timing.BEFORE_TRAINING):
        weights = rank.footprint.weights + frozen.footprint.weights
        loading = max(loading, weights + sum(side_phases.fullest_without_gradients(rank, frozen)))
    return Moment(total=loading)


def _forward(rank: Holdings) -> Moment:
    """Forward up to the head, whose own forward belongs to the loss."""
    activations = rank.activations
    others = activations.others_in_forward
    moments = side_phases.passes_without_gradients(rank, Timing.BEFORE_FORWARD)
    for one_pass in rank.footprint.passes:
        if gathering := one_pass.before_forward:
            moments.append(_fullest_unit(rank, gathering, others, activations.before_forward, with_head=True))
        moments.append(_fullest_unit(rank, one_pass.forward, others, activations.forward, with_head=False))
    return max(moments)


def _loss(rank: Holdings) -> Moment:
    """The head's forward and backward, and the frozen models' passes, which come between the two."""
    activations = rank.activations
    head = activations.fold.units[-1]
    in_forward = activations.forward[-1]
    for frozen in side_phases.running(rank, Timing.IN_THE_LOSS):
        waiting = 0 if frozen.model.workload.loss == "none" else activations.kept_by_head
        in_forward = max(in_forward, frozen.pass_peak + waiting)
    # This loss multiplies by the teacher's head itself, in forward and again in backward.
    teachers = rank.frozen if rank.workload.loss == "tiled_divergence" else []
    teachers_head = sum(teacher.footprint.gathered.at_head for teacher in teachers)

    moments = []
    for one_pass in rank.footprint.passes:
        in_backward = _own_in_backward(rank, one_pass)[-1] + teachers_head
        if rank.workload.loss_runs_inside_head:
            in_backward += one_pass.prefetched_by_head
        moments.append(_at_unit(rank, head, one_pass.forward, activations.others_in_forward[-1], in_forward))
        moments.append(
            _at_unit(rank, head, one_pass.backward, activations.others_in_backward[-1], in_backward)
        )
    fullest = max(moments)
    extra = rank.spec.training.extra_memory * rank.workload.tokens
    return fullest._replace(total=fullest.total + extra, extra=extra) if extra else fullest


def _backward(rank: Holdings) -> Moment:
    """Backward from the end of the head's, whose gradients are then reduced."""
    activations = rank.activations
    others = activations.others_in_backward
    moments = []
    for one_pass in rank.footprint.passes:
        if gathering := one_pass.before_backward:
            moments.append(
                _fullest_unit(rank, gathering, others, activations.before_backward, with_head=False)
            )
        own = _own_in_backward(rank, one_pass)
        moments.append(_fullest_unit(rank, one_pass.backward, others, own, with_head=False))
        reducing = one_pass.after_backward
        moments.append(_fullest_unit(rank, reducing, others, activations.after_backward, with_head=True))
    return _with_head_left_by_generation(rank, max(moments))


def _with_head_left_by_generation(rank: Holdings, moment: Moment) -> Moment:
    """Under adapters TRL's loss never calls the head's module, so FSDP2 reshards it only when backward ends."""
    training = rank.spec.training
    if not (training.generates and training.vllm == "none" and training.has_adapters):
        return moment
    head = rank.footprint.gathered.left_head
    return moment._replace(total=moment.total + head, buffers=moment.buffers + head)


def _optimizer(rank: Holdings) -> Moment:
    return moment_of(
        rank,
        gradients=rank.footprint.step_gradients,
        buffers=rank.footprint.step_buffers,
        activations=rank.activations.kept_output,
        working=rank.footprint.step_temporaries,
    )


def _evaluation(rank: Holdings) -> Moment:
    spec = rank.spec
    if spec.eval_batch == 0:
        return Moment(total=0)
    evaluated = rank.workload.with_batch(spec.eval_batch * spec.training.task.sequences_per_sample)._replace(
        padded=rank.workload.padded or (spec.eval_batch > spec.layout.micro_batch and spec.mesh.context == 1),
        keep_logits=False,
        hub_kernels=False,  # an evaluation before the first step has no kernels yet
    )
    working = inference_peak(evaluated)
    for frozen in rank.frozen:
        if frozen.model.timing is Timing.BEFORE_TRAINING:
            continue
        gathered = max(frozen.footprint.gathered)  # the rest of its pass is taken to grow with the batch
        in_training = max(frozen.tensors)
        working = max(working, gathered + in_training * evaluated.batch // frozen.model.workload.batch)
    scoring = moment_of(
        rank, buffers=rank.footprint.idle + max(rank.footprint.gathered.first_pass), working=working
    )
    return max(scoring, side_phases.generating(rank, spec.eval_batch)) if spec.training.generates else scoring


def _save(rank: Holdings) -> Moment:
    return moment_of(rank, buffers=rank.footprint.idle + rank.footprint.save_buffers)


class Phase(NamedTuple):
    name: str  # its key in a plan's `phases`
    fullest: Callable[[Holdings], Moment]
    in_step: bool  # it is part of every optimizer step, so it can be the plan's `peak_phase`
    only_for: Callable[[Holdings], object] | None = None  # true of the jobs that have it, if not all do


PHASES = (
    Phase("load", _load, in_step=False),
    Phase(
        "generation",
        side_phases.generation_phase,
        in_step=True,
        only_for=lambda rank: rank.spec.training.generates,
    ),
    Phase(
        "log_probabilities",
        side_phases.log_probabilities,
        in_step=True,
        only_for=lambda rank: side_phases.running(rank, Timing.AFTER_GENERATION),
    ),
    Phase(
        "rewards",
        side_phases.rewards,
        in_step=True,
        only_for=lambda rank: side_phases.running(rank, Timing.FOR_REWARDS),
    ),
    Phase("forward", _forward, in_step=True),
    Phase("loss", _loss, in_step=True),
    Phase("backward", _backward, in_step=True),
    Phase("optimizer", _optimizer, in_step=True),
    Phase("evaluation", _evaluation, in_step=False),
    Phase("save", _save, in_step=False),
)
# Those that come before the passes that train, and that neither checkpointing nor offload makes leaner.
GENERATING_PHASES = ("generation", "log_probabilities", "rewards")


def phases_of(rank: Holdings) -> list[Phase]:
    return [phase for phase in PHASES if phase.only_for is None or phase.only_for(rank)]
