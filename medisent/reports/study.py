"""The report of a study, and its tables for papers."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from medisent.io.atomic import write_text
from medisent.io.colours import colour
from medisent.io.tables import write_csv
from medisent.reports.cases import CaseView, draw_case
from medisent.reports.drawing import literal, panels, tidy
from medisent.reports.evaluation import ABOUT_LESIONS, HEADINGS, lesion_table
from medisent.reports.page import Block, shown, write_page
from medisent.reports.typeset import Table, as_latex, as_markdown

CODES = {
    "content_largest_share": "Largest channel's share",
    "content_solidity": "Neighbours in one channel",
    "content_changed_by_gamma": "Content changed by gamma",
    "content_agreement": "Content agreement across gammas",
    "content_agreement_shuffled": "Content agreement, shuffled",
    "style_moved_by_gamma": "Style moved by gamma",
    "distance_correlation": "Content-style distance correlation",
}


class StudyResults(NamedTuple):
    """A study's tables, the tested domains that training saw, and what to draw and warn of."""

    scores: pd.DataFrame
    summary: pd.DataFrame
    differences: pd.DataFrame
    runs: pd.DataFrame
    protocol: Table
    seen: Collection[str]
    views: Sequence[CaseView]
    notices: Sequence[str]

    def method(self, name: str) -> str:
        """Return a method's name, marked if its scores are not those of generalisation."""
        kind = self.runs.loc[self.runs["method"] == name, "kind"].iloc[0]
        return name if kind == "generalisation" else f"{name} ({kind})"

    def domain(self, name: str) -> str:
        """Return a domain's name, marked if it was not held out."""
        return f"{name} (seen)" if name in self.seen else name


def write_tables(folder: Path, tables: dict[str, Table]) -> None:
    """Write each into `tables/`, as CSV, Markdown and LaTeX."""
    for stem, table in tables.items():
        write_csv(folder / f"tables/{stem}.csv", table[0], table[1:])
        write_text(folder / f"tables/{stem}.md", as_markdown(table))
        write_text(folder / f"tables/{stem}.tex", as_latex(table))


def write_study_report(folder: Path, name: str, findings: StudyResults) -> str:
    """Write `report.html` and `tables/`, and return the main table as Markdown."""
    tables = {
        "overview": _overview(findings),
        "differences": _differences(findings),
        "classes": _classes(findings),
        "lesions": lesion_table(findings.summary, "method", "labelled", "domain", "class"),
        "disentanglement": _codes(findings.runs),
        "protocol": findings.protocol,
    }
    write_tables(folder, tables)
    blocks = [
        Block(
            "Dice by domain",
            "Means over subjects, with 95% bootstrap intervals where there are five or more. The "
            "mean counts each domain equally. A method marked as adaptation has learnt from the "
            "test scans, though not from their labels.",
            table=tables["overview"],
        ),
        Block("Protocol", table=findings.protocol),
        Block("Each case", "A dot is a scan; a bar is the interval.", _spread(findings)),
        *_sources(findings),
        Block(
            "Differences from the baseline",
            "Dice minus the baseline's, paired by subject. The p-values are from a sign-flip test, "
            "corrected by Holm's method over this table. They treat the trained models as fixed: "
            "only more seeds show how much training itself varies.",
            _forest(findings) if len(findings.differences) else None,
            tables["differences"],
        ),
        Block(
            "Each class",
            "Where one mask is empty, Dice is 0, and the distances and their means are infinite.",
            table=tables["classes"],
        ),
        Block("Lesions and volumes", f"{ABOUT_LESIONS} Seeds add up.", table=tables["lesions"]),
        Block(
            "Disentanglement",
            "Means over runs, on patches of the test scans. Content should stay when gamma goes "
            "from 0.7 to 1.5, while style should move, here by so many of its deviations. The "
            "unbiased distance correlation is 0 for independent codes. Where one channel leads in "
            "nearly every voxel, the content is solid and steady for that reason alone.",
            table=tables["disentanglement"],
        ),
        Block("The worst cases", table=_worst(findings)),
        *(Block(view.title, figure=draw_case(view)) for view in findings.views),
    ]
    blocks = [block for block in blocks if block.figure or len(block.table) > 1]
    counts = {"runs": len(findings.runs), "test scans": findings.scores["case"].nunique()}
    counts["test domains"] = findings.scores["domain"].nunique()
    write_page(
        folder / "report.html", f"Study: {name}", blocks, headline=counts, notices=findings.notices
    )
    return as_markdown(tables["overview"])


def _interval(mean: float, low: float, high: float) -> str:
    return shown(mean) + ("" if np.isnan(low) else f" ({shown(low)} to {shown(high)})")


def _measure(row: Any, name: str) -> str:
    return _interval(*(float(row[name + end]) for end in ("", "_low", "_high")))


def _overview(findings: StudyResults) -> Table:
    whole = findings.summary[findings.summary["class"] == "all"]
    domains = list(dict.fromkeys(findings.scores["domain"]))
    table = [["Method", "Labelled", "Mean", "Worst domain", *map(findings.domain, domains)]]
    for (level, method), group in whole.groupby(["labelled", "method"], sort=False):
        cells = {row["domain"]: _measure(row, "dice") for _, row in group.iterrows()}
        ranked = group[group["domain"] != "all"].sort_values("dice").iloc[0]
        worst = f"{shown(float(ranked['dice']))} ({ranked['domain']})" if "all" in cells else "n/a"
        first = findings.method(method), level, cells.get("all", "n/a"), worst
        table.append([*first, *(cells.get(domain, "n/a") for domain in domains)])
    return table


def _classes(findings: StudyResults) -> Table:
    measures = ("dice", "hd95_mm", "hd_mm", "assd_mm", "surface_dice")
    header = ["Method", "Labelled", "Domain", "Class", "Subjects", *map(HEADINGS.get, measures)]
    rows = (
        [
            *(findings.method(row["method"]), row["labelled"], findings.domain(row["domain"])),
            *(row["class"], row["subjects"], *(_measure(row, name) for name in measures)),
            row["one_empty"],
        ]
        for _, row in findings.summary[findings.summary["class"] != "all"].iterrows()
    )
    return [[*header, HEADINGS["one_empty"]], *rows]


def _differences(findings: StudyResults) -> Table:
    header = ["Method", "Baseline", "Labelled", "Domain", "Subjects", "Difference", "Corrected p"]
    rows = (
        [
            *(findings.method(row.method), row.baseline, row.labelled, findings.domain(row.domain)),
            *(row.subjects, _interval(row.difference, row.low, row.high)),
            "< 0.001" if row.p_holm < 0.001 else row.p_holm,
        ]
        for row in findings.differences.itertuples()
    )
    return [header, *rows]


def _codes(runs: pd.DataFrame) -> Table:
    means = runs.reindex(columns=list(CODES)).groupby(
        [runs["method"], runs["labelled"]], sort=False
    )
    rows = means.mean().dropna(how="all").reset_index().itertuples(index=False)
    return [["Method", "Labelled", *CODES.values()], *rows]


def _case_means(findings: StudyResults) -> pd.DataFrame:
    keys = ["method", "labelled", "domain", "case"]
    return findings.scores.groupby(keys, sort=False)["dice"].mean().dropna().reset_index()


def _worst(findings: StudyResults) -> Table:
    worst = _case_means(findings).sort_values("dice").groupby("method").head(3)
    return [["Method", "Labelled", "Domain", "Case", "Dice"], *worst.itertuples(index=False)]


def _sources(findings: StudyResults) -> list[Block]:
    """Where several folds test one domain, their means are shown apart too."""
    scores = findings.scores
    if scores.groupby("domain")["fold"].nunique().max() < 2:
        return []
    means = scores.pivot_table("dice", ["method", "labelled", "fold"], "domain", sort=False)
    header = ["Method", "Labelled", "Fold", *means.columns]
    table = [header, *means.reset_index().itertuples(index=False)]
    return [Block("Dice by fold", "Means over scans and classes.", table=table)]


def _rows_figure(table: pd.DataFrame, findings: StudyResults) -> tuple[Figure, list[Any]]:
    """Return a panel for each amount of labels, and the place of each domain and method in it."""
    methods, domains = (list(dict.fromkeys(table[key])) for key in ("method", "domain"))
    levels, step = list(dict.fromkeys(table["labelled"])), len(methods) + 1
    height = min(0.19 * step * len(domains) + 0.6, 60)
    figure, axes = panels(1, len(levels), width=max(9.6 / len(levels), 2.5), height=height)
    names = [n for d in domains for n in (findings.domain(d), *map(findings.method, methods))]
    for plot, level in zip(axes[0], levels, strict=True):
        plot.set_yticks(range(-1, len(names) - 1), list(map(literal, names)))
        plot.set_ylim(len(names) - 1, -1.7)
        tidy(plot, f"labelled: {level}")
        for heading in plot.get_yticklabels()[::step]:
            heading.set_fontweight("bold")
        plot.label_outer()
    colours = list(dict.fromkeys(findings.scores["method"]))
    places = [
        (
            axes[0, levels.index(row.labelled)],
            domains.index(row.domain) * step + methods.index(row.method),
            colours.index(row.method),
            row,
        )
        for row in table.itertuples()
    ]
    return figure, places


def _spread(findings: StudyResults) -> Figure:
    whole = findings.summary[findings.summary["class"] == "all"]
    figure, places = _rows_figure(whole, findings)
    cases = dict(iter(_case_means(findings).groupby(["method", "labelled", "domain"])["dice"]))
    for axes, place, index, row in places:
        values = cases.get((row.method, row.labelled, row.domain), [])
        axes.scatter(values, [place] * len(values), 10, colour(index), alpha=0.5, linewidths=0)
        axes.hlines(place, row.dice_low, row.dice_high, "black", linewidth=1.2)
        axes.scatter(row.dice, place, 36, colour(index), marker="D", edgecolors="black", zorder=3)
        axes.set_xlabel("Dice", fontsize=9)
    return figure


def _forest(findings: StudyResults) -> Figure:
    figure, places = _rows_figure(findings.differences, findings)
    for axes, place, index, row in places:
        axes.hlines(place, row.low, row.high, colour(index), linewidth=2)
        axes.scatter(
            row.difference, place, 36, colour(index), marker="D", edgecolors="black", zorder=3
        )
    for axes in figure.axes:
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set_xlabel(literal(f"Dice minus {findings.differences['baseline'][0]}'s"), fontsize=9)
    return figure
