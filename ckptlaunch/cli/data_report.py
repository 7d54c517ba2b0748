"""A data set on the screen: the spread of its lengths, and what the plan's setup makes of them."""

from collections.abc import Iterator

from ckptlaunch.cli.screen import Screen, count_text, duration_text
from ckptlaunch.common.units import percent
from ckptlaunch.data.data_protocol import Coverage, Form
from ckptlaunch.data.data_summary import DataSummary, form_of

_WORTHWHILE_SPEEDUP = 1.05
_SHORTER_BY_ENOUGH = 0.9  # of seq_len, for a shorter one to be worth naming
_MEASURED = {
    Form.PAIR: "Tokens in the longer sequence of a pair",
    Form.PROMPT: "Tokens in a prompt with the longest completion",
}


def show_data(screen: Screen, data: DataSummary, *, with_setup: bool = True) -> None:
    """`with_setup` adds what depends on the micro-batch and the cards."""
    screen.line()
    screen.line(("Data", "bold"), f": {_size(data)}", hang=2)
    lines = [_spread(data), _cut(data), *(_batches(data) if with_setup else ())]
    for line in lines:
        screen.line(line, indent=2)


def _size(data: DataSummary) -> str:
    lengths = data.reading.lengths
    where = f"{data.spec.training.dataset} ({', '.join(lengths.columns)})"
    measured = f"{data.spread.samples:,}"
    if lengths.coverage is Coverage.ALL:
        return f"{where} has {measured} samples, and all were measured."
    size = f"about {count_text(lengths.samples)} samples" if lengths.samples else "too many samples to count"
    if lengths.coverage is Coverage.RANDOM:
        return f"{where} has {size}, and {measured} were measured at random."
    return f"{where} has {size}. Only {measured} from its start were measured, so a sorted set may differ."


def _spread(data: DataSummary) -> str:
    what = _MEASURED.get(form_of(data.spec.training), "Tokens in a sample")
    median, p90, p99 = (data.spread.percentile(each) for each in (50, 90, 99))
    spread = f"{what}: half have up to {median:,}, 90% up to {p90:,} and 99% up to {p99:,}."
    if data.longest:
        return f"{spread} The longest has {data.longest:,}."
    return f"{spread} The longest that was seen has {data.longest_seen:,}, and there may be longer ones."


def _cut(data: DataSummary) -> str:
    seq_len = data.spec.training.seq_len
    limit = f"A length of {seq_len:,}"
    if data.splits_long_samples:
        return f"{limit} cuts nothing, since long samples go on in the next row."
    if data.longest_seen > seq_len:
        share = percent(data.cut_share) if data.cut_share else "a few"
        if form_of(data.spec.training) is Form.PROMPT:
            return f"{limit} is too short for {share} of the samples."
        verb = "drops" if data.drops_long_samples else "cuts"
        lost = f", which loses {percent(data.lost_tokens_share)} of the tokens" if data.cut_share else ""
        return f"{limit} {verb} {share} of the samples{lost}."
    if data.longest is None:
        return f"{limit} cuts none of those that were measured."
    if data.longest < _SHORTER_BY_ENOUGH * seq_len and not data.reading.feeding.packing:
        return f"{limit} cuts nothing. Nor would --seq-len {data.longest}, which needs less memory."
    return f"{limit} cuts nothing."


def _batches(data: DataSummary) -> Iterator[str]:
    if data.reading.feeding.packing:
        yield "The samples are packed, so there is no padding."
    else:
        padding = (
            f"padding is {percent(data.padding_share)} of the work"
            if data.padding_share
            else "nothing is padded"
        )
        yield f"At a micro-batch of {data.spec.layout.micro_batch}, {padding}. {_packing(data)}".rstrip()
    if data.tokens is None or data.steps is None:
        yield "Give --tokens to see the time to train."
        return
    epochs = data.spec.training.epochs
    run = "One epoch is" if epochs == 1 else f"{epochs:g} epochs are"
    if data.reading.feeding.most_steps:
        run = "The run is"
    steps = "one step" if data.steps == 1 else f"{data.steps:,} steps"
    pace = "" if data.spec.machine.on_cpu else f" of about {duration_text(data.step_seconds)}"
    yield f"{run} {count_text(data.tokens)} tokens, in {steps}{pace}."


def _packing(data: DataSummary) -> str:
    speedup = data.packing_speedup
    if speedup is None:
        return ""
    if speedup < _WORTHWHILE_SPEEDUP:
        return "Packing would gain little."
    return f"Packing would train {speedup:.1f}× as fast, but it puts more samples in each step."
