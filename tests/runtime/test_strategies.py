"""Each strategy really trains on two CPU ranks, holds its shard, matches one process, and saves."""

import os
import subprocess
import sys

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from ckptlaunch.libraries.versions import installed_has
from tests.support.commands import cli
from tests.support.launching import Run, launch_environment, logged_losses, torchrun_environment
from tests.support.paths import EXAMPLE, SCRIPTS, SUPPORT
from tests.support.tiny_model import TINY_PARAMETERS

TRAINING = (
    "--output_dir",
    "out",
    "--max_steps",
    "4",
    "--learning_rate",
    "1e-2",
    "--logging_steps",
    "1",
    "--save_strategy",
    "no",
)
HALF = TINY_PARAMETERS // 2


def full_job(tiny):
    return ("--model", tiny / "model", "--mode", "full", "--seq-len", 64, "--global-batch", 8)


@pytest.fixture(scope="module")
def reference(tiny, tmp_path_factory):
    """The example script in one plain Python process, with no ckptlaunch."""
    folder = tmp_path_factory.mktemp("reference")
    command = [
        sys.executable,
        EXAMPLE,
        "--model_name_or_path",
        tiny / "model",
        *TRAINING,
        "--per_device_train_batch_size",
        "8",
    ]
    subprocess.run(
        command,
        cwd=folder,
        check=True,
        capture_output=True,
        env=launch_environment() | {"CUDA_VISIBLE_DEVICES": ""},
    )
    return folder / "out"


def assert_same_weights(saved, expected):
    ours, theirs = (AutoModelForCausalLM.from_pretrained(folder).state_dict() for folder in (saved, expected))
    # Adam turns rounding noise in a near-zero gradient into a whole step, so single elements may differ.
    difference = torch.cat([(ours[name] - theirs[name]).flatten() for name in theirs])
    assert difference.abs().mean() < 1e-4


@pytest.mark.parametrize(
    ("strategy", "pins", "local_parameters"),
    [
        ("ddp", ("--offload", "activations", "--activation-checkpointing", "full"), TINY_PARAMETERS),
        ("fsdp", ("--offload", "activations", "--activation-checkpointing", 3), HALF),
        pytest.param(
            "zero2",
            ("--offload", "optimizer", "--activation-checkpointing", "none"),
            TINY_PARAMETERS,
            marks=pytest.mark.cold,
        ),
        ("zero3", ("--offload", "activations,optimizer,params", "--activation-checkpointing", "full"), HALF),
        pytest.param("zero1", (), TINY_PARAMETERS, marks=pytest.mark.slow),
        pytest.param("fsdp-grad-op", ("--sync-each-batch", "false"), HALF, marks=pytest.mark.slow),
        pytest.param("fsdp", ("--offload", "optimizer,params"), HALF, marks=pytest.mark.slow),
        pytest.param(
            "ddp",
            ("--ddp-bucket-view", "--reentrant", "--activation-checkpointing", "full"),
            TINY_PARAMETERS,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_two_ranks_match_one_process(tiny, reference, tmp_path, strategy, pins, local_parameters):
    run = Run(
        tmp_path,
        *full_job(tiny),
        "--gpus",
        2,
        "--micro-batch",
        2,
        "--strategy",
        strategy,
        *pins,
        EXAMPLE,
        *TRAINING,
    )
    assert run.each_rank("strategy") == [strategy] * 2
    assert run.each_rank("local_parameters") == [local_parameters] * 2
    assert (run.each_rank("micro_batch"), run.each_rank("grad_accum")) == ([2, 2], [2, 2])
    blocks = 4 if "full" in pins else 3 if 3 in pins else 0
    assert run.each_rank("checkpointed_blocks") == [blocks] * 2
    assert all((moved > 0) == ("activations" in str(pins)) for moved in run.each_rank("offloaded_bytes"))
    assert run.losses == pytest.approx(logged_losses(reference), abs=2e-3)
    assert run.losses[-1] < run.losses[0]
    assert_same_weights(tmp_path / "out", reference)
    assert "accelerate launch --config_file" in run.output


def test_fsdp1_shards_and_matches(tiny, reference, tmp_path):
    run = Run(
        tmp_path, *full_job(tiny), "--gpus", 2, "--strategy", "fsdp", "--fsdp-version", 1, EXAMPLE, *TRAINING
    )
    assert run.each_rank("local_parameters") == [HALF, HALF]
    assert_same_weights(tmp_path / "out", reference)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fsdp", "zero2"])
def test_one_rank_can_offload(tiny, reference, tmp_path, strategy):
    offload = "optimizer,params" if strategy == "fsdp" else "optimizer"
    run = Run(tmp_path, *full_job(tiny), "--strategy", strategy, "--offload", offload, EXAMPLE, *TRAINING)
    assert run.each_rank("strategy") == [strategy]
    assert run.losses == pytest.approx(logged_losses(reference), abs=2e-3)


def qlora_through_trl(tiny, folder, strategy, *, options=(), arguments=()):
    """Trains with TRL's own script twice: in one process, and on two ranks."""
    job = ("--mode", "qlora", "--lora-targets", "all-linear", *options)
    job += ("--understood", "from_pretrained")  # older TRL's script computes its arguments
    script = (
        "-m",
        "trl.scripts.sft",
        "--model_name_or_path",
        tiny / "model",
        "--dataset_name",
        tiny / "data",
    )
    script += (*arguments, "--max_length", 64, "--lora_dropout", 0, *TRAINING[:-1], "epoch")
    sharded = ("--gpus", 2, "--strategy", strategy)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(SUPPORT / "seeded_site"), prepend=os.pathsep)
        one = Run(folder / "one", *job, *script, "--per_device_train_batch_size", 8)
        two = Run(folder / "two", *job, *sharded, *script, "--per_device_train_batch_size", 4)
    return one, two


def test_qlora_is_sharded_under_fsdp2_through_trl(tiny, tmp_path):
    one, two = qlora_through_trl(tiny, tmp_path, "fsdp", arguments=("--dtype", "bfloat16"))
    adapters, unquantised, quantised = (
        4 * 16 * (128 + 96 + 96 + 128 + 3 * 192),
        2 * 256 * 64 + 9 * 64,
        4 * 36_864,
    )
    assert one.each_rank("local_parameters") == [adapters + unquantised + quantised // 2]  # two values a byte
    assert (
        two.each_rank("local_parameters") == [(adapters + unquantised + quantised // 4) // 2] * 2
    )  # four a bf16
    assert two.each_rank("checkpointed_blocks") == [0, 0]  # TRL's default is on, and the plan has room
    assert two.losses == pytest.approx(one.losses, abs=2e-2)
    assert two.losses[-1] < two.losses[0]
    assert "mode: full → qlora" in two.said
    adapted = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(tiny / "model"), tmp_path / "two" / "out"
    )
    assert all(weight.any() for name, weight in adapted.named_parameters() if "lora_B" in name)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fsdp", "zero2", "zero3"])
def test_mixed_precision_leaves_sharded_four_bit_weights_intact(tiny, tmp_path, strategy):
    """TRL loads in fp32 unless told otherwise, and the gathered weights are then cast to bf16."""
    storage = ("--bnb_4bit_quant_storage", "float32")
    one, two = qlora_through_trl(
        tiny, tmp_path, strategy, options=("--mixed-precision", "bf16"), arguments=storage
    )
    assert two.losses == pytest.approx(one.losses, abs=3e-2)


LOADS_FIRST = """\
import sys, torch, transformers

four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True)
torch.nn.modules.module.register_module_module_registration_hook(
    lambda *_: None if torch.distributed.is_initialized() else sys.exit("the rank has no device yet")
)
transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], quantization_config=four_bits)
transformers.TrainingArguments("out")
"""


@pytest.mark.slow
def test_a_rank_takes_its_own_device_before_it_loads_a_quantised_model(tiny, tmp_path):
    (tmp_path / "train.py").write_text(LOADS_FIRST)
    job = ("--model", tiny / "model", "--mode", "qlora", "--seq-len", 8, "--gpus", 2, "--strategy", "ddp")
    run = Run(tmp_path, *job, "train.py", tiny / "model")
    assert run.record["outcome"] == "ok"


@pytest.mark.parametrize("strategy", ["fsdp", pytest.param("zero3", marks=pytest.mark.slow)])
def test_a_moved_folder_trains_through_its_launch_script(tiny, reference, tmp_path, strategy):
    pins = (
        "--gpu-type",
        "a100-80gb",
        "--gpus",
        2,
        "--strategy",
        strategy,
        "--micro-batch",
        2,
        "--dtype",
        "fp32",
        "--mixed-precision",
        "no",
    )
    pins += ("--activation-checkpointing", 2, "--offload", "activations")
    assert cli("plan", *full_job(tiny), *pins, "--out", tmp_path / "written").exit_code == 0
    moved = (tmp_path / "written").rename(tmp_path / "moved elsewhere")
    command = [
        moved / "launch.sh",
        "-m",
        "ckptlaunch.runtime.cpu",
        SCRIPTS / "report_shards.py",
        EXAMPLE,
        "--model_name_or_path",
        tiny / "model",
        *TRAINING,
    ]
    done = subprocess.run(command, cwd=tmp_path, env=torchrun_environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    blocks = 2 if installed_has("checkpoint_every_n_layers") else 4
    assert [path.read_text() for path in sorted(tmp_path.glob("shard-*"))] == [
        f"{HALF} parameters, {blocks} checkpointed"
    ] * 2
    assert logged_losses(tmp_path / "out") == pytest.approx(logged_losses(reference), abs=2e-3)
    assert_same_weights(tmp_path / "out", reference)


@pytest.mark.slow
def test_replicas_that_the_overrides_ask_for_are_what_runs(tiny, reference, tmp_path):
    two_replicas = "{parallelism_config: {parallelism_config_dp_replicate_size: 2}}"
    run = Run(tmp_path, *full_job(tiny), "--gpus", 4, "--accelerate", two_replicas, EXAMPLE, *TRAINING)
    assert run.each_rank("strategy") == ["fsdp-hybrid"] * 4
    assert run.each_rank("local_parameters") == [HALF] * 4
    assert run.losses == pytest.approx(logged_losses(reference), abs=2e-3)
