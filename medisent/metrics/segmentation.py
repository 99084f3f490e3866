"""Overlap and surface distances between two masks."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from medisent.errors import MedisentError
from medisent.metrics.arrays import as_array


class SegmentationScores(NamedTuple):
    """The scores of one class in one scan."""

    dice: float
    hd_mm: float
    hd95_mm: float
    assd_mm: float
    surface_dice: float


def dice(prediction: np.ndarray, reference: np.ndarray) -> float:
    """Return the Dice coefficient of two boolean arrays; NaN if both are empty."""
    total = np.count_nonzero(prediction) + np.count_nonzero(reference)
    return float(2 * np.count_nonzero(prediction & reference) / total) if total else math.nan


def check_tolerance(tolerance_mm: float) -> None:
    """Refuse a surface tolerance that is negative or not finite."""
    if not (math.isfinite(tolerance_mm) and tolerance_mm >= 0):
        raise MedisentError(f"The surface tolerance must be 0 mm or more, not {tolerance_mm}.")


def segmentation_scores(
    prediction: Any, reference: Any, spacing_mm: Sequence[float], *, tolerance_mm: float = 2.0
) -> SegmentationScores:
    """Score a boolean mask against another of the same shape, in 2D or 3D.

    Distances run between the centres of edge voxels. HD95 is the larger of the two directions'
    95th percentiles, and ASSD pools both. Surface Dice is the share of both masks' edge voxels
    within `tolerance_mm` of the other's. If one mask is empty, both Dice scores are 0 and the
    distances infinite. If both are, every score is NaN.

    Example:
        >>> a = np.array([[1, 1, 0, 0]], bool)
        >>> segmentation_scores(a, np.roll(a, 1), (1.0, 3.0))[:2]
        (0.5, 3.0)
    """
    a, b, spacing = _mask(prediction), _mask(reference), as_array(spacing_mm).astype(float)
    if a.shape != b.shape:
        raise MedisentError(f"The masks' shapes differ, {a.shape} and {b.shape}. Use one grid.")
    if spacing.shape != (a.ndim,) or not (np.isfinite(spacing) & (spacing > 0)).all():
        raise MedisentError(f"spacing_mm needs {a.ndim} positive numbers, not {spacing.tolist()}.")
    check_tolerance(tolerance_mm)
    if not (a.any() or b.any()):
        return SegmentationScores(*[math.nan] * 5)
    if not (a.any() and b.any()):
        return SegmentationScores(0.0, math.inf, math.inf, math.inf, 0.0)
    (box,) = ndimage.find_objects((a | b).view(np.uint8))
    edges = [np.argwhere(m & ~ndimage.binary_erosion(m)) * spacing for m in (a[box], b[box])]
    directions = [KDTree(to).query(start)[0] for start, to in (edges, edges[::-1])]
    pooled = np.concatenate(directions)
    return SegmentationScores(
        dice=dice(a, b),
        hd_mm=float(pooled.max()),
        hd95_mm=max(float(np.percentile(distances, 95)) for distances in directions),
        assd_mm=float(pooled.mean()),
        surface_dice=float(np.mean(pooled <= tolerance_mm + 1e-5)),  # spacings are float32 in files
    )


def _mask(values: Any) -> np.ndarray:
    array = as_array(values)
    if array.dtype != bool and not np.isin(array, (0, 1)).all():
        raise MedisentError("A mask must be boolean. Score one class at a time, as `mask == 2`.")
    return array.astype(bool, copy=False)
