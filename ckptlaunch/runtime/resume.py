"""Note each complete checkpoint of a Trainer, resume from the last, and save one when asked to stop."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from ckptlaunch.common import patching
from ckptlaunch.runtime.preemption import surviving_sigterm
from ckptlaunch.runtime.rank import Rank
from ckptlaunch.runtime.recorder import Recorder


def install(rank: Rank, recorder: Recorder, survive_sigterm: bool) -> None:
    """Patches the Trainer. Checkpoints are listed by the number of the call of `train` that wrote them."""
    # Only this run's own are listed, so an older run's checkpoint in the same output_dir is never taken up.
    checkpoints: dict[str, dict[str, Any]] = recorder.folder.checkpoints.read() or {}
    calls = 0  # a script may train in stages

    @patching.around("transformers:Trainer.train")
    def train(
        original: Any, trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        nonlocal calls
        calls += 1
        if last := checkpoints.get(str(calls)):
            resume_from_checkpoint = last["path"]
            if not Path(last["path"], "trainer_state.json").is_file():
                rank.stop(
                    f"cannot resume, as {last['path']} is gone or is not on this node. Put it back, or drop --resume "
                    "and name another in the script.",
                    2,
                )
            rank.say(f"resuming from {last['path']}")
        recorder.write(can_save=True)
        try:
            with surviving_sigterm(survive_sigterm):
                result = original(trainer, resume_from_checkpoint, *args, **kwargs)
        finally:
            recorder.write(can_save=False)
        recorder.phase = "finish"
        return result

    @patching.around("transformers:Trainer._save_checkpoint")
    def save(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        with recorder.pause("save"):
            original(trainer, *args, **kwargs)
        if trainer.args.save_only_model or trainer.hp_search_backend is not None:
            return
        _wait_for_all_ranks(trainer)  # it is complete only when every rank has written its part
        step = trainer.state.global_step
        checkpoints[str(calls)] = {
            "path": str(Path(trainer.args.output_dir, f"checkpoint-{step}")),
            "step": step,
        }
        if trainer.args.local_process_index == 0:
            recorder.folder.checkpoints.write(checkpoints)

    @patching.around("transformers:Trainer.evaluate")
    def evaluate(original: Any, *args: Any, **kwargs: Any) -> Any:
        with recorder.pause("evaluation"):
            return original(*args, **kwargs)

    @patching.around("transformers:Trainer._maybe_log_save_evaluate")
    def save_and_stop_if_asked(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        original(trainer, *args, **kwargs)
        step = trainer.state.global_step
        asked_to_stop = _true_on_any_rank(trainer, recorder.folder.stop_request.exists())
        if not asked_to_stop or trainer.control.should_training_stop or trainer.hp_search_backend is not None:
            return
        if checkpoints.get(str(calls), {}).get("step") != step:
            # A whole checkpoint, which pushes none of the script's own out.
            trainer.args.save_only_model = False
            trainer.args.save_total_limit = None
            trainer._save_checkpoint(trainer.model_wrapped, None)
        recorder.write(saved_and_stopped=checkpoints[str(calls)]["path"])
        # After a return, the script would save the model as if it were finished.
        raise SystemExit(0)


def _wait_for_all_ranks(trainer: Any) -> None:
    _true_on_any_rank(trainer, true_here=False)  # no rank has the answer until all have given theirs


def _true_on_any_rank(trainer: Any, true_here: bool) -> bool:
    """Asks every rank, all of which must call this."""
    if not dist.is_initialized():
        return true_here
    votes = torch.tensor([int(true_here)], device=trainer.args.device)
    dist.all_reduce(votes)
    return bool(votes.item())
