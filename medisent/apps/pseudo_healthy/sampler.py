"""Diseased patches, healthy patches and lesion masks, for pseudo-healthy synthesis."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from medisent.apps.pseudo_healthy.settings import PseudoHealthySettings
from medisent.apps.pseudo_healthy.symmetry import Reflection, find_reflection
from medisent.apps.segmentation.batch import Batch
from medisent.apps.segmentation.sampler import PatchSampler
from medisent.data.augmentation import Augmentation
from medisent.data.cache import Case
from medisent.data.cutting import Cutter, choose, cut
from medisent.errors import ManifestError


class CyclePatches(NamedTuple):
    """Patches with a lesion and without.

    Each image comes with two hints: its mirror image, or else 0, and a slice nearby.

    Attributes:
        diseased: `(n, 3, *spatial)`.
        certain: `(n,)`: whether a patch's slice is known to have a lesion.
        healthy: `(2n, 3, *spatial)`.
        masks: `(2n, *spatial)`: class indices of lesions, placed as they were in their own scans.
    """

    diseased: Tensor
    certain: Tensor
    healthy: Tensor
    masks: Tensor


class Slices(NamedTuple):
    """Some slices of a case. One that is listed more often is drawn more often."""

    case: Case
    numbers: list[int]


def _tissue(case: Case) -> np.ndarray:
    """Return how often to list each slice: not at all if it is nearly all air."""
    image = case.image()[0, ::2, ::2].astype(np.float32)
    areas = (image > image.min() + 0.1 * np.ptp(image)).sum((0, 1))
    return np.round(4 * (areas / max(areas.max(), 1)) ** 2).astype(int)


class CycleSampler:
    """Draws `CyclePatches`.

    If they are unpaired, every other subject with a lesion gives only its masks and its healthy
    slices. Of the rest, only which slices have a lesion is used.
    """

    def __init__(self, cases: Sequence[Case], cutter: Cutter, model: PseudoHealthySettings) -> None:
        self.cutter, self.model = cutter, model
        self.reflections: dict[object, Reflection] = {}
        marked = [case for case in cases if len(case.points)]
        donors = set(list(dict.fromkeys(case.person for case in marked))[::2])
        self.donors = [case for case in marked if case.person in donors or model.paired]
        self.diseased: list[Slices] = []
        self.healthy: list[Slices] = []
        # A healthy patch keeps a slice clear of any lesion, which may reach beyond its label.
        depth = 3 + [*cutter.patch_size, 0][2]
        for case in cases:
            tissue, known = _tissue(case), all(case.annotated)
            if case.healthy and len(case.points):
                raise ManifestError(
                    f"The subject {case.person[1]!r} is marked `healthy`, but its label holds a "
                    "lesion. Correct one of the two."
                )
            sick = (case.label() != 0).any((0, 1)) if any(case.annotated) else tissue > 2
            sick &= not case.healthy
            if known or case.healthy:
                free = tissue * ~ndimage.maximum_filter1d(sick, depth)
                if free.any():
                    self.healthy.append(Slices(case, np.arange(len(free)).repeat(free).tolist()))
            if sick.any() and (model.paired or case.person not in donors):
                self.diseased.append(Slices(case, np.flatnonzero(sick).tolist()))
        if not self.healthy:
            raise ManifestError(
                "No slice is known to be healthy. Add labelled scans with lesion-free slices, or "
                "rows whose column `healthy` is yes."
            )
        if not self.diseased:
            raise ManifestError(
                "Unpaired training needs two subjects with a lesion: one gives the masks. Add rows."
            )

    def draw(self, random: np.random.Generator, device: torch.device) -> CyclePatches:
        """Return the patches of one batch."""
        cutter, count = self.cutter, self.model.diseased
        warps = cutter.warps(3 * count, random)
        size, crops, certain = cutter.reach(warps), [], []
        for case, numbers in choose(self.diseased, count, random):
            (number,) = choose(numbers, 1, random)
            centre = [case.shape[1] // 2, case.shape[2] // 2, number]
            if len(case.points) and self.model.paired:
                centre = self._on_lesion(case, random)
            crops.append(
                (self._image(case, centre, size, random), torch.zeros(size, dtype=torch.int16))
            )
            certain.append(bool(len(case.points)))
        for case, numbers in choose(self.healthy, 2 * count, random):
            (donor,), (number,) = choose(self.donors, 1, random), choose(numbers, 1, random)
            place = self._on_lesion(donor, random)
            if not self.model.paired:
                place[:2] = donor.shape[1] // 2, donor.shape[2] // 2
            centre = [place[a] + (case.shape[1 + a] - donor.shape[1 + a]) // 2 for a in (0, 1)]
            mask = torch.from_numpy(cut(donor.label(), place, size).clip(0))
            crops.append((self._image(case, [*centre, number], size, random), mask))
        image, label = cutter.augmentation.transform(*cutter.warp(crops, warps, device), random)
        # Side by side, an image and its hints get one appearance.
        side_by_side = cutter.augmentation.restyle(torch.cat(image.chunk(3, 1), 2))
        image = torch.cat(side_by_side.chunk(3, 2), 1)
        known = torch.tensor(certain, device=device)
        return CyclePatches(image[:count], known, image[count:], label[count:])

    def _on_lesion(self, case: Case, random: np.random.Generator) -> list[int]:
        place = case.points[random.integers(len(case.points))].tolist()
        for axis in (0, 1):
            place[axis] += round(random.uniform(-0.15, 0.15) * self.cutter.patch_size[axis])
        return place

    def _image(
        self, case: Case, centre: list[int], size: Sequence[int], random: np.random.Generator
    ) -> Tensor:
        image, depth = case.image()[0], [*size, 1][2]
        nearby = (centre[2] + random.choice((-3, -2, 2, 3))).clip(0, image.shape[2] - 1)
        patch, neighbour = (cut(image, [*centre[:2], z], size) for z in (centre[2], nearby))
        mirrored = 0 * patch
        if self.model.gated and self.model.mirrored:
            if case.stem not in self.reflections:
                self.reflections[case.stem] = find_reflection(image)
            middle = [n // 2 for n in image.shape[:2]]
            slab = cut(image, [*middle, centre[2]], [*image.shape[:2], depth])
            mirrored = cut(self.reflections[case.stem].apply(slab), [*centre[:2], depth // 2], size)
        return torch.from_numpy(np.stack([patch, mirrored, neighbour], dtype=np.float32))


class PseudoHealthyBatch(NamedTuple):
    """Patches for the two cycles and, in paired training, labelled patches for the segmentor."""

    patches: Batch | None
    cycles: CyclePatches


class PseudoHealthySampler(PatchSampler):
    """Draws a `PseudoHealthyBatch`."""

    def __init__(
        self,
        cases: Sequence[Case],
        augmentation: Augmentation,
        model: PseudoHealthySettings,
        **options: Any,
    ) -> None:
        super().__init__(cases, augmentation, **options)
        self.paired, self.cycle_sampler = model.paired, CycleSampler(cases, self.cutter, model)

    def draw(self, random: np.random.Generator, device: torch.device) -> PseudoHealthyBatch:
        """Return one batch."""
        patches = super().draw(random, device) if self.paired else None
        return PseudoHealthyBatch(patches, self.cycle_sampler.draw(random, device))
