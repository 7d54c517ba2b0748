"""The time and the memory that the lengths of a large JSON Lines file of chats take, and the sample's error.

    python benchmarks/data_lengths.py [MODEL] [GIGABYTES]

One gigabyte should take under a minute and under 1 GiB on two cores. The file is made in a temporary folder from a
pool of chats whose lengths are known, shortest first, so that a sample from its start would be far off.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from transformers import AutoTokenizer

from ckptlaunch.common.cache import CACHE_VARIABLE
from ckptlaunch.common.units import GIB

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_SECONDS = 60
MOST_BYTES = GIB
SEQ_LEN = 2048
CHATS_IN_THE_POOL = 2000


def write_chats(path, size, tokenizer):
    """Returns the rows, the tokens within SEQ_LEN, and the longest."""
    draw = random.Random(0)
    words = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text().split()

    def message(role, typical):
        return {
            "role": role,
            "content": " ".join(draw.choices(words, k=1 + int(draw.lognormvariate(typical, 0.9)))),
        }

    pool = [[message("user", 3.5), message("assistant", 5)] for _ in range(CHATS_IN_THE_POOL)]
    lines = sorted((json.dumps({"messages": chat}) + "\n" for chat in pool), key=len)
    repeats = round(size / sum(map(len, lines)))
    with path.open("w") as file:
        for line in lines:
            file.write(line * repeats)
    lengths = [
        len(tokenizer.apply_chat_template(chat, return_dict=False, tokenizer_kwargs={"verbose": False}))
        for chat in pool
    ]
    return repeats * len(pool), repeats * sum(min(length, SEQ_LEN) for length in lengths), max(lengths)


def measured(command, environment):
    """The plan, the seconds, and the peak of the memory that the command and its child hold together."""
    start = time.perf_counter()
    peak = 0
    with tempfile.TemporaryFile() as output:
        process = psutil.Popen(command, env=environment, stdout=output)
        while True:
            with suppress(psutil.Error):
                peak = max(peak, sum(each.memory_info().rss for each in (process, *process.children())))
            with suppress(psutil.TimeoutExpired):
                if process.wait(0.05):
                    raise subprocess.CalledProcessError(process.returncode, command)
                break
        output.seek(0)
        return json.load(output), time.perf_counter() - start, peak


def main(model=MODEL, gigabytes=1):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "chats.jsonl")
        rows, tokens, longest = write_chats(
            path, float(gigabytes) * 1e9, AutoTokenizer.from_pretrained(model)
        )
        print(f"{path.stat().st_size / 1e9:.2f} GB, {rows:,} rows; load average {os.getloadavg()[0]:.1f}")
        command = [
            sys.executable,
            "-m",
            "ckptlaunch",
            "plan",
            "--json",
            "--model",
            model,
            "--dataset",
            str(path),
        ]
        command += ["--seq-len", str(SEQ_LEN)]
        environment = os.environ | {CACHE_VARIABLE: folder}
        plan, seconds, peak = measured(command, environment)
        processor_seconds = os.times().children_user + os.times().children_system
        _, cached_seconds, _ = measured(command, environment)
    data = plan["data"]
    print(f"first: {seconds:.1f} s ({processor_seconds:.1f} s of processor time) and {peak / GIB:.2f} GiB")
    print(f"from the cache: {cached_seconds:.1f} s")
    print(f"{data['measured_samples']:,} of {data['samples']:,} samples measured")
    print(f"tokens: off by {data['tokens'] / tokens - 1:+.1%}")
    print(f"longest seen: {data['lengths']['longest_seen']:,} of a true {longest:,}")
    return int(seconds >= MOST_SECONDS or peak >= MOST_BYTES)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
