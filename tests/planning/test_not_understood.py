"""What is not understood is named, promises nothing, and takes none of a script's savings away."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptlaunch import Job, make_plan
from ckptlaunch.libraries.argument_classes import CLASSED, UNKNOWN_WHEN_ON
from tests.check.check_cases import report, zero
from tests.support.commands import cli, plan_json

MODEL = ("--model_name_or_path", "meta-llama/Llama-3.2-1B")
SFT = ("-m", "trl.scripts.sft", *MODEL, "--dtype", "bfloat16")
CARD = ("--gpu-type", "a100-40gb")


def script(text):
    Path("train.py").write_text(text)
    return ("--model", "1b", "--mode", "lora", "--seq-len", 512, *CARD, "train.py")


def test_a_stock_script_is_understood_and_gets_the_planners_choices():
    plan = plan_json(*CARD, *SFT, "--use_peft", "--learning_rate", "1e-4", "--packing", "--use_dora")
    assert (plan["verdict"], plan["not_understood"]) == ("fits", [])
    assert plan["sources"]["activation_checkpointing"] == "planner"


made_up = st.from_regex(r"[a-z]{3,8}_[a-z]{3,8}", fullmatch=True).filter(lambda name: name not in CLASSED)


@settings(max_examples=40)
@given(
    unknown=made_up | st.sampled_from(sorted(UNKNOWN_WHEN_ON - {"use_vllm"})),
    gpus=st.sampled_from([1, 2, 8]),
    gibibytes=st.sampled_from([8, 16, 40, 80]),
    adapters=st.booleans(),
    length=st.sampled_from([256, 4096]),
    micro_batch=st.sampled_from([1, 2, 6]),
    checkpoints=st.booleans(),
)
def test_an_unknown_argument_never_fits_and_never_costs_memory(
    unknown, gpus, gibibytes, adapters, length, micro_batch, checkpoints
):
    machine = ("--gpu-type", "h100", "--gpus", gpus, "--gpu-memory", f"{gibibytes}GiB")
    own = (
        *SFT,
        *("--use_peft", adapters, "--max_length", length, "--gradient_checkpointing", checkpoints),
        *("--per_device_train_batch_size", micro_batch, "--gradient_accumulation_steps", 4),
    )
    plainly = ("--keep-script-settings", "--strategy", "ddp" if gpus > 1 else "single", "--offload", "none")
    by_itself = plan_json(*machine, *plainly, *own)
    plan = plan_json(*machine, *own, f"--{unknown}", "true")
    assert (plan["verdict"], plan["not_understood"]) == ("unknown", [unknown])
    assert plan["memory"]["required_bytes"] <= by_itself["memory"]["required_bytes"]
    assert plan["job"]["micro_batch"] <= micro_batch
    assert plan["job"]["global_batch"] == gpus * micro_batch * 4
    assert plan["job"]["activation_checkpointing"] == "full" or not checkpoints


def test_a_script_that_does_not_fit_by_itself_is_made_leaner():
    own = ("--max_length", "8192", "--per_device_train_batch_size", 8, "--gradient_checkpointing", "false")
    plan = plan_json("--gpu-type", "rtx-3060", "--offload", "none", *SFT, "--use_peft", "--use_qalora", *own)
    assert (plan["fits"], plan["not_understood"], plan["job"]["activation_checkpointing"]) == (
        True,
        ["use_qalora"],
        "full",
    )
    assert plan["job"]["micro_batch"] < 8


def test_the_users_pins_and_word_still_hold():
    words = (*SFT, "--use_peft", "--use_qalora")
    pinned = plan_json(*CARD, "--activation-checkpointing", "none", *words)
    assert (pinned["verdict"], pinned["job"]["activation_checkpointing"]) == ("unknown", "none")
    vouched = plan_json(*CARD, "--understood", "use_qalora", *words)
    assert (vouched["verdict"], vouched["job"]["activation_checkpointing"]) == ("fits", "none")


def test_a_stored_plan_does_not_take_a_new_arguments_savings_away(here):
    cli("plan", *CARD, "--out", "stored", *SFT, "--use_peft")
    assert json.loads(Path("stored/plan.json").read_text())["job"]["activation_checkpointing"] == "none"
    plan = plan_json("--plan", "stored", *SFT, "--use_peft", "--use_qalora")
    assert (plan["verdict"], plan["job"]["activation_checkpointing"]) == ("unknown", "full")


@pytest.mark.parametrize(
    ("module", "more"),
    [
        ("distillation", ("--teacher_model_name_or_path", "meta-llama/Llama-3.1-8B")),
        ("grpo", ()),
        ("rloo", ()),
    ],
)
def test_a_trainer_that_generates_is_planned_at_its_real_length(module, more):
    words = ("-m", f"trl.scripts.{module}", *MODEL, *more, "--max_completion_length", 8192)
    plan = plan_json(*CARD, *words, "--max_prompt_length", 700)
    assert (plan["not_understood"], plan["job"]["completion_len"], plan["job"]["seq_len"]) == ([], 8192, 8892)
    assert plan["memory"]["phases"]["generation"] > 0


def test_constants_in_a_scripts_calls_are_counted(here):
    words = script(
        "model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, attn_implementation='eager')\n"
        "LoraConfig(r=256, target_modules=['q_proj'], modules_to_save=['lm_head'])\n"
        "Trainer(model)\n"
    )
    plan = plan_json(*words)
    keys = ("dtype", "attention", "lora_rank", "lora_targets", "lora_modules_to_save")
    assert [plan["job"][key] for key in keys] == ["fp32", "eager", 256, ["q_proj"], ["lm_head"]]
    assert plan["not_understood"] == []


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("Trainer(); LoraConfig(use_qalora=True)", "use_qalora"),
        ("Trainer(args=TrainingArguments(torch_compile_mode='reduce-overhead'))", "torch_compile_mode"),
        ("Trainer(optimizers=(Muon(model.parameters()), None))", "Muon"),
        ("Trainer(optimizer_cls_and_kwargs=(Lion, {}))", "optimizer_cls_and_kwargs"),
        ("from peft import VeraConfig; Trainer(); VeraConfig()", "VeraConfig"),
        ("Trainer(); BitsAndBytesConfig(llm_int8_skip_modules=['mlp'])", "llm_int8_skip_modules"),
        ("Accelerator(dynamo_backend='cudagraphs')", "dynamo_backend"),
        ("GKDTrainer(args=GKDConfig(teacher_model_name_or_path='135m'))", "lmbda"),
    ],
)
def test_an_unknown_option_in_the_source_is_named(text, name, here):
    assert plan_json(*script(text))["not_understood"] == [name]


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        ({"optimizer": "galore_adamw"}, "galore_adamw"),
        ({"task": "other"}, "task"),
        (
            {"accelerate": {"fsdp_config": {"fsdp_ignored_modules": ".*mlp"}}},
            "fsdp_config.fsdp_ignored_modules",
        ),
        (
            {"accelerate": {"fsdp_config": {"fsdp_auto_wrap_policy": "NO_WRAP"}}},
            "fsdp_config.fsdp_auto_wrap_policy",
        ),
        (
            {"accelerate": {"fsdp_config": {"fsdp_cpu_ram_efficient_loading": False}}},
            "fsdp_config.fsdp_cpu_ram_efficient_loading",
        ),
        ({"accelerate": {"dynamo_config": {"dynamo_backend": "CUDAGRAPHS"}}}, "dynamo_config.dynamo_backend"),
        ({"optimizer": "muon"}, "muon"),
        (
            {"deepspeed": {"zero_optimization": {"offload_optimizer": {"device": "cpu", "ratio": 0.1}}}},
            "zero_optimization.offload_optimizer.ratio",
        ),
        ({"deepspeed": {"data_types": {"grad_accum_dtype": "fp32"}}}, "data_types.grad_accum_dtype"),
        ({"deepspeed": {"optimizer": {"type": "Lamb"}}}, "optimizer.type"),
    ],
)
def test_an_unknown_key_of_the_job_is_named(keys, name):
    strategy = "zero3" if "deepspeed" in keys else "fsdp"
    plan = make_plan(Job(model="1b", gpus=2, gpu_type="h100", strategy=strategy, **keys)).to_dict()
    assert (plan["verdict"], plan["not_understood"]) == ("unknown", [name])


def test_check_names_what_it_does_not_understand(here):
    Path("ds.json").write_text(zero(2))
    job = ("ds.json", "--model", "1b", *CARD, "--gpus", 2, "--", "--bf16", "--gradient_checkpointing")
    assert report(*job)["plan"]["not_understood"] == []
    answer = report(
        *job, "--frobnicate", "--per_device_train_batch_size", 1, "--gradient_accumulation_steps", 4
    )
    better = answer["better_plan"]
    assert answer["plan"]["not_understood"] == better["not_understood"] == ["frobnicate"]
    assert (better["job"]["micro_batch"], better["job"]["activation_checkpointing"]) == (1, "full")


def test_a_classifier_is_charged_its_own_head(here):
    def loss_phase(model_class):
        words = script(f"Trainer({model_class}.from_pretrained(name, num_labels=3))")
        memory = plan_json("--keep-script-settings", *words)["memory"]
        return memory["phases"]["loss"] - memory["phases"]["forward"]

    logits = 8 * 512 * 128256 * 4
    assert loss_phase("AutoModelForCausalLM") > 2 * logits
    assert loss_phase("AutoModelForSequenceClassification") < logits / 100


def test_a_huge_micro_batch_is_lowered_to_the_largest_that_has_room():
    words = (*SFT, "--use_peft", "--use_qalora", "--per_device_train_batch_size", 720)
    size = plan_json(*CARD, *words)["job"]["micro_batch"]
    larger = next(each for each in range(size + 1, 720) if 720 % each == 0)
    vouched = (*CARD, "--activation-checkpointing", "full", "--mlp-tiles", 1, "--understood", "use_qalora")
    assert plan_json(*vouched, "--micro-batch", size, *words)["verdict"] == "fits"
    assert plan_json(*vouched, "--micro-batch", larger, *words)["verdict"] != "fits"


def test_a_long_list_of_unknown_names_is_cut_short_on_the_screen_only():
    words = (*CARD, *SFT, *(f"--flag{number}" for number in range(100)))
    assert "flag39 and 60 more are not understood" in " ".join(cli("plan", *words).stdout.split())
    assert len(plan_json(*words)["not_understood"]) == 100


def test_where_nothing_fits_the_miss_with_the_least_memory_is_shown():
    words = (*CARD, "--gpus", 2, "--host-memory", "32GiB")
    sft = ("-m", "trl.scripts.sft", "--model_name_or_path", "Qwen/Qwen3-8B", "--max_length", 512, "--odd")
    sft += ("--per_device_train_batch_size", 360)
    shown = plan_json(*words, *sft)
    assert not shown["fits"]
    for size in (1, 4, 45):
        pinned = plan_json(*words, "--micro-batch", size, *sft)
        assert shown["memory"]["required_bytes"] <= pinned["memory"]["required_bytes"]
