"""Real ranks share the weights that loading makes, and those are the weights that one process gets."""

import contextlib
import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ckptlaunch import Job, make_plan
from tests.support.launching import Run, on_pretend_cards
from tests.support.paths import SCRIPTS

pytestmark = pytest.mark.slow

SIZES = {"vocab_size": 512, "hidden_size": 512, "num_hidden_layers": 4, "num_attention_heads": 4}
DENSE = {"model_type": "llama", "intermediate_size": 512}
EXPERTS = {"model_type": "mixtral", "intermediate_size": 64, "num_local_experts": 4, "num_key_value_heads": 4}
JOB = {"model": "../model", "seq_len": 16, "global_batch": 4, "micro_batch": 2, "offload": []}
QLORA = {"mode": "qlora", "dtype": "bf16"}
LARGE = 64 * 1024


def save_model(folder, settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(**SIZES, **settings)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder / "model")


def loaded_and_trained(folder, job, *options):
    folder.mkdir()
    (folder / "ckptlaunch.yaml").write_text(json.dumps(JOB | job))
    run = Run(folder, *options, SCRIPTS / "report_loading.py", "../model")
    return run, [json.loads(path.read_text()) for path in sorted(folder.glob("weights*.json"))]


def assert_like_one_process(folder, job, sharded):
    """Returns the weights of the first rank, once those of the second are shown to lie in the same files."""
    alone, [expected] = loaded_and_trained(folder / "alone", job | {"gpus": 1, "strategy": "single"})
    run, [first, second] = loaded_and_trained(folder / "ranks", job | {"gpus": 2} | sharded, "--ignore-fit")
    assert first == second
    assert digests(first) == digests(expected)
    assert run.losses == pytest.approx(alone.losses, rel=2e-3)
    assert run.losses[-1] < run.losses[0]
    for rank in range(2):  # sharding has let go of them
        assert "memfd:ckptlaunch" not in (run.folder / f"mapped{rank}.txt").read_text()
    return first


def digests(weights):
    return {name: weight["digest"] for name, weight in weights.items()}


@pytest.fixture(autouse=True)
def _no_hub_kernels(monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "0")


@pytest.mark.parametrize(
    ("on_cards", "strategy", "model", "job", "part_of_name"),
    [
        pytest.param(False, "fsdp", DENSE, {"mode": "full", "dtype": "fp32"}, "", id="converted"),
        pytest.param(False, "fsdp", DENSE, QLORA, "_proj", id="quantised"),
        pytest.param(True, "ddp", DENSE, {"mode": "full", "dtype": "fp32"}, "", id="converted-on-cards"),
        pytest.param(
            True, "fsdp", EXPERTS, {"mode": "lora", "dtype": "bf16"}, "experts", id="fused-on-cards"
        ),
    ],
)
def test_a_node_holds_one_copy_of_what_loading_makes(here, on_cards, strategy, model, job, part_of_name):
    save_model(here, model)
    with on_pretend_cards() if on_cards else contextlib.nullcontext():
        weights = assert_like_one_process(here, job, {"strategy": strategy})
    copies = {name for name, weight in weights.items() if part_of_name in name and weight["bytes"] >= LARGE}
    assert len(copies) >= 8
    assert {name for name, weight in weights.items() if weight["file"]} == copies


@pytest.mark.parametrize("fsdp_version", [2, 1])
def test_a_quantised_model_that_no_card_holds_whole_waits_on_the_host(here, fsdp_version):
    save_model(here, DENSE)
    job = QLORA | {"double_quant": True, "mixed_precision": "bf16"}
    sharded = {"strategy": "fsdp", "fsdp_version": fsdp_version}
    roomy = make_plan(Job(**JOB | job | sharded | {"model": "model", "gpus": 2, "gpu_type": "h100"})).memory
    too_small = {"gpu_memory": roomy.context_bytes + roomy.phases["load"], "headroom": 0}
    with on_pretend_cards():
        weights = assert_like_one_process(here, job, sharded | too_small)
    assert {weight["on"] for weight in weights.values()} == {"cpu"}
    packed = [weight for name, weight in weights.items() if name.endswith("_proj.base_layer.weight")]
    assert packed
    assert all(weight["file"] for weight in packed)
