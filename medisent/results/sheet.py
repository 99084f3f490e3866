"""A table of a results folder as a person or a spreadsheet left it, and its rows' cases."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from medisent.data.manifests.numbers import as_number
from medisent.errors import ManifestError, OutputError
from medisent.io.tables import column_names, read_lines, without_quote

#: Parts a heading from its count, in the id of a column whose heading is empty or repeated.
REPEAT = "\t"
_MONTH = "jan|feb|m[aä]r|apr|ma[iy]|jun|jul|aug|sep|o[ck]t|nov|de[cz]"
_DATE = re.compile(rf"(?:(?:\d+|(?:{_MONTH})[a-z]*)[-/.: ]*){{2,6}}", re.IGNORECASE)


class Sheet(NamedTuple):
    """A table's text.

    Attributes:
        above: Any lines above the header.
        headings: Each column's heading as typed, by its `column_id`.
        rows: Each row's cells, by their columns' ids.
    """

    above: list[list[str]]
    headings: dict[str, str]
    rows: list[dict[str, str]]


def column_id(heading: str) -> str:
    """Return a column heading in a form that is equal for all ways of typing it."""
    text, mark, count = heading.partition(REPEAT)
    return column_names([text])[0] + mark + count


def read_sheet(path: Path) -> Sheet:
    """Read a table, which is empty if there is no such file."""
    if not path.exists():
        return Sheet([], {}, [])
    try:
        lines, start = read_lines(path, required=("case",))
    except ManifestError as error:
        raise OutputError(
            f"{path} exists, but is no table with a column `case` ({error}) Move the file away, "
            "or choose another output folder."
        ) from error
    header = list(map(without_quote, lines[start]))
    header += [""] * (max(map(len, lines[start:])) - len(header))
    ids, counts = [""] * len(header), Counter[str]()
    # Of two headings that differ in letter case only, the one in lower case is medisent's.
    for place in sorted(range(len(header)), key=lambda n: header[n] != header[n].lower()):
        counts[name := column_id(header[place])] += 1
        is_plain = name and counts[name] == 1
        ids[place] = name if is_plain else f"{name}{REPEAT}{counts[name]}"
    rows = [
        dict(zip(ids, map(without_quote, line), strict=False))
        for line in lines[start + 1 :]
        if any(line)
    ]
    return Sheet(lines[:start], dict(zip(ids, header, strict=True)), rows)


def number_in(cell: str) -> float | None:
    """Return the number in a cell that medisent wrote, where a comma can only be a decimal one."""
    with suppress(ManifestError):
        return as_number(cell.replace(",", "."))
    return None


def is_respelt(cell: str, written: str) -> bool:
    """Return whether a cell may be the written text, as a spreadsheet reformats it.

    Example:
        >>> is_respelt("7", "007"), is_respelt("03. Apr", "3-4"), is_respelt("8", "007")
        (True, True, False)
    """
    if cell == written or (cell.isupper() and cell.lower() == written.lower() in ("true", "false")):
        return True
    new, old = number_in(cell), number_in(written)
    if new is not None and old is not None:
        return math.isclose(new, old, rel_tol=1e-2 if "E+" in cell else 1e-14)
    shapes = {re.sub(r"\d", "0", text) for text in (cell, written)}
    is_date = _DATE.fullmatch(cell) and _DATE.fullmatch(written) and not written.isdecimal()
    return bool(is_date and new is None and len(shapes) > 1)


class CaseFinder:
    """Finds a case by the name in a row, which a spreadsheet may have turned into a number."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names, self.numbered = set(names), defaultdict[float, list[str]](list)
        for name in self.names:
            if (number := number_in(name)) is not None:
                self.numbered[number].append(name)

    def find(self, cell: str) -> str | None:
        """Return the case's name, unless no case or several cases fit."""
        if cell in self.names:
            return cell
        number = number_in(cell)
        fitting = [] if number is None else self.numbered.get(number, [])
        return fitting[0] if len(fitting) == 1 else None
