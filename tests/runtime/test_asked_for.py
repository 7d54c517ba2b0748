"""What a job asks of the adapters, the head, the weights' dtype and the compiler reaches an unchanged script."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests.support.launching import Run, on_pretend_cards
from tests.support.long_rows import assert_matches_one_process, found, habits, launch, one_process
from tests.support.trained import Trained

CLASSIFIER = """
import sys
from transformers import AutoModelForSequenceClassification, Trainer, TrainingArguments
model = AutoModelForSequenceClassification.from_pretrained(sys.argv[1]{own})
rows = [{{"input_ids": [3, 4, 5 + number], "labels": number % 2}} for number in range(8)]
trainer = Trainer(model, TrainingArguments("out", max_steps=1, save_strategy="no"), train_dataset=rows)
trainer.train()
trainer.save_model()
"""
pytestmark = pytest.mark.slow


def test_dora_is_set_on_the_scripts_own_adapters(tiny, tmp_path):
    run = launch(tiny / "model", tmp_path, habits(mode="lora"), "--lora-dora", "true", "--strategy", "fsdp")
    assert run.ends_with(0).record["job"]["lora_dora"]
    assert json.loads((tmp_path / "out" / "adapter_config.json").read_text())["use_dora"]


@pytest.mark.parametrize(
    ("mode", "asked", "dtype"),
    [
        ("full", ("--master-weights", "false"), "bf16"),
        ("lora", ("--adapter-dtype", "bf16"), "bf16"),
        ("lora", ("--dtype", "bf16"), "fp32"),
    ],
)
def test_fsdp_keeps_the_trained_weights_as_asked(tiny, tmp_path, mode, asked, dtype):
    model, variables = tiny / "model", habits(mode=mode)
    with on_pretend_cards():
        options = ("--strategy", "fsdp", "--kernels", "none", "--mixed-precision", "bf16", *asked)
        run = launch(model, tmp_path, variables, *options).ends_with(0)
    assert [(rank["trained_dtype"], rank["mixed_precision"]) for rank in run.record["ranks"]] == [
        (dtype, "bf16")
    ] * 2
    in_fp32 = Trained(one_process(model, **variables), model)
    assert Trained(tmp_path, model).losses == pytest.approx(in_fp32.losses, abs=0.05)


@pytest.mark.parametrize(("own", "asked", "outputs"), [("", ("--labels", 5), 5), (", num_labels=3", (), 3)])
def test_a_classifier_has_the_outputs_that_the_record_says(tiny, tmp_path, own, asked, outputs):
    (tmp_path / "train.py").write_text(CLASSIFIER.format(own=own))
    job = ("--model", tiny / "model", "--mode", "full", "--seq-len", 8, "--gpus", 1, *asked)
    run = Run(tmp_path, *job, "train.py", tiny / "model")
    assert run.record["job"]["labels"] == outputs
    assert load_file(tmp_path / "out" / "model.safetensors")["score.weight"].shape == torch.Size(
        [outputs, 64]
    )


def test_compiled_blocks_train_as_plain_ones(tiny, tmp_path):
    options = (
        "--compile",
        "true",
        "--strategy",
        "fsdp",
        "--activation-checkpointing",
        "full",
        "--mlp-tiles",
        2,
    )
    variables = habits(quirks="compiles")
    run = launch(tiny / "model", tmp_path, variables, *options).ends_with(0)
    assert [rank["compiled_blocks"] for rank in run.record["ranks"]] == [4, 4]
    assert 0 < found(tmp_path)["graphs"] < 8, "the four blocks should share their graphs"
    assert_matches_one_process(tiny / "model", tmp_path, habits(), evaluation=1e-2)
