"""How long a whole command takes, and how much memory, at each limit of the input and at several together.

    python benchmarks/limits.py [WORD] [--repeats 3]

WORD selects the cases whose names hold it. Each time is the least processor time, user and system, of its repeats,
so a busy machine changes it little. Memory is the process's largest resident size.
"""

import argparse
import compileall
import json
import os
import random
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

LLAMA = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_attention_heads": 4,
    "num_hidden_layers": 4096,
    "vocab_size": 32000,
}
WIDEST = dict.fromkeys(("hidden_size", "intermediate_size", "vocab_size", "num_attention_heads"), 2**24)
EXPERTS = {
    "model_type": "qwen3_moe",
    "num_experts": 4096,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 64,
    "num_key_value_heads": 4,
}
MODELS = {
    "deep": LLAMA,
    "deep-wide": LLAMA | {"hidden_size": 2048, "intermediate_size": 8192},
    "alternating": LLAMA | {"model_type": "gemma2", "num_key_value_heads": 4, "sliding_window": 128},
    "irregular": LLAMA | EXPERTS | {"mlp_only_layers": random.Random(0).sample(range(4096), 2048) * 300},
    "vision": {
        "model_type": "gemma3",
        "text_config": LLAMA,
        "vision_config": LLAMA | {"vision_use_head": False},
    },
    "widest": LLAMA | WIDEST,
    "experts": LLAMA | EXPERTS,
    "many-experts": LLAMA | EXPERTS | {"num_hidden_layers": 16},
}
FILES = {
    **{f"{name}/config.json": json.dumps(config) for name, config in MODELS.items()},
    "unknown-keys.yaml": "".join(f"key{number}: 1\n" for number in range(49_000)),
    "variables.yaml": "model: 1b\nenv:\n" + "".join(f"  V{number}: x\n" for number in range(49_000)),
    "fewer-variables.yaml": "model: 1b\nenv:\n" + "".join(f"  V{number}: x\n" for number in range(5_000)),
    "targets.yaml": "model: 1b\nlora_targets:\n- q_proj\n"
    + "".join(f"- t{number}\n" for number in range(99_000)),
    "aliases.yaml": f"a: &a {'x' * 2**20}\nenv: [{'*a, ' * 3000}]",
    "blank-lines.yaml": "model: 1b\n" + " \n" * (2**21 - 8),
    "accelerate.yaml": "distributed_type: FSDP\n" + "".join(f"key{number}: 1\n" for number in range(49_000)),
    "deepspeed.json": json.dumps({"zero_optimization": {f"key{number}": 1 for number in range(49_000)}}),
    "arguments.yaml": "bf16: true\nseed: 1\nlr: 1\noptim: sgd\n"
    + "".join(f"key{n}: 1\n" for n in range(49_000)),
    "train.py": "from transformers import HfArgumentParser, Trainer\nHfArgumentParser()\nTrainer()\n",
    "long.py": "Trainer()\n" + "loss = model(batch).loss\n" * 22_000,
}
MOST_DIVISORS = 14_414_400  # 504 of them, the most under the limit of 2**24
CASES = {
    "an ordinary job": "plan --model 8b --gpus 8",
    "global batch 720,720": "plan --model 8b --global-batch 720720",
    "global batch 720,720, 70B on 8": "plan --model 70b --gpus 8 --global-batch 720720",
    "global batch with the most divisors": f"plan --model 405b --gpus 16 --mode qlora --global-batch {MOST_DIVISORS}",
    "the same, short samples": f"plan --model 135m --gpus 16 --seq-len 1 --global-batch {MOST_DIVISORS}",
    "the same, 405B in full": f"plan --model 405b --mode full --global-batch {MOST_DIVISORS}",
    "4,096 layers": "plan --model deep --gpus 8",
    "4,096 layers, wide": "plan --model deep-wide --gpus 16 --mode full",
    "4,096 layers, alternating": "plan --model alternating --gpus 16 --mode qlora",
    "4,096 layers, in no pattern": "plan --model irregular --gpus 16",
    "4,096 layers, and as many for vision": "plan --model vision --gpus 16",
    "4,096 layers, and nothing fits": "plan --model deep-wide --mode full --host-memory 64GiB",
    "4,096 layers, FSDP1": "plan --model deep --gpus 16 --fsdp-version 1 --mode full",
    "4,096 layers and the most divisors": f"plan --model deep --gpus 16 --seq-len 64 --global-batch {MOST_DIVISORS}",
    "4,096 layers of 4,096 experts": "plan --model experts --gpus 16",
    "4,096 layers of 4,096 experts, transformers 4": "plan --model experts --gpus 16 --versions transformers=4.57.0",
    "4,096 experts, transformers 4": "plan --model many-experts --gpus 16 --versions transformers=4.57.0",
    "128 experts, transformers 4": "plan --model Qwen3-30B-A3B --mode qlora --versions transformers=4.57.0",
    "5T parameters": "plan --model 5t --gpus 64 --mode full",
    "every size at its limit": (
        "plan --model widest --teacher widest --gpus 131072 --seq-len 16m --global-batch 16m --lora-rank 64k"
    ),
    "2**24 tokens": "plan --model 8b --seq-len 16m --gpus 8",
    "2**24 tokens, fused loss": "plan --model 8b --seq-len 16m --gpus 8 --trainer trl --micro-batch 4096",
    "2**17 GPUs and nodes": "plan --model 405b --gpus 131072 --nodes 131072 --out out --overwrite",
    "2**24 passes": "plan --model 8b --grad-accum 16m --eval-batch 16m --gpu-memory 1000TiB",
    "a backtracking pattern": "plan --model 8b --lora-targets (.*)*(.*)*x|.*q_proj",
    "a slow pattern": "plan --model 8b --lora-targets .*.*.*.*.*x|.*q_proj",
    "a script's micro-batch of 720,720": (
        "plan --model 8b --mode full --seq-len 4k train.py --per_device_train_batch_size 720720 --unknown"
    ),
    "a script of 200,000 tokens": "plan --model 1b --mode full --seq-len 8 long.py",
    "5,000 variables": "plan --job fewer-variables.yaml --out out --overwrite",
    "256 plans": f"compare --model 70b --gpu-type t4,l4,a100,h100 --gpus {','.join(map(str, range(8, 520, 8)))}",
    "49,000 unknown keys": "plan --job unknown-keys.yaml",
    "49,000 variables": "plan --job variables.yaml --out out --overwrite",
    "99,000 targets": "plan --job targets.yaml",
    "3,000 aliases of 1 MiB": "plan --job aliases.yaml",
    "4 MiB of blank lines": "plan --job blank-lines.yaml",
    "49,000 arguments of a script": "plan --model 1b --mode full --seq-len 8 train.py arguments.yaml",
    "check 49,000 accelerate keys": "check accelerate.yaml",
    "check 49,000 DeepSpeed keys": "check deepspeed.json",
    "check 49,000 arguments": "check arguments.yaml",
}
MOST_SECONDS = 60


def measure(line, folder):
    limited = f'ulimit -t {MOST_SECONDS} -v {4 * 2**20}; exec "$@"'
    command = ["bash", "-c", limited, "-", sys.executable, "-m", "ckptlaunch", *line.split()]
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, process.returncode


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("word", nargs="?", default="")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    compileall.compile_dir(find_spec("ckptlaunch").submodule_search_locations[0], quiet=1)
    with tempfile.TemporaryDirectory() as folder:
        for name, text in FILES.items():
            path = Path(folder, name)
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)
        for name, line in CASES.items():
            if options.word in name:
                seconds, memory, exit_code = min(measure(line, folder) for _ in range(options.repeats))
                print(f"{name:48}{seconds:6.2f} s {memory:5.0f} MiB  exit {exit_code}", flush=True)


if __name__ == "__main__":
    main()
