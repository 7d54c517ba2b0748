"""A sharded hand-written loop saves what one process would, or is stopped with the cause."""

from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from tests.support.launching import Run
from tests.support.paths import SCRIPTS
from tests.support.tiny_model import TINY_PARAMETERS

FSDP1 = ("--strategy", "fsdp", "--fsdp-version", 1)
OFFLOAD = ("--offload", "optimizer,params")
slow = pytest.mark.slow


def run_loop(folder, tiny, mode, *options, script=SCRIPTS / "saving_loop.py", exit_code=0):
    job = ("--model", tiny / "model", "--mode", mode, "--seq-len", 16, "--global-batch", 8)
    if mode == "lora":
        job += ("--lora-dropout", 0)
    return Run(folder, *job, *options, script, tiny / "model", exit_code=exit_code)


def saved_in(folder):
    files = {path: load_file(path) for path in folder.rglob("*.safetensors")}
    files |= {path: torch.load(path) for path in folder.rglob("*.pt")}
    return {str(path.relative_to(folder)): weights for path, weights in files.items()}


@cache
def saved_by_one_process(tiny, mode):
    return saved_in(run_loop(tiny / f"saving-loop-{mode}", tiny, mode).folder / "out")


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("full", ("--strategy", "fsdp")),
        ("full", ("--strategy", "zero3")),
        pytest.param("full", FSDP1, marks=slow),
        pytest.param("full", ("--strategy", "fsdp-grad-op", *OFFLOAD), marks=slow),
        pytest.param("lora", ("--strategy", "fsdp", *OFFLOAD), marks=slow),
        pytest.param("lora", ("--strategy", "zero3", *OFFLOAD), marks=slow),
        pytest.param("lora", FSDP1, marks=slow),
    ],
    ids=str,
)
def test_every_way_of_saving_gives_the_weights_of_one_process(tiny, tmp_path, mode, options):
    run = run_loop(tmp_path, tiny, mode, "--gpus", 2, *options)
    assert max(run.each_rank("local_parameters")) < TINY_PARAMETERS
    ours, theirs = saved_in(tmp_path / "out"), saved_by_one_process(tiny, mode)
    assert len(theirs) == 22
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)


def loop_with(folder, *replacements):
    text = (SCRIPTS / "saving_loop.py").read_text()
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new)
    (folder / "train.py").write_text(text)
    return folder / "train.py"


def hidden(code):
    """Code that reading the script cannot see."""
    return f"exec({code!r})"


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("if accelerator.is_main_process: model(batch)", "rank 0 runs the model while rank 1 has finished"),
        pytest.param("torch.save(dict(model.named_parameters()), 'x.pt')", "one rank's pieces", marks=slow),
    ],
)
def test_a_loop_that_cannot_go_on_leaves_its_weights_behind(tiny, tmp_path, code, said):
    script = loop_with(tmp_path, ('save_on_every_rank(Path("out/end"))', hidden(code) + "\nsys.exit()"))
    earlier = tmp_path / "run" / "rescued_weights.pt"
    earlier.parent.mkdir()
    earlier.write_text("of an earlier run")
    run = run_loop(tmp_path, tiny, "full", "--gpus", 2, "--strategy", "fsdp", script=script, exit_code=2)
    assert said in run.said
    assert earlier.read_text() == "of an earlier run"
    rescued = torch.load(earlier.with_name("rescued_weights_2.pt"))
    torch.testing.assert_close(rescued, saved_by_one_process(tiny, "full")["end/torch.pt"], atol=1e-5, rtol=0)


CLIP = "accelerator.clip_grad_norm_(model.parameters(), 0.5)"
BACKWARD = "accelerator.backward(model(input_ids=batch, labels=batch).loss)"


@slow
@pytest.mark.parametrize(
    ("options", "change", "said"),
    [
        (("--strategy", "zero2"), (CLIP, hidden(CLIP)), "clips to 0.5, while DeepSpeed's"),
        (("--strategy", "zero2"), (CLIP, hidden(BACKWARD)), "accumulates gradients by hand"),
        (FSDP1, (CLIP, hidden(CLIP.replace("accelerator", "torch.nn.utils"))), "one rank's shards"),
        (
            ("--strategy", "fsdp"),
            ("loader = torch", hidden("second = torch.optim.SGD(model.parameters())") + "\nloader = torch"),
            "prepares the model without its optimizer",
        ),
    ],
)
def test_the_ranks_stop_a_loop_that_sharding_would_change(tiny, tmp_path, options, change, said):
    script = loop_with(tmp_path, change)
    run = run_loop(tmp_path, tiny, "full", "--gpus", 2, *options, script=script, exit_code=2)
    assert said in run.said
    assert not any(run.each_rank("steps"))


# Enough for FSDP1's offload to get through one step on CPU ranks.
SYNCS_EACH_PASS = """\
torch.Tensor.pin_memory = lambda tensor: tensor
torch.cpu.Stream.synchronize = lambda _: None
from accelerate.utils import GradientAccumulationPlugin
accelerator = Accelerator(gradient_accumulation_plugin=GradientAccumulationPlugin(1, sync_each_batch=True))
"""


@slow
def test_fsdp1_with_offload_does_not_sync_twice_in_a_step(tiny, tmp_path):
    says = 'print("syncs: " + str(accelerator.gradient_state.plugin_kwargs["sync_each_batch"]))\n'
    script = loop_with(
        tmp_path,
        ("accelerator = Accelerator()\n", SYNCS_EACH_PASS),
        ("unwrapped = ", f"{says}unwrapped = "),
        (CLIP, hidden(BACKWARD)),
    )
    offloaded = ("--gpus", 2, *FSDP1, "--offload", "optimizer,params")
    run = run_loop(tmp_path, tiny, "full", *offloaded, script=script, exit_code=2)
    assert "syncs: False" in run.said
    assert "accumulates gradients by hand, which offload overwrites" in run.said


@slow
@pytest.mark.parametrize("strategy", ["fsdp", "zero3"])
def test_a_trainer_script_may_save_its_model_by_hand(tiny, tmp_path, strategy):
    by_hand = (
        'trainer.model.save_pretrained("every-rank")\n'
        "if trainer.is_world_process_zero():\n"
        '    trainer.model.save_pretrained("main-rank")\n'
        '    trainer.save_model("trainers-on-main-rank")\n'
    )
    (tmp_path / "train.py").write_text((SCRIPTS / "saves_model.py").read_text() + by_hand)
    job = ("--model", tiny / "model", "--mode", "full", "--seq-len", 8, "--gpus", 2, "--strategy", strategy)
    Run(tmp_path, *job, "train.py", tiny / "model")
    saved = saved_in(tmp_path)
    by_the_trainer = saved.pop("out/model.safetensors")
    assert sum(weight.numel() for weight in by_the_trainer.values()) == TINY_PARAMETERS
    torch.testing.assert_close(list(saved.values()), [by_the_trainer] * 3)
