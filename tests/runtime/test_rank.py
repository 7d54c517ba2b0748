"""What a rank finds to differ from its plan is estimated with everything that follows from it."""

import peft
import pytest
import torch
import transformers

from ckptlaunch import Job, make_plan
from ckptlaunch.libraries.script import read_script
from ckptlaunch.runtime import observe
from ckptlaunch.runtime.rank import Rank
from tests.support.paths import SCRIPTS

LOOP = {"model": "1b", "gpu_type": "a100-80gb", "trainer": "custom", "seq_len": "8k", "loss": "fused"}
PINS = {"gpus": 2, "strategy": "ddp", "activation_checkpointing": "full", "offload": (), "grad_accum": 3}


def rank_of(**job):
    plan = make_plan(Job(**job))
    return Rank(plan.to_dict(), read_script([str(SCRIPTS / "loop.py")]), ignore_fit=False)


@pytest.mark.parametrize("stated", [{}, {"padded": False, "eval_batch": 0}])
def test_a_larger_batch_is_the_job_that_would_have_been_planned(stated):
    rank = rank_of(**LOOP, **PINS, **stated, micro_batch=1)
    rank.note("micro_batch", 2)
    assert rank.spec == make_plan(Job(**LOOP, **PINS, **stated, micro_batch=2)).spec
    assert rank.spec.padded == stated.get("padded", True)
    assert (rank.spec.training.global_batch, rank.in_force) == (12, {"micro_batch": 2})


@pytest.mark.parametrize("upcast", [False, True])
def test_an_upcast_is_seen_under_plain_adapters(upcast):
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    config.dtype = torch.bfloat16  # as from_pretrained leaves it
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if upcast:
        model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    keys = observe.model_keys(peft.get_peft_model(model, peft.LoraConfig()))
    assert (keys["mode"], keys["dtype"], keys["kbit_upcast"]) == ("lora", "bf16", upcast)


@pytest.mark.parametrize(
    ("share", "not_understood", "said"),
    [(0.9, [], "which still fits"), (0.98, [], "which is tight"), (0.9, ["--novel"], "not counting --novel")],
)
def test_a_second_estimate_says_its_verdict(capsys, share, not_understood, said):
    required = make_plan(Job(**LOOP, **PINS, micro_batch=2)).memory.required_bytes
    rank = rank_of(**LOOP, **PINS, micro_batch=1, gpu_memory=int(required / share))
    rank.not_understood = not_understood
    rank.note("micro_batch", 2)
    rank.confirm_fit()
    assert said in capsys.readouterr().err
