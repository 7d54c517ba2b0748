"""A config.json means to ckptlaunch what it means to transformers."""

import json
import math

import pytest
import torch
import transformers

from ckptlaunch.models.catalogue import CATALOGUE
from ckptlaunch.models.config import read_model_config
from ckptlaunch.models.quantization import Quantization, read_quantization
from ckptlaunch.models.resolve import find_model
from tests.support.commands import plan_json, refusal

QWEN = CATALOGUE["Qwen/Qwen3-8B"]
BAMBA = {
    "model_type": "bamba",
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "mamba_n_heads": 8,
    "attn_layer_indices": [1],
    "time_step_limit": [0.0, math.inf],
}


def test_values_are_read_as_transformers_reads_them(here):
    path = here / "config.json"
    path.write_text(
        '{"bare": [Infinity, -Infinity], "tagged": {"__float__": "Infinity"}, "tiny": 1e-300, "huge": 1E+100,'
        ' "emoji": "\\ud83e\\udd17", "slash": "a\\/b", "space": "a\u00a0b", "<<": {"a": 1}}',
        encoding="utf-8",
    )
    assert read_model_config(path) == transformers.PreTrainedConfig._dict_from_json_file(path)


def test_a_config_with_an_infinite_limit_is_traced(here):
    (here / "config.json").write_text(json.dumps(BAMBA))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(here))
    assert find_model(str(here)).parameters == model.num_parameters()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_windows_saved_is_read(here, encoding):
    (here / "config.json").write_text(json.dumps(QWEN | {"note": "🤗"}, indent=2), encoding, newline="\r\n")
    assert plan_json("--model", ".")["model"]["parameters"] == 8_190_735_360


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('{\n"model_type": "llama",\n"a" 1}', "config.json:3: not valid JSON"),
        ("", "config.json is empty"),
        ("```json\n{}\n```", "Markdown fence"),
        ("[1]", "does not hold a JSON object"),
        ("[" * 100_000, "nests too deeply"),
        ('{"a": ' + "9" * 5000 + "}", "too long a number"),
        (json.dumps(QWEN | {"hidden_size": math.inf}), "hidden_size"),
        (json.dumps(QWEN | {"hidden_size": math.nan}), "hidden_size"),
        ("// mine\n" + json.dumps(QWEN), "config.json:1: this line has a comment"),
        (json.dumps(QWEN | {"model_type": "LLAMA"}), "is 'LLAMA', and transformers knows it only as 'llama'"),
    ],
    ids=[
        "typo",
        "empty",
        "fence",
        "list",
        "deep",
        "long number",
        "infinite size",
        "no number",
        "comment",
        "capitals",
    ],
)
def test_a_config_that_cannot_be_read_says_why(here, text, said):
    (here / "config.json").write_text(text)
    assert said in refusal("plan", "--model", ".")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"load_in_8bit": True}, Quantization(method="int8", bits=8)),
        ({"load_in_4bit": True}, Quantization(method="fp4")),
        (
            {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
            Quantization(method="nf4", double=True),
        ),
    ],
)
def test_quantisation_is_read_alike_from_a_loaded_config_and_a_saved_one(options, expected):
    config = transformers.LlamaConfig(quantization_config=transformers.BitsAndBytesConfig(**options))
    assert read_quantization(config.to_dict()) == expected
    assert read_quantization(json.loads(config.to_json_string())) == expected


@pytest.mark.parametrize(
    ("key", "changes"),
    [
        ("tie_word_embeddings", {"tie_word_embeddings": "false"}),
        ("attention_dropout", {"attention_dropout": "0.0"}),
        ("enable_bias", {"model_type": "opt", "enable_bias": "False"}),
        ("load_in_8bit", {"quantization_config": {"load_in_8bit": "false", "load_in_4bit": True}}),
    ],
)
def test_a_switch_in_quotes_is_never_taken_for_true(here, key, changes):
    (here / "config.json").write_text(json.dumps(QWEN | changes))
    assert f"{key} in the config of . is the text" in refusal("plan", "--model", ".")
