"""The inverse of any displacement field that does not fold."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from medisent.io.volume import Volume

VOXELS_AT_ONCE, MOST_STEPS, SETTLED_VOXELS = 2**20, 30, 0.01


@torch.inference_mode()
def inverted(displacement_mm: np.ndarray, fixed: Volume, moving: Volume) -> np.ndarray:
    """Return `(x, y, z, 3)` on the moving grid: q + v(q) is the fixed p with p + u(p) = q.

    The field's affine part is inverted exactly, and the rest by fixed-point steps. Beyond the
    fixed scan, the rest goes on as at its edge.
    """
    shape, to_voxels = fixed.array.shape, np.linalg.inv(fixed.affine)
    shifts = torch.from_numpy(displacement_mm @ to_voxels[:3, :3].T.astype(np.float32))
    places = torch.stack(torch.meshgrid(*map(_indices, shape), indexing="ij"), -1)
    middle = (torch.tensor(shape) - 1) / 2
    centred, mean = (places - middle).view(-1, 3), shifts.mean((0, 1, 2))
    # On a full grid the axes are uncorrelated, so each has a regression of its own.
    linear = centred.T @ shifts.reshape(-1, 3) / (centred.square().sum(0)[:, None] + 1e-6)
    rest = (shifts - mean - (places - middle) @ linear).permute(3, 0, 1, 2)[None]
    undo = torch.linalg.inv(torch.eye(3) + linear)

    def rest_at(points: Tensor) -> Tensor:
        grid = (2 * points / torch.tensor(shape)).flip(1)[None, None, None]
        found = functional.grid_sample(rest, grid, padding_mode="border", align_corners=False)
        return found[0, :, 0, 0].T

    from_moving = torch.from_numpy(to_voxels @ moving.affine).float()
    inverse = []
    for indices in torch.cartesian_prod(*map(_indices, moving.array.shape)).split(VOXELS_AT_ONCE):
        targets = indices @ from_moving[:3, :3].T + from_moving[:3, 3] - middle
        points = (targets - mean) @ undo
        for _ in range(MOST_STEPS):
            change = (targets - mean - rest_at(points)) @ undo - points
            points += 0.8 * change  # a full step would swing where the field stretches twofold
            if change.abs().max() < SETTLED_VOXELS:
                break
        inverse.append((points - targets).numpy() @ fixed.affine[:3, :3].T.astype(np.float32))
    return np.concatenate(inverse).reshape(*moving.array.shape, 3)


def _indices(count: int) -> Tensor:
    return torch.arange(count, dtype=torch.float32)
