"""Sizes, the catalogue, folders, the hub's cache, and architectures that must be traced."""

import json
import os
import subprocess
import sys

import pytest

from ckptlaunch.models.catalogue import CATALOGUE, catalogue_name
from ckptlaunch.models.config import read_model_config
from ckptlaunch.models.families import known_shape
from ckptlaunch.models.resolve import find_model
from tests.oracle.verdicts import formula, oracle
from tests.support.commands import cli, plan_json, refusal

BERT = {
    "model_type": "bert",
    "hidden_size": 512,
    "num_hidden_layers": 6,
    "num_attention_heads": 8,
    "intermediate_size": 2048,
}
BERT |= {"vocab_size": 8192, "max_position_embeddings": 1024}


def test_parameter_counts_are_exact_for_real_configs_and_the_catalogue(third_party_files):
    lines = (third_party_files / "models" / "SOURCES.tsv").read_text().splitlines()[1:]
    counts = {name: parameters for name, _, parameters in (line.split("\t") for line in lines)}
    folders = {name: third_party_files / "models" / name.replace("/", "--") for name in counts}
    counts["mistralai/Mistral-Small-3.1-24B-Base-2503"] = 24_011_361_280  # its checkpoint's, with the head
    with_formula = [
        name for name in counts if known_shape(name, read_model_config(folders[name] / "config.json"))
    ]
    assert len(with_formula) >= 70
    for name in counts:
        if name not in with_formula and catalogue_name(name):  # a slow test traces its folder
            assert find_model(name).parameters == int(counts[name]), name
    for name in [*with_formula, "tiiuae/falcon-7b"]:  # the last is traced
        shape = find_model(str(folders[name]))
        assert shape.parameters == int(counts[name]), name
        if catalogue_name(name):
            listed = find_model(name)
            assert (listed.parameters, listed.blocks) == (shape.parameters, shape.blocks), name
            assert listed.logit_softcap == shape.logit_softcap, name
            assert listed.max_positions >= (shape.max_positions or 0), name
            assert listed.stored_dtype in (shape.stored_dtype, None), name


@pytest.mark.parametrize(
    ("stated", "stored"),
    [
        ({"dtype": "float16"}, "fp16"),
        ({"dtype": None, "torch_dtype": "float32"}, "fp32"),
        ({"dtype": None}, None),
        ({"dtype": ["bfloat16"]}, None),
        ({"quantization_config": {"quant_method": "gptq"}}, "bf16"),
        ({"quantization_config": {"quant_method": "fp8"}}, None),  # it is dequantised as it loads
    ],
)
def test_the_stored_dtype_is_the_configs(here, stated, stored):
    (here / "config.json").write_text(json.dumps(CATALOGUE["Qwen/Qwen3-8B"] | stated))
    assert find_model(".").stored_dtype == stored


def test_the_catalogue_plans_offline():
    assert len(CATALOGUE) >= 40
    listing = cli("models").stdout
    assert all(name in listing for name in CATALOGUE)
    assert plan_json("--model", "meta-llama/Llama-3.1-8B-Instruct")["model"]["parameters"] == 8_030_261_248
    assert plan_json("--model", "qwen3-8b")["model"]["parameters"] == 8_190_735_360


@pytest.mark.parametrize(
    ("size", "parameters"), [("7b", 7.25e9), ("350M", 350e6), ("20 B", 20e9), ("1.1b", 1.1e9)]
)
def test_a_size_says_which_architecture_it_stands_for(size, parameters):
    model = plan_json("--model", size)["model"]
    assert model["parameters"] == pytest.approx(parameters, rel=0.03)
    assert "stands for the architecture of" in model["origin"]


def test_a_hub_id_is_read_from_the_cache_offline(tmp_path):
    repository, commit = tmp_path / "models--acme--small", "0" * 40
    (repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    (repository / "snapshots" / commit / "config.json").write_text(
        json.dumps(CATALOGUE["HuggingFaceTB/SmolLM2-135M"])
    )
    command = [sys.executable, "-m", "ckptlaunch", "plan", "--json", "--model", "acme/small"]
    done = subprocess.run(
        command, env=os.environ | {"HF_HUB_CACHE": str(tmp_path)}, capture_output=True, check=True
    )
    assert json.loads(done.stdout)["model"]["parameters"] == 134_515_008


def test_a_model_that_cannot_be_found_names_the_nearest(here):
    assert "Did you mean Qwen/Qwen3-8B?" in refusal("plan", "--model", "Qwen/Qwen3-8BB")
    (here / "empty").mkdir()
    assert "holds no config.json" in refusal("plan", "--model", "empty")


@pytest.mark.parametrize("value", [0, -1, "many", None, 1.5, 10**9, [1]])
def test_a_broken_config_names_its_key(here, value):
    (here / "config.json").write_text(json.dumps(CATALOGUE["Qwen/Qwen3-8B"] | {"num_hidden_layers": value}))
    assert "num_hidden_layers" in refusal("plan", "--model", ".")


def test_an_unknown_architecture_is_traced_once_and_says_so(here):
    (here / "config.json").write_text(json.dumps(BERT))
    job = {
        "model": str(here),
        "mode": "full",
        "gpu_type": "a100-80gb",
        "strategy": "single",
        "seq_len": 1024,
        "micro_batch": 4,
    }
    job |= {
        "grad_accum": 1,
        "activation_checkpointing": "none",
        "offload": [],
        "dtype": "bf16",
        "mixed_precision": "no",
    }
    (here / "ckptlaunch.yaml").write_text(json.dumps(job))
    first, second = cli("plan"), cli("plan")
    assert "Tracing" in first.stderr
    assert (second.stderr, second.stdout) == ("", first.stdout)
    assert "bert has no formula" in " ".join(first.stdout.split())
    assert 1 <= formula(job) / oracle([job], here)[0]["peak"] <= 1.08


@pytest.mark.slow
def test_an_architecture_that_transformers_lacks_is_never_taken_for_a_llama(here):
    (here / "config.json").write_text(
        json.dumps(CATALOGUE["Qwen/Qwen3-8B"] | {"model_type": "next_month", "auto_map": {"a": "b"}})
    )
    assert "--trust-remote-code" in refusal("plan", "--model", ".")
