"""A table as Markdown and as LaTeX, with users' text kept as text. The first row is the header."""

import re
from collections.abc import Sequence
from typing import Any

from medisent.reports.page import shown

Table = Sequence[Sequence[Any]]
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
    """Return a `tabular` for the `booktabs` package."""
    escapes = str.maketrans(_LATEX)
    header, *rows = (" & ".join(c.translate(escapes) for c in r) + r" \\" for r in _cells(table))
    top = rf"\begin{{tabular}}{{{'l' * len(table[0])}}}", r"\toprule", header, r"\midrule"
    return "\n".join([*top, *rows, r"\bottomrule", r"\end{tabular}", ""])
