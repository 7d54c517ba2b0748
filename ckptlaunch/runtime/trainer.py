"""Make a Trainer obey the plan, whether its arguments were parsed or written in the script.

Most arguments are changed as they are built. The batch is left until the Trainer uses it.
"""

import os
from typing import Any

from ckptlaunch.common import patching
from ckptlaunch.job.origin import Origin
from ckptlaunch.libraries.live_arguments import LiveArguments, read_live_arguments
from ckptlaunch.libraries.trainer_table import (
    CHECKPOINTING_SWITCHES,
    EVAL_BATCH,
    LIGER,
    as_arguments,
    precision_switches,
)
from ckptlaunch.libraries.understanding import unknown_in_live_objects
from ckptlaunch.models.families import known_shape
from ckptlaunch.runtime import generating
from ckptlaunch.runtime.adapters import add_adapters
from ckptlaunch.runtime.batch_split import Split, planned_split
from ckptlaunch.runtime.evaluation_batch import settle_evaluation_batch
from ckptlaunch.runtime.observe import base_model
from ckptlaunch.runtime.rank import BAD_INPUT, Rank
from ckptlaunch.runtime.recorder import Recorder
from ckptlaunch.runtime.ring.trainers import RingTrainers
from ckptlaunch.runtime.trainer_loss import TrainerLoss


def install(rank: Rank, recorder: Recorder) -> None:
    @patching.around("transformers:TrainingArguments.__post_init__")
    def set_arguments(post_init: Any, args: Any) -> None:
        own = read_live_arguments(args)
        planned = {
            **_batch_of_the_flags(rank, own),
            **_training(rank, own),
            **_precision(rank, own),
            **_checkpointing(rank, args),
            **_distribution(rank, args),
        }
        vars(args).update(planned)
        vars(args).update(generating.planned_arguments(rank, args))
        post_init(args)
        if rank.spec.layout.sync_each_batch:
            config = args.accelerator_config
            accumulation = config.gradient_accumulation_kwargs or {}
            config.gradient_accumulation_kwargs = accumulation | {"sync_each_batch": True}

    @patching.around("transformers:Trainer.__init__")
    def remember(init: Any, trainer: Any, model: Any = None, *args: Any, **kwargs: Any) -> None:
        rank.trainer = trainer
        arguments = args[0] if args else kwargs.get("args")
        if arguments is not None and arguments.ddp_find_unused_parameters is None and _is_stock(model):
            # With its own checkpointing off, the Trainer would search for unused weights on every step.
            shape = known_shape("the model", model.config.to_dict())
            arguments.ddp_find_unused_parameters = shape is None or not shape.uses_every_weight
        init(trainer, model if model is None else add_adapters(rank, model), *args, **kwargs)

    @patching.around("transformers:Trainer.train")
    def train(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        rank.trainer = trainer
        rank.note_unknown(unknown_in_live_objects(trainer.args, trainer.model, trainer))
        generating.compare_trainer(rank, trainer)
        own = read_live_arguments(trainer.args)
        if trainer.optimizer is None and "optimizer" in own.values:  # it may have been set since
            rank.note("optimizer", own.values["optimizer"])
        with planned_split(rank, trainer):
            if trainer.eval_dataset is not None and own.evaluates:
                settle_evaluation_batch(rank, trainer, trainer.eval_dataset)
            return original(trainer, *args, **kwargs)

    @patching.around("transformers:Trainer.get_eval_dataloader", "transformers:Trainer.get_test_dataloader")
    def evaluate(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        given = next(iter((*args, *kwargs.values())), None)
        dataset = trainer.eval_dataset if given is None or isinstance(given, str) else given
        if dataset is not None and not trainer.is_in_train:
            settle_evaluation_batch(rank, trainer, dataset)
        return original(trainer, *args, **kwargs)

    if rank.spec.training.generates and rank.spec.training.uses_trl:
        generating.install(rank, recorder)

    # These go around the patches above, since the split is chosen for the loss and the mesh that they find.
    loss = TrainerLoss(rank, recorder)
    loss.install()
    if rank.spec.mesh.context > 1 and not rank.spec.training.is_own_loop:
        RingTrainers(rank, loss).install()


def _is_stock(model: Any) -> bool:
    """Whether it is one of transformers' own classes. A subclass may hold weights that it never uses."""
    return type(base_model(model)).__module__.startswith("transformers.")


def _batch_of_the_flags(rank: Rank, own: LiveArguments) -> dict[str, Any]:
    """Gives the script a global batch or an evaluation batch that a flag asks for, as if it had been written there.

    It may work out its schedule from them.
    """
    arguments = {}
    spec = rank.planned
    # With fewer samples than ranks, the script's arguments cannot express the batch. `planned_split` still applies it.
    counts_groups = rank.origins["context_parallel"].comes_with_the_script
    ranks = spec.mesh.data_parallel if counts_groups else spec.mesh.ranks
    samples, left_over = divmod(spec.training.global_batch, ranks)
    if rank.origins["global_batch"] is Origin.FLAG and own.samples_per_rank != samples and not left_over:
        if own.sets_its_batch:
            rank.say(f"global_batch: {own.samples_per_rank * ranks} → {spec.training.global_batch}")
        split = Split.of(samples, at_most=own.values["micro_batch"])
        arguments = as_arguments(**split._asdict())
    if rank.origins["eval_batch"] is Origin.FLAG and spec.eval_batch:
        arguments[EVAL_BATCH] = spec.eval_batch
    return arguments


def _settled(rank: Rank, own: LiveArguments, key: str) -> Any:
    return rank.settle(key, own.values[key], explicit=own.is_explicit(key))


def _training(rank: Rank, own: LiveArguments) -> dict[str, Any]:
    """The arguments that decide what is trained. They change only where that was asked for."""
    arguments = as_arguments(optimizer=_settled(rank, own, "optimizer"))
    if "seq_len" in own.values:
        arguments |= as_arguments(seq_len=_settled(rank, own, "seq_len"))
    return arguments | _liger(rank, own)


def _liger(rank: Rank, own: LiveArguments) -> dict[str, Any]:
    if "kernels" not in own.values:
        return rank.spec.liger_arguments
    if rank.settle("kernels", "liger", explicit=True) != "liger":
        return {LIGER: False}
    rank.confirm("loss", own.values["loss"])
    return {}


def _precision(rank: Rank, own: LiveArguments) -> dict[str, bool]:
    origin, in_script = rank.origins["mixed_precision"], own.values["mixed_precision"]
    card_lacks_trls_default = origin is Origin.PLANNER and in_script == "bf16"
    # With both switches off, the Trainer takes the launcher's precision.
    is_left_to_the_command = origin is Origin.COMMAND and in_script == "no"
    if card_lacks_trls_default or is_left_to_the_command:
        precision = rank.spec.training.mixed_precision
    else:
        precision = _settled(rank, own, "mixed_precision")
    rank.confirm_precision()
    os.environ["ACCELERATE_MIXED_PRECISION"] = precision
    return precision_switches(precision)


def _checkpointing(rank: Rank, args: Any) -> dict[str, Any]:
    """Switches the Trainer's off, as the plan's is applied to the model. The reentrant kind is left to the Trainer."""
    layout = rank.spec.layout
    name, *older_names = (name for name in CHECKPOINTING_SWITCHES if hasattr(args, name))
    switches = [getattr(args, each) for each in (name, *older_names)]
    rank.script_checkpoints |= any(switches)
    is_on = layout.reentrant and layout.checkpoints
    arguments: dict[str, Any] = {name: is_on, f"{name}_kwargs": {"use_reentrant": True} if is_on else None}
    for older in older_names:
        arguments |= {older: None, f"{older}_kwargs": None}
    if layout.offload.activations and getattr(args, "activation_offloading", False):
        arguments["activation_offloading"] = False  # only the innermost offloader would see a tensor
    return arguments


def _distribution(rank: Rank, args: Any) -> dict[str, Any]:
    strategy = rank.spec.layout.strategy
    arguments: dict[str, Any] = {}
    for name in ("fsdp", "deepspeed"):
        if getattr(args, name):
            rank.say(f"the script's own `{name}` setting is replaced by the plan's {strategy.name}")
            arguments[name] = None
    if args.save_only_model and rank.spec.layout.checkpoint_format == "sharded":
        os.environ["FSDP_STATE_DICT_TYPE"] = "FULL_STATE_DICT"  # the Trainer refuses to pair it with shards
    if args.use_cpu and rank.is_launched and not rank.spec.machine.on_cpu:
        rank.stop(
            "the plan is for a GPU, but the script sets use_cpu. Remove it, or pass --gpu-type cpu.",
            BAD_INPUT,
        )
    if strategy.uses_deepspeed and rank.spec.machine.on_cpu:
        arguments["use_cpu"] = False  # it would switch DeepSpeed off
    if rank.spec.machine.on_cpu:
        arguments["dataloader_pin_memory"] = False
    return arguments
