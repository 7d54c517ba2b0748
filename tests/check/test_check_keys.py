"""Our lists of keys are the installed libraries' own. When one drifts, update the list."""

import dataclasses
import inspect
import re
from typing import get_args

import torch
import transformers
import trl
from accelerate.commands.config.config_args import ClusterConfig
from accelerate.commands.launch import launch_command_parser
from accelerate.utils import DeepSpeedPlugin, DistributedType, DynamoBackend, PrecisionType, constants
from deepspeed.runtime import config as deepspeed
from deepspeed.runtime.lr_schedules import VALID_LR_SCHEDULES
from pydantic import BaseModel
from transformers.integrations.deepspeed import HfTrainerDeepSpeedConfig
from transformers.trainer_pt_utils import AcceleratorConfig
from transformers.trainer_utils import IntervalStrategy, SaveStrategy, SchedulerType
from transformers.training_args import OptimizerNames

from ckptlaunch.libraries import accelerate_keys, deepspeed_keys, trainer_keys, trl_configs


def fields(*classes):
    return {field.name for each in classes for field in dataclasses.fields(each)}


def values(enumeration):
    return {member.value for member in enumeration}


def test_accelerate_keys():
    flags = {action.dest for action in launch_command_parser()._actions if action.option_strings} - {"help"}
    assert set(accelerate_keys.TOP_LEVEL) == fields(ClusterConfig)
    assert set(accelerate_keys.FLAGS) == {
        f for f in flags if not f.startswith(accelerate_keys.UNLISTED_FLAG_PREFIXES)
    }
    refused = re.findall(
        r'"ACCELERATE_(?:DEEPSPEED_)?(\w+)",', inspect.getsource(DeepSpeedPlugin._deepspeed_config_checks)
    )
    assert {*accelerate_keys.INLINE_DEEPSPEED, "mixed_precision"} == set(map(str.lower, refused)) - {
        "config_ds_fields"
    }


def test_accelerate_values():
    assert set(accelerate_keys.DISTRIBUTED_TYPES) == values(DistributedType)
    assert set(accelerate_keys.PRECISIONS) == values(PrecisionType)
    assert set(accelerate_keys.DYNAMO_BACKENDS) == values(DynamoBackend)
    assert list(accelerate_keys.SHARDING_STRATEGIES) == constants.FSDP_SHARDING_STRATEGY
    assert list(accelerate_keys.WRAP_POLICIES) == constants.FSDP_AUTO_WRAP_POLICY
    assert list(accelerate_keys.STATE_DICT_TYPES) == constants.FSDP_STATE_DICT_TYPE
    assert [*accelerate_keys.BACKWARD_PREFETCHES, "NO_PREFETCH"] == constants.FSDP_BACKWARD_PREFETCH


def test_deepspeed_top_level_keys():
    asked = set()

    class Watched(dict):
        """DeepSpeed has no list of these, so this notes each key that it looks for."""

        def get(self, key, default=None):
            asked.add(key)
            return super().get(key, default)

        def __contains__(self, key):
            asked.add(key)
            return super().__contains__(key)

        def keys(self):
            return self

        def __copy__(self):
            return self

    deepspeed.DeepSpeedConfig(Watched(train_batch_size=1))
    removed = {
        *deepspeed._REMOVED_TOP_LEVEL_CONFIG_KEYS,
        *(f"zero_optimization.{k}" for k in deepspeed._REMOVED_ZERO_CONFIG_KEYS),
    }
    assert set(deepspeed_keys.REMOVED) == removed
    assert set(deepspeed_keys.TOP_LEVEL) == asked - removed - set(deepspeed_keys.READ_BY_THE_ENGINE)


def test_deepspeed_sections():
    from deepspeed.comm.config import CommsLoggerConfig

    config = deepspeed.DeepSpeedConfig({"train_batch_size": 1})
    built = {
        "zero_optimization": config.zero_config,
        "fp16": config.float16_config,
        "bf16": config.bfloat16_config,
        "bfloat16": config.bfloat16_config,
        "compile": config.compile_config,
        "tensor_parallel": config.tensor_parallel_config,
        "comms_logger": CommsLoggerConfig(),
        **{name: getattr(config.monitor_config, name) for name in ("tensorboard", "csv_monitor", "wandb")},
    }
    for section, ours in deepspeed_keys.STRICT.items():
        top, _, inner = section.partition(".")
        model = type(built[top])
        if inner:
            annotation = model.model_fields[inner].annotation
            model = next(m for m in (*get_args(annotation), annotation) if issubclass(m, BaseModel))
        theirs = {
            name: field for key, field in model.model_fields.items() for name in (key, field.alias or key)
        }
        assert ours.keys() == theirs.keys(), section
        switches = {name for name, field in theirs.items() if field.annotation in (bool, bool | None)}
        assert {key for key, kind in ours.items() if kind is bool} == {
            key for key in switches if ours[key] is not object
        }


def test_deepspeed_optimizers_and_schedules():
    def public(module, base):
        return {
            name
            for name in module.__all__
            if inspect.isclass(each := getattr(module, name)) and issubclass(each, base) and each is not base
        }

    assert set(deepspeed_keys.OPTIMIZERS) == set(deepspeed.DEEPSPEED_OPTIMIZERS)
    assert set(deepspeed_keys.SCHEDULERS) == set(VALID_LR_SCHEDULES)
    assert set(deepspeed_keys.TORCH_OPTIMIZERS) == public(torch.optim, torch.optim.Optimizer)
    assert set(deepspeed_keys.TORCH_SCHEDULERS) == public(
        torch.optim.lr_scheduler, torch.optim.lr_scheduler.LRScheduler
    )


def test_what_fills_auto():
    from accelerate import Accelerator

    code = (
        HfTrainerDeepSpeedConfig,
        DeepSpeedPlugin.__post_init__,
        DeepSpeedPlugin.set_mixed_precision,
        Accelerator._prepare_deepspeed,
    )
    named = set(
        re.findall(
            r'"((?:zero_optimization|optimizer|scheduler|[bf][fp]16)\.[\w.]+)"',
            "".join(map(inspect.getsource, code)),
        )
    )
    assert {
        key
        for key in (*deepspeed_keys.FILLED_BY_ACCELERATE, *deepspeed_keys.FILLED_BY_THE_TRAINER)
        if "." in key
    } == named


def test_trainer_arguments():
    theirs = fields(transformers.TrainingArguments)
    of_trl = set(trainer_keys.TRL)
    assert set(trainer_keys.TRAINER) == theirs
    assert of_trl >= set(trainer_keys.TRL_MARKERS)
    assert not {*trainer_keys.REMOVED, *trainer_keys.RENAMED_BY_TRL} & (theirs | of_trl)
    assert set(trainer_keys.ACCELERATOR_CONFIG) == fields(AcceleratorConfig)
    defaults = transformers.TrainingArguments.__dataclass_fields__
    assert {name: defaults[name].default for name in trainer_keys.DEFAULTS} == trainer_keys.DEFAULTS
    read = re.findall(
        r'\.fsdp_config(?:\.get\(|\.setdefault\(|\[)"(\w+)"',
        inspect.getsource(transformers.TrainingArguments._process_fsdp_args),
    )
    assert set(trainer_keys.FSDP_CONFIG) == set(read)


def test_the_arguments_of_trls_config_classes():
    assert set(trl_configs.OF_EVERY_SCRIPT) == fields(trl.ModelConfig, trl.ScriptArguments)
    for config in trl_configs.CONFIGS:
        if config is not trl_configs.GKD:  # it is experimental
            theirs = fields(getattr(trl, config.name)) - fields(transformers.TrainingArguments)
            assert set(config.arguments) == theirs, config.name
            assert theirs.isdisjoint(config.removed)
            assert config.added.keys() <= {*theirs, *config.removed}


def test_trainer_choices():
    enumerations = {
        "optim": OptimizerNames,
        "eval_strategy": IntervalStrategy,
        "logging_strategy": IntervalStrategy,
        "save_strategy": SaveStrategy,
        "lr_scheduler_type": SchedulerType,
    }
    assert {name: set(ours) for name, ours in trainer_keys.CHOICES.items()} == {
        name: values(each) for name, each in enumerations.items()
    }
