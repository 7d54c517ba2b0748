"""When the planner fuses the loss, tiles the MLPs, shares sequences between GPUs or shards checkpoints."""

import json
from pathlib import Path

import pytest

from ckptlaunch import InputError, Job, make_plan
from ckptlaunch.job.origin import Origin
from ckptlaunch.libraries.script import read_script
from ckptlaunch.models.catalogue import CATALOGUE, catalogue_name
from ckptlaunch.planning.layers import Layer
from ckptlaunch.planning.leaner import leaner_training, made_leaner
from ckptlaunch.planning.planner import plan_request
from ckptlaunch.planning.replanning import Findings, as_found, plan_again
from ckptlaunch.planning.request import Request
from tests.support.commands import cli, plan_json, refusal

pytestmark = pytest.mark.usefixtures("here")

ON_A_4090 = {"model": "Qwen3-8B", "mode": "lora", "gpu_type": "rtx-4090", "seq_len": 4096}
A_MILLION = {"model": "Qwen3-8B", "mode": "full", "gpus": 8, "gpu_type": "h100-80gb", "seq_len": 2**20}
# Only context parallelism makes this fit.
LONG = {"model": "1b", "mode": "lora", "gpus": 2, "gpu_type": "rtx-4090", "seq_len": "256k", "offload": ()}
TRAINER = "Trainer(args=TrainingArguments(bf16=True, per_device_train_batch_size=2)).train()\n"
TRL = ("-m", "trl.scripts.sft", "--dtype", "bfloat16")


def request_for(job, source=TRAINER, words=("train.py",)):
    Path("train.py").write_text(source)
    return Request(layers=(Layer(Origin.FLAG, Job(**job).given()),), script=read_script(words))


def planned(job, source=TRAINER, words=("train.py",)):
    return plan_request(request_for(job, source, words))


def as_flags(job):
    return [word for key, value in job.items() for word in (f"--{key}", value or "none")]


def test_a_fused_loss_keeps_the_weights_on_a_4090():
    plan, plain = make_plan(Job(**ON_A_4090)), make_plan(Job(**ON_A_4090, loss="plain"))
    assert (plan.verdict, plan.job.loss, plan.job.offload, plan.job.kernels) == ("fits", "fused", (), "hub")
    assert "params" in plain.job.offload
    assert plan.speed.step_seconds < plain.speed.step_seconds
    assert any(line.startswith("the fused loss (launch.sh needs") for line in plan.run_only)


def test_a_job_with_room_has_nothing_switched_on():
    job = make_plan(Job(model="8b", gpus=8, gpu_type="h100-80gb", seq_len=1024)).job
    assert (job.loss, job.mlp_tiles, job.context_parallel, job.checkpoint_format) == ("plain", 1, 1, "full")


@pytest.mark.parametrize("global_batch", [None, 1, 8])
def test_a_million_tokens_fit_on_one_node_at_the_jobs_own_batch(global_batch):
    plan = make_plan(Job(**A_MILLION, global_batch=global_batch))
    job = plan.job
    assert (plan.verdict, job.strategy, job.context_parallel) == ("fits", "fsdp", 8)
    assert job.micro_batch * job.grad_accum == job.global_batch == (global_batch or 32)
    assert make_plan(Job(**plan.to_dict()["job"])).memory == plan.memory


def test_a_small_batch_of_short_samples_is_still_a_mistake():
    with pytest.raises(InputError, match="Use --global-batch 8"):
        make_plan(Job(model="1b", gpus=8, global_batch=4))
    with pytest.raises(InputError, match="Use --global-batch 8"):
        make_plan(Job(**A_MILLION, global_batch=4, task="dpo"))


def test_only_as_many_tiles_are_chosen_as_the_length_needs():
    job = {"model": "1b", "gpu_type": "rtx-4090", "seq_len": "128k", "offload": ()}
    plan = make_plan(Job(**job))
    assert plan.verdict == "fits"
    assert plan.job.mlp_tiles > 1
    assert make_plan(Job(**job, mlp_tiles=1)).verdict != "fits"
    assert make_plan(Job(**plan.to_dict()["job"] | {"mlp_tiles": plan.job.mlp_tiles // 2})).verdict != "fits"


def test_checkpoints_are_sharded_where_the_host_cannot_gather_them():
    job = {"model": "70b", "mode": "full", "gpus": 32, "gpu_type": "h100-80gb", "strategy": "fsdp"}
    plan = make_plan(Job(**job, host_memory="400GiB"))
    assert (plan.verdict, plan.job.checkpoint_format) == ("fits", "sharded")
    assert make_plan(Job(**job, host_memory="2TiB")).job.checkpoint_format == "full"
    whole = make_plan(Job(**job, host_memory="400GiB", checkpoint_format="full"))
    assert not whole.fits
    assert {"checkpoint_format": "sharded"} in [suggestion.change for suggestion in whole.suggestions]


def test_a_setup_that_is_pinned_whole_is_estimated_as_it_stands():
    pins = {"strategy": "single", "micro_batch": 1, "activation_checkpointing": "full", "offload": ()}
    plan = make_plan(Job(**ON_A_4090, **pins))
    assert (plan.fits, plan.job.loss) == (False, "plain")
    assert plan.suggestions[0].change == {"loss": "fused"}


@pytest.mark.parametrize(
    ("source", "why"),
    [
        (TRAINER + "print(model(**batch).logits)", "the script reads the logits"),
        ("class Mine(Trainer):\n    def compute_loss(self): ...\n" + TRAINER, "its own compute_loss"),
        ("Trainer.training_step = mine\n" + TRAINER, "its own training_step"),
        (TRAINER.replace("Trainer(", "Trainer(compute_loss_func=f, "), "compute_loss_func reads"),
        (TRAINER.replace("bf16", "label_smoothing_factor=0.1, bf16"), "label smoothing reads"),
        ("Trainer(compute_metrics=f).evaluate()", "compute_metrics reads"),
        (TRAINER.replace("bf16", "use_cache=True, bf16"), "not all of the job is understood"),
    ],
)
def test_a_script_that_may_read_the_logits_keeps_them(source, why):
    plan = planned(ON_A_4090 | {"understood": ("Mine", "compute_loss_func")}, source)
    assert plan.job.loss == "plain"
    assert why in plan.reasons["loss"]


def test_a_stock_script_gets_the_fused_loss_and_ligers_layers_do_not_force_it():
    assert planned(ON_A_4090).spec.fused_loss == "torch"
    with_liger = ON_A_4090 | {"kernels": "liger"}
    assert planned(with_liger).spec.fused_loss == "liger"
    assert planned(with_liger, TRAINER + "outputs.logits").spec.fused_loss is None


def test_a_pinned_fused_loss_is_refused_only_where_it_cannot_work():
    pinned = ON_A_4090 | {"loss": "fused"}
    with pytest.raises(InputError, match="label smoothing reads the logits"):
        planned(pinned, TRAINER.replace("bf16", "label_smoothing_factor=0.1, bf16"))
    assert any("loss fused may not work" in line for line in planned(pinned, TRAINER + "x.logits").warnings)


@pytest.mark.parametrize("pin", [{}, {"context_parallel": 2}])
def test_sharing_sequences_keeps_a_scripts_global_batch(pin):
    job = planned(LONG | pin).job
    assert (job.context_parallel, job.global_batch, job.micro_batch * job.grad_accum) == (2, 4, 4)


def test_a_scripts_own_mesh_makes_its_batch():
    mesh = "parallelism_config=ParallelismConfig(cp_size=2), bf16"
    plan = planned(LONG, TRAINER.replace("bf16", mesh))
    assert (plan.job.context_parallel, plan.job.global_batch, plan.not_understood) == (2, 2, ())


@pytest.mark.parametrize(
    ("change", "source", "words", "why"),
    [
        ({}, "tokenizer.padding_side = 'left'\n" + TRAINER, None, "pads on the left"),
        ({}, "load(name, padding_side='left')\n" + TRAINER, None, "pads on the left"),
        ({}, "", (*TRL, "--padding_free"), "with padding_free"),
        ({}, "", (*TRL, "--packing"), "with packing"),
        ({"task": "dpo"}, TRAINER, None, "task dpo"),
        ({"task": "classify"}, TRAINER, None, "task classify"),
        ({"attention": "flash"}, TRAINER, None, "needs SDPA"),
        ({"model": "gemma-3-1b-it", "seq_len": "512k"}, TRAINER, None, "windowed"),
        ({"fsdp_version": 1}, TRAINER, None, "needs FSDP2"),
        ({"backend": "deepspeed"}, TRAINER, None, "needs FSDP2"),
        ({}, "Accelerator().prepare(model, optimizer)", None, "maybe_context_parallel"),
    ],
)
def test_context_parallelism_is_never_chosen_where_it_is_wrong_and_is_refused_when_pinned(
    change, source, words, why
):
    words = words or ("train.py",)
    assert planned(LONG | change, source, words).job.context_parallel == 1
    with pytest.raises(InputError, match=why):
        planned(LONG | change | {"context_parallel": 2}, source, words)


def test_a_doubt_keeps_the_planner_from_sharing_sequences_and_the_plan_says_so():
    folder = Path("model")
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(CATALOGUE[catalogue_name("llama-3.2-1b")]))
    assert planned(LONG | {"model": "model"}).job.context_parallel == 2
    (folder / "tokenizer_config.json").write_text('{"padding_side": "left"}')
    plan = planned(LONG | {"model": "model"})
    assert plan.job.context_parallel == 1
    assert any("tokenizer pads on the left" in note for note in plan.notes)
    assert planned(LONG, words=("train.py", "--novel")).job.context_parallel == 1


def test_trls_balancing_loss_keeps_a_mixture_of_experts_from_the_ring():
    job = {"model": "Qwen3-30B-A3B", "mode": "lora", "gpus": 8, "gpu_type": "h100-80gb", "seq_len": 1024}
    assert "balancing loss" in planned(job, words=TRL).ruled_out["context_parallel"]
    assert "context_parallel" not in planned(job, words=(*TRL, "--router_aux_loss_coef", "0")).ruled_out


def test_a_stored_plans_choices_give_way_to_a_script_that_forbids_them():
    assert cli("plan", *as_flags(ON_A_4090), "--out", "stored").exit_code == 0
    Path("train.py").write_text(TRAINER.replace("=2", "=32"))
    assert plan_json("--plan", "stored", "train.py")["job"]["loss"] == "fused"
    Path("train.py").write_text(TRAINER.replace("=2", "=32") + "outputs.logits")
    assert plan_json("--plan", "stored", "train.py")["job"]["loss"] == "plain"


def test_a_plan_from_before_these_keys_has_them_switched_off():
    stored = make_plan(Job(**ON_A_4090)).to_dict()
    for key in ("mlp_tiles", "context_parallel", "checkpoint_format"):
        del stored["job"][key], stored["sources"][key]
    stored["job"] |= {"seq_len": 16384, "strategy": None}
    Path("plan.json").write_text(json.dumps(stored))
    answer = json.loads(cli("plan", "--json", "--plan", ".").stdout)
    assert (answer["job"]["mlp_tiles"], answer["sources"]["mlp_tiles"]) == (1, "stored plan")


def test_what_the_ranks_could_not_apply_stays_off():
    request = request_for(ON_A_4090)
    plan = plan_request(request)
    findings = Findings({"loss": "plain"}, own_split_stood=False, not_understood=[], model_config=None)
    again = plan_again(plan, findings, request)
    assert (again.job.loss, again.fits) == ("plain", True)
    found = as_found(plan, findings)
    assert "loss" not in leaner_training(found, found.estimate.shapes)


def test_a_retry_fuses_the_loss_when_nothing_else_is_left():
    job = {"model": "1b", "gpu_type": "h100-80gb", "micro_batch": 1, "activation_checkpointing": "full"}
    plan = make_plan(Job(**job))
    change = leaner_training(plan, plan.estimate.shapes, keeps_pins=True)
    assert (plan.job.loss, change["loss"]) == ("plain", "fused")
    assert made_leaner(plan, change).reasons["loss"] == "the last attempt ran out of memory"
    pinned = make_plan(Job(**job, loss="plain"))
    assert "loss" not in leaner_training(pinned, pinned.estimate.shapes)


def test_a_plan_that_fits_says_what_other_kernels_would_gain():
    def changes(**job):
        return [gain.change for gain in make_plan(Job(model="8b", seq_len="8k", **job)).gains]

    liger, compiled, flash3 = {"kernels": "liger"}, {"compile": True}, {"attention": "flash3"}
    assert changes(gpu_type="h100-80gb") == [liger, compiled, flash3]
    assert changes(gpu_type="a100-80gb", kernels="liger") == [compiled]
    over_flash2 = make_plan(Job(model="8b", seq_len="8k", gpu_type="h100-80gb", attention="flash"))
    assert all(gain.relative_speed > 1 for gain in over_flash2.gains)
    assert (
        "--attention flash3" in cli("plan", "--model", "8b", "--gpu-type", "h100", "--seq-len", "8k").stdout
    )


def test_settings_in_arguments_and_overrides_are_counted():
    words = (
        *TRL,
        "--use_peft",
        "--use_dora",
        "--torch_compile",
        "--attn_implementation",
        "flash_attention_3",
    )
    plan = planned({"model": "1b", "gpu_type": "h100-80gb"}, words=words)
    assert (plan.verdict, plan.job.lora_dora, plan.job.compile, plan.job.attention) == (
        "fits",
        True,
        True,
        "flash3",
    )
    source = "AutoModelForSequenceClassification.from_pretrained(name, num_labels=77)\n" + TRAINER
    assert planned({"model": "1b", "mode": "full", "seq_len": 64}, source).job.labels == 77
    overrides = {
        "distributed_type": "FSDP",
        "fsdp_config": {"fsdp_state_dict_type": "SHARDED_STATE_DICT"},
        "parallelism_config": {"parallelism_config_cp_size": 2},
        "dynamo_config": {"dynamo_backend": "INDUCTOR"},
    }
    plan = make_plan(Job(model="1b", gpus=4, accelerate=overrides))
    job = plan.job
    assert (plan.verdict, job.context_parallel, job.compile, job.checkpoint_format) == (
        "fits",
        2,
        True,
        "sharded",
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--gpus", 8, "--context-parallel", 3), "must divide gpus (8)"),
        (("--gpus", 16, "--strategy", "fsdp-hybrid", "--context-parallel", 8), "two or more times"),
        (("--gpus", 2, "--strategy", "ddp", "--checkpoint-format", "sharded"), "need FSDP2"),
        (("--gpus", 4, "--context-parallel", 2, "--global-batch", 3), "÷ context_parallel (2)"),
    ],
)
def test_a_pin_that_cannot_work_is_refused_with_its_cause(arguments, words):
    assert words in refusal("plan", "--model", "1b", *arguments)
