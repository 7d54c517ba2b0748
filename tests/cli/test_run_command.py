"""What `run` refuses to launch."""

from tests.support.commands import cli, plan_json, refusal

TRL = ("-m", "trl.scripts.sft")
MODEL = ("--model_name_or_path", "Qwen/Qwen3-0.6B")


def test_what_is_not_launched(here, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "--gpu-type cpu" in refusal("run", "--gpu-type", "h100", *TRL, *MODEL)
    too_large = cli("run", "--host-memory", "2GiB", *TRL, *MODEL)
    assert too_large.exit_code == 1
    assert "--ignore-fit" in too_large.stderr
    assert list(here.iterdir()) == []
    assert cli("run", "--dry-run", "--ignore-fit", "--host-memory", "2GiB", *TRL, *MODEL).exit_code == 0


def test_vllm_beside_a_trainer_that_is_not_modelled_has_no_estimate(here):
    assert "pin --strategy" in refusal("plan", *TRL, *MODEL, "--use_vllm")
    assert plan_json("--strategy", "ddp", "--gpus", 2, *TRL, *MODEL, "--use_vllm")["fits"] is None


def test_run_applies_the_rules_of_check_before_it_launches(here):
    job = ("run", "--dry-run", "--gpus", 2, "--strategy", "zero2")
    assert cli(*job, *TRL, *MODEL).exit_code == 0
    removed = cli(*job, *TRL, *MODEL, "--evaluation_strategy", "steps")
    assert (removed.exit_code, "eval_strategy" in removed.output) == (1, True)
    assert cli(*job, "--ignore-check", *TRL, *MODEL, "--evaluation_strategy", "steps").exit_code == 0
    misspelt = cli(*job, "--deepspeed", "{zero_optimization: {overlap_com: true}}", *TRL, *MODEL)
    assert (misspelt.exit_code, "overlap_comm" in misspelt.output) == (1, True)
