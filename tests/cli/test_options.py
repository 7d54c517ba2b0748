"""Flags are read in any spelling, and bad ones are refused with their cause."""

from tests.support.commands import cli, plan_json, refusal


def test_bad_options(here):
    assert "Did you mean --gpus?" in refusal("plan", "--gpsu", 2)
    assert "Cannot read nowhere.yaml" in refusal("plan", "--job", "nowhere.yaml")
    assert "is a folder" in refusal("plan", "--job", ".")
    assert "holds no plan.json" in refusal("plan", "--plan", ".")
    assert "needs a value" in refusal("plan", "--model")
    assert "Did you mean llama-3.1-8b-qlora-1x24gb?" in refusal("plan", "--preset", "llama-3.1-8b-qlora-24gb")
    assert "No script" in refusal("run", "--model", "1b")
    assert "No module named" in refusal("run", "-m", "no.such.module")


def test_flags_in_any_spelling():
    flags = (
        "--model_name_or_path=1b",
        "--lora_r",
        8,
        "--max_length",
        "4k",
        "--attn-implementation",
        "flash_attention_2",
    )
    job = plan_json(
        *flags, "--keep-logits", "--no-padded", "--double_quant", "FALSE", "--gradient_checkpointing"
    )["job"]
    expected = {"lora_rank": 8, "seq_len": 4096, "attention": "flash", "keep_logits": True, "padded": False}
    assert job | expected | {"double_quant": False, "activation_checkpointing": "full"} == job


def test_repeated_lists_and_mappings_add_up():
    repeated = {
        "--env": ("A=1", "B=2,C=3", "TORCH_LOGS=a,b=c"),
        "--lora-targets": ("q_proj", "k_proj,v_proj"),
        "--deepspeed": ("{zero_optimization: {stage: 2}}", "{zero_optimization: {overlap_comm: false}}"),
    }
    words = [word for name, values in repeated.items() for value in values for word in (name, value)]
    job = plan_json("--model", "1b", *words)["job"]
    assert job["env"] == {"A": "1", "B": "2", "C": "3", "TORCH_LOGS": "a,b=c"}
    assert job["lora_targets"] == ["q_proj", "k_proj", "v_proj"]
    assert job["deepspeed"] == {"zero_optimization": {"stage": 2, "overlap_comm": False}}
    assert "--env A=1" in " ".join(cli("plan", "--model", "1b", *words).stdout.replace("\\", "").split())
