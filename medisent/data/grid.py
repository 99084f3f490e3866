"""Onto the network's grid and back. Training and inference both come through here."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from medisent import limits
from medisent.data.orientation import Orientation
from medisent.data.settings import DataSettings
from medisent.errors import ImageError
from medisent.io.volume import Volume


class NetworkGrid(NamedTuple):
    """A scan's field of view, oriented and at the network's spacing."""

    orientation: Orientation
    shape: tuple[int, ...]

    @classmethod
    def of(cls, volume: Volume, spacing_mm: Sequence[float]) -> "NetworkGrid":
        """With two spacings, the slices stay as they are."""
        orientation = Orientation.of(volume)
        shape = list(orientation.shape)
        for axis, step in enumerate(spacing_mm):
            shape[axis] = max(round(shape[axis] * orientation.spacing_mm[axis] / step), 1)
        if np.prod(shape, dtype=float) > limits.MAX_VOXELS or max(shape[:2]) < 4:
            raise ImageError(
                f"With voxels of {np.round(volume.spacing_mm, 4).tolist()} mm, the scan would be "
                f"{shape} voxels at the network's spacing of {list(spacing_mm)} mm, which is too "
                "large or too small. Check the spacing and units in its header."
            )
        return cls(orientation, tuple(shape))

    def image(self, channels: Sequence[Volume], data: DataSettings) -> Tensor:
        """Return the normalised, resampled channels of a 3D scan, `(C, x, y, z)`."""
        arrays = (normalise(self.orientation.apply(volume.array), data) for volume in channels)
        return torch.stack([resize(torch.from_numpy(array), self.shape) for array in arrays])

    def label(self, indices: np.ndarray) -> np.ndarray:
        """Resample class indices, each class linearly, so that edges do not turn to steps."""
        oriented = torch.from_numpy(self.orientation.apply(indices).copy())
        values = torch.from_numpy(np.unique(indices))
        winners = _largest(
            (resize((oriented == v).float(), self.shape) for v in values), self.shape
        )
        return values[winners.long()].numpy()

    def mask(self, probabilities: Tensor) -> np.ndarray:
        """Turn `(K, x, y, z)` on this grid into class indices on the scan's own."""
        shape = self.orientation.shape
        winners = _largest((resize(plane, shape) for plane in probabilities), shape)
        return self.orientation.undo(winners.numpy().astype(np.uint8))


def _largest(maps: Iterable[Tensor], shape: Sequence[int]) -> Tensor:
    """An argmax that holds one map at a time, so that memory does not grow with the classes."""
    best, winners = torch.full((*shape,), -1.0), torch.zeros(*shape, dtype=torch.int16)
    for index, values in enumerate(maps):
        winners.masked_fill_(values > best, index)
        torch.maximum(best, values, out=best)
    return winners


def resize(array: Tensor, shape: Sequence[int]) -> Tensor:
    """Resample `(x, y, z)` linearly over the same field of view, without aliasing."""
    if array.shape[:2] != tuple(shape[:2]):
        slices = array.permute(2, 0, 1)[:, None]
        slices = functional.interpolate(slices, shape[:2], mode="bilinear", antialias=True)
        array = slices[:, 0].permute(1, 2, 0)
    if array.shape[2] != shape[2]:
        array = functional.interpolate(array[None], shape[1:], mode="bilinear", antialias=True)[0]
    return array


def normalise(array: np.ndarray, data: DataSettings) -> np.ndarray:
    """Scale one channel of one frame: to the range 0 to 1, or to zero mean and unit variance."""
    array = np.array(array, dtype=np.float32, order="C")
    if data.normalisation == "zscore":
        return (array - float(array.mean(dtype=float))) / (float(array.std(dtype=float)) or 1.0)
    low, high = data.window
    if data.normalisation == "percentile":
        low, high = np.percentile(array, data.percentiles).tolist()
        if low == high:  # nearly all background
            low, high = float(array.min()), float(array.max())
    return np.clip((array - low) / (high - low or 1.0), 0, 1)
