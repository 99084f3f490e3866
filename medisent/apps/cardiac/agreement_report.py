"""Bland-Altman plots of cardiac measures, and the flagged cases of an evaluation."""

import numpy as np
import pandas as pd

from medisent.apps.cardiac.measures import TITLES
from medisent.io.colours import colour
from medisent.reports.drawing import panels, tidy
from medisent.reports.page import Block

HEADINGS = {
    "measure": "Measure", "subjects": "Subjects", "missing": "Not measured", "bias": "Bias",
    "lower_limit": "Lower limit", "upper_limit": "Upper limit",
    "mean_absolute_error": "Mean absolute error", "within_interval": "Within its interval",
}  # fmt: skip


def cardiac_blocks(
    measures: pd.DataFrame | None, agreement: pd.DataFrame | None, flags: pd.DataFrame | None
) -> list[Block]:
    """Return a report section for each of the cardiac tables that is given."""
    blocks = [] if measures is None else [_agreement(measures, agreement)]
    return blocks if flags is None else [*blocks, _flags(flags)]


def _agreement(measures: pd.DataFrame, agreement: pd.DataFrame) -> Block:
    across = min(len(agreement), 4)
    figure, axes = panels(-(-len(agreement) // across), across, width=2.55, height=2.2)
    for plot in axes.flat[len(agreement) :]:
        plot.set_axis_off()
    for plot, row in zip(axes.flat, agreement.itertuples(), strict=False):
        values = measures.loc[measures["measure"] == row.measure, ["reference", "prediction"]]
        plot.scatter(values.mean(axis=1), values["prediction"] - values["reference"], 14, colour(9))
        for level, style in ((row.bias, "-"), (row.lower_limit, "--"), (row.upper_limit, "--")):
            if np.isfinite(level):
                plot.axhline(level, color=colour(5), linestyle=style, linewidth=1)
        tidy(plot, TITLES[row.measure], "mean of both")
    for plot in axes[:, 0]:
        plot.set_ylabel("prediction less reference", fontsize=9)
    table = agreement[list(HEADINGS)].assign(measure=agreement["measure"].map(TITLES))
    return Block(
        "Measures",
        "A dot is a subject, at the labelled ED and ES. The lines are the bias and the 95% limits "
        "of agreement. A structure that was not found gives no measure, and counts in neither.",
        figure,
        [list(HEADINGS.values()), *table.itertuples(index=False)],
    )


def _flags(flags: pd.DataFrame) -> Block:
    flagged = flags[flags["flag_count"] > 0].sort_values("dice")[["case", "dice", "flags"]]
    table = [["Case", "Dice", "Flags"], *flagged.itertuples(index=False)] * bool(len(flagged))
    return Block("Flags", f"{len(flagged)} of {len(flags)} cases are flagged.", table=table)
