"""The classical ways to fill a region of each slice, which a generator has to beat."""

import numpy as np
from scipy import ndimage, sparse
from scipy.sparse import csgraph, linalg


def mean_fill(image: np.ndarray, region: np.ndarray) -> np.ndarray:
    """Fill a region of `(x, y, z)` with the mean intensity of the other tissue in each slice."""
    tissue = ~region & (image > image.min() + 0.1 * (np.percentile(image, 99.5) - image.min()))
    means = (image * tissue).sum((0, 1)) / tissue.sum((0, 1)).clip(min=1)
    return np.where(region, means, image).astype(np.float32)


def biharmonic_fill(image: np.ndarray, region: np.ndarray) -> np.ndarray:
    """Continue each slice of `(x, y, z)` into the region as smoothly as a thin plate would."""
    filled = image.astype(np.float32)
    for z in np.flatnonzero(region.any((0, 1)) & ~region.all((0, 1))):
        (box,) = ndimage.find_objects(ndimage.maximum_filter(region[..., z], 7).astype(np.uint8))
        plane, hole = filled[..., z][box], region[..., z][box]
        lines = (
            csgraph.laplacian(sparse.eye(n, k=1) + sparse.eye(n, k=-1)) for n in plane.shape[::-1]
        )
        laplacian = sparse.kronsum(*lines, format="csr")
        rows, known = (laplacian @ laplacian)[hole.ravel()], plane[~hole]
        values = linalg.spsolve(rows[:, hole.ravel()].tocsc(), -rows[:, ~hole.ravel()] @ known)
        plane[hole] = values.clip(known.min(), known.max())
    return filled
