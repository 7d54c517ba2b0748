"""The cards that vLLM's server and the trainer each get."""

from ckptlaunch import Job, make_plan
from ckptlaunch.render.vllm_server import server_commands


def test_the_server_takes_the_last_of_the_cards_that_the_job_names():
    cards = {"gpu_type": "h100", "gpus": 2, "vllm_gpus": 1, "env": {"CUDA_VISIBLE_DEVICES": "4,5,6"}}
    plan = make_plan(Job(model="Qwen/Qwen2.5-1.5B", task="grpo", vllm="server", **cards))
    commands = server_commands(plan.spec, plan.shape)
    assert commands.server[0] == "CUDA_VISIBLE_DEVICES=6"
    assert commands.before_training == ["CUDA_VISIBLE_DEVICES=4,5"]
