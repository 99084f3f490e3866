"""Scans beside synthetic versions of them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from medisent.data.orientation import Orientation
from medisent.io.volume import Volume
from medisent.reports.drawing import (
    Bearings,
    colour_bar,
    legend,
    literal,
    mark,
    outline,
    panels,
    show,
)
from medisent.reports.page import Block, as_rows, write_page

WARNING = "These scans are synthetic. They can add or hide findings, such as a scar or a lesion."


class Change(NamedTuple):
    """One slice `(x, y)` before and after, on a scale of about 0 to 1."""

    name: str
    before: np.ndarray
    after: np.ndarray
    bearings: Bearings | None = None


def change_of(name: str, before: Volume, after: Volume, *, rescaled: bool = False) -> Change:
    """Return the slice that changes most. If `rescaled`, each scan is shown on its own scale."""
    old, new = (
        Orientation.of(before).apply(volume.at(0).array).astype(float) for volume in (before, after)
    )
    spans = np.percentile([old, new], (0.5, 99.5), (1, 2, 3)).T
    if not rescaled:
        spans[:] = spans.min(), spans.max()
    old, new = (
        (array - low) / (high - low or 1)
        for array, (low, high) in zip((old, new), spans, strict=True)
    )
    most = np.abs((new - old) * (new + old)).sum((0, 1)).argmax()  # air counts for little
    return Change(name, old[..., most], new[..., most], Bearings.of(before))


def draw_changes(changes: Sequence[Change]) -> Figure:
    """Draw each as a column: before, after, and the difference."""
    figure, axes = panels(3, len(changes), width=1.5, height=1.5)
    for change, column in zip(changes, axes.T, strict=True):
        show(column[0], change.before, vmin=0, vmax=1)
        column[0].set_title(literal(change.name[:40]), fontsize=7)
        show(column[1], change.after, vmin=0, vmax=1)
        show(column[2], change.after - change.before, cmap="RdBu_r", vmin=-0.5, vmax=0.5)
        mark(column[0], change.bearings)
    colour_bar(axes[2], "share of the range")
    for row, title in zip(axes, ("real", "synthetic", "difference"), strict=True):
        row[0].set_ylabel(title)
    return figure


def changes_block(changes: Sequence[Change]) -> Block:
    """Return a block of the report that draws the scans beside their synthetic versions."""
    text = "Red is brighter and blue darker, by up to half of the range."
    return Block("Before and after", text, draw_changes(changes) if changes else None)


def write_changes_report(
    path: Path,
    title: str,
    changes: Sequence[Change],
    table: pd.DataFrame,
    failures: Mapping[str, str],
) -> None:
    """Write a page of some scans, and list the first 200."""
    filled = table[:200].drop(columns=["label", "classes"], errors="ignore")
    blocks = [
        changes_block(changes),
        Block("Scans", table=as_rows(filled.loc[:, (filled != "").any()])),
    ]
    notices = [WARNING, *(f"{case} gave no output: {why}" for case, why in failures.items())]
    headline = {"scans written": len(table), "drawn here": len(changes)}
    write_page(path, title, blocks, headline=headline, notices=notices)


def write_mix_report(
    path: Path, recipient: Volume, donor: Volume, image: Volume, label: Volume
) -> None:
    """Write a page of five slices of both scans and of their mixture."""
    marked = Orientation.of(label).apply(label.array)
    places = np.flatnonzero(marked.any((0, 1)))
    places = np.unique(places[np.linspace(0, len(places) - 1, 5).round().astype(int)])
    figure, axes = panels(4, len(places), width=2.2, height=2.2)
    rows = {"recipient": recipient, "donor": donor, "mixed": image, "its label": image}
    for row, (name, volume) in zip(axes, rows.items(), strict=True):
        array = Orientation.of(volume).apply(volume.array)
        low, high = np.percentile(array, (0.5, 99.5))
        for plot, at in zip(row, places, strict=True):
            show(plot, array[..., at * array.shape[2] // marked.shape[2]], vmin=low, vmax=high)
        row[0].set_ylabel(name)
        mark(row[0], Bearings.of(volume))
    for plot, at in zip(axes[-1], places, strict=True):
        outline(plot, marked[..., at], len(label.classes), linewidths=0.6)
    legend(figure, list(label.classes))
    headline = {"labelled slices": int(marked.any((0, 1)).sum())}
    write_page(
        path, "A mixed scan", [Block("Slices", figure=figure)], headline=headline, notices=[WARNING]
    )
