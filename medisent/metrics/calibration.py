"""Scores of whether a model's uncertainty falls on the voxels that it gets wrong."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import ndimage, stats

BINS = 15


def near_borders(masks: Sequence[np.ndarray], spacing_mm: Sequence[float], mm: float) -> np.ndarray:
    """Mark the voxels within `mm` of a border between classes, in any of these 3D masks."""
    reach = [int(mm / step + 1e-5) for step in spacing_mm]
    offsets = np.indices([2 * n + 1 for n in reach]).T - reach
    ball = (np.linalg.norm(offsets * spacing_mm, axis=-1) <= mm + 1e-5).T
    near = np.zeros(masks[0].shape, bool)
    for mask in masks:
        for found in ndimage.find_objects((mask > 0).view(np.uint8)):
            box = tuple(
                slice(max(s.start - n, 0), s.stop + n) for s, n in zip(found, reach, strict=True)
            )
            highest, lowest = (
                extreme(mask[box], footprint=ball, mode="nearest")
                for extreme in (ndimage.maximum_filter, ndimage.minimum_filter)
            )
            near[box] |= highest != lowest
    return near


def error_auc(uncertainty: np.ndarray, is_wrong: np.ndarray) -> float:
    """Return the chance that a wrong voxel is less certain than a right one; NaN without both."""
    wrong, right = int(is_wrong.sum()), int((~is_wrong).sum())
    if not (wrong and right):
        return math.nan
    ranks = stats.rankdata(uncertainty.astype(float))
    return float((ranks[is_wrong].mean() - (wrong + 1) / 2) / right)


def reliability(confidence: np.ndarray, is_right: np.ndarray) -> np.ndarray:
    """Return `(3, BINS)`: each bin's number of voxels, summed confidence and correct voxels."""
    bins = (confidence * BINS).astype(int).clip(max=BINS - 1)
    return np.stack([np.bincount(bins, weights, BINS) for weights in (None, confidence, is_right)])


def calibration_error(bins: np.ndarray) -> float:
    """Return the expected calibration error of a `reliability` table (Naeini et al. 2015)."""
    voxels, confidence, right = bins
    return float(np.abs(confidence - right).sum() / voxels.sum()) if voxels.any() else math.nan
