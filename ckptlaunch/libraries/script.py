"""What can be read of a training script without running it: its trainer, its flags and its literal settings."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ckptlaunch.common.errors import InputError, shown
from ckptlaunch.job.choices import TrainerKind
from ckptlaunch.job.tasks import CLASSIFICATION, TASK_OF_TRL_TRAINER, Task, is_classifier_class
from ckptlaunch.job.values import word
from ckptlaunch.libraries.loop_hazards import Hazard, hazards_in
from ckptlaunch.libraries.objections import Objection, is_zero, objections_in
from ckptlaunch.libraries.own_parallelism import OwnParallelism, read_own_parallelism
from ckptlaunch.libraries.script_arguments import ArgumentsFile, is_one_file, parse_flags, read_arguments_file
from ckptlaunch.libraries.script_outline import Outline
from ckptlaunch.libraries.script_syntax import COMPUTED, Call, Syntax, read_syntax
from ckptlaunch.libraries.trainer_table import (
    ARGUMENTS,
    LORA_CONFIG_IN_TRL_NAMES,
    MODEL_CONFIG_ARGUMENTS,
    precision_switches,
)

_LIBRARY_PARSERS = ("TrlParser", "HfArgumentParser")
_PEFT_NAMES = {
    "get_peft_model",
    "LoraConfig",
    "PeftModel",
    "get_peft_config",
    "add_adapter",
    "AutoPeftModelForCausalLM",
}


@dataclass(frozen=True, kw_only=True)
class Script:
    command: tuple[str, ...]  # the file, or `-m` and the module
    file: Path
    arguments: tuple[str, ...]
    names: frozenset[str]  # every name and attribute that its source uses
    declared_flags: Mapping[str, str]  # as they are spelled, by their name with underscores
    flag_defaults: Mapping[str, Any]
    switches: frozenset[str]  # flags that take no value
    literals: Mapping[str, Any]  # constant keywords of its TrainingArguments or Accelerator, and its clipping
    model_keywords: Mapping[str, Any]  # likewise of the calls that make its model, in TRL's names
    computed: frozenset[str]  # the keywords of all those whose values only a run shows
    computes_batch: bool  # its batch size or accumulation is among them
    trainer_keywords: frozenset[str]  # those that it passes to a trainer
    own_trainers: tuple[str, ...]  # the classes that it derives from one
    trainer_methods: frozenset[str]  # those of a trainer's step that it replaces
    padding_sides: frozenset[str | None]  # that it gives to a tokenizer; None where only a run shows it
    optimizer_classes: tuple[str, ...]  # those that it makes itself
    peft_configs: tuple[str, ...]  # those that it uses

    @property
    def shows_training(self) -> bool:
        return self._library_trainer is not None or "from_pretrained" in self.names

    @property
    def trainer(self) -> TrainerKind | None:
        return "custom" if self.own_parallelism else self._library_trainer

    @cached_property
    def own_parallelism(self) -> OwnParallelism | None:
        """How it spreads itself over ranks, if it is seen to train through no Accelerator and no Trainer."""
        return None if self._library_trainer else read_own_parallelism(Outline(self.file), self.settings)

    @cached_property
    def hazards(self) -> tuple[Hazard, ...]:
        """Taking it for a hand-written Accelerator loop, the lines that may not survive sharding."""
        return tuple(hazards_in(Outline(self.file)))

    @cached_property
    def objections(self) -> tuple[Objection, ...]:
        return tuple(objections_in(self))

    @property
    def _library_trainer(self) -> TrainerKind | None:
        if not self.names.isdisjoint(TASK_OF_TRL_TRAINER):
            return "trl"
        if not self.names.isdisjoint(("Trainer", "Seq2SeqTrainer")):
            return "transformers"
        return "custom" if "Accelerator" in self.names else None

    @property
    def task(self) -> Task | None:
        for name, task in TASK_OF_TRL_TRAINER.items():
            if name in self.names:
                return task
        has_language_head = any(name.endswith(("LM", "LMHeadModel", "Generation")) for name in self.names)
        is_classifier = any(map(is_classifier_class, self.names)) and not has_language_head
        return CLASSIFICATION if is_classifier else None

    @property
    def distils_on_policy(self) -> bool:
        """Whether its student learns from completions that it generates itself."""
        return "DistillationTrainer" in self.names

    @property
    def generates(self) -> bool:
        return self.distils_on_policy or bool(self.task and self.task.usual_generations)

    @property
    def cuts_no_samples(self) -> bool:
        """Whether it tells TRL not to truncate, so that only the data says how long a sample can be."""
        return self.trainer == "trl" and word(self.settings.get("max_length", "")) in ("none", "null")

    @property
    def turns_balancing_off(self) -> bool:
        return is_zero(self.settings.get("router_aux_loss_coef"))

    @property
    def uses_library_parser(self) -> bool:
        return not self.names.isdisjoint(_LIBRARY_PARSERS)

    @property
    def has_model_config(self) -> bool:
        """Whether it takes TRL's flags for the model, its adapters and its quantisation."""
        return "ModelConfig" in self.names and self.uses_library_parser

    @property
    def mentions_peft(self) -> bool:
        return not self.names.isdisjoint(_PEFT_NAMES)

    @cached_property
    def flags(self) -> dict[str, str]:
        """The flags that it is known to take, as they are spelled, by their name with underscores."""
        flags = {name: f"--{name}" for name in parse_flags(self.arguments)}
        flags |= self.declared_flags
        if self.has_model_config:
            flags |= {name: f"--{name}" for name in MODEL_CONFIG_ARGUMENTS}
        return flags

    @cached_property
    def arguments_file(self) -> ArgumentsFile:
        return read_arguments_file(self.arguments, has_library_parser=self.uses_library_parser)

    @property
    def takes_only_a_file(self) -> bool:
        """Whether a file of arguments stands in place of any flags."""
        return is_one_file(self.arguments) and self.arguments_file.document is not None

    @cached_property
    def settings(self) -> dict[str, Any]:
        """What it sets explicitly, by argument name."""
        file = self.arguments_file.document
        return {**self.literals, **(file.data if file else {}), **parse_flags(self.arguments)}


def read_script(words: Sequence[str]) -> Script:
    """Reads a script's source. `words` is a file, or `-m` and a module, followed by the script's own arguments."""
    is_module = words[0] == "-m"
    if is_module and len(words) == 1:
        raise InputError("-m needs a module's name, as in `-m trl.scripts.sft`.")
    command = tuple(words[:2] if is_module else words[:1])
    file = _module_file(words[1]) if is_module else Path(words[0])
    syntax = read_syntax(file)
    settings = _agreed(syntax.settings_calls)
    adapters = {
        LORA_CONFIG_IN_TRL_NAMES.get(name, name): value
        for name, value in _agreed(syntax.adapter_calls).items()
    }
    of_the_model = _agreed(syntax.loading_calls) | _agreed(syntax.quantising_calls) | adapters
    computed = {name for name, value in (settings | of_the_model).items() if value is COMPUTED}
    return Script(
        command=command,
        file=file,
        arguments=tuple(words[len(command) :]),
        names=frozenset(syntax.names),
        declared_flags=syntax.flags,
        flag_defaults=syntax.flag_defaults,
        switches=frozenset(syntax.switches),
        literals=_literals(syntax),
        model_keywords={name: value for name, value in of_the_model.items() if name not in computed},
        computed=frozenset(computed),
        computes_batch=_computes_batch(syntax),
        trainer_keywords=frozenset(syntax.trainer_keywords),
        own_trainers=tuple(syntax.own_trainers),
        trainer_methods=frozenset(syntax.trainer_methods),
        padding_sides=frozenset(syntax.padding_sides),
        optimizer_classes=tuple(sorted(syntax.optimizer_classes)),
        peft_configs=tuple(
            sorted(name for name in syntax.from_peft & syntax.names if name.endswith("Config"))
        ),
    )


def _agreed(calls: Sequence[Call]) -> Call:
    """The keywords of some calls of one kind. Where they differ, only a run shows which call counts."""
    keywords = {name: value for call in calls for name, value in call.items()}
    return {
        name: value if all(name in call and call[name] == value for call in calls) else COMPUTED
        for name, value in keywords.items()
    }


def _literals(syntax: Syntax) -> dict[str, Any]:
    keywords = (item for call in syntax.settings_calls for item in call.items())
    literals = {name: value for name, value in keywords if value is not COMPUTED}
    if precision := literals.pop("mixed_precision", None):  # the Accelerator's
        literals |= precision_switches(precision)
    if syntax.clipping is not None:
        literals["max_grad_norm"] = syntax.clipping
    return literals


def _computes_batch(syntax: Syntax) -> bool:
    batch_keywords = (ARGUMENTS["micro_batch"].name, ARGUMENTS["grad_accum"].name)
    computed = {name for call in syntax.settings_calls for name, value in call.items() if value is COMPUTED}
    unpacks_options = any(name[0].isupper() for name in computed)
    return unpacks_options or not computed.isdisjoint(batch_keywords)


def _module_file(module: str) -> Path:
    """Finds a module without importing its package, which for TRL would import torch."""
    for folder in ("", *sys.path):
        base = Path(folder, *module.split("."))
        for path in (base.parent / f"{base.name}.py", base / "__main__.py"):
            if path.is_file():
                return path
    raise InputError(f"No module named {shown(module)} is installed. Check its name, or install its package.")
