"""The choices that vLLM adds: its share of each card and whether it sleeps, or how many cards its server gets.

They lie outside the search. Each option is a request of its own, for which the layout is then searched.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from ckptlaunch.common.errors import InputError
from ckptlaunch.common.units import gib
from ckptlaunch.estimate import margin, vllm
from ckptlaunch.estimate.memory import required_for
from ckptlaunch.job.origin import Origin
from ckptlaunch.libraries.task_arguments import TRL_COLOCATE_DEFAULTS
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.planning.request import Request
from ckptlaunch.planning.search import TIE_MARGIN, Candidate
from ckptlaunch.planning.standing import Standing, shortfall, standing
from ckptlaunch.spec import Spec

Best = Callable[[Request], Candidate]  # searches a request

_FEWER_SEQUENCES = 4  # from one share that is tried to the next
_AS_TRL_HAS_IT = "TRL's default, which is left as it is"
_COUNTS_ALL_CARDS = (Origin.FLAG, Origin.JOB_FILE, Origin.PYTHON, Origin.PRESET, Origin.MACHINE)


class _Option(NamedTuple):
    request: Request
    best: Candidate


class Choice(NamedTuple):
    request: Request
    reasons: dict[str, str]


def choose(request: Request, spec: Spec, shape: ModelShape, best: Best, *, is_careful: bool) -> Choice:
    """The request with vLLM's open keys decided. `spec` is the job with only its pins applied."""
    if spec.training.vllm == "server":
        return _choose_server(request, spec, shape, best)
    open_keys = [key for key in ("vllm_memory", "vllm_sleep") if key not in request.values]
    if is_careful or request.keep_script_settings or request.origins["vllm"] is Origin.CONFIG_FILES:
        defaults = {key: TRL_COLOCATE_DEFAULTS[key] for key in open_keys}
        return Choice(request.with_values(defaults, Origin.PLANNER), dict.fromkeys(open_keys, _AS_TRL_HAS_IT))
    return _choose_colocated(request, spec, shape, best, open_keys) if open_keys else Choice(request, {})


def _choose_colocated(
    request: Request, spec: Spec, shape: ModelShape, best: Best, open_keys: list[str]
) -> Choice:
    engine = vllm.engine_of(spec, shape)
    sleeps = (False, True) if "vllm_sleep" in open_keys else (None,)
    options = []
    for sleep in sleeps:
        settled = request if sleep is None else request.with_values({"vllm_sleep": sleep}, Origin.PLANNER)
        is_open = "vllm_memory" in open_keys
        options.append(
            _with_largest_share(settled, engine, best) if is_open else _Option(settled, best(settled))
        )
    chosen = _fastest(options)

    reasons = {}
    if "vllm_memory" in open_keys:
        has_room = chosen.best.memory.has_room
        reasons["vllm_memory"] = (
            "the largest share that leaves room for training"
            if has_room
            else "the smallest share with which vLLM starts"
        )
    if "vllm_sleep" in open_keys:
        other = next(option for option in options if option is not chosen)
        reasons["vllm_sleep"] = _why_not(other.best, chosen.best)
    return Choice(chosen.request, reasons)


def _with_largest_share(request: Request, engine: vllm.Engine, best: Best) -> _Option:
    """Training is searched beside ever smaller caches, and vLLM then gets all that the layout leaves."""

    def beside(share: float) -> _Option:
        settled = request.with_values({"vllm_memory": share}, Origin.PLANNER)
        return _Option(settled, best(settled))

    options = []
    for share in _shares(engine):
        option = beside(share)
        while option.best.memory.has_room and (larger := _largest_share(option.best)) > share:
            raised = beside(share := larger)
            if not raised.best.memory.has_room:
                break
            option = raised
        options.append(option)
        # The first with room may have bought it with slow training, so one more is tried.
        if len([each for each in options if each.best.memory.has_room]) == 2:
            break
    return _fastest(options)


def _shares(engine: vllm.Engine) -> list[float]:
    """From the one that holds every row at once, down to the one that holds a single row."""
    counts = [engine.rows]
    while counts[-1] > 1:
        counts.append(max(counts[-1] // _FEWER_SEQUENCES, 1))
    shares = {min(engine.share_for(count), vllm.LARGEST_SHARE) for count in counts}
    return sorted(shares, reverse=True)


def _largest_share(found: Candidate) -> float:
    spec, memory = found.spec, found.memory
    awake = {name: size for name, size in memory.phases.items() if size and vllm.is_awake_in(name, spec)}
    free = margin.less_headroom(memory.capacity_bytes, memory.headroom) - required_for(awake, spec)
    taken = int((spec.layout.vllm_memory or 0) * memory.capacity_bytes)
    return vllm.largest_share_of(taken + free, memory.capacity_bytes)


def _fastest(options: list[_Option]) -> _Option:
    """Of those that fit best, the first that is as fast as any."""
    nearest = min(options, key=lambda option: shortfall(option.best.memory))
    if standing(nearest.best.memory) is not Standing.ROOM:
        return nearest
    with_room = [option for option in options if option.best.memory.has_room]
    fastest = max(_tokens_per_second(option.best) for option in with_room)
    return next(option for option in with_room if _tokens_per_second(option.best) * TIE_MARGIN >= fastest)


def _tokens_per_second(found: Candidate) -> float:
    return found.speed.tokens_per_second_per_gpu * found.spec.machine.gpus


def _why_not(other: Candidate, chosen: Candidate) -> str:
    state = "asleep in training" if other.spec.layout.vllm_sleep else "awake in training"
    if not other.memory.has_room:
        return f"with vLLM {state} the job would need {gib(other.memory.required_bytes)}"
    slower = other.speed.step_seconds / chosen.speed.step_seconds - 1
    outcome = f"take {slower:.0%} longer" if slower > TIE_MARGIN - 1 else "be about as fast"
    return f"with vLLM {state} the job would {outcome}"


def _choose_server(request: Request, spec: Spec, shape: ModelShape, best: Best) -> Choice:
    if "vllm_gpus" in request.values:
        return Choice(request, {})
    options = list(_splits(request, spec, shape, best)) if _counts_the_servers_cards(request, spec) else []
    if not options:
        return Choice(request, {"vllm_gpus": "the server is taken to run on other cards than these"})
    chosen = _fastest(options)
    layout, total = chosen.best.spec.layout, spec.machine.gpus
    note = (
        f"gpus: {total} → {chosen.best.spec.machine.gpus}, as vLLM's server takes {layout.vllm_gpus} of the {total}. "
        "If it runs elsewhere, give --vllm-gpus 0."
    )
    why = (
        "the fastest split of the cards that the batch allows"
        if chosen.best.memory.has_room
        else "this split comes closest to fitting"
    )
    return Choice(replace(chosen.request, notes=(*request.notes, note)), {"vllm_gpus": why})


def _counts_the_servers_cards(request: Request, spec: Spec) -> bool:
    """A launcher's count of processes is the trainer's alone, and so are the cards that the user has made visible."""
    if spec.machine.nodes > 1 or spec.machine.on_cpu or request.for_cluster:
        return False
    origin = request.origins.get("gpus", Origin.MACHINE)
    is_split_already = origin is Origin.MACHINE and "CUDA_VISIBLE_DEVICES" in os.environ
    return origin in _COUNTS_ALL_CARDS and not is_split_already


def _splits(request: Request, spec: Spec, shape: ModelShape, best: Best) -> Iterator[_Option]:
    """For each size of server, the most trainers beside it that the batch divides over."""
    total = spec.machine.gpus
    pinned = request.values.get("vllm_tensor_parallel")
    sizes = [pinned] if pinned else [2**power for power in range(total.bit_length())]
    for cards in (size for size in sizes if vllm.splits_heads(shape, size)):
        served = request.with_values({"vllm_gpus": cards}, Origin.PLANNER)
        for trainers in range(total - cards, 0, -1):
            option = served.with_values({"gpus": trainers}, request.origins.get("gpus", Origin.MACHINE))
            with contextlib.suppress(InputError):
                yield _Option(option, best(option))
                break


def holds_note(spec: Spec, shape: ModelShape) -> str:
    engine = vllm.engine_of(spec, shape)
    share = spec.layout.vllm_memory or vllm.LARGEST_SHARE
    return (
        f"vLLM takes {gib(share * engine.capacity)} of a card, of which {gib(engine.weights)} is its own copy of the "
        f"weights. The rest holds {engine.sequences(share):,} sequences of {spec.training.seq_len:,} tokens at "
        f"once, and it is asked for {engine.rows:,}."
    )
