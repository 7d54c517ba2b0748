"""What makes a deep model or a loop of experts quick to estimate changes no figure."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptlaunch import InputError, Job, make_plan
from ckptlaunch.estimate import activations, folding, profile
from ckptlaunch.estimate.memory import estimate_memory
from ckptlaunch.estimate.replay import transformers4
from ckptlaunch.estimate.speed import estimate_speed
from ckptlaunch.job.origin import Origin
from ckptlaunch.models.catalogue import CATALOGUE
from ckptlaunch.models.resolve import Shapes, shape_from_config
from ckptlaunch.planning.layers import Layer
from ckptlaunch.planning.request import Request
from ckptlaunch.planning.resolution import resolve
from tests.support.drawn_jobs import pinned_jobs

SLIDING, FULL = "sliding_attention", "full_attention"
DEEP = [
    CATALOGUE["meta-llama/Llama-3.2-1B"],
    CATALOGUE["google/gemma-2-2b"],
    CATALOGUE["google/gemma-2-2b"] | {"layer_types": [FULL] * 90 + [SLIDING, SLIDING, FULL] * 70},
    CATALOGUE["deepseek-ai/DeepSeek-V2-Lite"],
]
EXPERTS = CATALOGUE["Qwen/Qwen3-30B-A3B"]
CACHED = (
    folding.fold_of,
    activations.profiles_of,
    activations.work_of,
    activations.activations_of,
    activations.inference_of,
    profile.block_profile,
)


def figures(keys, shape):
    for function in CACHED:
        function.cache_clear()
    spec = resolve(Request(layers=(Layer(Origin.FLAG, Job(**keys).given()),)), shape).spec
    shapes = Shapes(shape, {})
    return estimate_memory(spec, shapes), estimate_speed(spec, shapes)


@settings(max_examples=60)
@given(pinned_jobs(), st.sampled_from(DEEP), st.integers(1, 300), st.sampled_from([10**6, 10**8]))
def test_folded_layers_give_the_figures_of_all_layers(keys, config, checkpointed, bucket):
    shape = shape_from_config("deep", config | {"num_hidden_layers": 300}, "")
    assert folding.fold_of(shape, checkpointed).gaps
    keys |= {"activation_checkpointing": checkpointed}
    if keys["strategy"].startswith("zero"):
        keys["deepspeed"] = {"zero_optimization": {"reduce_bucket_size": bucket}}
    folded = figures(keys, shape)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(folding, "_LEAST_FOLDED", shape.layers + 1)
        assert figures(keys, shape) == folded
    folding.fold_of.cache_clear()


@settings(max_examples=30)
@given(pinned_jobs(), st.integers(8, 20), st.booleans())
def test_one_expert_stands_for_the_middle_of_the_loop(keys, experts, reentrant):
    shape = shape_from_config("experts", EXPERTS | {"num_experts": experts, "num_hidden_layers": 6}, "")
    keys |= {"versions": "transformers=4.57.0", "reentrant": reentrant}
    shortened = figures(keys, shape)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformers4, "_MEASURED_AT_EACH_END", experts)
        assert figures(keys, shape) == shortened


def test_the_most_layers_plan_and_too_many_separate_experts_are_refused(here):
    (here / "config.json").write_text(json.dumps(EXPERTS | {"num_hidden_layers": 4096}))
    job = {"model": ".", "gpus": 512, "strategy": "fsdp"}
    assert make_plan(Job(**job)).shape.layers == 4096
    with pytest.raises(InputError, match="65,536 experts in all"):
        make_plan(Job(**job, versions="transformers=4.57.0"))
