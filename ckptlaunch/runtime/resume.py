"""Note each complete checkpoint of a Trainer, resume from the newest, and save one when asked to stop."""

import contextlib
import os
from pathlib import Path
from typing import Any

from ckptlaunch.common import patching
from ckptlaunch.runtime import fsdp1_adapters, optimizer_state, sharded_checkpoints
from ckptlaunch.runtime.checkpoint_files import damage, own_checkpoints, stamp, step_of
from ckptlaunch.runtime.preemption import surviving_sigterm
from ckptlaunch.runtime.rank import BAD_INPUT, Rank
from ckptlaunch.runtime.ranks_together import from_first_rank, true_on_any_rank, wait_for_all_ranks
from ckptlaunch.runtime.recorder import Recorder


class Checkpoints:
    """A run's checkpoints, by the number of the call of `train` that wrote them: a script may train in stages."""

    def __init__(self, rank: Rank, recorder: Recorder, survive_sigterm: bool) -> None:
        self.rank = rank
        self.recorder = recorder
        self.survive_sigterm = survive_sigterm
        self.noted: dict[str, dict[str, Any]] = recorder.folder.checkpoints.read() or {}
        self.job = recorder.folder.fixed_keys()  # a later `plan --out` may replace plan.json
        self.calls = 0
        self.run = 0  # tells this call's checkpoints from any others in the same output_dir
        self.awaiting_stamp: Path | None = None
        self.just_saved: Path | None = None

    def install(self) -> None:
        optimizer_state.install()
        if self.rank.spec.layout.uses_fsdp2:
            sharded_checkpoints.install(self.rank, self.recorder.folder.path)
        if self.rank.spec.layout.uses_fsdp1 and self.rank.spec.training.has_adapters:
            fsdp1_adapters.install(self.rank)
        patching.around("transformers:Trainer.train")(self._train)
        patching.around("transformers:Trainer._save_checkpoint")(self._save)
        patching.around("transformers:Trainer._save_rng_state")(self._save_last_part)
        patching.around("transformers:Trainer.evaluate")(self._evaluate)
        patching.around("transformers:Trainer._maybe_log_save_evaluate")(self._end_step)

    @property
    def last(self) -> dict[str, Any]:
        return self.noted.get(str(self.calls), {})

    def _train(
        self, original: Any, trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        self.calls += 1
        self.run = self.last.get("run", 0)
        if self.last and (newest := self._take_up_newest(trainer)):
            resume_from_checkpoint = str(newest)
        self.recorder.write(can_save=True)
        try:
            with surviving_sigterm(self.survive_sigterm):
                result = original(trainer, resume_from_checkpoint, *args, **kwargs)
        finally:
            self.recorder.write(can_save=False)
        self.recorder.phase = "finish"
        return result

    def _take_up_newest(self, trainer: Any) -> Path | None:
        """Finds the newest checkpoint of this call that is complete on every node."""
        args = trainer.args
        own = None
        if args.process_index == 0:
            own = own_checkpoints(self.last, Path(args.output_dir), bool(args.save_total_limit))
        ranks_writing_here = 1 if args.save_on_each_node else args.world_size
        newest_first: list[Path] = from_first_rank(own, args.device)
        for checkpoint in newest_first:
            fault = damage(checkpoint, ranks_writing_here) if args.local_process_index == 0 else None
            if not true_on_any_rank(fault is not None, args.device):
                self.rank.say(f"resuming from {checkpoint}")
                self._note(trainer, checkpoint)
                return checkpoint
            self.rank.say(f"passing over {checkpoint}: {fault or 'another node lacks it, or a part of it'}")
        if not self._later_stage(trainer):
            self.rank.stop(
                f"cannot resume, as {self.last['path']} is gone, damaged or saved over, and this run has no other "
                "complete checkpoint. Put it back, or drop --resume and name another in the script.",
                BAD_INPUT,
            )
        self.rank.say("this stage starts again, as a later one has taken the place of its checkpoints")
        return None

    def _later_stage(self, trainer: Any) -> dict[str, Any] | None:
        """The checkpoint of a later call in the same output_dir. A stage that is repeated must not push it out."""
        later = [entry for call, entry in self.noted.items() if int(call) > self.calls]
        output_dir = Path(trainer.args.output_dir)
        return next((entry for entry in reversed(later) if Path(entry["path"]).parent == output_dir), None)

    def _save(self, original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        if self._later_stage(trainer):
            return
        can_be_resumed = not trainer.args.save_only_model and trainer.hp_search_backend is None
        checkpoint = Path(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}")
        if can_be_resumed:
            # Not from `random`, whose state is the script's.
            self.run = self.run or from_first_rank(int.from_bytes(os.urandom(6)), trainer.args.device)
            self.awaiting_stamp = checkpoint
        with self.recorder.pause("save"):
            original(trainer, *args, **kwargs)
        if not can_be_resumed:
            return
        self._stamp(trainer)  # a subclass may have saved the random state in its own way
        wait_for_all_ranks(trainer.args.device)
        self.just_saved = checkpoint
        self._note(trainer, checkpoint)

    def _note(self, trainer: Any, checkpoint: Path) -> None:
        entry = {"path": str(checkpoint), "step": step_of(checkpoint)}
        if self.run:  # a checkpoint of release 0.1.0 belongs to no number
            entry |= {"run": self.run, "job": self.job}
        self.noted[str(self.calls)] = entry
        listing = self.recorder.folder.checkpoints
        if trainer.args.local_process_index == 0 and not listing.write(self.noted):
            self.rank.say(f"{listing.path} could not be written, so --resume may not find {checkpoint}")

    def _save_last_part(self, original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        original(trainer, *args, **kwargs)
        self._stamp(trainer)

    def _stamp(self, trainer: Any) -> None:
        checkpoint, self.awaiting_stamp = self.awaiting_stamp, None
        if checkpoint is None:
            return
        # Left alone, rank 0 would go on to remove older checkpoints while another rank may yet fail to write.
        wait_for_all_ranks(trainer.args.device)
        if trainer.args.should_save:
            stamp(checkpoint, self.run)

    def _evaluate(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        with self.recorder.pause("evaluation"):
            return original(*args, **kwargs)

    def _end_step(self, original: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        original(trainer, *args, **kwargs)
        asked_to_stop = true_on_any_rank(self.recorder.folder.stop_request.exists(), trainer.args.device)
        self._stamp_again(trainer)
        if asked_to_stop and not trainer.control.should_training_stop and trainer.hp_search_backend is None:
            self._save_and_stop(trainer)

    def _stamp_again(self, trainer: Any) -> None:
        """The script's callbacks may have changed the checkpoint that was just saved, or moved it away."""
        checkpoint, self.just_saved = self.just_saved, None
        if checkpoint and trainer.args.should_save:
            with contextlib.suppress(OSError):
                stamp(checkpoint, self.run)

    def _save_and_stop(self, trainer: Any) -> None:
        if self.last.get("step") != trainer.state.global_step:
            # A whole checkpoint, which pushes none of the script's own out.
            trainer.args.save_only_model = False
            trainer.args.save_total_limit = None
            trainer._save_checkpoint(trainer.model_wrapped, None)
            wait_for_all_ranks(trainer.args.device)
            self._stamp_again(trainer)
        self.recorder.write(saved_and_stopped=(self._later_stage(trainer) or self.last)["path"])
        # After a return, the script would save the model as if it were finished.
        raise SystemExit(0)
