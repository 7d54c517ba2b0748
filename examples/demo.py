"""`make demo`: plan, fine-tune a small real model on two FSDP2 ranks, and check what was saved."""

import json
import subprocess
import sys
from pathlib import Path

from peft import AutoPeftModelForCausalLM
from transformers import AutoConfig

HERE = Path(__file__).parent
OUTPUT = HERE / "output"
MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2")


def reachable_model() -> str:
    for name in MODELS:
        try:
            AutoConfig.from_pretrained(name)
        except OSError:
            print(f"{name} cannot be downloaded.")
        else:
            return name
    raise SystemExit("The demo needs to reach huggingface.co.")


def ckptlaunch(*arguments: str) -> None:
    print("\n$ ckptlaunch", *arguments, flush=True)
    if code := subprocess.run([sys.executable, "-m", "ckptlaunch", *arguments], cwd=HERE).returncode:
        raise SystemExit(code)


def main() -> None:
    job = ("--model", reachable_model(), "--gpu-type", "cpu", "--gpus", "2", "--strategy", "fsdp")
    script = (
        "train.py",
        "--output_dir",
        "output",
        "--max_steps",
        "10",
        "--learning_rate",
        "1e-3",
        "--logging_steps",
        "1",
    )
    ckptlaunch("plan", *job)
    ckptlaunch("run", *job, *script, "--save_strategy", "no")

    history = json.loads((OUTPUT / "trainer_state.json").read_text())["log_history"]
    losses = [entry["loss"] for entry in history if "loss" in entry]
    model = AutoPeftModelForCausalLM.from_pretrained(OUTPUT)
    trained = all(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)
    if not (trained and losses[-1] < losses[0]):
        raise SystemExit(f"The adapter did not train. Losses: {losses}")
    print(f"\nThe loss fell from {losses[0]:.2f} to {losses[-1]:.2f}, and the adapter in {OUTPUT} loads.")


if __name__ == "__main__":
    main()
