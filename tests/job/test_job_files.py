"""Files as people save them mean what the clean form means, and bad input is refused with its cause."""

import json

import pytest
import yaml

from ckptlaunch.job.job_files import read_job_file
from tests.support.commands import cli, refusal

CLEAN = """\
model: 1b
mode: lora
seq_len: 8192
mixed_precision: "no"
offload: []
gpu_memory: 80000000000
tokens: 500000000
versions:
  transformers: "5.20"
"""
SAVED = {
    "byte order mark": CLEAN.encode("utf-8-sig"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 with no mark": CLEAN.encode("utf-16-le"),
    "Windows code page": ("# café\n" + CLEAN).encode("cp1252"),
    "tabs": CLEAN.replace("  ", "\t").replace(": ", ":\t").encode(),
    "letter case": CLEAN.replace("lora", "LoRA").replace('"no"', "NO").encode(),
    "bare no": CLEAN.replace('"no"', "no").replace("[]", "no").encode(),
    "bare off": CLEAN.replace('"no"', "off").replace("[]", "off").encode(),
    "8k": CLEAN.replace("8192", "8k").encode(),
    "80 GB": CLEAN.replace("80000000000", "80 GB").encode(),
    "5e8": CLEAN.replace("500000000", "5e8").encode(),
    "quoted numbers": CLEAN.replace("8192", '"8192"').encode(),
    "grouped digits": CLEAN.replace("8192", "8,192").encode(),
    "bare version": CLEAN.replace('"5.20"', "5.20").encode(),
    "library spellings": CLEAN.replace("seq_len", "max_length").replace("gpu_memory", "gpu-memory").encode(),
    "JSON with tabs": json.dumps(yaml.safe_load(CLEAN), indent="\t").encode(),
}
LAUGHS = "a0: &a0 [x, x, x, x, x, x, x, x]\n" + "".join(
    f"a{n}: &a{n} [{f'*a{n - 1}, ' * 8}]\n" for n in range(1, 12)
)
REFUSED = {
    "unknown key": (
        "model: 1b\nseq_length: 4",
        "ckptlaunch.yaml:2: Unknown key 'seq_length'. Did you mean seq_len?",
    ),
    "unknown value": ("mode: qlroa", "Did you mean qlora?"),
    "duplicate key": ("gpus: 1\ngpus: 2", "already set on line 1"),
    "two spellings": ("lora_r: 1\nlora_rank: 2", "a second time"),
    "too large": ("#" * (4 * 2**20 + 1), "4 MiB"),
    "too deep": ("env: " + "[" * 100_000, "64 levels"),
    "alias bomb": (LAUGHS, "aliases are expanded"),
    "aliases of a long text": (
        f"a: &a {'x' * 2**20}\nenv: [{'*a, ' * 3000}]",
        "4 MiB once aliases are expanded",
    ),
    "alias loop": ("env: &loop [*loop]", "no finished anchor"),
    "too many tokens": (f"seq_len: {2**24 + 1}", "16,777,216"),
    "too many GPUs": (f"gpus: {2**17 + 1}", "131,072"),
    "no GPUs": ("gpus: 0", "from 1 to"),
    "a fraction": ("gpus: 1.5", "whole number"),
    "not a number": ("lora_dropout: .nan", "from 0 up to 1"),
    "no unit": ("gpu_memory: 24", "with its unit"),
    "not YAML": ("model: [1b", "not valid YAML"),
    "not a mapping": ("- 1b", "key: value"),
    "binary": ("\0\0\0\1", "not a text file"),
    "empty": ("", "No model is named"),
    "a Python tag": ("model: !!python/object/apply:os.getcwd []", "expected a name"),
    "a control character": ('model: "1b\\e[2J"', "one short line"),
    "batch": ("model: 1b\ngpus: 8\nglobal_batch: 12", "global_batch (12) must equal gpus (8)"),
    "nodes": ("model: 1b\ngpus: 9\nnodes: 2", "multiple of nodes"),
    "single": ("model: 1b\ngpus: 2\nstrategy: single", "Use ddp"),
    "offload": ("model: 1b\nstrategy: zero2\noffload: params", "cannot offload params"),
    "layers": ("model: 1b\nactivation_checkpointing: 17", "has 16"),
    "targets": ("model: 1b\nlora_targets: qproj", "Did you mean q_proj?"),
    "optimizer": ("model: 1b\noptimizer: adamw_troch", "Did you mean adamw_torch?"),
    "overrides": ("model: 1b\nstrategy: zero2\ndeepspeed: {zero_optimization: {stage: 3}}", "make it zero3"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it(tmp_path, form):
    (tmp_path / "clean").write_text(CLEAN)
    (tmp_path / "saved").write_bytes(SAVED[form])
    assert read_job_file(tmp_path / "saved").values == read_job_file(tmp_path / "clean").values


@pytest.mark.parametrize("case", REFUSED)
def test_bad_input_names_its_cause(here, case):
    text, message = REFUSED[case]
    (here / "ckptlaunch.yaml").write_text(text)
    assert message in refusal("plan")


def test_reward_models_beside_a_job_file_are_found_from_another_folder(tmp_path):
    (tmp_path / "my-scorer").mkdir()
    (tmp_path / "job.yaml").write_text("reward_models: [my-scorer, 1b]\n")
    assert read_job_file(tmp_path / "job.yaml").values["reward_models"] == (str(tmp_path / "my-scorer"), "1b")


def test_repeated_reward_models_add_up():
    grpo = ("plan", "--json", "--model", "1b", "--task", "grpo", "--gpu-type", "h100")
    result = cli(*grpo, "--reward-models", "135m", "--reward-models", "360m")
    assert json.loads(result.stdout)["job"]["reward_models"] == ["135m", "360m"]


@pytest.mark.parametrize("share", ["0", "1"])
def test_vllm_takes_neither_none_of_a_card_nor_all_of_it(share):
    result = cli("plan", "--model", "1b", "--task", "grpo", "--vllm", "colocate", "--vllm-memory", share)
    assert result.exit_code == 2
    assert "a share above 0 and below 1" in result.stderr
