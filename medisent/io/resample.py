"""Sampling a scan at the points of another grid, as ITK does."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from medisent.errors import ImageError
from medisent.io.geometry import describe_grid
from medisent.io.volume import Volume

VOXELS_AT_ONCE = 2**20
#: The share of the smaller of two scans that must lie within the other, to align them.
OVERLAP = 0.25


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


def check_overlap(moving: Volume, fixed: Volume, beyond: np.ndarray, names: Sequence[str]) -> None:
    """Refuse two 3D scans if too many fixed voxels lie outside the moving scan (`beyond`)."""
    volumes = [v.array.size * abs(np.linalg.det(v.affine)) for v in (moving, fixed)]
    if (share := (1 - beyond.mean()) * volumes[1] / min(volumes)) < OVERLAP:
        grids = [describe_grid(v.array.shape, v.affine) for v in (moving, fixed)]
        raise ImageError(
            f"By their headers, only {share:.0%} of the {names[0]} scan ({grids[0]}) and the "
            f"{names[1]} one ({grids[1]}) overlap. Align them rigidly first."
        )
