"""The report of a study whose methods classify or encode."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from medisent.io.colours import colour
from medisent.reports.comparison import write_tables
from medisent.reports.drawing import literal, panels, tidy
from medisent.reports.page import Block, as_rows, shown, write_page
from medisent.reports.typeset import Table, as_markdown


def write_runs_report(
    folder: Path,
    name: str,
    scores: pd.DataFrame,
    summary: pd.DataFrame,
    differences: pd.DataFrame,
    *,
    main: str,
    protocol: Table,
    notices: Sequence[str],
) -> str:
    """Write `report.html` and `tables/`, and return the main table as Markdown."""
    overview = summary[["method", "domain", "seeds"]].copy()
    for measure in (
        column for column in summary if f"{column}_sd" in summary and summary[column].notna().any()
    ):
        overview[measure] = list(map(_spread, summary[measure], summary[f"{measure}_sd"]))
    if overview["domain"].nunique() == 1:
        del overview["domain"]
    tables: dict[str, Any] = {"overview": as_rows(overview), "differences": as_rows(differences)}
    write_tables(folder, tables | {"protocol": protocol})
    blocks = [
        Block("Protocol", table=protocol),
        Block("Each run", "A dot is a seed, and the line is their mean.", _dots(scores, main)),
        Block(
            "Scores",
            "Means over seeds, with their standard deviation. In `all`, each domain counts alike. "
            "Each run's own report is test/report.html in its folder of jobs/.",
            table=tables["overview"],
        ),
        Block(
            "Differences from the baseline",
            "Paired by seed: the mean, the lowest and the highest.",
            table=tables["differences"],
        ),
    ]
    counts = {f"{key}s": scores[key].nunique() for key in ("method", "seed", "domain")}
    blocks = [block for block in blocks if block.figure or len(block.table) > 1]
    write_page(folder / "report.html", f"Study: {name}", blocks, headline=counts, notices=notices)
    return as_markdown(tables["overview"])


def _spread(mean: float, deviation: float) -> str:
    return shown(mean) + ("" if pd.isna(deviation) else f" ± {shown(deviation)}")


def _dots(scores: pd.DataFrame, main: str) -> Figure:
    methods, domains = list(dict.fromkeys(scores["method"])), list(scores.groupby("domain"))[:8]
    height = min(0.25 * len(methods) + 0.9, 60)
    figure, axes = panels(1, len(domains), width=9.6 / len(domains), height=height)
    for plot, (domain, of_domain) in zip(axes[0], domains, strict=True):
        for place, method in enumerate(methods):
            values = of_domain.loc[of_domain["method"] == method, main]
            plot.scatter(values, [place] * len(values), 24, colour(9), alpha=0.7, linewidths=0)
            plot.vlines(values.mean(), place - 0.3, place + 0.3, "black")
        plot.set_yticks(range(len(methods)), list(map(literal, methods)))
        plot.set_ylim(len(methods) - 0.5, -0.5)
        tidy(plot, literal(str(domain)), main.upper())
        plot.label_outer()
    return figure
