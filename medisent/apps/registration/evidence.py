"""Measures of an alignment's quality that no registration stage optimises."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.fft import fftfreq, irfftn, rfftn
from torch.nn import functional

from medisent.apps.registration.levels import blurred, sampled, voxel_for
from medisent.apps.registration.mind import mind
from medisent.apps.registration.scan import Scan, grid_points

#: The most voxels on which mutual information is taken, and distinctness.
INFORMATION_VOXELS, DISTINCTNESS_VOXELS = 100_000, 40_000
#: The histogram's bins for each scan, and the blocks whose scatter gives a standard error.
BINS, BLOCKS = 24, 64
#: A gain of mutual information counts as this many standard errors less than was measured.
STANDARD_ERRORS = 3
#: A deformation is judged where it moves tissue by at least this share of its largest shift.
MOVED = 0.25
#: The wrong alignments that give distinctness its scale are shifted by so many voxels.
NEAREST, FARTHEST = 3, 7
#: The deviation, in voxels, of the local mean that is taken from a code to leave its detail.
DETAIL = 1.2


class _Grid:
    """Both scans, resampled onto a third grid.

    Interpolation blurs a scan, which changes any similarity. On the fixed scan's grid, that would
    favour or penalise the headers of two scans that share it.
    """

    def __init__(self, moving: Scan, fixed: Scan, voxels: int, device: torch.device) -> None:
        voxel_mm = max(voxel_for(fixed, voxels), min(moving.steps))
        self.moving, fixed = (scan.coarser(voxel_mm, device) for scan in (moving, fixed))
        self.shape = [round(n / 1.1) for n in fixed.image.shape]
        self.steps = (fixed.extent_mm / self.shape).tolist()
        self.points = grid_points(self.shape, self.steps, device)
        self.image, self.known = sampled(fixed, np.eye(4), self.points)


class MutualInformation(_Grid):
    """Compares two alignments by the scans' intensities, which the stages never match."""

    def __init__(self, moving: Scan, fixed: Scan, device: torch.device) -> None:
        super().__init__(moving, fixed, INFORMATION_VOXELS, device)

    def gain(self, before: np.ndarray, after: np.ndarray, field: Tensor | None = None) -> float:
        """Return a lower bound on the share by which mutual information rises.

        Only tissue that both alignments cover counts, so neither gains by shrinking the overlap.

        Args:
            before: A 4 x 4 matrix from the fixed scan's frame to the moving scan's.
            after: The matrix of the rival alignment.
            field: The rival's displacement `(3, *self.shape)`, which is added before `after`.
        """
        old, old_known = sampled(self.moving, before, self.points)
        new, new_known = sampled(
            self.moving, after, self.points if field is None else self.points + field
        )
        shared = (self.known * old_known * new_known > 0.5).float()
        if shared.sum() < BINS**2 / 4:
            return -math.inf
        was, now = (_pointwise_information(self.image, image, shared) for image in (old, new))
        if field is not None:
            # A heart that contracts in a still chest adds little to the whole scan's information.
            lengths = field.norm(dim=0) * shared
            shared = shared * (lengths >= MOVED * lengths.max())
            was, now = was * shared, now * shared
        long_axes = [n for n in self.shape if n > 3] or self.shape
        side = (float(shared.mean()) * math.prod(long_axes) / BLOCKS) ** (1 / len(long_axes))
        x, y, z = (min(max(round(n / side), 1), n) for n in self.shape)
        maps = torch.stack([now - was, was, shared]).cpu()
        gains, bases, counts = functional.adaptive_avg_pool3d(maps, (x, y, z)).flatten(1)
        error = (gains - counts * gains.sum() / counts.sum()).norm()
        return float((gains.sum() - STANDARD_ERRORS * error) / bases.sum().clamp(min=1e-6))


def _pointwise_information(a: Tensor, b: Tensor, shared: Tensor) -> Tensor:
    """Return log p(a, b) / p(a) p(b) at each shared voxel. Its mean is the mutual information."""

    def bins(image: Tensor) -> Tensor:
        low, high = image[shared > 0].aminmax()
        return ((image - low) / (high - low + 1e-9)).clamp(0, 1).mul(BINS - 1).round().long()

    pairs = bins(a) * BINS + bins(b)
    counts = torch.bincount(pairs[shared > 0], minlength=BINS**2).float()
    joint = blurred(counts.view(1, BINS, BINS), 0.6)[0] + 1e-3
    ratios = joint * joint.sum() / (joint.sum(0) * joint.sum(1, keepdim=True))
    return ratios.log().flatten()[pairs] * shared


class Distinctness(_Grid):
    """Measures how far an alignment's similarity stands out from nearby wrong alignments."""

    def __init__(self, moving: Scan, fixed: Scan, device: torch.device) -> None:
        super().__init__(moving, fixed, DISTINCTNESS_VOXELS, device)
        self.detail = self._detail(self.image, self.known)
        shifts = [fftfreq(n, 1 / n, device=device).square() for n in self.shape]
        lengths = torch.stack(torch.meshgrid(*shifts, indexing="ij")).sum(0).sqrt()
        self.wrong = (lengths >= NEAREST) & (lengths <= FARTHEST)

    def of(self, matrix: np.ndarray) -> float:
        """Return the correlation of the codes' detail, over its root mean square at wrong shifts.

        It is a z-score, which grows with the overlap. At a random alignment it is about 0 +- 1.
        """
        image, known = sampled(self.moving, matrix, self.points)
        a, b = (each * known * self.known for each in (self._detail(image, known), self.detail))
        matches = self._at_all_shifts(a, b)
        # Less tissue overlaps after a shift, and the chance matches shrink with it.
        energies = self._at_all_shifts(*(each.square().sum(0, keepdim=True) for each in (a, b)))
        variance = matches[self.wrong].square().sum() / energies[self.wrong].sum()
        score = float(matches[0, 0, 0] / (variance * energies[0, 0, 0]).sqrt())
        return score if math.isfinite(score) else 0.0

    def _detail(self, image: Tensor, known: Tensor) -> Tensor:
        """Any two bodies share an outline, so only the fine pattern of edges is evidence."""
        code = mind(image, self.steps)
        directions = code - code.mean(0)
        around = blurred(torch.cat([directions * known, known[None]]), DETAIL)
        return directions - around[:-1] / (around[-1] + 1e-3)

    def _at_all_shifts(self, a: Tensor, b: Tensor) -> Tensor:
        return irfftn((rfftn(a, self.shape) * rfftn(b, self.shape).conj()).sum(0), self.shape)
