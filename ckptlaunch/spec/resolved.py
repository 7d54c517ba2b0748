"""The Spec: a job with nothing left open. What follows from its fields is a property, so it cannot go stale."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from ckptlaunch.hardware.machine import Machine
from ckptlaunch.job.choices import Dtype, FusedLoss
from ckptlaunch.job.strategies import Backend
from ckptlaunch.job.tasks import ReferencePass
from ckptlaunch.job.withholding import Withheld, withhold_secrets
from ckptlaunch.libraries.trainer_table import liger_switches
from ckptlaunch.spec.layout import FOLLOWS_MICRO_BATCH, Layout
from ckptlaunch.spec.mesh import Mesh
from ckptlaunch.spec.training import Training
from ckptlaunch.spec.widths import SINGLE, Widths, keeps_half_shards, widths_of

_CUDNN_MULTIPLE = 128


@dataclass(frozen=True, kw_only=True)
class Overrides:
    """What the user adds to the rendered files. Each field is the job key of the same name."""

    accelerate: Mapping[str, Any] = field(hash=False)
    deepspeed: Mapping[str, Any] = field(hash=False)
    env: Mapping[str, str] = field(hash=False)
    required_env: tuple[str, ...]
    slurm: Mapping[str, Any] = field(hash=False)

    @cached_property
    def _withheld(self) -> Withheld:
        return withhold_secrets({each.name: getattr(self, each.name) for each in fields(self)})

    @cached_property
    def public(self) -> "Overrides":
        """These as files hold them, with no secret."""
        job = dict(self._withheld.job)
        job["required_env"] = tuple(job["required_env"])
        return Overrides(**job)

    @property
    def variables(self) -> dict[str, str]:
        """What the ranks' environment gains: `env`, and the secrets that were taken out of the configs."""
        return {**self.env, **self._withheld.variables}

    @cached_property
    def fsdp2_replicas(self) -> int | None:
        """The copies of the model that the accelerate overrides ask FSDP2 for, if they count them."""
        if "parallelism_config" not in self.accelerate:
            return None
        from ckptlaunch.libraries.configs.overrides import read_overrides

        fsdp = read_overrides(self.accelerate, {}, fsdp_version=2).fsdp
        return fsdp.replicas if fsdp else None

    @cached_property
    def ring_gathers_keys(self) -> bool:
        """Whether the accelerate overrides have ring attention gather all keys and values, and not pass them on."""
        if "parallelism_config" not in self.accelerate:
            return False
        from ckptlaunch.libraries.configs.overrides import read_overrides

        exchange = read_overrides(self.accelerate, {}, fsdp_version=2).gathers_keys
        return exchange.given and bool(exchange.value)


@dataclass(frozen=True, kw_only=True)
class Spec:
    training: Training  # what
    machine: Machine  # on what
    layout: Layout  # how
    overrides: Overrides

    def with_layout(self, **changes: Any) -> "Spec":
        """The same training on the same machine, with some fields of the layout replaced."""
        layout = self.layout.changed(changes)
        return Spec(training=self.training, machine=self.machine, layout=layout, overrides=self.overrides)

    @cached_property
    def mesh(self) -> Mesh:
        return Mesh.over(self.machine.gpus, replicate=self._replicas, context=self.layout.context_parallel)

    @property
    def _replicas(self) -> int:
        machine, layout = self.machine, self.layout
        if not layout.strategy.is_sharded:
            return machine.gpus // layout.context_parallel
        if layout.uses_fsdp2 and (replicas := self.overrides.fsdp2_replicas):
            return replicas
        return machine.nodes if layout.strategy.shards_within_node else 1

    @property
    def launched_backend(self) -> Backend | None:
        """The library that the launcher sets up. A script that shards itself must be given none."""
        return self.layout.strategy.backend if self.training.uses_accelerate else None

    @property
    def launches_deepspeed(self) -> bool:
        return self.launched_backend is Backend.DEEPSPEED

    @property
    def uses_gloo(self) -> bool:
        """On GPUs, accelerate opens a gloo group beside NCCL's for the tensors that FSDP gathers on the host."""
        return self.machine.on_cpu or self.launched_backend is Backend.FSDP

    @property
    def samples_per_rank(self) -> int:
        """The samples that pass through one rank in an optimizer step."""
        return self.training.global_batch // self.mesh.data_parallel

    @property
    def grad_accum(self) -> int:
        """The passes of an optimizer step. As it is derived, no choice of micro-batch changes the global batch."""
        return self.samples_per_rank // self.layout.micro_batch

    @property
    def generation_batch(self) -> int | None:
        """The completions that all ranks generate at once."""
        training = self.training
        return training.generation_batch or (training.global_batch if training.generates else None)

    @property
    def generated_per_rank(self) -> int:
        """A rank's share of those. A smaller micro-batch does not make it smaller."""
        return (self.generation_batch or 0) // self.mesh.data_parallel

    @property
    def trained_per_generation(self) -> int:
        """The samples that a rank trains on from one generation to the next."""
        return self.generated_per_rank * (self.training.iterations or 1)

    @property
    def generations_per_step(self) -> float:
        return self.samples_per_rank / self.trained_per_generation if self.training.generates else 0

    @property
    def scores_old_policy(self) -> bool:
        """GRPO spares itself that pass unless an optimizer step comes between generating and training."""
        training = self.training
        if training.task.reference_pass is not ReferencePass.AFTER_GENERATION or not training.generates:
            return False
        outlives_a_step = self.samples_per_rank % self.trained_per_generation != 0
        corrects_vllm = training.vllm != "none" and not training.has("trl_corrects_vllm_in_the_loss")
        return training.task.always_scores_old_policy or outlives_a_step or corrects_vllm

    @property
    def gathers_whole_to_generate(self) -> bool:
        """Whether ZeRO-3 gathers all of the weights for `generate`, and takes its hooks off meanwhile."""
        layout = self.layout
        uses_generate = self.training.generates and self.training.vllm == "none"
        return uses_generate and layout.strategy.partitions_on_load and bool(layout.gather_for_generation)

    @property
    def generated_lengths(self) -> tuple[int, int]:
        """The prompt and the completion, as TRL pads them so that cuDNN's attention meets few shapes."""
        training = self.training
        has_cudnn = self.machine.gpu.generation in ("hopper", "blackwell") and training.attention == "sdpa"
        multiple = _CUDNN_MULTIPLE if has_cudnn and training.has("trl_pads_for_cudnn") else 1
        prompt, completion = (
            -(-length // multiple) * multiple
            for length in (training.prompt_len, training.completion_len or 0)
        )
        return prompt, completion

    @property
    def longest_row(self) -> int:
        """The tokens in a row of a training batch."""
        return sum(self.generated_lengths) if self.training.generates else self.training.seq_len

    @property
    def steps_per_generation(self) -> int | None:
        """The passes that one generation feeds."""
        return max(self.generated_per_rank // self.layout.micro_batch, 1) if self.training.generates else None

    @property
    def sequences_per_pass(self) -> int:
        return self.layout.micro_batch * self.training.task.sequences_per_sample

    @property
    def tokens_per_pass(self) -> int:
        return self.sequences_per_pass * self.training.seq_len

    @property
    def padded(self) -> bool:
        """Whether batches may hold padding. Unless that is stated, they do when they hold several samples."""
        if self.layout.padded == FOLLOWS_MICRO_BATCH:
            return self.layout.micro_batch > 1
        return self.layout.padded

    @property
    def eval_batch(self) -> int:
        """Samples in a pass of evaluation, or 0 for none. Unless that is stated, as many as in training."""
        if self.layout.eval_batch == FOLLOWS_MICRO_BATCH:
            return self.layout.micro_batch
        return self.layout.eval_batch

    @property
    def fused_loss(self) -> FusedLoss | None:
        """Whose code the loss is, if it is fused. A hand-written loop brings its own, which is taken for Liger's."""
        training = self.training
        if self.layout.loss != "fused":
            return None
        if training.uses_trl and training.has("trl_fused_head"):
            return "trl"
        return "liger" if training.kernels == "liger" or training.is_own_loop else "torch"

    @property
    def liger_arguments(self) -> dict[str, Any]:
        """Those by which a Trainer applies Liger as this job has it. TRL decides about Liger's loss by itself."""
        training = self.training
        if training.kernels != "liger" or training.is_own_loop:
            return {}
        return liger_switches(with_its_loss=self.layout.loss == "fused" or training.uses_trl)

    @property
    def hub_kernels_in_doubt(self) -> str | None:
        """Why the layers may stay plain although hub kernels are on.

        transformers puts them in when a model changes to training mode, if its first weight is then on a card.
        """
        if self.layout.weights_on_host:
            return "transformers may skip them for offloaded weights"
        if self.training.is_own_loop:
            return "a hand-written loop may not switch them on"
        if self.training.trust_remote_code:
            return "a checkpoint's own code does not use them"
        if not self.training.has("hub_kernels_by_default"):
            return "this release of transformers uses different ones"
        return None

    @property
    def relies_on_hub_kernels(self) -> bool:
        """Whether the estimate counts the memory that they save."""
        return self.training.kernels == "hub" and self.hub_kernels_in_doubt is None

    @cached_property
    def widths(self) -> Widths:
        return widths_of(self.training, self.layout)

    @property
    def keeps_half_shards(self) -> bool:
        """Whether the trained weights stay in bf16 where accelerate would make them fp32."""
        return keeps_half_shards(self.training, self.layout)

    @property
    def quant_storage(self) -> Dtype:
        """The float dtype that 4-bit weights are packed into, so that they can be sharded.

        FSDP2 and DeepSpeed cast every float weight to the mixed precision, which destroys packed bytes of another
        dtype. FSDP1 instead needs one dtype for all that it flattens together, and the Trainer stops it from casting.
        """
        precision = self.training.mixed_precision
        casts = self.layout.strategy.is_sharded and not self.layout.uses_fsdp1
        return precision if casts and precision != "no" else self.layout.dtype

    @property
    def shares_loaded_weights(self) -> bool:
        """Whether `run` has the ranks of a node keep one copy of the weights that loading makes."""
        strategy = self.layout.strategy
        if self.machine.gpus_per_node == 1 or strategy.partitions_on_load:
            return False
        if self.machine.on_cpu and not strategy.shards_weights:  # each rank goes on to train that very copy
            return False
        return self.training.uses_accelerate and self.training.has("weight_converters")

    @property
    def master_weights(self) -> bool:
        """Whether the optimizer steps fp32 weights: the trained ones themselves, or DeepSpeed's copy."""
        return self.layout.strategy.uses_deepspeed or self.widths.trained == SINGLE
