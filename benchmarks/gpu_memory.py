"""Measure peak memory and speed on this machine's GPU, in the form that accuracy.py scores.

    python benchmarks/gpu_memory.py runs.jsonl && python benchmarks/accuracy.py runs.jsonl --rows

The models are randomly initialised, so it needs no network. It uses one GPU, skips jobs that are not planned
to fit, and starts no new job after seven minutes. Needs transformers and peft; QLoRA needs bitsandbytes.
"""

import argparse
import gc
import json
import sys
import time
from pathlib import Path

import torch

from ckptlaunch import Job, make_plan
from ckptlaunch.libraries.versions import installed
from ckptlaunch.models.catalogue import CATALOGUE, catalogue_name
from ckptlaunch.runtime import checkpoint_blocks
from ckptlaunch.runtime.blocks import find_blocks
from ckptlaunch.runtime.observe import DTYPES
from ckptlaunch.runtime.sdpa import group_queries_only_for_flash
from ckptlaunch.weightless.fake import config_from

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # the oracle is not in the wheel
from tests.oracle import real_training

SECONDS = 7 * 60
STEPS = 4  # the first two are warm-up
BASE = {"gpus": 1, "strategy": "single", "micro_batch": 2, "grad_accum": 1, "seq_len": 1024, "offload": []}
BASE |= {"activation_checkpointing": "full", "padded": False, "trainer": "custom", "eval_batch": 0}
# Chosen to cover what the published runs lack: Gemma, experts, int8, masks, partial checkpointing and offload.
JOBS = [
    {"model": "Qwen3-0.6B", "mode": "full", "activation_checkpointing": "none"},
    {
        "model": "Qwen3-0.6B",
        "mode": "full",
        "grad_accum": 2,
        "optimizer": "adamw_torch",
        "activation_checkpointing": 14,
    },
    {"model": "Qwen3-0.6B", "mode": "full", "optimizer": "adafactor", "attention": "eager"},
    {"model": "Llama-3.2-1B", "mode": "lora", "activation_checkpointing": "none"},
    {"model": "Llama-3.2-1B", "mode": "lora", "padded": True, "activation_checkpointing": "none"},
    {"model": "Llama-3.2-1B", "mode": "lora", "seq_len": 4096, "micro_batch": 1, "offload": ["activations"]},
    {"model": "Llama-3.2-1B", "mode": "qlora"},
    {"model": "Llama-3.2-1B", "mode": "qlora", "quant": "int8"},
    {"model": "gemma-2-2b", "mode": "lora", "micro_batch": 1},
    {"model": "pythia-160m", "mode": "full", "activation_checkpointing": "none"},
    {"model": "gpt2-xl", "mode": "lora", "activation_checkpointing": 24},
    {"model": "Phi-3-mini-4k-instruct", "mode": "lora", "seq_len": 4096, "micro_batch": 1},
    {"model": "Llama-3.1-8B", "mode": "lora", "seq_len": 4096, "activation_checkpointing": 20},
    {"model": "DeepSeek-V2-Lite", "mode": "lora"},
]


def build(plan, config, device):
    from transformers import AutoModelForCausalLM

    job, config = plan.job, config_from(config)
    config.use_cache, config.pad_token_id = False, None
    attention = {"attn_implementation": "eager"} if job.attention == "eager" else {}
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=DTYPES[job.dtype], **attention)
    if job.mode == "qlora":
        model = real_training.quantised(job, model)
    model = real_training.adapted(job, model).to(device).train()
    if layers := plan.spec.layout.checkpointed_layers(plan.shape.layers):
        blocks = find_blocks(model)
        checkpoint_blocks(
            blocks[:layers], offload="activations" in job.offload, keep_last=layers == len(blocks)
        )
    return model


def train(plan, config, device):
    """Returns the seconds of one steady step. On a GPU, the peak statistics then cover the steady steps."""
    job, model = plan.job, build(plan, config, device)
    optimizer = real_training.make_optimizer(job, model)
    ids = torch.randint(plan.shape.vocab, (job.micro_batch, job.seq_len), device=device)
    mask = (torch.arange(job.seq_len, device=device) < job.seq_len - 1).expand_as(ids) if job.padded else None

    def loss():
        mixed = job.mixed_precision != "no"
        with torch.autocast(device, DTYPES[job.mixed_precision] if mixed else torch.bfloat16, enabled=mixed):
            return model(input_ids=ids, attention_mask=mask, labels=ids).loss

    for step in range(STEPS):
        if step == 2:
            torch.get_device_module(device).synchronize()
            if device == "cuda":
                torch.cuda.reset_peak_memory_stats()
            start = time.perf_counter()
        for _ in range(job.grad_accum):
            loss().backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.get_device_module(device).synchronize()
    return (time.perf_counter() - start) / (STEPS - 2)


def measure(name, plan):
    job = plan.job
    row = {"id": name, "grade": "tight", "job": plan.to_dict()["job"], "source": "benchmarks/gpu_memory.py"}
    try:
        seconds = train(plan, CATALOGUE[catalogue_name(job.model)], "cuda")
    except torch.OutOfMemoryError:
        return row | {"outcome": "oom"}
    return row | {
        "outcome": "ok",
        "peak_allocated_bytes": torch.cuda.max_memory_allocated(),
        "peak_reserved_bytes": torch.cuda.max_memory_reserved(),
        "tokens_per_second_per_gpu": job.micro_batch * job.grad_accum * job.seq_len / seconds,
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("output", type=Path, help="rows are appended to this file")
    output, deadline = parser.parse_args().output, time.monotonic() + SECONDS
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a GPU.")
    group_queries_only_for_flash()
    for number, keys in enumerate(JOBS):
        plan = make_plan(Job(**BASE | keys))
        name = f"{plan.job.gpu_type}-{number:02}-{keys['model']}-{keys['mode']}"
        lacking = keys["mode"] == "qlora" and "bitsandbytes" not in installed()
        if lacking or not plan.fits or time.monotonic() > deadline:
            print(f"{name}: skipped", file=sys.stderr)
            continue
        row = measure(name, plan)
        with output.open("a") as file:
            file.write(json.dumps(row) + "\n")
        print(f"{name}: {row['outcome']}", file=sys.stderr)
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
