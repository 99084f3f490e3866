"""Where images lie along the normal of their stack."""

from collections.abc import Sequence

import numpy as np

from medisent.io.dicom.fields import plane_affine
from medisent.io.dicom.frames import Frame

#: The frames at each position.
Slices = list[list[Frame]]
#: Images nearer to each other than this, along the normal, lie at one position.
SAME_POSITION_MM = 0.05
#: A slice may lie this far from its place in an even stack: a share of the step, or else mm.
STEP_TOLERANCE, STEP_TOLERANCE_MM = 0.02, 0.11


def heights_of(frames: Sequence[Frame]) -> np.ndarray:
    """Return each positioned frame's distance in mm along the first frame's slice normal."""
    planes = [frame.plane for frame in frames if frame.plane]
    return np.array([plane.position for plane in planes]) @ plane_affine(planes[0], 1.0)[:3, 2]


def by_position(frames: Sequence[Frame]) -> Slices:
    """Group the frames that have a position, in order along the slice normal."""
    if not (placed := [frame for frame in frames if frame.plane]):
        return []
    heights = heights_of(placed)
    order = np.argsort(heights, kind="stable")
    starts = np.flatnonzero(np.diff(heights[order]) > SAME_POSITION_MM) + 1
    return [[placed[index] for index in part] for part in np.split(order, starts)]


def is_even(heights: np.ndarray) -> bool:
    """Return whether slices at these heights, in order, lie at equal steps."""
    step = abs(heights[-1] - heights[0]) / max(len(heights) - 1, 1)
    off = np.abs(heights - np.linspace(heights[0], heights[-1], len(heights))).max()
    return bool(off <= max(STEP_TOLERANCE * step, min(STEP_TOLERANCE_MM, step / 5)))
