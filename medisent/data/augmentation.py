"""Batched augmentation in torch, on whichever device holds the batch."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn import functional

from medisent.data.settings import DataSettings

#: The largest tilt out of the slice plane, for 3D patches with near-cubic voxels.
TILT_DEGREES = 15.0


def random_warps(count: int, data: DataSettings, random: np.random.Generator) -> np.ndarray:
    """Draw matrices `(count, D, D)` that take offsets in a patch to offsets in a scan, in voxels.

    Rotations are rigid in mm. Thick slices are neither tilted nor zoomed across, since
    interpolating between them would blur the patch.
    """
    spacing = np.array(data.spacing_mm)
    dims, limit = len(spacing), data.rotation_degrees or 0.0
    cubic = dims == 3 and spacing.max() < 2 * spacing.min()
    tilt = min(limit, TILT_DEGREES) * cubic
    angles = random.uniform(-1, 1, (count, 3)) * (tilt, tilt, limit)
    turns = Rotation.from_euler("xyz", angles, degrees=True).as_matrix()[:, :dims, :dims]
    scales = data.zoom ** (random.uniform(-1, 1, (count, 1)) * (1, 1, cubic)[:dims])
    if data.mirror:
        scales *= random.choice((-1, 1), (count, dims))
    return turns * (scales * spacing)[:, None, :] / spacing[:, None]


def warp(
    image: Tensor, label: Tensor, warps: Tensor, patch_size: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Cut a warped patch from the middle of each crop.

    Args:
        image: `(B, C, *crop)`, interpolated linearly.
        label: `(B, *crop)`, by nearest neighbour.
        warps: `(B, D, D)`, from `random_warps`.
        patch_size: The size of the result.
    """
    dims = len(patch_size)
    # torch's grids run from -1 to 1 along each axis, and list the axes backwards.
    steps = (2 * warps / warps.new_tensor(image.shape[2:])[:, None]).flip(1)
    grid = warps.new_zeros(())
    for axis, size in enumerate(patch_size):  # several times quicker than affine_grid
        offsets = torch.arange(size, device=warps.device) - (size - 1) / 2
        shape = [size if other == axis else 1 for other in range(dims)]
        grid = grid + (steps[..., axis, None] * offsets).view(len(warps), dims, *shape)
    grid = grid.movedim(1, -1)
    label = functional.grid_sample(label[:, None].float(), grid, "nearest", align_corners=False)
    return functional.grid_sample(image, grid, align_corners=False), label[:, 0].long()


def apply_gamma(image: Tensor, gamma: Tensor | float) -> Tensor:
    """Raise each image `(B, C, *spatial)` to a power, within 0 to 1 or else its own wider range."""
    axes = tuple(range(2, image.ndim))
    low = image.amin(axes, keepdim=True).clamp(max=0)
    span = image.amax(axes, keepdim=True).clamp(min=1) - low
    return ((image - low) / span).clamp(min=1e-12).log().mul(gamma).exp() * span + low


def restyle(image: Tensor, data: DataSettings) -> Tensor:
    """Give each image and channel of `(B, C, *spatial)` its own noise, gamma and gain."""

    def draw() -> Tensor:
        size = (*image.shape[:2], *[1] * (image.ndim - 2))
        return torch.rand(size, device=image.device) * 2 - 1

    # As in a scanner, noise comes before the contrast curve, and magnitudes are not negative.
    image = image + torch.randn_like(image) * data.noise * (1.5 * draw() - 0.5).clamp(min=0)
    image = image if data.normalisation == "zscore" else image.abs()
    image = apply_gamma(image, (draw() * math.log(data.gamma)).exp())
    return image * (draw() * math.log(data.gain)).exp()
