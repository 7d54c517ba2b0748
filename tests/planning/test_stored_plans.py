"""A stored plan keeps its choices, and nothing in it goes stale when a flag changes the job."""

import json

import pytest

from ckptlaunch.job.schema import flag, spelled
from tests.support.commands import cli, plan_json, refusal

pytestmark = pytest.mark.usefixtures("here")
JOB = ("--model", "1b", "--gpu-type", "a100-80gb")
CHOICES = ("strategy", "micro_batch", "activation_checkpointing", "offload", "sync_each_batch")
SEARCHED_AGAIN = "were searched again"


def stored(*words):
    cli("plan", "--out", "stored", *words)
    return plan_json(*words)


def store_again():
    """Writes the stored plan once more from itself, as `run --plan` does."""
    cli("plan", "--plan", "stored", "--out", "stored")


def replacing(words, change):
    """Options with their values, of which `change` replaces one or adds one."""
    options = dict(zip(words[::2], words[1::2], strict=True)) | dict([change])
    return [word for option in options.items() for word in option]


def was_searched_again(plan):
    return any(SEARCHED_AGAIN in line for line in plan["reasons"])


def test_it_plans_the_same_again():
    first = stored(*JOB, "--gpus", 2)
    for source in (("--plan", "stored"), ("--job", "stored/plan.json")):
        again = plan_json(*source)
        assert (again["job"], again["memory"]) == (first["job"], first["memory"])


@pytest.mark.parametrize("source", [("--plan", "stored"), ("--job", "stored/plan.json")])
def test_padding_and_evaluation_follow_a_new_micro_batch(source):
    job = (*JOB, "--seq-len", "32k", "--loss", "fused")
    assert stored(*job, "--global-batch", 2)["job"]["micro_batch"] == 1
    changed = plan_json(*source, "--micro-batch", 2)
    assert (changed["job"]["padded"], changed["job"]["eval_batch"]) == (True, 2)


def test_what_the_user_stated_stays():
    stored(*JOB, "--micro-batch", 1, "--padded", "false", "--eval-batch", 3, "--mixed-precision", "bf16")
    job = plan_json("--plan", "stored", "--micro-batch", 2, "--gpu-type", "t4")["job"]
    assert (job["padded"], job["eval_batch"], job["mixed_precision"]) == (False, 3, "bf16")


@pytest.mark.parametrize(
    "change",
    [
        ("--micro-batch", 1),
        ("--seq-len", 512),
        ("--trainer", "trl"),
        ("--teacher", "135m"),
        ("--optimizer", "adamw_bnb_8bit"),
        ("--versions", "torch=2.7"),
        ("--model", "Qwen3-30B-A3B"),
        ("--gpu-type", "h100-80gb"),
        ("--strategy", "zero2"),
    ],
    ids=lambda change: change[0],
)
def test_a_change_gives_the_plan_of_the_same_choices_made_afresh(change):
    first = stored(*JOB)["job"]
    pins = [word for key in CHOICES for word in (flag(key), spelled(first[key]))]
    changed, afresh = plan_json("--plan", "stored", *change), plan_json(*replacing((*JOB, *pins), change))
    assert (changed["job"], changed["memory"]) == (afresh["job"], afresh["memory"])
    assert not was_searched_again(changed)


@pytest.mark.parametrize(
    "change",
    [
        ("--mode", "full"),
        ("--mode", "qlora"),
        ("--quant", "int8"),
        ("--gpu-type", "t4"),
        ("--mixed-precision", "fp16"),
        ("--dtype", "fp16"),
        ("--gpus", 4),
        ("--backend", "deepspeed"),
        ("--offload", "optimizer"),
        ("--accelerate", "{mixed_precision: fp16}"),
    ],
    ids=lambda change: change[0],
)
@pytest.mark.parametrize("times_stored", [1, 2])
def test_choices_are_made_again_when_a_change_outdates_them(change, times_stored):
    stored(*JOB)
    if times_stored == 2:
        store_again()
    changed, afresh = plan_json("--plan", "stored", *change), plan_json(*replacing(JOB, change))
    assert (changed["job"], changed["memory"]) == (afresh["job"], afresh["memory"])
    assert was_searched_again(changed)


def test_the_users_own_pins_are_never_reopened():
    stored(*JOB, "--strategy", "single")
    assert "strategy single uses one GPU" in refusal("plan", "--plan", "stored", "--gpus", 4)


def test_trls_default_precision_gives_way_to_an_older_card():
    script = ("-m", "trl.scripts.sft", "--model_name_or_path", "Qwen/Qwen3-0.6B")
    assert stored("--gpu-type", "a100-80gb", *script)["job"]["mixed_precision"] == "bf16"
    assert plan_json("--plan", "stored", "--gpu-type", "t4", *script)["job"]["mixed_precision"] == "fp16"


def test_other_passes_keep_the_global_batch():
    assert stored(*JOB, "--gpus", 2)["job"]["global_batch"] == 32
    job = plan_json("--plan", "stored", "--grad-accum", 8)["job"]
    assert (job["global_batch"], job["micro_batch"]) == (32, 2)


def test_a_scripts_batch_grows_with_the_gpus():
    script = (
        "-m",
        "trl.scripts.sft",
        "--model_name_or_path",
        "Qwen/Qwen3-0.6B",
        "--per_device_train_batch_size",
        2,
    )
    assert stored("--gpu-type", "a100-80gb", "--gpus", 2, *script)["job"]["global_batch"] == 4
    assert plan_json("--plan", "stored", "--gpus", 4, *script)["job"]["global_batch"] == 8


def test_cpu_ranks_share_the_host_anew():
    stored("--model", "135m", "--gpu-type", "cpu", "--host-memory", "64GiB")
    assert plan_json("--plan", "stored", "--gpus", 4)["job"]["gpu_memory"] == 16 * 2**30


@pytest.mark.parametrize("change", [("--micro-batch", 3), ("--grad-accum", 3), ("--gpus", 3)])
def test_a_default_global_batch_gives_way_to_a_change_that_it_cannot_follow(change):
    stored(*JOB)
    store_again()
    changed = plan_json("--plan", "stored", *change)
    assert changed["job"]["global_batch"] == plan_json(*JOB, *change)["job"]["global_batch"] == 33
    assert any("global_batch: 32 → 33" in line for line in changed["reasons"])


def test_a_default_global_batch_stays_while_another_split_keeps_it():
    assert stored(*JOB, "--seq-len", 128)["job"]["micro_batch"] > 2
    assert plan_json("--plan", "stored", "--gpus", 16)["job"]["global_batch"] == 32


def test_a_stated_global_batch_never_gives_way():
    stored(*JOB, "--global-batch", 32)
    assert "global_batch (32) must equal" in refusal("plan", "--plan", "stored", "--micro-batch", 3)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('"format": 1', '"format": "1"', "plan.json:2: format is the text '1', and must be a number"),
        ('"format": 1,', "", "format is missing"),
        ('"format": 1', '"format": 2', "Upgrade ckptlaunch"),
        ("{", "// my plan\n{", "plan.json:1: this line has a comment"),
        ("{", "/* my: plan */\n{", "plan.json:1: this line has a comment"),
        ('"format": 1,', '"format": 1, // mine', "plan.json:2: this line has a comment"),
    ],
)
def test_an_edited_plan_is_refused_with_the_cause(here, old, new, said):
    stored(*JOB)
    path = here / "stored" / "plan.json"
    path.write_text(path.read_text().replace(old, new, 1))
    assert said in refusal("plan", "--plan", "stored")


def test_a_yaml_comment_above_a_plan_is_passed_over(here):
    stored(*JOB, "--env", "A=🔬")
    path = here / "stored" / "plan.json"
    path.write_text("# my plan\n" + json.dumps(json.loads(path.read_text())))
    assert plan_json("--plan", "stored")["job"]["env"] == {"A": "🔬"}
