"""Draws the results of `benchmarks.nnunet`, with one panel for each data set.

    python -m benchmarks.nnunet_curves PICTURE FOLDER...

Each FOLDER holds a results.csv, and its name is the panel's title. A folder named `ACDC` also gets
nnU-Net's published Dice.
"""

import sys
from pathlib import Path

import pandas as pd

from medisent.io.colours import colour
from medisent.reports.drawing import panels, tidy

NAMES = {"medisent": "medisent unet", "nnunet": "nnU-Net, schedule shortened"}
#: Five-fold cross-validation, from Isensee et al., "nnU-Net Revisited", 2024.
PUBLISHED = {"acdc": (0.915, "9 hours on an A100, another split")}
#: Where a value is written, in points above its marker.
ABOVE, BELOW = 7, -13


def draw_panel(plot, results, title):
    """Plot each program's test Dice against its training time."""
    for index, (program, name) in enumerate(NAMES.items()):
        rows = results[results["program"] == program].sort_values("minutes")
        plot.plot(rows["minutes"], rows["dice"], "o-", color=colour(index), label=name)
        for row in rows.itertuples():
            best = results.loc[results["minutes"] == row.minutes, "dice"].max()
            offset = BELOW if 0.1 < row.dice < best else ABOVE
            place = {"xytext": (0, offset), "textcoords": "offset points", "ha": "center"}
            plot.annotate(f"{row.dice:.3f}", (row.minutes, row.dice), size=8, **place)
    if published := PUBLISHED.get(title.lower()):
        dice, conditions = published
        label = f"nnU-Net as published: {dice}, {conditions}"
        plot.axhline(dice, color=colour(1), linestyle="--", label=label)
    tidy(plot, title)
    budgets, cores = sorted(set(results["minutes"])), results["cores"].max()
    plot.set(xscale="log", ylim=(0, 1))
    plot.margins(x=0.1)
    plot.set_xticks(budgets, [f"{minutes:g}" for minutes in budgets])
    plot.set_xlabel(f"Minutes of training on {cores} CPU core{'s' * int(cores > 1)}")
    plot.minorticks_off()


def draw(path, folders):
    """Save a picture of the folders' curves, side by side."""
    figure, (plots,) = panels(1, len(folders), width=3.6, height=3.2)
    lines = {}
    for plot, folder in zip(plots, folders, strict=True):
        draw_panel(plot, pd.read_csv(folder / "results.csv"), folder.name)
        lines |= {line.get_label(): line for line in plot.get_legend_handles_labels()[0]}
    plots[0].set_ylabel("Test Dice")
    place = {"loc": "outside upper center", "ncols": len(folders)}
    figure.legend(lines.values(), lines.keys(), frameon=False, **place)
    figure.savefig(path, dpi=110, bbox_inches="tight")


if __name__ == "__main__":
    draw(sys.argv[1], [Path(folder) for folder in sys.argv[2:]])
