"""A frame's class probabilities, and the uncertainty that they imply."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from medisent import limits
from medisent.data.grid import NetworkGrid
from medisent.errors import ImageError
from medisent.io.nifti import write_nifti
from medisent.io.volume import Volume, save_volume

#: Files hold multiples of this, so that the background is exactly 0 or 1 and packs well.
STEP = 2.0**-16


class SoftMask(NamedTuple):
    """Probabilities `(K, x, y, z)` on a network's grid, before any post-processing."""

    grid: NetworkGrid
    probabilities: Tensor

    def channels(self) -> Iterator[np.ndarray]:
        """Yield the probabilities of the background and of each class, on the scan's grid."""
        return (self.grid.values(channel.float()).clip(0, 1) for channel in self.probabilities)

    def confidence(self, mask: np.ndarray) -> np.ndarray:
        """Return the probability of the class that a mask gives each voxel."""
        confidence = np.zeros(mask.shape, np.float32)
        for value, channel in enumerate(self.channels()):
            np.copyto(confidence, channel, where=mask == value)
        return confidence

    def uncertainty(self) -> np.ndarray:
        """Return one minus each voxel's highest probability, which ranks errors well."""
        return 1 - reduce(np.maximum, self.channels())


def stacked(frames: Sequence[SoftMask], mask: Volume) -> np.ndarray:
    """Return the probabilities of a mask's frames as `(K, x, y, z[, t])`."""
    classes = len(frames[0].probabilities)
    if classes * mask.array.size > limits.MAX_VOXELS:
        raise ImageError(
            f"The scan has {classes * mask.array.size:,} class probabilities, over the limit of "
            f"{limits.MAX_VOXELS:,}. Crop the scan, or segment it without --probabilities."
        )
    array = np.empty((classes, *mask.array.shape[:3], len(frames)), np.float32)
    for index, frame in enumerate(frames):
        for value, channel in enumerate(frame.channels()):
            array[value, ..., index] = channel
    return array.reshape(classes, *mask.array.shape)


def write_probabilities(path: Path, frames: Sequence[SoftMask], mask: Volume) -> None:
    """Write the background's and each class's probabilities, along a last axis."""
    probabilities = _rounded(np.moveaxis(stacked(frames, mask), 0, -1))
    header = mask.header if hasattr(mask.header, "get_sform") else None
    note = {"map": "probabilities", "channels": ["background", *mask.classes]}
    write_nifti(path, probabilities, mask.affine, like=header, note=note)


def write_uncertainty(path: Path, frames: Sequence[SoftMask], mask: Volume) -> None:
    """Write the uncertainty map: one minus each voxel's highest probability."""
    uncertainty = np.stack([frame.uncertainty() for frame in frames], -1).reshape(mask.array.shape)
    volume = replace(mask, array=_rounded(uncertainty), classes={}, flags=(), checks={})
    save_volume(volume, path, overwrite=True, map="uncertainty")


def _rounded(array: np.ndarray) -> np.ndarray:
    array /= STEP
    return np.multiply(array.round(out=array), STEP, out=array)
