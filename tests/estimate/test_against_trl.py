"""Each phase's formula against the live tensors of TRL's own scripts, on two real ranks."""

import json
import random

import pytest

from ckptlaunch import Job
from ckptlaunch.estimate.memory import STEP_PHASES, estimate_memory
from ckptlaunch.job.origin import Origin
from ckptlaunch.models.resolve import find_shapes
from ckptlaunch.spec.job_keys import spec_from_job, with_keys
from tests.support import trl_tasks
from tests.support.launching import Run

pytestmark = pytest.mark.slow

TOLERANCE = 0.03
METERED = "from tests.support import phase_meter\nphase_meter.start()\n"
CELLS = [
    (task, strategy)
    for task in ("grpo", "rloo", "kto", "dpo", "distill")
    for strategy in ("ddp", "fsdp", "zero3")
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return trl_tasks.make_models(tmp_path_factory.mktemp("models"), vocab=2048, hidden=192, layers=4)


def draw(task, rng, models):
    """A script's arguments, and the length of its prompts and completions."""
    prompt, completion = rng.choice([(16, 64), (48, 48), (128, 16), (192, 24)])
    micro_batch = rng.choice([2, 4] if task == "kto" else [1, 2, 4])
    settings = {
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": rng.choice([8, 16]) // micro_batch
        if task not in ("kto", "dpo")
        else 2,
        "bf16": rng.random() < 0.5,
        "gradient_checkpointing": rng.random() < 0.5,
        "pad_to_multiple_of": 8,  # the prompts are a token short, so every batch has a mask
    }
    if rng.random() < 0.5:
        settings |= {"use_peft": True, "lora_target_modules": "all-linear", "lora_dropout": 0}
        settings["dtype"] = "bfloat16" if settings["bf16"] else "float32"
    if task in ("kto", "dpo"):
        settings |= {"max_length": prompt + completion, "precompute_ref_log_probs": rng.random() < 0.3}
    else:
        settings["max_completion_length"] = completion
    if task in ("grpo", "rloo"):
        settings |= {"num_generations": rng.choice([2, 4, 8]), "beta": rng.choice([0, 0.04, 0.04])}
        if rng.random() < 0.5:
            settings["reward_model_name_or_path"] = models / "scorer"
        if rng.random() < 0.4:  # so that it generates in the middle of a step
            settings["steps_per_generation"] = settings["gradient_accumulation_steps"] // 2
    return settings, prompt, completion


def measured_and_estimated(folder, models, task, strategy, seed):
    settings, prompt, completion = draw(task, random.Random(f"{task} {strategy} {seed}"), models)
    # Distillation pads its prompts only to each other.
    prompts = [prompt, prompt - 1] if task == "distill" else [prompt - 1]
    trl_tasks.write_data(folder, task, prompts, completion, rows=16 if task in ("kto", "dpo") else 64)
    (folder / "train.py").write_text(METERED + trl_tasks.script_file(task).read_text())
    job = ("--gpus", 2, "--strategy", strategy, "--seq-len", prompt + completion, "--padded", "true")
    Run(folder, *job, "--keep-script-settings", "train.py", *trl_tasks.arguments(task, models, **settings))

    plan = json.loads((folder / "run" / "plan.json").read_text())
    spec = spec_from_job(Job(**plan["job"]), {key: Origin(source) for key, source in plan["sources"].items()})
    names = {"model": models / "policy", "teacher": plan["job"]["teacher"] and models / "teacher"}
    names = {key: name and str(name) for key, name in names.items()}
    spec = with_keys(
        spec, names | {"reward_models": (str(models / "scorer"),) * len(spec.training.reward_models)}
    )
    formula = estimate_memory(spec, find_shapes(spec.training), kernel_scratch=False).phases
    formula["training"] = max(formula.pop(phase) for phase in STEP_PHASES)
    ranks = [json.loads(path.read_text()) for path in folder.glob("phases-*.json")]
    assert len(ranks) == 2
    compared = [phase for phase in formula if phase not in ("load", "evaluation", "save")]
    measured = {phase: max(rank["peaks"][phase] for rank in ranks) for phase in compared}
    return measured, {phase: formula[phase] for phase in compared}, settings


@pytest.mark.usefixtures("habits_variables")
@pytest.mark.parametrize("seed", [1, 3])
@pytest.mark.parametrize(("task", "strategy"), CELLS)
def test_each_phase_is_within_three_percent(task, strategy, seed, models, tmp_path):
    measured, formula, settings = measured_and_estimated(tmp_path, models, task, strategy, seed)
    errors = {phase: formula[phase] / measured[phase] - 1 for phase in measured}
    print(
        task, strategy, seed, {phase: f"{error:+.1%}" for phase, error in errors.items()}, measured, settings
    )
    assert formula == pytest.approx(measured, rel=TOLERANCE), settings
