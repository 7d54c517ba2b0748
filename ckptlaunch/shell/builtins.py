"""The shell's own commands that change its variables, its arguments or its folder."""

import os
import re
from collections.abc import Sequence

from ckptlaunch.shell.arithmetic import calculated
from ckptlaunch.shell.conditions import Operand, Truth, tested
from ckptlaunch.shell.shell_state import State, items_of
from ckptlaunch.shell.unresolved import is_unresolved, mark

BUILTINS = ("cd", "pushd", "popd", "set", "shift", "let", "test", "getopts", "read", "mapfile", "readarray")


def apply_builtin(words: Sequence[str], state: State, given: str) -> Truth:
    """Changes `state` as the command would. `given` is its input."""
    program, *arguments = words
    operands = [word for word in arguments if not word.startswith("-")]
    match program:
        case "cd" | "pushd" | "popd":
            _change_folder(program, arguments, state)
        case "set":
            _set(arguments, state)
        case "shift":
            count = calculated(arguments[0] if arguments else "1", state)
            rest = (mark("$@"),) if count is None else state.arguments[1 + count :]
            state.arguments = (state.arguments[0], *rest)
        case "let":
            for expression in arguments:
                calculated(expression, state)
        case "printf":
            state.forget(arguments[1])
        case "test":
            return tested([Operand.literal(word) for word in arguments], state)
        case "getopts":
            return _next_option(*operands[:2], state=state) if len(operands) > 1 else None
        case _:
            return _read(arguments, state, given)
    return True


def _change_folder(program: str, arguments: Sequence[str], state: State) -> None:
    named = [word for word in arguments if word not in ("--", "-P", "-L")]
    if program == "popd" or named == ["-"]:
        named = [state.value("OLDPWD") or mark("$OLDPWD")]
    target = named[0] if named else state.value("HOME") or mark("$HOME")
    state.variables["OLDPWD"] = items_of([state.folder])
    state.folder = os.path.normpath(os.path.join(state.folder, target))  # noqa: PTH118


def _set(arguments: Sequence[str], state: State) -> None:
    if "--" in arguments:
        state.arguments = (state.arguments[0], *arguments[arguments.index("--") + 1 :])
    elif "allexport" in arguments or (arguments and re.fullmatch(r"[-+]\w*a\w*", arguments[0])):
        state.exports_all = arguments[0].startswith("-")


def _next_option(letters: str, name: str, *, state: State) -> Truth:
    position = calculated(state.value("OPTIND") or "1", state)
    if position is None:
        return None
    word, following = (*state.arguments[position : position + 2], "", "")[:2]
    if not re.match(r"-\w", word):
        return False
    letter, attached = word[1], word[2:]
    takes_a_value = f"{letter}:" in letters
    state.assign(name, letter if letter in letters else "?")
    state.assign("OPTARG", (attached or following) if takes_a_value else "")
    state.assign("OPTIND", str(position + (2 if takes_a_value and not attached else 1)))
    return True


def _read(arguments: Sequence[str], state: State, given: str) -> Truth:
    """Follows `IFS=, read -ra LIST <<< "$TEXT"`. Whatever else is read is unknown."""
    names = [word for word in arguments if word.isidentifier()]
    fills_an_array = any(re.fullmatch(r"-r?a", word) for word in arguments)
    if fills_an_array and len(names) == 1 and not is_unresolved(given):
        line = given.partition("\n")[0]
        fields = re.findall(f"[^{re.escape(state.separators)}\n]+", line)
        state.assign_items(names[0], items_of(fields))
        return None
    for name in names:
        state.forget(name)
    return None
