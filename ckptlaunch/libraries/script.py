"""What can be read of a training script without running it: its trainer, its flags and its literal settings."""

import ast
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckptlaunch.common.documents import read_text
from ckptlaunch.common.errors import InputError, shown
from ckptlaunch.libraries.arguments import parse_flags, script_arguments

# TRL's trainers by the task that they are estimated as. Only SFT and DPO are known not to depend on the batch split.
TRL_TASKS = {
    "GKDTrainer": "distill",
    "DistillationTrainer": "distill",
    "DPOTrainer": "dpo",
    "RewardTrainer": "reward",
}
TRL_TASKS |= dict.fromkeys(("GRPOTrainer", "RLOOTrainer", "KTOTrainer", "ORPOTrainer", "CPOTrainer"), "other")
TRL_TASKS |= {"OnlineDPOTrainer": "other", "PPOTrainer": "other", "SFTTrainer": "sft"}
_ARGUMENT_CLASSES = {"TrainingArguments", "Seq2SeqTrainingArguments"} | {
    t.replace("Trainer", "Config") for t in TRL_TASKS
}
_MODEL_CONFIG_FLAGS = (
    *(
        "model_name_or_path",
        "model_revision",
        "dtype",
        "attn_implementation",
        "use_peft",
        "lora_r",
        "lora_alpha",
    ),
    *("lora_dropout", "lora_target_modules", "lora_modules_to_save", "load_in_4bit", "load_in_8bit"),
    *("bnb_4bit_quant_type", "use_bnb_nested_quant"),
)
_PEFT_NAMES = {
    "get_peft_model",
    "LoraConfig",
    "PeftModel",
    "get_peft_config",
    "add_adapter",
    "AutoPeftModelForCausalLM",
}


@dataclass(frozen=True)
class Script:
    command: tuple[str, ...]  # the file, or `-m` and the module
    arguments: tuple[str, ...]
    names: frozenset[str]  # every name and attribute that its source uses
    flags: dict[str, str]  # those that it declares, by their name with underscores
    flag_defaults: dict[str, Any]
    switches: frozenset[str]  # flags that take no value
    literals: dict[str, Any]  # constant keywords of its TrainingArguments or Accelerator, and its clipping
    computes_batch: bool = False  # its batch size or accumulation comes from a value that only a run shows

    @property
    def shows_training(self) -> bool:
        return self.trainer is not None or "from_pretrained" in self.names

    @property
    def trainer(self) -> str | None:
        if not self.names.isdisjoint(TRL_TASKS):
            return "trl"
        if not self.names.isdisjoint(("Trainer", "Seq2SeqTrainer")):
            return "transformers"
        return "custom" if "Accelerator" in self.names else None

    @property
    def task(self) -> str | None:
        return next((task for name, task in TRL_TASKS.items() if name in self.names), None)

    @property
    def has_model_config(self) -> bool:
        """It takes TRL's flags for the model, its adapters and its quantisation."""
        return "ModelConfig" in self.names and not self.names.isdisjoint(("TrlParser", "HfArgumentParser"))

    @property
    def mentions_peft(self) -> bool:
        return not self.names.isdisjoint(_PEFT_NAMES)

    def settings(self) -> dict[str, Any]:
        """What it sets explicitly, by argument name."""
        return self.literals | script_arguments(self.arguments)


def read_script(words: Sequence[str]) -> Script:
    """`words` is a file, or `-m` and a module, followed by the script's own arguments."""
    size = 2 if words[0] == "-m" else 1
    if len(words) < size:
        raise InputError("-m needs a module's name, as in `-m trl.scripts.sft`.")
    path = _module_file(words[1]) if size == 2 else Path(words[0])
    nodes = list(_nodes(path))
    names = {node.id for node in nodes if isinstance(node, ast.Name)}
    names |= {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    flags: dict[str, str] = {}
    defaults: dict[str, Any] = {}
    switches: set[str] = set()
    literals: dict[str, Any] = {}
    computed: set[str | None] = set()  # None stands for `**options`
    for node in nodes:
        if isinstance(node, ast.ClassDef) and any("dataclass" in ast.unparse(d) for d in node.decorator_list):
            for name, default in _fields(node):
                flags[name], defaults[name] = f"--{name}", default
        elif isinstance(node, ast.Call):
            called, keywords = ast.unparse(node.func).rpartition(".")[2], _constants(node)
            if called == "add_argument":
                for spelling in (str(a.value) for a in node.args if isinstance(a, ast.Constant)):
                    if spelling.startswith("--"):
                        name = spelling[2:].replace("-", "_")
                        flags[name], defaults[name] = spelling, keywords.get("default")
                        switches |= {name} if keywords.get("action") == "store_true" else set()
            elif called in _ARGUMENT_CLASSES or called == "Accelerator":
                literals |= keywords
                computed |= {keyword.arg for keyword in node.keywords} - keywords.keys()
            elif called == "clip_grad_norm_":
                literals["max_grad_norm"] = keywords.get(
                    "max_norm", _constant(node.args[-1]) if node.args else None
                )
    if "mixed_precision" in literals:
        precision = literals.pop("mixed_precision")
        literals |= {"bf16": precision == "bf16", "fp16": precision == "fp16"}
    script = Script(
        tuple(words[:size]),
        tuple(words[size:]),
        frozenset(names),
        flags,
        defaults,
        frozenset(switches),
        literals,
        not computed.isdisjoint((None, "per_device_train_batch_size", "gradient_accumulation_steps")),
    )
    # A flag that it was given is one that it takes.
    flags |= {name: f"--{name}" for name in parse_flags(script.arguments) if name not in flags}
    if script.has_model_config:
        flags |= {name: f"--{name}" for name in _MODEL_CONFIG_FLAGS}
    return script


def _module_file(module: str) -> Path:
    """Found without importing its package, which for TRL would import torch."""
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
        if follow_imports and isinstance(node, ast.Import | ast.ImportFrom):
            for module in (
                [node.module or ""] if isinstance(node, ast.ImportFrom) else [a.name for a in node.names]
            ):
                neighbour = path.parent / f"{module.replace('.', '/')}.py"
                if neighbour.is_file() and neighbour != path:
                    yield from _nodes(neighbour, follow_imports=False)


def _constant(node: ast.expr | None) -> Any:
    try:
        return None if node is None else ast.literal_eval(node)
    except (ValueError, TypeError):
        return None


def _constants(call: ast.Call) -> dict[str, Any]:
    values = {keyword.arg: _constant(keyword.value) for keyword in call.keywords if keyword.arg}
    return {name: value for name, value in values.items() if value is not None}


def _fields(dataclass_node: ast.ClassDef) -> Iterator[tuple[str, Any]]:
    for field in dataclass_node.body:
        if isinstance(field, ast.AnnAssign) and isinstance(field.target, ast.Name):
            value = field.value
            yield (
                field.target.id,
                _constants(value).get("default") if isinstance(value, ast.Call) else _constant(value),
            )
