"""The report of a training run: its curves and its plan."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from medisent.io.colours import colour
from medisent.reports.drawing import literal, tidy
from medisent.reports.page import Block, write_page

History = Sequence[Mapping[str, float]]
#: Validation is still rising if its best score gained this much in the last quarter of the run.
RISING = 0.005


def _plots(rows: int, columns: int, width: float, height: float) -> tuple[Figure, np.ndarray]:
    """Return a figure with a grid of plots.

    Margins are fixed, in inches: a layout engine would take longer than all the drawing.
    """
    figure = Figure(figsize=(columns * width, rows * height))
    left, right, below, above = 0.7, 0.15, 0.45, 0.35
    inner = width - left - right, height - below - above
    spacing = {
        "left": left / (columns * width),
        "right": 1 - right / (columns * width),
        "bottom": below / (rows * height),
        "top": 1 - above / (rows * height),
        "wspace": width / inner[0] - 1,
        "hspace": height / inner[1] - 1,
    }
    axes = figure.subplots(rows, columns, squeeze=False, gridspec_kw=spacing)
    for plot in axes.flat:
        plot.xaxis.set_label_coords(0.5, -0.25 / inner[1])
        plot.yaxis.set_label_coords(0, 0.5)
    return figure, axes


def training_blocks(history: History, kept_step: int | None = None) -> list[Block]:
    """Return the report's plots of the validation scores and of each loss."""
    names = list(dict.fromkeys(name for row in history for name in row))
    scores = [name for name in names if name.startswith("val_")]
    terms = [name for name in names if name not in (*scores, "step", "seconds", "progress")]

    def curve(name: str) -> tuple[list[float], list[float]]:
        rows = [row for row in history if name in row]
        return [row["step"] for row in rows], [row[name] for row in rows]

    figure, axes = _plots(math.ceil(len(terms) / 4), min(len(terms), 4), 2.6, 2.1)
    for plot, name in zip(axes.flat, terms, strict=False):
        plot.plot(*curve(name), color=colour(9), linewidth=1.2)
        tidy(plot, name, "step")
    for plot in axes.flat[len(terms) :]:
        plot.set_visible(False)
    losses = Block(
        "Losses",
        "`loss` is the weighted sum of the other losses, which are shown unweighted.",
        figure,
    )
    if not scores:
        return [
            Block(
                "Validation", "No subject was used for validation, so the last weights were kept."
            ),
            losses,
        ]

    figure, axes = _plots(1, 1, 7, 3.2)
    axes[0, 0].plot(*curve(scores[0]), "o-", color="black", label=f"mean {scores[0][4:]}")
    for index, name in enumerate(scores[1:]):
        axes[0, 0].plot(*curve(name), ".-", color=colour(index), label=literal(name[4:]))
    if kept_step is not None:
        axes[0, 0].axvline(kept_step, color="grey", linestyle=":", label="kept weights")
    axes[0, 0].legend(frameon=False, fontsize=9)
    tidy(axes[0, 0], "", "step")
    text = "Scores of the averaged weights on the validation subjects, on the network's grid."
    if kept_step is not None:
        text += f" The weights of step {kept_step} were kept."
    trend = _trend(*curve("val_dice" if "val_dice" in scores else scores[0]))
    return [Block("Validation", f"{text} {trend}", figure), losses]


def _trend(steps: Sequence[float], scores: Sequence[float]) -> str:
    """Say whether the main validation score was still rising when training ended."""
    earlier = [score for step, score in zip(steps, scores, strict=True) if step <= 0.75 * steps[-1]]
    if not earlier:
        return "There were too few validations to tell whether the score was still rising."
    if (gain := max(scores) - max(earlier)) < RISING:
        return "The score had stopped rising in the last quarter of the run."
    return (
        f"The score was still rising, by {gain:.3f} in the last quarter of the run, so a larger "
        "training.minutes may give a better model."
    )


def training_notices(history: History) -> list[str]:
    """Warn of each class whose validation Dice never got above zero."""
    names = dict.fromkeys(name for row in history for name in row if name.startswith("val_dice_"))
    return [
        f"The class {name.removeprefix('val_dice_')} never got a validation Dice above 0, so the "
        "model probably cannot find that class. Check its labels, label more scans that have it, "
        "or raise training.minutes."
        for name in names
        if not any(row.get(name, 0) > 0 for row in history)
    ]


def write_training_report(path: Path, history: History, run: Mapping[str, Any]) -> None:
    """Write the page of a run, given its history and provenance."""
    headline = {f"validation {name}": value for name, value in list(run["validation"].items())[:1]}
    headline |= {
        "steps": run["steps"],
        "minutes": f"{run['minutes']:.1f}",
        "labelled subjects": run["subjects"]["labelled"],
        "step of the kept weights": run["kept_step"],
    }
    blocks = training_blocks(history, run["kept_step"])
    if run["reasons"]:
        text = "The settings that were chosen from the data. Change any with --set."
        blocks.insert(
            1, Block("Plan", text, table=[("Setting", "Value", "Reason"), *run["reasons"]])
        )
    title = f"Training {run['bundle']}"
    write_page(path, title, blocks, headline=headline, notices=training_notices(history))
