"""Gather what a script's source shows: the names that it uses, its flags, and its calls of the libraries."""

import ast
import contextlib
import io
import tokenize
import warnings
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.util import decode_source
from itertools import islice
from pathlib import Path
from typing import Any

from ckptlaunch.common.documents import read_bytes
from ckptlaunch.common.errors import InputError
from ckptlaunch.job.tasks import TASK_OF_TRL_TRAINER

STEP_METHODS = ("compute_loss", "training_step", "prediction_step")  # of a trainer

_MOST_TOKENS = 200_000
_PADDING_SIDE = "padding_side"
_READ_AS_MAPPINGS = ("ParallelismConfig", "DistributedConfig")
_TRL_CONFIGS = {trainer.replace("Trainer", "Config") for trainer in TASK_OF_TRL_TRAINER}
_TAKE_SETTINGS = {"TrainingArguments", "Seq2SeqTrainingArguments", "Accelerator", *_TRL_CONFIGS}


class _Computed:
    """Stands for a value that only a run shows."""


COMPUTED = _Computed()
Call = dict[str, Any]  # by keyword. `**options` stands under the name of what is called


@dataclass
class Syntax:
    names: set[str] = field(default_factory=set)
    flags: dict[str, str] = field(default_factory=dict)
    flag_defaults: dict[str, Any] = field(default_factory=dict)
    switches: set[str] = field(default_factory=set)
    clipping: float | None = None

    settings_calls: list[Call] = field(default_factory=list)  # of TrainingArguments, its kin and Accelerator
    adapter_calls: list[Call] = field(default_factory=list)
    quantising_calls: list[Call] = field(default_factory=list)
    loading_calls: list[Call] = field(default_factory=list)
    trainer_keywords: set[str] = field(default_factory=set)
    own_trainers: list[str] = field(default_factory=list)
    trainer_methods: set[str] = field(default_factory=set)
    padding_sides: set[str | None] = field(default_factory=set)
    optimizer_classes: set[str] = field(default_factory=set)
    from_peft: set[str] = field(default_factory=set)

    def read(self, node: ast.AST) -> None:
        if isinstance(node, ast.Name):
            self.names.add(node.id)
        elif isinstance(node, ast.Attribute):
            self.names.add(node.attr)
            if isinstance(node.value, ast.Name) and node.value.id == "peft":
                self.from_peft.add(node.attr)
        elif isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "peft":
            self.from_peft.update(alias.name for alias in node.names)
        elif isinstance(node, ast.Call):
            self._read_call(node)
        elif isinstance(node, ast.ClassDef):
            self._read_class(node)
        elif isinstance(node, ast.Assign):
            self._read_assignment(node)
        elif isinstance(node, ast.keyword) and node.arg == _PADDING_SIDE:
            self._read_padding_side(node.value)

    def _read_assignment(self, assignment: ast.Assign) -> None:
        for target in assignment.targets:
            if name_of(target) == _PADDING_SIDE:
                self._read_padding_side(assignment.value)
            elif isinstance(target, ast.Attribute) and target.attr in STEP_METHODS:
                self.trainer_methods.add(target.attr)

    def _read_padding_side(self, node: ast.expr) -> None:
        side = _value(node)
        self.padding_sides.add(side if isinstance(side, str) else None)

    def _read_call(self, call: ast.Call) -> None:
        called = name_of(call.func)
        owner = name_of(call.func.value) if isinstance(call.func, ast.Attribute) else ""
        keywords = _keywords(call, called)
        if called == "add_argument":
            self._read_add_argument(call, keywords)
        elif called in _TAKE_SETTINGS:
            self.settings_calls.append(keywords)
        elif called == "LoraConfig":
            self.adapter_calls.append(keywords)
        elif called == "BitsAndBytesConfig":
            self.quantising_calls.append(keywords)
        elif called == "from_pretrained" and _is_model_class(owner):
            self.loading_calls.append(keywords)
        elif called.endswith("Trainer"):
            self.trainer_keywords.update(name for name, value in keywords.items() if value is not None)
        elif _makes_an_optimizer(call, called):
            self.optimizer_classes.add(called)
        elif called == "clip_grad_norm_":
            norm = keywords.get("max_norm", _value(call.args[-1]) if call.args else None)
            self.clipping = norm if isinstance(norm, int | float) else None

    def _read_add_argument(self, call: ast.Call, keywords: Call) -> None:
        for spelling in (str(given.value) for given in call.args if isinstance(given, ast.Constant)):
            if spelling.startswith("--"):
                name = spelling[2:].replace("-", "_")
                self._declare(name, spelling, keywords.get("default"))
                if keywords.get("action") == "store_true":
                    self.switches.add(name)

    def _read_class(self, definition: ast.ClassDef) -> None:
        if any(ast.unparse(base).endswith("Trainer") for base in definition.bases):
            self.own_trainers.append(definition.name)
        # A mixin gives a trainer its methods without deriving from one.
        methods = (line.name for line in definition.body if isinstance(line, ast.FunctionDef))
        self.trainer_methods.update(name for name in methods if name in STEP_METHODS)
        if not any("dataclass" in ast.unparse(decorator) for decorator in definition.decorator_list):
            return
        for line in definition.body:
            if isinstance(line, ast.AnnAssign) and isinstance(line.target, ast.Name):
                if isinstance(line.value, ast.Call):
                    default = _keywords(line.value, "field").get("default")
                else:
                    default = _value(line.value) if line.value else None
                self._declare(line.target.id, f"--{line.target.id}", default)

    def _declare(self, name: str, spelling: str, default: Any) -> None:
        self.flags[name] = spelling
        self.flag_defaults[name] = None if default is COMPUTED else default


def read_syntax(path: Path) -> Syntax:
    """Reads a script, and the files beside it that it imports."""
    syntax = Syntax()
    script, *neighbours = read_trees(path).values()
    for tree in (*neighbours, script):  # so that the script's own values win
        for node in ast.walk(tree):
            syntax.read(node)
    return syntax


def name_of(node: ast.AST) -> str:
    """The last name in `model` or `self.model`, and nothing for any other expression."""
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""


def _makes_an_optimizer(call: ast.Call, called: str) -> bool:
    """Whether a class is given a model's parameters, or anything else together with a learning rate."""
    given = [*call.args[:1], *(keyword.value for keyword in call.keywords if keyword.arg == "params")]
    if not (given and called[:1].isupper()):
        return False
    if isinstance(given[0], ast.Call) and name_of(given[0].func) == "parameters":
        return True
    return any(keyword.arg == "lr" for keyword in call.keywords)


def _is_model_class(name: str) -> bool:
    return ("Model" in name or "For" in name) and "Peft" not in name


def read_trees(path: Path) -> dict[Path, ast.Module]:
    """The syntax of a script, and then of each file beside it that it imports."""
    trees = {path: _parse(path)}
    for node in ast.walk(trees[path]):
        for module in _imported_by(node):
            neighbour = path.parent / f"{module.replace('.', '/')}.py"
            if neighbour.is_file() and neighbour not in trees:
                trees[neighbour] = _parse(neighbour)
    return trees


def _parse(path: Path) -> ast.Module:
    return _tree_of(read_bytes(path), path)


@lru_cache(maxsize=64)
def _tree_of(source: bytes, path: Path) -> ast.Module:
    """Parses the bytes, so that a `coding:` line counts as it does for Python."""
    if _has_too_many_tokens(source):
        raise InputError(
            f"{path} is over the limit of {_MOST_TOKENS:,} Python tokens. Move its data into a file that it reads."
        )
    try:
        # A warning, such as of a bad escape, is the script's business.
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(source, str(path))
    except (SyntaxError, ValueError) as error:
        is_encoding = b"\0" in source or not _is_as_declared(source)
        fix = (
            "Save it as UTF-8, or name its encoding in a `# coding:` line"
            if is_encoding
            else "Fix the script"
        )
        raise InputError(f"{path} is not valid Python: {error}. {fix}.") from None
    except (RecursionError, MemoryError):  # the parser raises the second when its stack is full
        raise InputError(
            f"{path} nests too deeply for Python's parser. Split its longest expression."
        ) from None


def _has_too_many_tokens(source: bytes) -> bool:
    """Python's parser takes about 600 bytes for each token, so a few MiB of them would take gigabytes."""
    if len(source) < _MOST_TOKENS:
        return False
    with contextlib.suppress(tokenize.TokenError, SyntaxError, ValueError):  # the parser says what is wrong
        return any(islice(tokenize.tokenize(io.BytesIO(source).readline), _MOST_TOKENS, None))
    return False


def _is_as_declared(source: bytes) -> bool:
    try:
        decode_source(source)
    except (SyntaxError, ValueError):
        return False
    return True


def _imported_by(node: ast.AST) -> list[str]:
    if isinstance(node, ast.ImportFrom):
        return [node.module or ""]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def _keywords(call: ast.Call, called: str) -> Call:
    return {
        keyword.arg or called: _value(keyword.value) if keyword.arg else COMPUTED for keyword in call.keywords
    }


def _value(node: ast.expr) -> Any:
    """A constant, the name of one of torch's dtypes, or the constant sizes of a mesh. Anything else is COMPUTED."""
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "torch":
        return node.attr
    if isinstance(node, ast.Call) and name_of(node.func) in _READ_AS_MAPPINGS and not node.args:
        keywords = _keywords(node, name_of(node.func))
        return COMPUTED if COMPUTED in keywords.values() else keywords
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError, RecursionError):
        return COMPUTED
