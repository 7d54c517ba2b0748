"""Planning GRPO, RLOO, KTO and distillation: what is counted, what is searched, and vLLM."""

import json
import re

import pytest

from ckptlaunch import InputError, Job, make_plan, render_files
from ckptlaunch.planning.leaner import leaner_generation, leaner_training
from tests.support.commands import GIB, cli, plan_json, refusal

A100 = {"gpu_type": "a100-80gb"}
GRPO = {"model": "8b", "task": "grpo", "gpus": 8, "completion_len": 1024, "seq_len": 1536, **A100}
PINNED = {"strategy": "ddp", "micro_batch": 1, "activation_checkpointing": "full", "offload": []}
SCRIPT = (
    "-m",
    "trl.scripts.grpo",
    "--model_name_or_path",
    "meta-llama/Llama-3.2-1B",
    "--max_prompt_length",
    512,
)
WEIGHTS = 2 * 8_030_261_248


def planned(**keys):
    return make_plan(Job(**GRPO | keys))


def phases(**keys):
    return planned(**PINNED | keys).memory.phases


def test_groups_that_nobody_stated_are_made_to_divide_the_batch():
    plan = make_plan(Job(model="qwen3-0.6b", task="grpo", gpus=1, gpu_type="h100", global_batch=4))
    assert plan.job.num_generations == 4
    assert any("num_generations is taken to be 4" in note for note in plan.notes)


def test_a_script_keeps_the_default_groups_that_it_would_run_with():
    job = ("--task", "grpo", "--gpus", 1, "--gpu-type", "h100")
    assert "num_generations (8)" in refusal("plan", *job, *SCRIPT, "--per_device_train_batch_size", 4)


def test_the_cache_holds_every_row_of_a_generation_however_the_batch_is_split():
    plans = [planned(**PINNED | {"micro_batch": size}, global_batch=1024) for size in (1, 4)]
    layers, heads, head_size = 32, 8, 128
    assert plans[0].memory.parts["kv_cache"] == 2 * layers * heads * head_size * 2 * 128 * 1536
    assert plans[0].memory.phases["generation"] == plans[1].memory.phases["generation"]
    assert (
        phases(global_batch=1024, generation_batch=256)["generation"] < plans[0].memory.phases["generation"]
    )


def test_a_window_bounds_the_cache_and_a_hybrid_has_a_state():
    def cache(model, completion):
        job = {"model": model, "global_batch": 2048, "completion_len": completion, "seq_len": completion + 8}
        return planned(**PINNED | job).memory.parts["kv_cache"]

    assert cache("google/gemma-2-9b", 16384) == pytest.approx(
        cache("google/gemma-2-9b", 8184) * 20488 / 12288
    )
    short, long = (cache("Qwen/Qwen3.5-9B", completion) for completion in (2040, 4088))
    assert short < long < 2 * short


@pytest.mark.parametrize(
    ("keys", "copies"),
    [
        ({"task": "grpo"}, 0),
        ({"task": "grpo", "reference": "computed"}, 1),
        ({"task": "grpo", "reference": "computed", "mode": "lora"}, 0),
        ({"task": "grpo", "versions": {"trl": "0.17.0"}}, 1),
        ({"task": "rloo"}, 1),
        ({"task": "rloo", "reference": "none"}, 0),
        ({"task": "kto"}, 1),
        ({"task": "kto", "reference": "precomputed"}, 0),
        ({"task": "dpo", "reference": "precomputed"}, 0),
    ],
)
def test_a_reference_is_counted_only_where_one_exists(keys, copies):
    job = {
        "model": "8b",
        "mode": "full",
        "dtype": "bf16",
        "trainer": "trl",
        "gpus": 8,
        **A100,
        **PINNED,
    } | keys
    parts = make_plan(Job(**job)).to_dict()["memory"]["parts"]
    assert (parts.get("reference", 0), parts.get("teacher", 0)) == (copies * WEIGHTS, 0)


@pytest.mark.parametrize(
    ("keys", "has_the_pass"),
    [({}, False), ({"iterations": 2}, True), ({"generation_batch": 64}, True), ({"task": "rloo"}, True)],
)
def test_the_old_policy_is_scored_only_where_trl_does_it(keys, has_the_pass):
    assert ("log_probabilities" in phases(reference="none", **keys)) == has_the_pass


@pytest.mark.parametrize(("strategy", "shards"), [("ddp", 1), ("fsdp", 1), ("zero3", 8)])
def test_only_zero3_shards_a_reward_model(strategy, shards):
    plan = planned(**PINNED | {"strategy": strategy}, reward_models=["1b"])
    assert plan.memory.parts["reward_models"] == pytest.approx(2 * 1_235_814_400 / shards, rel=1e-3)
    assert "rewards" in plan.memory.phases


def test_zero3_gathers_the_model_to_generate_unless_it_is_told_to_be_slow():
    whole, sharded = (
        planned(**PINNED | {"strategy": "zero3"}, gather_for_generation=on) for on in (True, False)
    )
    assert whole.memory.phases["generation"] - sharded.memory.phases["generation"] > 0.8 * WEIGHTS
    assert sharded.speed.parts["generation"] > 2 * whole.speed.parts["generation"]


def test_decoding_is_no_faster_than_reading_the_weights_and_steers_the_search():
    plan = planned(mode="full")
    assert plan.speed.parts["generation"] > 1024 * WEIGHTS / (plan.spec.machine.gpu.memory_bandwidth * 1e9)
    assert (
        plan.speed.parts["generation"] < planned(mode="full", strategy="fsdp").speed.parts["generation"] / 2
    )


def test_the_search_leaves_the_scripts_generation_batch_and_groups_alone(here):
    own = (
        "--per_device_train_batch_size",
        2,
        "--gradient_accumulation_steps",
        12,
        "--steps_per_generation",
        3,
    )
    job = plan_json(
        "--gpus", 2, "--gpu-type", "h100", "--micro-batch", 6, *SCRIPT, *own, "--num_generations", 4
    )["job"]
    assert (job["global_batch"], job["generation_batch"], job["num_generations"]) == (48, 12, 4)
    assert (job["micro_batch"], job["steps_per_generation"]) == (6, 1)


def test_kto_keeps_its_scripts_split_and_never_gets_a_micro_batch_of_one(here):
    words = ("-m", "trl.scripts.kto", "--model_name_or_path", "meta-llama/Llama-3.2-1B")
    own = ("--per_device_train_batch_size", 2, "--gradient_accumulation_steps", 4)
    assert plan_json("--gpu-type", "h100", *words, *own)["job"]["micro_batch"] == 2
    assert make_plan(Job(model="8b", task="kto", seq_len=8192, gpu_type="rtx-4090")).job.micro_batch == 2


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"global_batch": 24, "num_generations": 16}, "Use --global-batch 32"),
        ({"num_generations": 1}, "at least 2"),
        ({"seq_len": 1024}, "the prompt and the completion together"),
        ({"generation_batch": 12}, "multiple of gpus"),
        ({"steps_per_generation": 4}, "Add --micro-batch"),
        ({"reference": "precomputed"}, "Use none or computed"),
        ({"vllm": "colocate", "vllm_tensor_parallel": 3}, "does not divide the 8 GPUs"),
        ({"context_parallel": 2}, "does not work with task grpo"),
    ],
)
def test_what_trl_would_refuse_is_refused_with_a_fix(keys, said):
    with pytest.raises(InputError, match=said):
        planned(**keys)


def test_generation_that_is_not_trls_is_not_understood(here):
    assert planned(task="sft", vllm="colocate").not_understood == ("completion_len", "vllm")
    beams = ("--generation_kwargs", '{"num_beams": 4}')
    assert plan_json("--gpu-type", "h100", *SCRIPT, *beams)["not_understood"] == ["generation_kwargs"]


@pytest.mark.parametrize("sleeps", [False, True])
def test_vllm_gets_the_largest_share_that_leaves_training_its_room(sleeps):
    plan = planned(vllm="colocate", vllm_sleep=sleeps)
    layout = {key: getattr(plan.job, key) for key in (*PINNED, "sync_each_batch", "vllm", "vllm_sleep")}
    assert plan.verdict == "fits"
    assert planned(**layout, vllm_memory=plan.job.vllm_memory + 0.01).verdict != "fits"
    said = " ".join(plan.notes)
    sequences = int(re.search(r"holds ([\d,]+) sequences", said)[1].replace(",", ""))
    cache = plan.job.vllm_memory * plan.memory.capacity_bytes - WEIGHTS
    assert sequences == pytest.approx(cache / (128 * 1024 * 1536), rel=0.05)
    assert any("unmeasured" in warning for warning in plan.warnings)


def test_a_sleeping_vllm_frees_its_share_and_needs_fixed_segments():
    awake, asleep = (
        planned(**PINNED, vllm="colocate", vllm_memory=0.5, vllm_sleep=on) for on in (False, True)
    )
    assert awake.memory.phases["generation"] == asleep.memory.phases["generation"]
    assert (
        awake.memory.phases["backward"] - asleep.memory.phases["backward"] == awake.memory.capacity_bytes // 2
    )
    assert "expandable_segments:False" in render_files(asleep)["launch.sh"]
    assert "vllm_gpu_memory_utilization: 0.5" in render_files(asleep)["training_args.yaml"]


def test_a_share_that_cannot_hold_the_weights_does_not_fit():
    plan = planned(vllm="colocate", vllm_memory=0.15)
    assert not plan.fits and any("--vllm-memory 0.2" in warning for warning in plan.warnings)
    large = planned(model="70b", vllm="colocate")
    assert not large.fits and any("vllm_tensor_parallel" in each.change for each in large.suggestions)
    assert planned(model="70b", vllm="colocate", vllm_tensor_parallel=8).fits


def test_a_server_gets_some_of_the_cards_and_both_commands_are_printed(here):
    flags = (
        "--model",
        "Qwen/Qwen3-8B",
        "--task",
        "grpo",
        "--gpus",
        8,
        "--gpu-type",
        "h100",
        "--vllm",
        "server",
    )
    shown = cli("plan", *flags, "--global-batch", 48, "--out", "stored").stdout
    server, trainer = (set(cards.split(",")) for cards in re.findall(r"CUDA_VISIBLE_DEVICES=(\S+)", shown))
    assert not server & trainer and server | trainer == set("01234567")
    assert "trl vllm-serve" in shown and "ckptlaunch run" in shown

    job = json.loads((here / "stored" / "plan.json").read_text())["job"]
    assert (job["gpus"], job["vllm_gpus"], job["global_batch"]) == (len(trainer), len(server), 48)
    assert plan_json("--plan", "stored")["job"] == job
    assert plan_json(*flags, "--vllm-gpus", 0)["job"]["gpus"] == 8


def test_a_stored_plan_is_planned_again_as_it_was_and_follows_a_change(here):
    flags = ("--model", "1b", "--task", "grpo", "--gpu-type", "h100", "--vllm", "colocate")
    first = plan_json(*flags, "--out", "stored")
    assert plan_json("--plan", "stored")["job"] == first["job"]
    longer = plan_json("--plan", "stored", "--completion-len", 2048, "--global-batch", 64)["job"]
    assert (longer["seq_len"], longer["generation_batch"]) == (2560, 64)
    assert plan_json("--plan", "stored", "--vllm", "none")["job"]["vllm_memory"] is None
    assert "Use --seq-len" in refusal("plan", *flags, "--seq-len", 256)


def test_suggestions_shorten_the_completion_and_mark_what_changes_training():
    plan = planned(global_batch=2048, completion_len=4096, seq_len=4608)
    by_key = {next(iter(each.change)): each for each in plan.suggestions}
    assert not plan.fits and plan.memory.peak_phase == "generation"
    shorter = by_key["completion_len"].change
    assert shorter["seq_len"] - shorter["completion_len"] == 512
    assert all(by_key[key].changes_training for key in ("completion_len", "generation_batch", "vllm"))


def test_each_phase_has_its_own_way_to_be_leaner():
    def retry(phase, **keys):
        plan = planned(**PINNED | {"micro_batch": 4} | keys, reference="computed")
        return leaner_generation(plan, plan.estimate.shapes, phase)

    assert retry("generation") == {}
    assert retry("log_probabilities")["micro_batch"] == 2
    assert retry("generation", strategy="zero3") == {"gather_for_generation": False}
    assert retry("generation", vllm="colocate", vllm_memory=0.6)["vllm_memory"] < 0.45
    awake = planned(**PINNED, vllm="colocate", vllm_sleep=False)
    change = leaner_training(awake, awake.estimate.shapes)
    assert (awake.job.vllm_memory - change["vllm_memory"]) * awake.memory.capacity_bytes > 10 * GIB
