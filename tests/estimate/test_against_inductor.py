"""What `compile` is counted to hold, against what inductor makes of real blocks."""

import json

import pytest
import torch
from torch._inductor.compile_fx import compile_fx

from ckptlaunch import Job, make_plan
from ckptlaunch.estimate.memory import estimate_memory
from ckptlaunch.estimate.profile import block_profile
from ckptlaunch.estimate.workload import workload_for
from ckptlaunch.models.resolve import find_shapes
from ckptlaunch.runtime.blocks import find_blocks
from ckptlaunch.runtime.compiling import compile_blocks
from tests.oracle import peaks, real_training
from tests.oracle.allocations import peak_of, saved_by

SIZES = {
    "vocab_size": 64,
    "hidden_size": 128,
    "intermediate_size": 448,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "pad_token_id": None,
}
JOB = {
    "mode": "full",
    "gpu_type": "a100-80gb",
    "gpus": 1,
    "kernels": "none",
    "compile": True,
    "loss": "plain",
}
JOB |= {"seq_len": 256, "micro_batch": 8, "grad_accum": 1, "padded": False, "offload": []}
JOB |= {"dtype": "bf16", "mixed_precision": "no", "optimizer": "sgd", "lora_dropout": 0}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    yield
    torch._dynamo.reset()


def planned_and_built(folder, family, **keys):
    (folder / "config.json").write_text(json.dumps(SIZES | {"model_type": family}))
    plan = make_plan(Job(model=str(folder), **JOB | keys))
    return plan, peaks.load(plan.job, plan.job.model, mode=None, trained=True)


def loss_of(plan, model):
    with torch.autocast("cpu", enabled=plan.job.mixed_precision == "bf16"):
        return model(**real_training.batch_for(plan.job)).loss


def partitioned_only(graph, inputs):
    """Inductor's own passes and its choice of what to save, with no kernels made."""

    def interpreted(part, *_, **__):
        def run(arguments):
            return part(*arguments)

        run._boxed_call = True
        return run

    return compile_fx(graph, inputs, inner_compile=interpreted)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("qwen3", {}),
        pytest.param("llama", {"dtype": "fp32", "mixed_precision": "bf16"}, marks=pytest.mark.slow),
        pytest.param("llama", {"mode": "lora"}, marks=pytest.mark.slow),
        pytest.param("gemma2", {"attention": "eager"}, marks=pytest.mark.slow),
        pytest.param("qwen3_moe", {}, marks=pytest.mark.slow),
    ],
)
def test_a_block_keeps_what_the_partitioner_saves(tmp_path, family, keys):
    plan, model = planned_and_built(tmp_path, family, activation_checkpointing="none", **keys)
    block = find_blocks(model)[1]
    block.forward = torch.compile(block.forward, backend=partitioned_only)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        saved = saved_by(block, lambda: loss_of(plan, model))

    def kept(*, compiled):
        workload = workload_for(plan.spec, plan.shape)._replace(compiled=compiled)
        kind = plan.shape.blocks[1]
        return block_profile(workload, kind, checkpointed=False, input_needs_grad=True, training=True).kept

    assert kept(compiled=True) == pytest.approx(saved, rel=0.03)
    assert kept(compiled=False) > 1.1 * saved


@pytest.mark.slow
def test_the_peak_of_a_pass_is_that_of_the_generated_kernels(tmp_path):
    plan, model = planned_and_built(tmp_path, "llama", activation_checkpointing="full")
    compile_blocks(find_blocks(model))
    real_training.checkpoint(plan.job, model)

    def one_pass():
        loss_of(plan, model).backward()
        model.zero_grad()

    one_pass()
    memory = estimate_memory(plan.spec, find_shapes(plan.spec.training), kernel_scratch=False)
    assert memory.peak_phase == "backward"
    assert memory.peak_allocated_bytes - memory.parts["weights"] == pytest.approx(peak_of(one_pass), rel=0.03)
