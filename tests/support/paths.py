"""Where the checkout keeps what tests read."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
SUPPORT = ROOT / "tests" / "support"
SCRIPTS = SUPPORT / "scripts"
EXAMPLE = ROOT / "examples" / "train.py"
TEXT = ROOT / "examples" / "lighthouse.txt"
