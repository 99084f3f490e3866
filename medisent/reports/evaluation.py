"""The report of an evaluation: means, the spread over cases, and a page for each case."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from medisent.io.colours import colour
from medisent.reports.drawing import literal, panels, tidy
from medisent.reports.page import Block, Cell, is_page, write_page
from medisent.reports.viewer import Viewer

HEADINGS = {
    "domain": "Domain", "class": "Class", "cases": "Cases", "dice": "Dice", "hd_mm": "HD, mm",
    "hd95_mm": "HD95, mm", "median_hd95_mm": "Median HD95, mm", "assd_mm": "ASSD, mm",
    "surface_dice": "Surface Dice", "one_empty": "One empty", "both_empty": "Both empty",
}  # fmt: skip
LESIONS = {"lesions_found": "Found", "lesions_missed": "Missed", "lesions_false": "False"}
VOLUMES = {"volume_bias_ml": "Volume bias, mL", "volume_error_ml": "Volume error, mL"}
#: A class with such a name is a lesion, even if every label has it in one piece.
LESION_NAME = re.compile(
    "lesion|tumou?r|cancer|oma($|_)|metasta|nodul|cyst|polyp|infarct|scar|stroke|bleed|ha?emorrh"
    "|edema|necro|enhanc|plaque|aneurysm|wmh|gtv"
)
#: The folder of the cases' pages, and the size of each of the three viewers in the report itself.
CASES, REPORT_CHARACTERS = "cases", 1_100_000
#: The scores of each case that its page and the table of all cases show, with their decimals.
OF_A_CASE = {
    "dice": ("Dice", 3), "hd95_mm": ("HD95, mm", 1), "assd_mm": ("ASSD, mm", 1),
    "surface_dice": ("Surface Dice", 3), "volume_ml": ("Predicted, mL", 1),
    "reference_ml": ("Reference, mL", 1),
}  # fmt: skip
ABOUT_SPREAD = (
    "A dot is a case, and a bar is the mean. A cross at the right edge is a case in which one "
    "mask is empty, so that the distance is infinite."
)
ABOUT_LESIONS = (
    "A lesion is a 26-connected piece of a class, and is found if the mask has a voxel of it. A "
    "class is listed if its name is a lesion's, or if most of its labels are not one piece."
)
ABOUT_VOLUMES = (
    "The bias is the mean of the mask's volume minus the label's, and the error is the mean "
    "absolute difference."
)


def evaluation_blocks(
    scores: pd.DataFrame, summary: pd.DataFrame, views: Mapping[str, Viewer], tolerance_mm: float
) -> list[Block]:
    """Return the table, the plots and the cases."""
    text = (
        f"Scores are in 3D, on each scan's own grid. Surface Dice allows {tolerance_mm:g} mm. "
        "Where one mask is empty, both Dice scores are 0 and the distances are infinite, as their "
        "means then are. Where both are empty, the pair counts in no mean."
    )
    table = [list(HEADINGS.values()), *summary[list(HEADINGS)].itertuples(index=False)]
    further = [
        Block("Volumes", ABOUT_VOLUMES, table=volume_table(summary, "domain", "class")),
        Block("Lesions", ABOUT_LESIONS, table=lesion_table(summary, scores, "domain", "class")),
    ]
    return [
        Block("Scores", text, table=table),
        *(block for block in further if len(block.table) > 1),
        Block("Each case", ABOUT_SPREAD, _spread(scores)),
        *(Block(title, viewer=viewer) for title, viewer in views.items()),
    ]


def lesion_table(summary: pd.DataFrame, scores: pd.DataFrame, *keys: str) -> list[list[object]]:
    """Return the counts of lesions beside the `keys`, for the classes that are lesions."""
    pieces = scores.reindex(columns=["lesions_found", "lesions_missed"]).sum(axis=1, min_count=2)
    one_piece = (pieces == 1).groupby(scores["class"]).mean()
    lesions = [name for name, share in one_piece.items() if share < 0.5 or LESION_NAME.search(name)]
    rows = summary[summary["class"].isin(lesions)].dropna(subset="lesions_found")
    rows = rows[[*keys, *LESIONS, "lesion_f1"]].astype(dict.fromkeys(LESIONS, int))
    header: list[object] = [*(key.capitalize() for key in keys), *LESIONS.values(), "F1"]
    return [header, *map(list, rows.itertuples(index=False))]


def volume_table(summary: pd.DataFrame, *keys: str) -> list[list[object]]:
    """Return the errors of the volumes beside the `keys`."""
    rows = summary.dropna(subset=list(VOLUMES))
    rows = rows[list(keys)].assign(**{name: rows[name].map("{:z.2f}".format) for name in VOLUMES})
    header: list[object] = [*(key.capitalize() for key in keys), *VOLUMES.values()]
    return [header, *map(list, rows.itertuples(index=False))]


def _spread(scores: pd.DataFrame) -> Figure:
    classes = list(dict.fromkeys(scores["class"]))
    groups = list(scores.groupby(["domain", "class"], sort=False))
    figure, axes = panels(1, 2, width=5.1, height=min(0.4 * len(groups) + 0.5, 30))
    for plot, measure in zip(axes[0], ("dice", "hd95_mm"), strict=True):
        for place, ((_, name), group) in enumerate(groups):
            if (values := group[measure][np.isfinite(group[measure])]).size:
                jitter = np.linspace(-0.2, 0.2, len(values))
                plot.scatter(values, place + jitter, 14, colour(classes.index(name)), alpha=0.8)
                if np.isfinite(mean := group[measure].mean()):
                    plot.vlines(mean, place - 0.35, place + 0.35, "black")
            if missed := int(np.isinf(group[measure]).sum()):
                jitter = np.linspace(-0.2, 0.2, missed + 2)[1:-1]
                edge = {"transform": plot.get_yaxis_transform(), "clip_on": False, "marker": "x"}
                plot.scatter([1] * missed, place + jitter, 40, colour(5), **edge)
        plot.margins(x=0.08)
        plot.set_yticks(range(len(groups)), [literal(" ".join(key).strip()) for key, _ in groups])
        plot.set_ylim(len(groups) - 0.5, -0.5)
        tidy(plot, HEADINGS[measure])
    return figure


def evaluation_headline(scores: pd.DataFrame, summary: pd.DataFrame) -> dict[str, object]:
    """Return the figures over all domains and classes. Empty masks are counted beside the mean."""
    overall = summary[summary["class"] == "all"].iloc[0]
    distances = {"mean HD95, mm": float(overall["hd95_mm"])}
    if missed := int(overall["one_empty"]):
        finite = scores[np.isfinite(scores["hd95_mm"])].groupby("class")["hd95_mm"].mean()
        distances = {
            "mean HD95 where neither mask is empty, mm": float(finite.mean()),
            "structures missed or invented": missed,
        }
    return {"mean Dice": float(overall["dice"]), **distances, "cases": int(overall["cases"])}


def _all_cases(scores: pd.DataFrame) -> Block:
    """Return a row for each case, with the means of its classes' scores, and the worst first."""
    by_case = scores.groupby("case", sort=False)
    means = by_case[list(OF_A_CASE)].mean().sort_values("dice")
    volumes = [name for name in OF_A_CASE if name.endswith("_ml")]
    means[volumes] = by_case[volumes].sum(min_count=1)
    domains = by_case["domain"].first()
    rows: list[list[Any]] = [["Case", "Domain", *(title for title, _ in OF_A_CASE.values())]]
    for case, row in means.iterrows():
        numbers = (Cell.number(row[name], places) for name, (_, places) in OF_A_CASE.items())
        rows.append([Cell(case, link=f"{CASES}/{case}.html"), Cell(domains[case]), *numbers])
    text = "Scores are means over the classes, and volumes are sums. Click a heading to sort."
    return Block("All cases", text, table=rows, sortable=True)


def write_case_page(
    folder: Path, scores: Sequence[Mapping[str, Any]], viewer: Viewer, flags: Sequence[str]
) -> None:
    """Write the page of one case, given its rows of `scores.csv`."""
    table: list[list[Any]] = [["Class", *(title for title, _ in OF_A_CASE.values())]]
    table += [[row["class"], *(float(row[name]) for name in OF_A_CASE)] for row in scores]
    case, blocks = scores[0]["case"], [Block("", viewer=viewer), Block("Scores", table=table)]
    links = {"All cases": "../report.html#all-cases"}
    write_page(
        folder / CASES / f"{case}.html", case, blocks, headline={}, notices=flags, links=links
    )


def remove_case_pages(folder: Path) -> None:
    """Remove the pages of an earlier evaluation's cases."""
    for page in filter(is_page, folder.glob(f"{CASES}/*.html")):
        page.unlink()


def write_evaluation_report(
    path: Path,
    scores: pd.DataFrame,
    summary: pd.DataFrame,
    views: Mapping[str, Viewer],
    failures: Mapping[str, str],
    tolerance_mm: float,
    first: Sequence[Block] = (),
    last: Sequence[Block] = (),
    *,
    notices: Sequence[str],
    figures: Mapping[str, object],
    protocol: str,
) -> None:
    """Write the page, with any further headline `figures`. Failed cases stand at its top."""
    write_page(
        path,
        "Evaluation",
        [
            Block("What was scored", protocol),
            *first,
            *evaluation_blocks(scores, summary, views, tolerance_mm),
            _all_cases(scores),
            *last,
        ],
        headline=evaluation_headline(scores, summary) | dict(figures),
        notices=[*notices, *(f"{case} was not scored: {why}" for case, why in failures.items())],
    )
