"""How a displacement field stretches and folds."""

import numpy as np

VOXELS_AT_ONCE = 2**21


def jacobian_determinant(displacement_mm: np.ndarray, affine: np.ndarray) -> np.ndarray:
    """Return each voxel's ratio of volumes under p + u(p). At 0 and below, the field folds.

    Args:
        displacement_mm: `(x, y, z, 3)`, in RAS.
        affine: Of its grid. Derivatives are central differences.
    """
    to_voxels = np.linalg.inv(affine[:3, :3]).astype(np.float32)
    result = np.empty(displacement_mm.shape[:3], np.float32)
    thickness = max(VOXELS_AT_ONCE // result[0].size, 1)
    for start in range(0, len(result), thickness):
        before = min(start, 1)
        slab = displacement_mm[start - before : start + thickness + 1] @ to_voxels.T
        a, b, c = (
            (np.gradient(slab, axis=axis) if slab.shape[axis] > 1 else 0 * slab) + unit
            for axis, unit in enumerate(np.eye(3, dtype=np.float32))
        )
        result[start : start + thickness] = (np.cross(a, b) * c).sum(-1)[before:][:thickness]
    return result
