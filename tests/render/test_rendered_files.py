"""Rendered files, as accelerate's, DeepSpeed's and transformers' own parsers read them."""

import json
import os
import shlex
from unittest import mock

import yaml
from accelerate.commands import launch
from accelerate.utils import DeepSpeedPlugin, FullyShardedDataParallelPlugin
from deepspeed.runtime.config import DeepSpeedConfig
from hypothesis import given, settings
from transformers import HfArgumentParser, TrainingArguments
from trl import ModelConfig, SFTConfig

from ckptlaunch import Job, make_plan, render_files
from ckptlaunch.launch.folder import write_folder
from tests.support.drawn_jobs import pinned_jobs


def launched(folder, job):
    """The arguments and environment that accelerate would start the ranks with."""
    extra = ["--deepspeed_config_file", str(folder / "deepspeed.json")] * (job.backend == "deepspeed")
    extra += ["--main_process_ip", "127.0.0.1", "--main_process_port", "0"] * (job.nodes > 1)
    arguments = launch.launch_command_parser().parse_args(
        ["--config_file", str(folder / "accelerate.yaml"), *extra, "train.py"]
    )
    seen = {}
    with (
        mock.patch.object(launch, "_run_torchrun", lambda _: seen.update(os.environ)),
        mock.patch.object(launch, "_run_subprocess", lambda _, environment, __: seen.update(environment)),
    ):
        launch.launch_command(arguments)
    return arguments, seen


def assert_fsdp(job, environment):
    assert environment["FSDP_CPU_RAM_EFFICIENT_LOADING"] == str(job.mode != "qlora").lower()
    # FSDP1's plugin refuses to broadcast weights on a machine without a GPU.
    plugin = FullyShardedDataParallelPlugin(sync_module_states=False, cpu_ram_efficient_loading=False)
    offloads = getattr(
        plugin.cpu_offload, "offload_params", type(plugin.cpu_offload).__name__ == "CPUOffloadPolicy"
    )
    assert (plugin.fsdp_version, offloads) == (job.fsdp_version, "params" in job.offload)
    assert (plugin.state_dict_type.name, plugin.activation_checkpointing) == ("FULL_STATE_DICT", False)
    assert plugin.auto_wrap_policy.__name__ == "transformer_auto_wrap_policy"
    if job.fsdp_version == 1:
        names = {"fsdp": "FULL_SHARD", "fsdp-grad-op": "SHARD_GRAD_OP", "fsdp-hybrid": "HYBRID_SHARD"}
        assert plugin.sharding_strategy.name == names[job.strategy]
    else:
        assert plugin.reshard_after_forward == (job.strategy != "fsdp-grad-op")
        hybrid = job.strategy == "fsdp-hybrid" and job.nodes > 1
        assert environment.get("PARALLELISM_CONFIG_DP_REPLICATE_SIZE") == (str(job.nodes) if hybrid else None)


def assert_zero(job, hidden):
    config = DeepSpeedPlugin().deepspeed_config
    assert {
        config[key]
        for key in ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    } == {"auto"}
    batch = {
        "train_batch_size": 1,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "gradient_clipping": 1.0,
    }
    parsed = DeepSpeedConfig(config | batch)
    zero = parsed.zero_config
    assert (f"zero{int(zero.stage)}", zero.reduce_bucket_size) == (job.strategy, hidden**2)
    assert (zero.offload_optimizer is not None and zero.offload_optimizer.device == "cpu") == (
        "optimizer" in job.offload
    )
    assert (zero.offload_param is not None and zero.offload_param.device == "cpu") == (
        "params" in job.offload
    )
    assert zero.gather_16bit_weights_on_model_save == (job.strategy == "zero3")
    assert (parsed.bfloat16_config.enabled, parsed.float16_config.enabled) == (
        job.mixed_precision == "bf16",
        job.mixed_precision == "fp16",
    )
    assert "activation_checkpointing" not in config


def assert_training_arguments(job, files):
    parser = HfArgumentParser((SFTConfig, ModelConfig) if job.trainer == "trl" else TrainingArguments)
    flags = shlex.split(files["launch.sh"].partition('"$@"')[2].replace("\\\n", ""), comments=True)
    parsed = parser.parse_args(flags)
    assert {flag[2:] for flag in flags if flag.startswith("--")} == yaml.safe_load(
        files["training_args.yaml"]
    ).keys()
    assert (parsed.per_device_train_batch_size, parsed.gradient_accumulation_steps) == (
        job.micro_batch,
        job.grad_accum,
    )
    assert parsed.activation_checkpointing == (job.activation_checkpointing != "none")
    if parsed.activation_checkpointing:
        options = json.loads(parsed.activation_checkpointing_kwargs)
        assert (options["use_reentrant"], options.get("offload", False)) == (
            False,
            "activations" in job.offload,
        )
    assert ('"sync_each_batch": true' in str(parsed.accelerator_config)) == job.sync_each_batch
    if job.trainer == "trl" and job.mode == "qlora":
        assert parsed.bnb_4bit_quant_storage == parsed.dtype


@settings(max_examples=80)
@given(keys=pinned_jobs())
def test_the_libraries_accept_every_file_and_hold_the_planned_values(tmp_path_factory, keys):
    plan, folder = make_plan(Job(**keys, gpu_memory="4096GiB")), tmp_path_factory.mktemp("rendered")
    job, files = plan.job, render_files(plan)
    write_folder(folder, files)
    arguments, environment = launched(folder, job)
    assert (arguments.num_processes, arguments.num_machines) == (job.gpus, job.nodes)
    assert (arguments.use_fsdp, arguments.use_deepspeed, arguments.multi_gpu) == (
        job.backend == "fsdp",
        job.backend == "deepspeed",
        job.strategy == "ddp",
    )
    assert job.nodes > 1 or job.strategy == "single" or arguments.main_process_ip == "127.0.0.1"
    with mock.patch.dict(os.environ, environment):
        if job.backend == "deepspeed":
            assert_zero(job, plan.shape.hidden)
        else:
            assert environment["ACCELERATE_MIXED_PRECISION"] == job.mixed_precision
        if job.backend == "fsdp":
            assert_fsdp(job, environment)
    assert_training_arguments(job, files)
    for name in ("accelerate.yaml", "training_args.yaml"):
        assert all(
            "  # " in line for line in files[name].splitlines() if ": " in line and not line.startswith("#")
        )


def test_argument_names_follow_the_library_version():
    job = {"model": "1b", "activation_checkpointing": 4, "offload": ["activations"]}
    old = make_plan(Job(**job, versions={"transformers": "5.0.0"}))
    assert yaml.safe_load(render_files(old)["training_args.yaml"])["gradient_checkpointing_kwargs"] == {
        "use_reentrant": False
    }
    assert any("no switch" in line for line in old.run_only)


def test_overrides_are_merged_last_and_estimated():
    job = {"model": "1b", "mode": "full", "gpus": 2, "micro_batch": 1, "activation_checkpointing": "full"}
    large = make_plan(Job(**job, deepspeed={"zero_optimization": {"stage": 2, "reduce_bucket_size": 5e8}}))
    assert json.loads(render_files(large)["deepspeed.json"])["zero_optimization"]["reduce_bucket_size"] == 5e8
    assert (
        large.memory.phases["backward"]
        > make_plan(Job(**job, strategy="zero2")).memory.phases["backward"] + 10**9
    )
    offloaded = make_plan(
        Job(**job, accelerate={"debug": True, "fsdp_config": {"fsdp_offload_params": True}})
    )
    written = yaml.safe_load(render_files(offloaded)["accelerate.yaml"])
    assert (written["debug"], written["fsdp_config"]["fsdp_offload_params"]) == (True, True)
    assert offloaded.job.offload == ("optimizer", "params")
