"""A phase, a frozen model or a kind of layer can be added in one place, and a backend cannot be forgotten."""

from dataclasses import replace
from typing import NamedTuple

import pytest

from ckptlaunch import Job, make_plan
from ckptlaunch.estimate import holdings, margin, phases
from ckptlaunch.estimate.memory import estimate_memory
from ckptlaunch.estimate.moment import Moment
from ckptlaunch.estimate.replay import block
from ckptlaunch.estimate.replay.linear import linear
from ckptlaunch.estimate.speed import estimate_speed
from ckptlaunch.estimate.weights import trainable_parameters
from ckptlaunch.models.block_parts import Linear
from ckptlaunch.models.resolve import Shapes, find_shapes
from tests.support.commands import GIB

PINNED = {"gpu_type": "a100-80gb", "micro_batch": 1, "grad_accum": 1, "activation_checkpointing": "none"}


def planned(**keys):
    spec = make_plan(Job(model="1b", offload=[], **PINNED | keys)).spec
    return spec, find_shapes(spec.training)


def test_a_phase_is_one_function_and_an_entry(monkeypatch):
    def sampling(rank):
        return Moment(total=rank.resident + 50 * GIB, working=50 * GIB)

    entry = phases.Phase("sampling", sampling, in_step=True, only_for=lambda rank: rank.frozen)
    with_it, without = planned(task="dpo"), planned(task="sft")
    monkeypatch.setattr(phases, "PHASES", (*phases.PHASES, entry))

    memory = estimate_memory(*with_it)
    assert memory.peak_phase == "sampling"
    assert sum(memory.parts.values()) == memory.peak_allocated_bytes
    assert memory.required_bytes == margin.required(memory.phases["sampling"], with_it[0].machine)
    assert "sampling" not in estimate_memory(*without).phases


@pytest.mark.parametrize(("strategy", "shards"), [("ddp", 1), ("fsdp", 4), ("zero2", 1), ("zero3", 4)])
def test_each_frozen_model_in_the_list_is_sharded_by_the_strategy(monkeypatch, strategy, shards):
    spec, shapes = planned(task="dpo", mode="full", dtype="bf16", gpus=4, strategy=strategy)
    listed = holdings.frozen_models
    monkeypatch.setattr(holdings, "frozen_models", lambda *arguments: listed(*arguments) * 3)
    assert estimate_memory(spec, shapes).parts["teacher"] == 3 * 2 * shapes.trained.parameters // shards


class Projection(NamedTuple):
    """A mixer that is one linear layer."""

    linears: tuple[Linear, ...]
    other_parameters: int = 0


def test_a_model_may_mix_kinds_of_layer(monkeypatch):
    monkeypatch.setitem(
        block._MIXERS, Projection, lambda ops, x, part: (linear(ops, x, part.linears[0]), None)
    )
    spec, (llama, _) = planned(mode="full", strategy="single")
    usual = llama.blocks[0]
    other = usual._replace(mixer=Projection(linears=(Linear("mixer.proj", llama.hidden, llama.hidden),)))
    models = [replace(llama, blocks=(usual,) * (16 - count) + (other,) * count) for count in (0, 4, 8)]

    saved_by_one = usual.parameters - other.parameters
    assert trainable_parameters(spec, models[1]) == llama.parameters - 4 * saved_by_one
    none, four, eight = (estimate_memory(spec, Shapes(model, {})).phases["loss"] for model in models)
    assert none - four == four - eight > 0


@pytest.mark.parametrize("estimate", [estimate_memory, estimate_speed])
def test_a_backend_without_a_formula_fails_loudly(estimate):
    spec, shapes = planned(gpus=2, strategy="fsdp")
    unknown = replace(spec.layout.strategy, name="pipeline", backend="megatron")
    with pytest.raises(NotImplementedError, match="megatron"):
        estimate(spec.with_layout(strategy=unknown), shapes)
