"""The report of one registration: checkerboards, the deformed grid and the folds."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize

from medisent.data.orientation import Orientation
from medisent.io.colours import colour
from medisent.io.volume import Volume
from medisent.reports.drawing import Bearings, colour_bar, mark, panels, show
from medisent.reports.page import Block, write_page

SLICES, SQUARES, LINES = 4, 8, 20
#: Interpolation alone can lower the similarity of aligned scans by so much.
WORSE = 0.02


class Alignment(NamedTuple):
    """Arrays on the fixed scan's grid: the moving scan before and after, and the field."""

    fixed: Volume
    before: np.ndarray
    after: np.ndarray
    displacement_mm: np.ndarray
    jacobian: np.ndarray


def checkerboard(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return alternate squares of two slices."""
    x, y = np.indices(a.shape) // max(max(a.shape) // SQUARES, 1)
    return np.where((x + y) % 2, b, a)


def _scale(array: np.ndarray) -> Normalize:
    low, high = np.percentile(array, (0.5, 99.5))
    return Normalize(low, high, clip=True)


def _draw_grid(axes: Axes, shift: np.ndarray) -> None:
    """Draw the moving scan's straight lines where they land, given a slice's `(2, x, y)`."""
    step = max(max(shift.shape[1:]) / LINES, 2)
    for places in np.indices(shift.shape[1:]) + shift:
        levels = np.arange(step / 2, max(shift.shape[1:]), step)
        axes.contour(places.T, levels, colors=[colour(4)], linewidths=0.6)


def write_registration_report(
    path: Path, found: Alignment, figures: Mapping[str, float], names: Sequence[str]
) -> None:
    """Write the page. Its slices include the one that is compressed most."""
    orientation = Orientation.of(found.fixed)
    fixed, before, after, jacobian = map(
        orientation.apply, (found.fixed.array, found.before, found.after, found.jacobian)
    )
    depth, to_voxels = fixed.shape[2], np.linalg.inv(found.fixed.affine[:3, :3])
    shifts = [
        orientation.apply(found.displacement_mm @ to_voxels[axis].astype(np.float32))
        * (-1 if place in orientation.flips else 1)
        for place, axis in enumerate(orientation.order[:2])
    ]
    chosen = np.linspace(0, depth - 1, SLICES + 2)[1:-1].round().astype(int)
    worst = jacobian.min((0, 1)).argmin()
    chosen[np.abs(chosen - worst).argmin()] = worst
    chosen = np.unique(chosen)
    fixed_scale, other = _scale(fixed), _scale(after)
    aspect = orientation.spacing_mm[1] / orientation.spacing_mm[0]
    style: dict[str, Any] = {"aspect": aspect, "vmin": 0, "vmax": 1}
    boards, pairs = panels(2, len(chosen), width=2.55, height=2.6)
    field, maps = panels(2, len(chosen), width=2.45, height=2.6)
    for column, z in enumerate(chosen):
        title = f"slice {depth - z if 2 in orientation.flips else z + 1}"
        for axes, moving, text in zip(pairs[:, column], (before, after), (title, ""), strict=True):
            show(
                axes, checkerboard(fixed_scale(fixed[..., z]), other(moving[..., z])), text, **style
            )
        show(maps[0, column], other(after[..., z]), title, **style)
        _draw_grid(maps[0, column], np.stack([shift[..., z] for shift in shifts]))
        show(maps[1, column], jacobian[..., z], "", cmap="RdBu", vmin=0, vmax=2, aspect=aspect)
        if (folds := np.argwhere(jacobian[..., z] <= 0)).size:
            maps[1, column].scatter(*folds.T, s=4, color="black")
    colour_bar(maps[1], "ratio of volumes")
    for first in (pairs[0, 0], maps[0, 0]):
        mark(first, Bearings.of(found.fixed))
    pairs[0, 0].set_ylabel("before")
    pairs[1, 0].set_ylabel("after")
    blocks = [
        Block(
            "Checkerboards",
            "Squares of the fixed scan alternate with squares of the moving one. After "
            "registration, edges should run on from one square to the next.",
            boards,
        ),
        Block(
            "The deformation",
            "Above, a grid that was square on the moving scan. Below, the Jacobian determinant: at "
            "1 a volume is kept, and at 0 or less the field folds, which black dots mark.",
            field,
        ),
    ]
    similarity = figures["similarity_before"], figures["similarity_after"]
    headline = {
        "normalised mutual information": "{:.2f} to {:.2f}".format(*similarity),
        "mean displacement, mm": f"{figures['mean_mm']:.1f}",
        "largest displacement, mm": f"{figures['largest_mm']:.1f}",
        "of the voxels are folded": f"{figures['folded_share']:.3%}",
    }
    folded = "The field folds, which no tissue does. Do not trust the result near the black dots."
    notices = [folded] * (figures["folded_share"] > 0)
    if similarity[1] < similarity[0] - WORSE:
        notices.append("The scans are less alike than before. Check the checkerboards.")
    write_page(
        path, "Registration of {} to {}".format(*names), blocks, headline=headline, notices=notices
    )
