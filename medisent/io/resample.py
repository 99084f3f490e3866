"""Sampling a scan at the points of another grid, as ITK does."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from medisent.io.volume import Volume

VOXELS_AT_ONCE = 2**20


def resample(
    volume: Volume,
    shape: Sequence[int],
    affine: np.ndarray,
    displacement_mm: np.ndarray | None = None,
    *,
    nearest: bool = False,
    outside: float = 0.0,
) -> np.ndarray:
    """Return a 3D volume's values at each point p of a grid, or at p + u(p).

    Args:
        volume: What to sample. It reaches half a voxel beyond its outer voxels' centres.
        shape: Of the grid.
        affine: Of the grid.
        displacement_mm: `(*shape, 3)`, in RAS.
        nearest: Take the nearest voxel, in its own type. Otherwise interpolate, to float32.
        outside: The value beyond the volume.
    """
    inverse = np.linalg.inv(volume.affine)
    to_source, limits = inverse @ affine, np.reshape(volume.array.shape, (3, 1)) - 0.5
    source = volume.array if nearest else volume.array.astype(np.float32, copy=False)
    result = np.empty(shape, source.dtype)
    thickness = max(VOXELS_AT_ONCE // (shape[1] * shape[2]), 1)
    for start in range(0, shape[0], thickness):
        slab = result[start : start + thickness]
        indices = np.indices(slab.shape, float).reshape(3, -1)
        indices[0] += start
        places = to_source[:3, :3] @ indices + to_source[:3, 3:]
        if displacement_mm is not None:
            places += inverse[:3, :3] @ displacement_mm[start : start + thickness].reshape(-1, 3).T
        inside = ((places >= -0.5) & (places < limits)).all(0)
        if nearest:
            values = source[tuple(np.floor(places.clip(0, limits - 0.5) + 0.5).astype(int))]
        else:
            values = ndimage.map_coordinates(source, places, order=1, mode="nearest")
        slab[...] = np.where(inside, values, source.dtype.type(outside)).reshape(slab.shape)
    return result
