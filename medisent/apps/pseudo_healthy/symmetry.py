"""The line about which a scan's slices are most nearly symmetric, such as the brain's midline."""

from typing import NamedTuple

import numpy as np
from scipy import fft, ndimage

#: The search is on at most so many slices, shrunk to about so many pixels across.
SLICES, SIDE = 5, 64


class Reflection(NamedTuple):
    """Takes the in-plane voxel p to `matrix @ p + offset`."""

    matrix: np.ndarray
    offset: np.ndarray

    def apply(self, array: np.ndarray) -> np.ndarray:
        """Mirror each slice of `(x, y[, z])`. Voxels with no mirror image become 0."""
        slices = np.moveaxis(np.atleast_3d(array).astype(np.float32), 2, 0)
        mirrored = [ndimage.affine_transform(plane, *self, order=1) for plane in slices]
        return np.stack(mirrored, -1).reshape(array.shape)


def typical_around(image: np.ndarray, lesion: np.ndarray) -> float:
    """Return the median intensity of the voxels that border on a lesion, in plane."""
    around = ndimage.maximum_filter(lesion, (7, 7, 1)) & ~lesion
    return float(np.median(image[around])) if around.any() else 0.0


def find_reflection(image: np.ndarray, lesion: np.ndarray | None = None) -> Reflection:
    """Return the reflection under which `(x, y, z)`, of square pixels, correlates best.

    A `lesion` is painted over first, or the line could go through its middle.
    """
    if lesion is not None:
        image = np.where(lesion, typical_around(image, lesion), image)
    step = max(round(max(image.shape[:2]) / SIDE), 1)
    chosen = np.unique(np.linspace(0, image.shape[2] - 1, SLICES + 2)[1:-1].round().astype(int))
    slices = image[..., chosen].astype(np.float32)
    # Without the broad shape, an oval head's short axis cannot pass for its midline.
    near, far = (ndimage.gaussian_filter(slices, (s * step, s * step, 0)) for s in (0.6, 4))
    small = (near - far)[::step, ::step]
    small = np.tanh(small / (np.abs(small).mean() + 1e-9))  # or the scalp would outvote the brain
    centre, size = (np.array(small.shape[:2]) - 1) / 2, [2 * n for n in small.shape[:2]]
    spectrum = fft.rfft2(small, size, (0, 1))

    def attempt(degrees: float) -> tuple[float, float, Reflection]:
        along = np.array([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))])
        matrix = 2 * np.outer(along, along) - np.eye(2)
        mirrored = Reflection(matrix, centre - matrix @ centre).apply(small)
        # Interpolation weakens it at oblique angles, which would favour the grid's own axes.
        mirrored /= np.linalg.norm(mirrored) + 1e-9
        overlap = fft.irfft2((spectrum * fft.rfft2(mirrored, size, (0, 1)).conj()).sum(2), size)
        shifts = np.outer([-along[1], along[0]], np.arange(-min(size) / 4, min(size) / 4, 0.25))
        scores = ndimage.map_coordinates(overlap, shifts, order=2, mode="grid-wrap")
        offset = centre - matrix @ centre + shifts[:, scores.argmax()]
        return scores.max(), degrees, Reflection(matrix, step * offset)

    roughly = max(map(attempt, range(0, 180, 6)), key=lambda found: found[0])[1]
    return max(map(attempt, roughly + np.arange(-3, 4)), key=lambda found: found[0])[2]
