"""One order of axes for all scans, so that the order in the file never matters."""

from typing import NamedTuple

import numpy as np
from nibabel.orientations import io_orientation

from medisent.io.volume import Volume

#: An axis is the slice axis if its spacing differs from the other two's by this factor.
ANISOTROPY = 1.25


class Orientation(NamedTuple):
    """Swaps and flips that bring a scan nearest to RAS, and then put its slice axis last.

    Attributes:
        order: The file's axis that each oriented axis is.
        flips: The oriented axes that run against the file's.
        shape: The oriented shape.
        spacing_mm: The oriented spacing.
    """

    order: tuple[int, ...]
    flips: tuple[int, ...]
    shape: tuple[int, ...]
    spacing_mm: tuple[float, ...]

    @classmethod
    def of(cls, volume: Volume) -> "Orientation":
        """Return a scan's orientation. With no clear slice axis, slices are axial."""
        towards, signs = io_orientation(volume.affine).T
        order = np.argsort(towards).tolist()
        shape, spacing = volume.array.shape[:3], volume.spacing_mm
        fine, middle, coarse = sorted(order, key=lambda axis: spacing[axis])
        if shape.count(1) == 1:
            across = shape.index(1)
        elif spacing[coarse] >= ANISOTROPY * spacing[middle]:
            across = coarse
        elif spacing[middle] >= ANISOTROPY * spacing[fine]:  # slices thinner than their pixels
            across = fine
        else:
            across = order[2]
        order = [*(axis for axis in order if axis != across), across]
        return cls(
            tuple(order),
            tuple(place for place, axis in enumerate(order) if signs[axis] < 0),
            tuple(shape[axis] for axis in order),
            tuple(spacing[axis] for axis in order),
        )

    def apply(self, array: np.ndarray) -> np.ndarray:
        """Reorder a 3D array from the file's axes to the oriented axes."""
        return np.flip(array.transpose(self.order), self.flips)

    def undo(self, array: np.ndarray) -> np.ndarray:
        """Take a 3D array from the oriented order back to the file's."""
        return np.flip(array, self.flips).transpose(np.argsort(self.order))


def side_letters(direction: np.ndarray) -> str:
    """Name a direction in RAS by its one or two main parts, as viewers do.

    Example:
        >>> side_letters(np.array([-0.8, 0.1, 0.5]))
        'LH'
    """
    shares = np.abs(direction) / np.linalg.norm(direction)
    axes = [axis for axis in np.argsort(-shares)[:2] if shares[axis] > 0.3]
    return "".join(("LPF", "RAH")[int(direction[axis] > 0)][axis] for axis in axes)
