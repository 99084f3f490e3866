"""Slices of a scan with the reference's and the prediction's contours."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from medisent.data.cleanup import bounding_box
from medisent.data.orientation import Orientation
from medisent.io.volume import Volume
from medisent.reports.drawing import Bearings, legend, mark, outline, panels, show

SLICES = 6


class CaseView(NamedTuple):
    """A few oriented slices `(x, y, n)` around the structures, with their slice numbers."""

    title: str
    image: np.ndarray
    reference: np.ndarray
    prediction: np.ndarray
    names: Sequence[str]
    numbers: Sequence[int]
    aspect: float
    bearings: Bearings | None


def case_view(
    title: str,
    image: Volume,
    reference: np.ndarray,
    prediction: np.ndarray,
    names: Sequence[str],
) -> CaseView:
    """Cut out slices from end to end of the structures, including the one with most errors."""
    orientation = Orientation.of(image)
    voxels, reference, prediction = map(orientation.apply, (image.array, reference, prediction))
    marked, errors = (
        (prediction > 0) | (reference > 0),
        (reference.clip(0) != prediction).sum((0, 1)),
    )
    box = bounding_box(marked if marked.any() else ~marked)
    half = round(0.65 * max(part.stop - part.start for part in box[:2])) + 4
    middles = [(part.start + part.stop) // 2 for part in box[:2]]
    chosen = np.linspace(box[2].start, box[2].stop - 1, SLICES).round().astype(int)
    if errors.any():
        chosen[np.abs(chosen - errors.argmax()).argmin()] = errors.argmax()
    chosen = np.unique(chosen)
    crop: tuple[Any, ...] = (
        *(slice(max(middle - half, 0), middle + half) for middle in middles),
        chosen,
    )
    aspect = orientation.spacing_mm[1] / orientation.spacing_mm[0]
    numbers = (voxels.shape[2] - chosen if 2 in orientation.flips else chosen + 1).tolist()
    slices = voxels[crop], reference[crop], prediction[crop]
    return CaseView(title, *slices, names, numbers, aspect, Bearings.of(image))


def draw_case(view: CaseView) -> Figure:
    """Draw a row for the reference, and one for the prediction. A lone slice is drawn large."""
    inches = 1.7 if len(view.numbers) > 1 else 6.0
    figure, axes = panels(2, len(view.numbers), width=inches, height=inches + 0.1)
    low, high = np.percentile(view.image, (0.5, 99.5))
    for row, name in zip(axes, ("reference", "prediction"), strict=True):
        for index, plot in enumerate(row):
            show(plot, view.image[..., index], vmin=low, vmax=high, aspect=view.aspect)
            outline(plot, getattr(view, name)[..., index], len(view.names), linewidths=1.1)
        row[0].set_ylabel(name)
    for plot, number in zip(axes[0], view.numbers, strict=True):
        plot.set_title(f"slice {number}", fontsize=10)
    mark(axes[0, 0], view.bearings)
    legend(figure, view.names)
    return figure
