"""Cutting randomly placed and warped patches from cached scans."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from medisent.data.augmentation import Augmentation
from medisent.data.augmentation.warps import random_bends, random_swellings, warp
from medisent.data.cache import Case
from medisent.data.transfer import send

Item = TypeVar("Item")


def choose(pool: Sequence[Item], count: int, random: np.random.Generator) -> list[Item]:
    """Return random items, drawn with replacement."""
    return [pool[index] for index in random.integers(max(len(pool), 1), size=count)]


def _stacked(crops: Sequence[Tensor], device: torch.device) -> Tensor:
    """Stack crops on the device, in one copy unless some crops are there already."""
    if all(crop.device.type == "cpu" for crop in crops):
        return send(torch.stack(list(crops)), device)
    return torch.stack([send(crop, device) for crop in crops])


def cut(array: np.ndarray, centre: Sequence[int], size: Sequence[int]) -> np.ndarray:
    """Cut a box from `(..., x, y, z)`, with zeros outside. A 2D size gives the centre's slice."""
    if len(size) == 2:
        array = array[..., centre[2]]
    box = np.zeros((*array.shape[: -len(size)], *size), array.dtype, order="F")
    source, target = ([slice(None)] * (array.ndim - len(size)) for _ in range(2))
    for middle, width, length in zip(centre, size, array.shape[-len(size) :], strict=False):
        start = middle - width // 2
        low = min(max(start, 0), length)
        high = max(min(start + width, length), low)
        source.append(slice(low, high))
        target.append(slice(low - start, high - start))
    box[tuple(target)] = array[tuple(source)]
    return box


def cut_mirrored(array: np.ndarray, centre: Sequence[int], size: Sequence[int]) -> np.ndarray:
    """Cut a patch, mirrored beyond the scan's edges, since a critic would notice black corners."""
    if len(size) == 2:
        array = array[..., centre[2]]
    for axis, (middle, width) in enumerate(zip(centre, size, strict=False), -len(size)):
        length = array.shape[axis]
        places = (np.arange(width) + middle - width // 2) % (2 * length)
        array = array.take(np.minimum(places, 2 * length - 1 - places), axis)
    return array


class Cutter:
    """Cuts patches: draws random warps, cuts crops large enough for them, and warps the crops."""

    def __init__(self, cases: Sequence[Case], augmentation: Augmentation) -> None:
        self.augmentation, self.data = augmentation, augmentation.data
        self.patch_size = self.data.patch_size or []
        self.spacings_mm = sorted({round(case.spacing_mm, 2) for case in cases})

    def warps(self, count: int, random: np.random.Generator) -> np.ndarray:
        """Return a random affine matrix for each patch."""
        return self.augmentation.warp.matrices(count, self.data, random, self.spacings_mm)

    def plain(
        self, cases: Sequence[Case], random: np.random.Generator, device: torch.device
    ) -> tuple[Tensor, Tensor]:
        """Return warped patches, without medisent's intensity augmentations."""
        warps = self.warps(len(cases), random)
        size, crops = self.reach(warps), []
        for case in cases:
            centre, label = self.centre(case, random), np.zeros(size, np.int16)
            image = cut_mirrored(case.image(int(random.integers(case.frames))), centre, size)
            if any(case.annotated):
                label = cut_mirrored(case.label(), centre, size)
            crops.append((torch.from_numpy(image).float(), torch.from_numpy(label)))
        return self.augmentation.transform(*self.warp(crops, warps, device), random)

    def reach(self, warps: np.ndarray) -> list[int]:
        """Return a crop size that holds every warped patch, and has the patch's parity."""
        reach = (np.abs(warps) @ self.patch_size).max(axis=0)
        margins = np.ceil((reach - self.patch_size) / 2 - 1e-6).astype(int)
        return (2 * margins + self.patch_size).tolist()

    def warp(
        self,
        crops: Sequence[tuple[Tensor, Tensor]],
        warps: np.ndarray,
        device: torch.device,
    ) -> tuple[Tensor, Tensor]:
        """Warp crops of an image and its label, and return the patches."""
        images, labels = (_stacked(part, device).float() for part in zip(*crops, strict=True))
        geometry, size = self.augmentation.warp, self.patch_size
        bends, matrices = None, send(torch.from_numpy(warps).float(), device)
        if geometry.swell:
            bends = random_swellings(warp(images, labels, matrices, size)[1], geometry.swell)
        if elastic := max(geometry.elastic, geometry.bigaug):
            more = send(random_bends(len(crops), size, elastic), device)
            bends = more if bends is None else bends + more
        return warp(images, labels, matrices, size, bends)

    def centre(self, case: Case, random: np.random.Generator) -> list[int]:
        """Draw a patch's centre, most often near one of the case's labelled points.

        A labelled scan's other patches teach what is background, so they cover its edges and
        corners at least as often as its middle.
        """
        anywhere, jitter, (on_structure, any_slice, which) = random.random((3, 3)).tolist()
        point = None
        if len(case.points) and on_structure < self.data.foreground:
            point = case.points[int(which * len(case.points))].tolist()
        centre = []
        for axis, (length, width) in enumerate(
            zip(case.shape[1:], [*self.patch_size, 1], strict=False)
        ):
            # The patch may overhang the scan a little, since windows do at inference.
            margin = min(width, length) * 3 // 8
            first = -(width // 2) if any(case.annotated) else margin
            place = first + int(anywhere[axis] * (length - 2 * first))
            # Half of the 2D patches take any slice: those beyond a structure teach where it ends.
            if point and (width > 1 or any_slice < 0.5):
                place = point[axis] + round((jitter[axis] - 0.5) * 0.4 * width)
            centre.append(min(max(place, margin), length - margin - 1))
        return centre
