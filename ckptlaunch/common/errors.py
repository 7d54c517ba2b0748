"""The errors that bad input raises, and helpers for wording them."""

from collections.abc import Iterable


class InputError(ValueError):
    """Bad input. The message names the cause and the fix; the command line prints it and exits 2."""


class CannotEstimateError(InputError):
    """The model is real, but its memory cannot be worked out. It can still launch under a pinned strategy."""


def nearest(word: str, valid: Iterable[str], cutoff: float = 0.6) -> str | None:
    import difflib

    by_lower_case = {name.lower(): name for name in valid}
    matches = difflib.get_close_matches(word.lower()[:200], by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[matches[0]] if matches else None


def did_you_mean(word: str, valid: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing when no name is close."""
    match = nearest(word, valid)
    return f" Did you mean {match}?" if match else ""


def shown(value: object) -> str:
    """A user's value, quoted and cut short enough for one line."""
    text = repr(value)
    return text if len(text) <= 80 else text[:77] + "..."
