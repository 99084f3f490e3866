"""Batches of random 2D or 3D patches from the cache."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from medisent.data.artefacts import Artefacts
from medisent.data.augmentation import random_warps, restyle, warp
from medisent.data.cache import Case
from medisent.data.classes import IGNORED
from medisent.data.settings import DataSettings


class Streams(NamedTuple):
    """What a method needs in a batch beside the labelled patches.

    Attributes:
        unlabelled: How many patches of unlabelled rows, if there are such rows.
        restyled: How many labelled patches come in a second style too. If any do, so do all the
            unlabelled ones.
    """

    unlabelled: int = 0
    restyled: int = 0


class Batch(NamedTuple):
    """Augmented patches: first the unlabelled ones, then the labelled ones.

    Attributes:
        image: `(B, C, *spatial)`.
        label: Class indices `(B, *spatial)`: 0 is background, and -1 is ignored.
        annotated: `(B, classes)`: which classes each patch labels, background not counted.
        restyled: The first few images again, with the same geometry and another appearance.
        domain: `(B,)`: indices into the sorted domains of the training rows.
        modality: `(B,)`: likewise.
        unlabelled: How many of the patches are unlabelled.
    """

    image: Tensor
    label: Tensor
    annotated: Tensor
    restyled: Tensor
    domain: Tensor
    modality: Tensor
    unlabelled: int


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


class Patches:
    """Draws batches. A batch depends on the generators' states alone, so runs can resume."""

    def __init__(
        self, cases: Sequence[Case], data: DataSettings, *, batch_size: int, streams: Streams
    ) -> None:
        assert data.patch_size is not None
        assert data.spacing_mm is not None
        self.labelled = [case for case in cases if any(case.annotated)]
        self.unlabelled = [case for case in cases if not any(case.annotated)]
        self.domains = sorted({case.domain for case in cases})
        self.modalities = sorted({case.modality for case in cases})
        self.data, self.batch_size, self.streams = data, batch_size, streams
        self.patch_size = data.patch_size
        self.artefacts = Artefacts(data.artefacts or {}, data.spacing_mm)

    def draw(self, random: np.random.Generator, device: torch.device) -> Batch:
        """Return one batch, using `random` and torch's generator."""
        unlabelled = self.streams.unlabelled if self.unlabelled else 0
        cases = [
            pool[index]
            for pool, count in ((self.unlabelled, unlabelled), (self.labelled, self.batch_size))
            for index in random.integers(max(len(pool), 1), size=count)
        ]
        warps = random_warps(len(cases), self.data, random)
        # Crops hold every warped patch, and share its parity so that no warp means no blur.
        reach = (np.abs(warps) @ self.patch_size).max(axis=0)
        size = 2 * np.ceil((reach - self.patch_size) / 2 - 1e-6).astype(int) + self.patch_size
        crops = [self._crop(case, size.tolist(), random) for case in cases]
        images, labels = (torch.stack(part).to(device) for part in zip(*crops, strict=True))
        image, label = warp(
            images, labels, torch.from_numpy(warps).float().to(device), self.patch_size
        )
        label[:unlabelled] = IGNORED
        twice = self.streams.restyled and min(unlabelled + self.streams.restyled, len(cases))
        styled = restyle(torch.cat([image, image[:twice]]), self.data)
        return Batch(
            image=styled[: len(cases)],
            label=label,
            annotated=torch.tensor([case.annotated for case in cases], device=device),
            restyled=styled[len(cases) :],
            domain=torch.tensor([self.domains.index(c.domain) for c in cases], device=device),
            modality=torch.tensor(
                [self.modalities.index(c.modality) for c in cases], device=device
            ),
            unlabelled=unlabelled,
        )

    def _crop(
        self, case: Case, size: Sequence[int], random: np.random.Generator
    ) -> tuple[Tensor, Tensor]:
        image = case.image(int(random.integers(case.frames)))
        centre = self._centre(case, random)
        label = cut(case.label(), centre, size) if any(case.annotated) else np.zeros(size, np.int16)
        patch = torch.from_numpy(cut(image, centre, size)).float()
        return self.artefacts(patch, torch.from_numpy(label), random)

    def _centre(self, case: Case, random: np.random.Generator) -> list[int]:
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
            place = margin + int(anywhere[axis] * (length - 2 * margin))
            # Half of the 2D patches take any slice: those beyond a structure teach where it ends.
            if point and (width > 1 or any_slice < 0.5):
                place = point[axis] + round((jitter[axis] - 0.5) * 0.4 * width)
            centre.append(min(max(place, margin), length - margin - 1))
        return centre
