"""Give a finished plan its data: the lengths, and the tokens that follow from them. No choice depends on these."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ckptlaunch.common.errors import InputError
from ckptlaunch.common.units import percent
from ckptlaunch.data.data_protocol import DataError, Form, Source, TokenizerError
from ckptlaunch.data.data_summary import DataSummary, Reading, form_of
from ckptlaunch.data.feeding import Feeding, OwnData
from ckptlaunch.data.measuring import ASKED_FOR, IN_PASSING, measure
from ckptlaunch.job.origin import Origin
from ckptlaunch.job.values import same_value
from ckptlaunch.planning.plan import Plan
from ckptlaunch.planning.request import Request
from ckptlaunch.planning.sample_images import image_tokens

LONG_PROMPTS = "long_prompts"  # its name in `not_understood`
_MOST_LOST_WITHOUT_A_WARNING = 0.05  # of the tokens


def with_lengths(plan: Plan, request: Request, own: OwnData | None = None) -> Plan:
    """Raises InputError only for a data set that the user has just named. A script's or a stored plan's may fail.

    `own` is for a recipe. A script's is taken from the request.
    """
    if request.script:
        own = OwnData.of_script(request.script)
    source = _source(request, own)
    if source is None:
        is_mixture = own is not None and own.is_mixture
        return _without_data(
            plan, "The lengths of a mixture of data sets are not read." if is_mixture else None
        )
    is_asked_for = _is_stated("dataset", request) and not _is_replayed("dataset", request)
    try:
        reading = _read(plan, source, own, is_asked_for=is_asked_for)
    except DataError as error:
        why = f"The lengths of {source.name} were not read: {error}"
        if not is_asked_for:
            return _without_data(plan, why)
        if isinstance(error, TokenizerError):
            return replace(plan, warnings=(*plan.warnings, why))
        raise InputError(f"dataset: cannot read {source.name}: {error}") from None

    if not _is_stated("dataset", request):
        plan = _with_key(plan, "dataset", source.name, Origin.SCRIPT)
    if own and own.epochs and not _is_stated("epochs", request):
        plan = _with_key(plan, "epochs", *own.epochs)
    summary = DataSummary(reading, plan.spec, plan.estimated().shapes)
    if summary.is_empty:
        why = f"Every pair in {source.name} is longer than seq_len, so the trainer would drop them all."
        return replace(plan, warnings=(*plan.warnings, f"{why} Raise --seq-len."))
    if not _is_stated("tokens", request):
        plan = _with_key(plan, "tokens", summary.tokens, Origin.DATASET)
    notes = (*plan.notes, *reading.lengths.remarks, *(_notes_on(plan, own) if own else ()))
    return _warned(replace(plan, reading=reading, notes=notes), summary)


def _is_stated(key: str, request: Request) -> bool:
    """Whether the user gave the value, as against a script or ckptlaunch, now or for the stored plan."""
    origin = request.stored.origins[key] if _is_replayed(key, request) else request.origins.get(key)
    return origin is not None and not (origin.is_ours or origin.is_scripts_own)


def _is_replayed(key: str, request: Request) -> bool:
    return key in request.stored.origins and request.origins.get(key) is not Origin.FLAG


def _source(request: Request, own: OwnData | None) -> Source | None:
    in_script = own.source if own else None
    if not _is_stated("dataset", request):
        return in_script
    name = request.values["dataset"]
    if in_script and same_value("dataset", name, in_script.name):
        return in_script
    return Source(name, text_field=own.text_field if own else None)


def _read(plan: Plan, source: Source, own: OwnData | None, *, is_asked_for: bool) -> Reading:
    training = plan.spec.training
    form = form_of(training)
    tokenizer = (own.tokenizer if own else None) or str(training.model)
    lengths = measure(source, form, tokenizer, training, ASKED_FOR if is_asked_for else IN_PASSING)
    completion = (training.completion_len or 0) if form is Form.PROMPT else 0
    unwritten = completion + image_tokens(training, plan.estimated().shapes.trained)
    return Reading(lengths, own.feeding if own else Feeding(), unwritten)


def _with_key(plan: Plan, key: str, value: Any, origin: Origin) -> Plan:
    spec = replace(plan.spec, training=replace(plan.spec.training, **{key: value}))
    return replace(plan, spec=spec, origins={**plan.origins, key: origin})


def _without_data(plan: Plan, why: str | None) -> Plan:
    notes = [why] if why else []
    if plan.spec.training.tokens and plan.origins["tokens"].is_ours:
        notes.append(
            "The number of tokens is the stored plan's. Without the data, the time leaves out padding."
        )
    return replace(plan, notes=(*plan.notes, *notes))


def _notes_on(plan: Plan, own: OwnData) -> Iterator[str]:
    training = plan.spec.training
    if own.source and not same_value("dataset", training.dataset, own.source.name):
        yield f"dataset is only measured. The {own.owner} still trains on {own.source.name}."
    if own.feeding.most_steps:
        yield f"The {own.owner} stops after {own.feeding.most_steps:,} steps, so its tokens follow from those."
    elif own.epochs is None and plan.origins["epochs"].is_ours:
        yield f"The {own.owner}'s epochs cannot be read, so the tokens are for one. Give --epochs."
    elif own.epochs and own.epochs[0] != training.epochs:
        yield f"epochs only sets the estimate. The {own.owner} still trains for {own.epochs[0]:g}."
    if own.may_reshape_rows:
        yield f"The lengths are those of the rows as they are saved. The {own.owner} may format or filter them."


def _warned(plan: Plan, summary: DataSummary) -> Plan:
    training = plan.spec.training
    if training.generates and training.task.usual_generations and summary.longest_seen > training.seq_len:
        warning = (
            f"A prompt and its completion reach {summary.longest_seen:,} tokens, and the trainer cuts no prompt. "
            f"Give --seq-len {summary.longest_seen} or more, or remove the long prompts."
        )
        doubts = () if LONG_PROMPTS in training.understood else (LONG_PROMPTS,)
        return replace(
            plan, warnings=(*plan.warnings, warning), not_understood=(*plan.not_understood, *doubts)
        )
    if summary.lost_tokens_share > _MOST_LOST_WITHOUT_A_WARNING:
        most = summary.spread.percentile(99)
        advice = f"--seq-len {most} would hold 99% of the samples whole."
        if most <= training.seq_len:
            advice = "They are in a few very long samples, which you could split."
        warning = f"{percent(summary.lost_tokens_share)} of the data's tokens are never trained on. {advice}"
        return replace(plan, warnings=(*plan.warnings, warning))
    return plan
