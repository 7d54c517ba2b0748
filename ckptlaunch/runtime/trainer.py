"""Make a Trainer obey the plan, whether its arguments were parsed or written in the script.

The arguments are changed as they are built: a callback comes too late to change the batch size.
"""

from typing import Any

from ckptlaunch.common import patching
from ckptlaunch.estimate.legacy import loss_is_liger
from ckptlaunch.libraries.arguments import DEFAULT_BATCH, evaluates
from ckptlaunch.models.families import known_shape
from ckptlaunch.planning.request import ASKED_FOR, FLAG, PLANNER, SCRIPT, SCRIPT_DEFAULT
from ckptlaunch.runtime.adapters import add_adapters
from ckptlaunch.runtime.rank import Rank


def install(rank: Rank) -> None:
    @patching.around("transformers:TrainingArguments.__post_init__")
    def set_arguments(post_init: Any, args: Any) -> None:
        _set_batch(rank, args)
        _set_training(rank, args)
        _set_checkpointing(rank, args)
        _set_distribution(rank, args)
        post_init(args)
        if rank.job.sync_each_batch:
            config = args.accelerator_config
            config.gradient_accumulation_kwargs = (config.gradient_accumulation_kwargs or {}) | {
                "sync_each_batch": True
            }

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
    """One of transformers' own classes, with or without adapters. A subclass may hold weights that it never uses."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    return type(base).__module__.startswith("transformers.")


def _set_batch(rank: Rank, args: Any) -> None:
    job, own = rank.job, args.per_device_train_batch_size * args.gradient_accumulation_steps
    explicit = own != DEFAULT_BATCH
    whole_split_pinned = all(rank.sources[key] in ASKED_FOR for key in ("micro_batch", "grad_accum"))
    total = job.global_batch if whole_split_pinned else rank.settle("global_batch", own * job.gpus, explicit)
    if whole_split_pinned and explicit and total != own * job.gpus:
        rank.say(f"global_batch: {own * job.gpus} → {total}, from the pinned micro_batch and grad_accum")
    samples = total // job.gpus
    # The script's batch may not be the one planned for. A smaller micro-batch than the plan's still fits.
    micro_batch = max(size for size in range(1, job.micro_batch + 1) if samples % size == 0)
    kept = rank.sources["micro_batch"] in (SCRIPT, SCRIPT_DEFAULT) or (
        job.task not in ("sft", "dpo") and not rank.asked_for("micro_batch")
    )
    if kept and samples == own:
        micro_batch = args.per_device_train_batch_size
    args.per_device_train_batch_size, args.gradient_accumulation_steps = micro_batch, samples // micro_batch
    rank.found("micro_batch", micro_batch, describes=True)
    rank.found("grad_accum", samples // micro_batch, describes=True)

    if job.eval_batch and (
        rank.sources["eval_batch"] == FLAG or args.per_device_eval_batch_size == DEFAULT_BATCH
    ):
        args.per_device_eval_batch_size = job.eval_batch
    elif evaluates(
        {"eval_strategy": getattr(args.eval_strategy, "value", args.eval_strategy), "do_eval": args.do_eval}
    ):
        rank.found("eval_batch", args.per_device_eval_batch_size)


def _set_training(rank: Rank, args: Any) -> None:
    """What the script trains: changed only where that was asked for."""
    defaults = type(args).__dataclass_fields__
    optimizer = getattr(args.optim, "value", args.optim)
    args.optim = rank.settle("optimizer", optimizer, optimizer != defaults["optim"].default)

    own = "fp16" if args.fp16 else "bf16" if args.bf16 else "no"
    # TRL turns bf16 on by itself, and the plan may have replaced that on a card without it.
    explicit = own != ("bf16" if defaults["bf16"].default is None else "no")
    replaced = rank.sources["mixed_precision"] == PLANNER or (own == "no" and not explicit)
    precision = rank.job.mixed_precision if replaced else rank.settle("mixed_precision", own, explicit)
    args.bf16, args.fp16 = precision == "bf16", precision == "fp16"

    if getattr(args, "max_length", None) is not None:
        args.max_length = rank.settle(
            "seq_len", args.max_length, args.max_length != defaults["max_length"].default
        )
    if loss_is_liger(rank.job):
        args.use_liger_kernel = True
    elif args.use_liger_kernel:
        rank.found("loss", "fused")


def _set_checkpointing(rank: Rank, args: Any) -> None:
    """Off, since the plan's is applied as the model is prepared. The reentrant kind is left to the Trainer."""
    stock = rank.job.reentrant and rank.job.activation_checkpointing != "none"
    name = (
        "activation_checkpointing" if hasattr(args, "activation_checkpointing") else "gradient_checkpointing"
    )
    args.gradient_checkpointing = args.gradient_checkpointing_kwargs = None  # the old names, where both exist
    setattr(args, name, stock)
    setattr(args, f"{name}_kwargs", {"use_reentrant": True} if stock else None)
    if getattr(args, "activation_offloading", False) and "activations" in rank.job.offload:
        args.activation_offloading = False  # only the innermost offloader would see a tensor


def _set_distribution(rank: Rank, args: Any) -> None:
    for name in ("fsdp", "deepspeed"):
        if getattr(args, name):
            rank.say(f"the script's own `{name}` setting is replaced by the plan's {rank.job.strategy}")
            setattr(args, name, None)
    args.use_cpu &= rank.job.backend != "deepspeed"  # it would switch DeepSpeed off
    args.dataloader_pin_memory &= rank.job.gpu_type != "cpu"
