"""Smooth maps, and displacement fields `(B, D, *spatial)` in voxels along each axis.

The fixed point p matches the moving point p + u(p). So that a network can be exported with free
sizes, no size goes into a constant here, and no axis is moved by a negative number.
"""

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional

#: How often a velocity is halved before it is followed.
SQUARINGS = 5
#: The fewest and the most control points along an axis of a random field.
KNOTS = (3, 7)


def per_component(values: Sequence[float], like: Tensor) -> Tensor:
    """Return a number for each axis, shaped to multiply a field."""
    one = like.new_ones(())  # a traced size stays free this way
    return (
        torch.stack([one * value for value in values]).to(like.dtype).view(-1, *[1] * len(values))
    )


def places(field: Tensor) -> Tensor:
    """Return p + u(p), from -1 at the low edge of the grid to 1 at the high one."""
    size = field.shape[2:]
    axes = [torch.arange(n, device=field.device) for n in size]
    points = torch.stack(torch.meshgrid(*axes, indexing="ij")) + field.float()
    return (2 * points + 1) / per_component(size, points) - 1


def grid_sample(maps: Tensor, grid: Tensor, **options: str) -> Tensor:
    """Call torch's `grid_sample`, with the grid's ends at the outer edges of the voxels.

    For Apple's GPU it runs on the CPU. Its own kernel lacks some modes, and in some releases of
    torch it is silently wrong for a grid that is not contiguous.
    """
    if maps.is_mps:
        return grid_sample(maps.cpu(), grid.cpu(), **options).to(maps.device)
    return functional.grid_sample(maps, grid, align_corners=False, **options)


def warp(image: Tensor, field: Tensor) -> Tensor:
    """Sample `(B, C, *spatial)` linearly at p + u(p). Beyond the grid, edge values repeat."""
    grid = places(field).flip(1).movedim(1, field.ndim - 1)
    return grid_sample(image.float(), grid, padding_mode="border")


def in_view(field: Tensor) -> Tensor:
    """Return `(B, 1, *spatial)`: 1 where p + u(p) is inside the grid, and else 0."""
    return (places(field.detach()).abs().amax(1, keepdim=True) <= 1).float()


def integrate(velocity: Tensor) -> Tensor:
    """Follow a steady velocity for unit time, by scaling and squaring (Arsigny et al. 2006)."""
    field = velocity / 2**SQUARINGS
    for _ in range(SQUARINGS):
        field = field + warp(field, field)
    return field


def regrid(field: Tensor, size: Sequence[int]) -> Tensor:
    """Return the same displacement on another grid over the same view, in that grid's voxels."""
    if tuple(size) == field.shape[2:]:
        return field
    mode = "bilinear" if field.ndim == 4 else "trilinear"
    scales = [new / old for new, old in zip(size, field.shape[2:], strict=True)]
    return functional.interpolate(field * per_component(scales, field), list(size), mode=mode)


def along_axes(maps: Tensor, matrices: Sequence[Tensor]) -> Tensor:
    """Multiply each spatial axis of `(B, C, *spatial)` by its own matrix `(old, new)`."""
    for matrix in matrices:
        maps = maps.movedim(2, maps.ndim - 1) @ matrix
    return maps


@lru_cache(maxsize=64)
def _interpolating(old: int, new: int, mode: str) -> Tensor:
    with torch.inference_mode(False):
        return functional.interpolate(torch.eye(old)[None, None], (old, new), mode=mode)[0, 0]


def interpolated(maps: Tensor, size: Sequence[int], mode: str) -> Tensor:
    """Resize as torch's `bilinear` or `bicubic` mode does, but faster for small maps on a CPU."""
    matrices = [_interpolating(*sizes, mode) for sizes in zip(maps.shape[2:], size, strict=True)]
    with torch.autocast("cpu", enabled=False):
        return along_axes(maps.float(), matrices)


def gaussian_weights(old: int, new: int, sigma: Tensor) -> Tensor:
    """Weights `(old, new)` between two grids over one view. `sigma` is a share of the view."""
    a, b = ((torch.arange(n, device=sigma.device).float() + 0.5) / n for n in (old, new))
    return (-0.5 * ((a[:, None] - b) / sigma) ** 2).softmax(0).clamp(min=1e-12)


def smooth(maps: Tensor, sigma: float) -> Tensor:
    """Blur `(B, C, *spatial)` in plane, with a Gaussian of `sigma` voxels."""
    matrices = [gaussian_weights(n, n, maps.new_tensor(sigma / n).float()) for n in maps.shape[2:4]]
    matrices += [torch.eye(n, device=maps.device) for n in maps.shape[4:]]
    return along_axes(maps.float(), matrices)


def cubic_field(knots: Tensor, size: Sequence[int]) -> Tensor:
    """Interpolate control points `(B, D, *counts)`, whose outer ones lie on the grid's corners."""
    matrices = [
        functional.interpolate(
            torch.eye(count, device=knots.device)[None, None],
            (count, length),
            mode="bicubic",
            align_corners=True,
        )[0, 0]
        for count, length in zip(knots.shape[2:], size, strict=True)
    ]
    return along_axes(knots, matrices)


def random_fields(like: Tensor, deviation: float, spacing: Sequence[float]) -> Tensor:
    """Draw a smooth field for each image, whose control points move by up to this deviation.

    `deviation` is in the finest voxels. An axis that is short in mm gets fewer control points, and
    they move less along it.
    """
    size = like.shape[2:]
    extents = [n * step for n, step in zip(size, spacing, strict=True)]
    shares = [extent / max(extents) for extent in extents]
    most = int(torch.randint(KNOTS[0], KNOTS[1] + 1, ()))
    counts = [max(round(most * share), 2) for share in shares]
    knots = torch.randn(len(like), len(size), *counts, device=like.device)
    strength = torch.rand(len(like), *[1] * (like.ndim - 1), device=like.device).sqrt()
    voxels = [deviation * s * min(spacing) / step for s, step in zip(shares, spacing, strict=True)]
    return cubic_field(knots * strength * per_component(voxels, knots), size)
