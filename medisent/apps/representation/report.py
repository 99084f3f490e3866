"""Pictures of a vector code: walks along its dimensions, and what each tells of the factors."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from medisent.reports.drawing import literal, panels, show
from medisent.reports.page import Block


class Walks(NamedTuple):
    """Slices `(n, x, y)`: real views, their reconstructions, and each dimension's traversal."""

    images: np.ndarray
    rebuilt: np.ndarray | None
    walks: dict[str, np.ndarray]


def strips(rows: Mapping[str, np.ndarray], like: np.ndarray) -> Figure:
    """Draw each row's slices `(n, x, y)` side by side, with the grey levels of others."""
    figure, axes = panels(len(rows), 1, width=8, height=0.85 * like.shape[2] / like.shape[1])
    for plot, (name, pictures) in zip(axes[:, 0], rows.items(), strict=True):
        show(plot, np.concatenate(pictures[::-1]), vmin=like.min(), vmax=like.max())
        plot.set_ylabel(literal(name[:12]), fontsize=9)
    return figure


def _grid(values: np.ndarray, rows: Sequence[Any], columns: Sequence[Any], **style: Any) -> Figure:
    figure, axes = panels(1, 1, width=2 + 0.55 * len(columns), height=0.6 + 0.4 * len(rows))
    (plot := axes[0, 0]).imshow(values, aspect="auto", **style)
    plot.set_xticks(range(len(columns)), list(map(literal, columns)), rotation=30, ha="right")
    plot.set_yticks(range(len(rows)), list(map(literal, rows)))
    for (row, column), value in np.ndenumerate(values):
        plot.text(column, row, f"{value:.2f}", ha="center", va="center", fontsize=8)
    return figure


def vector_blocks(made: Walks, matrix: pd.DataFrame, graph: np.ndarray | None) -> list[Block]:
    """`matrix` has a row for each dimension and a column for each factor."""
    blocks = [
        Block(
            "Traversals",
            "In each row, one dimension of the code goes from its lowest to its highest values "
            "while the others stay fixed. The dimensions that vary most come first. A row that "
            "does not change is an unused dimension.",
            strips(made.walks, made.images),
        ),
    ]
    if made.rebuilt is None:
        blocks[0] = blocks[0]._replace(text="With no decoder, these are the nearest real views.")
    else:
        figure = strips({"real": made.images, "rebuilt": made.rebuilt}, made.images)
        blocks.append(Block("Rebuilt views", figure=figure))
    if matrix.size:
        top = matrix.iloc[np.sort(np.argsort(-matrix.max(axis=1).to_numpy())[:16]), :20]
        text = (
            "The share of each factor's entropy that each dimension of the code explains. At "
            "best, each row has one dark cell. With few views, chance alone gives each cell a "
            "share."
        )
        figure = _grid(top.to_numpy().T, top.columns, top.index, cmap="Blues", vmin=0, vmax=1.5)
        blocks.insert(0, Block("Codes against factors", text, figure))
    if graph is not None:
        names, text = (
            matrix.index[: len(graph)],
            "How strongly each row's concept causes each column's concept.",
        )
        blocks.append(
            Block(
                "The learnt graph", text, _grid(graph, names, names, cmap="RdBu_r", vmin=-2, vmax=2)
            )
        )
    return blocks
