"""A table as Markdown and as LaTeX, with users' text kept as text. The first row is the header."""

import re
from collections.abc import Sequence
from typing import Any

from medisent.reports.page import shown

Table = Sequence[Sequence[Any]]
#: How many characters fit a line of 15 cm in the normal and in the footnote size, and from how
#: many characters on a cell may wrap.
LINE_CHARACTERS, SMALL_CHARACTERS, WRAPPED_CHARACTERS = 76, 100, 40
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
        needs = [_least_width(column) for column in zip(*cells, strict=True)]
        shares = (f"{0.999 * need / sum(needs):.3f}" for need in needs)
        columns = "".join(rf"p{{\dimexpr {share}\linewidth-2\tabcolsep}}" for share in shares)
        lines = [[rf"\raggedright {cell}" for cell in row] for row in lines]
        size = r"\footnotesize" if sum(needs) <= SMALL_CHARACTERS else r"\scriptsize"
        start, row_end, end = rf"{{{size}\setlength{{\tabcolsep}}{{2pt}}", r" \tabularnewline", "}"
    header, *rows = (" & ".join(row) + row_end for row in lines)
    top = rf"{start}\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule"
    return "\n".join([*top, *rows, r"\bottomrule", rf"\end{{tabular}}{end}", ""])


def _least_width(column: Sequence[str]) -> int:
    """Return the characters that a column needs if its heading and its long cells may wrap."""
    words = (len(word) for cell in column for word in cell.split())
    body = (min(len(cell), WRAPPED_CHARACTERS) for cell in column[1:])
    return 2 + max(1, *words, *body)
