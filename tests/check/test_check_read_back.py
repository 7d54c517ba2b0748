"""What ckptlaunch renders passes `check`, and reads back to the same estimate."""

import random
from pathlib import Path

import pytest

from ckptlaunch import Job, make_plan, render_files
from ckptlaunch.job import InputError
from ckptlaunch.job.strategies import STRATEGIES
from ckptlaunch.launch.folder import write_folder
from ckptlaunch.planning.rules.obstacles import obstacle
from tests.check.check_cases import inline, report

pytestmark = pytest.mark.usefixtures("here")
CHOICES = {
    "model": ("llama-3.2-1b", "qwen2.5-0.5b", "llama-3.1-8b", "3b", "gpt2-xl", "qwen3-30b-a3b"),
    "mode": ("full", "lora", "qlora"),
    "gpus": (1, 2, 8, 16),
    "gpu_type": ("t4", "rtx-3090", "rtx-4090", "a100-80gb"),
    "seq_len": (512, 4096),
    "trainer": ("transformers", "trl", "custom"),
    "strategy": (None, *STRATEGIES),
    "fsdp_version": (None, 1),
    "micro_batch": (1, 2),
    "activation_checkpointing": (None, None, "full", 5),
    "offload": (None, (), ("activations",), ("optimizer",), ("optimizer", "params")),
    "task": (None, None, "dpo"),
    "optimizer": (None, None, "paged_adamw_8bit"),
    "versions": (None, None, {"transformers": "5.10.1"}),
}


def sweep(size, seed, **fixed):
    """Plans that fit and can work. Any other plan's faults are real, and `check` reports them."""
    draw, found = random.Random(seed), 0
    while found < size:
        try:
            plan = make_plan(Job(**{key: draw.choice(values) for key, values in CHOICES.items()} | fixed))
        except InputError:
            continue
        if plan.fits and not obstacle(plan.spec, plan.shape):
            found += 1
            yield plan


def assert_reads_back(plan, *arguments):
    answer = report(*arguments)
    assert [found for found in answer["findings"] if found["severity"] != "note"] == [], plan.job
    assert answer["plan"]["memory"] == plan.to_dict()["memory"], plan.job


def test_a_rendered_folder_however_it_is_named():
    strategies = set()
    for number, plan in enumerate(sweep(36, seed=0)):
        folder, files = Path(str(number)), render_files(plan)
        write_folder(folder, files)
        configs = [name for name in files if name not in ("plan.json", "launch.sh")]
        names = (["."], files, configs, ["plan.json"])[number % 4]
        assert_reads_back(plan, *(folder / name for name in names))
        strategies.add(plan.job.strategy)
    assert strategies == set(STRATEGIES)


def test_the_library_files_alone_hold_the_estimate_of_a_trl_job():
    """With no plan.json or launch.sh in reach, everything comes from the libraries' own keys."""
    stock = {"trainer": "trl", "task": "sft", "gpus": 4, "gpu_type": "a100-80gb", "versions": None}
    stock["offload_overlap"] = False  # which only `run` applies
    for number, plan in enumerate(
        sweep(14, seed=1, activation_checkpointing="full", model="llama-3.2-1b", **stock)
    ):
        configs = {
            name: text for name, text in render_files(plan).items() if name not in ("plan.json", "launch.sh")
        }
        write_folder(Path(str(number)), configs)
        assert_reads_back(plan, number, "--model", plan.job.model, "--gpu-type", "a100-80gb")


def test_an_edit_to_a_rendered_file_is_seen():
    plan = make_plan(Job(model="llama-3.2-1b", gpus=2, strategy="fsdp", micro_batch=1, gpu_type="l4"))
    for name, old, new in (
        ("training_args.yaml", "batch_size: 1", "batch_size: 64"),
        ("launch.sh", "batch_size 1", "batch_size 64"),
    ):
        write_folder(Path("out"), render_files(plan), overwrite=True)
        path = Path("out", name)
        path.write_text(path.read_text().replace(old, new))
        answer = report("out")
        assert (answer["plan"]["job"]["micro_batch"], answer["plan"]["fits"]) == (64, False)


def test_the_files_of_a_ring_with_sharded_checkpoints_are_counted_as_they_were_planned():
    job = {"model": "llama-3.2-1b", "trainer": "trl", "gpus": 4, "gpu_type": "l4", "seq_len": "16k"}
    pins = {"activation_checkpointing": "full", "context_parallel": 4, "checkpoint_format": "sharded"}
    plan = make_plan(Job(**job, **pins, offload=(), mlp_tiles=8))  # so that attention is the peak
    write_folder(Path("out"), render_files(plan))
    assert_reads_back(plan, "out")
    config = Path("out", "accelerate.yaml")
    config.write_text(config.read_text().replace("alltoall", "allgather"))
    gathering = report("out")["plan"]
    assert (gathering["verdict"], gathering["job"]["context_parallel"]) == ("fits", 4)
    assert gathering["memory"]["phases"]["backward"] > plan.memory.phases["backward"]


def test_deepspeed_options_in_an_accelerate_config_are_understood():
    Path("accelerate.yaml").write_text(inline("zero_stage: 3", "gradient_clipping: 1.0"))
    assert report("accelerate.yaml", "--model", "1b")["plan"]["not_understood"] == []
