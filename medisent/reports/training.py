"""The report of a training run: its curves."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from medisent.reports.drawing import colour, literal, panels, tidy
from medisent.reports.page import Block, write_page

History = Sequence[Mapping[str, float]]


def training_blocks(history: History) -> list[Block]:
    """Draw the validation scores, and each loss term."""
    names = list(dict.fromkeys(name for row in history for name in row))
    scores = [name for name in names if name.startswith("val_")]
    terms = [name for name in names if name not in (*scores, "step", "seconds", "progress")]

    def curve(name: str) -> tuple[list[float], list[float]]:
        rows = [row for row in history if name in row]
        return [row["step"] for row in rows], [row[name] for row in rows]

    figure, axes = panels(math.ceil(len(terms) / 4), min(len(terms), 4), width=2.6, height=1.9)
    for own, name in zip(axes.flat, terms, strict=False):
        own.plot(*curve(name), color=colour(9), linewidth=1.2)
        tidy(own, name, "step")
    for own in axes.flat[len(terms) :]:
        own.set_visible(False)
    losses = Block("Losses", "`loss` is the weighted sum; each term is shown unweighted.", figure)
    if not scores:
        return [Block("Validation", "No subject validated, so the last weights were kept."), losses]

    figure, axes = panels(1, 1, width=7, height=2.8)
    axes[0, 0].plot(*curve(scores[0]), "o-", color="black", label=f"mean {scores[0][4:]}")
    for index, name in enumerate(scores[1:]):
        axes[0, 0].plot(*curve(name), ".-", color=colour(index), label=literal(name[4:]))
    axes[0, 0].legend(frameon=False, fontsize=9)
    tidy(axes[0, 0], "", "step")
    text = "Scores of the averaged weights on the validation subjects, on the network's grid."
    return [Block("Validation", text, figure), losses]


def write_training_report(path: Path, history: History, run: Mapping[str, Any]) -> None:
    """Write the page of a run, given its history and provenance."""
    headline = {f"validation {name}": value for name, value in list(run["validation"].items())[:1]}
    headline |= {
        "steps": run["steps"],
        "minutes": f"{run['minutes']:.1f}",
        "labelled subjects": run["subjects"]["labelled"],
        "step of the kept weights": run["kept_step"],
    }
    write_page(path, f"Training {run['bundle']}", training_blocks(history), headline=headline)
