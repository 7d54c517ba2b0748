"""A scaffold for the redesign: the answers of the last release, to compare this tree's with.

python tests/frozen_plans.py freeze FILE [CONFIG_FOLDER...]    # with the release on PYTHONPATH
python tests/frozen_plans.py compare FILE [CONFIG_FOLDER...] [--only GROUP,...]
"""

import argparse
import json
import os
import random
import shlex
import tempfile
from pathlib import Path

from click.testing import CliRunner

from ckptlaunch import InputError, Job, make_plan, render_files
from ckptlaunch.cli import main

ROOT = Path(__file__).resolve().parents[1]
MODELS = """135m 1b 8b 70b gemma-2-2b gemma-3-4b-it Phi-3-mini-4k-instruct gpt2-xl DeepSeek-V2-Lite gpt-oss-20b
Mixtral-8x7B-v0.1 Qwen3-30B-A3B pythia-160m opt-125m OLMo-2-1124-7B gpt_bigcode-santacoder Qwen3-0.6B""".split()  # noqa: SIM905
ALWAYS = {
    "model": MODELS,
    "mode": ["full", "lora", "qlora"],
    "gpus": [1, 1, 2, 4, 8, 16, 32],
    "gpu_type": ["t4", "rtx-4090", "a100-80gb", "a100-80gb", "h100-80gb", "b200"],
    "seq_len": [128, 1000, 4096, 16384],
}
HOW = {
    "strategy": ["single", "ddp", "fsdp", "fsdp", "fsdp-grad-op", "fsdp-hybrid", "zero1", "zero2", "zero3"],
    "micro_batch": [1, 2, 4],
    "grad_accum": [1, 2, 3],
    "activation_checkpointing": ["none", "full", "full", 5],
    "offload": [[], [], [], ["activations"], ["optimizer"], ["params"], ["optimizer", "params"]],
}
SOMETIMES = {
    "task": ["sft", "dpo", "dpo", "reward", "other"],
    "trainer": ["transformers", "trl", "custom"],
    "teacher": ["1b", "Qwen3-4B"],
    "global_batch": [64, 96],
    "eval_batch": [0, 8],
    "dtype": ["bf16", "fp16", "fp32"],
    "master_weights": [True, False],
    "mixed_precision": ["bf16", "fp16", "no"],
    "optimizer": ["adamw_torch", "adafactor", "paged_adamw_8bit", "adamw_torch_8bit", "sgd", "lomo"],
    "attention": ["eager", "flash"],
    "padded": [True, False],
    "loss": ["plain", "fused"],
    "keep_logits": [True],
    "lora_rank": [4, 64],
    "lora_targets": [["q_proj", "v_proj"], ["peft-default"], ["all-linear"]],
    "lora_dropout": [0, 0.1],
    "lora_modules_to_save": [["lm_head"], ["embed_tokens", "lm_head"]],
    "quant": ["fp4", "int8", "gptq"],
    "double_quant": [False],
    "kbit_upcast": [True],
    "extra_memory": [1000],
    "extra_resident": [2**28],
    "tokens": ["1B"],
    "versions": [{"transformers": "4.48.1", "torch": "2.4.1"}, {"accelerate": "1.10", "deepspeed": "0.18"}],
    "nodes": [1, 2],
    "host_memory": ["64GiB", "512GiB"],
    "node_link": ["100Gbps"],
    "backend": ["fsdp", "deepspeed"],
    "fsdp_version": [1],
    "reentrant": [True],
    "offload_overlap": [False],
    "sync_each_batch": [True, False],
    "ddp_bucket_view": [True],
    "reduce_dtype": ["fp32"],
    "env": [{"A": "b"}],
    "accelerate": [{"debug": True}, {"fsdp_config": {"fsdp_offload_params": True}}],
    "deepspeed": [
        {"zero_optimization": {"stage": 2, "reduce_bucket_size": 5e8}},
        {"communication_data_type": "fp32"},
        {"zero_optimization": {"stage": 3, "overlap_comm": False, "offload_optimizer": {"device": "cpu"}}},
    ],
}
SCRIPTS = [
    "-m trl.scripts.sft --model_name_or_path Qwen/Qwen3-0.6B",
    "-m trl.scripts.sft --model_name_or_path Qwen/Qwen3-4B --use_peft --load_in_4bit --max_length 512 --dtype auto",
    "-m trl.scripts.sft --model_name_or_path Qwen/Qwen3-4B --per_device_train_batch_size 3 --eval_strategy steps",
    "-m trl.scripts.dpo --model_name_or_path Qwen/Qwen3-0.6B --gradient_accumulation_steps 4 --bf16 false",
    "-m trl.scripts.kto --model_name_or_path Qwen/Qwen3-0.6B --use_peft --optim adamw_8bit",
    "-m trl.scripts.grpo --model_name_or_path Qwen/Qwen3-0.6B --use_vllm",
    "train.py --model_name_or_path Qwen/Qwen3-0.6B --max_length 64 --use_peft --fp16",
]
FLAGS = [
    "",
    "--gpus 4",
    "--gpus 2 --gpu-type t4",
    "--gpus 2 --strategy zero3 --mode qlora --seq-len 256",
    "--gpus 2 --strategy ddp --keep-script-settings",
    "--preset qwen3-8b-lora-1x48gb --global-batch 16",
    "--micro-batch 2 --grad-accum 2 --lora-rank 4 --attention eager",
    "--slurm --gpus 16 --gpu-type h100",
]


def drawn_jobs(count):
    draw = random.Random(11)
    for number in range(count):
        job = {key: draw.choice(values) for key, values in ALWAYS.items()}
        pinned_share = (0.1, 0.6, 1.0)[number % 3]
        job |= {key: draw.choice(values) for key, values in HOW.items() if draw.random() < pinned_share}
        job |= {key: draw.choice(values) for key, values in SOMETIMES.items() if draw.random() < 0.12}
        if job.get("strategy") == "single":
            job["gpus"] = 1
        yield job


def planned(keys):
    try:
        plan = make_plan(Job(**keys))
    except InputError as error:
        return {"error": str(error)}
    files = {name: text for name, text in render_files(plan).items() if name != "plan.json"}
    files["launch.sh"] = files["launch.sh"].partition("# Checksums")[0]
    return plan.to_dict() | {"files": files}


def answered(line):
    result = CliRunner().invoke(main, shlex.split(line), catch_exceptions=False)
    is_json = "--json" in line and result.stdout.strip()
    answer = json.loads(result.stdout) if is_json else result.stdout
    return {"exit": result.exit_code, "out": answer, "err": result.stderr}


def cases(config_folders):
    for line in (ROOT / "benchmarks" / "measured.jsonl").read_text().splitlines():
        yield "measured", planned, json.loads(line)["job"]
    for preset in sorted((ROOT / "presets").iterdir()):
        yield "presets", answered, f"plan --json --preset {preset.name}"
        yield "presets", answered, f"plan --preset {preset.name}"
    for job in drawn_jobs(1500):
        yield "sweep", planned, job
    for script in SCRIPTS:
        for flags in FLAGS:
            yield "scripts", answered, f"plan --json {flags} {script}"
            yield "scripts", answered, f"run --dry-run --overwrite --out run {flags} {script}"
    yield "scripts", answered, "compare --model 8b --gpus 1,8"
    for folder in config_folders:
        for path in sorted(Path(folder).rglob("*")):
            if path.suffix in (".yaml", ".yml", ".json"):
                yield "check", answered, f"check --json --each {path}"
                yield "check", answered, f"check --json {path} --model 1b --gpu-type t4"
                yield "check", answered, f"check --json {path} --model 8b -- --bf16 --use_peft --load_in_4bit"


def differences(old, new, path=""):
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from differences(old.get(key, "<absent>"), new.get(key, "<absent>"), f"{path}.{key}")
        if old.keys() == new.keys() and list(old) != list(new):
            yield f"{path}: the keys are in another order"
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{path}[{index}]")
    elif old != new or type(old) is not type(new):
        yield f"{path}: {old!r} -> {new!r}"


def run():
    parser = argparse.ArgumentParser()
    parser.add_argument("action", choices=["freeze", "compare"])
    parser.add_argument("file", type=Path)
    parser.add_argument("config_folders", nargs="*")
    parser.add_argument("--only", default="measured,presets,sweep,scripts,check")
    options = parser.parse_args()
    os.environ["HF_HUB_OFFLINE"] = "1"
    frozen = json.loads(options.file.read_text()) if options.action == "compare" else {}
    os.chdir(tempfile.mkdtemp())
    Path("train.py").write_text((ROOT / "examples" / "train.py").read_text())
    compared = changed = 0
    for group, answer, question in cases(options.config_folders):
        if group not in options.only.split(","):
            continue
        name = f"{group} {json.dumps(question)}"
        found = json.loads(json.dumps(answer(question)))
        compared += 1
        if lines := list(differences(frozen.setdefault(name, found), found)):
            changed += 1
            print(name, *lines, sep="\n    ")
    if options.action == "freeze":
        options.file.write_text(json.dumps(frozen))
    print(f"{changed} of {compared} answers differ")


if __name__ == "__main__":
    run()
