"""Two scans at one resolution, and what their content codes say of how to move one."""

import itertools
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from medisent.apps.registration.mind import mind, slopes
from medisent.apps.registration.scan import Scan
from medisent.fields import along_axes, gaussian_weights

#: The voxels of the coarsest level and, at most, of the finest.
FEWEST_VOXELS, MOST_VOXELS = 4_000, 500_000
#: A voxel's weight is halved where its squared residual is this many times the mean.
OUTLIER = 1.0


def transformed(matrix: np.ndarray, points: Tensor) -> Tensor:
    """Apply a 4 x 4 matrix to points `(3, ...)`."""
    rows = points.new_tensor(matrix[:3])
    return torch.addmm(rows[:, 3:], rows[:, :3], points.flatten(1)).view_as(points)


def sampled(scan: Scan, matrix: np.ndarray, points: Tensor) -> tuple[Tensor, Tensor]:
    """Return a scan's image at `matrix` times points `(3, x, y, z)`, and where it is known."""
    (image, known), in_view = _interpolated(
        torch.stack([scan.image, scan.known]), scan, matrix, points
    )
    return image, known * in_view


def _interpolated(
    maps: Tensor, scan: Scan, matrix: np.ndarray, points: Tensor
) -> tuple[Tensor, Tensor]:
    """Return maps `(C, x, y, z)` of a scan at `matrix` times points, and which are in its view."""
    places = transformed((np.diag([*(2 / scan.extent_mm), 1]) @ matrix)[[2, 1, 0]], points)
    grid = places.movedim(0, -1)[None]
    values = functional.grid_sample(maps[None], grid, padding_mode="border", align_corners=False)
    return values[0], places.abs_().amax(0) <= 1


def centred(code: Tensor, weights: Tensor) -> Tensor:
    """Return a code `(C, x, y, z)` less each channel's weighted mean, times the weights."""
    means = (code * weights).sum((1, 2, 3), keepdim=True) / (weights.sum() + 1e-12)
    return (code - means) * weights


def blurred(maps: Tensor, voxels: float) -> Tensor:
    """Smooth maps `(C, *spatial)` by a Gaussian of this deviation."""
    weights = [gaussian_weights(n, n, maps.new_tensor(voxels / n)) for n in maps.shape[1:]]
    return along_axes(maps[None], weights)[0]


class Equations(NamedTuple):
    """At each point, shifting by d changes the mismatch by about d.Hd + 2 g.d.

    Attributes:
        hessian: H, `(3, 3, x, y, z)`.
        gradient: g, `(3, x, y, z)`.
        mismatch: The mean squared residual, over the variance of the fixed scan's code.
    """

    hessian: Tensor
    gradient: Tensor
    mismatch: Tensor


class Level:
    """Both scans with voxels of one size. A transform takes the fixed frame to the moving one."""

    def __init__(self, moving: Scan, fixed: Scan, voxel_mm: float, device: torch.device) -> None:
        self.voxel_mm = voxel_mm
        self.moving, self.fixed = (scan.coarser(voxel_mm, device) for scan in (moving, fixed))
        self.points = self.fixed.points()
        self.code = torch.cat([mind(self.fixed.image, self.fixed.steps), self.fixed.learnt])

    @cached_property
    def variance(self) -> Tensor:
        """The variance of the fixed scan's code, summed over its channels."""
        shares = self.fixed.known / (self.fixed.known.sum() + 1e-12)
        mean = (self.code * shares).sum() / len(self.code)
        return ((self.code - mean).square() * shares).sum()

    def moved(self, matrix: np.ndarray, field: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the moving scan's code at `matrix` (p + `field`), and where both have tissue.

        MIND is taken after moving, since it turns with the scan. A learnt code is only moved.
        """
        points = self.points if field is None else self.points + field
        image, known = sampled(self.moving, matrix, points)
        code = mind(image, self.fixed.steps)
        if len(self.moving.learnt):
            learnt, _ = _interpolated(self.moving.learnt, self.moving, matrix, points)
            code = torch.cat([code, learnt])
        return code, known * self.fixed.known

    def similarity(self, matrix: np.ndarray) -> float:
        """Return the codes' correlation, in which fixed tissue out of view counts as unmatched."""
        a, b = centred(*self.moved(matrix)), centred(self.code, self.fixed.known)
        return float((a * b).sum() / (a.norm() * b.norm() + 1e-12))

    def equations(self, matrix: np.ndarray, field: Tensor | None = None) -> Equations:
        """Linearise the mismatch by the mean of both codes' slopes, which converges soonest."""
        code, shared = self.moved(matrix, field)
        residual = code - self.code
        derivatives = slopes(code.add_(self.code), [2 * step for step in self.fixed.steps])
        squares = _dot(residual, residual).mul_(shared)
        weight = shared / (1 + squares / (OUTLIER * squares.mean() + 1e-12))
        hessian = code.new_empty(3, 3, *code.shape[1:])
        for a, b in itertools.combinations_with_replacement(range(3), 2):
            hessian[a, b] = hessian[b, a] = _dot(derivatives[a], derivatives[b]).mul_(weight)
        gradient = torch.stack([_dot(slope, residual) for slope in derivatives]).mul_(weight)
        return Equations(hessian, gradient, squares.sum() / (shared.sum() * self.variance + 1e-12))


def _dot(a: Tensor, b: Tensor) -> Tensor:
    """Sum the products over the channels, without holding them all in memory."""
    total = a[0] * b[0]
    for channel in range(1, len(a)):
        total.addcmul_(a[channel], b[channel])
    return total


def voxel_for(scan: Scan, count: int) -> float:
    """Return the smallest voxel size, in mm, at which a scan has at most `count` voxels."""
    sizes = min(scan.steps) * 1.05 ** np.arange(300)
    shapes = np.clip(scan.extent_mm / sizes[:, None], 1, scan.image.shape)
    return float(sizes[np.argmax(shapes.prod(1) <= count)])


def voxel_sizes(moving: Scan, fixed: Scan) -> list[float]:
    """Return the levels' voxel sizes from coarse to fine, none finer than the coarser scan's."""
    finest = max(voxel_for(fixed, MOST_VOXELS), min(moving.steps))
    is_flat = min(fixed.image.shape) < 4
    coarsest = max(voxel_for(fixed, FEWEST_VOXELS // (5 if is_flat else 1)), finest)
    count = 1 + int(np.ceil(np.log2(coarsest / finest) - 0.1))
    return np.geomspace(finest, coarsest, count)[::-1].tolist()
