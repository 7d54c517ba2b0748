"""Files as people save them give the same findings, and mangled ones give no traceback."""

import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptlaunch.libraries import accelerate_keys, deepspeed_keys, trainer_keys
from tests.check.check_cases import CASES, DDP, WITH_FILE, faults, findings, fsdp, report, zero
from tests.support.commands import cli, refusal

pytestmark = pytest.mark.usefixtures("here")
JOB_FILE = {
    "accelerate_launch_args": {"num_processes": 4, "fsdp_backward_prefetch_policy": "BACKWARD_PRE"},
    "model_name_or_path": "llama-3.2-1b",
    "peft_method": "lora",
    "r": 8,
    "max_seq_length": 512,
    "per_device_train_batch_size": 2,
}
SAMPLES = (
    "# café\n" + fsdp(1, "backward_prefetch_policy: BACKWARD_PRE", top="mixed_precision: no\n"),
    zero(3, {"overlap_com": True}, amp={}),
    "bf16: true\nevaluation_strategy: steps\naccelerator_config:\n  sync_each_batch: true\n",
    json.dumps(JOB_FILE, indent=2),
)
SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "cp1252": lambda text: text.encode("cp1252"),
    "tabs": lambda text: text.replace("  ", "\t").encode(),
    "one-tab": lambda text: text.replace("\n  ", "\n\t", 1).encode(),
    "no-break-spaces": lambda text: text.replace("  ", "\xa0\xa0").encode(),
    "trailing-spaces": lambda text: (text.replace("\n", "   \n") + "\n\n").encode(),
}


@pytest.mark.parametrize("text", SAMPLES, ids=["accelerate", "deepspeed", "arguments", "job"])
def test_every_way_of_saving_gives_the_same_findings(text):
    Path("config").write_text(text)
    clean = findings("config")
    assert clean
    for way, save in SAVED.items():
        Path("config").write_bytes(save(text))
        assert findings("config") == clean, way


def test_saving_that_the_libraries_cannot_read_is_remarked_on():
    Path("a.yaml").write_bytes(DDP.encode("utf-16"))
    Path("b.yaml").write_bytes(DDP.encode("utf-8-sig"))
    assert "not saved as plain UTF-8" in cli("check", "a.yaml").stderr
    assert cli("check", "b.yaml").stderr == ""


def test_the_kind_comes_from_the_content():
    Path("ds.yaml").write_text(zero(amp={}))
    Path("deepspeed.json").write_text(json.dumps(yaml.safe_load(DDP) | {"gpus": 2}))
    assert faults("ds.yaml") == ["deepspeed-removed-key"]
    assert faults("deepspeed.json") == ["accelerate-unknown-key"]


def test_old_spellings_and_numbers():
    Path("a.yaml").write_text(
        fsdp(1, "sharding_strategy: 2", "state_dict_type: 1", top="fp16: true\n").replace("  fsdp_", "  ")
    )
    job = report("a.yaml", "--model", "qwen2.5-0.5b")["plan"]["job"]
    assert (job["strategy"], job["fsdp_version"], job["mixed_precision"]) == ("fsdp-grad-op", 1, "fp16")
    assert faults("a.yaml") == []


def test_the_file_that_a_config_names_is_followed():
    Path("repo/configs").mkdir(parents=True)
    Path("repo/configs/a.yaml").write_text(WITH_FILE.replace("ds.json", "configs/ds.json"))
    Path("repo/configs/ds.json").write_text(zero(amp={}))
    (found,) = findings("repo/configs/a.yaml")
    assert (Path(found["file"]).name, found["line"]) == ("ds.json", 8)
    assert len(findings("--each", "repo/configs")) == 1


def test_a_job_file_with_launch_arguments():
    Path("job.json").write_text(json.dumps(JOB_FILE, indent=2))
    answer = report("job.json")
    job, (error,) = answer["plan"]["job"], (f for f in answer["findings"] if f["severity"] == "error")
    assert (error["rule"], error["line"]) == ("accelerate-unknown-key", 4)
    assert "fsdp_backward_prefetch," in error["fix"]
    assert [job[key] for key in ("strategy", "gpus", "mode", "lora_rank", "seq_len")] == [
        "fsdp",
        4,
        "lora",
        8,
        512,
    ]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("", "is empty"),
        ("name: ci\njobs: {}\n", "holds no accelerate"),
        ('{"zero_optimization": {"stage": 2}\n"bf16": {}}', "config:2: not valid"),
        ("a: " + "[" * 100, "nested deeper"),
        ("#!/bin/sh\n", "No training command was found"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_cause(text, said):
    Path("config").write_text(text)
    assert said in refusal("check", "config")


def survives(*arguments):
    result = cli("check", *arguments)
    assert result.exit_code in (0, 1, 2)
    assert "\x1b" not in result.output
    assert "catalogue" not in result.stderr  # the model was found, so the estimate ran


PIECES = [
    b"",
    b"\n",
    b": ",
    b"{",
    b"}",
    b"[",
    b'"',
    b"&a ",
    b"*a",
    b"\t",
    b"\xff",
    b"\x1b",
    b"/*",
    b"-",
    b"1e99",
    b"<<",
]


@settings(max_examples=100)
@given(
    st.sampled_from(SAMPLES),
    st.lists(
        st.tuples(st.integers(0, 400), st.integers(0, 12), st.sampled_from(PIECES)), min_size=1, max_size=3
    ),
)
def test_mangled_bytes_give_no_traceback(text, cuts):
    content = text.encode()
    for start, size, piece in cuts:
        start %= len(content) + 1
        content = content[:start] + piece + content[start + size :]
    Path("config").write_bytes(content)
    survives("config")


ODD = (
    None,
    True,
    False,
    0,
    -1,
    3,
    0.5,
    1e99,
    10**30,
    "",
    "auto",
    "8",
    "a b",
    "[red]\x1b",
    "{",
    [],
    [1, {}],
    {},
    {"a": [1]},
)
PLACES = {
    "accelerate.yaml": [
        *accelerate_keys.TOP_LEVEL,
        *(f"{section}.{key}" for section, keys in accelerate_keys.SECTION_KEYS.items() for key in keys),
    ],
    "ds.json": [
        *deepspeed_keys.STRICT,
        *deepspeed_keys.FILLED_BY_ACCELERATE,
        *("optimizer", "optimizer.type", "scheduler", "scheduler.type", "zero_optimization.sub_group_size"),
    ],
    "args.yaml": [
        *trainer_keys.DEFAULTS,
        *trainer_keys.CHOICES,
        *(
            "fsdp",
            "fsdp_config",
            "fsdp_config.version",
            "deepspeed",
            "accelerator_config",
            "dtype",
            "use_peft",
        ),
        *(
            "activation_checkpointing_kwargs.every_n_layers",
            "do_eval",
            "load_best_model_at_end",
            "save_steps",
        ),
        *("eval_steps", "device_map", "model_init_kwargs", "accelerate_launch_args", "lora_r", "max_length"),
    ],
}
EDITS = st.sampled_from([(name, place) for name, places in PLACES.items() for place in places])


@settings(max_examples=150)
@given(
    st.sampled_from(CASES),
    st.lists(st.tuples(EDITS, st.sampled_from(ODD)), min_size=2, max_size=8),
    st.booleans(),
)
def test_odd_values_under_real_keys_give_no_traceback(case, edits, with_model):
    names, words = case.write(repaired=True)
    files = {name: yaml.safe_load(Path(name).read_text()) for name in names} | {
        "args.yaml": {"seed": 1, "bf16": True, "tf32": True}
    }
    for (name, place), value in edits:
        *parents, key = place.split(".")
        mapping = files.get(name, {})
        for parent in parents:
            mapping[parent] = dict(mapping[parent]) if isinstance(mapping.get(parent), dict) else {}
            mapping = mapping[parent]
        mapping[key] = value
    for name, data in files.items():
        Path(name).write_text(json.dumps(data))
    script = words[words.index("--") :] if "--" in words else []
    survives(*files, *["--model", "qwen2.5-0.5b", "--seq-len", "128"] * with_model, *script)


def test_a_file_with_only_the_class_to_wrap_is_the_trainers_fsdp_config(here):
    Path("fsdp.json").write_text('{"transformer_layer_cls_to_wrap": "LlamaDecoderLayer"}')
    plan = report(
        "fsdp.json", "--model", "smollm2-135m", "--gpus", 2, "--", "--fsdp", "full_shard auto_wrap"
    )["plan"]
    assert plan["not_understood"] == []
