"""Adapters go where the installed PEFT puts them, and weights have the widths that PEFT and TRL leave."""

import json
import random

import peft
import pytest
import torch
import transformers
from peft.utils.constants import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING

from ckptlaunch import Job, make_plan
from ckptlaunch.estimate.lora_targets import PEFT_DEFAULTS
from ckptlaunch.estimate.recipe import AdapterPlacement, adapter_placement
from tests.oracle.draws import FAMILIES, draw_config

PINNED = {"gpu_type": "a100-80gb", "strategy": "single", "seq_len": 64, "micro_batch": 1, "grad_accum": 1}


def small_model(folder, family):
    """Saves a small config of a family, and builds its model without weights."""
    (folder / "config.json").write_text(json.dumps(draw_config(random.Random(0), family, scale=1)))
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(folder)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def test_the_table_of_default_targets_is_the_installed_one():
    installed = {
        model_type: {targets} if isinstance(targets, str) else set(targets)
        for model_type, targets in TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.items()
    }
    assert {model_type: set(targets) for model_type, targets in PEFT_DEFAULTS.items()} == installed


# PEFT lists Mixtral too, but loses its default targets when it rewrites them for fused experts.
@pytest.mark.parametrize("family", sorted(set(FAMILIES) & set(PEFT_DEFAULTS) - {"mixtral"}))
def test_default_targets_train_as_many_parameters_as_in_peft(tmp_path, family):
    config = peft.LoraConfig(r=8, fan_in_fan_out=family == "gpt2")
    trained, _ = peft.get_peft_model(small_model(tmp_path, family), config).get_nb_trainable_parameters()
    plan = make_plan(Job(model=str(tmp_path), lora_rank=8, lora_targets=["peft-default"], **PINNED))
    assert plan.trainable_parameters == trained


@pytest.mark.parametrize("upcast", [False, True])
def test_the_kbit_upcast_widens_a_model_that_is_not_quantised(tmp_path, upcast):
    model = small_model(tmp_path, "llama")
    if upcast:
        model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    plan = make_plan(Job(model=str(tmp_path), mode="lora", dtype="bf16", kbit_upcast=upcast, **PINNED))
    assert plan.memory.parts["weights"] == sum(weight.nbytes for weight in model.parameters())


@pytest.mark.parametrize("mixed_precision", ["bf16", "no"])
def test_adapters_over_a_quantised_model_are_as_wide_as_trl_leaves_them(tiny, tmp_path, mixed_precision):
    import datasets
    import trl

    quantisation = transformers.BitsAndBytesConfig(load_in_4bit=True)
    trainer = trl.SFTTrainer(
        model=transformers.AutoModelForCausalLM.from_pretrained(
            tiny / "model", dtype=torch.bfloat16, quantization_config=quantisation
        ),
        args=trl.SFTConfig(output_dir=tmp_path, use_cpu=True, bf16=mixed_precision == "bf16"),
        train_dataset=datasets.Dataset.from_dict({"input_ids": [[1, 2, 3]]}),
        peft_config=peft.LoraConfig(target_modules="all-linear"),
    )
    real = {weight.element_size() for weight in trainer.model.parameters() if weight.requires_grad}
    job = Job(
        model=str(tiny / "model"), mode="qlora", trainer="trl", mixed_precision=mixed_precision, **PINNED
    )
    assert {make_plan(job).spec.widths.trained} == real


@pytest.mark.parametrize(
    ("targets", "transformers_version", "expected"),
    [
        (["q_proj"], "5.27", AdapterPlacement(attached=True)),
        (["w2"], "5.27", AdapterPlacement(attached=True, on_experts=True, on_fused_experts=True)),
        (["w2"], "4.48", AdapterPlacement(attached=True, on_experts=True)),
    ],
)
def test_where_targets_reach_in_a_mixture(targets, transformers_version, expected):
    versions = {"transformers": transformers_version}
    plan = make_plan(Job(model="Mixtral-8x7B-v0.1", lora_targets=targets, versions=versions, **PINNED))
    assert adapter_placement(plan.spec.training, plan.shape) == expected
