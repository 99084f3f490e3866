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
from medisent.apps.registration.scan import Scan
from medisent.fields import along_axes

#: Noise in the codes' slopes makes each step too short, so it is lengthened by this.
STRETCH = 1.6
#: A step that moves nothing by this share of a voxel is the last.
SETTLED = 0.02
#: Equations are averaged over blocks of about so many voxels a side.
BLOCK = 2
#: In voxels of a level: waves much shorter than 2 pi times this are too stiff to bend into.
STIFFNESS = 4.5
#: The most cosines along an axis, and the steps of conjugate gradients that solve for them.
MOST_WAVES, SOLVER_STEPS = 24, 15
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
    stretch, last_mm = STRETCH, np.zeros((3, 4))
    for _ in range(steps):
        hessian, gradient, _ = level.equations(matrix)
        sums = (hessian.view(9, -1) @ products.T).view(3, 3, 4, 4).permute(0, 2, 1, 3)
        left = generators @ sums.reshape(12, 12).cpu().numpy() @ generators.T
        right = generators @ (gradient.flatten(1) @ basis.T).flatten().cpu().numpy()
        damped = left + (1e-4 * left.trace() + 1e-12) * np.eye(len(left))
        newton_mm = -(np.linalg.solve(damped, right) @ generators).reshape(3, 4)
        # A step that repeats the last one shows that steps are too short, as when a round outline
        # hides a turn. One that undoes the last one shows that they are too long.
        repeated = (newton_mm * last_mm).sum() / (np.square(last_mm).sum() + 1e-12)
        stretch = min(stretch / (1 - np.clip(repeated, -2, 0.5)), 3 * STRETCH)
        step_mm, last_mm = stretch * newton_mm, newton_mm
        matrix = matrix @ expm(np.vstack([step_mm / [radius, radius, radius, 1], np.zeros(4)]))
        if np.abs(step_mm).max() < SETTLED * level.voxel_mm:
            break
    return matrix


class Waves:
    """Smooth fields over a view, as sums of cosines. Their amplitudes are `(3, *counts)` in mm.

    Args:
        scan: Whose view the fields cover.
        finest_mm: The voxel size of the finest level, which limits the number of cosines.
        incompressibility: In voxels of a level: the weight of changes of volume, as `STIFFNESS`
            is the weight of bending.
        device: Where the amplitudes are.
    """

    def __init__(
        self, scan: Scan, finest_mm: float, incompressibility: float, device: torch.device
    ) -> None:
        self.extent_mm, self.device = scan.extent_mm, device
        self.incompressibility = incompressibility
        self.counts = [min(-(-n // BLOCK), MOST_WAVES) for n in scan.shape_at(finest_mm)]
        squares = [
            (torch.arange(count, device=self.device) * math.pi / float(extent)).square()
            for count, extent in zip(self.counts, self.extent_mm, strict=True)
        ]
        #: Each cosine's bending energy.
        self.wavenumbers_squared = torch.stack(torch.meshgrid(*squares, indexing="ij"))
        self.bending = self.wavenumbers_squared.sum(0).square()
        self.sloped = [self.cosines(self.counts, sloped=axis) for axis in range(3)]

    def cosines(self, shape: Sequence[int], *, sloped: int | None = None) -> list[Tensor]:
        """Return a matrix `(waves, voxels)` for each axis. A cosine's mean square is 1.

        Along the axis `sloped`, the matrix has the cosines' derivatives, per mm.
        """
        matrices = []
        for axis, (count, size) in enumerate(zip(self.counts, shape, strict=True)):
            waves, voxels = (torch.arange(n, device=self.device) for n in (count, size))
            phases = waves[:, None] * (voxels + 0.5) * math.pi / size
            matrix = phases.cos() * math.sqrt(2)
            matrix[0] = 1
            if axis == sloped:
                matrix = phases.sin() * waves[:, None] * -math.sqrt(2) * math.pi
                matrix /= float(self.extent_mm[axis])
            matrix[size:] = 0  # a coarse grid cannot show these
            matrices.append(matrix)
        return matrices

    def field(self, amplitudes: Tensor, shape: Sequence[int]) -> Tensor:
        """Return the displacement `(3, *shape)` in mm."""
        return along_axes(amplitudes[None], self.cosines(shape))[0]

    def _swelling(self, amplitudes: Tensor) -> Tensor:
        """Return the derivative of half the field's mean squared divergence."""
        divergence = sum(
            along_axes(part[None, None], matrices)
            for part, matrices in zip(amplitudes, self.sloped, strict=True)
        )
        assert isinstance(divergence, Tensor)
        backs = ([matrix.T / len(matrix) for matrix in matrices] for matrices in self.sloped)
        return torch.cat([along_axes(divergence, back)[0] for back in backs])

    def fit(self, level: Level, matrix: np.ndarray, amplitudes: Tensor, steps: int) -> Tensor:
        """Improve the amplitudes, so that the moving scan at `matrix` (p + field) matches."""
        shape = level.fixed.image.shape
        for _ in range(steps):
            equations = level.equations(matrix, self.field(amplitudes, shape))
            change = self._solve(equations, amplitudes, level.voxel_mm)
            for _ in range(6):
                if self._least_jacobian(amplitudes + change) > LEAST_JACOBIAN:
                    amplitudes = amplitudes + change
                    break
                change = change / 2
            if change.norm() < SETTLED * level.voxel_mm:
                break
        return amplitudes

    def _solve(self, equations: Equations, amplitudes: Tensor, voxel_mm: float) -> Tensor:
        """Return the change that best trades the mismatch against bending and changes of volume."""
        x, y, z = (min(-(-n // BLOCK), MOST_WAVES + 8) for n in equations.gradient.shape[1:])
        shape = x, y, z
        hessian = adaptive_avg_pool3d(equations.hessian.flatten(0, 1), shape).unflatten(0, (3, 3))
        cosines = self.cosines(shape)
        means = [matrix.T / matrix.shape[1] for matrix in cosines]
        usual = hessian.diagonal(0, 0, 1).mean() + 1e-12
        # The worse two scans agree, the less their residual is to be trusted.
        penalty = usual * (equations.mismatch + 0.02) * (STIFFNESS * voxel_mm) ** 4 * self.bending
        bulk = usual * equations.mismatch**2 * (self.incompressibility * voxel_mm) ** 2

        def times_matrix(vector: Tensor) -> Tensor:
            forces = (hessian * along_axes(vector[None], cosines)).sum(1) / STRETCH
            resistance = (penalty + 1e-3 * usual) * vector + bulk * self._swelling(vector)
            return along_axes(forces[None], means)[0] + resistance

        gradient = along_axes(adaptive_avg_pool3d(equations.gradient, shape)[None], means)[0]
        residual = -gradient - penalty * amplitudes - bulk * self._swelling(amplitudes)
        change, diagonal = (
            torch.zeros_like(amplitudes),
            usual + penalty + bulk * self.wavenumbers_squared,
        )
        direction, before = torch.zeros_like(amplitudes), torch.ones_like(usual)
        for _ in range(SOLVER_STEPS):
            scaled = residual / diagonal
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
