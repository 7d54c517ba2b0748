"""What several test files share: calling the command line, a tiny model, and reading a run's results."""

import json
import os
import subprocess
import sys
from pathlib import Path

from click.testing import CliRunner

from ckptlaunch.cli import main

ROOT = Path(__file__).parents[1]
SCRIPTS = ROOT / "tests" / "scripts"
EXAMPLE = ROOT / "examples" / "train.py"
TEXT = ROOT / "examples" / "lighthouse.txt"
TINY_PARAMETERS = 180_800
GIB = 2**30


def cli(*arguments):
    """Runs a command in this process. An exception that would be a traceback fails the test."""
    return CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)


def plan_json(*arguments):
    result = cli("plan", "--json", *arguments)
    assert result.exit_code in (0, 1), result.stderr
    return json.loads(result.stdout)


def refusal(*arguments):
    """The message of a command that must exit 2, on one line."""
    result = cli(*arguments)
    assert result.exit_code == 2, result.output
    return " ".join(result.stderr.split())


def launch_environment():
    return {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


def torchrun_environment():
    """For CPU ranks that a stock launcher starts, with nothing listening beyond loopback."""
    site = os.pathsep.join(filter(None, [str(SCRIPTS / "loopback_site"), os.environ.get("PYTHONPATH")]))
    return launch_environment() | {"PYTHONPATH": site, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}


def run_command(folder, *arguments):
    return [
        sys.executable,
        "-m",
        "ckptlaunch",
        "run",
        "--gpu-type",
        "cpu",
        "--out",
        str(folder / "run"),
        *map(str, arguments),
    ]


class Run:
    """A real `ckptlaunch run` on CPU ranks, with `folder` as its working directory."""

    def __init__(self, folder, *arguments, exit_code=0):
        folder.mkdir(parents=True, exist_ok=True)
        done = subprocess.run(
            run_command(folder, *arguments),
            cwd=folder,
            env=launch_environment(),
            capture_output=True,
            text=True,
            timeout=600,
        )
        self.folder, self.output = folder, done.stdout + done.stderr
        assert done.returncode == exit_code, self.output[-6000:]
        self.said = " ".join(self.output.split())

    @property
    def record(self):
        return json.loads((self.folder / "run" / "record.json").read_text())

    def each_rank(self, key):
        return [rank[key] for rank in self.record["ranks"]]

    @property
    def losses(self):
        return logged_losses(self.folder / "out")


def logged_losses(output_dir):
    states = [*output_dir.glob("trainer_state.json"), *output_dir.glob("checkpoint-*/trainer_state.json")]
    return [entry["loss"] for entry in json.loads(states[0].read_text())["log_history"] if "loss" in entry]


def make_tiny_model(folder):
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    lines = TEXT.read_text().splitlines()
    words = Tokenizer(models.WordLevel(unk_token="<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.train_from_iterator(
        lines, trainers.WordLevelTrainer(vocab_size=256, special_tokens=["<pad>", "<eos>", "<unk>"])
    )
    PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>"
    ).save_pretrained(folder / "model")
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        pad_token_id=0,
        eos_token_id=1,
        bos_token_id=None,
    )
    LlamaForCausalLM(config).save_pretrained(folder / "model")
    (folder / "data").mkdir()
    (folder / "data" / "train.jsonl").write_text("".join(json.dumps({"text": line}) + "\n" for line in lines))
    return folder
