"""A command after `plan` or `run`: its launcher's flags and config files are pins."""

import json
import shlex

import pytest

from ckptlaunch.commands import command_configs
from ckptlaunch.commands.training_command import default_accelerate_config
from tests.support.commands import cli, plan_json, refusal

ARGUMENTS = "--model_name_or_path Qwen/Qwen3-8B --use_peft --max_length 256 --per_device_train_batch_size 2"
TRAIN = f"train.py {ARGUMENTS}"
FSDP = "accelerate launch --config_file configs/fsdp.yaml"
ZERO3 = f"deepspeed --num_gpus 4 {TRAIN} --deepspeed configs/zero3.json"
LOOP = """
from accelerate import Accelerator
accelerator = Accelerator()
model = AutoModelForCausalLM.from_pretrained("m")
accelerator.backward(loss)
"""
LOOP_JOB = "--model Qwen/Qwen3-8B --mode lora --seq-len 256"


def planned(line):
    return plan_json(*shlex.split(line))


def pins(plan):
    return {key: plan["job"][key] for key, source in plan["sources"].items() if source == "command"}


def dry_run(line):
    result = cli("run", "--dry-run", "--gpu-type", "h100-80gb", "--out", "run", *shlex.split(line))
    assert result.exit_code == 0, result.output
    return " ".join(result.stdout.split())


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (f"python {TRAIN}", {}),
        (
            f"python3.12 -uB -W ignore -m train {ARGUMENTS}",
            {"env": {"PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": "1", "PYTHONWARNINGS": "ignore"}},
        ),
        (f"env CUDA_VISIBLE_DEVICES=2,3 {TRAIN}", {"gpus": 2, "env": {"CUDA_VISIBLE_DEVICES": "2,3"}}),
        (f"torchrun {TRAIN}", {"gpus": 1}),
        (f"torchrun --nnodes 2 --nproc-per-node=4 {TRAIN}", {"gpus": 8, "nodes": 2}),
        (f"-m torch.distributed.run --nproc_per_node 2 {TRAIN}", {"gpus": 2}),
        (f"accelerate launch --multi_gpu --num_processes 2 {TRAIN}", {"gpus": 2, "strategy": "ddp"}),
        (f"accelerate launch --gpu_ids 1,2,3 {TRAIN}", {"gpus": 3, "env": {"CUDA_VISIBLE_DEVICES": "1,2,3"}}),
        (f"accelerate launch --cpu {TRAIN}", {"gpu_type": "cpu"}),
        (f"accelerate launch --dynamo_backend inductor {TRAIN}", {"compile": True}),
        (f"deepspeed --num_nodes 2 --num_gpus 8 {TRAIN}", {"gpus": 16, "nodes": 2}),
        (f"deepspeed -i a:0,1@b:2,3 {TRAIN}", {"gpus": 4, "nodes": 2}),
        (f"trl sft {ARGUMENTS} --nproc_per_node 4", {"gpus": 4}),
        (
            f"trl sft --accelerate_config single_gpu {ARGUMENTS}",
            {"gpus": 1, "strategy": "single", "mixed_precision": "bf16"},
        ),
    ],
)
def test_what_a_command_pins(line, expected, project):
    plan = planned(line)
    assert pins(plan) == expected
    assert (plan["not_understood"], plan["job"]["global_batch"]) == ([], 2 * plan["job"]["gpus"])


def test_a_flag_of_the_launcher_wins_over_its_file(project):
    job = planned(f"{FSDP} --num_processes 2 --fsdp_reshard_after_forward false {TRAIN}")["job"]
    assert (job["gpus"], job["strategy"], job["fsdp_version"]) == (2, "fsdp-grad-op", 2)


def test_our_own_flags_win_over_the_command(project):
    plan = planned(f"--gpus 2 --strategy ddp {ZERO3}")
    assert [plan["job"][key] for key in ("gpus", "strategy", "offload", "deepspeed")] == [2, "ddp", [], {}]
    assert any("A flag overrules the command's zero3" in line for line in plan["reasons"])
    config = planned(f"--offload none --deepspeed '{{steps_per_print: 5}}' {ZERO3}")["job"]["deepspeed"]
    assert (config["steps_per_print"], config["scheduler"]["type"]) == (5, "WarmupLR")


def test_the_plan_says_what_it_would_choose_without_the_pins(project):
    free = planned(f"--gpus 4 {TRAIN}")["job"]
    (note,) = [line for line in planned(ZERO3)["reasons"] if line.startswith("The command pins")]
    assert "gpus 4, strategy zero3, offload optimizer" in note
    assert f"would choose strategy {free['strategy']}, micro_batch {free['micro_batch']}" in note


def test_pins_that_do_not_fit_are_kept(project):
    plan = planned(f"accelerate launch --multi_gpu --num_processes 8 {TRAIN.replace('--use_peft', '')}")
    assert (plan["fits"], plan["job"]["strategy"]) == (False, "ddp")
    assert any("would choose strategy fsdp" in line and "which fits" in line for line in plan["reasons"])


def test_the_rest_of_a_deepspeed_config_reaches_the_ranks(project):
    dry_run(ZERO3)
    given = json.loads((project / "configs" / "zero3.json").read_text())
    rendered = json.loads((project / "run" / "deepspeed.json").read_text())
    assert rendered["scheduler"] == given["scheduler"]
    assert rendered["zero_optimization"].items() >= given["zero_optimization"].items()
    assert rendered["bf16"] == {"enabled": True}


@pytest.mark.parametrize(
    ("arguments", "batch"), [("", 2 * 2 * 4), ("--gradient_accumulation_steps 3", 2 * 2 * 3)]
)
def test_deepspeeds_accumulation_holds_unless_the_trainer_has_its_own(arguments, batch, project):
    launcher = "accelerate launch --use_deepspeed --num_processes 2 --gradient_accumulation_steps 4"
    assert planned(f"{launcher} {TRAIN} {arguments}")["job"]["global_batch"] == batch


def test_gpus_that_share_a_sequence_share_its_samples(project):
    job = planned(f"{FSDP} --parallelism_config_cp_size 2 --parallelism_config_dp_shard_size 2 {TRAIN}")[
        "job"
    ]
    assert (job["context_parallel"], job["global_batch"]) == (2, 4)


def test_precision_is_the_scripts_and_else_the_launchers(project):
    (project / "loop.py").write_text(LOOP)
    in_fp16 = f"{FSDP} --mixed_precision fp16 {TRAIN}"
    assert planned(f"{in_fp16} --bf16 false")["job"]["mixed_precision"] == "fp16"
    assert planned(f"{FSDP} {TRAIN} --fp16")["job"]["mixed_precision"] == "fp16"
    assert (
        planned(f"{LOOP_JOB} accelerate launch --mixed_precision fp16 loop.py")["job"]["mixed_precision"]
        == "fp16"
    )
    assert pins(planned(f"{LOOP_JOB} python loop.py")) == {"gpus": 1, "mixed_precision": "no"}


def test_trls_default_of_bf16_wins_over_the_launchers_fp16(project):
    line = f"{FSDP} --mixed_precision fp16 {TRAIN}"
    plan = planned(line)
    assert plan["job"]["mixed_precision"] == "bf16"
    assert any("TRL's default of bf16 wins" in reason for reason in plan["reasons"])
    assert planned(f"--gpu-type t4 {line}")["job"]["mixed_precision"] == "fp16"


def test_accelerates_default_config_applies(project, monkeypatch):
    monkeypatch.setattr(command_configs, "default_accelerate_config", default_accelerate_config)
    (project / "accelerate").mkdir()
    (project / "configs" / "fsdp.yaml").rename(project / "accelerate" / "default_config.yaml")
    job = planned(f"HF_HOME={project} accelerate launch {TRAIN}")["job"]
    assert (job["gpus"], job["strategy"]) == (4, "fsdp")


def test_trl_takes_its_launchers_options_from_its_config_too(project):
    with (project / "configs" / "sft.yaml").open("a") as file:
        file.write("accelerate_config: zero2\nnum_processes: 2\n")
    plan = planned("trl sft --config configs/sft.yaml")
    assert (plan["job"]["gpus"], plan["job"]["strategy"], plan["not_understood"]) == (2, "zero2", [])


def test_a_hostfile_gives_the_nodes(project):
    (project / "hosts").write_text("a slots=4\n# b slots=4\nc slots=4\nd slots=4\n")
    assert pins(planned(f"deepspeed --hostfile hosts --exclude d {TRAIN}")) == {"gpus": 8, "nodes": 2}


def test_the_nodes_meet_where_the_command_says(project):
    said = dry_run(f"torchrun --nnodes 2 --node_rank 1 --rdzv_endpoint 127.0.0.1:29411 {TRAIN}")
    assert "--machine_rank 1 --main_process_ip 127.0.0.1 --main_process_port 29411" in said


def test_options_that_run_replaces_are_named(project):
    reasons = planned(f"torchrun --max-restarts 3 --master_port 29411 {TRAIN}")["reasons"]
    assert any("does not use --max_restarts, --master_port" in line for line in reasons)


@pytest.mark.parametrize(
    ("line", "name"),
    [
        (f"torchrun --shiny 3 {TRAIN}", "shiny"),
        (f"deepspeed --shiny {TRAIN}", "shiny"),
        (f"deepspeed --autotuning run {TRAIN}", "autotuning"),
        (f"accelerate launch --fp8_format E4M3 {TRAIN}", "fp8_format"),
        (f"accelerate launch --use_deepspeed --zero_stage 0 {TRAIN}", "zero_stage"),
        (f"accelerate launch --config_file odd.yaml {TRAIN}", "shiny"),
        (
            f"accelerate launch --use_deepspeed --parallelism_config_sp_size 2 {TRAIN}",
            "parallelism_config_sp_size",
        ),
        (f"python -X dev {TRAIN}", "-X"),
        (f"ACCELERATE_USE_FSDP=1 python {TRAIN}", "ACCELERATE_USE_FSDP"),
    ],
)
def test_what_would_not_be_applied_is_named_and_stops_a_run(line, name, project):
    (project / "odd.yaml").write_text("distributed_type: 'NO'\nshiny: 3\n")
    plan = planned(line)
    assert (plan["verdict"], plan["not_understood"]) == ("unknown", [name])
    assert f"--understood={name} " in refusal("run", *shlex.split(line))
    dry_run(f"--understood={name} {line}")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("torchrun --nproc_per_node 2", "torchrun is given no script"),
        ("torchrun --nproc_per_node", "needs a value"),
        ("torchrun --nproc_per_node two train.py", "--nproc_per_node is 'two'"),
        ("accelerate launch --num_processes 0 train.py", "--num_processes is '0'"),
        ("accelerate launch --mixed_precision bf17 train.py", "no mixed_precision 'bf17'"),
        ("accelerate launch --config_file absent.yaml train.py", "there is no such file"),
        ("accelerate config", "Only `accelerate launch` trains"),
        ("trl env", "does not train"),
        ("trl stf", "trl.scripts.stf"),
        ("python", "python is given no script"),
        ("python -m", "-m needs a module's name"),
        ("python -c pass", "names no script"),
        ("A=1", "No command follows"),
        ("nohup python train.py", "Put nohup before ckptlaunch"),
        ("llamafactory-cli train job.yaml", "does not launch"),
        ("accelerate launch -m axolotl.cli.train job.yaml", "does not launch"),
    ],
)
def test_refusals(line, message, project):
    assert message in refusal("run", *line.split())
