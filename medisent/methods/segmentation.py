"""What all segmenting methods share: the encoder, its settings, and validation by 3D Dice."""

from collections.abc import Iterable
from typing import Annotated, ClassVar, Self

import numpy as np
import torch
from pydantic import Field, model_validator

from medisent.data.cache import Case
from medisent.data.classes import IGNORED
from medisent.data.cleanup import largest_component
from medisent.data.plan import Plan
from medisent.data.settings import DataSettings
from medisent.methods.base import Method
from medisent.metrics.segmentation import dice
from medisent.networks.blocks import NormKind
from medisent.networks.inference import WindowInferer
from medisent.networks.unet import UNet, plan_strides
from medisent.settings import Count, Listed, Section, per_axis

Width = Annotated[int, Field(ge=1, le=2048)]
Widths = Annotated[list[Width], Listed, Field(min_length=1, max_length=7)]


class SegmentationSettings(Section):
    """The `model` section of a segmenting bundle."""

    #: The settings that may differ at inference from what the run was trained with.
    AT_INFERENCE: ClassVar = ("window", "overlap", "flips", "largest_component")

    spatial_dims: int = Field(2, ge=2, le=3, description="2 for slices, 3 for volumes")
    widths: Widths = Field([16, 32, 64, 128], description="The encoder's channels at each level")
    stem_stride: int = Field(2, ge=1, le=2, description="1 for full resolution, at thrice the cost")
    norm: NormKind = Field("batch", description="`batch`, `instance` or `group`")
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
        implied = {
            "window": [across * size for size in plan.data.patch_size or ()],
            "flips": plan.data.mirror,
            "largest_component": plan.one_piece,
        }
        return self.model_copy(
            update={k: v for k, v in implied.items() if getattr(self, k) is None}
        )

    def inferer(self, *, flips: bool = True) -> WindowInferer:
        """Return the inferer that these settings describe."""
        window = self.window or [256 if self.spatial_dims == 2 else 96]
        return WindowInferer(
            per_axis(window, self.spatial_dims),
            overlap=self.overlap,
            flips=flips and bool(self.flips),
        )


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

    def encoder(self, out_channels: int) -> UNet:
        """Return a new U-Net, the same for every method but for its outputs."""
        model, dims = self.model, self.model.spatial_dims
        patch, spacing = self.data.patch_size or [128], self.data.spacing_mm or [1.0]
        strides = plan_strides(
            len(model.widths),
            per_axis(patch, dims),
            per_axis(spacing, dims),
            stem_stride=model.stem_stride,
        )
        return UNet(
            dims,
            self.in_channels,
            out_channels,
            widths=model.widths,
            strides=strides,
            norm=model.norm,
        )

    def validate(self, cases: Iterable[Case]) -> dict[str, float]:
        """Score whole volumes on the network's grid, cleaned up as at inference, without flips."""
        inferer, device = self.model.inferer(flips=False), next(self.parameters()).device
        scores: dict[str, list[float]] = {name: [] for name in self.classes}
        for case in cases:
            image, label = torch.tensor(case.image()[None]).float().to(device), case.label()
            mask = inferer(image, self.network)[0].max(0)[1].cpu().numpy()
            mask = largest_component(mask) if self.model.largest_component else mask
            for index, name in enumerate(self.classes, 1):
                score = dice((mask == index) & (label != IGNORED), label == index)
                if case.annotated[index - 1] and not np.isnan(score):
                    scores[name].append(score)
        means = {f"dice_{name}": float(np.mean(own)) for name, own in scores.items() if own}
        return {"dice": float(np.mean(list(means.values()))), **means} if means else {}
