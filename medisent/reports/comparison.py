"""The tables and plots that compare methods, for `medisent compare` and for a study."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from medisent.io.atomic import write_text
from medisent.io.colours import colour
from medisent.io.tables import write_csv
from medisent.reports.drawing import literal, panels, tidy
from medisent.reports.evaluation import ABOUT_LESIONS, ABOUT_VOLUMES, lesion_table, volume_table
from medisent.reports.page import Block
from medisent.reports.typeset import Table, as_latex, as_markdown

#: Each measure's heading, and its decimals.
MEASURES = {
    "dice": ("Dice", 3), "surface_dice": ("Surface Dice", 3), "hd95_mm": ("HD95, mm", 2),
    "assd_mm": ("ASSD, mm", 2), "hd_mm": ("HD, mm", 2), "volume_error_ml": ("Volume error, mL", 2),
}  # fmt: skip
#: The columns that name a row. A table leaves out each one that has a single value.
KEYS = {"labelled": "Labels", "domain": "Domain", "class": "Class"}
ABOUT_MEANS = (
    "Means over subjects, with Student's 95% confidence interval (CI) from five subjects on. Each "
    "class and each domain counts equally. A structure that is absent from the label counts only "
    "if some method invents it; the methods that do not then score 1."
)
ABOUT_TESTS = (
    "The method's score minus the baseline's, paired by subject. The 95% CI and p are those of the "
    "paired t-test, and are not corrected: the CI excludes 0 exactly if p is below 0.05. Holm p is "
    "corrected for all rows of this table. The trained models are taken as fixed, so only more "
    "seeds show how much training itself varies."
)


class Compared(NamedTuple):
    """The tables of a comparison, as in their CSV files.

    Attributes:
        overall: The differences in mean Dice over the classes.
        by_class: The differences for each class and measure.
        names: What to print for a value of the columns `method`, `labelled` and `domain`.
    """

    scores: pd.DataFrame
    summary: pd.DataFrame
    overall: pd.DataFrame
    by_class: pd.DataFrame
    names: Mapping[tuple[str, str], str] = {}

    def name(self, column: str, value: str) -> str:
        """Return the printed name of one value of a column."""
        return self.names.get((column, value), value)

    def table(
        self, rows: pd.DataFrame, header: list[str], cells: Callable[[Any], Iterable[object]]
    ) -> Table:
        """Return a table that starts with each column of `KEYS` that varies among the rows."""
        keys = [key for key in KEYS if key in rows and rows[key].nunique() > 1]
        order = {key: pd.factorize(rows[key])[0] for key in keys}
        rows = rows.iloc[np.lexsort([np.arange(len(rows)), *list(order.values())[::-1]])]
        body = (
            [*(self.name(key, row[key]) for key in (*keys, "method")), *cells(row)]
            for _, row in rows.iterrows()
        )
        return [[*(KEYS[key] for key in keys), "Method", *header], *body]

    @property
    def means(self) -> pd.DataFrame:
        """The summary, in which a single domain stands only once."""
        is_single = self.scores["domain"].nunique() == 1
        return self.summary[self.summary["domain"] == "all"] if is_single else self.summary


def comparison_tables(compared: Compared) -> dict[str, Table]:
    """Return the tables by the names of their files."""
    means = compared.means
    whole, classes = (means[(means["class"] == "all") == is_whole] for is_whole in (True, False))
    keys = [key for key in ("method", *KEYS) if means[key].nunique() > 1 or key == "class"]
    named = classes.assign(**{k: [compared.name(k, value) for value in classes[k]] for k in keys})
    tables = {
        "overview": _means(compared, whole, "dice"),
        "differences": _differences(compared, compared.overall, "dice"),
        "classes": _means(compared, classes, "dice", "surface_dice"),
        "distances": _means(compared, classes, "hd95_mm", "assd_mm", count_empty=True),
        "lesions": lesion_table(named, compared.scores, *keys),
        "volumes": volume_table(named, *keys),
    }
    for measure in MEASURES:
        rows = compared.by_class[compared.by_class["measure"] == measure].dropna(
            subset="difference"
        )
        tables[f"differences_{measure}"] = _differences(compared, rows, measure)
    return tables


def write_tables(folder: Path, tables: Mapping[str, Table]) -> None:
    """Write each table into `tables/`, as CSV, Markdown and LaTeX."""
    for stem, table in tables.items():
        write_csv(folder / f"tables/{stem}.csv", table[0], table[1:])
        write_text(folder / f"tables/{stem}.md", as_markdown(table))
        write_text(folder / f"tables/{stem}.tex", as_latex(table))


def overview_blocks(compared: Compared, tables: Mapping[str, Table]) -> list[Block]:
    """Return the mean Dice of each method, and the differences between the methods."""
    forest = _forest(compared) if len(compared.overall) else None
    return [
        Block("Mean Dice", ABOUT_MEANS, table=tables["overview"]),
        Block("Each case", "A dot is a scan, and a bar is the mean's 95% CI.", _spread(compared)),
        Block("Differences in mean Dice", ABOUT_TESTS, forest, tables["differences"]),
    ]


def class_blocks(tables: Mapping[str, Table]) -> list[Block]:
    """Return the tables of each class and measure."""
    about_distances = (
        "Where one of the mask and the label is empty, the distances and their means are infinite."
    )
    about = (
        "The method's score minus the baseline's for each class, paired by subject. The 95% CI "
        "and p are not corrected; Holm p is corrected for all rows of this table."
    )
    left_out = (
        " A structure that either method missed or invented has no distance, and is left out."
    )
    return [
        Block("Overlap of each class", ABOUT_MEANS, table=tables["classes"]),
        Block("Surface distances of each class", about_distances, table=tables["distances"]),
        Block("Volumes", ABOUT_VOLUMES, table=tables["volumes"]),
        Block("Lesions", f"{ABOUT_LESIONS} The counts of seeds add up.", table=tables["lesions"]),
        *(
            Block(
                f"Differences in {heading}",
                about + left_out * measure.endswith("_mm"),
                table=tables[f"differences_{measure}"],
            )
            for measure, (heading, _) in MEASURES.items()
        ),
    ]


def _number(value: float, decimals: int) -> str:
    return "n/a" if np.isnan(value) else f"{value:z.{decimals}f}"


def _interval(low: float, high: float, decimals: int) -> str:
    return "n/a" if np.isnan(low) else f"[{_number(low, decimals)}, {_number(high, decimals)}]"


def _p_value(p: float) -> str:
    return "< 0.001" if p < 0.001 else _number(p, 3)


def _means(
    compared: Compared, rows: pd.DataFrame, *measures: str, count_empty: bool = False
) -> Table:
    def cells(row: Any) -> Iterator[object]:
        yield row["subjects_with_distances" if count_empty else "subjects"]
        for name in measures:
            yield _number(row[name], decimals := MEASURES[name][1])
            yield _interval(row[f"{name}_low"], row[f"{name}_high"], decimals)
        yield from [row["one_empty"]] * count_empty

    headings = (text for name in measures for text in (MEASURES[name][0], "95% CI"))
    return compared.table(rows, ["n", *headings, *["One empty"] * count_empty], cells)


def _differences(compared: Compared, rows: pd.DataFrame, measure: str) -> Table:
    (heading, decimals), has_left_out = MEASURES[measure], bool(rows["left_out"].any())

    def cells(row: Any) -> Iterator[object]:
        yield from (compared.name("method", row["baseline"]), row["subjects"])
        yield from (
            _number(row["difference"], decimals),
            _interval(row["low"], row["high"], decimals),
        )
        yield from (_p_value(row["p"]), _p_value(row["p_holm"]), *[row["left_out"]] * has_left_out)

    header = ["Baseline", "n", f"Difference in {heading}", "95% CI", "p", "Holm p"]
    return compared.table(rows, header + ["Left out"] * has_left_out, cells)


def case_means(scores: pd.DataFrame) -> pd.DataFrame:
    """Return each method's mean Dice in each case."""
    keys = ["method", "labelled", "domain", "case"]
    return scores.groupby(keys, sort=False)["dice"].mean().dropna().reset_index()


def _rows_figure(compared: Compared, table: pd.DataFrame) -> tuple[Figure, list[Any]]:
    """Return a panel for each amount of labels, and the place of each row of the table in them."""
    titles, domains, levels = (
        list(dict.fromkeys(table[k])) for k in ("title", "domain", "labelled")
    )
    step = len(titles) + 1
    height = min(0.19 * step * len(domains) + 0.6, 60)
    figure, axes = panels(1, len(levels), width=max(9.6 / len(levels), 2.5), height=height)
    headings = [compared.name("domain", domain) * (len(domains) > 1) for domain in domains]
    names = [name for heading in headings for name in (heading, *titles)]
    for plot, level in zip(axes[0], levels, strict=True):
        plot.set_yticks(range(-1, len(names) - 1), list(map(literal, names)))
        plot.set_ylim(len(names) - 1, -1.7)
        tidy(plot, f"labels: {compared.name('labelled', level)}" * (len(levels) > 1))
        for heading in plot.get_yticklabels()[::step]:
            heading.set_fontweight("bold")
        plot.label_outer()
    colours = list(dict.fromkeys(compared.scores["method"]))
    places = [
        (
            axes[0, levels.index(row.labelled)],
            domains.index(row.domain) * step + titles.index(row.title),
            colour(colours.index(row.method)),
            row,
        )
        for row in table.itertuples()
    ]
    return figure, places


def _spread(compared: Compared) -> Figure:
    whole = compared.means[compared.means["class"] == "all"]
    titles = [compared.name("method", name) for name in whole["method"]]
    figure, places = _rows_figure(compared, whole.assign(title=titles))
    cases = case_means(compared.scores)
    cases = cases.assign(domain="all") if cases["domain"].nunique() == 1 else cases
    dots = dict(iter(cases.groupby(["method", "labelled", "domain"])["dice"]))
    for axes, place, shade, row in places:
        values = dots.get((row.method, row.labelled, row.domain), [])
        axes.scatter(values, [place] * len(values), 10, shade, alpha=0.5, linewidths=0)
        axes.hlines(place, row.dice_low, row.dice_high, "black", linewidth=1.2)
        axes.scatter(row.dice, place, 36, shade, marker="D", edgecolors="black", zorder=3)
        axes.set_xlabel("Dice", fontsize=9)
    return figure


def _forest(compared: Compared) -> Figure:
    table = compared.overall
    figure, places = _rows_figure(
        compared, table.assign(title=table["method"] + " minus " + table["baseline"])
    )
    for axes, place, shade, row in places:
        axes.hlines(place, row.low, row.high, shade, linewidth=2)
        axes.scatter(row.difference, place, 36, shade, marker="D", edgecolors="black", zorder=3)
    for axes in figure.axes:
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set_xlabel("Difference in Dice", fontsize=9)
    return figure
