"""What all segmenting methods share: the encoder, its options, and validation by 3D Dice."""

import math
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import torch
from monai.inferers import Inferer
from pydantic import Field, model_validator
from scipy import ndimage
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from medisent.data.cache import Case
from medisent.data.classes import IGNORED
from medisent.data.cleanup import largest_component
from medisent.data.manifest import Row
from medisent.data.patches import Batch, Streams
from medisent.data.plan import Plan
from medisent.data.settings import DataSettings
from medisent.errors import SettingsError
from medisent.losses.segmentation import soft_dice_distance
from medisent.methods.base import Method
from medisent.metrics.segmentation import dice
from medisent.networks.adaptation import AdaptingInferer
from medisent.networks.blocks import NormKind, reverse_gradient
from medisent.networks.critics import domain_critic
from medisent.networks.inference import WindowInferer
from medisent.networks.unet import UNet, plan_strides
from medisent.settings import Count, Listed, NonNegative, Positive, Section, Share, per_axis

Width = Annotated[int, Field(ge=1, le=2048)]
Widths = Annotated[list[Width], Listed, Field(min_length=1, max_length=7)]


class SegmentationSettings(Section):
    """The `model` section of a segmenting bundle."""

    #: The settings that may differ at inference from what the run was trained with.
    AT_INFERENCE: ClassVar[tuple[str, ...]] = ("window", "overlap", "flips", "largest_component")

    spatial_dims: int = Field(2, ge=2, le=3, description="2 for slices, 3 for volumes")
    widths: Widths = Field([16, 32, 64, 128], description="The encoder's channels at each level")
    stem_stride: int = Field(2, ge=1, le=2, description="1 for full resolution, at thrice the cost")
    norm: NormKind = Field("batch", description="`batch`, `instance` or `group`")
    local_contrast: NonNegative = Field(
        0.0, description="Standardise the encoder's input within about so many voxels; 0: do not"
    )
    mixstyle: Share = Field(0.0, description="Chance that each early level mixes patches' styles")
    unlabelled: int = Field(
        2, ge=0, le=1024, description="Unlabelled patches in a batch, if a loss has use for them"
    )
    pseudo_labels: Annotated[float, Field(ge=0, lt=1)] = Field(
        0.0, description="Share of a batch that the averaged weights label, if rows have no label"
    )
    pseudo_start: Share = Field(0.5, description="The share of the run before they start to")
    pseudo_confidence: Share = Field(0.0, description="Less probable pseudo-labels are ignored")
    consistency: int = Field(
        0,
        ge=0,
        le=1024,
        description="Patches, beside the unlabelled ones, whose mask must survive re-styling",
    )
    domain_adversary: bool = Field(
        False, description="Hide the domain from the deepest features, by gradient reversal"
    )
    domains: Count | None = Field(
        None, description="How many there are to tell apart. Default: counted, if that is needed"
    )
    window: Annotated[list[Count], Listed] | None = Field(
        None, description="Largest inference window. Default: 3 patches across in 2D, 2 in 3D"
    )
    overlap: float = Field(0.25, ge=0, lt=1, description="Share by which windows overlap")
    flips: bool | None = Field(
        None, description="Average mirrored views at inference. Default: as `data.mirror`"
    )
    largest_component: bool | None = Field(
        None,
        description="Keep only the largest connected foreground. Default: if nine in ten "
        "training labels are one piece",
    )

    @model_validator(mode="after")
    def _window_fits(self) -> Self:
        if self.window is not None and len(self.window) not in (1, self.spatial_dims):
            raise ValueError(f"window needs {self.spatial_dims} sizes, or one for all axes")
        return self

    def resolved(self, plan: Plan) -> Self:
        """Fill in the defaults that depend on the data."""
        # Only batch norm treats a large window as it did the patches.
        across = 1 if self.norm != "batch" else 3 if self.spatial_dims == 2 else 2
        implied: dict[str, Any] = {
            "window": [across * size for size in plan.data.patch_size or ()],
            "flips": plan.data.mirror,
            "largest_component": plan.one_piece,
        }
        if self.domain_adversary:
            implied["domains"] = self.count_domains(plan.training, "model.domain_adversary")
        return self.model_copy(
            update={k: v for k, v in implied.items() if getattr(self, k) is None}
        )

    def count_domains(self, rows: Sequence[Row], need: str) -> int:
        """Return the number of domains among the rows, and refuse one alone."""
        if (count := len({row.domain for row in rows})) < 2:
            raise SettingsError(
                f"{need} needs scans of two domains or more, but has one. Fill in the "
                "manifest's `domain` column, or train without it."
            )
        if (self.domains or count) < count:
            raise SettingsError(f"model.domains is below the manifest's {count}. Leave it unset.")
        return count

    def inferer(self) -> Inferer:
        """Return the inferer that these settings describe."""
        return self.windows()

    def windows(self, *, flips: bool = True) -> WindowInferer:
        """Return the sliding windows."""
        window = self.window or [256 if self.spatial_dims == 2 else 96]
        return WindowInferer(
            per_axis(window, self.spatial_dims),
            overlap=self.overlap,
            flips=flips and bool(self.flips),
        )


class RebuildingSettings(SegmentationSettings):
    """The `model` section of a bundle whose network can also rebuild its image."""

    AT_INFERENCE = (*SegmentationSettings.AT_INFERENCE, "adapt_steps", "adapt_rate")

    adapt_steps: int = Field(
        0, ge=0, le=1000, description="Steps of learning to rebuild each scan before segmenting it"
    )
    adapt_rate: Positive = Field(1e-4, description="Adam's rate in those steps")

    def inferer(self) -> Inferer:
        """Return the inferer that these settings describe."""
        if not self.adapt_steps:
            return self.windows()
        return AdaptingInferer(self.windows(), steps=self.adapt_steps, rate=self.adapt_rate)


class Segmentation(Method):
    """A method whose network gives class logits.

    Until a manifest is read, there is taken to be one class and one channel of cubic voxels.
    """

    Settings: ClassVar[type[SegmentationSettings]] = SegmentationSettings

    def __init__(self, model: SegmentationSettings, data: DataSettings) -> None:
        super().__init__()
        self.model, self.data = model, data
        self.classes = data.classes or ["class_1"]
        self.in_channels = len(data.channels or [0])
        self.streams = Streams(
            unlabelled=model.unlabelled * bool(model.consistency or model.domain_adversary),
            restyled=model.consistency,
            guessed=model.pseudo_labels,
        )
        self.domain_critic: nn.Module | None = None
        if model.domain_adversary:
            self.domain_critic = domain_critic(model.widths[-1], model.domains or 2)

    def groups(self) -> dict[str, list[nn.Module]]:
        """With its gradient reversed, the domain's critic learns in the network's own step."""
        return {"network": [self.network, *filter(None, [self.domain_critic])]}

    def shared_terms(
        self, batch: Batch, masks: Tensor, deep: Tensor, progress: float
    ) -> dict[str, Tensor]:
        """Return the terms of the options that every bundle has.

        Args:
            batch: This step's.
            masks: Class probabilities of `batch.restyled`, and then of `batch.image`.
            deep: The encoder's deepest features of the same.
            progress: Of the run.
        """
        terms, copies = {}, len(batch.restyled)
        if self.model.consistency:
            terms["consistency"] = soft_dice_distance(*masks[: 2 * copies, 1:].chunk(2))
        if self.domain_critic is not None:
            own = deep[copies : copies + len(batch.image)]
            domains = batch.domain[: len(own)]
            hidden = reverse_gradient(own, math.tanh(5 * progress))
            terms["domain_adversary"] = cross_entropy(self.domain_critic(hidden), domains)
        return terms

    def encoder(
        self, out_channels: int, *, in_channels: int = 0, widths: Sequence[int] = ()
    ) -> UNet:
        """Return a new U-Net. By default it is the same for every method but for its outputs."""
        model, dims = self.model, self.model.spatial_dims
        patch, spacing = self.data.patch_size or [128], self.data.spacing_mm or [1.0]
        strides = plan_strides(
            len(widths or model.widths),
            per_axis(patch, dims),
            per_axis(spacing, dims),
            stem_stride=model.stem_stride,
        )
        return UNet(
            dims,
            in_channels or self.in_channels,
            out_channels,
            widths=widths or model.widths,
            strides=strides,
            norm=model.norm,
            mixstyle=model.mixstyle,
            local_contrast=model.local_contrast,
        )

    def guesses_at(self, progress: float) -> bool:
        """Labels alone come first."""
        return bool(self.model.pseudo_labels) and progress >= self.model.pseudo_start

    def guess(self, image: np.ndarray) -> np.ndarray:
        """Segment a random mirrored view. What the clean-up removes is sure to be background."""
        axes = range(self.model.spatial_dims if self.data.mirror else 0)
        view = tuple(axis for axis in axes if torch.rand(()) < 0.5)
        mirrored = self._predict(np.flip(image, [axis + 1 for axis in view]))
        confidence, raw = (np.flip(part, view) for part in mirrored)
        mask = self._cleaned(raw)
        unsure = (confidence < self.model.pseudo_confidence) & (mask == raw)
        # A slice too few at either end is the usual error, and must not be taught as the truth.
        reached = (mask > 0).any((0, 1))
        beyond = ndimage.binary_dilation(mask > 0, np.ones((1, 1, 3))) & ~reached
        return np.where(unsure | beyond, IGNORED, mask)

    def _predict(self, image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each voxel's highest probability, and its class."""
        batch = torch.from_numpy(image.astype(np.float32))[None].to(next(self.parameters()).device)
        confidence, mask = self.model.windows(flips=False)(batch, self.network)[0].max(0)
        return confidence.cpu().numpy(), mask.cpu().numpy()

    def _cleaned(self, mask: np.ndarray) -> np.ndarray:
        return largest_component(mask) if self.model.largest_component else mask

    def validate(self, cases: Iterable[Case]) -> dict[str, float]:
        """Score whole volumes on the network's grid, cleaned up as at inference, without flips."""
        scores: dict[str, list[float]] = {name: [] for name in self.classes}
        for case in cases:
            mask, label = self._cleaned(self._predict(case.image())[1]), case.label()
            for index, name in enumerate(self.classes, 1):
                score = dice((mask == index) & (label != IGNORED), label == index)
                if case.annotated[index - 1] and not np.isnan(score):
                    scores[name].append(score)
        means = {f"dice_{name}": float(np.mean(own)) for name, own in scores.items() if own}
        return {"dice": float(np.mean(list(means.values()))), **means} if means else {}
