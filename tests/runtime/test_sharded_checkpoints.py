"""With `checkpoint_format: sharded`, a run resumes, and ends with weights that load."""

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.support.long_rows import assert_matches_one_process, habits, launch

SHARDED = ("--strategy", "fsdp", "--checkpoint-format", "sharded")
FULL = ("--strategy", "fsdp", "--checkpoint-format", "full")
pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("variables", "resumed_as"),
    [(habits(quirks="idle"), SHARDED), (habits("sft", "lora"), SHARDED), (habits(), FULL)],
    ids=["full", "lora", "resumed in the other format"],
)
def test_a_resumed_run_matches_one_process(tiny, tmp_path, variables, resumed_as):
    model = tiny / "model"
    first = launch(model, tmp_path, variables | {"FAIL_AFTER": "2"}, *SHARDED, name="first")
    assert "a planted failure" in first.ends_with(1).said
    checkpoint = tmp_path / "out" / "checkpoint-2"
    assert len(list(checkpoint.glob("*/*.distcp"))) == 4
    assert not list(checkpoint.glob("*.safetensors"))
    run = launch(model, tmp_path, variables, *resumed_as, "--resume").ends_with(0)
    assert [rank["steps"] for rank in run.record["ranks"]] == [2, 2]
    assert_matches_one_process(model, tmp_path, variables, evaluation=1e-2)


def test_checkpoints_of_only_the_model_hold_whole_weights(tiny, tmp_path):
    launch(tiny / "model", tmp_path, habits(), *SHARDED, extra=["--save_only_model"]).ends_with(0)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out" / "checkpoint-4")
    torch.testing.assert_close(loaded.state_dict(), load_file(tmp_path / "out" / "model.safetensors"))
    assert_matches_one_process(tiny / "model", tmp_path, habits(), evaluation=1e-2)
