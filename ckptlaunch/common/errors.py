"""The errors that bad input raises, and helpers for wording them."""

from collections.abc import Iterable

from ckptlaunch.common.secrets import hide

# How alike two words are, from 0 to 1.
SIMILAR = 0.6
NEARLY_THE_SAME = 0.85

_LONGEST_COMPARED = 200  # characters; the comparison is slow on long words
_LONGEST_SHOWN = 80


class InputError(ValueError):
    """Bad input. The message names the cause and the fix; the command line prints it and exits 2."""


class CannotEstimateError(InputError):
    """The model is real, but its memory cannot be worked out. It can still launch under a pinned strategy."""


def nearest(word: str, valid: Iterable[str], cutoff: float = SIMILAR) -> str | None:
    """The valid name most like `word`, in any letter case. None if none is as alike as `cutoff`."""
    import difflib

    by_lower_case = {name.lower(): name for name in valid}
    matches = difflib.get_close_matches(word.lower()[:_LONGEST_COMPARED], by_lower_case, n=1, cutoff=cutoff)
    return by_lower_case[matches[0]] if matches else None


def did_you_mean(word: str, valid: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing when no name is close."""
    match = nearest(word, valid)
    return f" Did you mean {match}?" if match else ""


def shown(value: object) -> str:
    """A user's value, quoted and cut short enough for one line."""
    text = hide(repr(value))  # before it is cut past recognition
    if len(text) <= _LONGEST_SHOWN:
        return text
    return text[: _LONGEST_SHOWN - len("...")] + "..."
