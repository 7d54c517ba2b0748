"""Read the job of a script that no flag, job file or known argument describes, by running it without weights."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from ckptlaunch.common.errors import CannotEstimateError, InputError
from ckptlaunch.job import Job
from ckptlaunch.job.schema import changed
from ckptlaunch.launch.script_flags import script_words
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.planning.defaults import fill_defaults
from ckptlaunch.planning.plan import Plan
from ckptlaunch.planning.request import ASKED_FOR, Request
from ckptlaunch.rehearsal.child_process import Limits, Rehearsed, rehearse_script
from ckptlaunch.rehearsal.comparison import clean, extras_of, job_as_traced, loaded_shape

# Given by the user, these describe the script, so what it shows cannot contradict them.
_DESCRIPTIONS = (
    *("model", "teacher", "seq_len", "padded", "keep_logits", "kbit_upcast", "trainer", "task"),
    *("extra_memory", "extra_resident"),
)
# What a script shows when it sets nothing. The ranks can then apply what the user asks for.
_UNSET = {
    "mode": "full",
    "attention": "sdpa",
    "mixed_precision": "no",
    "activation_checkpointing": "none",
    "lora_rank": 8,
    "lora_alpha": 8,
    "lora_dropout": 0,
    "lora_modules_to_save": (),
}


class NotDiscoveredError(InputError):
    """The script's rehearsal did not get as far as training."""


class Discovery(NamedTuple):
    keys: dict[str, Any]
    shape: ModelShape | None  # None where the user named the model
    notes: list[str]


def discover(
    request: Request, without_gpus: str, limits: Limits, say: Callable[[str], None], *, trace: bool
) -> Discovery:
    """With `trace`, two steps are run too, to see what the script holds beyond the formula."""
    assert request.script is not None
    hardware = replace(request, job=changed(request.job, global_batch=None), samples_a_rank=None)
    filled = fill_defaults(hardware, None, without_gpus=without_gpus)
    outline = Plan(job=filled.job, sources=filled.sources, reasons={})
    words = script_words(request.script, outline)
    found = rehearse_script(outline, words, planned=False, steps=2 * trace, limits=limits, say=say)
    if found.stated is None:
        raise NotDiscoveredError(found.why_not())
    if found.config is None:
        raise NotDiscoveredError("The script trains no transformers model.")

    keys, notes = clean(found.stated), list(found.notes)
    name = keys.setdefault("model", str(found.config.get("model_type")))
    shape = loaded_shape(name, found.config, changed(filled.job, **keys))
    if found.trace is not None:
        keys |= _extras(Job(**keys), filled.job, shape, found)
    elif trace:
        why = found.why_not().splitlines()[-1]
        notes.append(f"The script's steps could not be traced, so the plan rests on the formula alone. {why}")
    for key in [key for key in keys if request.sources.get(key) in ASKED_FOR]:
        if key in _DESCRIPTIONS or keys[key] == _UNSET.get(key):
            del keys[key]
    notes = [note for note in notes if "seq_len" in keys or not note.startswith("seq_len")]
    return Discovery(keys, shape if "model" in keys else None, notes)


def _extras(stated: Job, machine: Job, shape: ModelShape, found: Rehearsed) -> dict[str, int]:
    """The script ran as it stands, on one GPU of unlimited size."""
    assert found.trace is not None
    alone = changed(stated, gpus=1, gpu_type=machine.gpu_type, gpu_memory=machine.gpu_memory)
    job = fill_defaults(Request(alone, dict.fromkeys(alone.given(), "job")), shape).job
    ran = job_as_traced(changed(job, strategy="single", offload=(), sync_each_batch=False), found)
    try:
        return {key: size for key, size in extras_of(ran, shape, found.trace).items() if size}
    except CannotEstimateError:
        return {}
