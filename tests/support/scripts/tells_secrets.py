"""Saves what it was given to a file, prints all of it, and dies with it."""

import json
import os
import sys
from pathlib import Path

variables = {name: os.environ[name] for name in os.environ["NAMES_TO_TELL"].split()}
given = {"arguments": sys.argv[2:], "variables": variables}
if os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true":
    from accelerate import DeepSpeedPlugin

    given["deepspeed"] = DeepSpeedPlugin().deepspeed_config
Path(sys.argv[1]).write_text(json.dumps(given))
print(given)
print(*given["variables"].values(), *sys.argv, sep="\n", file=sys.stderr)
sys.stdout.buffer.write(b"not text: \xff\xfe, and no end of line")
raise PermissionError(f"refused: {os.environ['WANDB_KEY']} {sys.argv[-1]}")
