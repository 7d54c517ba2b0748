"""Every argument that the installed libraries take has a class, and their defaults are understood."""

import dataclasses
import inspect
import re
from itertools import combinations
from pathlib import Path

import accelerate
import peft
import pytest
import torch
import transformers
import trl
from trl.experimental.gkd import GKDConfig

from ckptlaunch.job.tasks import TASK_OF_TRL_TRAINER
from ckptlaunch.libraries import argument_classes as classes
from ckptlaunch.libraries.understanding import unknown_arguments, unknown_in_live_objects

OF_TRL = [getattr(trl, name) for name in dir(trl) if name.endswith(("Config", "Arguments"))]
DATACLASSES = [transformers.Seq2SeqTrainingArguments, GKDConfig, peft.LoraConfig, *OF_TRL]


def tiny_model():
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)


@pytest.mark.parametrize("kind", [*DATACLASSES, transformers.BitsAndBytesConfig, accelerate.Accelerator])
def test_a_release_that_adds_an_argument_must_have_it_classed(kind):
    if kind in DATACLASSES:
        names = {field.name for field in dataclasses.fields(kind) if field.init}
    else:
        names = inspect.signature(kind).parameters.keys() - {"kwargs"}
    assert len(names) >= 3
    assert names - classes.CLASSED == set(), "class these in libraries/argument_classes.py"


def test_a_release_that_adds_a_trainer_must_have_it_classed():
    sources = (path.read_text() for path in Path(trl.__file__).parent.rglob("*.py"))
    trainers = {name for source in sources for name in re.findall(r"(?m)^class ([A-Z]\w*Trainer)\(", source)}
    assert "SFTTrainer" in trainers
    assert trainers - TASK_OF_TRL_TRAINER.keys() == set(), "add these to job/tasks.py"


def test_no_name_has_two_classes():
    groups = (classes.COUNTED, classes.HARMLESS, classes.UNKNOWN_WHEN_ON, set(classes.UNDERSTOOD_VALUES))
    assert [one & other for one, other in combinations(groups, 2) if one & other] == []


@pytest.mark.parametrize(
    "kind", [transformers.TrainingArguments, trl.SFTConfig, trl.DPOConfig, trl.RewardConfig]
)
def test_stock_objects_are_understood(kind, here):
    model = peft.get_peft_model(tiny_model(), peft.LoraConfig())
    assert unknown_in_live_objects(kind(use_cpu=True), model) == []


@pytest.mark.parametrize(
    ("adapters", "name"),
    [
        (peft.LoraConfig(rank_pattern={"q_proj": 4}), "rank_pattern"),
        (peft.LoraConfig(init_lora_weights="olora"), "init_lora_weights"),
        (peft.IA3Config(), "IA3Config"),
    ],
)
def test_adapters_that_are_not_counted_are_named(adapters, name):
    assert unknown_in_live_objects(None, peft.get_peft_model(tiny_model(), adapters)) == [name]


def test_evaluation_that_gathers_every_logit_is_named(here):
    def unknown(**options):
        args = transformers.TrainingArguments(use_cpu=True)
        data = [{"input_ids": [1, 2]}]
        trainer = transformers.Trainer(tiny_model(), args, eval_dataset=data, compute_metrics=dict, **options)
        return unknown_in_live_objects(args, trainer.model, trainer)

    assert unknown() == ["compute_metrics"]
    assert unknown(preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1)) == []


@pytest.mark.parametrize(
    ("arguments", "unknown"),
    [
        (
            {"use_dora": "false", "label_smoothing_factor": "0.0", "no_bf16": True, "learning_rate": "1e-4"},
            [],
        ),
        ({"use_dora": True, "label_smoothing_factor": "0.1"}, ["label_smoothing_factor"]),
        ({"parallelism_config": {"cp_size": 2, "dp_shard_size": 4}, "torch_compile": True}, []),
        ({"parallelism_config": {"cp_size": 2, "tp_size": 2}}, ["parallelism_config"]),
        ({"frobnicate": False, "no_frobnicate": True}, ["frobnicate", "no_frobnicate"]),
        ({"loss_type": ["sigmoid", "sft"], "pad_to_multiple_of": 8}, []),
        ({"loss_type": "dft", "pad_to_multiple_of": 4096}, ["loss_type", "pad_to_multiple_of"]),
        ({"attn_implementation": "flex_attention", "optim": "muon"}, ["attn_implementation", "optim"]),
        ({"model_init_kwargs": '{"dtype": "bfloat16", "output_attentions": true}'}, ["output_attentions"]),
    ],
)
def test_an_argument_is_judged_with_its_value(arguments, unknown):
    assert list(unknown_arguments(arguments)) == unknown
