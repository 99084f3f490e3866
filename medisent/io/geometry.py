"""Voxel grids: their spacing, and whether two of them hold the same points."""

import itertools
from collections.abc import Sequence

import numpy as np

from medisent.errors import ImageError

#: DICOM and ITK count x and y the other way round from NIfTI. The matrix is its own inverse.
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
#: How far apart, in voxels, two voxel centres may lie and still be the same point.
TOLERANCE_VOXELS = 0.1


def spacing_of(affine: np.ndarray) -> np.ndarray:
    """Return the length in mm of a step along each of the three voxel axes."""
    return np.linalg.norm(affine[:3, :3], axis=0)


def is_usable(affine: np.ndarray) -> bool:
    """Return whether a matrix is a finite, invertible 4 x 4 affine."""
    return bool(
        affine.shape == (4, 4)
        and np.isfinite(affine).all()
        and abs(np.linalg.det(affine[:3, :3])) > 1e-3 * spacing_of(affine).prod()
    )


def is_sheared(affine: np.ndarray) -> bool:
    """Return whether the voxel axes are not at right angles, as under a tilted gantry."""
    directions = affine[:3, :3] / spacing_of(affine)
    return not np.allclose(directions.T @ directions, np.eye(3), atol=1e-3)


def describe_grid(shape: Sequence[int], affine: np.ndarray) -> str:
    """Put a grid into words, for messages."""
    return (
        f"{' x '.join(map(str, shape[:3]))} voxels of "
        f"{' x '.join(f'{step:.4g}' for step in spacing_of(affine))} mm, "
        f"origin ({', '.join(f'{x:.2f}' for x in affine[:3, 3])})"
    )


def onto_grid(
    array: np.ndarray,
    affine: np.ndarray,
    shape: Sequence[int],
    target: np.ndarray,
    *,
    source: object,
    cropped: bool = False,
) -> np.ndarray:
    """Flip and swap the spatial axes of `array` so that it lies on the grid `shape`, `target`.

    If it may be `cropped`, it is padded with zeros, and zeros beyond the grid are cut off.

    Raises:
        ImageError: The grids differ in any other way. Nothing is ever resampled.
    """
    to_target = np.linalg.solve(target, affine)
    order = np.abs(to_target[:3, :3]).argmax(axis=1)
    if sorted(order) == [0, 1, 2]:
        size, flipped = np.array(array.shape)[order], to_target[np.arange(3), order] < 0
        corners = np.array(list(itertools.product(*((0, n - 1) for n in array.shape[:3]))))
        expected = np.where(flipped, size - 1 - corners[:, order], corners[:, order])
        offsets = corners @ to_target[:3, :3].T + to_target[:3, 3] - expected
        start = np.rint(offsets[0]).astype(int)
        if np.abs(offsets - start).max() <= TOLERANCE_VOXELS:
            turned = array.transpose(*order, *range(3, array.ndim))
            turned = np.flip(turned, tuple(np.flatnonzero(flipped)))
            if not start.any() and turned.shape[:3] == tuple(shape[:3]):
                return turned
            if cropped and (padded := _padded(turned, start, shape[:3])) is not None:
                return padded
    raise ImageError(
        f"{source}: its grid ({describe_grid(array.shape, affine)}) is not the image's grid "
        f"({describe_grid(shape, target)}) in size, spacing, origin or direction. Check that the "
        "files belong together, then save it with the image's geometry or resample it to the image."
    )


def _padded(array: np.ndarray, start: np.ndarray, shape: Sequence[int]) -> np.ndarray | None:
    """Return the array at `start` in a grid of zeros, unless that would crop the array."""
    low, high = start.clip(0, shape), (start + array.shape[:3]).clip(0, shape)
    inside = array[tuple(map(slice, (low - start).clip(0), (high - start).clip(0)))]
    if np.count_nonzero(inside) < np.count_nonzero(array):
        return None
    padded = np.zeros((*shape, *array.shape[3:]), array.dtype)
    padded[tuple(map(slice, low, high))] = inside
    return padded
