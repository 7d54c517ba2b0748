"""Parsers that turn what people type into a key's one clean value. Each accepts its own output."""

import math
import re
from collections.abc import Callable, Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from ckptlaunch.common.documents import Document, parse_document
from ckptlaunch.common.errors import InputError, did_you_mean, shown
from ckptlaunch.common.mappings import added_up
from ckptlaunch.common.tested import TESTED
from ckptlaunch.common.units import MIB
from ckptlaunch.job.choices import ALL_LINEAR, OFFLOAD_NAMES

Parser = Callable[[Any], Any]

_LARGEST_EXACT_FLOAT = 2**53
_QUANTITY = r"(?P<number>\+?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,3})?)\s*(?P<unit>[a-z/]*)"
_DIGIT_SEPARATOR = r"(?<=\d)(_|[, ](?=\d{3}(?!\d)))"  # as in 4_096, 4,096 and 4 096
_TWO_READINGS = r"\+?(?P<whole>[1-9]\d{0,2})(?P<mark>[.,])(?P<rest>\d{3})\s*(?P<unit>[a-z/]*)"
_DECIMAL_COMMA = r"\+?(0,\d+|\d{4,},\d+|[\d.]+,(\d{1,2}|\d{4,}))\s*(?P<unit>[a-z/]*)"
_LONGEST_QUANTITY = 64  # characters, like the next
_LONGEST_TEXT = 4096
_LONGEST_FREE_TEXT = 2**17 - 1  # bytes: Linux passes no longer variable to a process
_ROUNDING_ERROR = 1e-6
_MOST_BYTES = 2**60
_MOST_LAYERS = 2**16

_BINARY_COUNTS = {"": 1, "k": 2**10, "m": 2**20}
_DECIMAL_COUNTS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_GIGABYTES_A_SECOND = {"": 1, "gb/s": 1, "gbps": 1 / 8, "gbit/s": 1 / 8, "gbit": 1 / 8}
_NOTHING = ("", "none", "no", "off", "false", "[]")
LIBRARIES = tuple(TESTED)
KEYS_OF_PATHS = ("model", "teacher", "reward_models", "dataset")  # their values may name files or folders


def word(value: Any) -> str:
    return str(value).strip().lower()


def _quantity(value: Any, units: Mapping[str, float], expected: str, *, whole_up_to: int = 0) -> float:
    """Reads a number and one of `units`, and returns their product. `expected` is for the error.

    Nobody writes a fraction of a unit that is at most `whole_up_to`.
    """
    written = word(value)
    match = None
    if len(written) <= _LONGEST_QUANTITY:
        _refuse_two_readings(value, units, whole_up_to)
        with_comma = re.fullmatch(_DECIMAL_COMMA, written)
        if with_comma and units.get(with_comma["unit"], 0) > whole_up_to:
            raise InputError(f"{shown(value)} has a decimal comma. Write a point.")
        match = re.fullmatch(_QUANTITY, re.sub(_DIGIT_SEPARATOR, "", written))
    if match and match["unit"] in units:
        quantity = float(match["number"]) * units[match["unit"]]
        if math.isfinite(quantity):
            return quantity
    raise InputError(f"expected {expected}, got {shown(value)}.")


def _refuse_two_readings(value: Any, units: Mapping[str, float], whole_up_to: int) -> None:
    """One mark before three digits groups thousands in some countries, and starts the decimals in others."""
    match = re.fullmatch(_TWO_READINGS, word(value))
    if match is None or match["unit"] not in units:
        return
    whole, mark, rest, unit = match.groups()
    is_whole = units[unit] <= whole_up_to
    is_clear = is_whole if mark == "," else (not is_whole and rest != "000")
    if not is_clear:
        typed_unit = str(value).strip()[match.end("rest") :]
        as_decimals = f"{whole}.{rest}".rstrip("0").rstrip(".")
        raise InputError(
            f"{shown(value)} is ambiguous: it may mean {whole}{rest}{typed_unit} or {as_decimals}{typed_unit}. "
            "Write the one that you mean, with no mark between thousands."
        )


def count(low: int, high: int, units: Mapping[str, float] = _BINARY_COUNTS) -> Parser:
    """A parser of whole numbers from `low` to `high`, such as 4096 or 4k."""
    expected = f"a whole number from {low} to {high:,}"

    def parse(value: Any) -> int:
        number = _quantity(value, units, expected, whole_up_to=1)
        if abs(number - round(number)) > _ROUNDING_ERROR or not low <= number <= high:
            raise InputError(f"expected {expected}, got {shown(value)}.")
        return round(number)

    return parse


token_total = count(1, 10**15, _DECIMAL_COUNTS)


def positive(value: Any) -> float:
    number = _quantity(value, {"": 1}, "a number above 0")
    if number == 0:
        raise InputError("expected a number above 0, got 0.")
    return int(number) if number.is_integer() and number < _LARGEST_EXACT_FLOAT else number


def _positive_up_to(most: int) -> Parser:
    def parse(value: Any) -> float:
        number = positive(value)
        if number > most:
            raise InputError(f"expected a number up to {most:,}, got {shown(value)}.")
        return number

    return parse


epochs = _positive_up_to(10**6)
price = _positive_up_to(10**9)


def probability(value: Any) -> float:
    number = _quantity(value, {"": 1}, "a number from 0 up to 1, such as 0.05")
    if number >= 1:
        raise InputError(f"expected a number from 0 up to 1, such as 0.05, got {shown(value)}.")
    return number


def share(value: Any) -> float:
    """A part of something, which is neither nothing nor the whole."""
    expected = "a share above 0 and below 1, such as 0.3"
    number = _quantity(value, {"": 1}, expected)
    if not 0 < number < 1:
        raise InputError(f"expected {expected}, got {shown(value)}.")
    return number


def memory(value: Any) -> int:
    size = _quantity(value, _BYTES, "a size such as 24GiB or 80 GB", whole_up_to=MIB)
    if not MIB <= size <= _MOST_BYTES:
        raise InputError(f"expected a size with its unit, such as 24GiB or 80 GB, got {shown(value)}.")
    return int(size)


def bandwidth(value: Any) -> float:
    # Gb/s and GB/s differ by letter case alone, so this is the one place where case counts.
    spelled = str(value).replace("Gb/s", "gbps")
    return positive(_quantity(spelled, _GIGABYTES_A_SECOND, "a speed such as 25GB/s or 200Gbps"))


def boolean(value: Any) -> bool:
    if word(value) in ("true", "yes", "on", "1", "y", "t"):
        return True
    if word(value) in ("false", "no", "off", "0", "n", "f"):
        return False
    raise InputError(f"expected true or false, got {shown(value)}.")


def text(value: Any) -> str:
    if isinstance(value, dict | list | tuple) or not str(value).strip():
        raise InputError(f"expected a name, got {shown(value)}.")
    if not str(value).strip().isprintable() or len(str(value)) > _LONGEST_TEXT:
        raise InputError(f"expected one short line of text, got {shown(value)}.")
    return str(value).strip()


def _free_text(value: Any) -> str:
    """Text that is passed on exactly as it is written, with its spaces, tabs and line breaks."""
    if isinstance(value, dict | list | tuple):
        raise InputError("expected text, got a list or a mapping. Put it in quotes.")
    if re.search(r"[\0\ud800-\udfff]", str(value)):
        raise InputError("expected text, got a zero byte or bytes that are not UTF-8.")
    if len(str(value).encode()) > _LONGEST_FREE_TEXT:
        raise InputError("expected at most 128 KiB of text. Pass a file's name instead.")
    return str(value)


def lower_case_text(value: Any) -> str:
    return text(value).lower()


def choice(*names: str, **aliases: str) -> Parser:
    """A parser of one of `names`, in any letter case and with any separators. `aliases` are other words for them."""

    def squashed(name: str) -> str:
        return re.sub(r"[-_ ]", "", name.removeprefix("torch."))

    spellings = {squashed(name): name for name in names}
    spellings |= {squashed(alias): name for alias, name in aliases.items()}

    def parse(value: Any) -> str:
        name = spellings.get(squashed(word(value)))
        if name is None:
            hint = did_you_mean(word(value), names)
            raise InputError(f"expected one of {', '.join(names)}; got {shown(value)}.{hint}")
        return name

    return parse


def names(value: Any) -> tuple[str, ...]:
    """A list, or names separated by commas or spaces."""
    if isinstance(value, list | tuple):
        return tuple(dict.fromkeys(text(item) for item in value))
    if word(value) in _NOTHING:
        return ()
    if re.search(r"[*|\\(]", text(value)):  # a regular expression, as PEFT takes
        return (text(value),)
    return tuple(dict.fromkeys(re.findall(r"[^\s,\[\]'\"]+", text(value))))


def targets(value: Any) -> tuple[str, ...]:
    found = names(value)
    if not found:
        raise InputError("expected all-linear or layer names such as q_proj,v_proj, got none.")
    every = any(word(name).replace("_", "-") in ("all-linear", "all") for name in found)
    return ALL_LINEAR if every else found


_offload_name = choice(*OFFLOAD_NAMES, activation="activations", param="params", parameters="params")


def offloads(value: Any) -> tuple[str, ...]:
    chosen = {_offload_name(name) for name in names(value) if word(name) not in _NOTHING}
    return tuple(name for name in OFFLOAD_NAMES if name in chosen)


def checkpointing(value: Any) -> str | int:
    if word(value) in (*_NOTHING, "0"):
        return "none"
    if word(value) in ("full", "all", "true", "yes", "on"):
        return "full"
    try:
        return int(count(1, _MOST_LAYERS)(value))
    except InputError:
        raise InputError(f"expected none, full or a number of layers, got {shown(value)}.") from None


def _inline_document(value: str) -> Document:
    document = parse_document(value, "the value")
    if document.duplicates:
        raise InputError(f"{'.'.join(document.duplicates[0][0])} is set twice. Keep one.")
    return document


def mapping(value: Any) -> dict[str, Any]:
    """A mapping, or on the command line its JSON or YAML text."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        return _inline_document(value).data
    if not isinstance(value, Mapping):
        raise InputError(f"expected a mapping such as '{{key: value}}', got {shown(value)}.")
    return deepcopy(dict(value))


def _as_written(value: Any) -> dict[str, Any]:
    """Like `mapping`, with values kept as text: 4.50 is not 4.5."""
    is_inline = isinstance(value, str) and value.lstrip().startswith("{")
    return _inline_document(value).texts if is_inline else mapping(value)


def _pairs(value: Any, split: Callable[[str], list[str]]) -> dict[str, Any]:
    """A mapping, or `name=value` text that `split` cuts into pairs."""
    if isinstance(value, str) and "=" in value and not value.lstrip().startswith("{"):
        halves = (pair.partition("=") for pair in split(value))
        value = added_up(({name.strip(): item} for name, _, item in halves), "it")
    return {str(name).strip(): "" if item is None else item for name, item in _as_written(value).items()}


def _text_pairs(value: Any) -> dict[str, str]:
    """A mapping of short texts, or `a=1,b=2`."""
    pairs = _pairs(value, re.compile(r",(?=\s*[\w-]+=)").split)
    return {name: "" if item == "" else text(item) for name, item in pairs.items()}


def _assignments(written: str) -> list[str]:
    """Cuts `A=1,B=2` in two. A value may itself be a list of pairs, as in TORCH_LOGS=a,b=c, and stays whole."""
    pieces = re.split(r",(?= *[A-Z_][A-Z0-9_]*=)", written)
    are_plain_pairs = all(re.fullmatch(r" *\w+=[^=\s'\"{]*", piece) for piece in pieces)
    return pieces if are_plain_pairs else [written]


def environment(value: Any) -> dict[str, str]:
    if isinstance(value, str) and "=" not in value and not value.lstrip().startswith("{"):
        raise InputError("expected NAME=value. The ranks inherit the shell's own variables as they are.")
    variables = _pairs(value, _assignments)
    variable_names(list(variables))
    return {name: _free_text(item) for name, item in variables.items()}


def variable_names(value: Any) -> tuple[str, ...]:
    found = names(value)
    for name in found:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise InputError(f"{shown(name)} is not a variable name. Use letters, digits and _.")
    return found


def versions(value: Any) -> dict[str, str]:
    found = {word(name): version.lstrip("=v") for name, version in _text_pairs(value).items()}
    for name, version in found.items():
        if name not in LIBRARIES:
            raise InputError(f"expected one of {', '.join(LIBRARIES)}; got {shown(name)}.")
        if not re.fullmatch(r"\d{1,6}(\.\d{1,6})*([.+a-z][\w.+]*)?", version):
            raise InputError(f"expected a version of {name} such as 1.2.0, got {shown(version)}.")
    return found


def slurm(value: Any) -> dict[str, Any]:
    settings = _as_written(value)
    if unknown := sorted(settings.keys() - {"setup", "options"}):
        raise InputError(f"expected setup and options, got {shown(unknown[0])}. Directives go in options.")
    setup = settings.get("setup") or []
    lines = setup if isinstance(setup, list) else _free_text(setup).split("\n")
    as_written = _text_pairs(settings.get("options") or {})
    respelled = ({name.lstrip("-").replace("_", "-"): item} for name, item in as_written.items())
    options = added_up(respelled, "it")
    for name in options:
        if not re.fullmatch(r"[a-z][a-z-]+", name):
            raise InputError(f"{shown(name)} is not an sbatch option. Use its long name, such as partition.")
    return {
        "setup": [_free_text(line) for line in lines if line is not None and str(line).strip()],
        "options": options,
    }


def _resolved(paths: str | tuple[str, ...]) -> list[Path]:
    return sorted(Path(path).resolve() for path in ((paths,) if isinstance(paths, str) else paths))


def same_value(key: str, one: Any, other: Any) -> bool:
    """Whether two clean values of a key mean the same."""
    if one is None or other is None:
        return one is other
    if key in KEYS_OF_PATHS:
        return _resolved(one) == _resolved(other)
    return sorted(one) == sorted(other) if isinstance(one, tuple) else bool(one == other)
