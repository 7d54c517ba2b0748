"""`plan train.sh` and `check train.sh` find the job of scripts in many styles, and run none of them."""

import json
import os
import shlex
import subprocess

import pytest

from ckptlaunch.commands.shell_jobs import shell_jobs
from tests.support.commands import cli, plan_json, refusal
from tests.support.paths import SUPPORT

# Each script with its arguments; its mode, length, GPUs and global batch; and whatever else it states.
JOBS = {
    "plain.sh": ("lora", 1024, 1, 4, {}),
    "defaults.sh": ("lora", 2048, 4, 8, {"lora_rank": 64}),
    "defaults.sh 2": ("lora", 2048, 2, 4, {}),
    "arithmetic.sh": ("full", 2048, 4, 128, {"strategy": "zero3", "offload": ["optimizer"]}),
    "arrays.sh": ("full", 8192, 8, 8, {"strategy": "fsdp"}),
    "deepspeed_include.sh": (
        "lora",
        512,
        2,
        32,
        {"strategy": "zero3", "env": {"CUDA_VISIBLE_DEVICES": "4,5"}},
    ),
    "recipe.sh": ("lora", 4096, 4, 16, {"strategy": "fsdp", "env": {"ACCELERATE_LOG_LEVEL": "info"}}),
    "trl_cli.sh": ("qlora", 1536, 2, 2, {"task": "dpo", "strategy": "ddp"}),
    "sourced.sh": ("lora", 3072, 2, 2, {}),
    "case.sh": ("lora", 1024, 1, 8, {}),
    "function.sh": ("lora", 768, 2, 6, {}),
    "built_up.sh --gpus 4": ("lora", 640, 4, 20, {}),
    "heredoc.sh": ("full", 1024, 8, 8, {"strategy": "zero2"}),
    "one_node.sbatch": ("lora", 4096, 4, 16, {"gpu_type": "l40s", "host_memory": 256 * 2**30}),
    "many_nodes.slurm": ("full", 4096, 16, 32, {"nodes": 2, "gpu_type": "h100-80gb", "strategy": "fsdp"}),
    "rendezvous.sbatch": ("lora", 4096, 16, 64, {"nodes": 4, "gpu_type": "a100-40gb"}),
    "task_a_gpu.sbatch": ("lora", 4096, 8, 32, {"nodes": 2}),
    "logins.sh": ("lora", 4096, 1, 4, {"required_env": ["DB_PASSWORD", "WANDB_API_KEY"]}),
}
TRAIN = (
    "train.py --model_name_or_path Qwen/Qwen3-8B --use_peft --max_length 256 --per_device_train_batch_size 1"
)
NEEDS_ITS_DATA = """\
from dataclasses import dataclass
from transformers import HfArgumentParser, Trainer, TrainingArguments

@dataclass
class Own:
    model_name_or_path: str
    max_length: int = 64

own, arguments = HfArgumentParser((Own, TrainingArguments)).parse_args_into_dataclasses()
Trainer(None, arguments, train_dataset=open("on-the-cluster.txt").readlines()).train()
"""


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def nothing_runs(project, monkeypatch):
    """Fails the test if any process is started, or any file of the project is made or changed."""

    def refuse(*arguments, **_):
        pytest.fail(f"a process was started: {arguments}")

    monkeypatch.setattr(subprocess, "Popen", refuse)
    for name in ("system", "fork", "posix_spawn", "execv", "execve"):
        monkeypatch.setattr(os, name, refuse)
    monkeypatch.setattr(
        "ckptlaunch.planning.planner.visible_devices", lambda _: []
    )  # it would ask nvidia-smi
    before = files_in(project)
    yield
    assert files_in(project) == before


def script(text):
    with open("job.sh", "w") as file:  # noqa: PTH123
        file.write(text)
    return "job.sh"


def described(job):
    return job["model"], job["mode"], job["seq_len"], job["gpus"], job["global_batch"]


def test_every_script_has_a_case():
    names = {path.name for path in (SUPPORT / "shell_project" / "scripts").iterdir()}
    assert names == {line.split()[0] for line in JOBS} | {"unresolved.sh"}
    assert len(names) >= 15


@pytest.mark.parametrize("line", JOBS)
def test_plan_and_check_give_the_job_and_run_nothing(line, nothing_runs):
    *expected, others = JOBS[line]
    path, *arguments = f"scripts/{line}".split()
    plan = plan_json(path, *arguments)
    assert described(plan["job"]) == ("Qwen/Qwen3-8B", *expected)
    assert {key: plan["job"][key] for key in others} == others
    assert plan["not_understood"] == []

    report = json.loads(cli("check", "--json", path, "--", *arguments).stdout)
    assert described(report["plan"]["job"]) == described(plan["job"])
    errors = [found for found in report["findings"] if found["severity"] == "error"]
    assert [found for found in errors if found["rule"] != "does-not-fit"] == []


def test_check_faults_a_script_only_for_a_card_that_was_named(project):
    name = script(f"python {TRAIN} --max_length 65536 --per_device_train_batch_size 64")

    def rules(*options):
        report = json.loads(cli("check", "--json", name, *options).stdout)
        return {found["rule"] for found in report["findings"]} & {"does-not-fit", "least-hardware-needed"}

    assert rules() == {"least-hardware-needed"}
    assert rules("--gpu-type", "a100-80gb") == {"does-not-fit"}


@pytest.mark.parametrize(
    "name", ["deepspeed_include.sh", "trl_cli.sh", "many_nodes.slurm", "task_a_gpu.sbatch"]
)
def test_the_printed_command_is_the_same_job(name, project):
    plan = plan_json("--gpu-type", "h100-80gb", f"scripts/{name}")
    program, command, *words = shlex.split(plan["run_command"])
    assert (program, command) == ("ckptlaunch", "run")
    assert cli("run", "--dry-run", "--ignore-fit", "--out", "run", *words).exit_code == 0
    assert json.loads((project / "run" / "plan.json").read_text())["job"] == plan["job"]


def test_the_printed_command_keeps_what_slurm_was_asked_for(project):
    said = " ".join(cli("plan", "scripts/one_node.sbatch").stdout.replace("\\\n", "").split())
    assert "ckptlaunch run --slurm --gpu-type l40s --gpus 4 --nodes 1 --host-memory 256GiB" in said
    assert "--slurm-option partition=gpu" in said
    assert "--slurm-setup 'module load cuda/12.4'" in said
    assert """--slurm-setup 'eval "$(conda shell.bash hook)"' --slurm-setup 'conda activate tuning'""" in said
    assert said.endswith("--output_dir 'out/'\"${SLURM_JOB_ID:?}\"")


def test_what_cannot_be_resolved_is_named(nothing_runs):
    names = ["per_device_train_batch_size", "$BATCH", "$EXTRA_ARGS"]
    plan = plan_json("scripts/unresolved.sh")
    assert (plan["verdict"], plan["not_understood"]) == ("unknown", names)
    assert '--per_device_train_batch_size "${BATCH:?}"' in plan["run_command"]
    report = json.loads(cli("check", "--json", "scripts/unresolved.sh").stdout)
    assert (report["plan"]["verdict"], report["plan"]["not_understood"]) == ("unknown", names)
    assert ("command-not-understood", 4) in [(found["rule"], found["line"]) for found in report["findings"]]


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (f"torchrun --nproc_per_node $(nvidia-smi -L | wc -l) {TRAIN}", "nproc_per_node"),
        (f"torchrun $DISTRIBUTED {TRAIN}", "$DISTRIBUTED"),
        (f"python {TRAIN} --do_train $MORE", "$MORE"),
        (f"python {TRAIN} --config $FILE", "$FILE"),
        (f"CUDA_VISIBLE_DEVICES=$1 python {TRAIN}", "$1"),
        (f"accelerate launch --config_file absent.yaml {TRAIN}", "config_file"),
        (f"sed -i s/3/2/ configs/zero3.json; deepspeed {TRAIN} --deepspeed configs/zero3.json", "deepspeed"),
        (f"apptainer exec --nv image.sif python {TRAIN}", "apptainer"),
        (f"python {TRAIN}\npython {TRAIN} --lora_r 256", "job.sh:2"),
        (f"python {TRAIN} \\\n # --bf16 \\\n --load_in_4bit", "job.sh:3"),
        (f"python {TRAIN.replace('train.py', 'absent.py')}", "absent.py"),
        ("python train.py --model_name_or_path $MODEL", "$MODEL"),
    ],
)
def test_a_doubt_makes_the_verdict_unknown(text, name, project):
    plan = plan_json("--gpu-type", "h100-80gb", script(text))
    assert plan["verdict"] == "unknown"
    assert name in plan["not_understood"]


def test_a_script_that_cannot_be_rehearsed_is_planned_from_its_arguments(project):
    (project / "own.py").write_text(NEEDS_ITS_DATA)
    words = "torchrun --nproc_per_node 4 own.py --model_name_or_path Qwen/Qwen3-8B --max_length 256"
    plan = plan_json("--gpu-type", "h100-80gb", script(words))
    assert described(plan["job"]) == ("Qwen/Qwen3-8B", "full", 256, 4, 32)
    assert (plan["verdict"], plan["not_understood"]) == ("unknown", ["mode"])


def test_flags_and_the_environment_settle_what_the_script_leaves_open(project, monkeypatch):
    monkeypatch.setenv("LENGTH", "128")
    text = "torchrun --nproc_per_node $N train.py --model_name_or_path $MODEL --max_length ${LENGTH:-4096}"
    plan = plan_json("--gpus", 8, "--model", "Qwen/Qwen3-8B", script(text))
    assert (plan["not_understood"], plan["job"]["gpus"], plan["job"]["seq_len"]) == ([], 8, 128)


def test_a_script_is_found_from_another_folder(project, monkeypatch):
    monkeypatch.chdir(project / "configs")
    plan = plan_json("../scripts/deepspeed_include.sh")
    assert plan["job"]["strategy"] == "zero3"
    assert plan["run_command"].startswith("cd .. && ckptlaunch run ")


@pytest.mark.parametrize(
    ("line", "jobs"),
    [
        (f"WANDB_NAME=run$N python {TRAIN}", 1),
        (f"OWN_BATCH=$N python {TRAIN}", 2),
        (f'echo "{{zero_optimization: {{stage: $N}}}}" > ds.json; python {TRAIN} --deepspeed ds.json', 2),
    ],
)
def test_a_sweep_is_one_job_only_if_nothing_that_the_script_reads_differs(line, jobs, project):
    with (project / "train.py").open("a") as file:
        file.write("batch = os.environ['OWN_BATCH']\n")
    assert len(shell_jobs([str(script(f"for N in 1 2; do {line}; done"))], {})) == jobs


def test_sbatchs_own_options_win_over_the_scripts(project):
    assert plan_json("sbatch", "--nodes=3", "scripts/rendezvous.sbatch")["job"]["gpus"] == 12


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_script_may_be_pasted_from_a_page_and_saved_on_windows(encoding, project):
    path = project / "scripts" / "one_node.sbatch"
    path.write_text(path.read_text().replace(" ", "\xa0"), encoding=encoding, newline="\r\n")
    assert plan_json(path)["job"]["gpus"] == 4


def test_check_places_a_fault_on_the_scripts_line(project):
    report = json.loads(cli("check", "--json", script(f"python {TRAIN} \\\n --bf16 \\\n --fp16")).stdout)
    errors = [(each["file"], each["line"]) for each in report["findings"] if each["severity"] == "error"]
    assert errors in ([("job.sh", 2)], [("job.sh", 3)])


@pytest.mark.parametrize(
    "command",
    [
        "CUDA_VISIBLE_DEVICES=0,1,2,3 llamafactory-cli train factory.yaml cutoff_len=3000",
        "NPROC_PER_NODE=4 llamafactory-cli train factory.yaml cutoff_len=3000",
        "axolotl train axolotl.yaml --num-processes 4 --sequence-len 3000",
        "accelerate launch --num_processes 4 -m axolotl.cli.train axolotl.yaml --sequence_len 3000",
    ],
)
def test_another_frameworks_recipe_is_read_with_its_command(command, project):
    (project / "factory.yaml").write_text(
        "model_name_or_path: Qwen/Qwen3-8B\nstage: sft\nfinetuning_type: lora\ncutoff_len: 512\n"
        "per_device_train_batch_size: 2\nbf16: true\n"
    )
    (project / "axolotl.yaml").write_text(
        "base_model: Qwen/Qwen3-8B\nadapter: lora\nlora_r: 8\nlora_target_linear: true\nsequence_len: 512\n"
        "micro_batch_size: 2\ngradient_accumulation_steps: 1\n"
    )
    plans = [plan_json(script(command)), plan_json(*command.split())]
    plans.append(json.loads(cli("check", "--json", "job.sh").stdout)["plan"])
    assert [described(plan["job"]) for plan in plans] == [("Qwen/Qwen3-8B", "lora", 3000, 4, 8)] * 3
    assert "so start it as you do now" in " ".join(cli("plan", "job.sh").stdout.split())


def test_secrets_are_neither_printed_nor_written(project):
    commands = (["plan", "--out", "out"], ["plan", "--json"], ["check"], ["check", "--json"])
    printed = "".join(cli(*command, "scripts/logins.sh").output for command in commands)
    written = "".join(path.read_text() for path in (project / "out").iterdir())
    for secret in ("k3Jd8sLq0P", "tr0ub4dor", "9f8e7d6c5b", "Zq81mNb4Vc", "Ab12Cd34Ef"):
        assert secret not in printed + written
        assert secret.encode().hex() not in printed + written
    assert 'WANDB_API_KEY="${WANDB_API_KEY:?}"' in printed


@pytest.mark.parametrize(
    ("command", "text", "message"),
    [
        ("run", f"python {TRAIN}", "only read, and never run"),
        ("rehearse", f"python {TRAIN}", "only read, and never run"),
        ("plan", "python prepare.py", "No training command was found in job.sh"),
        ("check", "", "No training command was found in job.sh"),
        ("plan", f'[ -n "$1" ] || exit 1\npython {TRAIN}', "stops at job.sh:1 before it trains"),
        ("plan", "swift sft --model Qwen/Qwen3-8B", "does not launch other frameworks' trainers"),
    ],
)
def test_refusals(command, text, message, project):
    assert message in refusal(command, script(text))
