"""A table as Markdown and as LaTeX, with users' text kept as text. The first row is the header."""

import re
from collections.abc import Sequence
from typing import Any

from medisent.reports.page import shown

Table = Sequence[Sequence[Any]]
#: How many characters fit a line of LaTeX's `article` class: in the normal, the footnote and the
#: script size. Cells over `WRAPPED_CHARACTERS` may always wrap.
LINE_CHARACTERS, SMALL_CHARACTERS, SMALLEST_CHARACTERS, WRAPPED_CHARACTERS = 56, 84, 95, 40
MINUS = re.compile(r"(?:^|(?<=[ }]))-(?=\d)")
_LATEX = {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}",
} | {sign: f"\\{sign}" for sign in "&%$#_{}"}  # fmt: skip


def _cells(table: Table) -> list[list[str]]:
    return [[" ".join(shown(cell).split()) for cell in row] for row in table]


def as_markdown(table: Table) -> str:
    """Return a pipe table."""
    signs = re.compile(r"[\\|*`<>\[\]&~$]|\b_|_\b")
    header, *rows = ([signs.sub(r"\\\g<0>", cell) for cell in row] for row in _cells(table))
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def as_latex(table: Table) -> str:
    """Return a `tabular` for the `booktabs` package, which fits the width of a page's text.

    A wide table gets a smaller font, and columns in which long cells and headings wrap.
    """
    escapes, cells = str.maketrans(_LATEX), _cells(table)
    lines = [[MINUS.sub("$-$", cell.translate(escapes)) for cell in row] for row in cells]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    start, columns, row_end, end = "", "l" * len(widths), r" \\", ""
    if sum(widths) + 2 * len(widths) > LINE_CHARACTERS:
        needs = [_least_width(column, WRAPPED_CHARACTERS) for column in zip(*cells, strict=True)]
        if sum(needs) > SMALLEST_CHARACTERS:
            needs = [_least_width(column, 0) for column in zip(*cells, strict=True)]
        shares = (f"{0.999 * need / sum(needs):.3f}" for need in needs)
        columns = "".join(rf"p{{\dimexpr {share}\linewidth-2\tabcolsep}}" for share in shares)
        breakable = ([cell.replace(r"\_", r"\_\allowbreak{}") for cell in row] for row in lines)
        lines = [[rf"\raggedright {cell}" for cell in row] for row in breakable]
        size = r"\footnotesize" if sum(needs) <= SMALL_CHARACTERS else r"\scriptsize"
        start, row_end, end = rf"{{{size}\setlength{{\tabcolsep}}{{2pt}}", r" \tabularnewline", "}"
    header, *rows = (" & ".join(row) + row_end for row in lines)
    top = rf"{start}\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule"
    return "\n".join([*top, *rows, r"\bottomrule", rf"\end{{tabular}}{end}", ""])


def _least_width(column: Sequence[str], unwrapped: int) -> int:
    """Return the characters that a column needs if cells longer than `unwrapped` may wrap."""
    words = (len(word) for cell in column for word in re.split(r"[ _]", cell))
    body = (min(len(cell), unwrapped) for cell in column[1:])
    return 2 + max(1, *(length + 1 for length in words), *body)
