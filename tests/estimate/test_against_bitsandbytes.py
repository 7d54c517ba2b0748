"""The state of an 8-bit optimizer, against the one that a real Trainer makes."""

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, Trainer, TrainingArguments

from ckptlaunch import Job, make_plan

PINNED = {"strategy": "single", "micro_batch": 1, "grad_accum": 1, "activation_checkpointing": "none"}


@pytest.mark.parametrize("tied", [False, True])
def test_the_embeddings_moments_stay_in_fp32(tied, tmp_path):
    sizes = {"vocab_size": 1024, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
    config = LlamaConfig(**sizes, num_attention_heads=4, tie_word_embeddings=tied)
    config.save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_config(config)
    arguments = TrainingArguments(tmp_path, optim="adamw_8bit", use_cpu=True, report_to="none")
    optimizer = Trainer(model, arguments).create_optimizer()
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    optimizer.step()
    moments = ("state1", "state2", "absmax1", "absmax2")
    real = sum(state[name].nbytes for state in optimizer.state.values() for name in moments if name in state)

    job = Job(model=str(tmp_path), mode="full", optimizer="adamw_8bit", seq_len=8, offload=[], **PINNED)
    assert make_plan(job).memory.parts["optimizer"] == pytest.approx(real, rel=0.01)
