"""The random geometry of patches: rotation, zoom and smooth warps, in one resampling."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
import torch
from pydantic import AfterValidator, Field
from torch import Tensor
from torch.nn import functional

from medisent.data.settings import DataSettings
from medisent.data.transfer import send
from medisent.fields import grid_sample, interpolated
from medisent.settings import Listed, Positive, Section, Share

#: The largest tilt out of the slice plane, for 3D patches with near-cubic voxels.
TILT_DEGREES = 15.0
#: An elastic warp's control points along each axis, and their largest deviation as a share of it.
KNOTS, BEND = 6, 0.03
#: A swelling's grid, the range of its blur in cells of that, and its largest strength.
SWELL_GRID, SWELL_SIGMA, SWELL = 32, (1.0, 2.5), 4.0
#: BigAug's further rotation in degrees, and its zoom.
BIGAUG_TURN, BIGAUG_ZOOM = 20.0, (0.4, 1.6)


class RandWarp(Section):
    """Rotates, zooms and warps patches as they are cut. `data.mirror` turns mirroring on."""

    rotation_degrees: Annotated[float, Field(ge=0, le=180)] = Field(
        0.0, description="Largest rotation about the slice axis"
    )
    zoom: Annotated[float, Field(ge=1, le=3)] = Field(
        1.0, description="The largest zoom factor, in or out"
    )
    prob: Share = Field(
        1.0, description="Chance per patch of a free rotation and zoom, which blur the patch"
    )
    elastic: Share = Field(0.0, description="Chance per patch of a smooth in-plane warp")
    swell: Share = Field(0.0, description="Chance per patch that one class swells or shrinks")
    resolution: Share = Field(
        0.0, description="Chance per patch of another voxel size, in place of `zoom`"
    )
    resolution_mm: (
        Annotated[tuple[Positive, Positive], Listed, AfterValidator(lambda mm: (min(mm), max(mm)))]
        | None
    ) = Field(
        None,
        description="The range of voxel sizes for `resolution`, in mm. Default: the training "
        "scans' own",
    )
    bigaug: Share = Field(0.0, description="Chance per patch of BigAug's rotation, zoom and warp")

    def matrices(
        self,
        count: int,
        data: DataSettings,
        random: np.random.Generator,
        spacings_mm: Sequence[float] = (),
    ) -> np.ndarray:
        """Draw `(count, D, D)`, which take offsets in a patch to offsets in a scan, in voxels.

        Rotations are rigid in mm. Thick slices are neither tilted nor zoomed across, since
        interpolating between them would blur the patch. `spacings_mm` are the in-plane spacings of
        the training scans, without which `resolution` is left out.
        """
        from scipy.spatial.transform import Rotation  # slow to import, and idle at inference

        spacing = np.array(data.spacing_mm)
        dims, limit = len(spacing), self.rotation_degrees
        cubic = dims == 3 and spacing.max() < 2 * spacing.min()
        tilt = min(limit, TILT_DEGREES) * cubic
        angles = random.uniform(-1, 1, (count, 3)) * (tilt, tilt, limit)
        zooms = self.zoom ** random.uniform(-1, 1, count)
        if self.resolution and spacings_mm:
            within = self.resolution_mm
            drawn = random.uniform(*within, count) if within else random.choice(spacings_mm, count)
            ratios = (drawn / spacing[0]).clip(1 / 3, 3)  # crops grow with them
            zooms = np.where(random.random(count) < self.resolution, ratios, zooms)
        if self.bigaug:
            turned, zoomed = random.random((2, count)) < self.bigaug
            angles[:, 2] += turned * random.uniform(-BIGAUG_TURN, BIGAUG_TURN, count)
            zooms = np.where(zoomed, 1 / random.uniform(*BIGAUG_ZOOM, count), zooms)
        if self.prob < 1:  # the others keep their voxels, and turn by right angles at most
            exact = random.random(count) >= self.prob
            angles[exact], zooms[exact] = np.round(angles[exact] / 90) * 90 * (limit >= 90), 1.0
        turns = Rotation.from_euler("xyz", angles, degrees=True).as_matrix()[:, :dims, :dims]
        scales = zooms[:, None] ** (1, 1, cubic)[:dims]
        if data.mirror:
            scales *= random.choice((-1, 1), (count, dims))
        return turns * (scales * spacing)[:, None, :] / spacing[:, None]


def random_bends(count: int, patch_size: Sequence[int], chance: float) -> Tensor:
    """Draw smooth in-plane displacements `(count, 2, x, y)` in voxels, of which some are zero."""
    strength = torch.rand(count, 1, 1, 1) * (torch.rand(count, 1, 1, 1) < chance)
    knots = torch.randn(count, 2, KNOTS, KNOTS) * strength * BEND * min(patch_size[:2])
    return interpolated(knots, patch_size[:2], "bicubic")


def random_swellings(label: Tensor, chance: float) -> Tensor:
    """Draw displacements like `random_bends` that swell or shrink one class of each patch.

    They follow the slope of the class's blurred mask (Kovacs et al. 2023). So a cavity shrinks as
    its wall thickens, which no zoom or random warp would show.
    """
    if label.is_mps:  # Apple's GPU pools only by whole factors
        return random_swellings(label.cpu(), chance).to(label.device)
    count, size = len(label), list(label.shape[1:3])
    label = label if label.ndim == 3 else label[..., label.shape[3] // 2]
    chosen = (torch.rand(count, 1, 1, device=label.device) * label.amax((1, 2), True)).long() + 1
    mask = (label == chosen).float()[:, None]
    mask = functional.adaptive_avg_pool2d(mask, SWELL_GRID)
    sigma = torch.empty(count, 1, 1, 1).uniform_(*SWELL_SIGMA).to(mask)
    offsets = (places := torch.arange(SWELL_GRID).to(mask))[:, None] - places
    gaussian = (-0.5 * (offsets / sigma) ** 2).exp() / (2.5066 * sigma)
    slopes = torch.cat(torch.gradient(gaussian @ mask @ gaussian, dim=(2, 3)), 1)
    strength = (torch.rand(count, 1, 1, 1) * 2 - 1) * (torch.rand(count, 1, 1, 1) < chance)
    velocity = slopes * sigma**2 * SWELL * strength.to(mask) * 2 / SWELL_GRID
    # Following the field in small steps keeps it from folding.
    start = torch.stack(torch.meshgrid(*[(2 * places + 1) / SWELL_GRID - 1] * 2, indexing="ij"))
    moved = start.expand_as(velocity)
    for _ in range(4):
        grid = moved.flip(1).movedim(1, -1)
        moved = moved + grid_sample(velocity, grid) / 4
    shifts = functional.interpolate(moved - start, size, mode="bilinear")
    return shifts * shifts.new_tensor(size).view(2, 1, 1) / 2


def warp(
    image: Tensor,
    label: Tensor,
    warps: Tensor,
    patch_size: Sequence[int],
    bends: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Cut a warped patch from the middle of each crop.

    Args:
        image: `(B, C, *crop)`, interpolated linearly.
        label: `(B, *crop)`, by nearest neighbour.
        warps: `(B, D, D)`, from `RandWarp.matrices`.
        patch_size: The size of the result.
        bends: From `random_bends`.
    """
    dims = len(patch_size)
    # torch's grids run from -1 to 1 along each axis, and list the axes backwards.
    steps = (warps / send(torch.tensor(image.shape[2:]) / 2, warps.device)[:, None]).flip(1)
    grid = warps.new_zeros(())
    for axis, size in enumerate(patch_size):  # several times quicker than affine_grid
        offsets = torch.arange((1 - size) / 2, size / 2, device=warps.device)
        shape = [size if other == axis else 1 for other in range(dims)]
        grid = grid + (steps[..., axis, None] * offsets).view(len(warps), dims, *shape)
    if bends is not None:
        shifts = torch.einsum("bda,baxy->bdxy", steps[..., :2], bends)
        grid = grid + (shifts if dims == 2 else shifts[..., None])
    grid = grid.movedim(1, -1)
    label = grid_sample(label[:, None].float(), grid, mode="nearest")
    return grid_sample(image, grid), label[:, 0].long()
