"""Unpaired patches of two modalities, for a translator."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from medisent.apps.segmentation.batch import Batch
from medisent.apps.segmentation.sampler import PatchSampler
from medisent.data.augmentation import Augmentation
from medisent.data.cache import Case
from medisent.data.cutting import Cutter, choose
from medisent.data.sampler import Sampler


class UnpairedBatch(NamedTuple):
    """Unpaired patches: the first half of the source modality, and the second of the target.

    Attributes:
        image: `(2n, 1, *spatial)`, with the scans' own appearance.
        restyled: Those patches with another appearance.
        side: `(2n,)`: 0 for the source, and 1 for the target.
        label: Of the source's patches, as in a batch.
        annotated: `(n, classes)`: which classes each of those labels.
    """

    image: Tensor
    restyled: Tensor
    side: Tensor
    label: Tensor
    annotated: Tensor


class UnpairedSampler(Sampler):
    """Draws patches independently, so that a subject's two modalities are never paired."""

    def __init__(self, cases: Sequence[Case], cutter: Cutter, count: int) -> None:
        self.cutter, self.count = cutter, count
        labelled = [case for case in cases if any(case.annotated)]
        source = labelled or [case for case in cases if case.modality == cutter.data.source]
        self.pools = source, [case for case in cases if case.modality == cutter.data.target]

    def draw(self, random: np.random.Generator, device: torch.device) -> UnpairedBatch:
        """Return `count` patches of each modality."""
        count = self.count
        cases = [case for pool in self.pools for case in choose(pool, count, random)]
        image, label = self.cutter.plain(cases, random, device)
        side = torch.arange(2, device=device).repeat_interleave(count)
        annotated = torch.tensor([case.annotated for case in cases[:count]], device=device)
        restyled = self.cutter.augmentation.restyle(image)
        return UnpairedBatch(image, restyled, side, label[:count], annotated)


class MUNITBatch(NamedTuple):
    """Patches for the segmentor, and others for the translator."""

    patches: Batch
    unpaired: UnpairedBatch


class MUNITSampler(PatchSampler):
    """Draws a `MUNITBatch`, with `translated` unpaired patches of each modality."""

    def __init__(
        self, cases: Sequence[Case], augmentation: Augmentation, *, translated: int, **options: Any
    ) -> None:
        super().__init__(cases, augmentation, **options)
        self.unpaired = UnpairedSampler(cases, self.cutter, translated)

    def draw(self, random: np.random.Generator, device: torch.device) -> MUNITBatch:
        """Return one batch."""
        return MUNITBatch(super().draw(random, device), self.unpaired.draw(random, device))
