"""Two launchers on loopback are two nodes."""

import pytest

from ckptlaunch.launch.nodes import find_node
from tests.support.commands import plan_json, refusal
from tests.support.launching import (
    DISTURBED,
    DYING,
    TRAINING,
    Launch,
    assert_trained_undisturbed,
    free_port,
    full_job,
    logged_losses,
    running_in,
    steps_taken,
)
from tests.support.paths import EXAMPLE, SCRIPTS
from tests.support.tiny_model import TINY_PARAMETERS
from tests.support.trained import run_in_one_process

slow = pytest.mark.slow


def two_nodes(folder, *arguments, second=(), variables=None):
    """Node 0 is told its place by flags, and node 1 by the variables of a Kubernetes training job."""
    port, variables = str(free_port()), variables or {}
    flags = ("--nodes", 2, "--node-rank", 0, "--main-address", "127.0.0.1", "--main-port", port)
    pod = {"PET_NNODES": "2", "PET_NODE_RANK": "1", "PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": port}
    return [
        Launch(folder, *flags, *arguments, variables=variables, name="node0"),
        Launch(folder, *second, *arguments, variables=variables | pod, name="node1"),
    ]


@pytest.mark.parametrize(
    ("strategy", "gpus"),
    [("zero3", 2), pytest.param("fsdp", 2, marks=slow), pytest.param("fsdp-hybrid", 4, marks=slow)],
)
def test_two_nodes_shard_and_train(tiny, tmp_path, strategy, gpus):
    nodes = two_nodes(
        tmp_path,
        *full_job(tiny),
        "--gpus",
        gpus,
        "--strategy",
        strategy,
        EXAMPLE,
        *TRAINING,
        "--save_strategy",
        "no",
    )
    for node in nodes:
        node.ends_with(0)
    ranks = nodes[0].record["ranks"]
    assert [(rank["strategy"], rank["local_parameters"]) for rank in ranks] == [
        (strategy, TINY_PARAMETERS // 2)
    ] * gpus
    assert_trained_undisturbed(tmp_path, tiny)
    assert running_in(tmp_path) == []


@slow
def test_out_of_memory_on_one_node_is_retried_on_both(tiny, tmp_path):
    job = (*full_job(tiny), "--gpus", 2, "--strategy", "ddp", "--micro-batch", 2, "--offload", "none")
    script = (DISTURBED, "--model_name_or_path", tiny / "model", *TRAINING, "--save_steps", 3)
    arguments = (*job, "--activation-checkpointing", "full", "--retries", 1, *script)
    for node in two_nodes(tmp_path, *arguments, variables={"OOM_AT": "4"}):
        assert "Rank 1 on node 1 exited" in node.ends_with(0).said
    assert steps_taken(tmp_path) == [1, 2, 3, 4, 5, 6]
    assert_trained_undisturbed(tmp_path, tiny)


def test_nodes_that_disagree_both_stop(tmp_path):
    for node in two_nodes(tmp_path, "--strategy", "ddp", *DYING, "survive", second=("--gpus", 4)):
        assert "gpus is 2 on node 0 and 4 on node 1" in node.ends_with(2).said
    assert running_in(tmp_path) == []


@slow
def test_a_rank_that_is_killed_is_named_on_every_node(tmp_path):
    for node in two_nodes(tmp_path, "--strategy", "ddp", *DYING, "oom_killer"):
        assert "Rank 1 on node 1 was killed by SIGKILL" in node.ends_with(137).said
    assert running_in(tmp_path) == []


@slow
def test_a_node_that_is_stopped_stops_the_other(tmp_path):
    main, other = two_nodes(tmp_path, "--strategy", "ddp", *DYING, "wait")
    other.wait_until(lambda: any(tmp_path.glob("waiting-*")))
    other.process.kill()
    assert "Node 1 left the run" in main.ends_with(1).said
    other.ends_with(-9)


@slow
def test_a_node_that_never_comes_is_named(tmp_path):
    place = ("--nodes", 2, "--node-rank", 0, "--main-address", "127.0.0.1", "--main-port", free_port())
    run = Launch(tmp_path, *place, "--join-timeout", 1, "--strategy", "ddp", *DYING, "survive").ends_with(2)
    assert "Node 1 did not join in 1 s" in run.said


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ({"NODE_RANK": "1", "MASTER_ADDR": "main"}, (1, "main", 29500)),
        (
            {"RANK": "2", "WORLD_SIZE": "3", "MASTER_ADDR": "job-master-0", "MASTER_PORT": "23456"},
            (2, "job-master-0", 23456),
        ),
        ({"JOB_COMPLETION_INDEX": "2", "MASTER_ADDR": "job-0"}, (2, "job-0", 29500)),
        (
            {
                "SLURM_JOB_ID": "41",
                "SLURM_STEP_ID": "0",
                "SLURM_NODEID": "1",
                "SLURM_JOB_NODELIST": "gpu[07-08],b1",
            },
            (1, "gpu07", 20041),
        ),
    ],
)
def test_a_scheduler_gives_the_place(monkeypatch, variables, place):
    for name, value in (variables | {"PATH": ""}).items():
        monkeypatch.setenv(name, value)
    node = find_node(3, None, None, None, 1)
    assert (node.rank, node.address, node.port) == place


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({}, "Give --node-rank and --main-address"),
        ({"NODE_RANK": "2", "MASTER_ADDR": "127.0.0.1"}, "numbered from 0"),
        ({"NODE_RANK": "one", "MASTER_ADDR": "127.0.0.1"}, "not a whole number"),
        ({"SLURM_JOB_ID": "4", "SLURM_NODEID": "0"}, "srun --ntasks-per-node=1"),
        ({"SLURM_JOB_ID": "4", "SLURM_LOCALID": "1"}, "several tasks"),
    ],
)
def test_a_place_that_would_hang_is_refused(here, monkeypatch, variables, words):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    job = ("--model", "135m", "--mode", "lora", "--seq-len", 64, "--gpu-type", "cpu", "--nodes", 2)
    assert words in refusal("run", *job, *DYING)
    assert list(here.iterdir()) == []


def test_an_allocation_gives_the_nodes_and_gpus(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "3")
    monkeypatch.setenv("SLURM_GPUS_PER_NODE", "h100:4")
    job = plan_json("--model", "8b", "--gpu-type", "h100-80gb")["job"]
    assert (job["nodes"], job["gpus"]) == (3, 12)
    assert plan_json("--model", "8b", "--gpus", 1)["job"]["nodes"] == 1


@slow
@pytest.mark.usefixtures("habits_variables")
def test_both_nodes_take_up_the_same_new_plan(tiny, tmp_path):
    job = ("--model", tiny / "model", "--mode", "full", "--seq-len", 8, "--gpus", 2, "--gpu-memory", "16MiB")
    for node in two_nodes(tmp_path, *job, SCRIPTS / "surprising.py", variables={"SURPRISE": "long sample"}):
        assert "Planned again" in node.ends_with(0).said
    assert (node.record["job"]["seq_len"], node.record["job"]["global_batch"]) == (256, 16)


PREFERENCES = """
import json, os, sys
from pathlib import Path
from datasets import Dataset
from trl import DPOConfig, DPOTrainer
from ckptlaunch.runtime.observe import local_parameters
words = "the keeper lit lamp and slept at night".split()
pairs = [{"prompt": "the ", "chosen": word, "rejected": words[number - 1]} for number, word in enumerate(words)]
arguments = DPOConfig(
    "out", max_steps=3, logging_steps=1, learning_rate=1e-2, adam_epsilon=1e-2, bf16=False, max_length=64,
    per_device_train_batch_size=8 // int(os.environ.get("WORLD_SIZE", 1)),
)
trainer = DPOTrainer(sys.argv[1], args=arguments, train_dataset=Dataset.from_list(pairs))
trainer.train()
trainer.save_state()
Path(f"reference-{arguments.process_index}.json").write_text(json.dumps(local_parameters(trainer.ref_model)))
"""


@slow
def test_hybrid_sharding_keeps_a_copy_of_the_reference_model_on_each_node(tiny, tmp_path):
    script = tmp_path / "train.py"
    script.write_text(PREFERENCES)
    run_in_one_process(tmp_path / "plain", script, tiny / "model")
    options = (*full_job(tiny), "--gpus", 4, "--strategy", "fsdp-hybrid")
    for node in two_nodes(tmp_path, *options, script, tiny / "model"):
        node.ends_with(0)
    held = [int(path.read_text()) for path in tmp_path.glob("reference-*.json")]
    assert held == [TINY_PARAMETERS // 2] * 4
    assert logged_losses(tmp_path / "out") == pytest.approx(
        logged_losses(tmp_path / "plain" / "out"), abs=1e-4
    )
