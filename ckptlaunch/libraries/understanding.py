"""Name what ckptlaunch does not understand in a script's arguments, its source, or its real objects."""

from collections.abc import Collection, Iterator, Mapping
from enum import Enum
from typing import TYPE_CHECKING, Any, NamedTuple

from ckptlaunch.common.mappings import json_mapping
from ckptlaunch.job.tasks import TASK_OF_TRL_TRAINER, UNMODELLED_TASK
from ckptlaunch.job.values import word
from ckptlaunch.libraries import argument_classes as classes
from ckptlaunch.libraries.optimizers import MODELLED_CLASSES
from ckptlaunch.libraries.script_arguments import loose_words
from ckptlaunch.libraries.task_arguments import (
    GENERATION_ARGUMENTS,
    KEY_OF_TASK_ARGUMENT,
    PROMPT_LIMIT,
    is_readable_for_a_task,
)
from ckptlaunch.libraries.trainer_table import (
    CHECKPOINTING_SWITCHES,
    KEY_OF_ARGUMENT,
    LIGER_LAYERS_ONLY,
    LIGER_OPTIONS,
    PARALLELISM,
    evaluates,
    is_readable,
    parallel_sizes,
)

if TYPE_CHECKING:
    from ckptlaunch.libraries.script import Script

_OFF = ("none", "null", "false", "no", "0", "0.0", "", "[]", "{}", "()")
# A value that the script computes is no matter for doubt if one of these job keys is known.
_SETTLED_BY = {
    **{name: (key,) for name, key in (KEY_OF_ARGUMENT | KEY_OF_TASK_ARGUMENT).items()},
    "beta": ("reference",),
    "per_device_train_batch_size": ("micro_batch", "global_batch"),
    "gradient_accumulation_steps": ("grad_accum", "global_batch"),
    "bf16": ("mixed_precision",),
    "fp16": ("mixed_precision",),
    "quantization_config": ("mode",),
    "use_kernels": ("kernels",),
}


class Doubts(NamedTuple):
    """The names in a script that are not understood, by what it takes to settle them."""

    unknown: tuple[str, ...]  # nothing settles these
    until_run: tuple[str, ...]  # the script's own flags and computed values: a rehearsal shows what they do
    until_traced: tuple[str, ...]  # its own trainers: a rehearsal must also trace their steps

    def without(self, understood: Collection[str]) -> "Doubts":
        return Doubts(*(tuple(name for name in names if name not in understood) for names in self))

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.unknown, *self.until_run, *self.until_traced)))


def unknown_arguments(arguments: Mapping[str, Any]) -> Iterator[str]:
    """The names of the arguments that, at these values, are neither counted nor known to be harmless."""
    for name, value in arguments.items():
        if name in classes.HOLD_LOADING_ARGUMENTS and (inside := json_mapping(value)) is not None:
            yield from unknown_arguments(inside)
        elif not _is_understood(name, value):
            yield name


def _is_understood(name: str, value: Any) -> bool:
    if name not in classes.CLASSED:
        negated = name.removeprefix("no_")  # HfArgumentParser's way to turn a switch off
        return negated != name and negated in classes.CLASSED
    if name == GENERATION_ARGUMENTS["completion_len"] and value is not None and word(value) in _OFF:
        return False  # nothing then limits a completion
    if name in classes.HARMLESS or word(value) in _OFF:
        return True
    if name == LIGER_OPTIONS:
        return json_mapping(value) == LIGER_LAYERS_ONLY
    if name == "generation_kwargs":
        options = json_mapping(value)
        return options is not None and options.keys() <= classes.SAMPLING_OPTIONS
    if name == PARALLELISM:
        sizes = parallel_sizes(value)
        return sizes is not None and "cp" in sizes and sizes.keys() <= {"cp", "dp_shard"}
    if name in classes.UNDERSTOOD_VALUES:
        values = value if isinstance(value, list | tuple) else [value]
        return all(word(each) in classes.UNDERSTOOD_VALUES[name] for each in values)
    return name in classes.COUNTED and is_readable(name, value) and is_readable_for_a_task(name, value)


def doubts_about(script: "Script", known_keys: Collection[str]) -> Doubts:
    """What reading a script leaves open. `known_keys` are the job keys that the user has given."""
    own_flags = [name for name in script.declared_flags if name not in classes.CLASSED]
    arguments = {**script.flag_defaults, **script.model_keywords, **script.settings}
    of_the_libraries = {name: value for name, value in arguments.items() if name not in own_flags}
    unreadable = list(unknown_arguments(of_the_libraries))
    # A script may give a library's name to a flag of its own, with values of its own.
    own_flags += [name for name in unreadable if name in script.declared_flags and name in classes.COUNTED]
    unknown = [name for name in unreadable if name not in own_flags]
    unknown += [name for name in script.peft_configs if name not in classes.PEFT_CONFIGS]
    unknown += [name for name in script.optimizer_classes if name not in MODELLED_CLASSES]
    unknown += script.trainer_keywords & {"optimizer_cls_and_kwargs", *classes.OWN_GENERATION}
    unknown += _unmodelled_trainers(script.names, script.settings)

    until_run = [*own_flags, *_computed(script, known_keys), *_unread_words(script)]
    if script.own_parallelism:  # only a run shows its strategy, its batch and its precision together
        until_run.append("own_training_loop")
    if script.cuts_no_samples and "seq_len" not in known_keys:
        until_run.append("max_length")
    if script.generates:
        until_run += _open_about_generation(script, known_keys)
    if "compute_metrics" in script.trainer_keywords and evaluates(script.settings):
        until_run.append("compute_metrics")
    until_traced = [*script.own_trainers, *script.trainer_keywords & {"compute_loss_func"}]
    return Doubts(tuple(unknown), tuple(until_run), tuple(until_traced))


def _open_about_generation(script: "Script", known_keys: Collection[str]) -> Iterator[str]:
    if "seq_len" not in known_keys and PROMPT_LIMIT not in script.settings:
        yield "seq_len"  # TRL cuts no prompt, so only the data says how long one can be
    names_its_models = "reward_models" in known_keys or GENERATION_ARGUMENTS["reward_models"] in script.names
    if "reward_funcs" in script.trainer_keywords and not names_its_models:
        yield "reward_funcs"  # any of them may be a model


def _unread_words(script: "Script") -> Iterator[str]:
    if not script.takes_only_a_file:
        yield from loose_words(script.arguments)
    if "config" in script.settings and script.arguments_file.document is None:
        yield "config"


def _computed(script: "Script", known_keys: Collection[str]) -> Iterator[str]:
    """The arguments that can move memory, and whose values only a run shows."""
    # Such a value is nearly always that of the script's flag for the same thing.
    known = {*known_keys, *(KEY_OF_ARGUMENT[name] for name in script.flags if name in KEY_OF_ARGUMENT)}
    for name in sorted(script.computed):
        is_replaced = name.startswith(CHECKPOINTING_SWITCHES)  # by the plan's checkpointing
        only_weighs = name == "beta" and not (script.task and script.task.usual_generations)
        if (
            name not in classes.HARMLESS
            and not (is_replaced or only_weighs)
            and known.isdisjoint(_SETTLED_BY.get(name, ()))
        ):
            yield name


def _unmodelled_trainers(class_names: Collection[str], arguments: Mapping[str, Any]) -> Iterator[str]:
    for name in sorted(class_names):
        if TASK_OF_TRL_TRAINER.get(name) is UNMODELLED_TASK:
            yield name
    if "GKDTrainer" in class_names and "lmbda" not in arguments:
        yield from unknown_arguments({"lmbda": classes.ON_POLICY_SHARE_OF_GKD})


def unknown_in_live_objects(args: Any, model: Any, trainer: Any = None) -> list[str]:
    """What only the real objects show. `args` is the TrainingArguments; a loop has neither them nor a trainer."""
    arguments = _library_fields(args)
    names = list(unknown_arguments(arguments))
    for module in model.modules():
        for config in getattr(module, "peft_config", {}).values():
            names += _unknown_in_adapters(config)
    if trainer is not None:
        names += _unmodelled_trainers([kind.__name__ for kind in type(trainer).__mro__], arguments)
        names += [
            name
            for name in ("tools", "rollout_func", "environment_factories")
            if getattr(trainer, name, None)
        ]
        if _keeps_evaluation_logits(trainer, model):
            names.append("compute_metrics")
    return list(dict.fromkeys(names))


def _unknown_in_adapters(config: Any) -> Iterator[str]:
    if type(config).__name__ not in classes.PEFT_CONFIGS:
        yield type(config).__name__
        return
    options = _library_fields(config)
    options.pop("target_parameters", None)  # PEFT itself moves the targets on fused experts here
    yield from unknown_arguments(options)


def _library_fields(settings: Any) -> dict[str, Any]:
    """The fields that a library's dataclass declares. Those that a script's subclass adds are its own flags."""
    kinds = (
        kind
        for kind in type(settings).__mro__
        if kind.__module__.startswith(("transformers.", "trl.", "peft."))
    )
    fields = getattr(next(kinds, None), "__dataclass_fields__", {})
    values = {name: getattr(settings, name, None) for name, field in fields.items() if field.init}
    return {name: value.value if isinstance(value, Enum) else value for name, value in values.items()}


def _keeps_evaluation_logits(trainer: Any, model: Any) -> bool:
    """Whether the Trainer gathers a vocabulary of logits for every token of the evaluation set, on the GPU."""
    args = trainer.args
    is_reduced = (
        trainer.preprocess_logits_for_metrics or args.batch_eval_metrics or args.eval_accumulation_steps
    )
    has_vocabulary_head = getattr(model, "get_output_embeddings", lambda: None)() is not None
    return bool(trainer.compute_metrics and trainer.eval_dataset and has_vocabulary_head and not is_reduced)
