"""The one table between the arguments of the Trainer or TRL and job keys, with the libraries' defaults.

`plan` and `check` read flags and files through it, a rank and a rehearsal read the real TrainingArguments,
and the rendered files and a script's flags are written from it.
"""

import contextlib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ckptlaunch.common.errors import InputError
from ckptlaunch.common.mappings import json_mapping
from ckptlaunch.job.choices import FOUR_BIT_QUANTS, PEFT_DEFAULT_TARGETS, Dtype, Mode, Precision, Quant
from ckptlaunch.job.schema import MAX_GPUS, parse_value
from ckptlaunch.job.values import boolean, word
from ckptlaunch.libraries.optimizers import OPTIMIZERS, UNMODELLED
from ckptlaunch.libraries.versions import has

SHORT_DTYPES: dict[str, Dtype] = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
_FLASH_3 = re.compile(r"flash[-_]?att(n|ention)[-_]?3")
TORCH_DTYPES: dict[str, str] = {short: name for name, short in SHORT_DTYPES.items()}


class Argument(NamedTuple):
    """An argument that means the same as one job key."""

    name: str
    other_names: tuple[str, ...] = ()  # older ones, and those of common scripts
    spellings: Mapping[str, str] = {}  # of our values, where the library's differ
    takes_a_list: bool = False
    in_model_config: bool = False  # TRL's ModelConfig declares it

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, *self.other_names)


ARGUMENTS = {
    "model": Argument("model_name_or_path", ("model_name", "model_id"), in_model_config=True),
    "revision": Argument("model_revision", in_model_config=True),
    "teacher": Argument("teacher_model_name_or_path"),
    "seq_len": Argument("max_length", ("max_seq_length", "model_max_length", "block_size")),
    "dtype": Argument("dtype", ("torch_dtype",), spellings=TORCH_DTYPES, in_model_config=True),
    "attention": Argument(
        "attn_implementation",
        spellings={"flash": "flash_attention_2", "flash3": "flash_attention_3"},
        in_model_config=True,
    ),
    "optimizer": Argument("optim"),
    "micro_batch": Argument("per_device_train_batch_size"),
    "grad_accum": Argument("gradient_accumulation_steps"),
    "lora_rank": Argument("lora_r", in_model_config=True),
    "lora_alpha": Argument("lora_alpha", in_model_config=True),
    "lora_dropout": Argument("lora_dropout", in_model_config=True),
    "lora_targets": Argument("lora_target_modules", takes_a_list=True, in_model_config=True),
    "lora_modules_to_save": Argument("lora_modules_to_save", takes_a_list=True, in_model_config=True),
    "lora_dora": Argument("use_dora", in_model_config=True),
    "compile": Argument("torch_compile"),
    "image_pixels": Argument("max_pixels", ("image_max_pixels",)),
    "quant": Argument("bnb_4bit_quant_type", in_model_config=True),
    "double_quant": Argument("use_bnb_nested_quant", in_model_config=True),
    "trust_remote_code": Argument("trust_remote_code"),
}
KEY_OF_ARGUMENT = {name: key for key, argument in ARGUMENTS.items() for name in argument.names}
TAKES_ONE_VALUE = {name for name, key in KEY_OF_ARGUMENT.items() if not ARGUMENTS[key].takes_a_list}
LORA_CONFIG_IN_TRL_NAMES = {
    "r": "lora_r",
    "target_modules": "lora_target_modules",
    "modules_to_save": "lora_modules_to_save",
}

# These keys are set by switches, or take effect only beside another argument. `job_keys` reads them.
EVAL_BATCH = "per_device_eval_batch_size"
LIGER = "use_liger_kernel"
LIGER_OPTIONS = "liger_kernel_config"
LIGER_LAYERS_ONLY = {"fused_linear_cross_entropy": False}
USE_KERNELS = "use_kernels"  # of `from_pretrained`
PARALLELISM = "parallelism_config"
COMPILE_OPTIONS = ("torch_compile_backend", "torch_compile_mode", "dynamo_backend")  # each turns compiling on
MODE_SWITCHES = ("use_peft", "load_in_4bit", "load_in_8bit")
CHECKPOINTING_SWITCHES = ("activation_checkpointing", "gradient_checkpointing")  # the newer name first

_SWITCHES = (*MODE_SWITCHES, *CHECKPOINTING_SWITCHES, LIGER, USE_KERNELS, "bf16", "fp16")
# Every argument that `job_keys` can refuse.
_PARSED = {*KEY_OF_ARGUMENT, *_SWITCHES, EVAL_BATCH, "model_init_kwargs"}

MODEL_CONFIG_ARGUMENTS = (*(row.name for row in ARGUMENTS.values() if row.in_model_config), *MODE_SWITCHES)


# The libraries' defaults, by job key. A test holds them to the libraries.

DEFAULT_EVAL_BATCH = 8
TRAINER_DEFAULTS: Mapping[str, Any] = {
    "micro_batch": 8,
    "grad_accum": 1,
    "mixed_precision": "no",
    "activation_checkpointing": "none",
}
TRL_DEFAULTS: Mapping[str, Any] = {
    **TRAINER_DEFAULTS,
    "seq_len": 1024,
    "mixed_precision": "bf16",
    "activation_checkpointing": "full",
}
_MODEL_CONFIG_DEFAULTS = {
    "mode": "full",
    "dtype": "fp32",
    "lora_targets": PEFT_DEFAULT_TARGETS,
    "double_quant": False,
}


def trainer_defaults(trainer: str | None) -> Mapping[str, Any]:
    """What a kind of trainer does where its arguments are silent. A hand-written loop has no defaults."""
    return {"transformers": TRAINER_DEFAULTS, "trl": TRL_DEFAULTS}.get(trainer or "", {})


def model_config_defaults(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """What TRL's ModelConfig gives where these arguments are silent."""
    defaults = dict(_MODEL_CONFIG_DEFAULTS)
    if arguments.get("dtype") == "auto":  # the checkpoint's own
        del defaults["dtype"]
    return defaults


def default_optimizer(versions: Mapping[str, str]) -> str:
    return "adamw_torch_fused" if has("fused_adamw_by_default", versions) else "adamw_torch"


# From arguments to job keys


def job_keys(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """What these arguments set explicitly, as clean job values."""
    arguments = {**arguments, **(json_mapping(arguments.get("model_init_kwargs")) or {})}
    keys = _plain_keys(arguments)
    if _switch(arguments, "load_in_8bit"):
        keys |= {"mode": "qlora", "quant": "int8"}
    elif _switch(arguments, "load_in_4bit"):
        keys["mode"] = "qlora"
    else:
        keys.pop("quant", None)
        if (has_adapters := _switch(arguments, "use_peft")) is not None:
            keys["mode"] = "lora" if has_adapters else "full"
    if precision := stated_precision(bf16=_switch(arguments, "bf16"), fp16=_switch(arguments, "fp16")):
        keys["mixed_precision"] = precision
    keys |= _kernel_keys(arguments) | _implied_keys(arguments)
    if (checkpoints := _switch(arguments, *CHECKPOINTING_SWITCHES)) is not None:
        keys["activation_checkpointing"] = "full" if checkpoints else "none"
    if arguments.get(EVAL_BATCH) is not None:
        keys["eval_batch"] = parse_value("eval_batch", arguments[EVAL_BATCH])
    return keys


def readable_job_keys(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Like `job_keys`, passing over the values that mean nothing to us."""
    return job_keys({name: value for name, value in arguments.items() if is_readable(name, value)})


def is_readable(name: str, value: Any) -> bool:
    if name not in _PARSED:
        return True
    try:
        keys = job_keys({name: value})
    except InputError:
        return False
    return "optimizer" not in keys or keys["optimizer"] in (*OPTIMIZERS, *UNMODELLED)


def _plain_keys(arguments: Mapping[str, Any]) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for name, key in KEY_OF_ARGUMENT.items():
        value = arguments.get(name)
        if value is None or word(value) in ("auto", "none") or key in keys:
            continue
        if key == "attention":
            value = attention_named(word(value))
        keys[key] = parse_value(key, value)
    return keys


def attention_named(implementation: str) -> str:
    """The job's `attention` for transformers' name of one. Those from the hub have many names."""
    if "flash" not in implementation:
        return implementation
    return "flash3" if _FLASH_3.search(implementation) else "flash"


def parallel_sizes(config: Any) -> dict[str, int] | None:
    """The sizes above 1 in a `parallelism_config`, by their dimension. None if it cannot be read."""
    fields = vars(config) if type(config).__name__ == "ParallelismConfig" else json_mapping(config)
    if fields is None:
        return None
    sizes = {name.removesuffix("_size"): size or 1 for name, size in fields.items() if name.endswith("_size")}
    if not all(isinstance(size, int) and 0 < size <= MAX_GPUS for size in sizes.values()):
        return None
    return {name: size for name, size in sizes.items() if size > 1}


def _implied_keys(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """What arguments say in passing. Where they cannot be read, they say nothing."""
    keys: dict[str, Any] = {}
    if any(word(arguments.get(name) or "no") not in ("no", "none") for name in COMPILE_OPTIONS):
        keys["compile"] = True
    if context := (parallel_sizes(arguments.get(PARALLELISM)) or {}).get("cp"):
        keys["context_parallel"] = context
    with contextlib.suppress(InputError):
        if arguments.get("num_labels") is not None:
            keys["labels"] = parse_value("labels", arguments["num_labels"])
    return keys


def _kernel_keys(arguments: Mapping[str, Any]) -> dict[str, Any]:
    from_hub = _switch(arguments, USE_KERNELS)
    if _switch(arguments, LIGER):
        keeps_its_loss = json_mapping(arguments.get(LIGER_OPTIONS)) == LIGER_LAYERS_ONLY
        return {"kernels": "liger", "loss": "plain" if keeps_its_loss else "fused"}
    return {} if from_hub is None else {"kernels": "hub" if from_hub else "none"}


def stated_precision(*, bf16: bool | None, fp16: bool | None) -> Precision | None:
    """The precision that the two switches state. Turning fp16 off says nothing about bf16."""
    if fp16:
        return "fp16"
    if bf16 is None:
        return None
    return "bf16" if bf16 else "no"


def evaluates(arguments: Mapping[str, Any]) -> bool:
    has_schedule = word(arguments.get("eval_strategy", "no")) not in ("no", "false")
    return has_schedule or is_on(arguments, "do_eval", if_unreadable=True)


def never_saves(save_strategy: object) -> bool:
    """YAML reads an unquoted `no` as false."""
    return str(save_strategy).lower() in ("no", "false")


def is_on(arguments: Mapping[str, Any], name: str, *, if_unreadable: bool = False) -> bool:
    """Whether a switch is on. A script may take other words for it than true and false."""
    try:
        return bool(_switch(arguments, name))
    except InputError:
        return if_unreadable


def _switch(arguments: Mapping[str, Any], *names: str) -> bool | None:
    """The first of these switches that is given."""
    for name in names:
        if arguments.get(name) is not None:
            return boolean(arguments[name])
        if arguments.get(f"no_{name}") is True:
            return False
    return None


# From job keys to arguments


def as_arguments(**keys: Any) -> dict[str, Any]:
    """The arguments that give these job values. An empty list and PEFT's own targets need none."""
    arguments = {}
    for key, value in keys.items():
        row = ARGUMENTS[key]
        if not row.takes_a_list:
            arguments[row.name] = row.spellings.get(value, value)
        elif value not in ((), PEFT_DEFAULT_TARGETS):
            arguments[row.name] = list(value)
    return arguments


def precision_switches(precision: Precision) -> dict[str, bool]:
    return {"bf16": precision == "bf16", "fp16": precision == "fp16"}


def quant_switches(quant: Quant | None) -> dict[str, bool]:
    return {"load_in_4bit": quant in FOUR_BIT_QUANTS, "load_in_8bit": quant == "int8"}


def liger_switches(*, with_its_loss: bool) -> dict[str, Any]:
    return {LIGER: True} if with_its_loss else {LIGER: True, LIGER_OPTIONS: dict(LIGER_LAYERS_ONLY)}


def adapter_switch(mode: Mode) -> dict[str, bool]:
    return {"use_peft": mode != "full"}


def checkpointing_switch(versions: Mapping[str, str]) -> str:
    """The name of the switch in these releases. Its options are in an argument of that name with `_kwargs`."""
    newer, older = CHECKPOINTING_SWITCHES
    return newer if has("activation_checkpointing_argument", versions) else older
