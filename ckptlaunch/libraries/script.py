"""What can be read of a training script without running it: its trainer, its flags and its literal settings."""

import ast
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ckptlaunch.common.documents import read_text
from ckptlaunch.common.errors import InputError, shown
from ckptlaunch.job.choices import TrainerKind
from ckptlaunch.job.tasks import TASK_OF_TRL_TRAINER, Task
from ckptlaunch.libraries.script_arguments import parse_flags, script_arguments
from ckptlaunch.libraries.trainer_table import ARGUMENTS, MODEL_CONFIG_ARGUMENTS, precision_switches

_TRL_CONFIGS = {trainer.replace("Trainer", "Config") for trainer in TASK_OF_TRL_TRAINER}
_TAKE_SETTINGS = {"TrainingArguments", "Seq2SeqTrainingArguments", "Accelerator", *_TRL_CONFIGS}
_LIBRARY_PARSERS = ("TrlParser", "HfArgumentParser")
_PEFT_NAMES = {
    "get_peft_model",
    "LoraConfig",
    "PeftModel",
    "get_peft_config",
    "add_adapter",
    "AutoPeftModelForCausalLM",
}
_UNPACKED = None  # the name that the syntax tree gives to `**options`


@dataclass(frozen=True, kw_only=True)
class Script:
    command: tuple[str, ...]  # the file, or `-m` and the module
    arguments: tuple[str, ...]
    names: frozenset[str]  # every name and attribute that its source uses
    declared_flags: Mapping[str, str]  # as they are spelled, by their name with underscores
    flag_defaults: Mapping[str, Any]
    switches: frozenset[str]  # flags that take no value
    literals: Mapping[str, Any]  # constant keywords of its TrainingArguments or Accelerator, and its clipping
    computes_batch: bool  # its batch size or accumulation comes from a value that only a run shows

    @property
    def shows_training(self) -> bool:
        return self.trainer is not None or "from_pretrained" in self.names

    @property
    def trainer(self) -> TrainerKind | None:
        if not self.names.isdisjoint(TASK_OF_TRL_TRAINER):
            return "trl"
        if not self.names.isdisjoint(("Trainer", "Seq2SeqTrainer")):
            return "transformers"
        return "custom" if "Accelerator" in self.names else None

    @property
    def task(self) -> Task | None:
        return next((task for name, task in TASK_OF_TRL_TRAINER.items() if name in self.names), None)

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
    def settings(self) -> dict[str, Any]:
        """What it sets explicitly, by argument name."""
        return {**self.literals, **script_arguments(self.arguments)}


def read_script(words: Sequence[str]) -> Script:
    """Reads a script's source. `words` is a file, or `-m` and a module, followed by the script's own arguments."""
    is_module = words[0] == "-m"
    if is_module and len(words) == 1:
        raise InputError("-m needs a module's name, as in `-m trl.scripts.sft`.")
    command = tuple(words[:2] if is_module else words[:1])
    source = _Source()
    for node in _nodes(_module_file(words[1]) if is_module else Path(words[0])):
        source.read(node)
    if "mixed_precision" in source.literals:  # the Accelerator's
        source.literals |= precision_switches(source.literals.pop("mixed_precision"))
    batch_keywords = (_UNPACKED, ARGUMENTS["micro_batch"].name, ARGUMENTS["grad_accum"].name)
    return Script(
        command=command,
        arguments=tuple(words[len(command) :]),
        names=frozenset(source.names),
        declared_flags=source.flags,
        flag_defaults=source.flag_defaults,
        switches=frozenset(source.switches),
        literals=source.literals,
        computes_batch=not source.computed_keywords.isdisjoint(batch_keywords),
    )


@dataclass
class _Source:
    """Gathers what a script's syntax shows, one node at a time."""

    names: set[str] = field(default_factory=set)
    flags: dict[str, str] = field(default_factory=dict)
    flag_defaults: dict[str, Any] = field(default_factory=dict)
    switches: set[str] = field(default_factory=set)
    literals: dict[str, Any] = field(default_factory=dict)
    computed_keywords: set[str | None] = field(default_factory=set)

    def read(self, node: ast.AST) -> None:
        if isinstance(node, ast.Name):
            self.names.add(node.id)
        elif isinstance(node, ast.Attribute):
            self.names.add(node.attr)
        elif isinstance(node, ast.Call):
            self._read_call(node)
        elif isinstance(node, ast.ClassDef) and any(
            "dataclass" in ast.unparse(d) for d in node.decorator_list
        ):
            self._read_dataclass(node)

    def _read_call(self, call: ast.Call) -> None:
        called = ast.unparse(call.func).rpartition(".")[2]
        constants = _constant_keywords(call)
        if called == "add_argument":
            self._read_add_argument(call, constants)
        elif called in _TAKE_SETTINGS:
            self.literals |= constants
            self.computed_keywords |= {keyword.arg for keyword in call.keywords} - constants.keys()
        elif called == "clip_grad_norm_":
            by_position = _constant(call.args[-1]) if call.args else None
            self.literals["max_grad_norm"] = constants.get("max_norm", by_position)

    def _read_add_argument(self, call: ast.Call, constants: Mapping[str, Any]) -> None:
        for spelling in (str(given.value) for given in call.args if isinstance(given, ast.Constant)):
            if spelling.startswith("--"):
                name = spelling[2:].replace("-", "_")
                self.flags[name] = spelling
                self.flag_defaults[name] = constants.get("default")
                if constants.get("action") == "store_true":
                    self.switches.add(name)

    def _read_dataclass(self, definition: ast.ClassDef) -> None:
        for line in definition.body:
            if isinstance(line, ast.AnnAssign) and isinstance(line.target, ast.Name):
                name = line.target.id
                self.flags[name] = f"--{name}"
                if isinstance(line.value, ast.Call):  # field(default=...)
                    self.flag_defaults[name] = _constant_keywords(line.value).get("default")
                else:
                    self.flag_defaults[name] = _constant(line.value)


def _module_file(module: str) -> Path:
    """Finds a module without importing its package, which for TRL would import torch."""
    for folder in ("", *sys.path):
        base = Path(folder, *module.split("."))
        for path in (base.parent / f"{base.name}.py", base / "__main__.py"):
            if path.is_file():
                return path
    raise InputError(f"No module named {shown(module)} is installed. Check its name, or install its package.")


def _nodes(path: Path, follow_imports: bool = True) -> Iterator[ast.AST]:
    """The script's syntax, and that of the files beside it that it imports."""
    try:
        tree = ast.parse(read_text(path), str(path))
    except (SyntaxError, RecursionError) as error:
        raise InputError(f"{path} is not valid Python: {error}. Fix the script.") from None
    for node in ast.walk(tree):
        yield node
        for module in _imported_by(node) if follow_imports else ():
            neighbour = path.parent / f"{module.replace('.', '/')}.py"
            if neighbour.is_file() and neighbour != path:
                yield from _nodes(neighbour, follow_imports=False)


def _imported_by(node: ast.AST) -> list[str]:
    if isinstance(node, ast.ImportFrom):
        return [node.module or ""]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def _constant(node: ast.expr | None) -> Any:
    try:
        return None if node is None else ast.literal_eval(node)
    except (ValueError, TypeError):
        return None


def _constant_keywords(call: ast.Call) -> dict[str, Any]:
    values = {keyword.arg: _constant(keyword.value) for keyword in call.keywords if keyword.arg}
    return {name: value for name, value in values.items() if value is not None}
