"""A checkpoint that the launch cannot resume from, or only in part."""

import os
import re
from os.path import isdir
from pathlib import Path

from ckptlaunch.check.launch import Launch
from ckptlaunch.check.parallelism import stated
from ckptlaunch.check.rules.definition import Fault, Faults, rule
from ckptlaunch.common.errors import shown
from ckptlaunch.libraries.configs.settings import Setting

_RESUME = "resume_from_checkpoint"
_DEEPSPEEDS_FOLDER = "global_step"
_RANK_OF_A_SHARD = re.compile(r"zero_pp_rank_(\d+)_.*optim_states")
_AS_A_NEW_RUN = "start a new run from its weights"


def resumes(launch: Launch) -> Setting | None:
    """The argument by which the Trainer is asked to resume."""
    setting = launch.argument(_RESUME)
    return setting if _asks_to_resume(setting) and launch.trainer != "custom" else None


def resumes_anywhere(launch: Launch) -> Setting | None:
    """Likewise, where a constant in the script or a hand-written loop's own flag counts too."""
    setting = stated(launch, _RESUME)
    return setting if _asks_to_resume(setting) else None


def _asks_to_resume(setting: Setting) -> bool:
    return setting.switch is not False and str(setting.value).lower() not in ("", "none")


def _uses_deepspeed(launch: Launch) -> bool:
    return launch.deepspeed is not None or launch.names_deepspeed_file


def _names_in(folder: Path) -> list[str]:
    try:
        return sorted(os.listdir(folder))  # noqa: PTH208
    except (OSError, ValueError):
        return []


def _checkpoint(setting: Setting) -> Path | None:
    """The checkpoint's folder, if it is on this machine."""
    named = Path(str(setting.value))
    places = (named, Path(setting.file).parent / named)
    return next((place for place in places if isdir(place) and _names_in(place)), None)  # noqa: PTH112


@rule("warning")
def resume_from_weights_alone(launch: Launch) -> Faults:
    """A run resumes, and its checkpoints are written with `save_only_model`."""
    only_weights = launch.argument("save_only_model")
    if not (resumes(launch) and only_weights.switch):
        return
    if _uses_deepspeed(launch):
        outcome = "DeepSpeed stops when it is asked to resume from one"
    else:
        outcome = "a run that resumes from one starts its optimizer and its schedule again, with no error"
    message = f"Checkpoints that are written with save_only_model hold no optimizer state, so {outcome}."
    fix = f"Set save_only_model to false. If the checkpoint was written with it, {_AS_A_NEW_RUN}."
    yield Fault(only_weights, message, fix)


@rule("error", repaired_by_run=True)
def resume_checkpoint_mismatch(launch: Launch) -> Faults:
    """The checkpoint is on this machine, and lacks the state that this launch needs or has it for other GPUs."""
    setting = resumes(launch)
    folder = _checkpoint(setting) if setting else None
    if setting is None or folder is None:
        return
    names = _names_in(folder)
    checkpoint = shown(setting.value)
    steps = [name for name in names if name.startswith(_DEEPSPEEDS_FOLDER)]
    if "trainer_state.json" not in names and any(name.startswith("checkpoint-") for name in names):
        message = f"{checkpoint} is a folder of checkpoints, and the Trainer takes the path of one."
        yield Fault(setting, message, "Name one of its checkpoint-N folders.")
    elif _uses_deepspeed(launch) and not steps:
        message = f"{checkpoint} holds no DeepSpeed state, so the Trainer stops."
        yield Fault(setting, message, f"Resume as the checkpoint was written, or {_AS_A_NEW_RUN}.")
    elif _uses_deepspeed(launch):
        yield from _other_number_of_shards(launch, setting, folder / steps[-1])
    elif not any(name.startswith("optimizer") for name in names):
        if steps and not (launch.accelerate or launch.fsdp):
            return  # the launcher's config, which was not given, may turn DeepSpeed on
        message = (
            f"{checkpoint} holds no optimizer state that this launch can read, so the optimizer starts again."
        )
        yield Fault(setting, message, "Resume as the checkpoint was written.", "warning")


def _other_number_of_shards(launch: Launch, setting: Setting, step: Path) -> Faults:
    shards = {found[1] for name in _names_in(step) if (found := _RANK_OF_A_SHARD.search(name))}
    is_universal = launch.deepspeed and launch.deepspeed.at("checkpoint", "load_universal").switch
    nodes = launch.configs.counts["nodes"].positive or 1  # one of several may see only its own shards
    if shards and launch.gpus and launch.gpus != len(shards) and not is_universal:
        message = (
            f"{shown(setting.value)} holds ZeRO's state for {len(shards)} GPUs, and DeepSpeed cannot load it "
            f"on {launch.gpus}."
        )
        fix = f"Resume on {len(shards)} GPUs, or convert it to DeepSpeed's universal format."
        yield Fault(setting, message, fix, None if nodes == 1 else "warning")
