"""What a data set's lengths mean for one job: what is cut, what is padding, and how long it takes."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil
from typing import Any, NamedTuple

from ckptlaunch.data.batching import Spread, packed_row
from ckptlaunch.data.data_protocol import Coverage, Form, Lengths
from ckptlaunch.data.feeding import Feeding, Packing
from ckptlaunch.estimate.speed import estimate_speed
from ckptlaunch.job.tasks import Objective
from ckptlaunch.models.resolve import Shapes
from ckptlaunch.spec import Spec, Training

_PERCENTILES = {"shortest": 0, "median": 50, "p90": 90, "p99": 99}


def form_of(training: Training) -> Form:
    task = training.task
    if training.generates:
        return Form.PROMPT
    if task.scores_mismatched_pairs:
        return Form.UNPAIRED
    if task.sequences_per_sample > 1:
        return Form.PAIR
    return Form.INPUT if task.objective is Objective.SEQUENCE_SCORE else Form.SEQUENCE


class Reading(NamedTuple):
    """All that a plan keeps of its data. It holds for any layout."""

    lengths: Lengths
    feeding: Feeding
    unwritten_tokens: int  # that each sequence gains beyond the row's text: its images', and its completion


@dataclass(frozen=True)
class DataSummary:
    reading: Reading
    spec: Spec
    shapes: Shapes

    # The data as it is

    @cached_property
    def _samples(self) -> list[tuple[list[int], int]]:
        gain = self.reading.unwritten_tokens
        return [([each + gain for each in lengths], count) for lengths, count in self.reading.lengths.counts]

    @cached_property
    def spread(self) -> Spread:
        """Of each sample's longer sequence, before any cut."""
        return Spread((max(lengths), count) for lengths, count in self._samples)

    @property
    def longest_seen(self) -> int:
        return self.reading.lengths.longest_seen + self.reading.unwritten_tokens

    @property
    def longest(self) -> int | None:
        """None unless every sample was measured."""
        return self.longest_seen if self.reading.lengths.coverage is Coverage.ALL else None

    # What `seq_len` leaves of it

    @property
    def _seq_len(self) -> int:
        return self.spec.training.seq_len

    @property
    def drops_long_samples(self) -> bool:
        """TRL's RewardTrainer leaves out a pair that is too long, where the others cut it."""
        training = self.spec.training
        return form_of(training) is Form.PAIR and training.task.objective is Objective.SEQUENCE_SCORE

    @property
    def splits_long_samples(self) -> bool:
        return self.reading.feeding.packing in (Packing.SPLIT, Packing.WRAPPED)

    @cached_property
    def _kept(self) -> list[tuple[list[int], int]]:
        if self.splits_long_samples:
            return self._samples
        if self.drops_long_samples:
            return [(lengths, count) for lengths, count in self._samples if max(lengths) <= self._seq_len]
        return [([min(each, self._seq_len) for each in lengths], count) for lengths, count in self._samples]

    @property
    def is_empty(self) -> bool:
        return not self._kept

    @cached_property
    def _widths(self) -> Spread:
        return Spread((max(lengths), count) for lengths, count in self._kept)

    @cached_property
    def _tokens_per_sample(self) -> float:
        return _tokens_in(self._kept) / self._widths.samples

    @property
    def cut_share(self) -> float:
        return 0 if self.splits_long_samples else self.spread.share_over(self._seq_len)

    @property
    def lost_tokens_share(self) -> float:
        return 1 - _tokens_in(self._kept) / _tokens_in(self._samples)

    # The batches

    @property
    def _pads(self) -> bool:
        feeding = self.reading.feeding
        return not (feeding.packing or feeding.is_padding_free or self.spec.layout.padded is False)

    @property
    def _tokens_per_row(self) -> float:
        """A row is what `micro_batch` counts: a sample, or several that are packed together."""
        packing = self.reading.feeding.packing
        return packed_row(self.spread, self._seq_len, packing) if packing else self._tokens_per_sample

    @property
    def _sequences_per_row(self) -> int:
        return len(self._samples[0][0])

    @property
    def padding_share(self) -> float:
        """Of the tokens that the GPUs compute. Each batch is padded to its own longest sequence."""
        if not self._pads:
            return 0
        width = self._widths.longest_of(1 if self.reading.feeding.groups_by_length else self._micro_batch)
        return max(1 - self._tokens_per_sample / (self._sequences_per_row * width), 0)

    @property
    def _micro_batch(self) -> int:
        return self.spec.layout.micro_batch

    @property
    def _pass_width(self) -> float:
        """The length at which a pass takes as long as this data's do on average."""
        spec = self.spec
        if self.reading.feeding.packing:
            return self._tokens_per_row
        if self.reading.feeding.groups_by_length:
            return self._widths.mean
        meets_each_pass = spec.layout.strategy.shards_gradients or spec.layout.sync_each_batch
        passes = 1 if meets_each_pass else spec.grad_accum
        together = self._micro_batch if self._pads else 1
        batches = passes * self._micro_batch // together
        return self._widths.slowest_rank(
            padded_together=together, ranks=spec.mesh.data_parallel, batches=batches
        )

    # The whole run

    @property
    def _samples_per_epoch(self) -> float | None:
        samples = self.reading.lengths.samples
        if samples is None:
            return None
        taken = min(samples, self.reading.feeding.most_samples or samples)
        training = self.spec.training
        uses = (training.num_generations or 1) * (training.iterations or 1) if training.generates else 1
        return taken * uses * self._widths.samples / self.spread.samples

    @property
    def _tokens_per_step(self) -> float:
        return self.spec.training.global_batch * self._tokens_per_row

    @property
    def tokens(self) -> int | None:
        """To train on in all, without padding. None if the size of the set is not known."""
        if steps := self.reading.feeding.most_steps:
            return round(steps * self._tokens_per_step)
        if self._samples_per_epoch is None:
            return None
        return max(round(self.spec.training.epochs * self._samples_per_epoch * self._tokens_per_sample), 1)

    @property
    def steps(self) -> int | None:
        """Of the optimizer. Each epoch ends with a step of its own, however few samples are left."""
        if self.reading.feeding.most_steps or self._samples_per_epoch is None:
            return self.reading.feeding.most_steps
        rows = round(self._samples_per_epoch * self._tokens_per_sample / self._tokens_per_row)
        return ceil(self.spec.training.epochs * ceil(max(rows, 1) / self.spec.training.global_batch))

    @cached_property
    def step_seconds(self) -> float:
        shortened = _at_length(self.spec, self._pass_width)
        return estimate_speed(shortened, self.shapes).step_seconds

    @cached_property
    def tokens_per_second(self) -> float:
        """Of the data's own tokens, over all GPUs."""
        return self._tokens_per_step / self.step_seconds

    @cached_property
    def packing_speedup(self) -> float | None:
        """How many times as fast the same setup would be. None if it packs already, or its task cannot."""
        training = self.spec.training
        can_pack = training.task.is_next_token_loss and not self.reading.unwritten_tokens
        if self.reading.feeding.packing or not can_pack:
            return None
        packs = self.reading._replace(feeding=Feeding(packing=Packing.WHOLE))
        return replace(self, reading=packs).tokens_per_second / self.tokens_per_second

    def to_dict(self) -> dict[str, Any]:
        lengths = self.reading.lengths
        return {
            "samples": lengths.samples,
            "measured_samples": self.spread.samples,
            "coverage": lengths.coverage.value,
            "columns": list(lengths.columns),
            "lengths": {name: self.spread.percentile(percent) for name, percent in _PERCENTILES.items()}
            | {"mean": self.spread.mean, "longest": self.longest, "longest_seen": self.longest_seen},
            "cut_share": self.cut_share,
            "lost_tokens_share": self.lost_tokens_share,
            "padding_share": self.padding_share,
            "packing_speedup": self.packing_speedup,
            "tokens": self.tokens,
            "steps": self.steps,
            "step_seconds": self.step_seconds,
        }


def _tokens_in(samples: list[tuple[list[int], int]]) -> int:
    return sum(sum(lengths) * count for lengths, count in samples)


def _at_length(spec: Spec, width: float) -> Spec:
    """The same setup with shorter sequences, which its tiles and the ranks that share them still divide."""
    training = spec.training
    pieces = spec.layout.mlp_tiles * spec.layout.context_parallel
    seq_len = min(max(round(width / pieces), 1) * pieces, training.seq_len)
    return replace(spec, training=replace(training, seq_len=seq_len))
