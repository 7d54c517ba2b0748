"""The shell's whole-number arithmetic, as in $((BATCH / GPUS)). Its syntax is near enough to Python's."""

import ast
import operator
import re
from collections.abc import Callable
from typing import Any

from ckptlaunch.shell.shell_state import State

_LARGEST = 2**63
_LARGEST_EXPONENT = 63
_NAME = r"[A-Za-z_]\w*"
_ASSIGNMENT = re.compile(rf"\s*({_NAME})\s*(?:([-+*/%]?)=(?!=)(.*)|(\+\+|--)\s*)", re.DOTALL)
_CHOICE = re.compile(r"([^?]*)\?([^:]*):(.*)")


def _divided(dividend: int, divisor: int) -> int:
    """Rounds towards zero, where Python rounds down."""
    quotient = abs(dividend) // abs(divisor)
    return quotient if (dividend < 0) == (divisor < 0) else -quotient


def _power(base: int, exponent: int) -> int:
    if not 0 <= exponent <= _LARGEST_EXPONENT:
        raise OverflowError
    return int(base**exponent)


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _divided,
    ast.Mod: lambda dividend, divisor: dividend - divisor * _divided(dividend, divisor),
    ast.Pow: _power,
    ast.USub: operator.neg,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}


def calculated(expression: str, state: State) -> int | None:
    """The value of an expression whose `$` are expanded already. None if it cannot be known."""
    assignment = _ASSIGNMENT.fullmatch(expression)
    if assignment is None:
        if re.search(r"(?<![=!<>])=(?!=)|\+\+|\w--", expression):  # it assigns in a way that is not followed
            for name in re.findall(_NAME, expression):
                state.forget(name)
            return None
        return _value(expression, state)
    name, sign, right, step = assignment.groups()
    if step:
        sign, right = step[0], "1"
    value = _value(f"{name} {sign} ({right})" if sign else right, state)
    if value is None:
        state.forget(name)
    else:
        state.assign(name, str(value))
    return value


def _value(expression: str, state: State) -> int | None:
    python = " ".join(expression.replace("&&", " and ").replace("||", " or ").split())
    python = re.sub(r"\b10#0*(?=\d)", "", python)
    if choice := _CHOICE.fullmatch(python):
        python = f"({choice[2]}) if ({choice[1]}) else ({choice[3]})"
    try:
        return _evaluated(ast.parse(python, mode="eval").body, state)
    except (SyntaxError, ValueError, KeyError, ArithmeticError, RecursionError, MemoryError):
        return None


def _evaluated(node: ast.expr, state: State) -> int:
    def of(part: ast.expr) -> int:
        return _evaluated(part, state)

    match node:
        case ast.Constant(value=int(number)):
            value = number
        case ast.Name(id=name):
            value = int(state.value(name) or "", base=0)
        case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]):
            value = int(_OPERATORS[type(sign)](of(left), of(right)))
        case ast.UnaryOp(unary, operand):
            value = _OPERATORS[type(unary)](of(operand))
        case ast.BoolOp(junction, parts):
            holds = all if isinstance(junction, ast.And) else any
            value = int(holds(map(of, parts)))
        case ast.IfExp(test, chosen, otherwise):
            value = of(chosen if of(test) else otherwise)
        case _:
            raise ValueError(node)
    if abs(value) >= _LARGEST:
        raise OverflowError
    return value
