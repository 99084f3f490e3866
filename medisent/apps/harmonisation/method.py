"""Rendering a scan in another site's contrast. See `docs/concepts/harmonisation.md`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import l1_loss, one_hot

from medisent.apps.harmonisation.layers import FEWEST_SUBJECTS, Layered, SiteStyle
from medisent.apps.harmonisation.sampler import DARK, SitePatches, SiteSampler, draw_tiles, rescan
from medisent.apps.harmonisation.settings import HarmonisationSettings
from medisent.data.cache import Case, cache_rows
from medisent.data.cutting import cut_mirrored
from medisent.data.planning.plan import Plan
from medisent.data.settings import DataSettings
from medisent.engine.method import Mapper, Method, Update
from medisent.engine.record import Record
from medisent.engine.weights import weights_sha256
from medisent.fields import smooth
from medisent.losses.adversarial import least_squares
from medisent.losses.alignment import structure_distance
from medisent.metrics.similarity import psnr
from medisent.networks.critics import patch_critic
from medisent.networks.harmoniser import HarmonisingNet, measure_tiles
from medisent.progress import track
from medisent.runs import folder as runs

#: The most scans that a site's style is read from.
MOST_SCANS = 40


class HarmonisationMethod(Method):
    """Learns contrast from simulated pairs of scans, and each site's contrast from a critic."""

    Settings = HarmonisationSettings
    MODEL = "medisent.apps.harmonisation.model:HarmonisationModel"
    network: HarmonisingNet
    seen: Tensor
    alike: Tensor

    def __init__(
        self, model: HarmonisationSettings, data: DataSettings, network: HarmonisingNet
    ) -> None:
        super().__init__(model, data, network)
        self.sites = sites = tuple(site.key for site in model.sites or ()) or (("a", ""), ("b", ""))
        self.critic = patch_critic(model.spatial_dims, 2, [16, 32, 48], len(sites), bounded=False)
        self.register_buffer("seen", torch.zeros(len(sites), 1))
        alike = [[float(a[1] == b[1]) * (1 if a != b else 0.2) for b in sites] for a in sites]
        self.register_buffer("alike", torch.tensor(alike), persistent=False)

    def sampler(self, plan: Plan, cache: Path, batch_size: int) -> SiteSampler:
        """Return the sampler of training patches."""
        return SiteSampler(
            cache_rows(plan.training, plan, cache), self.augmentation, self.sites, batch_size
        )

    def finish(
        self, folder: Path, record: Record, sampler: SiteSampler, validation: Sequence[Any]
    ) -> None:
        """Store the style of each site that has enough subjects."""
        sites = [self._style(pool) for pool in track(sampler.pools, "Reading the sites' styles")]
        runs.write_fitted(folder / runs.STYLES, {"sites": sites}, weights_sha256(record.kept))

    def _style(self, cases: Sequence[Case]) -> dict[str, Any] | None:
        if len({case.person for case in cases}) < FEWEST_SUBJECTS:
            return None
        spacing_mm, some = self.data.spacing_mm or (), cases[:: -(-len(cases) // MOST_SCANS)]
        return SiteStyle.of(Layered.of(case.image()[0], spacing_mm[:2]) for case in some)._asdict()

    def groups(self) -> dict[str, list[nn.Module]]:
        """Return the modules of each optimizer update; the critic has its own update."""
        return super().groups() | {"critic": [self.critic]}

    def step(self, batch: SitePatches, progress: float) -> Iterator[Update]:
        """Yield the losses of translating between simulated scanners, and between real sites."""
        (image, tiles, site), network = batch, self.network
        count = min(self.model.translated, len(image))
        first, second = (
            rescan(image, tiles, noise=deviation) for deviation in (self.model.added_noise, 0)
        )
        of_original, of_first, of_second = (
            measure_tiles(t, DARK) for t in (tiles, first[1], second[1])
        )
        self._remember(of_original, site)
        target = (
            self.alike[site[:count]] / torch.empty_like(self.alike[site[:count]]).exponential_()
        ).argmax(1)
        maps = network.anatomy(
            torch.cat([first[0], image[:count]]), torch.cat([of_first, of_original[:count]])
        )
        rendered = network.render(maps, torch.cat([of_second, network.typical[target]]))
        rebuilt, translated = rendered.split([len(image), count])
        terms = {
            "reconstruction": l1_loss(rebuilt, second[0]),
            "invariance": l1_loss(maps[:count], maps[len(image) :]),
            "realism": least_squares(self._judged(translated, target), target=1),
            "structure": structure_distance(translated, image[:count]),
        }
        yield Update("network", terms)
        scores = self._judged(torch.cat([image, translated.detach()]), torch.cat([site, target]))
        real, fake = scores.split([len(image), count])
        yield Update(
            "critic", {"critic": least_squares(real, target=1) + least_squares(fake, target=0)}
        )

    def _judged(self, image: Tensor, site: Tensor) -> Tensor:
        """Return the critic's scores of images.

        The critic also gets the fine detail, enlarged, where sites differ most.
        """
        scores = self.critic(torch.cat([4 * image - 1.5, 20 * (image - smooth(image, 1.0))], 1))
        return (scores.flatten(2) * one_hot(site, len(self.seen))[..., None]).sum(1)

    @torch.no_grad()
    def _remember(self, measures: Tensor, site: Tensor) -> None:
        members = one_hot(site, len(self.seen)).T.float()
        counts, typical = members.sum(1, keepdim=True), self.network.typical
        self.seen += counts
        sums = (members[..., None] * measures).sum(1)
        typical += (sums - counts * typical) / self.seen.clamp(min=1)

    def validate(self, cases: Sequence[Any], each: Mapper = map) -> dict[str, float]:
        """The PSNR with which each scan's middle is recovered from a simulated scanner's copy."""
        return {"psnr": float(np.mean(list(each(self._recovered, cases))))} if cases else {}

    def _recovered(self, case: Case) -> float:
        scan, device = case.image(), self.seen.device
        patch = cut_mirrored(scan, [n // 2 for n in scan.shape[1:]], self.data.patch_size or ())
        given = patch, draw_tiles(scan[0], np.random.default_rng(0))
        image, tiles = (torch.tensor(array).float().expand(8, *array.shape) for array in given)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            changed, its_tiles = rescan(image, tiles, noise=self.model.added_noise)
        source, target = (
            measure_tiles(scan_tiles.to(device), DARK) for scan_tiles in (its_tiles, tiles)
        )
        made = self.network.render(self.network.anatomy(changed.to(device), source), target)
        return float(psnr(made.cpu(), image).mean())
