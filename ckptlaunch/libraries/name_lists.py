"""Long lists of a library's names are written as text, which the formatter leaves several to a line."""


def name_list(text: str) -> tuple[str, ...]:
    """The names in `text`, which white space separates."""
    return tuple(text.split())
