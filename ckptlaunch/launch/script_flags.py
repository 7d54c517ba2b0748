"""Pass what the user asked for to a script through the flags that it declares."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ckptlaunch.common.errors import InputError
from ckptlaunch.job.choices import FOUR_BIT_QUANTS
from ckptlaunch.job.origin import Origin
from ckptlaunch.job.schema import spelled
from ckptlaunch.job.values import same_value
from ckptlaunch.libraries.script import Script
from ckptlaunch.libraries.script_arguments import as_flags, long_flags
from ckptlaunch.libraries.trainer_table import (
    ARGUMENTS,
    adapter_switch,
    as_arguments,
    quant_switches,
    readable_job_keys,
)
from ckptlaunch.models.resolve import loadable_name
from ckptlaunch.models.shape import ModelShape
from ckptlaunch.spec import Spec
from ckptlaunch.spec.job_keys import keys_of

_ADAPTER_KEYS = {
    "lora_rank",
    "lora_alpha",
    "lora_dropout",
    "lora_dora",
    "lora_targets",
    "lora_modules_to_save",
}
_FOUR_BIT_KEYS = {"quant", "double_quant"}


def script_words(
    script: Script, spec: Spec, origins: Mapping[str, Origin], shape: ModelShape | None
) -> list[str]:
    """The script's own command line, with only the flags that must differ replaced."""
    keys = {key for key, origin in origins.items() if origin.is_demand or origin.overrules_script}
    wanted: dict[str, Any] = {}
    if "mode" in keys and readable_job_keys(script.settings).get("mode") != spec.training.mode:
        wanted |= _mode_switches(script, spec, shape)
        keys |= _ADAPTER_KEYS | _FOUR_BIT_KEYS
    wanted |= _differing_values(script, spec, keys - _not_passed(spec))

    arguments = list(script.arguments)
    for name, value in wanted.items():
        if script.takes_only_a_file:
            raise InputError(
                f"The script takes {script.arguments[0]} and no flags. Set {name} to {spelled(value)} in that file."
            )
        arguments = _without(arguments, name)
        if name not in script.switches:
            arguments += [script.flags[name], *as_flags({name: value})[1:]]
        elif value:
            arguments.append(script.flags[name])
    return [*script.command, *arguments]


def _mode_switches(script: Script, spec: Spec, shape: ModelShape | None) -> dict[str, bool]:
    switches = adapter_switch(spec.training.mode)
    if shape is None or shape.quantization is None:  # a quantised checkpoint needs none
        switches |= quant_switches(spec.training.quant)
    return {
        name: is_on
        for name, is_on in switches.items()
        if name in script.flags and (is_on or name in script.settings)
    }


def _not_passed(spec: Spec) -> set[str]:
    """The keys that do not apply to this job, or that each rank sets by itself."""
    training = spec.training
    keys = set()
    if not training.is_own_loop:
        keys |= {"micro_batch", "grad_accum"}
    if not training.has_adapters:
        keys |= _ADAPTER_KEYS
    if training.quant not in FOUR_BIT_QUANTS:
        keys |= _FOUR_BIT_KEYS
    return keys


def _differing_values(script: Script, spec: Spec, keys: set[str]) -> Iterator[tuple[str, Any]]:
    """The flag and value for each of these keys that the script declares, and does not already set so."""
    stated, values = readable_job_keys(script.settings), keys_of(spec)
    for key, argument in ARGUMENTS.items():
        name = next((name for name in argument.names if name in script.flags), None)
        value = values[key]
        if name is None or key not in keys or (key in stated and same_value(key, stated[key], value)):
            continue
        if key in ("model", "teacher"):
            value = _loadable(
                key, value, stated.get(key) or script.flag_defaults.get(name), script.flags[name]
            )
        for spelling in as_arguments(**{key: value}).values():
            yield name, spelling


def _loadable(key: str, name: str, own: object, flag: str) -> str:
    if (loadable := loadable_name(name)) is None:
        instead = f"the script would load {own}" if own else f"the script needs {flag}"
        raise InputError(
            f"{key} {name} is a size, and {instead}. Name a hub id or a folder, or leave it to {flag}."
        )
    return loadable


def _without(arguments: Sequence[str], name: str) -> list[str]:
    dropped = {position for flag in long_flags(arguments) if flag.name == name for position in flag.positions}
    return [argument for position, argument in enumerate(arguments) if position not in dropped]
