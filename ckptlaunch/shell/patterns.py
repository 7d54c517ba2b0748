"""The shell's patterns, and what ${NAME#pattern} and its kin do with them."""

from fnmatch import fnmatchcase

LONGEST_EDITED = 500  # characters of a value; every stretch of it is tried against the pattern


def matches(text: str, pattern: str) -> bool:
    return fnmatchcase(text, pattern.replace("[^", "[!"))


def trimmed(value: str, operator: str, pattern: str) -> str:
    """For `#` and `%`, which cut the shortest match from the start or the end. Doubled, they cut the longest."""
    sizes = range(len(value) + 1)
    for size in reversed(sizes) if len(operator) == 2 else sizes:
        rest = len(value) - size
        if operator[0] == "#" and matches(value[:size], pattern):
            return value[size:]
        if operator[0] == "%" and matches(value[rest:], pattern):
            return value[:rest]
    return value


def replaced(value: str, pattern: str, replacement: str, *, every: bool) -> str:
    pieces, start = [], 0
    while start < len(value):
        end = next((end for end in range(len(value), start, -1) if matches(value[start:end], pattern)), None)
        pieces.append(value[start] if end is None else replacement)
        start = end or start + 1
        if end and not every:
            break
    return "".join(pieces) + value[start:]
