"""Stands beside the training command in some scripts. Nothing may run it."""

from pathlib import Path

Path("EXECUTED").touch()
