"""The report of an evaluation: means, the spread over cases, and three cases with contours."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from medisent.io.colours import colour
from medisent.reports.cases import CaseView, draw_case
from medisent.reports.drawing import literal, panels, tidy
from medisent.reports.page import Block, write_page

HEADINGS = {
    "domain": "Domain", "class": "Class", "cases": "Cases", "dice": "Dice", "hd_mm": "HD, mm",
    "hd95_mm": "HD95, mm", "median_hd95_mm": "Median HD95, mm", "assd_mm": "ASSD, mm",
    "surface_dice": "Surface Dice", "one_empty": "One empty", "both_empty": "Both empty",
}  # fmt: skip
LESIONS = {
    "lesions_found": "Found", "lesions_missed": "Missed", "lesions_false": "False",
    "lesion_f1": "F1", "volume_bias_ml": "Volume bias, mL", "volume_error_ml": "Volume error, mL",
}  # fmt: skip
ABOUT_LESIONS = (
    "A lesion is a 26-connected piece of a class, and is found if the mask has a voxel of it. The "
    "bias is the mean of the mask's volume less the label's, and the error its mean size."
)


def evaluation_blocks(
    scores: pd.DataFrame, summary: pd.DataFrame, views: Sequence[CaseView], tolerance_mm: float
) -> list[Block]:
    """Return the table, the plots and the cases."""
    text = (
        f"Scores are in 3D, on each scan's own grid. Surface Dice allows {tolerance_mm:g} mm. "
        "Where one mask is empty, both Dice scores are 0 and the distances are infinite, as their "
        "means then are. Where both are empty, the pair counts in no mean."
    )
    table = [list(HEADINGS.values()), *summary[list(HEADINGS)].itertuples(index=False)]
    return [
        Block("Scores", text, table=table),
        Block("Lesions and volumes", ABOUT_LESIONS, table=lesion_table(summary, "domain", "class")),
        Block("Each case", "A dot is a case, and a bar is the mean.", _spread(scores)),
        *(Block(view.title, figure=draw_case(view)) for view in views),
    ]


def lesion_table(summary: pd.DataFrame, *keys: str) -> list[list[object]]:
    """Return a summary's lesions and volumes, beside these columns."""
    rows = summary.dropna(subset="lesions_found")[[*keys, *LESIONS]]
    rows = rows.astype({name: int for name in LESIONS if name.startswith("lesions")})
    header: list[object] = [*(key.capitalize() for key in keys), *LESIONS.values()]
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
        plot.set_yticks(range(len(groups)), [literal(" ".join(key).strip()) for key, _ in groups])
        plot.set_ylim(len(groups) - 0.5, -0.5)
        tidy(plot, HEADINGS[measure])
    return figure


def evaluation_headline(summary: pd.DataFrame) -> dict[str, object]:
    """Return the figures over all domains and classes."""
    overall = summary[summary["class"] == "all"].iloc[0]
    return {
        "mean Dice": float(overall["dice"]),
        "mean HD95, mm": float(overall["hd95_mm"]),
        "cases": int(overall["cases"]),
    }


def write_evaluation_report(
    path: Path,
    scores: pd.DataFrame,
    summary: pd.DataFrame,
    views: Sequence[CaseView],
    failures: Mapping[str, str],
    tolerance_mm: float,
    first: Sequence[Block] = (),
    last: Sequence[Block] = (),
    *,
    notices: Sequence[str],
    figures: Mapping[str, object],
) -> None:
    """Write the page, with any further headline `figures`. Failed cases stand at its top."""
    write_page(
        path,
        "Evaluation",
        [*first, *evaluation_blocks(scores, summary, views, tolerance_mm), *last],
        headline=evaluation_headline(summary) | dict(figures),
        notices=[*notices, *(f"{case} is in no score: {why}" for case, why in failures.items())],
    )
