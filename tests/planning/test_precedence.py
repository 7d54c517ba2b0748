"""Which source of a value wins: a flag, the job file, the script, a preset or a default."""

from tests.support.commands import plan_json, refusal
from tests.support.paths import SCRIPTS

TRL = ("-m", "trl.scripts.sft")
MODEL = ("--model_name_or_path", "Qwen/Qwen3-0.6B")


def picked(plan, *keys):
    return [(plan["job"][key], plan["sources"][key]) for key in keys]


def test_each_source_beats_the_next(here):
    (here / "ckptlaunch.yaml").write_text("gpus: 2\nlora_alpha: 4\n")
    plan = plan_json("--preset", "qwen3-8b-lora-1x48gb", "--gpus", 4, *TRL, "--max_length", 512, "--use_peft")
    assert picked(plan, "gpus", "lora_alpha", "seq_len", "dtype", "mixed_precision", "attention", "strategy")[
        :-1
    ] == [
        (4, "flag"),
        (4, "job file"),
        (512, "script"),
        ("bf16", "preset"),
        ("bf16", "script default"),
        ("sdpa", "default"),
    ]
    assert plan["sources"]["strategy"] == "planner"
    assert plan["sources"].keys() == plan["job"].keys()


def test_the_global_batch_is_kept_and_split_anew_only_where_that_is_safe():
    batch = (*MODEL, "--per_device_train_batch_size", 16, "--gradient_accumulation_steps", 3)

    def split(*words):
        job = plan_json("--gpus", 2, "--gpu-type", "rtx-4090", *words, *batch)["job"]
        assert job["global_batch"] == 96
        return job["micro_batch"], job["grad_accum"]

    assert split(*TRL)[0] < 16
    assert split("--keep-script-settings", *TRL) == (16, 3)
    assert split("-m", "trl.scripts.kto") == (16, 3)


def test_a_size_cannot_stand_in_for_a_model_that_the_script_loads(here):
    assert "is a size" in refusal("run", "--model", "135m", *TRL, *MODEL)


def test_a_hand_written_loop_keeps_its_batch_and_its_clipping():
    words = ("--model", "8b", "--mode", "full", "--seq-len", 512, "--gpus", 8, SCRIPTS / "loop.py")
    plan = plan_json(*words)
    assert (plan["job"]["micro_batch"], plan["fits"]) == (4, True)
    assert plan_json("--strategy", "zero3", *words)["job"]["deepspeed"] == {"gradient_clipping": 0.5}
