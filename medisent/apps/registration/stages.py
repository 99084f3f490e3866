"""Gauss-Newton steps of a rigid, an affine and a deformable transform."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from scipy.linalg import expm
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool3d

from medisent.apps.registration.levels import Equations, Level
from medisent.apps.registration.mind import slopes
from medisent.fields import along_axes

#: Noise in the codes' slopes makes each step too short, so it is lengthened by this.
STRETCH = 1.6
#: A step that moves nothing by this share of a voxel is the last.
SETTLED = 0.02
#: Equations are averaged over blocks of about so many voxels a side.
BLOCK = 2
#: In voxels of a level: waves much shorter than 2 pi times this are too stiff to bend into.
STIFFNESS = 5.5
#: The most cosines along an axis, and the steps of conjugate gradients that solve for them.
MOST_WAVES, SOLVER_STEPS = 24, 25
#: A step is shortened until no volume shrinks below this share.
LEAST_JACOBIAN = 0.2


def _generators(*, rigid: bool) -> np.ndarray:
    """Return `(n, 12)`: the changes of a 3 x 4 matrix that a step combines."""
    units = np.eye(12).reshape(3, 4, 12)
    turns = [units[a, b] - units[b, a] for a, b in ((0, 1), (0, 2), (1, 2))]
    return np.array([*turns, *units[:, 3]]) if rigid else np.eye(12)


def fit_matrix(level: Level, matrix: np.ndarray, steps: int, *, rigid: bool) -> np.ndarray:
    """Improve a 4 x 4 matrix. Unless `rigid`, it may also scale and shear."""
    radius, generators = float(level.fixed.extent_mm.max()) / 2, _generators(rigid=rigid)
    basis = torch.cat([level.points / radius, torch.ones_like(level.points[:1])]).flatten(1)
    products = (basis[:, None] * basis).flatten(0, 1)
    for _ in range(steps):
        hessian, gradient, _ = level.equations(matrix)
        sums = (hessian.view(9, -1) @ products.T).view(3, 3, 4, 4).permute(0, 2, 1, 3)
        left = generators @ sums.reshape(12, 12).cpu().numpy() @ generators.T
        right = generators @ (gradient.flatten(1) @ basis.T).flatten().cpu().numpy()
        damped = left + (1e-4 * left.trace() + 1e-12) * np.eye(len(left))
        step_mm = (-STRETCH * np.linalg.solve(damped, right) @ generators).reshape(3, 4)
        matrix = matrix @ expm(np.vstack([step_mm / [radius, radius, radius, 1], np.zeros(4)]))
        if np.abs(step_mm).max() < SETTLED * level.voxel_mm:
            break
    return matrix


class Waves:
    """Smooth fields over a view, as sums of cosines. Their amplitudes are `(3, *counts)` in mm."""

    def __init__(self, finest: Level) -> None:
        self.extent_mm, self.device = finest.fixed.extent_mm, finest.points.device
        self.counts = [min(-(-n // BLOCK), MOST_WAVES) for n in finest.fixed.image.shape]
        squares = [
            (torch.arange(count, device=self.device) * math.pi / float(extent)).square()
            for count, extent in zip(self.counts, self.extent_mm, strict=True)
        ]
        #: Each cosine's bending energy.
        self.bending = torch.stack(torch.meshgrid(*squares, indexing="ij")).sum(0).square()

    def cosines(self, shape: Sequence[int]) -> list[Tensor]:
        """Return a matrix `(waves, voxels)` for each axis. A cosine's mean square is 1."""
        matrices = []
        for count, size in zip(self.counts, shape, strict=True):
            waves, voxels = (torch.arange(n, device=self.device) for n in (count, size))
            matrix = (waves[:, None] * (voxels + 0.5) * math.pi / size).cos() * math.sqrt(2)
            matrix[0] = 1
            matrix[size:] = 0  # a coarse grid cannot show these
            matrices.append(matrix)
        return matrices

    def field(self, amplitudes: Tensor, shape: Sequence[int]) -> Tensor:
        """Return the displacement `(3, *shape)` in mm."""
        return along_axes(amplitudes[None], self.cosines(shape))[0]

    def fit(self, level: Level, matrix: np.ndarray, amplitudes: Tensor, steps: int) -> Tensor:
        """Improve the amplitudes, so that the moving scan at `matrix` (p + field) matches."""
        shape = level.fixed.image.shape
        for _ in range(steps):
            equations = level.equations(matrix, self.field(amplitudes, shape))
            change = self._solve(equations, amplitudes, STIFFNESS * level.voxel_mm)
            for _ in range(6):
                if self._least_jacobian(amplitudes + change) > LEAST_JACOBIAN:
                    amplitudes = amplitudes + change
                    break
                change = change / 2
            if change.norm() < SETTLED * level.voxel_mm:
                break
        return amplitudes

    def _solve(self, equations: Equations, amplitudes: Tensor, stiffness_mm: float) -> Tensor:
        """Return the change that best trades the mismatch against the whole field's bending."""
        x, y, z = (-(-n // BLOCK) for n in equations.gradient.shape[1:])
        shape = x, y, z
        hessian = adaptive_avg_pool3d(equations.hessian.flatten(0, 1), shape).unflatten(0, (3, 3))
        cosines = self.cosines(shape)
        means = [matrix.T / matrix.shape[1] for matrix in cosines]
        usual = hessian.diagonal(0, 0, 1).mean() + 1e-12
        # The worse two scans agree, the less their residual is to be trusted.
        penalty = usual * (equations.mismatch + 0.02) * stiffness_mm**4 * self.bending

        def times_matrix(vector: Tensor) -> Tensor:
            forces = (hessian * along_axes(vector[None], cosines)).sum(1) / STRETCH
            return along_axes(forces[None], means)[0] + (penalty + 1e-3 * usual) * vector

        gradient = along_axes(adaptive_avg_pool3d(equations.gradient, shape)[None], means)[0]
        residual, change = -gradient - penalty * amplitudes, torch.zeros_like(amplitudes)
        direction, before = torch.zeros_like(amplitudes), torch.ones_like(usual)
        for _ in range(SOLVER_STEPS):
            scaled = residual / (usual + penalty)
            size = (residual * scaled).sum()
            direction, before = scaled + size / (before + 1e-30) * direction, size
            product = times_matrix(direction)
            length = size / ((direction * product).sum() + 1e-30)
            change, residual = change + length * direction, residual - length * product
        return change

    def _least_jacobian(self, amplitudes: Tensor) -> float:
        shape = [2 * count - 1 for count in self.counts]
        derivatives = slopes(self.field(amplitudes, shape), (self.extent_mm / shape).tolist())
        units = torch.eye(3, device=self.device).view(3, 3, 1, 1, 1)
        a, b, c = (slope + unit for slope, unit in zip(derivatives, units, strict=True))
        return float((torch.cross(a, b, 0) * c).sum(0).min())
