"""`check` looks into the checkpoint that a launch would resume from."""

from pathlib import Path

import pytest

from tests.check.check_cases import DDP, findings, inline

ZERO = inline("zero_stage: 2")
STATE = "trainer_state.json"


def shards(count):
    return [f"global_step5/bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in range(count)]


@pytest.mark.parametrize(
    ("launcher", "saved", "outcome"),
    [
        (ZERO, [STATE, *shards(2)], None),
        (ZERO, [STATE, *shards(4)], ("error", "state for 4 GPUs")),
        (ZERO, [STATE, "optimizer.pt"], ("error", "no DeepSpeed state")),
        (DDP, [STATE, "optimizer.pt"], None),
        (DDP, [STATE, *shards(2)], ("warning", "the optimizer starts again")),
        (DDP, [STATE, "model.safetensors"], ("warning", "the optimizer starts again")),
        (DDP, [f"checkpoint-5/{STATE}"], ("error", "a folder of checkpoints")),
    ],
)
def test_a_checkpoint_must_suit_the_launch(launcher, saved, outcome, here):
    Path("launch.yaml").write_text(launcher)
    for name in saved:
        Path("saved", name).parent.mkdir(parents=True, exist_ok=True)
        Path("saved", name).touch()
    every = findings("launch.yaml", "--", "--resume_from_checkpoint", "saved")
    found = [each for each in every if each["rule"] == "resume-checkpoint-mismatch"]
    assert [each["severity"] for each in found] == ([outcome[0]] if outcome else [])
    assert all(outcome[1] in each["message"] for each in found)
