"""On the pretend CUDA device, with no CPU adapter, `run` trains, saves and resumes as one plain process trains."""

import json
from functools import cache
from itertools import combinations, product

import pytest
import torch

from ckptlaunch.job.strategies import STRATEGIES
from ckptlaunch.runtime.checkpoint_files import stamp
from tests.support.launching import Launch, Run, logged_losses, on_pretend_cards
from tests.support.paths import SCRIPTS
from tests.support.trained import Trained, run_in_one_process

MODES = ("full", "lora", "qlora")
# Every pair of a strategy, a mode and an offload that can go together is in some cell.
COVER = [
    ("single", "full", "none"),
    ("single", "lora", "activations"),
    ("single", "qlora", "none"),
    ("ddp", "full", "activations"),
    ("ddp", "lora", "none"),
    ("ddp", "qlora", "activations"),
    ("fsdp", "full", "activations,optimizer,params"),
    ("fsdp", "lora", "none"),
    ("fsdp", "lora", "optimizer,params"),
    ("fsdp", "qlora", "optimizer,params"),
    ("fsdp", "qlora", "activations"),
    ("zero2", "full", "optimizer"),
    ("zero2", "full", "none"),
    ("zero2", "lora", "activations"),
    ("zero2", "qlora", "optimizer"),
    ("zero3", "full", "optimizer,params"),
    ("zero3", "full", "none"),
    ("zero3", "lora", "optimizer"),
    ("zero3", "lora", "activations,optimizer,params"),
    ("zero3", "qlora", "activations"),
    ("zero3", "qlora", "activations,optimizer,params"),
]
QUICK_CELL = ("fsdp", "qlora", "activations")
IN_FP16 = [
    ("ddp", "full", "none"),
    ("fsdp", "full", "optimizer,params"),
    ("fsdp", "qlora", "none"),
    ("zero3", "lora", "none"),
]
UNMIXED = [("zero2", "full", "none"), ("fsdp", "lora", "none")]
UNDER_FSDP1 = [("full", "none"), ("lora", "optimizer,params"), ("qlora", "none")]
CARD_FOR = {"bf16": "h100", "fp16": "t4", "no": "h100"}
# How far the weights may end from one process's, as a share of how far they moved.
ALLOWED_DISTANCE = {"bf16": 0.05, "fp16": 0.01, "no": 1e-4}


def script(tiny, precision):
    """Six steps over two epochs. The large epsilon keeps Adam from turning rounding noise into whole steps."""
    switch = [] if precision == "no" else [f"--{precision}"]
    return [
        *(SCRIPTS / "any_mode.py", "--model_name_or_path", tiny / "model", "--output_dir", "out"),
        *("--max_steps", "6", "--save_steps", "3", "--logging_steps", "1", *switch),
        *("--learning_rate", "1e-2", "--adam_epsilon", "1e-2"),
    ]


def run_plainly(folder, *command, card="h100", variables=None):
    """Runs a script in one Python process on one card, without ckptlaunch."""
    with on_pretend_cards(1, card):
        run_in_one_process(folder, *command, variables={"USE_HUB_KERNELS": "0"} | (variables or {}))


@cache
def one_plain_process(tiny, mode, precision):
    folder = tiny / f"plain-{mode}-{precision}"
    command = [*script(tiny, precision), "--per_device_train_batch_size", 8]
    run_plainly(folder, *command, card=CARD_FOR[precision], variables={"MODE": mode})
    return Trained(folder, tiny / "model")


def train_in_two_launches(tiny, folder, strategy, mode, offload, precision, pins=(), between=lambda: None):
    cards = 1 if strategy == "single" else 2
    options = ["--model", tiny / "model", "--mode", mode, "--seq-len", 64, "--global-batch", 8, *pins]
    options += ["--strategy", strategy, "--offload", offload, "--micro-batch", 2]
    variables = {"MODE": mode}
    with on_pretend_cards(cards, CARD_FOR[precision]):
        failing = variables | {"FAIL_AFTER": "3"}
        first = Launch(folder, *options, *script(tiny, precision), variables=failing, name="first").ends_with(
            1
        )
        assert "a planted failure" in first.said, first.terminal.read_text()[-6000:]
        between()
        return Launch(folder, *options, "--resume", *script(tiny, precision), variables=variables).ends_with(
            0
        )


def assert_matches_one_process(tiny, folder, mode, precision):
    ours, reference = Trained(folder, tiny / "model"), one_plain_process(tiny, mode, precision)
    assert ours.distance_from(reference) < ALLOWED_DISTANCE[precision], "the weights differ"
    assert ours.losses == pytest.approx(reference.losses, abs=3e-3)
    assert ours.gradient_norms == pytest.approx(reference.gradient_norms, rel=1e-2)


def cells(rows, precision):
    quick = (*QUICK_CELL, "bf16")
    rows = [(*row, precision) for row in rows]
    return [pytest.param(*row, marks=() if row == quick else pytest.mark.slow) for row in rows]


def pairs_in(strategy, mode, offload):
    return {pair for part in offload.split(",") for pair in combinations((strategy, mode, part), 2)}


def test_the_cover_holds_every_pair():
    possible = set()
    for strategy, mode in product(("single", "ddp", "fsdp", "zero2", "zero3"), MODES):
        of_state = [",".join(offload.names) for offload in STRATEGIES[strategy].state_offloads]
        for offload in ("none", "activations", *of_state):
            possible |= pairs_in(strategy, mode, offload)
    assert {pair for row in COVER for pair in pairs_in(*row)} == possible


@pytest.mark.parametrize(
    ("strategy", "mode", "offload", "precision"),
    [*cells(COVER, "bf16"), *cells(IN_FP16, "fp16"), *cells(UNMIXED, "no")],
)
def test_a_resumed_run_matches_one_process(tiny, tmp_path, strategy, mode, offload, precision):
    run = train_in_two_launches(tiny, tmp_path, strategy, mode, offload, precision)
    for rank in run.record["ranks"]:
        assert (rank["device"], rank["strategy"], rank["mixed_precision"]) == ("cuda", strategy, precision)
        assert (rank["offloaded_bytes"] > 0) == ("activations" in offload)
        assert rank["steps"] == 3
    assert_matches_one_process(tiny, tmp_path, mode, precision)


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "offload"), UNDER_FSDP1)
def test_a_run_resumed_under_fsdp1_matches_one_process(tiny, tmp_path, mode, offload):
    train_in_two_launches(tiny, tmp_path, "fsdp", mode, offload, "bf16", pins=("--fsdp-version", 1))
    assert_matches_one_process(tiny, tmp_path, mode, "bf16")


@pytest.mark.slow
def test_the_comparison_notices_a_resume_that_lost_the_optimizers_momentum(tiny, tmp_path):
    def forget_momentum():
        path = tmp_path / "out" / "checkpoint-3" / "optimizer.pt"
        saved = torch.load(path, map_location="cpu")
        for state in saved["state"].values():
            state["exp_avg"].zero_()
        torch.save(saved, path)
        stamp(path.parent, json.loads((tmp_path / "run" / "checkpoints.json").read_text())["1"]["run"])

    train_in_two_launches(tiny, tmp_path, "ddp", "full", "none", "bf16", between=forget_momentum)
    with pytest.raises(AssertionError, match="the weights differ"):
        assert_matches_one_process(tiny, tmp_path, "full", "bf16")


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fsdp", "zero3"])
def test_sharded_qlora_matches_one_process_under_trls_defaults(tiny, tmp_path, strategy):
    """TRL loads in fp32 and computes in bf16, so sharding casts whatever it takes for an fp32 weight."""
    command = [
        "-m",
        "trl.scripts.sft",
        "--model_name_or_path",
        tiny / "model",
        "--dataset_name",
        tiny / "data",
    ]
    command += [
        "--use_peft",
        "--load_in_4bit",
        "--lora_dropout",
        0,
        "--max_length",
        64,
        "--output_dir",
        "out",
    ]
    command += ["--max_steps", 4, "--learning_rate", "1e-2", "--adam_epsilon", "1e-2", "--logging_steps", 1]
    run_plainly(tmp_path / "plain", *command, "--per_device_train_batch_size", 8)
    with on_pretend_cards():
        run = Run(tmp_path / "sharded", "--strategy", strategy, *command, "--per_device_train_batch_size", 4)
    assert run.each_rank("mixed_precision") == ["bf16", "bf16"]
    assert run.losses == pytest.approx(logged_losses(tmp_path / "plain" / "out"), abs=1e-2)


@pytest.mark.slow
def test_a_sharded_loop_matches_one_process(tiny, tmp_path):
    command = [SCRIPTS / "loop.py", "--model_name_or_path", tiny / "model"]
    run_plainly(tmp_path / "plain", *command, "--batch_size", 8)
    with on_pretend_cards():
        run = Run(tmp_path / "sharded", "--strategy", "fsdp", "--mixed-precision", "no", *command)
    assert run.each_rank("device") == ["cuda", "cuda"]
    assert run.losses == pytest.approx(logged_losses(tmp_path / "plain" / "out"), abs=1e-4)
