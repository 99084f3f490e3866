"""Small tiles from all over a scan, which show its contrast and noise but not its anatomy."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from medisent.data.augmentation import Augmentation
from medisent.data.augmentation.appearance import blur, uniform
from medisent.data.cache import Case
from medisent.data.cutting import Cutter, choose
from medisent.data.sampler import Sampler
from medisent.data.transfer import send

#: A tile's side; how many are of tissue; how many more are of the darkest parts, such as air.
SIDE, TISSUE, DARK = 8, 96, 8
#: Tissue is brighter than this, on the scale of 0 to 1.
THRESHOLD = 0.1
CURVE_STEPS = 5


class SitePatches(NamedTuple):
    """Patches `(n, 1, *spatial)`, with tiles from across each patch's scan, and site indices."""

    image: Tensor
    tiles: Tensor
    site: Tensor


def draw_tiles(image: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Return in-plane tiles `(TISSUE + DARK, SIDE, SIDE)` of a normalised scan `(x, y, z)`."""
    x, y, z = (random.integers(n, size=(6 * TISSUE, 1, 1)) for n in image.shape)
    offsets = np.arange(SIDE) - SIDE // 2
    rows = (x + offsets[:, None]).clip(0, image.shape[0] - 1)
    tiles = image[rows, (y + offsets).clip(0, image.shape[1] - 1), z].astype(np.float32)
    means = tiles.mean((1, 2))
    bright = np.flatnonzero(means >= min(THRESHOLD, means.max()))
    # The inner half, since skin and fat say more of the field of view than of the contrast.
    places = np.c_[x[bright, 0], y[bright, 0], z[bright, 0]] / image.shape
    inner = np.square(places - places.mean(0)).sum(1).argsort(kind="stable")
    bright = np.sort(bright[inner[: len(inner) // 2 + 1]])
    return tiles[[*np.resize(bright, TISSUE), *means.argsort()[:TISSUE][:: TISSUE // DARK]]]


class SiteSampler(Sampler):
    """Draws each site as often, whatever its size. A site is a domain and a modality."""

    def __init__(
        self,
        cases: Sequence[Case],
        augmentation: Augmentation,
        sites: Sequence[tuple[str, str]],
        batch_size: int,
    ) -> None:
        self.cutter, self.batch_size = Cutter(cases, augmentation), batch_size
        self.pools = [
            [case for case in cases if (case.domain, case.modality) == site] for site in sites
        ]

    def draw(self, random: np.random.Generator, device: torch.device) -> SitePatches:
        """Return one batch."""
        present = [index for index, pool in enumerate(self.pools) if pool]
        sites = random.choice(present, self.batch_size)
        cases = [choose(self.pools[site], 1, random)[0] for site in sites]
        tiles = np.stack([draw_tiles(case.image()[0], random) for case in cases])
        on_device = (send(torch.from_numpy(array), device) for array in (tiles, sites))
        return SitePatches(self.cutter.plain(cases, random, device)[0], *on_device)


def rescan(image: Tensor, tiles: Tensor, *, noise: float) -> tuple[Tensor, Tensor]:
    """Change each patch and its tiles alike, in sharpness, noise and contrast, or leave them be."""
    flat = tiles[:, :1]

    def sometimes(chance: float) -> Tensor:
        return uniform(flat, 0, 1) < chance

    softness = uniform(flat, -1.2, 1) * sometimes(0.7)
    width = uniform(flat, 0.5, 1.2)
    deviation = uniform(flat, 0, noise) * sometimes(0.5)
    slopes = (0.45 * torch.randn(len(flat), CURVE_STEPS, device=flat.device)).exp()
    knots = torch.nn.functional.pad(slopes.cumsum(1), (1, 0)) / slopes.sum(1, keepdim=True)
    power, curved = uniform(flat, -0.5, 0.5).exp(), sometimes(0.75)

    def changed(voxels: Tensor) -> Tensor:
        def each(values: Tensor) -> Tensor:
            return values.view(-1, *[1] * (voxels.ndim - 1))

        voxels = torch.lerp(voxels, blur(voxels, each(width)), each(softness))
        voxels = (voxels + each(deviation) * torch.randn_like(voxels)).abs().clamp(max=1)
        places = (voxels ** each(power)).flatten(1) * CURVE_STEPS
        below = places.long().clamp(max=CURVE_STEPS - 1)
        mapped = torch.lerp(knots.gather(1, below), knots.gather(1, below + 1), places - below)
        return torch.where(each(curved), mapped.view(voxels.shape), voxels)

    return changed(image), changed(tiles)
