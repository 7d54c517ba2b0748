"""Take the secrets out of a job, so that it can be stored. They then travel in the environment."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ckptlaunch.common.errors import InputError
from ckptlaunch.common.secrets import gives_away, hide_within, holds_secret, learn_from_variables
from ckptlaunch.common.secrets.secret_names import Suspicion, suspicion
from ckptlaunch.common.secrets.shell_references import shell_lines

_READ_BY_THEIR_LIBRARY = ("COMET_API_KEY",)
_REFERENCE = re.compile(r"\$\{([A-Z_][A-Z0-9_]*)\}")


class Withheld(NamedTuple):
    job: dict[str, Any]  # its `required_env` names the variables
    variables: dict[str, str]


def withhold_secrets(job: Mapping[str, Any]) -> Withheld:
    """Splits job keys into what files may hold, and the variables that hold the rest."""
    public = dict(job)
    env = job.get("env") or {}
    learn_from_variables(env)
    variables = {name: value for name, value in env.items() if holds_secret(name, value)}
    if variables:
        public["env"] = {name: value for name, value in env.items() if name not in variables}
    required = [*(job.get("required_env") or ()), *variables]
    if job.get("deepspeed"):
        public["deepspeed"] = _with_references(job["deepspeed"], (), variables)
        required += references_in(public["deepspeed"])
    if job.get("slurm"):
        public["slurm"] = _public_slurm(job["slurm"])
    if required or "required_env" in job:
        public["required_env"] = sorted(set(required))
    return Withheld(public, variables)


def refuse_unstorable_secrets(job: Mapping[str, Any]) -> None:
    """Raises InputError for a secret in a place for which no variable can stand, such as the model's name."""
    for key, value in withhold_secrets(job).job.items():
        is_filtered = any(gives_away(text) or hide_within(text) != text for text in _texts_in(value))
        if is_filtered or _has_a_secret_setting(key, value):
            raise InputError(
                f"{key} holds a secret, and a plan is written to files. Take it out, and give it to the ranks "
                "as a variable: export it, or use --env NAME=value."
            )


def _has_a_secret_setting(key: str, value: Any) -> bool:
    """accelerate and sbatch read these settings from their files alone, and expand no variable in them."""
    if not value or key not in ("accelerate", "slurm"):
        return False
    settings = value["options"] if key == "slurm" else value
    return bool(_with_references(settings, (), {}) != settings)


def _public_slurm(slurm: Mapping[str, Any]) -> dict[str, Any]:
    """The SLURM settings, spelled so that they take each secret from the shell that submits the job."""
    options = dict(slurm["options"])
    checks = []
    if "export" in options:
        entries = []
        for entry in exported(options["export"]):
            name, _, value = entry.partition("=")
            if name.isidentifier() and holds_secret(name, value):
                checks.append(f': "${{{name}:?}}"')  # sbatch passes over a variable that is not set
                entry = name
            entries.append(entry)
        options["export"] = ",".join(entries)
    return {"setup": [*checks, *shell_lines(slurm["setup"])], "options": options}


def exported(option: str) -> list[str]:
    """The entries of sbatch's --export: ALL, NAME or NAME=value."""
    return re.split(r",(?=\w+(?:[=,]|$))", option)


def _with_references(value: Any, path: tuple[str, ...], variables: dict[str, str]) -> Any:
    """A part of a config, with `${NAME}` for each secret. Adds those to `variables`."""
    if isinstance(value, Mapping):
        return {key: _with_references(item, (*path, str(key)), variables) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_references(item, path, variables) for item in value]
    if isinstance(value, bool | float | None) or not holds_secret(path[-1], str(value)):
        return value
    name = _variable_for(path)
    while variables.setdefault(name, str(value)) != str(value):
        name += "_2"
    learn_from_variables({name: str(value)})
    return f"${{{name}}}"


def _variable_for(path: tuple[str, ...]) -> str:
    """comet.api_key gives COMET_API_KEY, which is also where Comet itself looks."""
    name = re.sub(r"^(?=\d)|\W", "_", "_".join(path), flags=re.ASCII).upper()
    return name if suspicion(name) is Suspicion.SURE else f"CKPTLAUNCH_{name}_SECRET"


def _referred_to(value: Any) -> str | None:
    reference = _REFERENCE.fullmatch(value) if isinstance(value, str) else None
    return reference[1] if reference and suspicion(reference[1]) is Suspicion.SURE else None


def references_in(value: Any) -> list[str]:
    """The variables from which a part of a config takes its secrets."""
    return [name for text in _texts_in(value) if (name := _referred_to(text))]


def lacking_in_the_file(deepspeed: Mapping[str, Any]) -> list[str]:
    """The variables of those secret settings that only `run` can give to DeepSpeed."""
    return [name for name in references_in(deepspeed) if name not in _READ_BY_THEIR_LIBRARY]


def without_references(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config for its file. A library would take `${NAME}` for the value, so those settings are left out."""
    return {
        key: without_references(value) if isinstance(value, Mapping) else value
        for key, value in config.items()
        if isinstance(value, Mapping) or not references_in(value)
    }


def with_secrets(value: Any, variables: Mapping[str, str]) -> Any:
    """A part of a config as the user gave it."""
    if isinstance(value, Mapping):
        return {key: with_secrets(item, variables) for key, item in value.items()}
    if isinstance(value, list):
        return [with_secrets(item, variables) for item in value]
    name = _referred_to(value)
    return variables[name] if name else value


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        value = [*value.keys(), *value.values()]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _texts_in(item)
    elif isinstance(value, str):
        yield value
