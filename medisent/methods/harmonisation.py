"""Rendering a scan in another site's contrast. `docs/harmonisation.md` explains each term."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import l1_loss, one_hot

from medisent.data.batch import Batch, Streams
from medisent.data.cache import Case
from medisent.data.cutting import cut_mirrored
from medisent.data.manifest import Row
from medisent.data.plan import Plan, plan_without_masks
from medisent.data.settings import DataSettings
from medisent.data.swatches import DARK, draw_tiles, rescan
from medisent.errors import ManifestError, SettingsError
from medisent.fields import smooth
from medisent.losses.adversarial import least_squares
from medisent.losses.alignment import structure_distance
from medisent.methods.base import Mapper, Method, Update
from medisent.methods.settings import ModelSettings, Width, Widths, level_strides
from medisent.metrics.similarity import psnr
from medisent.networks.critics import patch_critic
from medisent.networks.harmoniser import HarmonisingNet, measure_tiles
from medisent.networks.unet import UNet
from medisent.settings import Count, NonNegative, Section, Text, from_config, to_config

MAX_SITES = 200


class Site(Section):
    """A domain's scans of one modality, and their usual lowest and highest values."""

    domain: Text
    modality: Text | None = None
    span: tuple[float, float]

    @property
    def key(self) -> tuple[str, str]:
        """The domain and the modality, as a manifest has them."""
        return from_config(self.domain), from_config(self.modality or "")


class HarmonisationSettings(ModelSettings):
    """The `model` section of the `harmonisation` bundle."""

    TASK = "harmonisation"
    AT_INFERENCE = ("match_levels",)

    widths: Widths = Field([16, 32, 48], description="Of the U-Net that gives the decoder context")
    width: Width = Field(12, description="Of the encoder and the decoder")
    anatomy_channels: Width = Field(3, description="The anatomy's maps")
    contrast_dims: Width = Field(12, description="Length of the contrast vector")
    added_noise: NonNegative = Field(0.04, description="The most that a simulated scanner adds")
    translated: Count = Field(4, description="Patches of a batch rendered for another site")
    match_levels: bool = Field(True, description="End with a curve to the site's tissue levels")
    sites: list[Site] | None = Field(None, description="Default: the training rows' domains")

    def plan(self, rows: Sequence[Row], data: DataSettings, seed: int) -> Plan:
        """No label is read. With one modality in `data.channels`, the others are left out."""
        if (data.channels and data.channels[1:]) or data.source or data.target or data.classes:
            raise SettingsError(
                "Each scan is harmonised alone, within its modality. Leave data.classes, source "
                "and target unset, and give data.channels one modality at most."
            )
        if data.normalisation != "percentile":
            raise SettingsError("Harmonisation needs data.normalisation to be `percentile`.")
        if unnamed := [row for row in rows if not row.domain and row.split != "test"]:
            raise ManifestError(f"{unnamed[0].place}: the `domain` is empty. Name each row's site.")
        bare = [replace(row, label=None) for row in rows]
        return plan_without_masks(bare, data, self.spatial_dims, seed)

    def resolved(self, plan: Plan) -> Self:
        """List the sites, from the one with the most scans."""
        spans = defaultdict(list)
        for row in plan.training:
            spans[row.domain, row.modality].append(plan.facts[row.case].span)
        if not 2 <= (count := len({domain for domain, _ in spans})) <= MAX_SITES:
            raise ManifestError(
                f"Harmonisation needs training rows of 2 to {MAX_SITES} domains, but has {count}. "
                "Check the `domain` column."
            )
        sites = [
            Site(
                domain=to_config(key[0]),
                modality=to_config(key[1]) or None,
                span=tuple(np.median(spans[key], 0)),
            )
            for key in sorted(spans, key=lambda key: (-len(spans[key]), key))
        ]
        if self.sites and (new := {own.key for own in sites} - {own.key for own in self.sites}):
            raise ManifestError(
                f"The run to start from lacks the site {' '.join(min(new))}. Train a new one."
            )
        return self.model_copy(update={"sites": self.sites or sites})


class HarmonisationMethod(Method):
    """Learns from simulated pairs what contrast is, and from a critic what each site's is."""

    Settings = HarmonisationSettings
    network: HarmonisingNet
    seen: Tensor
    alike: Tensor

    def __init__(self, model: HarmonisationSettings, data: DataSettings) -> None:
        super().__init__()
        self.model, self.data, dims = model, data, model.spatial_dims
        sites = tuple(site.key for site in model.sites or ()) or (("a", ""), ("b", ""))
        self.streams = Streams(sites=sites)
        strides = level_strides(len(model.widths), data, dims, stem_stride=2)
        self.network = HarmonisingNet(
            UNet(dims, model.anatomy_channels, 5, widths=model.widths, strides=strides, norm=None),
            dims,
            anatomy=model.anatomy_channels,
            contrast=model.contrast_dims,
            width=model.width,
            sites=len(sites),
        )
        self.critic = patch_critic(dims, 2, [16, 32, 48], len(sites), bounded=False)
        self.register_buffer("seen", torch.zeros(len(sites), 1))
        alike = [[float(a[1] == b[1]) * (1 if a != b else 0.2) for b in sites] for a in sites]
        self.register_buffer("alike", torch.tensor(alike), persistent=False)

    def groups(self) -> dict[str, list[nn.Module]]:
        """The critic has an optimizer of its own."""
        return super().groups() | {"critic": [self.critic]}

    def step(self, batch: Batch, progress: float) -> Iterator[Update]:
        """Rebuild one simulated scanner's patch from another's, and translate between sites."""
        assert batch.swatches is not None
        (image, tiles, site), network = batch.swatches, self.network
        count = min(self.model.translated, len(image))
        first, second = (rescan(image, tiles, noise=own) for own in (self.model.added_noise, 0))
        own, of_first, of_second = (measure_tiles(t, DARK) for t in (tiles, first[1], second[1]))
        self._remember(own, site)
        target = (
            self.alike[site[:count]] / torch.empty_like(self.alike[site[:count]]).exponential_()
        ).argmax(1)
        maps = network.anatomy(
            torch.cat([first[0], image[:count]]), torch.cat([of_first, own[:count]])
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
        """The critic also gets the fine detail, enlarged, where sites differ most."""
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
        image, tiles = (torch.tensor(own).float().expand(8, *own.shape) for own in given)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            changed, its_tiles = rescan(image, tiles, noise=self.model.added_noise)
        source, target = (measure_tiles(own.to(device), DARK) for own in (its_tiles, tiles))
        made = self.network.render(self.network.anatomy(changed.to(device), source), target)
        return float(psnr(made.cpu(), image).mean())
