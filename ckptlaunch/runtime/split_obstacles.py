"""Why a Trainer's result may depend on how its batch is split into passes.

These are allow-lists: what is not known to be harmless is an obstacle. Each reason completes "..., as".
"""

import ast
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ckptlaunch.job.tasks import TASK_OF_TRL_TRAINER
from ckptlaunch.libraries.versions import installed_has
from ckptlaunch.runtime.generating import generates
from ckptlaunch.runtime.observe import base_model
from ckptlaunch.runtime.stock_code import is_stock, is_stock_class, names_used, own_methods

# A script may replace these, since they see neither a batch nor a loss.
_HARMLESS_METHODS = frozenset(
    """
    train log save_model save_state save_metrics log_metrics _save _save_checkpoint _save_optimizer_and_scheduler
    _load_from_checkpoint _load_best_model create_model_card push_to_hub floating_point_ops _prepare_dataset
    create_optimizer create_scheduler create_optimizer_and_scheduler get_decay_parameter_names
    """.split()  # noqa: SIM905
)
_EVALUATION_METHODS = frozenset(
    """
    evaluate predict evaluation_loop prediction_step get_eval_dataloader get_test_dataloader _get_eval_sampler
    """.split()  # noqa: SIM905
)
# Code that mentions one of these would see the plan's split where it expects the script's.
_NAMES_OF_THE_SPLIT = frozenset(
    """
    per_device_train_batch_size gradient_accumulation_steps train_batch_size _train_batch_size
    train_dataloader get_train_dataloader steps_per_generation
    """.split()  # noqa: SIM905
)
# Each of these is a sum over samples or tokens. The others sort the batch, or average its tokens.
_TRL_LOSSES = frozenset(
    """
    nll chunked_nll dft sigmoid sigmoid_norm hinge ipo exo_pair nca_pair robust bco_pair sppo_hard apo_zero
    apo_down discopop udpo grpo dapo dr_grpo cispo sapo luspo vespo
    """.split()  # noqa: SIM905
)
_TOKEN_LOSSES = ("ForCausalLMLoss", "ForMaskedLMLoss", "ForTokenClassification")
_STOCK_TRAINERS = ("Trainer", "Seq2SeqTrainer")
_PLAIN_SAMPLING = ("random", "sequential", "group_by_length")  # the last groups by whole steps
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def training_obstacle(trainer: Any) -> str | None:
    """The first reason to leave the training batch as the script splits it. The collator is tried apart."""
    checks = (_in_the_trainer, _in_the_callbacks, _in_the_loading, _in_the_model, loss_obstacles)
    return next((reason for check in checks for reason in check(trainer)), None)


def evaluation_obstacle(trainer: Any) -> str | None:
    """The first reason to leave the evaluation batch alone. The loss that is reported moves a little with it."""
    args = trainer.args
    if replaced := sorted(own_methods(trainer).keys() & _EVALUATION_METHODS):
        return f"the script has its own {replaced[0]}"
    if args.metric_for_best_model or any(_watches_evaluation(each) for each in _callbacks(trainer)):
        return "the results of evaluation steer its training"
    if generates(trainer):
        return "evaluation draws its completions from the seed that training goes on with"
    if args.dataloader_drop_last:
        return "dataloader_drop_last would drop other samples"
    if getattr(args, "batch_eval_metrics", False):
        return "its metrics are computed batch by batch"
    return training_obstacle(trainer)


def loader_is_stock(trainer: Any) -> bool:
    """Whether batches are made from the Trainer's data set and collator by the library's own code."""
    return own_methods(trainer).keys().isdisjoint({"get_train_dataloader", "_get_dataloader"})


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__len__")


def rows_per_sample(trainer: Any) -> int:
    task = TASK_OF_TRL_TRAINER.get(_stock_class(trainer).__name__)
    return task.sequences_per_sample if task else 1


def inner_model(trainer: Any) -> Any:
    """The model without its adapters' wrapper, or a distributed one."""
    return base_model(trainer.accelerator.unwrap_model(trainer.model))


def balances_experts(trainer: Any) -> bool:
    config: Any = getattr(inner_model(trainer), "config", None)
    text_config = config.get_text_config() if hasattr(config, "get_text_config") else config
    return getattr(trainer, "aux_loss_enabled", False) or getattr(text_config, "output_router_logits", False)


def evaluates_as_stock(trainer: Any) -> bool:
    return "prediction_step" not in own_methods(trainer)


def _stock_class(trainer: Any) -> type:
    return next(kind for kind in type(trainer).__mro__ if is_stock_class(kind))


def _in_the_trainer(trainer: Any) -> Iterator[str]:
    stock = _stock_class(trainer)
    task = TASK_OF_TRL_TRAINER.get(stock.__name__)
    if not (stock.__name__ in _STOCK_TRAINERS or (task and (task.split_is_free or generates(trainer)))):
        yield f"the loss of {stock.__name__} may depend on it"
    for name, method in own_methods(trainer).items():
        if hasattr(stock, name) and name not in _HARMLESS_METHODS | _EVALUATION_METHODS:
            yield f"the script has its own {name}"
        elif read := sorted(names_used(method) & _NAMES_OF_THE_SPLIT):
            yield f"the script's {name} uses {read[0]}"
    if trainer.compute_loss_func is not None:
        yield "the script has its own compute_loss_func"
    if trainer.args.auto_find_batch_size:
        yield "auto_find_batch_size chooses the batch"
    if "lomo" in trainer.args.optim or "layerwise" in trainer.args.optim:
        yield "its optimizer steps in every pass"
    if trainer.accelerator.gradient_accumulation_steps != 1 and not trainer.is_deepspeed_enabled:
        yield "its Accelerator accumulates gradients too"


def _callbacks(trainer: Any) -> list[Any]:
    return list(trainer.callback_handler.callbacks)


def _watches_evaluation(callback: Any) -> bool:
    method = own_methods(callback).get("on_evaluate")
    return method is not None and "should_training_stop" in names_used(method)


def _in_the_callbacks(trainer: Any) -> Iterator[str]:
    for callback in _callbacks(trainer):
        for name, method in own_methods(callback).items():
            if name == "on_substep_end":
                yield f"{type(callback).__name__} acts after every pass"
            elif read := sorted(names_used(method) & _NAMES_OF_THE_SPLIT):
                yield f"{type(callback).__name__} uses {read[0]}"


def _in_the_loading(trainer: Any) -> Iterator[str]:
    args, accelerator = trainer.args, trainer.accelerator
    if is_stream(trainer.train_dataset):
        yield "its data is a stream, which cannot be tried without using it up"
    sampling = getattr(args, "train_sampling_strategy", "random")
    if sampling not in _PLAIN_SAMPLING:
        yield f"its samples are drawn by {sampling}"
    if args.dataloader_num_workers > 1 and not getattr(args, "dataloader_in_order", True):
        yield "its batches come in no fixed order"
    if accelerator.split_batches or accelerator.dispatch_batches:
        yield "accelerate cuts its batches up between the ranks"
    if accelerator.num_processes > 1 and not accelerator.even_batches:
        yield "its ranks get uneven batches"


def _in_the_model(trainer: Any) -> Iterator[str]:
    checked = set()
    for module in trainer.model.modules():
        kind = type(module)
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            yield "the model has batch normalisation"
        if (kind not in checked and not is_stock(kind.forward)) or not is_stock(vars(module).get("forward")):
            yield f"the code of {kind.__name__} is not a library's own"
        if not all(is_stock(hook) for name in _HOOKS for hook in getattr(module, name).values()):
            yield f"the script has a hook on {kind.__name__}"
        checked.add(kind)
    if balances_experts(trainer):
        yield "the experts' balancing loss is taken over each pass"


def loss_obstacles(trainer: Any) -> Iterator[str]:
    is_trls = _stock_class(trainer).__name__ in TASK_OF_TRL_TRAINER
    if is_trls:
        kinds = getattr(trainer.args, "loss_type", None)
        for kind in [kinds] if isinstance(kinds, str) else kinds or ():
            if kind not in _TRL_LOSSES:
                yield f"the loss {kind} is taken over each pass"
    if generates(trainer):
        yield from _in_the_entropy(trainer.args)
        return
    if rows_per_sample(trainer) > 1:  # a mean over pairs, which holds as long as the passes are of one size
        return
    scales_itself = getattr(trainer, "loss_is_scaled_for_ga", None) is not False
    if not (trainer.model_accepts_loss_kwargs and scales_itself):
        yield "the model's loss is a mean over each pass"
    elif trainer.label_smoother is not None:
        smoother = trainer.label_smoother.__call__
        if not is_stock(smoother) or "num_items_in_batch" not in inspect.signature(smoother).parameters:
            yield "label smoothing takes a mean over each pass"
    elif not (is_trls and installed_has("trl_fused_head")) and not _sums_over_tokens(inner_model(trainer)):
        yield f"the loss of {type(inner_model(trainer)).__name__} is not known to be a mean over the whole step"


def _in_the_entropy(args: Any) -> Iterator[str]:
    if getattr(args, "top_entropy_quantile", 1) < 1:
        yield "top_entropy_quantile ranks the tokens of each pass"
    if getattr(args, "entropy_coef", 0) or getattr(args, "use_adaptive_entropy", False):
        yield "the entropy bonus is a mean over each pass"


def _sums_over_tokens(model: Any) -> bool:
    """Whether the model's loss is only a stock one over tokens, to which it passes the count for the step.

    Many models accept that count and ignore it, so the source of `forward` is read.
    """
    function = getattr(model, "loss_function", None)
    if not is_stock(function) or getattr(function, "__name__", None) not in _TOKEN_LOSSES:
        return False
    if type(model).forward.__module__.startswith("liger_kernel."):
        return True
    try:
        forward = ast.parse(textwrap.dedent(inspect.getsource(type(model).forward)))
    except (OSError, SyntaxError):
        return False
    values = [value for value in _values_of_loss(forward) if not isinstance(value, ast.Constant)]
    return bool(values) and all(map(_passes_the_count_on, values))


def _values_of_loss(node: ast.AST) -> Iterator[ast.expr]:
    """What is assigned or added to `loss`, but for the balancing loss, which is known to be off."""
    if isinstance(node, ast.If) and any(
        name in ast.unparse(node.test) for name in ("router_logits", "aux_loss")
    ):
        return
    if isinstance(node, ast.Assign | ast.AugAssign):
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        if any(ast.unparse(target) == "loss" for target in targets):
            yield node.value
    for child in ast.iter_child_nodes(node):
        yield from _values_of_loss(child)


def _passes_the_count_on(value: ast.expr) -> bool:
    if not isinstance(value, ast.Call) or ast.unparse(value.func) != "self.loss_function":
        return False
    return any(keyword.arg in (None, "num_items_in_batch") for keyword in value.keywords)
