"""Take config files through the real launcher, plugins and Trainer, in this process, up to the first step.

Only what needs other processes or a GPU is left out: no rank is started and no port is opened.
"""

import os
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import transformers
from accelerate import ParallelismConfig
from accelerate.commands import launch
from accelerate.state import AcceleratorState
from accelerate.utils import DeepSpeedPlugin, FullyShardedDataParallelPlugin, fsdp_utils
from accelerate.utils import launch as environments
from deepspeed.runtime import config as deepspeed_config
from deepspeed.runtime import lr_schedules
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig, unset_hf_deepspeed_config


def tiny_llama(**settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=2, **sizes, **settings))


def launched(config_file, *flags):
    """The launcher's final arguments, and the variables that it would give the ranks."""
    args = launch.launch_command_parser().parse_args(["--config_file", str(config_file), *flags, "train.py"])
    variables = {}
    launchers = {
        "simple_launcher": lambda args: variables.update(
            environments.prepare_simple_launcher_cmd_env(args)[1]
        ),
        "multi_gpu_launcher": lambda args: variables.update(environments.prepare_multi_gpu_env(args)),
        "deepspeed_launcher": lambda args: variables.update(environments.prepare_deepspeed_cmd_env(args)[1]),
    }
    with patch.multiple(launch, **launchers), patch.object(environments, "is_port_in_use", lambda _: False):
        launch.launch_command(args)
    return args, variables


@contextmanager
def as_a_rank(variables):
    with patch.dict(os.environ, variables), patch("transformers.training_args.is_torch_bf16_gpu_available"):
        try:
            yield
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            unset_hf_deepspeed_config()


def fsdp_plugin(variables):
    with as_a_rank(variables), patch("accelerate.utils.dataclasses.get_torch_accelerator_backend") as backend:
        backend.return_value = ("cuda", None)  # only named, for FSDP1's broadcast
        return FullyShardedDataParallelPlugin()


def checkpoint_with_fsdp2(plugin, model):
    return fsdp_utils.fsdp2_apply_ac(SimpleNamespace(state=SimpleNamespace(fsdp_plugin=plugin)), model)


def training_arguments(words, trl=False, file=None):
    if trl:
        from trl import ModelConfig, SFTConfig
    parser = transformers.HfArgumentParser(
        (SFTConfig, ModelConfig) if trl else transformers.TrainingArguments
    )
    return (parser.parse_yaml_file(file) if file else parser.parse_args_into_dataclasses(words))[0]


def deepspeed_engine_config(config, ranks=1):
    with patch.object(deepspeed_config, "dist", SimpleNamespace(get_rank=int, get_world_size=lambda: ranks)):
        built = deepspeed_config.DeepSpeedConfig(config)
    if built.scheduler_name:
        optimizer = torch.optim.AdamW([torch.zeros(1, requires_grad=True)])
        getattr(lr_schedules, built.scheduler_name)(optimizer, **built.scheduler_params)
    return built


def start(files, words=(), flags=()):
    """Raises what the libraries raise. With no arguments, the script is taken to agree with DeepSpeed's file."""
    words = list(words)
    script = words[words.index("--") + 1 :] if "--" in words else []
    by_kind = {Path(name).name: name for name in files}
    config_file = by_kind.get("accelerate.yaml")
    launcher, variables = (
        launched(config_file, *flags) if config_file else (SimpleNamespace(num_processes=1), {})
    )
    ranks, model = int(launcher.num_processes), tiny_llama()
    plugin = fsdp_plugin(variables) if "ACCELERATE_USE_FSDP" in variables else None
    with as_a_rank(variables), ExitStack() as stack:
        if "ACCELERATE_USE_PARALLELISM_CONFIG" in variables:
            kind = "FSDP" if plugin else "DEEPSPEED" if launcher.use_deepspeed else "MULTI_GPU"
            ParallelismConfig()._validate_accelerator(
                SimpleNamespace(
                    num_processes=ranks,
                    is_fsdp2=bool(plugin and plugin.fsdp_version == 2),
                    multi_device=kind == "MULTI_GPU",
                    distributed_type=kind,
                )
            )
        if plugin:
            plugin.set_auto_wrap_policy(model)
            if plugin.fsdp_version == 2 and plugin.activation_checkpointing:
                checkpoint_with_fsdp2(plugin, model)
        stack.enter_context(patch.object(transformers.TrainingArguments, "world_size", ranks))
        args = None
        if script or "args.yaml" in by_kind:
            args = training_arguments(
                script, "trl" in words or "--use_peft" in script, by_kind.get("args.yaml")
            )
            torch.optim.AdamW(model.parameters(), lr=args.learning_rate)
        if plugin and args:
            _set_up_trainer(args, plugin, model)
        if "ds.json" in by_kind or "ACCELERATE_USE_DEEPSPEED" in variables:
            file = None if "ACCELERATE_USE_DEEPSPEED" in variables else by_kind["ds.json"]
            _set_up_deepspeed(DeepSpeedPlugin(hf_ds_config=file), args, model, ranks)


def _set_up_trainer(args, plugin, model):
    """The Trainer's own checks, on an accelerator that holds the FSDP plugin as a GPU's would."""
    trainer = object.__new__(transformers.Trainer)
    trainer.args, trainer.model = args, model
    state = SimpleNamespace(fsdp_plugin=plugin)
    with patch(
        "transformers.trainer.Accelerator", lambda **_: SimpleNamespace(state=state, gather_for_metrics=len)
    ):
        trainer.create_accelerator_and_postprocess()


def _set_up_deepspeed(plugin, args, model, ranks):
    plugin.set_mixed_precision(
        args.mixed_precision if args else os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    )
    config = HfTrainerDeepSpeedConfig(plugin.deepspeed_config)
    filled_from = args or transformers.TrainingArguments()
    if args is None:  # take the batch from the file, as a script written for it would
        micro, passes = (
            config.get_value(key) for key in ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
        )
        filled_from.gradient_accumulation_steps = passes if isinstance(passes, int) else 1
        filled_from.per_device_train_batch_size = micro if isinstance(micro, int) else 8
    config.trainer_config_process(filled_from)
    if args is None:
        config.fill_match = lambda key, value, *_: HfTrainerDeepSpeedConfig.fill_match(
            config, key, value, must_match=False
        )
        config.mismatches.clear()
    config.trainer_config_finalize(filled_from, model, 100)
    # accelerate fills these in itself, and refuses any other "auto" that is left.
    sizes = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")
    plugin.hf_ds_config, plugin.deepspeed_config = config, config.config
    plugin.deepspeed_config_process(must_match=False, **{f"zero_optimization.{key}": 256 for key in sizes})
    deepspeed_engine_config(config.config, ranks)
