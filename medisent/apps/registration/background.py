"""The value that a scan would have beyond its field of view."""

import numpy as np

from medisent.data.units import AIR_HU, in_hounsfield_units, sample


def background_of(array: np.ndarray) -> float:
    """Return air for a CT, and else the value that most of the grid's twelve edges have.

    If the edges have no such value, it is 0, or the lowest value of a scan that has negative ones.

    Example:
        >>> z_scores = np.pad(np.arange(8.0).reshape(2, 2, 2), 2, constant_values=-0.5)
        >>> background_of(z_scores), background_of(np.arange(5, 32).reshape(3, 3, 3))
        (-0.5, 0.0)
    """
    lowest = float(array.min())
    if in_hounsfield_units(sample(array)):
        return float(np.clip(lowest, AIR_HU, -1000))
    edges = [np.moveaxis(array, axis, 0)[:, [0, 0, -1, -1], [0, -1, 0, -1]] for axis in range(3)]
    values, counts = np.unique(np.concatenate(edges), return_counts=True)
    return float(values[counts.argmax()]) if 2 * counts.max() > counts.sum() else min(lowest, 0.0)
