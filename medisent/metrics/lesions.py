"""Scores that count lesions, whatever their size."""

import math
from typing import NamedTuple

import numpy as np
from scipy import ndimage


class LesionCounts(NamedTuple):
    """For one class: the reference's lesions that were found or missed, and the false lesions."""

    lesions_found: float
    lesions_missed: float
    lesions_false: float

    @property
    def f1(self) -> float:
        """The lesion-wise F1 score; NaN if neither mask has a lesion."""
        total = self.lesions_found + sum(self)
        return 2 * self.lesions_found / total if total else math.nan


def pieces(marked: np.ndarray) -> tuple[np.ndarray, int]:
    """Label the 26-connected components of a boolean mask."""
    return ndimage.label(marked, np.ones((3,) * marked.ndim))


def count_lesions(prediction: np.ndarray, reference: np.ndarray) -> LesionCounts:
    """Count and match the 26-connected components of two masks. One shared voxel makes a match.

    Example:
        >>> count_lesions(np.array([1, 1, 0, 0, 0, 1], bool), np.array([0, 1, 0, 1, 0, 0], bool))
        LesionCounts(lesions_found=1, lesions_missed=1, lesions_false=1)
    """
    boxes = ndimage.find_objects((prediction | reference).view(np.uint8))
    if not boxes:
        return LesionCounts(0, 0, 0)
    prediction, reference = prediction[boxes[0]], reference[boxes[0]]
    (drawn, drawn_count), (true, true_count) = pieces(prediction), pieces(reference)
    both = prediction & reference
    found, confirmed = len(np.unique(true[both])), len(np.unique(drawn[both]))
    return LesionCounts(found, true_count - found, drawn_count - confirmed)
