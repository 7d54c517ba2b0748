"""What a script's source and arguments say about its job."""

from tests.support.commands import plan_json

TRL = ("-m", "trl.scripts.sft")


def test_a_trl_script_describes_itself(here):
    (here / "sft.yaml").write_text(
        "model_name_or_path: Qwen/Qwen3-0.6B\nuse_peft: true\nload_in_4bit: true\nlora_r: 4\nmax_length: 99\n"
    )
    job = plan_json(
        "--gpus", 2, *TRL, "--config", "sft.yaml", "--lora_r", 8, "--lora_target_modules", "q_proj", "v_proj"
    )["job"]
    expected = {
        "mode": "qlora",
        "lora_rank": 8,
        "seq_len": 99,
        "lora_targets": ["q_proj", "v_proj"],
        "loss": "fused",
    }
    assert job | expected | {"dtype": "fp32", "double_quant": False, "global_batch": 16} == job
