"""The `model` section of the `harmonisation` bundle."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np
from pydantic import Field

from medisent.components import Entry
from medisent.data.augmentation import Augmentation
from medisent.data.manifests.manifest import Row
from medisent.data.planning.plan import Plan, plan_without_masks
from medisent.data.settings import DataSettings
from medisent.engine.model_settings import ModelSettings, Width, Widths, entry, level_strides
from medisent.errors import ManifestError, SettingsError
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
    USAGE = (
        "medisent harmonise MANIFEST -o out --model .",
        "medisent evaluate MANIFEST -o scores --model .",
    )
    TRACEABLE = False  # it needs a site too
    AT_INFERENCE = ("match_levels",)

    widths: Widths = Field(
        [16, 32, 48],
        description="The channels at each level of the U-Net that gives the decoder its context",
    )
    width: Width = Field(12, description="The channels of the anatomy encoder and of the decoder")
    anatomy_channels: Width = Field(3, description="The number of anatomy maps")
    contrast_dims: Width = Field(12, description="Length of the contrast vector")
    added_noise: NonNegative = Field(
        0.04,
        description="The largest standard deviation of the noise that a simulated scanner adds, "
        "as a share of the intensity range",
    )
    translated: Count = Field(
        4, description="How many patches of a batch are rendered for another site"
    )
    match_levels: bool = Field(
        True,
        description="After rendering, map the tissues' intensities to the site's levels by curves",
    )
    sites: list[Site] | None = Field(
        None,
        description="The sites whose styles the run learns. Default: the training rows' domains",
    )

    def network_def(self, data: DataSettings) -> Entry:
        """Return the entry of the harmoniser."""
        strides = level_strides(len(self.widths), data, self.spatial_dims, stem_stride=2)
        sizes = {"in_channels": "@model::anatomy_channels", "out_channels": 5, "strides": strides}
        return entry(
            "networks.harmoniser.HarmonisingNet",
            "width",
            dims="@model::spatial_dims",
            anatomy="@model::anatomy_channels",
            contrast="@model::contrast_dims",
            sites=len(self.sites or "ab"),
            context=entry("networks.UNet", "spatial_dims", "widths", **sizes, norm=None),
        )

    def check_augmentation(self, augmentation: Augmentation) -> None:
        """Refuse intensity augmentation, since the network must learn each site's appearance."""
        if augmentation.on_crops or augmentation.on_patches:
            raise SettingsError(
                "Harmonisation takes no augmentation but RandWarp. Remove the rest."
            )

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
        if self.sites and (new := {site.key for site in sites} - {site.key for site in self.sites}):
            raise ManifestError(
                f"The run to start from lacks the site {' '.join(min(new))}. Train a new one."
            )
        return self.model_copy(update={"sites": self.sites or sites})
