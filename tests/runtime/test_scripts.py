"""Unmodified scripts of each kind obey the plan, and a run stops when it cannot."""

import json

import pytest
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.support.launching import Run
from tests.support.paths import SCRIPTS
from tests.support.tiny_model import TINY_PARAMETERS

HARD_CODED, LOOP = SCRIPTS / "hard_coded.py", SCRIPTS / "loop.py"


@pytest.fixture
def described(tiny, monkeypatch):
    monkeypatch.setenv("TINY_MODEL", str(tiny / "model"))
    return ("--model", tiny / "model", "--seq-len", 64)


@pytest.mark.parametrize(
    ("mode", "strategy"),
    [
        ("qlora", "fsdp"),
        pytest.param("lora", "ddp", marks=pytest.mark.slow),
        pytest.param("lora", "zero3", marks=pytest.mark.slow),
    ],
)
def test_a_hard_coded_script_gets_adapters_and_keeps_its_global_batch(
    tiny, described, tmp_path, mode, strategy
):
    run = Run(
        tmp_path,
        *described,
        "--mode",
        mode,
        "--gpus",
        2,
        "--strategy",
        strategy,
        "--micro-batch",
        1,
        HARD_CODED,
    )
    assert (run.each_rank("micro_batch"), run.each_rank("grad_accum")) == (
        [1, 1],
        [4, 4],
    )  # the script's 2 × 2
    assert run.each_rank("checkpointed_blocks") == [0, 0]  # the script's own is off: the plan has room
    assert "adding LoRA of rank 16" in run.said
    assert "lora_targets is" not in run.said
    assert ("loading the weights as nf4" in run.said) == (mode == "qlora")
    assert run.losses[-1] < run.losses[0]
    adapted = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(tiny / "model"), tmp_path / "out"
    )
    assert all(weight.any() for name, weight in adapted.named_parameters() if "lora_B" in name)


def test_a_rank_stops_before_step_one_when_the_real_model_does_not_fit(described, tmp_path):
    sizes = dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size", "num_attention_heads"), 8)
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "llama", "num_hidden_layers": 1, **sizes})
    )
    job = ("--model", tmp_path / "config.json", "--seq-len", 64, "--mode", "full", "--gpu-memory", "2MiB")
    run = Run(tmp_path, *job, "--offload", "none", HARD_CODED, exit_code=1)
    assert f"the model has {TINY_PARAMETERS:,} parameters" in run.said
    assert "does not fit" in run.said
    assert "No other plan fits either. One of these would: --offload" in run.said
    assert not (tmp_path / "out" / "trainer_state.json").exists()


@pytest.mark.slow
def test_a_job_file_that_the_running_script_contradicts_stops_the_run(described, tmp_path):
    (tmp_path / "ckptlaunch.yaml").write_text("mode: full\nglobal_batch: 16\n")
    run = Run(tmp_path, *described, HARD_CODED, exit_code=2)
    assert "The job file says global_batch: 16, but the script sets 4" in run.said


@pytest.fixture(scope="module")
def loop_alone(tiny, tmp_path_factory):
    job = ("--model", tiny / "model", "--seq-len", 16, "--mode", "full")
    return Run(tmp_path_factory.mktemp("loop"), *job, LOOP, "--batch_size", 8)


def test_a_longer_batch_than_described_draws_a_warning(loop_alone):
    assert "seq_len is 32, not 16" in loop_alone.said
    assert "Your loop must set: a batch of 8" in loop_alone.said
    assert loop_alone.each_rank("strategy") == ["single"]
    assert loop_alone.each_rank("checkpointed_blocks") == [0]


@pytest.mark.parametrize("strategy", ["fsdp", pytest.param("zero2", marks=pytest.mark.slow)])
def test_a_hand_written_loop_is_sharded_and_checkpointed(described, loop_alone, tmp_path, strategy):
    pins = ("--gpus", 2, "--strategy", strategy, "--activation-checkpointing", 2, "--offload", "activations")
    run = Run(tmp_path, *described, "--mode", "full", *pins, LOOP)
    assert run.each_rank("strategy") == [strategy] * 2
    assert run.each_rank("micro_batch") == [4, 4]
    assert run.each_rank("checkpointed_blocks") == [2, 2]
    assert min(run.each_rank("offloaded_bytes")) > 0
    assert run.losses == pytest.approx(loop_alone.losses, abs=2e-3)


def test_a_teacher_runs_once_a_step_without_gradients_or_checkpointing(tiny, described, tmp_path):
    job = (*described[:2], "--mode", "full", "--teacher", tiny / "model", "--gpus", 2, "--strategy", "ddp")
    run = Run(tmp_path, *job, SCRIPTS / "distil.py")
    assert run.each_rank("checkpointed_blocks") == [0, 0]  # TRL's default is on, and the plan has room
    for rank in range(2):
        assert json.loads((tmp_path / f"teacher-{rank}.json").read_text()) == {
            "calls": [{"grad": False, "checkpointed": False}] * 3,
            "gradients": False,
            "data_parallel": False,
            "own_device": True,
        }


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["dpo", "reward"])
def test_trl_trainers_of_pairs_with_offload(tiny, tmp_path, trainer):
    (tmp_path / "pairs").mkdir()
    pair = {"prompt": "The lamp was ", "chosen": "lit at dusk", "rejected": "put out"}
    (tmp_path / "pairs" / "train.jsonl").write_text((json.dumps(pair) + "\n") * 16)
    script = (
        "-m",
        f"trl.scripts.{trainer}",
        "--model_name_or_path",
        tiny / "model",
        "--dataset_name",
        "pairs",
        "--output_dir",
        "out",
    )
    script += (
        "--max_steps",
        3,
        "--logging_steps",
        1,
        "--learning_rate",
        1e-3,
        "--per_device_train_batch_size",
        2,
        "--max_length",
        32,
    )
    run = Run(
        tmp_path,
        "--gpus",
        2,
        "--strategy",
        "ddp",
        "--activation-checkpointing",
        "full",
        "--offload",
        "activations",
        *script,
    )
    assert run.each_rank("micro_batch") == [2, 2] or trainer == "dpo"
    assert min(run.each_rank("offloaded_bytes")) > 0
    assert run.losses[-1] < run.losses[0]


ADAPTS_ELSEWHERE = """\
import transformers
from peft import LoraConfig, get_peft_model

load = transformers.AutoModelForCausalLM.from_pretrained
config = LoraConfig(r=4, target_modules=["q_proj", "v_proj"])
transformers.AutoModelForCausalLM.from_pretrained = lambda *a, **k: get_peft_model(load(*a, **k), config)
"""


@pytest.mark.slow
def test_adapters_from_an_imported_module_are_not_added_twice(tiny, described, tmp_path):
    (tmp_path / "modelling.py").write_text(ADAPTS_ELSEWHERE)
    source = HARD_CODED.read_text().replace("Path(__file__)", f"Path({str(HARD_CODED)!r})")
    (tmp_path / "train.py").write_text(f"import modelling\n{source}")
    Run(tmp_path, *described, "--mode", "lora", "train.py")
    saved = load_file(tmp_path / "out" / "adapter_model.safetensors")
    assert sorted(saved) == [
        f"base_model.model.model.layers.{layer}.self_attn.{name}.lora_{half}.weight"
        for layer in range(4)
        for name in ("q_proj", "v_proj")
        for half in "AB"
    ]
    config = json.loads((tmp_path / "out" / "adapter_config.json").read_text())
    assert (config["r"], config["base_model_name_or_path"]) == (4, str(tiny / "model"))
