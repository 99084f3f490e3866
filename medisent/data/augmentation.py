"""Batched augmentation in torch, on whichever device holds the batch."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from medisent.data.appearance import (
    BIGAUG,
    apply_gamma,
    blur,
    gin,
    match_bands,
    random_curve,
    swap_amplitudes,
    uniform,
)
from medisent.data.settings import DataSettings
from medisent.data.transfer import send
from medisent.fields import cubic_field

#: The largest tilt out of the slice plane, for 3D patches with near-cubic voxels.
TILT_DEGREES = 15.0
#: An elastic warp's control points along each axis, and their largest deviation as a share of it.
KNOTS, BEND = 6, 0.03
#: A swelling's grid, the range of its blur in cells of that, and its largest strength.
SWELL_GRID, SWELL_SIGMA, SWELL = 32, (1.0, 2.5), 4.0
#: The range of the highest frequency whose amplitude is swapped, in cycles for each voxel.
FOURIER_WINDOW = (0.01, 0.1)
#: BigAug's further rotation in degrees, and its zoom.
BIGAUG_TURN, BIGAUG_ZOOM = 20.0, (0.4, 1.6)


def random_warps(
    count: int, data: DataSettings, random: np.random.Generator, spacings_mm: Sequence[float] = ()
) -> np.ndarray:
    """Draw matrices `(count, D, D)` that take offsets in a patch to offsets in a scan, in voxels.

    Rotations are rigid in mm. Thick slices are neither tilted nor zoomed across, since
    interpolating between them would blur the patch. `spacings_mm` are the in-plane spacings of the
    training scans, for `data.resolution`.
    """
    from scipy.spatial.transform import Rotation  # slow to import, and inference has no use for it

    spacing = np.array(data.spacing_mm)
    dims, limit = len(spacing), data.rotation_degrees or 0.0
    cubic = dims == 3 and spacing.max() < 2 * spacing.min()
    tilt = min(limit, TILT_DEGREES) * cubic
    angles = random.uniform(-1, 1, (count, 3)) * (tilt, tilt, limit)
    zooms = data.zoom ** random.uniform(-1, 1, count)
    if data.resolution:
        within = data.resolution_mm
        drawn = random.uniform(*within, count) if within else random.choice(spacings_mm, count)
        ratios = (drawn / spacing[0]).clip(1 / 3, 3)  # crops grow with them
        zooms = np.where(random.random(count) < data.resolution, ratios, zooms)
    if data.bigaug:
        turned, zoomed = random.random((2, count)) < data.bigaug
        angles[:, 2] += turned * random.uniform(-BIGAUG_TURN, BIGAUG_TURN, count)
        zooms = np.where(zoomed, 1 / random.uniform(*BIGAUG_ZOOM, count), zooms)
    if data.warp < 1:  # the others keep their voxels, and turn by right angles at most
        exact = random.random(count) >= data.warp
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
    return functional.interpolate(knots, list(patch_size[:2]), mode="bicubic")


def random_swellings(label: Tensor, chance: float) -> Tensor:
    """Draw displacements like `random_bends` that swell or shrink one class of each patch.

    They follow the slope of the class's blurred mask (Kovacs et al. 2023). So a cavity shrinks as
    its wall thickens, which no zoom or random warp would show.
    """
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
        moved = moved + functional.grid_sample(velocity, grid, align_corners=False) / 4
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
        warps: `(B, D, D)`, from `random_warps`.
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
    label = functional.grid_sample(label[:, None].float(), grid, "nearest", align_corners=False)
    return functional.grid_sample(image, grid, align_corners=False), label[:, 0].long()


def cut_and_mix(image: Tensor, label: Tensor, annotated: Tensor, chance: float) -> None:
    """Paste a box of another patch into some patches, in place (CutMix; Yun et al. 2019).

    Only patches that label the same classes mix.
    """
    images, labels, count = image.clone(), label.clone(), len(image)
    for patch in (torch.rand(count) < chance).nonzero().flatten().tolist():
        other = (patch + 1 + int(torch.randint(max(count - 1, 1), ()))) % count
        if annotated[patch].equal(annotated[other]):
            sizes = torch.tensor(label.shape[1:3])
            sides = (sizes * (0.3 + 0.45 * torch.rand(2))).long()
            starts = ((sizes - sides + 1) * torch.rand(2)).long()
            x, y = map(slice, starts.tolist(), (starts + sides).tolist())
            image[patch, :, x, y], label[patch, x, y] = images[other, :, x, y], labels[other, x, y]


def stain(image: Tensor, label: Tensor, classes: int, chance: float) -> Tensor:
    """Move random blobs of each class to the mean brightness of a random class, as a scar does."""
    if not chance:
        return image
    size, indices = image.shape[2:], torch.arange(1, classes + 1, device=label.device)
    members = (label.flatten(1)[:, None] == indices[:, None]).to(image.dtype)
    counts = members.sum(2, keepdim=True)
    means = members @ image.detach().flatten(2).mT / counts.clamp(min=1)
    donors = (torch.rand_like(members[..., :1].expand(-1, -1, classes)) * (counts.mT > 0)).argmax(2)
    wanted = means.gather(1, donors[..., None].expand_as(means))
    shifts = (wanted - means) * torch.empty_like(means).uniform_(0.5, 1.3)
    shifts = (shifts.mT @ members).reshape_as(image)
    knots = torch.randn(len(image), 1, *(max(n // 12, 2) for n in size), device=image.device)
    blobs = (5 * (cubic_field(knots, size) - 0.3)).sigmoid() * (uniform(knots, 0, 1) < chance)
    return image + blur(shifts, uniform(image, 0.5, 1.0)) * blobs


def _sometimes(image: Tensor, chance: float, change: Callable[[Tensor], Tensor]) -> Tensor:
    """The choice is made on the CPU, which then need not wait for the device to learn of it."""
    if not chance or not len(chosen := (torch.rand(len(image)) < chance).nonzero()[:, 0]):
        return image
    chosen = send(chosen, image.device)
    return image.index_put((chosen,), change(image[chosen]))


def restyle(image: Tensor, data: DataSettings) -> Tensor:
    """Give each image and channel its own appearance. References come from the same batch."""
    originals = image

    def others(some: Tensor) -> Tensor:
        return originals[torch.randint(len(originals), (len(some),))]

    def fourier(some: Tensor) -> Tensor:
        window = float(torch.empty(()).uniform_(*FOURIER_WINDOW))
        return swap_amplitudes(some, others(some), uniform(some, 0, 1), window)

    image = _sometimes(image, data.curve, random_curve)
    image = _sometimes(image, data.fourier, fourier)
    image = _sometimes(image, data.dct, lambda x: match_bands(x, others(x), data.dct_bands))
    # As in a scanner, noise comes before the contrast curve, and magnitudes are not negative.
    noise = torch.randn_like(image) * data.noise
    image = image + noise * (1.5 * uniform(image, -1, 1) - 0.5).clamp(min=0)
    image = image if data.normalisation == "zscore" or data.transforms else image.abs()
    image = apply_gamma(image, (uniform(image, -1, 1) * math.log(data.gamma)).exp())
    image = image * (uniform(image, -1, 1) * math.log(data.gain or 1)).exp()
    for change in BIGAUG:
        image = _sometimes(image, data.bigaug, change)
    return _sometimes(image, data.gin or 0, lambda x: gin(x, uniform(x, 0, 1)))
