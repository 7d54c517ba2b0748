"""Make a Trainer under ring attention learn and report what it would on whole sequences, or stop it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from accelerate.utils import send_to_device
from torch import nn

from ckptlaunch.common import patching
from ckptlaunch.job.origin import Origin
from ckptlaunch.runtime import split_obstacles
from ckptlaunch.runtime.rank import BAD_INPUT, Rank
from ckptlaunch.runtime.ranks_together import first_on_any_rank, has_peers
from ckptlaunch.runtime.ring.ring_batches import NO_LABEL, batch_obstacle, fingerprint, ready_for_the_ring
from ckptlaunch.runtime.ring.ring_obstacles import certain_obstacle
from ckptlaunch.runtime.stand_ins import Disguised, replaced_on
from ckptlaunch.runtime.trainer_loss import TrainerLoss

_KEY = "context_parallel"


class RingTrainers:
    """Patches the Trainer, for a plan whose ranks share sequences."""

    def __init__(self, rank: Rank, loss: TrainerLoss) -> None:
        self.rank = rank
        self.loss = loss
        self.size = rank.spec.mesh.context
        self._is_splitting = False
        self._trainers_split: Any = None

    def install(self) -> None:
        self._trainers_split = patching.look_up("transformers:Trainer._prepare_context_parallel_inputs")
        patching.around("transformers:Trainer._prepare_context_parallel_inputs")(self._split_for_training)
        patching.replace("accelerate.accelerator:_attach_context_parallel_hooks", by=self._hide_padding_from)
        patching.around("transformers:Trainer.train")(self._train)
        patching.around("transformers:Trainer.get_(eval|test)_dataloader")(_for_every_rank)
        patching.around("transformers:Trainer._get_num_items_in_batch")(self._count_labels)
        patching.around("transformers:Trainer.evaluation_loop")(self._evaluate)

    def _train(self, train: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        self._check(trainer)
        return train(trainer, *args, **kwargs)

    def _check(self, trainer: Any) -> None:
        if obstacle := certain_obstacle(trainer):
            self._give_up(obstacle)
        if doubt := split_obstacles.training_obstacle(trainer):
            if not self._is_the_users_choice:
                self._give_up(doubt)
            self.rank.say(f"{_KEY} {self.size} is applied as asked, and may change the result, as {doubt}.")

    @property
    def _is_the_users_choice(self) -> bool:
        origin = self.rank.origins[_KEY]
        return origin.is_named or origin in (Origin.STAND_IN, Origin.SCRIPT)

    def _give_up(self, why: str) -> NoReturn:
        rank = self.rank
        finding = f"{_KEY} {self.size} cannot be used with this script, as {why}."
        if self._is_the_users_choice or rank.has_trained:
            rank.stop(f"{finding} Change that, or pass --context-parallel 1.", BAD_INPUT)
        rank.note(_KEY, 1)
        rank.stop_for_new_plan(finding)

    def _count_labels(self, count: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        """The Trainer divides the ranks' total by a group's size in evaluation too, and some releases round down."""
        with replaced_on(trainer, "accelerator", Disguised(trainer.accelerator, parallelism_config=None)):
            total = count(trainer, *args, **kwargs)
        is_training = torch.is_grad_enabled()
        return total / self.size if total is not None and is_training else total

    def _split_for_training(self, _: Any, trainer: Any, model: nn.Module, batch: Any) -> tuple[Any, Any]:
        if not torch.is_grad_enabled():  # `_evaluate` sees to evaluation
            return nullcontext, batch
        batch = trainer._prepare_inputs(batch)
        obstacle = first_on_any_rank(batch_obstacle(batch), trainer.args.device)
        if obstacle := obstacle or _differs_within_the_group(trainer, batch):
            self._give_up(obstacle)
        return self._split(trainer, model, batch)

    def _split(self, trainer: Any, model: nn.Module, batch: Mapping[str, Any]) -> tuple[Any, Any]:
        """Returns the context in which this rank's piece runs, and the batch that the context cuts down to it."""
        ring, batch = self._trainers_split(trainer, model, ready_for_the_ring(batch, self.size))

        @contextmanager
        def splitting() -> Iterator[None]:
            self._is_splitting = True
            try:
                with ring():
                    yield
            finally:
                self._is_splitting = False

        return splitting, batch

    def _hide_padding_from(self, model: nn.Module) -> None:
        """accelerate drops the mask at each attention layer, in whole sequences too.

        By then the model has built it, at the square of the piece's length.
        """

        def hide_padding(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            mask = kwargs.get("attention_mask")
            if self._is_splitting and mask is not None:
                # With no mask at all, a piece's positions would be taken for those of packed samples.
                kwargs = kwargs | {"attention_mask": torch.ones_like(mask)}
            return args, kwargs

        def drop_mask(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            if self._is_splitting and kwargs.get("attention_mask") is not None:  # a compiled model builds one
                kwargs = kwargs | {"attention_mask": None, "is_causal": True}
            return args, kwargs

        model.register_forward_pre_hook(hide_padding, with_kwargs=True)
        for name, module in model.named_modules():
            if name.endswith("self_attn"):
                module.register_forward_pre_hook(drop_mask, with_kwargs=True, prepend=True)

    def _evaluate(self, loop: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        """Each rank has batches of its own, so that no sample counts twice in a metric or a prediction."""
        own_step = trainer.prediction_step
        can_split = (
            has_peers() and not certain_obstacle(trainer) and split_obstacles.evaluates_as_stock(trainer)
        )

        def step(model: nn.Module, batch: Any, prediction_loss_only: bool, **options: Any) -> Any:
            if can_split and prediction_loss_only:
                batch = trainer._prepare_inputs(batch)
                if not first_on_any_rank(batch_obstacle(batch), trainer.args.device):
                    return self._loss_by_turns(trainer, model, batch), None, None
            return own_step(model, batch, prediction_loss_only, **options)

        with replaced_on(trainer, "prediction_step", step):
            return loop(trainer, *args, **kwargs)

    @torch.no_grad()
    def _loss_by_turns(self, trainer: Any, model: nn.Module, own: Mapping[str, Any]) -> torch.Tensor:
        """The mean loss of this rank's batch. Its group goes through the batch of each of its ranks together."""
        group = _group(trainer)
        batches: list[Any] = [None] * self.size
        dist.all_gather_object(batches, send_to_device(dict(own), "cpu"), group)
        shares = []
        for batch in batches:
            splitting, piece = self._split(trainer, model, trainer._prepare_inputs(batch))
            labelled = (piece["shift_labels"] != NO_LABEL).sum()
            with splitting(), self.loss.chunked(trainer), trainer.compute_loss_context_manager():
                shares.append(trainer.compute_loss(model, piece, num_items_in_batch=labelled).float())
        losses = torch.stack(shares)
        dist.all_reduce(losses, group=group)
        # The Trainer multiplies each share by the number of ranks, as it expects them to be averaged.
        mean: torch.Tensor = losses[dist.get_rank(group)] / trainer.accelerator.num_processes
        return mean


def _for_every_rank(get_loader: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """With no mesh, accelerate deals batches out to the ranks rather than to the groups."""
    with patching.replace("accelerate:Accelerator._prepare_device_mesh", by=lambda _: None):
        return get_loader(trainer, *args, **kwargs)


def _group(trainer: Any) -> Any:
    return trainer.accelerator.torch_device_mesh["cp"].get_group()


def _differs_within_the_group(trainer: Any, batch: Mapping[str, Any]) -> str | None:
    if not has_peers():
        return None
    own = fingerprint(batch)
    largest = own.clone()
    dist.all_reduce(largest, dist.ReduceOp.MAX, _group(trainer))
    why = "the ranks that share a sequence were given different batches, by a random collator or a loader of its own"
    return first_on_any_rank(None if own.equal(largest) else why, trainer.args.device)
