"""A scan as registration sees it: oriented, with even contrast, and with its padding known."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from medisent.data.grid import resize
from medisent.data.orientation import Orientation
from medisent.io.volume import Volume

#: The share of histogram equalisation in its intensities. Without any, a CT's soft tissue is flat.
EQUALISED = 0.4
#: How many voxels into the padding a scan is continued, so that the padding makes no edge.
CONTINUED = 3
#: How far a deformation may bring tissue into a view.
MARGIN_MM = 6.0


class Scan(NamedTuple):
    """A scan to register. Its coordinates are in mm along its axes, from the image centre.

    Attributes:
        image: From 0 to 1.
        known: 0 in regions of the lowest value, which resampling or skull stripping has left.
        learnt: A trained run's content code, `(C, x, y, z)`. With no run, C is 0.
        to_world: 4 x 4, from its frame to RAS.
    """

    image: Tensor
    known: Tensor
    learnt: Tensor
    extent_mm: np.ndarray
    to_world: np.ndarray

    @classmethod
    def of(cls, volume: Volume, learnt: Tensor | None = None) -> "Scan":
        """Take a 3D volume, and any learnt code on the grid of its `Orientation`."""
        orientation, to_world = Orientation.of(volume), np.eye(4)
        signs = [-1 if axis in orientation.flips else 1 for axis in range(3)]
        to_world[:3, :3] = volume.affine[:3, orientation.order] * signs / orientation.spacing_mm
        to_world[:, 3] = volume.affine @ [*((np.array(volume.array.shape) - 1) / 2), 1]
        array = np.ascontiguousarray(orientation.apply(volume.array), np.float32)
        known = without_padding(array)
        image = _evened(array, array[known][:: known.sum() // 500_000 + 1])
        extent_mm = np.multiply(orientation.shape, orientation.spacing_mm)
        learnt = torch.empty(0, *image.shape) if learnt is None else learnt
        maps = torch.from_numpy(image), torch.from_numpy(known).float(), learnt
        whole = cls(*maps, extent_mm, to_world)
        box = ndimage.find_objects(known.view(np.uint8))[0]
        return whole._cut([slice(max(part.start - 1, 0), part.stop + 1) for part in box])

    def _cut(self, box: Sequence[slice]) -> "Scan":
        """Return a box of the scan's voxels, in a frame about the middle of that box."""
        x, y, z = box
        image, known, learnt = self.image[x, y, z], self.known[x, y, z], self.learnt[:, x, y, z]
        to_world = self.to_world.copy()
        extent_mm = np.multiply(image.shape, self.steps)
        corner = np.multiply([part.start for part in box], self.steps) - self.extent_mm / 2
        to_world[:, 3] = self.to_world @ [*(corner + extent_mm / 2), 1]
        return Scan(image, known, learnt, extent_mm, to_world)

    def around(self, other: "Scan", matrix: np.ndarray) -> "Scan":
        """Return this scan, cropped to near the field of view of `other`.

        `matrix` maps the coordinates of `other` to this scan's.
        """
        reach = np.abs(matrix[:3, :3]) @ other.extent_mm / 2 + MARGIN_MM
        low, high = ((matrix[:3, 3] + self.extent_mm / 2 + s * reach) / self.steps for s in (-1, 1))
        low = np.clip(low, 0, np.array(self.image.shape) - 1).astype(int)
        return self._cut(list(map(slice, low, np.maximum(np.ceil(high).astype(int), low + 1))))

    @property
    def tissue_ml(self) -> float:
        """The volume of the scan without its padding."""
        return float(self.known.mean()) * float(self.extent_mm.prod()) / 1000

    def shape_at(self, voxel_mm: float) -> list[int]:
        """Return the shape after downsampling each axis that is finer than `voxel_mm`."""
        return (
            np.clip((self.extent_mm / voxel_mm).round(), 1, self.image.shape).astype(int).tolist()
        )

    def coarser(self, voxel_mm: float, device: torch.device) -> "Scan":
        """Return the scan, downsampled along each axis that is finer than `voxel_mm`."""
        shape = self.shape_at(voxel_mm)
        sums, known = (resize(each, shape) for each in (self.image * self.known, self.known))
        image, seen = sums / (known + 1e-6), (known > 0.2).float()
        for _ in range(CONTINUED * (not seen.all())):
            near = _neighbourhood_sums(seen)
            image = torch.where(seen > 0, image, _neighbourhood_sums(image * seen) / (near + 1e-6))
            seen = (near > 0).float()
        learnt = torch.empty(len(self.learnt), *shape)
        for coarse, fine in zip(learnt, self.learnt, strict=True):
            coarse.copy_(resize(fine, shape))
        image, known, learnt = (each.contiguous().to(device) for each in (image, known, learnt))
        return self._replace(image=image, known=known, learnt=learnt)

    @property
    def steps(self) -> list[float]:
        """Its voxel size."""
        return (self.extent_mm / self.image.shape).tolist()

    def points(self) -> Tensor:
        """Return the centres of its voxels, `(3, x, y, z)`."""
        return grid_points(self.image.shape, self.steps, self.image.device)


def without_padding(array: np.ndarray) -> np.ndarray:
    """Return a mask that is false in regions of a scan's lowest value, and one voxel beyond."""
    known = ~_grown(~_grown(array > array.min(), 1), 2)
    if not known.any() or np.ptp(array[known]) == 0:  # a mask has no edge but its outline
        known[...] = True
    return known


def grid_points(shape: Sequence[int], steps: Sequence[float], device: torch.device) -> Tensor:
    """Return the voxel centres `(3, *shape)` of a grid about the origin, in mm."""
    axes = [
        (torch.arange(n, device=device) - (n - 1) / 2) * step
        for n, step in zip(shape, steps, strict=True)
    ]
    return torch.stack(torch.meshgrid(*axes, indexing="ij"))


def _grown(mask: np.ndarray, voxels: int) -> np.ndarray:
    """Dilate a mask by a cube, many times as fast as SciPy's maximum filter."""
    mask = mask.copy()
    for axis in [0, 1, 2] * voxels:
        view = np.moveaxis(mask, axis, 0)
        view[1:] |= view[:-1]
        view[:-1] |= view[1:]
    return mask


def _evened(array: np.ndarray, sample: np.ndarray) -> np.ndarray:
    shares = np.linspace(0.005, 0.995, 33)
    knots = np.quantile(sample, shares)
    if knots[0] == knots[-1]:  # nearly all background
        knots[[0, -1]] = sample.min(), sample.max()
    linear = (knots - knots[0]) / (knots[-1] - knots[0])
    return np.interp(array, knots, linear + EQUALISED * (shares - linear)).astype(np.float32)


def _neighbourhood_sums(array: Tensor) -> Tensor:
    array = functional.pad(array, [1] * 6)
    for axis in range(3):
        length = array.shape[axis] - 2
        before, here, after = (array.narrow(axis, start, length) for start in range(3))
        array = before + here + after
    return array
