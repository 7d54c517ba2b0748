"""The source keeps the shape that makes it easy to extend and to read."""

import ast
import re
from collections import Counter

import pytest

from ckptlaunch.job.strategies import STRATEGIES, Backend
from ckptlaunch.job.tasks import TASKS
from tests.support.paths import ROOT

PACKAGE = ROOT / "ckptlaunch"
TREES = {
    str(path.relative_to(PACKAGE)): ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))
}
TABLES = {"job/strategies.py", "job/tasks.py"}
NAMES = {*STRATEGIES, *TASKS, *Backend}
# These are also arguments of the Trainer, a job key and libraries, so they count only beside a strategy.
OTHER_MEANINGS = {"fsdp", "deepspeed"}
ABOUT_A_STRATEGY = re.compile(r"strateg|backend|family")


def names_in(node):
    return {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)} & NAMES


def uses_of_names(tree):
    """The lines that hold a strategy's or a task's name, or that pick one apart."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant):
            is_use = node.value in NAMES - OTHER_MEANINGS
        elif isinstance(node, ast.Compare):
            text = ast.unparse(node)
            compares_a_name = re.search(r"(strategy|task)\.name (==|!=|in|not in) ", text)
            is_use = compares_a_name or (names_in(node) and ABOUT_A_STRATEGY.search(text))
        elif isinstance(node, ast.Attribute):
            is_use = node.attr in ("startswith", "endswith") and re.search(
                "strategy|task", ast.unparse(node.value)
            )
        else:
            is_use = False
        if is_use:
            yield node.lineno


@pytest.mark.parametrize(
    "line",
    [
        'x == "zero3"',
        'job.task in ("sft", y)',
        'job.backend != "fsdp"',
        "strategy.name == y",
        "job.strategy.startswith(y)",
    ],
)
def test_the_scan_sees_a_comparison_by_name(line):
    assert list(uses_of_names(ast.parse(line)))


def test_only_the_tables_know_strategies_and_tasks_by_name():
    uses = {name: lines for name, tree in TREES.items() if (lines := list(uses_of_names(tree)))}
    assert {name: lines for name, lines in uses.items() if name not in TABLES} == {}


def test_no_template_knows_a_strategy_or_a_task_by_name():
    quoted = re.compile(f"[\"']({'|'.join(map(re.escape, NAMES))})[\"']")
    assert [path.name for path in (ROOT / "templates").iterdir() if quoted.search(path.read_text())] == []


def test_each_file_has_a_name_of_its_own():
    counts = Counter(name.rpartition("/")[2] for name in TREES)
    assert [name for name, count in counts.items() if count > 1 and not name.startswith("__")] == []


def is_condition(node):
    is_negation = isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)
    is_cast = isinstance(node, ast.Call) and ast.unparse(node.func) == "bool"
    is_conjunction = isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And)
    return isinstance(node, ast.Compare) or is_negation or is_cast or is_conjunction


def riddles(tree):
    """The lines that do arithmetic on a condition, nest ternaries, or unpack a literal to dodge the formatter."""
    for node in ast.walk(tree):
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult | ast.Add | ast.Sub):
            is_riddle = is_condition(node.left) or is_condition(node.right)
        elif isinstance(node, ast.IfExp):
            is_riddle = isinstance(node.body, ast.IfExp) or isinstance(node.orelse, ast.IfExp)
        else:
            is_riddle = isinstance(node, ast.Starred) and isinstance(node.value, ast.Tuple)
        if is_riddle:
            yield node.lineno


@pytest.mark.parametrize(
    "line", ["x * (a > b)", "x + (not a)", "a if b else c if d else e", "(*('a', 'b'), c)"]
)
def test_the_scan_sees_a_riddle(line):
    assert list(riddles(ast.parse(line)))


def test_the_source_has_no_riddles():
    assert {name: lines for name, tree in TREES.items() if (lines := list(riddles(tree)))} == {}
