"""Resampling onto the network's grid and back, for both training and inference."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor
from torch.nn import functional

from medisent import limits
from medisent.data.orientation import Orientation
from medisent.data.settings import ANY_CT, DataSettings
from medisent.data.units import in_hounsfield_units, sample, suv_scale
from medisent.errors import ImageError
from medisent.io.resample import check_overlap, resample
from medisent.io.volume import Volume
from medisent.slabs import along_z, slices_in_slab

#: A mask is made so many voxels at a time, so that little memory is needed beside its input.
SLAB_VOXELS = 2**22
#: A larger scan is scaled by every second voxel along each axis.
MOST_SCALING_VOXELS = 2**25
#: As one value fills this much of a scan, its share of the voxels that set the scale falls to this.
#: The fall is gradual, so that two scans on either side of a limit are not scaled differently.
FILLED, FILL_KEPT = (0.6, 0.9), (0.6, 0.02)


class NetworkGrid(NamedTuple):
    """A scan's field of view, oriented and at the network's spacing."""

    orientation: Orientation
    shape: tuple[int, ...]

    @classmethod
    def of(cls, volume: Volume, spacing_mm: Sequence[float]) -> "NetworkGrid":
        """Return a scan's grid at a spacing. With two spacings, the slices are not resampled."""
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
        arrays = (
            normalise(self.orientation.apply(volume.array), for_scan(volume, data, index))
            for index, volume in enumerate(channels)
        )
        resized = [resize(torch.from_numpy(array), self.shape) for array in arrays]
        return torch.stack(resized) if resized[1:] else resized[0][None]

    def label(self, indices: np.ndarray, *, is_sparse: bool = False) -> np.ndarray:
        """Resample class indices, each class linearly, so that edges do not turn to steps.

        In a sparse label, a drawn slice outweighs the ignored ones that it is merged with.
        """
        oriented = torch.from_numpy(self.orientation.apply(indices).copy())
        values = torch.from_numpy(np.unique(indices))
        weights = torch.where((values < 0) & is_sparse, 0.2, 1.0)
        shares = (resize((oriented == value).float(), self.shape) for value in values)
        winners = _largest(share * weight for share, weight in zip(shares, weights, strict=True))
        return values[winners.long()].numpy()

    def with_every_piece(self, label: np.ndarray, indices: np.ndarray) -> np.ndarray:
        """Restore a voxel of each component of `indices` that resampling has lost in `label`."""
        if self.shape == self.orientation.shape:
            return label
        oriented, label = self.orientation.apply(indices), label.copy()
        scales = np.divide(self.shape, oriented.shape)
        for index, box in enumerate(ndimage.find_objects(oriented.clip(min=0)), 1):
            if box is None:
                continue
            pieces, count = ndimage.label(oriented[box] == index, np.ones((3, 3, 3)))
            numbers, places = pieces[pieces > 0], np.nonzero(pieces)
            targets = tuple(
                ((along + axis.start + 0.5) * scale).astype(int)
                for along, axis, scale in zip(places, box, scales, strict=True)
            )
            left = np.bincount(numbers[label[targets] == index], minlength=count + 1)
            for number in np.flatnonzero(left[1:] == 0) + 1:
                voxels = np.stack([along[numbers == number] for along in targets], 1)
                candidates, votes = np.unique(voxels, axis=0, return_counts=True)
                label[tuple(candidates[votes.argmax()])] = index
        return label

    def mask(self, probabilities: Tensor) -> np.ndarray:
        """Turn `(K, x, y, z)` on this grid into class indices on the scan's own."""
        return self.orientation.undo(_winners(probabilities, self.orientation.shape))

    def mask_of_slabs(
        self, slabs: Iterator[Tensor], confidence: float | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return class indices from probabilities in slabs, and where each class is confident."""
        *plane, depth = shape = self.orientation.shape
        mask = np.zeros(shape, np.uint8, order="F")
        is_confident, start = np.zeros_like(mask, bool), 0
        if depth != self.shape[2]:
            count = slices_in_slab(len(first := next(slabs)), self.shape)
            slabs = along_z(itertools.chain([first], slabs), self.shape[2], depth, count)
        for slab in slabs:
            size, part = (*plane, slab.shape[3]), np.s_[..., start : start + slab.shape[3]]
            mask[part], start = _winners(slab, size), start + slab.shape[3]
            if confidence and mask[part].any():
                is_confident[part] = (resize(slab[1:].amax(0), size) >= confidence).numpy()
        return self.orientation.undo(mask), self.orientation.undo(is_confident)

    def values(self, array: Tensor) -> np.ndarray:
        """Resample `(x, y, z)` from this grid to the scan's own."""
        return self.orientation.undo(resize(array, self.orientation.shape).numpy())

    def displacement_mm(self, field: Tensor, affine: np.ndarray) -> np.ndarray:
        """Turn `(3, x, y, z)` in this grid's voxels into `(x, y, z, 3)` in RAS, on the scan's."""
        order, flips, shape, _ = self.orientation
        scales = [(1 - 2 * (a in flips)) * shape[a] / self.shape[a] for a in range(3)]
        steps_mm = (affine[:3, list(order)] * scales).astype(np.float32)
        return np.stack([self.values(component) for component in field], -1) @ steps_mm.T


def pair_on_grid(moving: Volume, fixed: Volume, data: DataSettings) -> tuple[NetworkGrid, Tensor]:
    """Return the fixed scan's grid, and both scans on it as their headers place them."""
    grid, shape = NetworkGrid.of(fixed, data.spacing_mm or ()), fixed.array.shape
    values = normalise(moving.array, data)
    placed, beyond = values, np.zeros(shape, bool)
    if values.shape != shape or not np.allclose(moving.affine, fixed.affine):
        placed = resample(Volume(values, moving.affine), shape, fixed.affine, outside=np.nan)
        check_overlap(moving, fixed, beyond := np.isnan(placed), ("moving", "fixed"))
    # Both end where the moving scan does, or its edge would be matched to some tissue's.
    both = (
        np.where(beyond, np.nanmin(array), array)
        for array in (placed, normalise(fixed.array, data))
    )
    oriented = (torch.from_numpy(grid.orientation.apply(array).copy()) for array in both)
    return grid, torch.stack([resize(image, grid.shape) for image in oriented])


def _winners(probabilities: Tensor, shape: Sequence[int]) -> np.ndarray:
    """Return the most probable class of each voxel, on a grid of this shape over the same view."""
    mask = np.zeros(shape, np.uint8, order="F")
    # Where the background has over half of the probability, it wins: only the rest is done.
    if not (contested := probabilities[0].amin(2) <= 0.5).any():
        return mask
    if probabilities.shape[1:] == tuple(shape):
        x, y = _span(contested.any(1)), _span(contested.any(0))
        mask[x, y] = _largest(iter(probabilities[:, x, y])).numpy()
        return mask
    (x, from_x, rows), (y, from_y, columns) = (
        _reach(contested.any(1 - axis), shape[axis]) for axis in (0, 1)
    )
    count = max(SLAB_VOXELS // (len(columns) * shape[2]), 1)
    for start in range(0, len(rows), count):
        slab_rows = rows[start : start + count]
        used = _span(slab_rows.any(0))
        slab = probabilities[:, from_x, from_y][:, used]
        maps = (_resampled(plane, slab_rows[:, used], columns, shape[2]) for plane in slab)
        mask[x, y][start : start + count] = _largest(maps).numpy()
    return mask


def _reach(marked: Tensor, size: int) -> tuple[slice, slice, Tensor]:
    """Return the resized voxels that marked voxels reach on an axis, with sources and weights."""
    weights = resize(torch.eye(len(marked))[..., None], (size, len(marked), 1))[..., 0]
    reached = _span(weights[:, marked].any(1))
    sources = _span(weights[reached].any(0))
    return reached, sources, weights[reached, sources]


def _span(used: Tensor) -> slice:
    return slice(int(used.nonzero().min()), int(used.nonzero().max()) + 1)


def _resampled(values: Tensor, rows: Tensor, columns: Tensor, depth: int) -> Tensor:
    """Resample `(x, y, z)` by these weights. The floor keeps out denormals, which are slow."""
    planes = rows @ values.permute(2, 0, 1).float().clamp(min=1e-12) @ columns.T
    return resize(planes.permute(1, 2, 0), (len(rows), len(columns), depth))


def _largest(maps: Iterator[Tensor]) -> Tensor:
    """Return the argmax over maps, holding one map at a time so that memory stays bounded."""
    best = next(maps)
    winners = torch.zeros_like(best, dtype=torch.int16)
    for index, values in enumerate(maps, 1):
        winners = torch.maximum(winners, (values > best).short().mul_(index))
        best = torch.maximum(values, best)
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


def for_scan(volume: Volume, data: DataSettings, channel: int = 0) -> DataSettings:
    """Return the settings that normalise a channel, with a window in SUV in the PET's own units."""
    data = data.of_channel(channel)
    if not (data.suv and data.normalisation == "window"):
        return data
    factor, (low, high) = suv_scale(volume), data.window
    return data.model_copy(update={"window": (low / factor, high / factor)})


def normalise(array: np.ndarray, data: DataSettings) -> np.ndarray:
    """Scale one channel of one frame: to the range 0 to 1, or to zero mean and unit variance."""
    array = np.array(array, dtype=np.float32, order="K")
    zero, unit = intensity_scale(array, data)
    array -= zero
    array /= unit
    return array if data.normalisation == "zscore" else array.clip(0, 1, out=array)


def intensity_scale(array: np.ndarray, data: DataSettings) -> tuple[float, float]:
    """Return the value that `normalise` takes to 0, and the difference that it takes to 1."""
    if array.size > MOST_SCALING_VOXELS and array.ndim == 3:
        array = array[::2, ::2, ::2]
    if data.masked and data.normalisation != "window" and not _is_ct_among_others(array, data):
        array = _with_less_fill(array)
    if data.normalisation == "zscore":
        return float(array.mean(dtype=float)), float(array.std(dtype=float)) or 1.0
    low, high = data.window
    if _is_ct_among_others(array, data):
        low, high = data.channel_windows[ANY_CT]
    elif data.normalisation == "percentile":
        low, high = np.percentile(array.ravel("K"), data.percentiles).tolist()
        if low == high:  # nearly all background
            low, high = float(array.min()), float(array.max())
    return low, high - low or 1.0


def _with_less_fill(array: np.ndarray) -> np.ndarray:
    """Return a masked scan's values, with most voxels of its fill value left out."""
    fill = np.median(voxels := sample(array))
    if (share := np.mean(voxels == fill)) <= FILLED[0]:
        return array
    inside, kept = array[array != fill], np.interp(share, FILLED, FILL_KEPT)
    filling = np.full(math.ceil(len(inside) * kept / (1 - kept)), fill, array.dtype)
    return np.concatenate([inside, filling]) if len(inside) else array


def _is_ct_among_others(array: np.ndarray, data: DataSettings) -> bool:
    """Return whether a scan gets the CT window, judged by its voxels and not by its `modality`."""
    wanted = ANY_CT in data.channel_windows and not data.channels and array.size
    return bool(wanted) and in_hounsfield_units(sample(array))
