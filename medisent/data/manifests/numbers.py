"""Numbers as people type them, with a decimal point or comma and perhaps grouped thousands."""

import math
import re
from collections.abc import Iterable

from medisent.errors import ManifestError

#: Such as `1,250` and `1.250`, whose mark may be a decimal one or may group thousands.
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
#: Thousands that are grouped by one mark, and then perhaps decimals after another.
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([., '\u2019])\d{3}(?:\1\d{3})*(?:(?!\1)([.,])\d+)?")
_PLAIN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")


def as_number(text: str) -> float | None:
    """Read a number, or return None for other text. Refuse one that could mean two numbers.

    Example:
        >>> as_number("2,5"), as_number("1e3"), as_number("1,250.5"), as_number("inf")
        (2.5, 1000.0, 1250.5, None)
    """
    text = _tidied(text)
    if _EITHER.fullmatch(text):
        if "," in text:
            raise ManifestError(
                f"The value {text!r} may be {text.replace(',', '')} or {text.replace(',', '.')}. "
                "Write it as one of those."
            )
    elif grouped := _GROUPED.fullmatch(text):
        text = text.replace(grouped[1], "")
    if not _PLAIN.fullmatch(text):
        return None
    number = float(text.replace(",", "."))
    return number if math.isfinite(number) else None


def decimal_mark(column: Iterable[str]) -> str | None:
    """Return the decimal mark that a column's other numbers show, if they show just one.

    Example:
        >>> decimal_mark(["1,250", "980.5"]), decimal_mark(["1,250", "980"])
        ('.', None)
    """
    marks = set[str]()
    for text in map(_tidied, column):
        if _EITHER.fullmatch(text):
            continue
        if grouped := _GROUPED.fullmatch(text):
            marks.update(grouped[2] or {",": ".", ".": ","}.get(grouped[1], ""))
        elif _PLAIN.fullmatch(text):
            marks.update(set(text) & set(".,"))
    return marks.pop() if len(marks) == 1 else None


def settled(text: str, mark: str | None) -> str:
    """Rewrite an ambiguous number, such as `1,250`, by its column's decimal mark."""
    if mark is None or not (either := _EITHER.fullmatch(_tidied(text))):
        return text
    return text.replace(either[1], "." if either[1] == mark else "")


def _tidied(text: str) -> str:
    return " ".join(text.split()).replace("\u2212", "-")
