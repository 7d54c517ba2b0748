"""The table of Trainer and TRL arguments agrees with the libraries, and reads back what it writes."""

import dataclasses

import pytest
from transformers import TrainingArguments
from trl import DPOConfig, ModelConfig, SFTConfig

from ckptlaunch.job.choices import PEFT_DEFAULT_TARGETS
from ckptlaunch.libraries import trainer_table as table
from ckptlaunch.libraries.live_arguments import read_live_arguments
from ckptlaunch.libraries.script_arguments import as_flags, parse_flags
from ckptlaunch.libraries.versions import in_use


@pytest.mark.parametrize(
    ("kind", "trainer"), [(TrainingArguments, "transformers"), (SFTConfig, "trl"), (DPOConfig, "trl")]
)
def test_the_defaults_are_the_libraries_own(kind, trainer, here):
    args = kind(use_cpu=True)
    real = table.job_keys(vars(args) | {"optim": args.optim.value})
    real.setdefault("mixed_precision", "no")
    defaults = table.trainer_defaults(trainer)
    assert {key: real[key] for key in defaults} == defaults
    assert (real["eval_batch"], real["optimizer"]) == (
        table.DEFAULT_EVAL_BATCH,
        table.default_optimizer(in_use({})),
    )
    live = read_live_arguments(args)
    assert [key for key in live.values if live.is_explicit(key)] == []


def test_model_configs_arguments_and_defaults_are_trls_own():
    arguments = dataclasses.asdict(ModelConfig())
    assert set(table.MODEL_CONFIG_ARGUMENTS) <= arguments.keys()
    real = {"lora_targets": PEFT_DEFAULT_TARGETS} | table.job_keys(arguments)
    defaults = table.model_config_defaults({})
    assert {key: real[key] for key in defaults} == defaults


def test_what_a_script_sets_is_explicit(here):
    args = SFTConfig(use_cpu=True, bf16=False, max_length=64, optim="sgd", gradient_accumulation_steps=2)
    live = read_live_arguments(args)
    explicit = {key: value for key, value in live.values.items() if live.is_explicit(key)}
    assert explicit == {"mixed_precision": "no", "seq_len": 64, "optimizer": "sgd", "grad_accum": 2}
    assert (live.samples_per_rank, live.sets_its_batch) == (16, True)


def test_every_key_reads_back_through_flags():
    keys = {
        "model": "org/name",
        "revision": "v2",
        "teacher": "org/other",
        "seq_len": 77,
        "dtype": "fp16",
        "attention": "flash",
        "optimizer": "sgd",
        "micro_batch": 3,
        "grad_accum": 5,
        "lora_rank": 4,
        "lora_alpha": 2.5,
        "lora_dropout": 0.25,
        "lora_targets": ("q_proj", "v_proj"),
        "lora_modules_to_save": ("lm_head",),
        "lora_dora": True,
        "compile": True,
        "image_pixels": 1000,
        "quant": "fp4",
        "double_quant": True,
        "trust_remote_code": True,
    }
    assert keys.keys() == table.ARGUMENTS.keys()
    arguments = table.as_arguments(**keys) | table.quant_switches("fp4") | table.precision_switches("fp16")
    assert table.job_keys(parse_flags(as_flags(arguments))) == keys | {
        "mode": "qlora",
        "mixed_precision": "fp16",
    }
