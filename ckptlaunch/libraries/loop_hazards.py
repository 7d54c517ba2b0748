"""Find the lines of a hand-written Accelerator loop that sharding would break, or that are not known to survive it.

This is an allow-list of what a loop may do with its model. Variables are followed by name, which can raise a needless
doubt. What the syntax hides, the ranks catch: see `runtime/loop_guards.py` and `runtime/whole_weights.py`.
"""

import ast
import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

from ckptlaunch.job.strategies import Strategy
from ckptlaunch.libraries.script_outline import Function, Outline, arguments_of
from ckptlaunch.libraries.script_syntax import name_of


class Concerns(Enum):
    """The strategies that a hazard is about."""

    SHARDED_WEIGHTS = auto()
    SHARDED_LOADING = auto()
    DEEPSPEED = auto()


class Hazard(NamedTuple):
    what: str  # begins with the file and the line
    fix: str
    concerns: Concerns = Concerns.SHARDED_WEIGHTS
    is_certain: bool = False  # it would hang, lose the weights or change the training

    def applies_to(self, strategy: Strategy) -> bool:
        if self.concerns is Concerns.SHARDED_LOADING:
            return strategy.partitions_on_load
        return strategy.uses_deepspeed if self.concerns is Concerns.DEEPSPEED else strategy.shards_weights


_GIVE_THE_SAME_MODEL = {"unwrap_model", "extract_model_from_parallel", "compile", "train", "eval"}
_SAFE_ATTRIBUTES = {
    "train",
    "eval",
    "training",
    "zero_grad",
    "no_sync",
    "module",
    "tie_weights",
    "__class__",
    "save_pretrained",
    "push_to_hub",
    "state_dict",
    "config",
    "generation_config",
    "peft_config",
    "device",
    "dtype",
    "name_or_path",
    "num_parameters",
    "print_trainable_parameters",
    "gradient_checkpointing_enable",
    "gradient_checkpointing_disable",
    "enable_input_require_grads",
}
_SAFE_TO_PASS_TO = {
    "accumulate",
    "no_sync",
    "get_state_dict",
    "save_model",
    "get_peft_model_state_dict",
    "isinstance",
    "hasattr",
    "type",
    "print",
    *_GIVE_THE_SAME_MODEL,
}
_LIST_WEIGHTS = ("parameters", "named_parameters")
_WRITE_FILES = ("save", "save_file", "savez", "dump")
_ELEMENTWISE_OPTIMIZER = re.compile(
    r"(Paged|Fused)?(AdamW?|SGD|RMSprop|Adagrad|Adamax|[NR]Adam|Lion)(\d+bit)?"
)
_TELL_RANKS_APART = re.compile(
    r"is_(local_)?(main|last|master)(_process)?|(main|master)_process(_first)?|(local_)?process_index"
    r"|(get_|local_|global_)?rank|(LOCAL_)?RANK|on_(local_)?(main_|last_)?process|local_main_process_first"
)


def hazards_in(outline: Outline) -> list[Hazard]:
    """The certain ones come first."""
    loop = _Loop(outline)
    return sorted(dict.fromkeys(loop.hazards()), key=lambda hazard: not hazard.is_certain)


class _Loop:
    def __init__(self, outline: Outline) -> None:
        self.outline = outline
        self.models = self._model_names()
        self.prepares = [
            call for call in outline.calls("prepare", "prepare_model") if any(map(self._is_model, call.args))
        ]
        self.rank_tests = {
            name_of(target)
            for target, value in outline.assignments()
            if isinstance(value, ast.Compare | ast.Attribute) and _tells_ranks_apart(value, set())
        } - {""}

    def hazards(self) -> Iterator[Hazard]:
        if not self.prepares:
            yield Hazard(
                "no call that gives the model to `accelerator.prepare` could be read", "Check the results"
            )
            return
        yield from self._in_preparing()
        yield from self._in_stepping()
        yield from self._in_loading()
        for use in self.outline.nodes:
            is_read = not isinstance(getattr(use, "ctx", None), ast.Store | ast.Del)
            if isinstance(use, ast.expr) and is_read and self._is_model(use):
                yield from self._before_sharding(use) if self._is_early(use) else self._once_sharded(use)

    def _at(self, node: ast.expr, what: str) -> str:
        return f"{self.outline.place(node)} {what}"

    def _model_names(self) -> set[str]:
        """The variables that hold the trained model, found from `prepare` and followed through the script."""
        outline = self.outline
        owners = outline.uses(*_LIST_WEIGHTS, "train", "eval")
        modules = {name_of(use.value) for use in owners if isinstance(use, ast.Attribute)}
        prepared = {
            name_of(given) for call in outline.calls("prepare", "prepare_model") for given in call.args
        }
        self.models = {name for name in prepared - {""} if name in modules or name.endswith("model")}
        while (
            more := {name for name, value in self._bindings() if self._is_model(value)} - self.models - {""}
        ):
            self.models |= more
        return self.models

    def _bindings(self) -> Iterator[tuple[str, ast.expr]]:
        """Each variable or parameter, with an expression whose value it takes."""
        outline = self.outline
        for target, value in outline.assignments():
            if isinstance(value, ast.Call) and outline.called(value) in ("prepare", "prepare_model"):
                targets = target.elts if isinstance(target, ast.Tuple) else [target]
                yield from zip(map(name_of, targets), value.args, strict=False)
            else:
                yield name_of(target), value
        for call in outline.calls(*outline.functions):
            names = [
                each.arg for each in outline.functions[outline.called(call)].args.args if each.arg != "self"
            ]
            yield from zip(names, call.args, strict=False)
            yield from ((keyword.arg or "", keyword.value) for keyword in call.keywords)

    def _is_model(self, node: ast.expr) -> bool:
        if isinstance(node, ast.IfExp):
            return self._is_model(node.body) or self._is_model(node.orelse)
        if isinstance(node, ast.Call) and self.outline.called(node) in _GIVE_THE_SAME_MODEL:
            owner = [node.func.value] if isinstance(node.func, ast.Attribute) else []
            return any(map(self._is_model, [*owner, *arguments_of(node)]))
        if isinstance(node, ast.Attribute):
            if node.attr == "module":
                return self._is_model(node.value)
            return node.attr in self.models and name_of(node.value) == "self"  # not `args.model`
        return name_of(node) in self.models

    def _is_early(self, node: ast.expr) -> bool:
        """Whether a node runs only before the model is sharded."""
        outline, prepare = self.outline, self.prepares[0]
        home = outline.scope(prepare)
        waiting = [node]
        seen = set()
        while waiting:
            node = waiting.pop()
            scope = outline.scope(node)
            if scope is home:
                if node.lineno > (prepare.end_lineno or prepare.lineno):
                    return False
            elif not isinstance(scope, Function) or not outline.uses(scope.name):
                return False
            elif scope not in seen:
                seen.add(scope)
                waiting += outline.uses(scope.name)
        return True

    def _is_for_some_ranks(self, node: ast.AST) -> bool:
        for child, parent in self.outline.lineage(node):
            tests = [line.test for line in _lines_before(child, parent) if _leaves(line)]
            if isinstance(parent, ast.If | ast.IfExp) and child is not parent.test:
                tests.append(parent.test)
            elif isinstance(parent, ast.With):
                tests += [item.context_expr for item in parent.items]
            elif isinstance(parent, Function):
                tests += parent.decorator_list
            if any(_tells_ranks_apart(test, self.rank_tests) for test in tests):
                return True
        return False

    def _in_preparing(self) -> Iterator[Hazard]:
        outline, prepare = self.outline, self.prepares[0]
        models = [given for call in self.prepares for given in call.args if self._is_model(given)]
        if len(set(map(name_of, models))) > 1:
            yield Hazard(self._at(models[-1], "prepares a second model"), "Prepare only the trained one")
        made_by = {name_of(target): value for target, value in outline.assignments() if self._is_early(value)}
        for target, value in outline.assignments():
            is_own_class = isinstance(value, ast.Call) and outline.called(value) in outline.classes
            if is_own_class and name_of(target) in self.models:
                yield Hazard(
                    self._at(value, "builds a module of its own"), "Check that its blocks are sharded"
                )
        for call in outline.calls("DistributedDataParallel", "FullyShardedDataParallel", "fully_shard"):
            yield Hazard(self._at(call, "wraps a model itself"), "Leave that to prepare")
        stepped = {name_of(use.value) for use in outline.uses("zero_grad") if isinstance(use, ast.Attribute)}
        optimizers = {name_of(given) for given in prepare.args if "opt" in name_of(given).lower()}
        optimizers |= stepped & set(map(name_of, prepare.args)) - self.models
        if not optimizers or not stepped - self.models <= optimizers | self._parameters_of_functions():
            what = self._at(prepare, "is not seen to prepare the model with its optimizer")
            yield Hazard(what, "Make the optimizer first, and give both to one call of prepare")
        for made in (made_by.get(name) for name in sorted(optimizers)):
            kind = outline.called(made) if isinstance(made, ast.Call) else ""
            if made and kind[:1].isupper() and not _ELEMENTWISE_OPTIMIZER.fullmatch(kind):
                yield Hazard(
                    self._at(made, f"uses {kind}, which may need whole tensors"), "Check the results"
                )

    def _parameters_of_functions(self) -> set[str]:
        return {each.arg for function in self.outline.functions.values() for each in function.args.args}

    def _in_loading(self) -> Iterator[Hazard]:
        for call in self.outline.calls("from_pretrained"):
            loads_a_model = re.search("Model|For[A-Z]", ast.unparse(call.func))
            if loads_a_model and self.outline.is_reached_through(call, self._is_for_some_ranks):
                what = self._at(call, "loads a model on some ranks only, and ZeRO-3 shards each as it loads")
                yield Hazard(
                    what, "Do that in a script of its own", Concerns.SHARDED_LOADING, is_certain=True
                )

    def _in_stepping(self) -> Iterator[Hazard]:
        for call in self.outline.calls("backward"):
            if not arguments_of(call):
                what = self._at(call, "calls loss.backward(), which bypasses DeepSpeed")
                yield Hazard(what, "Call accelerator.backward(loss)", Concerns.DEEPSPEED, is_certain=True)
        for call in self.outline.calls("clip_grad_value_"):
            what = self._at(call, "clips by value, which DeepSpeed cannot")
            yield Hazard(what, "Clip by norm", Concerns.DEEPSPEED, is_certain=True)
        for use in self.outline.uses("grad"):
            if isinstance(use, ast.Attribute) and not self._is_early(use):
                what = self._at(use, "reads or changes gradients itself")
                yield Hazard(what, "Check the results")
                yield Hazard(what, "Check the results", Concerns.DEEPSPEED)
        for call in self.outline.calls("state_dict"):
            if isinstance(call.func, ast.Attribute) and "optim" in name_of(call.func.value):
                what = self._at(call, "takes the optimizer's state, of which a rank has only its share")
                yield Hazard(what, "Use accelerator.save_state")
                yield Hazard(what, "Use accelerator.save_state", Concerns.DEEPSPEED)

    def _before_sharding(self, use: ast.expr) -> Iterator[Hazard]:
        """Until `prepare`, only rank 0 has the weights under FSDP2, and ZeRO-3 has cut them up already."""
        parent = self.outline.parent(use)
        if isinstance(parent, ast.Call) and self.outline.called(parent) == "deepcopy":
            what = self._at(use, "copies the model before every rank has its weights")
            yield Hazard(what, "Load the copy with from_pretrained", is_certain=True)
        elif self._runs_the_model(use):
            what = self._at(use, "runs the model before every rank has its weights")
            yield Hazard(what, "Move that below prepare")
        elif isinstance(parent, ast.Attribute) and parent.attr in ("to", "cuda"):
            yield Hazard(self._at(use, "may move the whole model to one GPU"), "Leave that to prepare")

    def _runs_the_model(self, use: ast.expr) -> bool:
        parent = self.outline.parent(use)
        if isinstance(parent, ast.Attribute):
            return parent.attr in ("generate", "forward")
        return isinstance(parent, ast.Call) and parent.func is use

    def _once_sharded(self, use: ast.expr) -> Iterator[Hazard]:
        outline = self.outline
        parent = outline.parent(use)
        if self._runs_the_model(use) and outline.is_reached_through(use, self._is_for_some_ranks):
            what = self._at(use, "runs the model on some ranks only, which would wait for the others' shards")
            yield Hazard(what, "Run it on every rank", is_certain=True)
        elif isinstance(parent, ast.Attribute):
            yield from self._in_attribute(parent)
        elif isinstance(parent, ast.Call | ast.keyword):
            call = parent if isinstance(parent, ast.Call) else outline.parent(parent)
            assert isinstance(call, ast.Call)
            called = outline.called(call)
            if call.func is use or called in _SAFE_TO_PASS_TO or called in outline.functions:
                return
            if called in _WRITE_FILES:
                what = self._at(use, "saves the model's object, which holds shards")
                yield Hazard(what, "Save model.state_dict()", is_certain=True)
            else:
                yield Hazard(
                    self._at(use, f"gives the model to {called or 'other code'}"), "Check the results"
                )
        elif not isinstance(parent, ast.Assign | ast.AnnAssign | ast.Expr | ast.IfExp | ast.Compare):
            yield Hazard(self._at(use, "passes the model on, out of sight"), "Check the results")

    def _in_attribute(self, use: ast.Attribute) -> Iterator[Hazard]:
        outline = self.outline
        around = [outline.called(each) for _, each in outline.lineage(use) if isinstance(each, ast.Call)]
        if use.attr in _SAFE_ATTRIBUTES or (
            use.attr in _LIST_WEIGHTS and self._only_clips_or_counts(use, around)
        ):
            return
        if use.attr.startswith("merge_"):
            what = self._at(use, "merges adapters into weights that are sharded")
            yield Hazard(what, "Save the adapter, and merge it into a freshly loaded model", is_certain=True)
        elif use.attr in _LIST_WEIGHTS and self._is_written(use, around):
            what = self._at(use, "saves the model's parameters, which are shards")
            yield Hazard(what, "Take them from model.state_dict()", is_certain=True)
        elif use.attr == "load_state_dict":
            what = self._at(use, "loads weights into the sharded model")
            yield Hazard(what, "Use accelerator.load_state, or load before prepare")
        elif use.attr == "generate":
            yield Hazard(
                self._at(use, "generates with the sharded model"), "Check that every rank does so alike"
            )
        else:
            yield Hazard(self._at(use, f"uses the sharded model's `{use.attr}`"), "Check the results")

    def _only_clips_or_counts(self, use: ast.expr, calls_around: list[str]) -> bool:
        if any(name.startswith("clip_grad_") for name in calls_around):
            return True
        around = (each for _, each in self.outline.lineage(use))
        listing = next((each for each in around if isinstance(each, ast.GeneratorExp | ast.ListComp)), None)
        return listing is not None and ast.unparse(listing.elt).endswith(".numel()")

    def _is_written(self, use: ast.expr, calls_around: list[str]) -> bool:
        """Whether an expression, or the variable that it goes into, is given to a function that writes a file."""
        outline = self.outline
        statements = (each for _, each in outline.lineage(use) if isinstance(each, ast.Assign))
        variables = {name_of(target) for statement in statements for target in statement.targets} - {""}
        written = {name_of(node) for call in outline.calls(*_WRITE_FILES) for node in ast.walk(call)}
        return not variables.isdisjoint(written) or not set(calls_around).isdisjoint(_WRITE_FILES)


def _tells_ranks_apart(test: ast.AST, own_names: set[str]) -> bool:
    if ast.unparse(test).endswith("= -1"):  # `local_rank != -1` holds on every rank
        return False
    words = (str(node.value) if isinstance(node, ast.Constant) else name_of(node) for node in ast.walk(test))
    return any(word in own_names or _TELL_RANKS_APART.fullmatch(word) for word in words)


def _lines_before(child: ast.AST, parent: ast.AST) -> list[ast.If]:
    """The `if` statements above a line in its own block."""
    body = getattr(parent, "body", None)
    if not isinstance(body, list) or child not in body:
        return []
    return [line for line in body[: body.index(child)] if isinstance(line, ast.If)]


def _leaves(line: ast.If) -> bool:
    last = line.body[-1]
    is_exit = (
        isinstance(last, ast.Expr) and isinstance(last.value, ast.Call) and name_of(last.value.func) == "exit"
    )
    return is_exit or isinstance(last, ast.Return | ast.Continue)
