"""Make a Trainer obey the plan, whether its arguments were parsed or written in the script.

The arguments are changed as they are built: a callback comes too late to change the batch size.
"""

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
from ckptlaunch.models.families import known_shape
from ckptlaunch.runtime.adapters import add_adapters
from ckptlaunch.runtime.rank import Rank


def install(rank: Rank) -> None:
    @patching.around("transformers:TrainingArguments.__post_init__")
    def set_arguments(post_init: Any, args: Any) -> None:
        own = read_live_arguments(args)
        planned = {
            **_batch(rank, own),
            **_evaluation_batch(rank, own),
            **_training(rank, own),
            **_checkpointing(rank, args),
            **_distribution(rank, args),
        }
        vars(args).update(planned)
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


def _is_stock(model: Any) -> bool:
    """Whether it is one of transformers' own classes. A subclass may hold weights that it never uses."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    return type(base).__module__.startswith("transformers.")


def _batch(rank: Rank, own: LiveArguments) -> dict[str, Any]:
    """The plan's split of the global batch that is in force, which may not be the one that was planned for."""
    spec = rank.spec
    samples = _global_batch(rank, own) // spec.mesh.data_parallel
    may_split = spec.training.task.split_is_free or rank.asked_for("micro_batch")
    keeps_own_split = rank.origins["micro_batch"].is_scripts_own or not may_split
    if keeps_own_split and samples == own.samples_per_rank:
        micro_batch = own.values["micro_batch"]
    else:  # a smaller micro-batch than the plan's still fits
        micro_batch = max(size for size in range(1, spec.layout.micro_batch + 1) if samples % size == 0)
    split = {"micro_batch": micro_batch, "grad_accum": samples // micro_batch}
    for key, value in split.items():
        rank.note(key, value)
    return as_arguments(**split)


def _global_batch(rank: Rank, own: LiveArguments) -> int:
    in_script = own.samples_per_rank * rank.spec.mesh.data_parallel
    if not (rank.asked_for("micro_batch") and rank.asked_for("grad_accum")):
        return int(rank.settle("global_batch", in_script, explicit=own.sets_its_batch))
    pinned = rank.spec.training.global_batch
    if own.sets_its_batch and pinned != in_script:
        rank.say(f"global_batch: {in_script} → {pinned}, from the pinned micro_batch and grad_accum")
    return pinned


def _evaluation_batch(rank: Rank, own: LiveArguments) -> dict[str, Any]:
    is_ours_to_set = rank.origins["eval_batch"].overrules_script or not own.is_explicit("eval_batch")
    if rank.spec.eval_batch and is_ours_to_set:
        return {EVAL_BATCH: rank.spec.eval_batch}
    if own.evaluates:
        rank.confirm("eval_batch", own.values["eval_batch"])
    return {}


def _training(rank: Rank, own: LiveArguments) -> dict[str, Any]:
    """The arguments that decide what is trained. They change only where that was asked for."""

    def settled(key: str) -> Any:
        return rank.settle(key, own.values[key], explicit=own.is_explicit(key))

    arguments = as_arguments(optimizer=settled("optimizer"))
    # The plan replaces TRL's default of bf16 on a card without it.
    was_replaced = rank.origins["mixed_precision"] is Origin.PLANNER
    is_left_open = own.values["mixed_precision"] == "no" and not own.is_explicit("mixed_precision")
    planned = rank.spec.training.mixed_precision
    arguments |= precision_switches(planned if was_replaced or is_left_open else settled("mixed_precision"))
    if "seq_len" in own.values:
        arguments |= as_arguments(seq_len=settled("seq_len"))
    if rank.spec.training.uses_liger:
        arguments[LIGER] = True
    elif "loss" in own.values:
        rank.confirm("loss", own.values["loss"])
    return arguments


def _checkpointing(rank: Rank, args: Any) -> dict[str, Any]:
    """Switches the Trainer's off, as the plan's is applied to the model. The reentrant kind is left to the Trainer."""
    layout = rank.spec.layout
    name, *older_names = (name for name in CHECKPOINTING_SWITCHES if hasattr(args, name))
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
    if strategy.uses_deepspeed:
        arguments["use_cpu"] = False  # it would switch DeepSpeed off
    if rank.spec.machine.on_cpu:
        arguments["dataloader_pin_memory"] = False
    return arguments
