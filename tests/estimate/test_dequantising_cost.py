"""The memory that loading a quantised checkpoint as floats takes, against transformers' own code."""

import pytest
import torch
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from ckptlaunch import Job, make_plan
from ckptlaunch.common.units import GIB
from ckptlaunch.estimate.dequantising_cost import dequantising_bytes
from ckptlaunch.estimate.recipe import recipe_for
from ckptlaunch.estimate.weights import weights_of
from tests.oracle.allocations import peak_of

JOB = {"mode": "lora", "gpu_type": "h100-80gb", "gpus": 8, "strategy": "fsdp", "dtype": "bf16"}
JOB |= {"seq_len": 512, "micro_batch": 1, "grad_accum": 1, "activation_checkpointing": "full", "offload": []}
MXFP4, FP8 = "openai/gpt-oss-20b", "deepseek-ai/DeepSeek-V3"
ELEMENTS = 4 * 256 * 512


def unpack_mxfp4():
    blocks, scales = (
        torch.zeros(4, 256, 16, 16, dtype=torch.uint8),
        torch.zeros(4, 256, 16, dtype=torch.uint8),
    )
    return lambda: convert_moe_packed_tensors(blocks, scales, dtype=torch.bfloat16)


def scale_fp8():
    values, scales = torch.zeros(1024, 512, dtype=torch.float8_e4m3fn), torch.ones(8, 4)
    return lambda: Fp8Dequantize(None)._dequantize_one(values, scales, torch.bfloat16)


@pytest.mark.parametrize(("model", "real"), [(MXFP4, unpack_mxfp4), (FP8, scale_fp8)])
def test_one_weights_temporaries_are_covered(model, real):
    plan = make_plan(Job(model=model, **JOB))
    recipe = recipe_for(plan.spec.training, plan.shape, plan.spec.widths)
    of_that_size = weights_of(recipe)._replace(largest_in_a_block=ELEMENTS, fused=0)
    beside_the_result = peak_of(real()) - 2 * ELEMENTS
    assert beside_the_result <= dequantising_bytes(recipe, of_that_size, 2) <= 1.3 * beside_the_result


def test_every_rank_unpacks_a_layers_experts_beside_the_nodes_one_copy():
    plan = make_plan(Job(model=MXFP4, **JOB))
    stack = 32 * 2880 * 5760
    assert plan.memory.host_phases["load"] > 2 * plan.shape.parameters + 8 * 7 * stack


def test_zero3_cannot_shard_such_a_checkpoint_as_it_loads():
    plan = make_plan(Job(model=MXFP4, **JOB | {"strategy": "zero3"}))
    whole = 2 * plan.shape.parameters
    assert whole < plan.memory.phases["load"] < whole + 8 * GIB
    assert plan.memory.host_phases["load"] > 8 * whole
