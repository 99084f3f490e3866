"""What the figures share: colours, and slices drawn the right way up."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke

from medisent.data.orientation import Orientation, side_letters
from medisent.io.colours import colour
from medisent.io.volume import PICTURE, Volume

MARKS: dict[str, Any] = {
    "color": "white",
    "path_effects": [withStroke(linewidth=2, foreground="k")],
}


class Bearings(NamedTuple):
    """The anatomical sides at the left and top of a drawn slice, and the slice's voxel size."""

    left: str
    top: str
    spacing_mm: tuple[float, ...]

    @classmethod
    def of(cls, volume: Volume) -> "Bearings | None":
        """A picture has none, and a file that does not say where left is gets no letters."""
        if (header := volume.header) == PICTURE:
            return None
        orientation, sides = Orientation.of(volume), []
        is_unset = hasattr(header, "get_sform") and not (
            header["sform_code"] or header["qform_code"]
        )
        for place, axis in enumerate(orientation.order[:2]):
            way = volume.affine[:3, axis] * (-1 if place in orientation.flips else 1)
            sides.append("" if is_unset else side_letters(way))
        return cls(sides[0], sides[1], orientation.spacing_mm[:2])


def literal(text: object) -> str:
    """Keep matplotlib from reading a user's text as mathematics."""
    return str(text).replace("$", r"\$")


def panels(rows: int, columns: int, *, width: float, height: float) -> tuple[Figure, np.ndarray]:
    """Return a figure and its axes `(rows, columns)`, each of about this size in inches."""
    figure = Figure(figsize=(columns * width, rows * height + 0.4), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False)


def show(axes: Axes, picture: np.ndarray, title: str = "", **style: Any) -> None:
    """Draw an oriented slice `(x, y[, RGB])`, anterior or superior side up."""
    style = {"cmap": "gray", "interpolation": "nearest", "origin": "lower"} | style
    axes.imshow(picture.swapaxes(0, 1), **style)
    axes.set(xticks=[], yticks=[])
    axes.invert_xaxis()  # as radiologists view it
    axes.spines[:].set_visible(False)
    axes.set_title(literal(title), fontsize=10)


def mark(axes: Axes, bearings: Bearings | None) -> None:
    """Put orientation marks and a scale bar on a slice."""
    if bearings is None:
        return
    style: dict[str, Any] = MARKS | {"transform": axes.transAxes}
    axes.text(0.03, 0.5, bearings.left, ha="left", va="center", fontsize=8, **style)
    axes.text(0.5, 0.97, bearings.top, ha="center", va="top", fontsize=8, **style)
    width_mm = np.ptp(axes.get_xlim()) * bearings.spacing_mm[0]
    decade = 10 ** math.floor(math.log10(width_mm / 3))
    bar_mm = max(step * decade for step in (1, 2, 5) if step * decade <= width_mm / 2.999)
    axes.add_artist(Line2D([0.05, 0.05 + bar_mm / width_mm], [0.05, 0.05], linewidth=1.2, **style))
    axes.text(0.05, 0.08, f"{bar_mm:g} mm", ha="left", va="bottom", fontsize=7, **style)


def colour_bar(row: Sequence[Axes] | np.ndarray, label: str) -> None:
    """Give the scale of the last map in a row of panels, beside it."""
    bar = row[-1].figure.colorbar(
        row[-1].images[-1], ax=list(row), label=label, pad=0.01, shrink=0.9
    )
    bar.ax.tick_params(labelsize=8)


def outline(axes: Axes, mask: np.ndarray, count: int, **style: Any) -> None:
    """Draw the contours of the classes 1 to `count` over a slice."""
    for index in range(count):
        if (marked := mask == index + 1).any() and min(mask.shape) > 1:
            axes.contour(marked.T, [0.5], colors=[colour(index)], **style)


def tidy(axes: Axes, title: str, xlabel: str = "") -> None:
    """Give a plot its titles, a light grid and no box."""
    axes.set_title(literal(title), fontsize=10, y=1)
    axes.set_xlabel(xlabel, fontsize=9)
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def legend(figure: Figure, names: Sequence[str], *, place: Any = "outside lower center") -> None:
    """Name the colours below a figure."""
    handles = [figure.axes[0].plot([], color=colour(index))[0] for index in range(len(names))]
    labels = list(map(literal, names))
    figure.legend(handles, labels, loc=place, ncols=6, frameon=False)
