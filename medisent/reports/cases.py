"""Slices of a scan with the reference's and the prediction's contours."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from medisent.data.cleanup import bounding_box
from medisent.data.orientation import Orientation
from medisent.io.volume import Volume
from medisent.reports.drawing import Bearings, colour_bar, legend, mark, outline, panels, show

SLICES = 6


class CaseView(NamedTuple):
    """A few oriented slices `(x, y, n)` around the structures, with their slice numbers."""

    title: str
    image: np.ndarray
    reference: np.ndarray | None
    prediction: np.ndarray
    names: Sequence[str]
    numbers: Sequence[int]
    aspect: float
    bearings: Bearings | None
    uncertainty: np.ndarray | None


def case_view(
    title: str,
    image: Volume,
    reference: np.ndarray | None,
    prediction: np.ndarray,
    names: Sequence[str],
    uncertainty: np.ndarray | None = None,
) -> CaseView:
    """Cut out slices from end to end of the structures, including the one with most errors.

    With no reference, that is the least certain one.
    """
    orientation = Orientation.of(image)
    voxels, prediction = orientation.apply(image.array), orientation.apply(prediction)
    marked, errors = prediction > 0, np.zeros(voxels.shape[2])
    if uncertainty is not None:
        errors = ((uncertainty := orientation.apply(uncertainty)) ** 2).sum((0, 1))
    if reference is not None:
        marked |= (reference := orientation.apply(reference)) > 0
        errors = (reference.clip(0) != prediction).sum((0, 1))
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
    reference, uncertainty = (None if a is None else a[crop] for a in (reference, uncertainty))
    slices = voxels[crop], reference, prediction[crop]
    return CaseView(title, *slices, names, numbers, aspect, Bearings.of(image), uncertainty)


def draw_case(view: CaseView) -> Figure:
    """Draw a row each for the reference, the prediction and its uncertainty, as far as known."""
    maps = {name: getattr(view, name) for name in ("reference", "prediction", "uncertainty")}
    maps = {name: array for name, array in maps.items() if array is not None}
    figure, axes = panels(len(maps), len(view.numbers), width=1.7, height=1.8)
    low, high = np.percentile(view.image, (0.5, 99.5))
    for row, (name, array) in zip(axes, maps.items(), strict=True):
        for index, plot in enumerate(row):
            if name == "uncertainty":
                show(plot, array[..., index], cmap="magma", vmin=0, vmax=0.6, aspect=view.aspect)
            else:
                show(plot, view.image[..., index], vmin=low, vmax=high, aspect=view.aspect)
                outline(plot, array[..., index], len(view.names), linewidths=1.1)
        row[0].set_ylabel(name)
    for plot, number in zip(axes[0], view.numbers, strict=True):
        plot.set_title(f"slice {number}", fontsize=10)
    mark(axes[0, 0], view.bearings)
    if view.uncertainty is not None:
        colour_bar(axes[-1], "chance of error")
    legend(figure, view.names)
    return figure
