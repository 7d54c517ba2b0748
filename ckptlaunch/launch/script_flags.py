"""Pass what the user asked for to a script through the flags that it declares."""

from collections.abc import Iterator, Sequence
from typing import Any

from ckptlaunch.common.errors import InputError
from ckptlaunch.estimate.legacy import PEFT_DEFAULT_TARGETS
from ckptlaunch.job.schema import spelled
from ckptlaunch.libraries.arguments import (
    SAME_MEANING,
    argument_value,
    arguments_file,
    as_flags,
    flag_spans,
    job_keys,
)
from ckptlaunch.libraries.script import Script
from ckptlaunch.models.resolve import loadable_name
from ckptlaunch.planning.plan import Plan
from ckptlaunch.planning.request import ASKED_FOR, same_value

_ADAPTER_KEYS = ("lora_rank", "lora_alpha", "lora_dropout", "lora_targets", "lora_modules_to_save")


def script_words(script: Script, plan: Plan) -> list[str]:
    """The script's own command line, with only the flags that must differ replaced."""
    arguments = list(script.arguments)
    for name, value in _wanted(script, plan):
        if (
            len(script.arguments) == 1
            and not script.arguments[0].startswith("-")
            and arguments_file(script.arguments)
        ):
            raise InputError(
                f"The script takes {script.arguments[0]} and no flags. Set {name} to {spelled(value)} in that file."
            )
        arguments = _without(arguments, name)
        if name not in script.switches:
            arguments += [script.flags[name], *as_flags({name: value})[1:]]
        elif value:
            arguments.append(script.flags[name])
    return [*script.command, *arguments]


def _wanted(script: Script, plan: Plan) -> Iterator[tuple[str, Any]]:
    job, stated = plan.job, job_keys(script.settings())
    asked = {key for key, source in plan.sources.items() if source in ASKED_FOR}
    ours_to_quantise = plan.shape is None or plan.shape.quantization is None
    if "mode" in asked and stated.get("mode") != job.mode:
        four_bit, eight_bit = job.quant in ("nf4", "fp4"), job.quant == "int8"
        switches = {"use_peft": job.mode != "full", "load_in_4bit": four_bit, "load_in_8bit": eight_bit}
        for name, on in switches.items():
            if (
                name in script.flags
                and (name == "use_peft" or ours_to_quantise)
                and (on or name in script.settings())
            ):
                yield name, on
        asked |= {"quant", "double_quant", *_ADAPTER_KEYS}
    asked -= {"micro_batch", "grad_accum"} if job.trainer != "custom" else set()  # set inside each rank
    unused = set(_ADAPTER_KEYS if job.mode == "full" else ()) | (
        {"quant", "double_quant"} if job.quant not in ("nf4", "fp4") else set()
    )
    for name, key in SAME_MEANING.items():
        value = getattr(job, key)
        if name not in script.flags or key not in asked - unused or value in ((), (PEFT_DEFAULT_TARGETS,)):
            continue
        if key in stated and same_value(key, stated[key], value):
            continue
        if key in ("model", "teacher"):
            value = _loadable(
                key, value, stated.get(key) or script.flag_defaults.get(name), script.flags[name]
            )
        asked.discard(key)
        yield name, argument_value(key, value)


def _loadable(key: str, name: str, own: object, flag: str) -> str:
    if (loadable := loadable_name(name)) is None:
        instead = f"the script would load {own}" if own else f"the script needs {flag}"
        raise InputError(
            f"{key} {name} is a size, and {instead}. Name a hub id or a folder, or leave it to {flag}."
        )
    return loadable


def _without(arguments: Sequence[str], name: str) -> list[str]:
    dropped = {position for found, _, span in flag_spans(arguments) if found == name for position in span}
    return [argument for position, argument in enumerate(arguments) if position not in dropped]
