"""Plan, render and launch language-model fine-tunes that fit on the first try."""

__version__ = "0.1.0"
