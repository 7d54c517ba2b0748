"""A script's syntax with its structure: what encloses a node, who calls a function, and where a line is."""

import ast
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from ckptlaunch.libraries.script_syntax import name_of, read_trees

Function = ast.FunctionDef | ast.AsyncFunctionDef


class Outline:
    def __init__(self, path: Path) -> None:
        trees = read_trees(path)
        self._files: dict[ast.AST, Path] = {tree: file for file, tree in trees.items()}
        self.nodes = [node for tree in trees.values() for node in ast.walk(tree)]
        self._parents = {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}
        self._imported_as = {
            node.asname: node.name for node in self.nodes if isinstance(node, ast.alias) and node.asname
        }
        self.functions = {node.name: node for node in self.nodes if isinstance(node, Function)}
        self.classes = {node.name for node in self.nodes if isinstance(node, ast.ClassDef)}
        self._uses: dict[str, list[ast.expr]] = defaultdict(list)
        for node in self.nodes:
            if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
                self._uses[name_of(node)].append(node)

    def uses(self, *names: str) -> list[ast.expr]:
        """The places that read a variable or an attribute of one of these names."""
        return [node for name in names for node in self._uses.get(name, ())]

    def called(self, call: ast.Call) -> str:
        """The name of what is called, as its library has it."""
        name = name_of(call.func)
        return self._imported_as.get(name, name).rpartition(".")[2]

    def calls(self, *names: str) -> list[ast.Call]:
        return [node for node in self.nodes if isinstance(node, ast.Call) and self.called(node) in names]

    def assignments(self) -> Iterator[tuple[ast.expr, ast.expr]]:
        """Each target with the value that it is given."""
        for node in self.nodes:
            if isinstance(node, ast.Assign):
                yield from ((target, node.value) for target in node.targets)
            elif isinstance(node, ast.AnnAssign) and node.value:
                yield node.target, node.value

    def parent(self, node: ast.AST) -> ast.AST:
        return self._parents[node]

    def lineage(self, node: ast.AST) -> Iterator[tuple[ast.AST, ast.AST]]:
        """Each step outwards from a node, as a child and its parent."""
        while node in self._parents:
            yield node, self._parents[node]
            node = self._parents[node]

    def scope(self, node: ast.AST) -> ast.AST:
        """The function or the module whose code a node is."""
        return next(parent for _, parent in self.lineage(node) if isinstance(parent, Function | ast.Module))

    def is_reached_through(self, node: ast.AST, is_gate: Callable[[ast.AST], bool]) -> bool:
        """Whether a node, or some use of the function around it, and so on outwards, is a gate."""
        waiting = [node]
        seen = set()
        while waiting:
            node = waiting.pop()
            if is_gate(node):
                return True
            scope = self.scope(node)
            if isinstance(scope, Function) and scope not in seen:
                seen.add(scope)
                waiting += self.uses(scope.name)
        return False

    def place(self, node: ast.expr) -> str:
        *_, (_, module) = self.lineage(node)
        return f"{self._files[module]}:{node.lineno}"


def arguments_of(call: ast.Call) -> list[ast.expr]:
    return [*call.args, *(keyword.value for keyword in call.keywords)]
