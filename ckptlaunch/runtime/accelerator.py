"""The moment that every script shares: `Accelerator.prepare`, which the Trainer calls too.

Here the model is compared with the plan and its blocks are checkpointed, before any wrapper goes around it.
"""

import dataclasses
import math
from typing import Any, get_args
from weakref import WeakSet

import torch
from accelerate.utils import DistributedDataParallelKwargs, DynamoBackend
from torch import nn

from ckptlaunch.common import patching
from ckptlaunch.job.choices import ALL_LINEAR, PEFT_DEFAULT_TARGETS, Precision
from ckptlaunch.job.origin import Origin
from ckptlaunch.libraries.understanding import unknown_in_live_objects
from ckptlaunch.runtime import generating, observe, towers
from ckptlaunch.runtime.blocks import checkpoints_itself, find_blocks, stop_own_checkpointing
from ckptlaunch.runtime.checkpointing import checkpoint_blocks
from ckptlaunch.runtime.compiling import compile_blocks
from ckptlaunch.runtime.layer_kernels import confirm_kernels
from ckptlaunch.runtime.pieces import tile_mlps
from ckptlaunch.runtime.rank import BAD_INPUT, Rank
from ckptlaunch.runtime.recorder import Recorder
from ckptlaunch.runtime.ring.ring_batches import padded_length
from ckptlaunch.runtime.trained_dtypes import keep_half_shards, settle_adapter_dtype


def install(rank: Rank, recorder: Recorder) -> None:
    watched: WeakSet[nn.Module] = WeakSet()
    if rank.spec.keeps_half_shards:
        keep_half_shards()

    @patching.around("accelerate:Accelerator.__init__")
    def configure(init: Any, accelerator: Any, *args: Any, **kwargs: Any) -> None:
        if rank.trainer is None and kwargs.get("mixed_precision") is not None:
            kwargs["mixed_precision"] = rank.settle(
                "mixed_precision", kwargs["mixed_precision"], explicit=True
            )
            rank.confirm_precision()
        init(accelerator, *args, **kwargs)
        _set_gradient_sync(rank, accelerator)

    @patching.around("accelerate:Accelerator.prepare_model")
    def prepare_teacher(original: Any, accelerator: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("evaluation_mode") and rank.trainer is not None and model is not rank.trainer.model:
            stop_own_checkpointing(model)
        return original(accelerator, model, *args, **kwargs)

    @patching.around("accelerate:Accelerator.prepare")
    def prepare(original: Any, accelerator: Any, *objects: Any, **kwargs: Any) -> Any:
        model = trained_model(objects)
        is_first = recorder.model is None
        # A script may train in stages, each with a Trainer and a model of its own.
        if model is None or not (is_first or model is getattr(rank.trainer, "model", None)):
            return original(accelerator, *objects, **kwargs)
        if model not in watched:
            watched.add(model)
            if rank.trainer is None:
                rank.note_unknown(unknown_in_live_objects(None, model))
            watch = _Watch(rank, recorder, model)
            watch.keep_own_checkpointing()
            settle_adapter_dtype(rank, model)
            towers.wrap_towers(model)
            towers.skip_backward_in_frozen_towers(model)
            if is_first:
                _compare(rank, accelerator, model, objects)
            _tile(rank, model)
            _compile(rank, accelerator, model, watch.blocks)
            rank.confirm_fit()
            watch.start()
        elif not rank.spec.layout.reentrant:
            stop_own_checkpointing(model)
        prepared = original(accelerator, *objects, **kwargs)
        position = next(index for index, given in enumerate(objects) if given is model)
        recorder.started(accelerator, prepared[position] if len(objects) > 1 else prepared, rank.trainer)
        return prepared


def _tile(rank: Rank, model: nn.Module) -> None:
    tiles = rank.spec.layout.mlp_tiles
    if tiles > 1 and not tile_mlps(model, tiles):
        rank.say(
            "no MLP is tiled, as the model has no dense one that is known to treat each token by itself."
        )
        rank.note("mlp_tiles", 1)


def _compile(rank: Rank, accelerator: Any, model: nn.Module, blocks: list[nn.Module]) -> None:
    if accelerator.state.dynamo_plugin.backend != DynamoBackend.NO or hasattr(model, "_orig_mod"):
        rank.confirm("compile", True)
    elif rank.spec.training.compile and rank.asked_for("compile"):
        compile_blocks(blocks)
        rank.confirm("compile", bool(blocks))


def _set_gradient_sync(rank: Rank, accelerator: Any) -> None:
    layout = rank.spec.layout
    if layout.ddp_bucket_view:
        accelerator.ddp_handler = accelerator.ddp_handler or DistributedDataParallelKwargs()
        accelerator.ddp_handler.gradient_as_bucket_view = True
    if layout.sync_each_batch or layout.overwrites_synced_gradients:
        accelerator.gradient_state.plugin_kwargs["sync_each_batch"] = layout.sync_each_batch
    plugin = getattr(accelerator.state, "fsdp_plugin", None)
    if layout.reduce_dtype and plugin is not None and plugin.mixed_precision_policy is not None:
        policy = plugin.mixed_precision_policy
        plugin.mixed_precision_policy = dataclasses.replace(
            policy, reduce_dtype=observe.DTYPES[layout.reduce_dtype]
        )


def trained_model(objects: tuple[Any, ...]) -> nn.Module | None:
    """The model that the optimizer steps; a teacher may be prepared beside it."""
    optimizers = [given for given in objects if isinstance(given, torch.optim.Optimizer)]
    stepped = {id(p) for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
    for model in (given for given in objects if isinstance(given, nn.Module)):
        if any(p.requires_grad and (not stepped or id(p) in stepped) for p in model.parameters()):
            return model
    return None


def compare_model(rank: Rank, model: nn.Module) -> None:
    """Holds the real model and its adapters against the plan."""
    config = getattr(model, "config", None)
    rank.model_config = config.to_dict() if config is not None and hasattr(config, "to_dict") else None
    keys = observe.model_keys(model)
    ours_or_stated = rank.added_adapters or rank.origins["lora_targets"] is not Origin.DEFAULT
    if ours_or_stated and rank.spec.training.lora_targets in (ALL_LINEAR, PEFT_DEFAULT_TARGETS):
        keys.pop("lora_targets", None)  # PEFT has spelled them out by now
    if keys.get("attention") == "eager" and not getattr(model, "_supports_sdpa", True):
        del keys["attention"]  # the estimator knows that it falls back
    if rank.spec.layout.strategy.partitions_on_load:
        keys.pop("dtype", None)  # zero.Init has cast the weights already
    if keys.get("labels") == rank.spec.training.head_outputs:
        del keys["labels"]
    if (trains_tower := towers.trains_tower(model)) is not None:
        keys["train_vision"] = trains_tower
    if "kbit_upcast" in keys:
        rank.note("kbit_upcast", keys.pop("kbit_upcast"))
    for key, value in keys.items():
        rank.confirm(key, value)


def _compare(rank: Rank, accelerator: Any, model: nn.Module, objects: tuple[Any, ...]) -> None:
    if accelerator.mixed_precision in get_args(Precision):
        rank.confirm("mixed_precision", accelerator.mixed_precision)
    if not rank.estimated:
        return
    compare_model(rank, model)
    if rank.trainer is None:
        if accelerator.gradient_accumulation_steps > 1:  # otherwise the loop may accumulate by hand
            rank.note("grad_accum", accelerator.gradient_accumulation_steps)
        for given in objects:
            if isinstance(given, torch.optim.Optimizer):
                note_optimizer(rank, given)


def note_optimizer(rank: Rank, optimizer: torch.optim.Optimizer) -> None:
    if name := observe.optimizer_name(optimizer):
        rank.note("optimizer", name)
    else:
        rank.note_unknown([type(optimizer).__name__])


class _Watch:
    """Checkpoints one trained model, and looks at its batches. Only they show how long its samples are."""

    def __init__(self, rank: Rank, recorder: Recorder, model: nn.Module) -> None:
        self.rank = rank
        self.recorder = recorder
        self.model = model
        self.blocks = find_blocks(model)  # before a wrapper goes around any
        self.tower_blocks = towers.tower_blocks(model)
        self._passes = 0

    @property
    def _may_checkpoint_more(self) -> bool:
        layout = self.rank.spec.layout
        is_pinned = self.rank.origins["activation_checkpointing"].is_named
        has_more = layout.checkpointed_layers(len(self.blocks)) < len(self.blocks)
        return has_more and not is_pinned and not layout.reentrant

    def keep_own_checkpointing(self) -> None:
        """Checkpoints every block if the script does so, and the estimate is not to be trusted."""
        rank = self.rank
        is_on = rank.script_checkpoints or checkpoints_itself(self.model)
        if is_on and rank.not_understood and self._may_checkpoint_more:
            rank.note("activation_checkpointing", "full")

    def start(self) -> None:
        self._checkpoint()
        self.model.register_forward_pre_hook(self._look, with_kwargs=True)

    def _checkpoint(self) -> None:
        layout = self.rank.spec.layout
        if layout.reentrant:
            return
        stop_own_checkpointing(self.model)
        if not layout.checkpoints:
            return
        if not self.blocks:
            self.rank.stop(
                "the model has no list of repeated blocks to checkpoint. Call checkpoint_blocks in the "
                "script, and plan with --activation-checkpointing none.",
                BAD_INPUT,
            )
        checkpoint_blocks(self.tower_blocks)
        count = layout.checkpointed_layers(len(self.blocks))
        self.recorder.checkpointed = checkpoint_blocks(
            self.blocks[:count],
            offload=layout.offload.activations,
            overlap=layout.offload_overlap,
            keep_last=count == len(self.blocks),
        )

    def __deepcopy__(self, memo: Any) -> "_Watch":
        return self  # a copy of the model copies its hooks

    def _look(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        kwargs = generating.batch_of_call(args, kwargs)
        batch = kwargs.get("input_ids", args[0] if args else None)
        is_training = module.training and torch.is_grad_enabled()
        if not (is_training and isinstance(batch, torch.Tensor) and batch.ndim >= 2):
            return
        if self.tower_blocks and self.rank.spec.layout.strategy.shards_weights:
            towers.check_ranks_agree(self.rank, kwargs, batch.device)
        if self._passes == 0 and checkpoints_itself(self.model):  # it was switched on after `prepare`
            self.keep_own_checkpointing()
            self._checkpoint()
        self._passes += 1
        if self._passes > self.rank.spec.grad_accum:  # an optimizer that was not prepared steps unseen
            self.rank.has_trained = True
        self._compare_batch(batch)

    def _compare_batch(self, batch: torch.Tensor) -> None:
        rank, spec = self.rank, self.rank.spec
        rows, length = batch.shape[:2]
        rows_per_sample = spec.training.task.sequences_per_sample
        if getattr(rank.trainer, "padding_free", False):  # TRL has joined the whole batch into one row
            rows = rank.trainer.args.per_device_train_batch_size * rows_per_sample
            length = math.ceil(length / rows)
        samples = max(rows // rows_per_sample, 1)
        self.recorder.saw_batch(samples, batch)
        confirm_kernels(rank, self.recorder)
        longest = spec.longest_row
        if (context := spec.mesh.context) > 1:  # the batch is this rank's piece
            length, longest = length * context, padded_length(longest, context)
        is_longer = not batch.is_floating_point() and length > longest
        is_larger = rank.trainer is None and samples > spec.layout.micro_batch
        if is_longer:
            rank.note("seq_len", length)
        if is_larger:
            rank.note("micro_batch", samples)
        if is_longer or is_larger:
            self._make_room()
            rank.confirm_fit()

    def _make_room(self) -> None:
        """Checkpoints every block once training is under way and a batch would not fit otherwise."""
        rank = self.rank
        # Under ZeRO-3, recomputing gathers weights, which one rank cannot do alone.
        can_act_alone = rank.spec.machine.gpus == 1 or not rank.spec.layout.strategy.partitions_on_load
        if rank.has_trained and can_act_alone and self._may_checkpoint_more:
            estimate = rank.estimate(rank.spec)
            if estimate is not None and not estimate.memory.fits:
                rank.note("activation_checkpointing", "full")
                self._checkpoint()
