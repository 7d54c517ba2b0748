"""The arguments that only some of TRL's trainers have, as job keys: generation, the reference and vLLM.

Their meaning depends on the task. `beta`, for one, switches GRPO's reference on, and only weighs DPO's.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

from ckptlaunch.common.errors import InputError
from ckptlaunch.job.schema import parse_value
from ckptlaunch.job.tasks import ReferencePass, Task
from ckptlaunch.job.values import boolean, word
from ckptlaunch.libraries.trainer_table import is_on
from ckptlaunch.libraries.versions import has

USUAL_PROMPT = 512  # TRL's limit while it had one; today a prompt is as long as it comes
PROMPT_LIMIT = "max_prompt_length"
PRECOMPUTE = "precompute_ref_log_probs"

# By job key, the argument that means the same.
GENERATION_ARGUMENTS = {
    "completion_len": "max_completion_length",
    "num_generations": "num_generations",
    "generation_batch": "generation_batch_size",
    "steps_per_generation": "steps_per_generation",
    "iterations": "num_iterations",
    "gather_for_generation": "ds3_gather_for_generation",
    "reward_models": "reward_model_name_or_path",
}
COLOCATE_ARGUMENTS = {
    "vllm_memory": "vllm_gpu_memory_utilization",
    "vllm_sleep": "vllm_enable_sleep_mode",
    "vllm_tensor_parallel": "vllm_tensor_parallel_size",
}
KEY_OF_TASK_ARGUMENT = {name: key for key, name in (GENERATION_ARGUMENTS | COLOCATE_ARGUMENTS).items()}
SERVER_ADDRESSES = ("vllm_server_base_url", "vllm_server_host")
TRL_COLOCATE_DEFAULTS = {"vllm_memory": 0.3, "vllm_sleep": False, "vllm_tensor_parallel": 1}
_SWITCHES = ("use_vllm", PRECOMPUTE)
_THIS_MACHINE = ("0.0.0.0", "127.0.0.1", "localhost")


def task_keys(arguments: Mapping[str, Any], task: Task, versions: Mapping[str, str]) -> dict[str, Any]:
    """What these arguments set explicitly for a task, as clean job values. One that cannot be read says nothing."""
    keys = _reference_keys(arguments, task)
    if not task.can_generate:
        return keys | _length_of_an_unmodelled_generation(arguments)
    keys |= _parsed(arguments, GENERATION_ARGUMENTS) | _vllm_keys(arguments, versions)
    if prompt := _length_in(arguments, PROMPT_LIMIT):
        keys["seq_len"] = prompt + keys.get("completion_len", default_completion(versions))
    return keys


def task_defaults(task: Task, versions: Mapping[str, str]) -> dict[str, Any]:
    """What the task's trainer does where its arguments are silent."""
    has_reference = task.usually_has_reference
    if task.reference_pass is ReferencePass.AFTER_GENERATION and not has(
        "trl_grpo_needs_no_reference", versions
    ):
        has_reference = True
    defaults: dict[str, Any] = {"reference": "computed" if has_reference else "none"}
    if task.usual_generations:
        defaults |= {
            "completion_len": default_completion(versions),
            "num_generations": task.usual_generations,
            "iterations": 1,
        }
    return defaults


def default_completion(versions: Mapping[str, str]) -> int:
    return 512 if has("trl_longer_completions", versions) else 256


def vllm_switches(mode: str) -> dict[str, Any]:
    return {"use_vllm": False} if mode == "none" else {"use_vllm": True, "vllm_mode": mode}


def is_readable_for_a_task(name: str, value: Any) -> bool:
    try:
        if name in _SWITCHES:
            boolean(value)
        elif name in KEY_OF_TASK_ARGUMENT:
            parse_value(KEY_OF_TASK_ARGUMENT[name], value)
    except InputError:
        return False
    return True


def _reference_keys(arguments: Mapping[str, Any], task: Task) -> dict[str, Any]:
    if task.reference_pass is ReferencePass.IN_THE_LOSS and arguments.get(PRECOMPUTE) is not None:
        return {"reference": "precomputed" if is_on(arguments, PRECOMPUTE) else "computed"}
    if task.reference_pass is ReferencePass.AFTER_GENERATION and arguments.get("beta") is not None:
        with contextlib.suppress(ValueError):
            return {"reference": "computed" if float(word(arguments["beta"])) else "none"}
        return {"reference": "computed"}
    return {}


def _vllm_keys(arguments: Mapping[str, Any], versions: Mapping[str, str]) -> dict[str, Any]:
    if not is_on(arguments, "use_vllm", if_unreadable=True):
        return {} if arguments.get("use_vllm") is None else {"vllm": "none"}
    # `vllm_device` is from the releases in which vLLM had a card of its own, as a server has.
    colocates_unasked = has("trl_colocates_by_default", versions) and "vllm_device" not in arguments
    mode = word(arguments.get("vllm_mode") or ("colocate" if colocates_unasked else "server"))
    if mode != "server":
        return {"vllm": "colocate", **_parsed(arguments, COLOCATE_ARGUMENTS)}
    addresses = [str(arguments[name]) for name in SERVER_ADDRESSES if arguments.get(name)]
    is_elsewhere = addresses and not any(name in addresses[0] for name in _THIS_MACHINE)
    return {"vllm": "server", "vllm_gpus": 0} if is_elsewhere else {"vllm": "server"}


def _length_of_an_unmodelled_generation(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The prompt and the completion together, where they are longer than any `max_length`."""
    completion = _length_in(arguments, GENERATION_ARGUMENTS["completion_len"])
    if completion is None:
        return {}
    together = completion + (_length_in(arguments, PROMPT_LIMIT) or USUAL_PROMPT)
    return {"seq_len": max(together, _length_in(arguments, "max_length") or 0)}


def _length_in(arguments: Mapping[str, Any], name: str) -> int | None:
    return _parsed(arguments, {"seq_len": name}).get("seq_len")


def _parsed(arguments: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    keys = {}
    for key, name in names.items():
        value = False if arguments.get(f"no_{name}") is True else arguments.get(name)
        if value is not None and word(value) != "none":
            with contextlib.suppress(InputError):
                keys[key] = parse_value(key, value)
    return keys
