"""Decide, as a Trainer begins to train, how its batch is split into passes.

The plan's split is in force only inside `train`. Before and after, the script sees its own arguments.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from ckptlaunch.common.units import gib
from ckptlaunch.job.origin import Origin
from ckptlaunch.libraries.trainer_table import TRAINER_DEFAULTS
from ckptlaunch.runtime import generating, split_obstacles
from ckptlaunch.runtime.collator_trial import Trial, try_collator
from ckptlaunch.runtime.rank import BAD_INPUT, Rank
from ckptlaunch.runtime.ranks_together import from_each_rank, has_peers
from ckptlaunch.runtime.regrouping import regroup


class Split(NamedTuple):
    """One rank's share of a step."""

    micro_batch: int
    grad_accum: int

    @classmethod
    def of(cls, samples: int, at_most: int, generated: int = 0) -> "Split":
        """The split of these samples with the largest passes up to a size. They divide what is `generated` too."""
        size = max(size for size in range(1, at_most + 1) if math.gcd(samples, generated) % size == 0)
        return cls(size, samples // size)

    @property
    def samples(self) -> int:
        return self.micro_batch * self.grad_accum

    def __str__(self) -> str:
        return f"{self.micro_batch} × {self.grad_accum}"


@contextlib.contextmanager
def planned_split(rank: Rank, trainer: Any) -> Iterator[None]:
    """Has the Trainer use the plan's split inside the block, unless that could change what it learns."""
    training = _Training(rank, trainer)
    training.choose()
    replaced = vars(trainer).get("get_train_dataloader")
    get_loader = trainer.get_train_dataloader

    def put_back() -> None:
        vars(trainer).pop("get_train_dataloader", None)
        if replaced is not None:
            trainer.get_train_dataloader = replaced

    def first_loader() -> Any:
        put_back()
        return training.loader(get_loader)

    trainer.get_train_dataloader = first_loader
    try:
        yield
    finally:
        put_back()
        training.restore()


def agreed(trial: Trial) -> Trial:
    """The most careful of the ranks' findings, which every rank must call for. Their data may differ."""
    if not has_peers():
        return trial
    trials = from_each_rank(trial)
    worst: Trial = max(trials, key=lambda each: (each.is_fatal, each.obstacle is not None))
    return worst._replace(longest=max(each.longest for each in trials))


class _Settings(NamedTuple):
    """The places in which a Trainer keeps its split."""

    argument: int
    loader_batch: int
    grad_accum: int
    steps_per_generation: int | None

    @classmethod
    def read(cls, trainer: Any) -> "_Settings":
        args = trainer.args
        return cls(
            argument=args.per_device_train_batch_size,
            loader_batch=trainer._train_batch_size,
            grad_accum=args.gradient_accumulation_steps,
            steps_per_generation=getattr(args, "steps_per_generation", None),
        )

    def write(self, trainer: Any) -> None:
        trainer.args.per_device_train_batch_size = self.argument
        trainer._train_batch_size = self.loader_batch
        trainer.args.gradient_accumulation_steps = self.grad_accum
        if self.steps_per_generation:
            trainer.args.steps_per_generation = self.steps_per_generation
            one_pass = self.argument * trainer.accelerator.num_processes
            trainer.args.generation_batch_size = one_pass * self.steps_per_generation


class _Training:
    """One call of `Trainer.train`."""

    def __init__(self, rank: Rank, trainer: Any) -> None:
        self.rank = rank
        self.trainer = trainer
        self.scripts_settings = _Settings.read(trainer)
        accelerator = trainer.accelerator
        self.ranks_per_batch = accelerator.num_processes if accelerator.split_batches else 1
        micro_batch = max(trainer._train_batch_size // self.ranks_per_batch, 1)
        self.as_written = Split(micro_batch, trainer.args.gradient_accumulation_steps)
        self.stands_for = _ranks_stood_for(rank, trainer, self.as_written)
        self.in_script = self.as_written._replace(grad_accum=self.as_written.grad_accum * self.stands_for)
        self.chosen = self.in_script
        self.regroups = False
        self.generated = 0  # by this rank at once

    def choose(self) -> None:
        rank = self.rank
        rank.own_split = None
        samples = _global_batch(rank, self.as_written, self.in_script) // rank.spec.mesh.data_parallel
        self.generated = self._generated_per_rank(samples)
        own = Split.of(samples, at_most=self.in_script.micro_batch, generated=self.generated)
        wanted = self._wanted(own)
        trial = agreed(self._try(own, wanted))
        if trial.longest > rank.spec.training.seq_len:
            rank.note("seq_len", trial.longest)
        if rank.split_is_allowed:
            self._refuse_if_fatal(trial, wanted)
            self.chosen = wanted
        elif trial.obstacle or rank.origins["micro_batch"].is_scripts_own:
            self.chosen = own
            rank.own_split = trial.obstacle or "the plan keeps it"
        else:
            self.chosen = wanted
        is_resplit = self.chosen != self.as_written and samples == self.in_script.samples
        self.regroups = is_resplit and not trial.obstacle and not self.generated
        self._apply(self.chosen)
        if self.chosen != wanted:
            way = f"`--micro-batch {wanted.micro_batch}` allows it, and may change the result"
            if trial.is_fatal:
                way = "With another collator, `--micro-batch` would allow it"
            rank.say(
                f"the script's own split of {own} stands, as {trial.obstacle}. "
                f"The plan's {wanted} {_gain(rank, wanted)}. {way}. "
                "A split is the micro-batch × the passes in a step."
            )

    def _generated_per_rank(self, samples: int) -> int:
        """The script's generation batch, which follows the global batch only if the script left it to do so."""
        if not generating.generates(self.trainer):
            return 0
        rank, settings = self.rank, self.scripts_settings
        passes = settings.steps_per_generation or settings.grad_accum
        follows = passes == settings.grad_accum and rank.spec.training.generation_batch is None
        generated = samples if follows else passes * self.as_written.micro_batch
        if not follows and rank.spec.training.generates:
            rank.confirm("generation_batch", generated * rank.spec.mesh.data_parallel)
        return generated

    def _wanted(self, own: Split) -> Split:
        """The plan's split of the global batch that is in force. Smaller passes than the plan's still fit."""
        rank = self.rank
        if rank.origins["micro_batch"].is_scripts_own and not rank.split_is_allowed:
            return own
        largest = rank.planned.layout.micro_batch
        if rank.not_understood and not rank.split_is_allowed:
            largest = min(largest, own.micro_batch)
        return Split.of(own.samples, at_most=largest, generated=self.generated)

    def _try(self, own: Split, wanted: Split) -> Trial:
        """Looks for an obstacle. Where the plan changes nothing, a later one may still want smaller passes."""
        trainer = self.trainer
        obstacle = split_obstacles.training_obstacle(trainer)
        dataset = trainer.train_dataset
        # A trainer that generates loads the same prompts at any split, and collates them only afterwards.
        if (
            self.generated
            or split_obstacles.is_stream(dataset)
            or not split_obstacles.loader_is_stock(trainer)
        ):
            return Trial(obstacle)
        other_size = 1 if wanted == own else wanted.micro_batch
        trial = try_collator(trainer, dataset, own.micro_batch, other_size)
        if not trial.is_fatal:
            trial = trial._replace(obstacle=obstacle or trial.obstacle)
        return trial._replace(obstacle=trial.obstacle or self._short_step_obstacle(own))

    def _short_step_obstacle(self, own: Split) -> str | None:
        """A loss that is a mean over each pass gives the samples of a short pass more weight."""
        trainer, args = self.trainer, self.trainer.args
        if split_obstacles.rows_per_sample(trainer) == 1:
            return None
        full_steps, left_over = divmod(self._samples_in_epoch(own), own.samples)
        if not left_over or 0 < args.max_steps <= full_steps:
            return None
        sizes = (own.micro_batch, self._wanted(own).micro_batch)
        if all(left_over % size == 0 or left_over < min(sizes) for size in sizes):
            return None
        return "an epoch ends in a short pass, whose samples its loss weighs more"

    def _samples_in_epoch(self, own: Split) -> int:
        """What one rank gets from the script's loader. accelerate repeats samples to give each rank as many."""
        ranks = self.rank.spec.mesh.data_parallel
        total = len(self.trainer.train_dataset)
        batches = total / (own.micro_batch * ranks)
        if self.trainer.args.dataloader_drop_last:
            return math.floor(batches / self.stands_for) * self.stands_for * own.micro_batch
        return total if ranks == 1 else math.ceil(batches) * own.micro_batch

    def _refuse_if_fatal(self, trial: Trial, wanted: Split) -> None:
        if trial.is_fatal and wanted.micro_batch != self.in_script.micro_batch:
            self._refuse(wanted, str(trial.obstacle))

    def _refuse(self, split: Split, why: str) -> None:
        self.rank.stop(
            f"the split {split} cannot be applied, as {why}. Leave micro_batch, grad_accum and global_batch "
            "out of the job, or change the batch in the script.",
            BAD_INPUT,
        )

    def _apply(self, split: Split) -> None:
        self.chosen = split
        settings = self.scripts_settings._replace(grad_accum=split.grad_accum)
        if split.micro_batch != self.in_script.micro_batch:
            size = split.micro_batch * self.ranks_per_batch
            settings = settings._replace(argument=size, loader_batch=size)
        if settings.steps_per_generation and self.generated:
            settings = settings._replace(steps_per_generation=self.generated // split.micro_batch)
        settings.write(self.trainer)
        self.applied = _Settings.read(self.trainer)
        _tell_deepspeed(self.trainer, split)
        self.rank.note_split(split.micro_batch, split.grad_accum)

    def loader(self, get_loader: Any) -> Any:
        """Builds the training loader, and makes sure that its batches are of the size that was chosen."""
        trainer = self.trainer
        # Older releases take it from the checkpoint that is resumed.
        if not trainer.args.auto_find_batch_size:
            trainer._train_batch_size = self.applied.loader_batch
        if self.regroups and (has_peers() or trainer.args.dataloader_drop_last):
            return self._regrouped(get_loader)
        loader = get_loader()
        size = None if self.generated else _batch_size(loader)  # that of a whole generation
        if size is not None and (size := max(size // self.ranks_per_batch, 1)) != self.chosen.micro_batch:
            self._accept_loaders_size(size)
        return loader

    def _regrouped(self, get_loader: Any) -> Any:
        in_force = _Settings.read(self.trainer)
        self.scripts_settings.write(self.trainer)
        loader = get_loader()
        in_force.write(self.trainer)
        regroup(loader, self._samples_in_epoch(self.in_script), self.chosen.micro_batch)
        return loader

    def _accept_loaders_size(self, size: int) -> None:
        """Goes on with a loader that ignores the Trainer's arguments, unless another batch was asked for."""
        rank = self.rank
        if self.chosen != self.in_script or rank.split_is_allowed:
            self._refuse(
                self.chosen, f"the script's loader makes batches of {size} whatever its arguments say"
            )
        real = Split(size, self.chosen.grad_accum)
        rank.refuse_if_demanded("global_batch", real.samples * rank.spec.mesh.data_parallel)
        _tell_deepspeed(self.trainer, real)
        rank.note_split(real.micro_batch, real.grad_accum)

    def restore(self) -> None:
        if self.chosen != self.as_written:
            self.scripts_settings.write(self.trainer)


def _ranks_stood_for(rank: Rank, trainer: Any, as_written: Split) -> int:
    """How many ranks' samples a group that shares its sequences must take, to keep the script's global batch."""
    has_own_mesh = getattr(trainer.args, "parallelism_config", None) is not None
    has_own_mesh |= rank.origins["context_parallel"] is Origin.COMMAND
    # As with the rendered training_args.yaml, whose accumulation is multiplied already.
    counts_groups = rank.asked_for("global_batch") and as_written.samples == rank.planned.samples_per_rank
    return 1 if has_own_mesh or counts_groups else rank.spec.mesh.context


def _global_batch(rank: Rank, as_written: Split, in_script: Split) -> int:
    """The script's global batch, unless the user has asked for another."""
    own = in_script.samples * rank.spec.mesh.data_parallel
    planned = rank.planned.training.global_batch
    is_explicit = as_written.samples != TRAINER_DEFAULTS["micro_batch"] * TRAINER_DEFAULTS["grad_accum"]
    is_pinned = rank.asked_for("micro_batch") and rank.asked_for("grad_accum") and rank.split_is_allowed
    if is_pinned or rank.origins["global_batch"] is Origin.FLAG:
        if is_explicit and own != planned:
            rank.say(f"global_batch: {own} → {planned}")
        return planned
    if rank.asked_for("global_batch") and not is_explicit:
        return planned
    rank.refuse_if_demanded("global_batch", own)
    return own


def _gain(rank: Rank, wanted: Split) -> str:
    """What the plan's split would do, against the one in force."""
    now = rank.estimate(rank.spec)
    then = rank.estimate(rank.spec.with_layout(micro_batch=wanted.micro_batch))
    if now is None or then is None:
        return "is not used"
    saved = now.memory.required_bytes - then.memory.required_bytes
    if saved > 0:
        return f"would need {gib(saved)} less memory"
    speed_up = then.speed.tokens_per_second_per_gpu / now.speed.tokens_per_second_per_gpu - 1
    return f"would be about {speed_up:.0%} faster" if speed_up >= 0.005 else "would be no faster"


def _batch_size(loader: Any) -> int | None:
    """The samples in each batch, if the loader says so. accelerate wraps its sampler."""
    sampler = getattr(loader, "batch_sampler", None)
    return getattr(sampler, "batch_size", None) or getattr(loader, "batch_size", None)


def _tell_deepspeed(trainer: Any, split: Split) -> None:
    """The Trainer filled DeepSpeed's "auto" values in when it was built, from the script's split."""
    if not trainer.is_deepspeed_enabled:
        return
    plugin = trainer.accelerator.state.deepspeed_plugin
    values = {
        "train_micro_batch_size_per_gpu": split.micro_batch,
        "gradient_accumulation_steps": split.grad_accum,
        "train_batch_size": split.samples * trainer.accelerator.num_processes,
    }
    plugin.deepspeed_config.update(values)
    mismatches = plugin.hf_ds_config.mismatches
    mismatches[:] = [line for line in mismatches if not any(f"ds {key}=" in line for key in values)]
