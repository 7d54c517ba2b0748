"""Read the job of a script that no flag, job file or known argument describes, by running it without weights."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ckptlaunch.common.errors import CannotEstimateError, InputError
from ckptlaunch.hardware.machine import Machine
from ckptlaunch.job.job_files import StoredJob
from ckptlaunch.job.origin import Origin
from ckptlaunch.job.schema import parse_values
from ckptlaunch.job.values import same_value
from ckptlaunch.launch.script_flags import script_words
from ckptlaunch.libraries.script import Script, read_script
from ckptlaunch.libraries.trainer_table import TRAINER_DEFAULTS, readable_job_keys
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.planning.layers import Layer
from ckptlaunch.planning.request import Request
from ckptlaunch.planning.resolution import Resolution, resolve
from ckptlaunch.rehearsal.child_process import Rehearsed, Trace, rehearse_unplanned
from ckptlaunch.rehearsal.comparison import extras_of, loaded_shape, shape_as_traced, spec_as_traced
from ckptlaunch.rehearsal.limits import Limits
from ckptlaunch.spec.job_keys import with_keys

_STEPS_OF_A_TRACE = 2
# Given by the user, these describe the script, so what it shows cannot contradict them.
_DESCRIPTIONS = (
    "model",
    "teacher",
    "reward_models",
    "seq_len",
    "padded",
    "keep_logits",
    "kbit_upcast",
    "trainer",
    "task",
    "extra_memory",
    "extra_resident",
)
# What a script shows when it sets nothing. The ranks can then apply what the user asks for.
_UNSET = {
    "mode": "full",
    "attention": "sdpa",
    "mixed_precision": TRAINER_DEFAULTS["mixed_precision"],
    "activation_checkpointing": TRAINER_DEFAULTS["activation_checkpointing"],
    "lora_rank": 8,
    "lora_alpha": 8,
    "lora_dropout": 0,
    "lora_modules_to_save": (),
}


class NotDiscoveredError(InputError):
    """The script's rehearsal did not get as far as training."""


def discovered(
    request: Request,
    script: Script,
    without_gpus: str,
    limits: Limits,
    say: Callable[[str], None],
    *,
    trace: bool,
) -> Request:
    """The request with what a run of its script shows of the job.

    With `trace`, two steps are run too, to see what the script holds beyond the formula.
    """
    say("reading the job from the script, which runs without weights")
    outline = _outline(request, without_gpus)
    words = script_words(script, outline.spec, outline.origins, shape=None)
    steps = _STEPS_OF_A_TRACE if trace else 0
    found = rehearse_unplanned(outline.spec, words, steps=steps, limits=limits, say=say)
    if found.stated is None:
        raise NotDiscoveredError(found.why_not())
    if found.config is None:
        raise NotDiscoveredError("The script trains no transformers model.")

    keys = parse_values(found.stated)
    name = keys.setdefault("model", str(found.config.get("model_type")))
    source: dict[str, Any] = {key: keys[key] for key in ("revision", "trust_remote_code") if key in keys}
    shape = loaded_shape(name, found.config, with_keys(outline.spec, source).training)
    notes = list(found.notes)
    if found.trace is not None:
        keys |= _extras(keys, outline.spec.machine, shape_as_traced(shape, found), found, found.trace)
    elif trace:
        why = found.why_not().splitlines()[-1]
        notes.append(f"The script's steps could not be traced, so the plan rests on the formula alone. {why}")

    keys = {key: value for key, value in keys.items() if not _is_left_to_the_user(key, value, request)}
    keys = _without_echoes(keys, script, words)
    notes = [note for note in notes if "seq_len" in keys or not note.startswith("seq_len")]
    seen = replace(
        request,
        observed=keys,
        found_unknown=(*request.found_unknown, *found.unknown),
        shape=shape if "model" in keys else None,
        notes=(*request.notes, *notes),
    )
    if "seq_len" in keys and not found.read_all_lengths:
        seen = replace(seen, found_unknown=(*seen.found_unknown, "seq_len"))
    # Without `trace`, the caller traces the steps itself.
    seen = _settled(seen, steps_are_traced=found.trace is not None or not trace)
    return with_true_length(seen, found.longest_sample)


def _settled(request: Request, *, steps_are_traced: bool) -> Request:
    """The request with what the run has settled listed as understood, so that a stored job keeps that too."""
    if (doubts := request.doubts) is None:
        return request
    names = [*doubts.until_run, *(doubts.until_traced if steps_are_traced else ())]
    settled = [name for name in names if name not in request.found_unknown]
    if not settled:
        return request
    understood = (*request.values.get("understood", ()), *dict.fromkeys(settled))
    return request.with_values({"understood": understood}, Origin.SCRIPT)


def with_true_length(request: Request, longest_sample: int) -> Request:
    """The request at the length of the script's samples, if they are longer than it says."""
    said = request.values.get("seq_len", longest_sample)
    if longest_sample <= said:
        return request
    note = f"seq_len: {said:,} → {longest_sample:,}, as the script's own samples are that long."
    longer = replace(request, notes=(*request.notes, note))
    return longer.with_values({"seq_len": longest_sample}, Origin.SCRIPT)


def _outline(request: Request, without_gpus: str) -> Resolution:
    """Resolves what is known so far, which gives the machine. The global batch waits for the script's own."""
    known = {key: value for key, value in request.values.items() if key != "global_batch"}
    so_far = Request(
        stored=StoredJob(known, dict(request.origins)), stored_is_final=True, for_cluster=request.for_cluster
    )
    return resolve(so_far, None, without_gpus=without_gpus)


def _is_left_to_the_user(key: str, value: Any, request: Request) -> bool:
    is_asked_for = key in request.origins and request.origins[key].is_demand
    return is_asked_for and (key in _DESCRIPTIONS or value == _UNSET.get(key))


def _without_echoes(keys: Mapping[str, Any], script: Script, words: list[str]) -> dict[str, Any]:
    """Leaves out what the script showed only because we passed it as a flag, so that the launch passes it too."""
    own, passed = readable_job_keys(script.settings), readable_job_keys(read_script(words).settings)

    def is_an_echo(key: str, shown: Any) -> bool:
        if key not in passed or own.get(key) == passed[key]:
            return False
        return key == "lora_targets" or same_value(key, passed[key], shown)  # PEFT spells all-linear out

    return {key: shown for key, shown in keys.items() if not is_an_echo(key, shown)}


def _extras(
    keys: Mapping[str, Any], machine: Machine, shape: ModelShape, found: Rehearsed, trace: Trace
) -> dict[str, int]:
    """What the script held beyond the formula. It ran as it stands, on one GPU of unlimited size."""
    one_gpu = {"gpus": 1, "gpu_type": machine.gpu.name, "gpu_memory": machine.gpu_memory}
    if not keys.get("uses_accelerate", True):  # it ran on the job's ranks, under a strategy of its own
        one_gpu |= {"gpus": machine.gpus, "nodes": machine.nodes}
    alone = Request(layers=(Layer(Origin.SCRIPT, keys),)).with_values(one_gpu, Origin.STAND_IN)
    ran = spec_as_traced(resolve(alone, shape).spec, found)
    try:
        return {key: size for key, size in extras_of(ran, shape, trace).items() if size}
    except CannotEstimateError:
        return {}
