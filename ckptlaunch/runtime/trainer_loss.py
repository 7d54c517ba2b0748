"""Give a Trainer the chunked loss, in the passes from which it takes nothing but the loss."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ckptlaunch.common import patching
from ckptlaunch.libraries.chunked_loss import loss_chunks
from ckptlaunch.runtime.logits_readers import logits_reader
from ckptlaunch.runtime.pieces import chunk_loss
from ckptlaunch.runtime.rank import Rank
from ckptlaunch.runtime.recorder import Recorder


class TrainerLoss:
    def __init__(self, rank: Rank, recorder: Recorder) -> None:
        self.rank = rank
        self.recorder = recorder
        self._checked: Any = None  # the last Trainer that was searched for a reader of the logits

    def install(self) -> None:
        patching.around("transformers:Trainer.train")(self._train)
        patching.around("transformers:Trainer.training_step")(self._training_step)
        patching.around("transformers:Trainer.prediction_step")(self._prediction_step)

    def _train(self, train: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        self._check(trainer)
        return train(trainer, *args, **kwargs)

    def _training_step(self, step: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        with self.chunked(trainer):
            return step(trainer, *args, **kwargs)

    def _prediction_step(
        self,
        step: Any,
        trainer: Any,
        model: Any,
        inputs: Any,
        prediction_loss_only: bool,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not prediction_loss_only:
            return step(trainer, model, inputs, prediction_loss_only, *args, **kwargs)
        with self.chunked(trainer):
            return step(trainer, model, inputs, prediction_loss_only, *args, **kwargs)

    @property
    def _is_wanted(self) -> bool:
        return self.rank.spec.fused_loss == "torch"

    def _check(self, trainer: Any) -> None:
        self._checked = trainer
        if self._is_wanted and (reader := logits_reader(trainer)):
            self._keep_the_logits(reader)

    def _keep_the_logits(self, why: str) -> None:
        self.rank.say(f"the loss is not chunked, as {why}. The script keeps its whole logits.")
        self.rank.note("loss", "plain")

    @contextmanager
    def chunked(self, trainer: Any) -> Iterator[None]:
        """Outside this block, the model returns its logits to whoever calls it."""
        if trainer is not self._checked:
            self._check(trainer)
        loss = chunk_loss(trainer.model) if self._is_wanted else None
        if loss is None:
            yield
            return
        spec = self.rank.spec
        if spec.layout.strategy.shards_weights and loss.head_has_layers:
            loss.chunks = loss_chunks(self.rank.planned.tokens_per_pass // spec.mesh.context)
        loss.is_on = loss.in_evaluation = True
        try:
            yield
        finally:
            loss.is_on = False
        if not trainer.model.training:
            return
        if loss.made_whole_logits or loss.last_pass_had_logits:
            self._keep_the_logits(
                "the model's own code does more with the logits than take their cross-entropy"
            )
            self.rank.confirm_fit()
        self.recorder.facts["chunked_loss"] = self._is_wanted and loss.chunked_passes > 0
