"""The files that the release wrote, and ways to describe today's answers in the same terms."""

import inspect
import json
import pkgutil
import re
import shlex
import shutil
import signal
from pathlib import Path

from tests.support.commands import cli
from tests.support.launching import DISTURBED, TRAINING, Launch

RELEASE = Path(__file__).parent / "0.1.0"

# The keys inside these depend on what the planner or the script chose, and are not part of the format.
_FREE_MAPPINGS = ("change", "before", "stand_ins")
_JSON_TYPES = {
    type(None): None,
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_FSDP_CONFIG = """\
distributed_type: FSDP
num_processes: 8
mixed_precision: bf16
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_state_dict_type: FULL_STATE_DICT
"""
_SCRIPT = """\
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

samples = [{"input_ids": [5] * 32, "labels": [5] * 32}] * 64
arguments = TrainingArguments("out", per_device_train_batch_size=4, max_steps=4)
Trainer(AutoModelForCausalLM.from_pretrained("model"), arguments, train_dataset=samples).train()
"""

_RESUMABLE_JOB = (
    "--model model --mode full --seq-len 64 --global-batch 8 --gpus 2 --strategy ddp --micro-batch 2 "
    "--activation-checkpointing full --offload none --gpu-memory 2GiB --host-memory 4GiB --retries 1 --resume"
)
RESUMABLE_RUN = (
    *_RESUMABLE_JOB.split(),
    DISTURBED,
    "--model_name_or_path",
    "model",
    *TRAINING,
    "--save_steps",
    2,
)


def read_json(path):
    return json.loads(path.read_text())


def write_inputs(folder, tiny):
    """The files that the recorded commands name."""
    shutil.copytree(tiny / "model", folder / "model")
    (folder / "train.py").write_text(_SCRIPT)
    (folder / "fsdp.yaml").write_text(_FSDP_CONFIG)
    (folder / "faulty.yaml").write_text(_FSDP_CONFIG + "no_such_key: true\n")


def interrupted_run(folder, tiny):
    """Runs out of memory in step 3, is retried, and is asked to stop in step 4. Returns the run's folder."""
    shutil.copytree(tiny / "model", folder / "model")
    run = Launch(folder, *RESUMABLE_RUN, variables={"OOM_AT": "3", "PAUSE_AT": "4"})
    run.wait_until((folder / "paused-4").exists)
    run.process.send_signal(signal.SIGUSR1)
    run.ends_with(128 + signal.SIGUSR1)
    return folder / "run"


def key_types(value, path="$"):
    """The type at each place in a JSON value, as in `{"$.ranks[].steps": "number"}`. A null's type is None."""
    types = {path: _JSON_TYPES[type(value)]}
    if isinstance(value, list):
        inside = [(f"{path}[]", item) for item in value]
    elif isinstance(value, dict) and path.rpartition(".")[2] not in _FREE_MAPPINGS:
        inside = [(f"{path}.{key}", item) for key, item in value.items()]
    else:
        inside = []
    for item_path, item in inside:
        for place, kind in key_types(item, item_path).items():
            types[place] = types.get(place) or kind
    return types


def lost_keys(released, today):
    """The places in one result of `key_types` that a later one lacks, or holds another type at."""
    return [
        place for place, kind in released.items() if place not in today or kind not in (None, today[place])
    ]


def answer_to(command):
    """A command's exit code, and the keys of its JSON if it prints any."""
    result = cli(*shlex.split(command))
    if "--json" not in command:
        return {"exit_code": result.exit_code, "keys": {}}
    assert result.stdout, f"{command}\n{result.stderr}"
    return {"exit_code": result.exit_code, "keys": key_types(json.loads(result.stdout))}


def names_listed_by(command):
    """The first column of the table that `presets`, `models` or `gpus` prints."""
    _heading, *names = re.findall(r"(?m)^(\S+) {2}", cli(command).stdout)
    return names


def rules_in(tables):
    """The rules' names in the output of `python -m ckptlaunch.check.rules`."""
    return re.findall(r"(?m)^\| `([^`]+)` \|", tables)


def parameters_of(name):
    """The parameters of `module:function`, each with how it is passed and its default."""
    described = {}
    for position, parameter in enumerate(inspect.signature(pkgutil.resolve_name(name)).parameters.values()):
        facts = []
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            facts.append(f"position {position}")
        if parameter.kind in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            facts.append("keyword")
        if parameter.default is not parameter.empty:
            facts += ["optional", f"default {parameter.default!r}"]
        described[parameter.name] = facts
    return described
