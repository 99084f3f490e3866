"""The reports of a classifier: its predictions for some scans, and its accuracy."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from medisent.io.colours import colour
from medisent.reports.drawing import literal, panels, show, tidy
from medisent.reports.page import Block, as_rows, write_page


class Evidence(NamedTuple):
    """A class's most probable slice in a scan, its activation map, and each slice's probability."""

    case: str
    name: str
    image: np.ndarray
    heat: np.ndarray
    slices: np.ndarray
    chances: np.ndarray
    best: int


def write_classification_report(
    path: Path, scans: pd.DataFrame, shown: Sequence[Evidence], failures: Mapping[str, str]
) -> None:
    """Write a page of each scan's class, and draw some."""
    blocks = [Block("Scans", "The first 200.", table=as_rows(scans[:200]))]
    if shown:
        figure, axes = panels(-(-len(shown) // 2), 4, width=2.4, height=2.1)
        for evidence, (picture, plot) in zip(shown, axes.reshape(-1, 2), strict=False):
            case, name, image, heat, slices, chances, best = evidence
            show(picture, image, f"{case[:24]}, slice {slices[best]}")
            if heat.min() < 0.5 < heat.max() and min(heat.shape) > 1:
                sizes = zip(image.shape, heat.shape, strict=True)
                places = (np.arange(m) * 2 ** round(np.log2(n / m)) for n, m in sizes)
                picture.contour(*places, heat.T, [0.5], colors=[colour(1)], linewidths=1)
            plot.plot(slices, chances, ".", color=colour(9))
            plot.set_ylim(-0.03, 1.03)
            tidy(plot, f"chance of {name[:20]}", "slice")
        for unused in axes.flat[2 * len(shown) :]:
            unused.set_visible(False)
        text = (
            "The contour shows roughly which region the classifier relied on. The contour is "
            "not a segmentation."
        )
        blocks.insert(0, Block("The likeliest slice of each scan", text, figure))
    notices = [f"{case} was not classified: {why}" for case, why in failures.items()]
    headline = {"scans": len(scans)} | scans["class"].value_counts()[:4].to_dict()
    write_page(path, "Classes", blocks, headline=headline, notices=notices)


def roc_block(curves: Mapping[str, tuple[np.ndarray, np.ndarray]]) -> Block:
    """Draw each named curve of false and true positive rates."""
    figure, axes = panels(1, 1, width=5, height=3.6)
    for index, (name, curve) in enumerate(curves.items()):
        axes[0, 0].plot(*curve, color=colour(index), label=literal(name))
    axes[0, 0].plot((0, 1), (0, 1), ":", color="grey")
    axes[0, 0].set_ylabel("true positive rate", fontsize=9)
    tidy(axes[0, 0], "", "false positive rate")
    if curves:
        axes[0, 0].legend(frameon=False, fontsize=9)
    return Block("ROC curves", "Over slices, for each class against the rest.", figure)
