"""Recognise tokens, so that none is written to a file or a log."""

import re
from collections.abc import Mapping, Sequence
from itertools import zip_longest

_SECRET_NAME = (
    r"(?i)(^|_)(hf|hub|auth|access|api|github|session|bearer)_?token$|^token$"
    r"|secret|passw(or)?d|(api|access|private)_?key|credential"
)
_SECRET_VALUE = r"\bhf_[A-Za-z0-9]{20,}|(?<=://)[^/\s:@]+:[^/\s@]+(?=@)"  # a hub token, or a URL's password
_PAIR = r"""(?<![\w-])(\w+)["']?\s*[=:]\s*["']?([^\s,"'}]+)"""  # NAME=value, or "name": "value"
_SHORTEST_HIDDEN = 6  # a shorter secret would match inside ordinary words
HIDDEN = "<hidden>"


def is_secret(name: str, value: str) -> bool:
    name = name.lstrip("-").replace("-", "_")
    # `--eos_token` is no secret, but a variable called SOMETHING_TOKEN is.
    return bool(re.search(_SECRET_NAME, name) or name.endswith("_TOKEN") or re.search(_SECRET_VALUE, value))


def public_variables(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in variables.items() if not is_secret(name, value)}


def secret_arguments(arguments: Sequence[str]) -> list[str]:
    """The values of flags such as --hub_token, and of pairs such as `--env HF_TOKEN=...`."""
    found = []
    for argument, following in zip_longest(arguments, arguments[1:], fillvalue=""):
        name, equals, value = argument.partition("=")
        value = value if equals else following
        if name.startswith("--") and value and not value.startswith("--") and is_secret(name, value):
            found.append(value)
        pairs = re.findall(_PAIR, argument)
        found += [value for name, value in pairs if is_secret(name, value)]
    return found


def hide(text: str, known: Sequence[str] = ()) -> str:
    """The text with a mark in place of the `known` secrets, and of whatever looks like one."""
    for secret in known:
        if len(secret) >= _SHORTEST_HIDDEN:
            text = text.replace(secret, HIDDEN)
    return re.sub(_SECRET_VALUE, HIDDEN, text)
