"""`compare` plans every combination and says what each saves."""

import json

from tests.support.commands import cli, plan_json


def test_sharding_shrinks_what_qlora_saves():
    job = (
        "--model",
        "Mistral-7B-v0.3",
        "--quant",
        "gptq",
        "--lora-rank",
        4,
        "--micro-batch",
        4,
        "--seq-len",
        1024,
        "--strategy",
        "fsdp",
    )
    result = cli("compare", *job, "--mode", "lora,qlora", "--gpus", "1,2,4,8", "--json")
    needs = [plan["memory"]["required_bytes"] for plan in json.loads(result.stdout)]
    savings = [lora - qlora for lora, qlora in zip(needs[::2], needs[1::2], strict=True)]
    assert savings == sorted(savings, reverse=True)
    assert savings[-1] < savings[0] / 5
    assert "QLoRA's saving over LoRA" in cli("compare", *job, "--mode", "lora,qlora", "--gpus", "1,8").stdout
    assert any(
        "--mode lora would need" in warning
        for warning in plan_json(*job, "--mode", "qlora", "--gpus", 8)["warnings"]
    )
    assert (
        plan_json(
            "--model", "70b", "--mode", "qlora", "--activation-checkpointing", "full", "--micro-batch", 1
        )["warnings"]
        == []
    )
