"""What the estimate takes off for the hub's kernels, against what real layers stop saving for backward."""

import types

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

from ckptlaunch import Job, make_plan
from ckptlaunch.estimate.profile import block_profile
from ckptlaunch.estimate.workload import workload_for
from ckptlaunch.models.families.llama_variants import LLAMA_FAMILIES
from ckptlaunch.runtime.observe import replaceable_norms
from tests.oracle.allocations import saved_by
from tests.support.kernel_layers import LigerRMSNorm

LENGTH = 32
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "vocab_size": 128,
    "pad_token_id": 0,
}
DENSE_LATENT = {"first_k_dense_replace": 1, "kv_lora_rank": 16, "q_lora_rank": 24, "num_experts_per_tok": 2}


def saved_by_the_block(model):
    return saved_by(
        model.model.layers[0], lambda: model(torch.ones(1, LENGTH, dtype=torch.long), use_cache=False)
    )


def estimated_for_the_block(folder, dtype, kernels):
    job = {"mode": "full", "gpu_type": "h100", "gpus": 1, "seq_len": LENGTH, "micro_batch": 1}
    plan = make_plan(Job(model=str(folder), dtype=dtype, mixed_precision="no", kernels=kernels, **job))
    workload = workload_for(plan.spec, plan.shape)
    return block_profile(
        workload, plan.shape.blocks[0], checkpointed=False, input_needs_grad=True, training=True
    ).kept


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
@pytest.mark.parametrize("family", [name for name in LLAMA_FAMILIES if name in CONFIG_MAPPING])
def test_the_saving_is_that_of_the_real_layers(tmp_path, family, dtype):
    config = AutoConfig.for_model(family, **SIZES, **DENSE_LATENT if "deepseek" in family else {})
    config.save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_config(
        config, dtype={"bf16": torch.bfloat16, "fp32": torch.float32}[dtype]
    )
    plain = saved_by_the_block(model)
    for norm in replaceable_norms(model):
        norm.forward = types.MethodType(LigerRMSNorm.forward, norm)
    real = plain - saved_by_the_block(model)
    assert (
        estimated_for_the_block(tmp_path, dtype, "none") - estimated_for_the_block(tmp_path, dtype, "hub")
        == real
    )
