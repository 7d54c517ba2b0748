"""Planning stays light and offline."""

import subprocess
import sys


def test_planning_imports_no_training_library_and_opens_no_connection(here):
    program = """
import sys
sys.addaudithook(lambda event, _: sys.exit(event) if event.startswith("socket.") else None)
from ckptlaunch.cli import main
try:
    main("plan --model Qwen/Qwen3-8B --gpus 8 --out out -m trl.scripts.sft --use_peft".split())
except SystemExit as stop:
    assert stop.code == 0, stop.code
heavy = {"torch", "transformers", "accelerate", "deepspeed", "trl", "huggingface_hub"}
print("loaded:", *heavy.intersection(sys.modules))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "loaded:"
