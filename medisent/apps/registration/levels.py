"""Two scans at one resolution, and what their content codes say of how to move one."""

import itertools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from medisent.apps.registration.mind import mind, slopes
from medisent.apps.registration.scan import Scan

#: A voxel's weight is halved where its squared residual is this many times the mean.
OUTLIER = 1.0


def transformed(matrix: np.ndarray, points: Tensor) -> Tensor:
    """Apply a 4 x 4 matrix to points `(3, ...)`."""
    rows = points.new_tensor(matrix[:3])
    return torch.addmm(rows[:, 3:], rows[:, :3], points.flatten(1)).view_as(points)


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
        self.points, self.code = self.fixed.points(), mind(self.fixed.image, self.fixed.steps)
        shares = self.fixed.known / (6 * self.fixed.known.sum())
        self.variance = ((self.code - (self.code * shares).sum()).square() * shares).sum()
        self.sampled = torch.stack([self.moving.image, self.moving.known])[None]

    def moved_code(self, matrix: np.ndarray, field: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the code of the moving scan at `matrix` (p + `field`), and where it has one.

        The code is taken after moving, since it turns with the scan.
        """
        to_unit = np.diag([*(2 / self.moving.extent_mm), 1]) @ matrix
        places = transformed(to_unit, self.points if field is None else self.points + field)
        grid = places.flip(0).movedim(0, -1)[None]
        image = functional.grid_sample(
            self.sampled, grid, padding_mode="border", align_corners=False
        )
        return mind(image[0, 0], self.fixed.steps), (places.abs().amax(0) <= 1) * image[
            0, 1
        ] * self.fixed.known

    def similarity(self, matrix: np.ndarray, field: Tensor | None = None) -> float:
        """Return the correlation of the codes, to which what is out of view adds nothing."""
        code, in_view = self.moved_code(matrix, field)
        if not (count := in_view.sum()):
            return 0.0
        a, b = ((each - (each * in_view).sum() / count) * in_view for each in (code, self.code))
        correlation = (a * b).sum() / (a.norm() * b.norm() + 1e-12)
        return float(correlation) * math.sqrt(float(in_view.mean()))

    def equations(self, matrix: np.ndarray, field: Tensor | None = None) -> Equations:
        """Linearise the mismatch by the mean of both codes' slopes, which converges soonest."""
        code, in_view = self.moved_code(matrix, field)
        residual, derivatives = code - self.code, slopes((code + self.code) / 2, self.fixed.steps)
        squares = residual.square().sum(0) * in_view
        weight = in_view / (1 + squares / (OUTLIER * squares.mean() + 1e-12))
        hessian = code.new_empty(3, 3, *code.shape[1:])
        for a, b in itertools.combinations_with_replacement(range(3), 2):
            hessian[a, b] = hessian[b, a] = (derivatives[a] * derivatives[b]).sum(0) * weight
        gradient = torch.stack([(slope * residual).sum(0) for slope in derivatives]) * weight
        mismatch = squares.sum() / (6 * in_view.sum() * self.variance + 1e-12)
        return Equations(hessian, gradient, mismatch)
