"""Follow a script's branches and loops. Where a condition cannot be known, both ways are followed."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile

from tree_sitter import Node

from ckptlaunch.common.errors import InputError
from ckptlaunch.shell import patterns
from ckptlaunch.shell.arithmetic import calculated
from ckptlaunch.shell.conditions import Operand, Truth, any_holds, negated, tested
from ckptlaunch.shell.expansion import Expander
from ckptlaunch.shell.shell_state import State, merged_states
from ckptlaunch.shell.shell_syntax import Source, Span, span_of
from ckptlaunch.shell.unresolved import is_unresolved, mark

UNKNOWN_OUTPUT = mark("$(...)")
_MOST_STATEMENTS = 20_000
_MOST_ROUNDS = 100  # of a while loop, after which it is taken to be one that retries for ever
_CLAUSES = ("elif_clause", "else_clause")

Branch = Callable[[], Truth]


class Jump(Exception):
    """`exit`, `return`, `break` or `continue`, on its way to whatever it leaves."""

    def __init__(self, word: str, status: Truth = None) -> None:
        self.word, self.status = word, status


class ControlFlow(ABC):
    """Each method returns whether its statement would succeed."""

    def __init__(self, source: Source, state: State) -> None:
        self.source, self.state = source, state
        self.given = UNKNOWN_OUTPUT  # what a command would read from its input
        self.doubts = 0  # the branches of unknown conditions that are being followed
        self._left_early: list[tuple[str, State]] = []  # branches that jumped, where others went on
        self._statements = 0

    @abstractmethod
    def simple_statement(self, node: Node) -> Truth: ...

    @property
    def expander(self) -> Expander:
        return Expander(source=self.source, state=lambda: self.state, output_of=self._substituted)

    @property
    def _lenient(self) -> Expander:
        """A condition asks about a variable precisely because it may not be set."""
        return replace(self.expander, may_be_unset=lambda name: name not in ("?", "$", "!", "RANDOM"))

    def statements(self, nodes: Sequence[Node]) -> Truth:
        status: Truth = True
        for node in nodes:
            if node.is_named and node.type != "comment":
                status = self.statement(node)
        return status

    def statement(self, node: Node) -> Truth:
        self._statements += 1
        if self._statements > _MOST_STATEMENTS:
            raise InputError(
                f"{self.source.name} takes more than {_MOST_STATEMENTS:,} steps to follow. "
                "Give ckptlaunch the training command itself."
            )
        follow = {
            "list": self._list,
            "pipeline": self._pipeline,
            "subshell": lambda node: self.in_subshell(partial(self.statements, node.children)),
            "compound_statement": self._group,
            "negated_command": lambda node: negated(self.statements(node.children)),
            "test_command": self._test,
            "if_statement": lambda node: self._if(node, _clauses_of(node)),
            "case_statement": self._case,
            "for_statement": self._for,
            "c_style_for_statement": self._counting_loop,
            "while_statement": self._while,
        }.get(node.type, self.simple_statement)
        return follow(node)

    def in_subshell(self, branch: Branch) -> Truth:
        outer, self.state = self.state, self.state.copy()
        try:
            return self.until("exit", branch)
        finally:
            outer.output = self.state.output
            self.state = outer

    def until(self, word: str, branch: Branch) -> Truth:
        """Follows a branch to its end, or to the jump of this name."""
        earlier = len(self._left_early)
        try:
            status = branch()
        except Jump as jump:
            if jump.word != word:
                raise
            status = jump.status
        recent = self._left_early[earlier:]
        self._left_early[earlier:] = [(other, state) for other, state in recent if other != word]
        if joining := [state for other, state in recent if other == word]:
            self.state = merged_states([self.state, *joining])
            return None
        return status

    def choose(self, truth: Truth, then: Branch, otherwise: Branch) -> Truth:
        if truth is not None:
            return then() if truth else otherwise()
        before, ends, statuses, jumps = self.state, [], set(), []
        self.doubts += 1
        for branch in (then, otherwise):
            self.state = before.copy()
            try:
                statuses.add(branch())
                ends.append(self.state)
            except Jump as jump:
                jumps.append(jump)
                if jump.word != "exit":  # nothing is launched after that
                    self._left_early.append((jump.word, self.state))
        self.doubts -= 1
        if not ends:
            raise min(jumps, key=lambda jump: jump.word == "exit")
        self.state = merged_states(ends)
        return statuses.pop() if len(statuses) == 1 else None

    @contextlib.contextmanager
    def capturing(self) -> Iterator[list[str]]:
        """Yields a list that afterwards holds what was printed meanwhile."""
        before, self.state.output = self.state.output, ""
        captured: list[str] = []
        try:
            yield captured
        finally:
            captured.append(self.state.output)
            self.state.output = before

    def _substituted(self, node: Node) -> str:
        if node.child_by_field_name("redirect"):  # $(<file)
            return UNKNOWN_OUTPUT
        with self.capturing() as captured:
            self.in_subshell(partial(self.statements, node.children))
        return captured[0]

    def _list(self, node: Node) -> Truth:
        left, sign, right = (child for child in node.children if child.type != "comment")
        status, go_on = self.statement(left), partial(self.statement, right)
        if sign.type == "&&":
            return self.choose(status, go_on, lambda: False)
        return self.choose(status, lambda: True, go_on)

    def _pipeline(self, node: Node) -> Truth:
        outer, status = self.given, None
        for stage in node.named_children:
            with self.capturing() as captured:
                status = self.in_subshell(partial(self.statements, [stage]))
            self.given = captured[0]
        self.state.output += self.given
        self.given = outer
        return status

    def _group(self, node: Node) -> Truth:
        if node.children[0].type != "((":
            return self.statements(node.children)
        inside = Span(node.children[0].end_byte, node.children[-1].start_byte)
        number = calculated(self.expander.document(inside), self.state)
        return None if number is None else number != 0

    def _test(self, node: Node) -> Truth:
        expander, has_patterns = self._lenient, node.children[0].type == "[["
        operands = []
        for span in self.source.words(_leaves(node.children[1:-1])):
            if has_patterns:
                operands.append(Operand(expander.text(span), expander.pattern(span)))
            else:
                operands += [Operand.literal(field) for field in expander.fields(span)]
        return tested(operands, self.state)

    def _if(self, clause: Node, later: Sequence[Node]) -> Truth:
        own = [child for child in clause.children if child.type not in _CLAUSES]
        if clause.type == "else_clause":
            return self.statements(own)
        condition = list(takewhile(lambda child: child.type != "then", own))
        with self.capturing():
            truth = self.statements(condition)
        otherwise = partial(self._if, later[0], later[1:]) if later else lambda: True
        return self.choose(truth, partial(self.statements, own[len(condition) :]), otherwise)

    def _case(self, node: Node) -> Truth:
        value = "".join(map(self._lenient.text, self.source.words(node.children_by_field_name("value"))))
        return self._case_items(value, [child for child in node.children if child.type == "case_item"])

    def _case_items(self, value: str, items: Sequence[Node]) -> Truth:
        if not items:
            return True
        heads = items[0].children_by_field_name("value")
        alternatives = map(self._lenient.pattern, self.source.words(heads))
        truth = any_holds([_selects(pattern, value) for pattern in alternatives])
        body = [child for child in items[0].children if child not in heads]
        return self.choose(truth, partial(self.statements, body), partial(self._case_items, value, items[1:]))

    def _for(self, node: Node) -> Truth:
        name = self.source.of(node.children_by_field_name("variable")[0])
        spans = self.source.words(node.children_by_field_name("value"))
        values = [field for span in spans for field in self.expander.fields(span)]

        def rounds() -> Truth:
            for value in values if spans else self.state.arguments[1:]:
                self.state.assign(name, value)
                self._round(node)
            return True

        return self.until("break", rounds)

    def _counting_loop(self, node: Node) -> Truth:
        def calculate(part: str) -> Truth:
            spans = map(span_of, filter(lambda each: each.is_named, node.children_by_field_name(part)))
            numbers = [calculated(self.expander.document(span), self.state) for span in spans]
            return None if None in numbers else 0 not in numbers

        calculate("initializer")
        return self._repeat(node, partial(calculate, "condition"), after=partial(calculate, "update"))

    def _while(self, node: Node) -> Truth:
        def goes_on() -> Truth:
            truth = self.statements(node.children_by_field_name("condition"))
            return negated(truth) if node.children[0].type == "until" else truth

        return self._repeat(node, goes_on, after=lambda: True)

    def _repeat(self, node: Node, goes_on: Branch, after: Branch) -> Truth:
        def one_round() -> Truth:
            self._round(node)
            return after()

        def rounds() -> Truth:
            for _ in range(_MOST_ROUNDS):
                truth = goes_on()
                if not truth:
                    return self.choose(truth, one_round, lambda: True)
                one_round()
            return self.choose(None, one_round, lambda: True)

        return self.until("break", rounds)

    def _round(self, loop: Node) -> None:
        body = loop.children_by_field_name("body")[0]
        self.until("continue", partial(self.statements, body.children))


def _clauses_of(node: Node) -> list[Node]:
    return [child for child in node.children if child.type in _CLAUSES]


def _leaves(nodes: Sequence[Node]) -> Iterator[Node]:
    """A test's words. The parser groups them by another precedence than the shell's."""
    for node in nodes:
        yield from _leaves(node.children) if node.type.endswith("_expression") else [node]


def _selects(pattern: str, value: str) -> Truth:
    if pattern == "*":
        return True
    return None if is_unresolved(value + pattern) else patterns.matches(value, pattern)
