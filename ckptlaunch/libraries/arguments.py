"""The arguments of Trainer and TRL scripts, and the job keys that they stand for."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from ckptlaunch.common.documents import read_document
from ckptlaunch.common.errors import InputError
from ckptlaunch.job import Job
from ckptlaunch.job.schema import parse_value
from ckptlaunch.job.values import boolean, word
from ckptlaunch.libraries.versions import has

# Argument → job key, where the value means the same. The first name for a key is the libraries' own.
SAME_MEANING = {
    "model_name_or_path": "model",
    "model_name": "model",
    "model_id": "model",
    "model_revision": "revision",
    "teacher_model_name_or_path": "teacher",
    "max_length": "seq_len",
    "max_seq_length": "seq_len",
    "model_max_length": "seq_len",
    "block_size": "seq_len",
    "dtype": "dtype",
    "torch_dtype": "dtype",
    "attn_implementation": "attention",
    "optim": "optimizer",
    "per_device_train_batch_size": "micro_batch",
    "gradient_accumulation_steps": "grad_accum",
    "lora_r": "lora_rank",
    "lora_alpha": "lora_alpha",
    "lora_dropout": "lora_dropout",
    "lora_target_modules": "lora_targets",
    "lora_modules_to_save": "lora_modules_to_save",
    "bnb_4bit_quant_type": "quant",
    "use_bnb_nested_quant": "double_quant",
    "trust_remote_code": "trust_remote_code",
}
_ONE_VALUE = SAME_MEANING.keys() - {"lora_target_modules", "lora_modules_to_save"}
TORCH_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
SHORT_DTYPES = {name: short for short, name in TORCH_DTYPES.items()}
_ATTENTION = {"flash": "flash_attention_2"}
DEFAULT_BATCH = 8  # of training and of evaluation


def flag_spans(arguments: Sequence[str]) -> Iterator[tuple[str, list[str], range]]:
    """Each long flag: its name, its values, and the positions of its words. Other words belong to no flag."""
    for start, argument in enumerate(arguments):
        if argument.startswith("--"):
            spelling, equals, value = argument[2:].partition("=")
            name = spelling.replace("-", "_")
            following = list(
                takewhile(lambda word: not re.match(r"--|-[A-Za-z]", word), arguments[start + 1 :])
            )
            values = [] if equals else following[:1] if name in _ONE_VALUE else following
            yield name, [value] if equals else values, range(start, start + 1 + len(values))


def parse_flags(arguments: Sequence[str]) -> dict[str, Any]:
    """Flags as HfArgumentParser reads them: bare is true, several values are a list, the last wins."""
    return {
        name: given if len(given) > 1 else given[0] if given else True
        for name, given, _ in flag_spans(arguments)
    }


def arguments_file(arguments: Sequence[str]) -> Path | None:
    """TRL's `--config` file, or the single JSON or YAML file that Trainer scripts accept."""
    file = (
        arguments[0]
        if len(arguments) == 1 and not arguments[0].startswith("-")
        else parse_flags(arguments).get("config")
    )
    return Path(file) if isinstance(file, str) and file.endswith((".yaml", ".yml", ".json")) else None


def script_arguments(arguments: Sequence[str]) -> dict[str, Any]:
    """The flags, over their file."""
    file = arguments_file(arguments)
    return (read_document(file).data if file else {}) | parse_flags(arguments)


def switch(arguments: Mapping[str, Any], *names: str) -> bool | None:
    """The first of these switches that is given."""
    for name in names:
        if arguments.get(name) is not None:
            try:
                return boolean(arguments[name])
            except InputError as error:
                raise InputError(f"the script's --{name}: {error}") from None
        if arguments.get(f"no_{name}") is True:
            return False
    return None


def nested(arguments: Mapping[str, Any], *names: str) -> Mapping[str, Any]:
    """The first of these arguments that holds a mapping, which a flag gives as JSON."""
    for name in names:
        value = arguments.get(name)
        try:
            value = json.loads(value) if isinstance(value, str) else value
        except (ValueError, RecursionError):
            continue
        if isinstance(value, Mapping):
            return value
    return {}


def job_keys(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """What these arguments set explicitly, as clean job values."""
    arguments = {**arguments, **nested(arguments, "model_init_kwargs")}
    keys: dict[str, Any] = {}
    for name, key in SAME_MEANING.items():
        value = arguments.get(name)
        if value is not None and word(value) not in ("auto", "none") and key not in keys:
            try:
                keys[key] = parse_value(
                    key, "flash" if key == "attention" and "flash" in word(value) else value
                )
            except InputError as error:
                raise InputError(f"the script's --{name} sets {error}") from None
    four_bit, eight_bit = switch(arguments, "load_in_4bit"), switch(arguments, "load_in_8bit")
    if four_bit or eight_bit:
        keys |= {"mode": "qlora"} | ({"quant": "int8"} if eight_bit else {})
    else:
        keys.pop("quant", None)
        if (adapters := switch(arguments, "use_peft")) is not None:
            keys["mode"] = "lora" if adapters else "full"
    bf16, fp16 = switch(arguments, "bf16"), switch(arguments, "fp16")
    if bf16 is not None or fp16:
        keys["mixed_precision"] = "fp16" if fp16 else "bf16" if bf16 else "no"
    if switch(arguments, "use_liger_kernel"):
        keys["loss"] = "fused"
    if (checkpointing := switch(arguments, "activation_checkpointing", "gradient_checkpointing")) is not None:
        keys["activation_checkpointing"] = "full" if checkpointing else "none"
    if evaluates(arguments):
        keys["eval_batch"] = DEFAULT_BATCH
    if arguments.get("per_device_eval_batch_size") is not None:
        keys["eval_batch"] = parse_value("eval_batch", arguments["per_device_eval_batch_size"])
    return keys


def readable_job_keys(values: Mapping[str, Any]) -> dict[str, Any]:
    """Like `job_keys`, passing over the values that mean nothing to us."""
    return job_keys({name: value for name, value in values.items() if _is_readable(name, value)})


def _is_readable(name: str, value: Any) -> bool:
    try:
        job_keys({name: value})
    except InputError:
        return False
    return True


def evaluates(arguments: Mapping[str, Any]) -> bool:
    return word(arguments.get("eval_strategy", "no")) not in ("no", "false") or bool(
        switch(arguments, "do_eval")
    )


def argument_value(key: str, value: Any) -> Any:
    """A job's value as the libraries spell it."""
    return (
        {"dtype": TORCH_DTYPES, "attention": _ATTENTION}.get(key, {}).get(value, value)
        if isinstance(value, str)
        else value
    )


def checkpointing_argument(job: Job) -> str:
    return (
        "activation_checkpointing"
        if has("activation_checkpointing_argument", job.versions)
        else "gradient_checkpointing"
    )


def as_flags(arguments: Mapping[str, Any]) -> list[str]:
    flags = []
    for name, value in arguments.items():
        values = value if isinstance(value, list | tuple) else [value]
        flags += [f"--{name}", *(item if isinstance(item, str) else json.dumps(item) for item in values)]
    return flags
