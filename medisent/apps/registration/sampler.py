"""Unpaired patches for the translator, and misaligned pairs for the matcher."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from medisent.apps.registration.settings import RegistrationSettings
from medisent.apps.translation.sampler import UnpairedBatch, UnpairedSampler
from medisent.data.augmentation import Augmentation
from medisent.data.cache import Case
from medisent.data.cutting import Cutter, choose
from medisent.data.sampler import Sampler
from medisent.fields import random_fields, warp


class RegistrationBatch(NamedTuple):
    """`pairs` is `(n, 2, *spatial)`: a moving image and a fixed one, if a subject has both."""

    unpaired: UnpairedBatch
    pairs: Tensor | None


class RegistrationSampler(Sampler):
    """Draws a `RegistrationBatch`. Each of `pairs` is a case with both scans as its channels."""

    def __init__(
        self,
        cases: Sequence[Case],
        pairs: Sequence[Case],
        augmentation: Augmentation,
        model: RegistrationSettings,
    ) -> None:
        self.cutter, self.pairs, self.model = Cutter(cases, augmentation), pairs, model
        self.unpaired = UnpairedSampler(cases, self.cutter, model.translated)

    def draw(self, random: np.random.Generator, device: torch.device) -> RegistrationBatch:
        """A pair's moving image gets a random warp, which is then forgotten."""
        unpaired = self.unpaired.draw(random, device)
        if not self.pairs:
            return RegistrationBatch(unpaired, None)
        cases = choose(self.pairs, self.model.pairs, random)
        moving, fixed = self.cutter.plain(cases, random, device)[0].chunk(2, 1)
        field = random_fields(moving, self.model.warp_voxels, self.cutter.data.spacing_mm or ())
        return RegistrationBatch(unpaired, torch.cat([warp(moving, field), fixed], 1))
