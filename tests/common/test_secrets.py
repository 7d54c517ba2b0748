"""Secrets reach no file and no screen."""

from ckptlaunch import Job, make_plan, render_files
from tests.support.commands import cli

TOKEN = "hf_" + "x" * 34


def test_no_token_is_written_or_shown(here):
    plan = make_plan(
        Job(model="1b", env={"HF_TOKEN": TOKEN, "WANDB_API_KEY": "abcdef123", "NCCL_DEBUG": "WARN"})
    )
    written = "".join(render_files(plan).values())
    assert TOKEN not in written
    assert "abcdef123" not in written
    assert "NCCL_DEBUG=WARN" in written
    (here / "train.py").write_text("from transformers import Trainer\nTrainer()\n")
    job = (
        "--model",
        "135m",
        "--mode",
        "full",
        "--seq-len",
        8,
        "--env",
        "WANDB_API_KEY=abcdef123",
        "train.py",
        "--hub_token",
        "s3cr3tvalue",
    )
    for shown in (cli("run", "--dry-run", *job).output, cli("plan", *job).output):
        assert "train.py" in shown
        assert "s3cr3tvalue" not in shown
        assert "abcdef123" not in shown
