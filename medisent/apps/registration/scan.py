"""A scan as registration sees it: oriented, with even contrast, and with its padding known."""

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


class Scan(NamedTuple):
    """Its own frame is in mm along its oriented axes, from the middle of its view.

    Attributes:
        image: From 0 to 1.
        known: 0 in regions of the lowest value, which resampling or skull stripping has left.
        to_world: 4 x 4, from its frame to RAS.
    """

    image: Tensor
    known: Tensor
    extent_mm: np.ndarray
    to_world: np.ndarray

    @classmethod
    def of(cls, volume: Volume) -> "Scan":
        """Take a 3D volume."""
        orientation, to_world = Orientation.of(volume), np.eye(4)
        signs = [-1 if axis in orientation.flips else 1 for axis in range(3)]
        to_world[:3, :3] = volume.affine[:3, orientation.order] * signs / orientation.spacing_mm
        to_world[:, 3] = volume.affine @ [*((np.array(volume.array.shape) - 1) / 2), 1]
        array = np.ascontiguousarray(orientation.apply(volume.array), np.float32)
        known = ndimage.minimum_filter(ndimage.maximum_filter(array > array.min(), 3), 5)
        if not known.any() or np.ptp(array[known]) == 0:  # a mask has no edge but its outline
            known[...] = True
        image = _evened(array, array[known][:: known.sum() // 500_000 + 1])
        extent_mm = np.multiply(orientation.shape, orientation.spacing_mm)
        return cls(torch.from_numpy(image), torch.from_numpy(known).float(), extent_mm, to_world)

    def coarser(self, voxel_mm: float, device: torch.device) -> "Scan":
        """Return it with voxels of about this size, along the axes where its own are finer."""
        shape = np.clip((self.extent_mm / voxel_mm).round(), 1, self.image.shape).astype(int)
        sums, known = (
            resize(each, shape.tolist()) for each in (self.image * self.known, self.known)
        )
        image, seen = sums / (known + 1e-6), (known > 0.2).float()
        for _ in range(CONTINUED * (not seen.all())):
            near = _neighbourhood_sums(seen)
            image = torch.where(seen > 0, image, _neighbourhood_sums(image * seen) / (near + 1e-6))
            seen = (near > 0).float()
        image, known = (each.contiguous().to(device) for each in (image, known))
        return self._replace(image=image, known=known)

    @property
    def steps(self) -> list[float]:
        """Its voxel size."""
        return (self.extent_mm / self.image.shape).tolist()

    def points(self) -> Tensor:
        """Return the centres of its voxels, `(3, x, y, z)`."""
        axes = [
            (torch.arange(n, device=self.image.device) - (n - 1) / 2) * step
            for n, step in zip(self.image.shape, self.steps, strict=True)
        ]
        return torch.stack(torch.meshgrid(*axes, indexing="ij"))

    def centre_of_mass(self) -> np.ndarray:
        """Return it in its own frame."""
        mass = self.image * self.known
        return ((self.points() * mass).sum((1, 2, 3)) / (mass.sum() + 1e-12)).cpu().numpy()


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
