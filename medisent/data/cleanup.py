"""Removing stray parts from a mask."""

import numpy as np
from scipy import ndimage


def largest_component(mask: np.ndarray) -> np.ndarray:
    """Keep the largest connected part of a 3D mask's foreground, whatever classes it is made of."""
    foreground = mask > 0
    parts, count = ndimage.label(foreground, np.ones((3, 3, 3)))
    return mask * (parts == np.bincount(parts[foreground]).argmax()) if count > 1 else mask
