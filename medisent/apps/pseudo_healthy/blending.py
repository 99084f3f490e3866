"""Fitting a fill, which is drawn slice by slice, into the scan around it."""

import numpy as np
from scipy import ndimage

from medisent.apps.pseudo_healthy.symmetry import Reflection

#: The Gaussians, in voxels, that part a slice into two bands of grain and its broad shades.
BANDS = (0.8, 2.0)
#: Grain is compared within about so many voxels, and scaled by a factor in this range.
WINDOW, GAINS = (4.0, 4.0, 0.5), (0.6, 1.8)
#: The Gaussian across slices.
ACROSS = 0.8


def blended(image: np.ndarray, gate: np.ndarray, reflection: Reflection) -> np.ndarray:
    """Return a filled scan `(x, y, z)`, changed only where the gate is open.

    How the fill's shades differ from their mirror image is smoothed across slices. Its grain gets
    the strength of the other side's.
    """
    fine, broad = (ndimage.gaussian_filter(image, (sigma, sigma, 0)) for sigma in BANDS)
    uneven = broad - reflection.apply(broad)
    # Only fills count, or what the mask has missed in the next slice would be drawn in again.
    total, count = (ndimage.gaussian_filter1d(x, ACROSS, axis=2) for x in (gate * uneven, gate))
    change = total / count.clip(min=1e-6) - uneven
    compared = gate * reflection.apply(1 - gate)
    for band in (image - fine, fine - broad):
        size = np.sqrt(np.abs(band))  # so that a few strong edges count for little
        drawn, real = (
            ndimage.gaussian_filter(compared * side, WINDOW) + 1e-4
            for side in (size, reflection.apply(size))
        )
        change += band * (((real / drawn) ** 2).clip(*GAINS) - 1)
    return image + gate * change
