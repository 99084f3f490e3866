"""Batches of views: at random, balanced over a category, in groups, or in pairs in time order."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from medisent.data.augmentation import Augmentation, RandWarp
from medisent.data.cutting import Cutter, choose
from medisent.data.manifests.attributes import cell, moment, spelling
from medisent.data.manifests.manifest import Row
from medisent.data.sampler import Sampler
from medisent.data.transfer import send
from medisent.data.views import Sampling, Views
from medisent.errors import ManifestError


def stored_size(augmentation: Augmentation) -> tuple[int, ...]:
    """Return the size of views that hold every warped patch."""
    data, warp = augmentation.data, augmentation.warp
    angle = math.radians(min(warp.rotation_degrees, 45))
    reach = warp.zoom * (math.cos(angle) + math.sin(angle))
    return tuple(n + 2 * math.ceil(n * (reach - 1) / 2) for n in data.patch_size or ())


def _pools(count: int, key: Callable[[int], Hashable]) -> dict[Hashable, list[int]]:
    pools = defaultdict(list)
    for index in range(count):
        pools[key(index)].append(index)
    return pools


class ViewBatch(NamedTuple):
    """Augmented views.

    Attributes:
        image: `(B, C, *spatial)`.
        domain: `(B,)`: indices into the sorted domains of the training rows.
        attributes: `(B, A)`, with NaN where one is unknown.
        visits: `(n, T, C, *spatial)`, views in time order: two, if `Sampling.time` is set.
    """

    image: Tensor
    domain: Tensor
    attributes: Tensor
    visits: Tensor | None = None


class ViewSampler(Sampler):
    """Draws batches of views."""

    def __init__(
        self,
        views: Views,
        rows: Sequence[Row],
        augmentation: Augmentation,
        *,
        batch_size: int,
        sampling: Sampling,
    ) -> None:
        self.views, self.batch_size, self.sampling = views, batch_size, sampling
        self.augmentation, self.cutter = augmentation, Cutter([], augmentation)
        self.owners = [rows[index] for index in views.rows]
        self.domains = np.unique([row.domain for row in self.owners], return_inverse=True)[1]
        self.pools: list[Sequence[int]] = [range(len(self.owners))]
        if sampling.balanced:
            levels = _pools(len(self.owners), lambda index: str(views.values[index, 0]))
            if len(set(levels) - {"nan"}) < 2:
                raise ManifestError(
                    "All training views are of one class, so there is nothing to learn. Check the "
                    "labels, and that data.patch_size holds what they mark."
                )
            self.pools = [pool for key, pool in levels.items() if sampling.unknown or key != "nan"]
        if sampling.group:
            self.pools = self._groups(sampling.group)
        self.pairs = self._in_time_order(sampling.time) if sampling.time else []

    def _groups(self, name: str) -> list[Sequence[int]]:
        def key(index: int) -> Hashable:
            row = self.owners[index]
            return row.person if name == "subject" else spelling(cell(row, name)) or index

        pools = _pools(len(self.owners), key).values()
        if not 1 < len(pools) < len(self.owners):
            raise ManifestError(
                f"model.group is {name!r}, but that does not divide the training views into "
                "groups of several. Name an attribute that some rows share."
            )
        return [*pools]

    def _in_time_order(self, name: str) -> list[tuple[int, int]]:
        """Pair each view with the one at its depth in each later scan of its subject."""
        scans = _pools(len(self.owners), lambda index: int(self.views.rows[index])).values()
        visits, depths, pairs = defaultdict(list), self.views.depths, []
        for scan_views in scans:
            row = self.owners[scan_views[0]]
            visits[row.person, row.modality, row.phase].append((moment(row, name), scan_views))
        for series in visits.values():
            for early, late in ((a, b) for s, a in series for t, b in series if s < t):
                nearest = np.abs(depths[early, None] - depths[late]).argmin(1)
                pairs += [(index, late[at]) for index, at in zip(early, nearest, strict=True)]
        if not pairs:
            raise ManifestError(
                f"model.time is {name!r}, but no training subject has two scans of one modality "
                "and phase that differ in it. Fill in that column, or leave model.time unset."
            )
        return pairs

    def draw(self, random: np.random.Generator, device: torch.device) -> ViewBatch:
        """Return one batch, using `random` and torch's generator."""
        size = self.sampling.group_size
        pools = choose(self.pools, max(self.batch_size // size, 1), random)
        places = random.random((len(pools), size)).tolist()
        chosen = [
            p[int(at * len(p))] for p, shares in zip(pools, places, strict=True) for at in shares
        ]
        image, visits = self._augmented(np.array(chosen)[:, None], random, device), None
        if self.pairs:
            pairs = np.array(choose(self.pairs, max(self.batch_size // 4, 1), random))
            visits = self._augmented(pairs, random, device)
        domain, values = (
            send(torch.from_numpy(array[chosen]), device)
            for array in (self.domains, self.views.values)
        )
        return ViewBatch(image[:, 0], domain, values, visits)

    def _augmented(
        self, chosen: np.ndarray, random: np.random.Generator, device: torch.device
    ) -> Tensor:
        """Return augmented views `(n, k, C, *patch)` of indices `(n, k)`, one warp a row."""
        augmentation = self.augmentation
        image = torch.from_numpy(self.views.images[chosen]).float().flatten(1, 2)
        if augmentation.on_crops or augmentation.warp != RandWarp() or augmentation.data.mirror:
            blank = torch.zeros(image.shape[2:], dtype=torch.int16)
            crops = [augmentation.on_crop(v, blank, augmentation.draw(random)) for v in image]
            image = self.cutter.warp(crops, self.cutter.warps(len(crops), random), device)[0]
        else:
            image = send(image, device)
        if augmentation.on_patches:
            image = augmentation(image, torch.zeros_like(image[:, 0]), random)[0]
        return image.unflatten(1, (chosen.shape[1], -1))
