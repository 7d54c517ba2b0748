"""The one filter that keeps secrets out of files and off the terminal."""

from ckptlaunch.common.secrets.secret_filter import (
    gives_away,
    hide,
    hide_within,
    holds_secret,
    learn_from,
    learn_from_arguments,
    learn_from_variables,
)

__all__ = [
    "gives_away",
    "hide",
    "hide_within",
    "holds_secret",
    "learn_from",
    "learn_from_arguments",
    "learn_from_variables",
]
