"""The search against brute force, and the choices that an expert would make."""

from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptlaunch import InputError, Job, make_plan
from ckptlaunch.job.origin import Origin
from ckptlaunch.job.strategies import Backend
from ckptlaunch.models.resolve import find_model, find_shapes
from ckptlaunch.planning.layers import Layer
from ckptlaunch.planning.layouts import micro_batches, with_micro_batch
from ckptlaunch.planning.planner import plan_request
from ckptlaunch.planning.request import Request
from ckptlaunch.planning.resolution import resolve
from ckptlaunch.planning.rules.obstacles import obstacle
from ckptlaunch.planning.search import TIE_MARGIN, Search, best_of, fewest_layers
from ckptlaunch.planning.standing import standing
from tests.support.commands import GIB, plan_json
from tests.support.drawn_jobs import open_jobs

SHALLOW = ("1b", "pythia-160m", "Qwen2.5-0.5B", "gpt-oss-20b")
PINS = {
    "strategy": ["fsdp", "zero3", "ddp"],
    "backend": ["fsdp", "deepspeed"],
    "micro_batch": [1],
    "activation_checkpointing": ["none", "full", 3],
    "offload": [(), ("optimizer",), ("activations",)],
    "sync_each_batch": [True, False],
}
pins = st.sampled_from(list(PINS)).flatmap(
    lambda key: st.sampled_from([{}, *({key: value} for value in PINS[key])])
)


def request_for(job, **options):
    return Request(layers=(Layer(Origin.FLAG, job.given()),), **options)


def every_candidate(search, changes):
    is_pinned = search.pins.has("activation_checkpointing")
    for placed, change in product(search.placements, changes):
        changed = placed.with_layout(**change)
        if changed.layout.context_parallel > 1 and obstacle(changed, search.shapes.trained):
            continue
        for size in micro_batches(changed, search.pins):
            for spec in with_micro_batch(changed, search.pins, size):
                for layers in [0] if is_pinned else range(fewest_layers(spec), search.layers + 1):
                    yield search.estimated(search.checkpointing(spec, layers))


def best_standing(candidates):
    return min(standing(candidate.memory) for candidate in candidates)


@settings(max_examples=20)
@given(
    open_jobs(SHALLOW),
    pins,
    st.sampled_from(["3GiB", "6GiB", "12GiB", "40GiB"]),
    st.sampled_from([None, "24GiB"]),
)
def test_the_search_returns_what_brute_force_would(keys, pinned, gpu_memory, host_memory):
    job = Job(**keys, **pinned, gpu_memory=gpu_memory, host_memory=host_memory)
    shape = find_model(job.model)
    resolution = resolve(request_for(job), shape)
    search = Search(resolution.spec, resolution.pins, find_shapes(resolution.spec.training), {})
    everything, fitting = [], []
    for changes in search.rounds:  # a later round counts only if it fits better
        found = list(every_candidate(search, changes))
        if found and (not everything or best_standing(found) < best_standing(everything)):
            top = best_standing(found)
            fitting = [each for each in found if each.memory.fits and standing(each.memory) is top]
        everything += found
        if any(each.memory.has_room for each in fitting):
            break
    best = best_of(fitting, search.layers) if fitting else None
    plan = make_plan(job)
    assert plan.fits == (best is not None)
    if best is not None:  # the plan keeps only as many of the tiles as it needs
        assert plan.spec.with_layout(mlp_tiles=best.spec.layout.mlp_tiles) == best.spec
        assert standing(plan.memory) is standing(best.memory)
    verdicts = {candidate.memory.verdict for candidate in everything}
    assert plan.verdict == next(verdict for verdict in ("fits", "tight", "no") if verdict in verdicts)
    assert (
        plan.job.micro_batch * plan.job.grad_accum * plan.job.gpus
        == keys["global_batch"] * plan.job.context_parallel
    )
    assert all(getattr(plan.job, key) == value for key, value in job.given().items())


@pytest.mark.slow
@settings(max_examples=20)
@given(open_jobs(SHALLOW), st.sampled_from([4, 64, 512]), st.sampled_from(["3GiB", "12GiB", "80GiB"]))
def test_narrowing_many_micro_batches_finds_what_weighing_each_would(keys, seq_len, gpu_memory):
    keys |= {"seq_len": seq_len, "global_batch": 360 * keys["gpus"], "gpu_memory": gpu_memory}
    narrowed = make_plan(Job(**keys))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ckptlaunch.planning.search._FEW_SIZES", 360)
        assert make_plan(Job(**keys)).to_dict() == narrowed.to_dict()


@pytest.mark.parametrize("job", [{"model": "1b", "seq_len": 64}, {"model": "8b", "gpu_type": "rtx-4090"}])
def test_narrowing_finds_the_same_plan_for_two_usual_jobs(job, monkeypatch):
    narrowed = make_plan(Job(**job, global_batch=120))
    monkeypatch.setattr("ckptlaunch.planning.search._FEW_SIZES", 120)
    assert make_plan(Job(**job, global_batch=120)).to_dict() == narrowed.to_dict()


def test_a_global_batch_with_hundreds_of_divisors_takes_few_estimates():
    resolution = resolve(request_for(Job(model="8b", global_batch=720_720)), find_model("8b"))
    search = Search(resolution.spec, resolution.pins, find_shapes(resolution.spec.training), {})
    assert search.best().memory.has_room
    assert len(search.estimates.memories) < len(micro_batches(resolution.spec, resolution.pins)) == 240


def test_a_deep_model_checkpoints_the_fewest_layers_that_leave_room():
    job = {"model": "1t", "gpus": 256, "strategy": "fsdp", "micro_batch": 1, "offload": (), "seq_len": 512}
    job["host_memory"] = "16TiB"
    layers = make_plan(Job(**job)).job.activation_checkpointing
    assert make_plan(Job(**job, activation_checkpointing=layers)).verdict == "fits"
    assert make_plan(Job(**job, activation_checkpointing=layers - 1)).verdict == "tight"


@settings(max_examples=25)
@given(open_jobs(), st.integers(4, 80), st.integers(1, 60))
def test_more_memory_is_never_slower(keys, gibibytes, more):
    small, large = (make_plan(Job(**keys, gpu_memory=size * GIB)) for size in (gibibytes, gibibytes + more))
    if small.verdict == "fits":
        assert large.verdict == "fits"
        is_split = small.job.mlp_tiles > 1 or small.job.context_parallel > 1  # which only need brings in
        assert is_split or large.speed.step_seconds <= small.speed.step_seconds * TIE_MARGIN
        assert make_plan(Job(**small.to_dict()["job"])).memory == small.memory


def test_small_lora_on_large_cards_is_plain_ddp():
    job = make_plan(Job(model="8b", mode="lora", seq_len=1024, gpus=8, gpu_type="h100-80gb")).job
    assert (job.strategy, job.activation_checkpointing, job.offload) == ("ddp", "none", ())


def test_70b_qlora_on_two_consumer_cards_shards_and_offloads():
    plan = make_plan(Job(model="70b", mode="qlora", gpus=2, gpu_type="rtx-4090"))
    assert plan.fits
    assert plan.job.strategy in ("fsdp", "zero3")
    assert "params" in plan.job.offload


def test_70b_full_on_one_node_offloads_and_states_the_host_memory():
    plan = make_plan(Job(model="70b", mode="full", gpus=8, gpu_type="a100-80gb"))
    assert plan.fits
    assert "optimizer" in plan.job.offload
    assert plan.memory.host_bytes > 16 * 70e9
    assert any("of host memory" in warning for warning in plan.warnings)


def test_long_context_offloads_its_activations():
    plan = make_plan(
        Job(model="8b", mode="lora", seq_len=98304, padded=False, loss="fused", gpu_type="h100-80gb")
    )
    assert (plan.fits, plan.job.offload) == (True, ("activations",))


def test_what_cannot_work_is_never_chosen():
    old = make_plan(Job(model="1b", mode="full", gpu_type="t4", gpus=4)).job
    assert "bf16" not in (old.dtype, old.mixed_precision)
    eight_bit = make_plan(
        Job(model="8b", mode="full", gpus=2, gpu_type="a100-80gb", optimizer="adamw_bnb_8bit")
    ).job
    assert eight_bit.backend == "deepspeed"  # FSDP2 cannot step it, and FSDP1 cannot save it
    assert make_plan(Job(model="Qwen3-30B-A3B", gpu_type="h200")).job.lora_dropout == 0
    job = Job(model="70b", mode="full", gpus=8, gpu_type="a100-80gb")
    request = request_for(job, excluded={Backend.DEEPSPEED: "it is not installed"})
    assert (make_plan(job).job.backend, plan_request(request).job.backend) == ("deepspeed", "fsdp")


def test_only_setups_with_master_weights_are_compared():
    for gpus, dtype in product((1, 4), (None, "bf16")):
        job = make_plan(Job(model="1b", mode="full", gpus=gpus, dtype=dtype, gpu_type="a100-80gb")).job
        assert job.master_weights
        assert job.dtype == "fp32" or job.backend is not None
    assert not make_plan(Job(model="1b", mode="full", dtype="bf16", strategy="single")).job.master_weights
    with pytest.raises(InputError, match="master_weights"):
        make_plan(Job(model="1b", mode="full", dtype="bf16", strategy="single", master_weights=True))


def test_a_slower_network_changes_the_plan():
    keys = {"model": "8b", "mode": "full", "gpus": 32, "gpu_type": "h100-80gb", "global_batch": 128}
    fast, slow = make_plan(Job(**keys)), make_plan(Job(**keys, node_link="100Gbps"))
    assert slow.job.node_link == 12.5
    assert (fast.job.strategy, slow.job.strategy) == ("fsdp", "fsdp-hybrid")
    assert slow.speed.step_seconds > fast.speed.step_seconds


def test_alternatives_and_the_time_to_train():
    plan = plan_json("--model", "8b", "--mode", "full", "--gpus", 8, "--tokens", "1B")
    ddp = next(other for other in plan["alternatives"] if other["change"].get("strategy") == "ddp")
    assert (ddp["fits"], ddp["why"]) == (False, "does not fit")
    assert all(other["relative_speed"] <= TIE_MARGIN for other in plan["alternatives"] if other["fits"])
    assert plan["speed"]["training_seconds"] == pytest.approx(
        1e9 / 8 / plan["speed"]["tokens_per_second_per_gpu"]
    )


def test_reentrant_checkpointing_is_never_planned_with_what_it_cannot_do():
    job = {"model": "8b", "loss": "fused", "gpu_type": "h100-80gb", "reentrant": True}
    assert "activations" not in make_plan(Job(**job, seq_len=98304)).job.offload
    assert make_plan(Job(**job, seq_len=16384)).job.activation_checkpointing == "full"
    with pytest.raises(InputError, match="non-reentrant"):
        make_plan(Job(**job, offload=["activations"]))


def test_targets_may_be_a_pattern():
    by_pattern = make_plan(
        Job(model="gemma-3-4b-it", lora_targets=r".*language_model.*\.(up_proj|down_proj)")
    )
    assert by_pattern.trainable_parameters == 34 * 2 * 16 * (2560 + 10240)
