"""The `model` section of the `dafnet` bundle."""

from collections.abc import Sequence
from typing import Self

from pydantic import Field, model_validator

from medisent.apps.segmentation.settings import SegmentationSettings
from medisent.components import Entry
from medisent.data.manifests.manifest import Row
from medisent.data.manifests.modalities import choose_channels
from medisent.data.settings import DataSettings
from medisent.engine.model_settings import Width, entry, level_strides
from medisent.errors import SettingsError
from medisent.networks.dafnet import Fusion, Matched
from medisent.settings import per_axis


class DAFNetSettings(SegmentationSettings):
    """The `model` section of the `dafnet` bundle."""

    PLANNED = ("spatial_dims", "organs", "cardiac", "each_class")

    FUSES = PREPROCESSES = True

    shared_channels: Width = Field(
        6, description="The number of anatomy channels that all modalities share"
    )
    style_dims: Width = Field(8, description="Length of the style vector")
    fusion: Fusion = Field(
        "sum",
        description="How the modalities are fused: `sum` adds their class logits, `weighted` "
        "learns a weight for each modality, `learned` adds a small network's correction to the "
        "first modality's logits, and `max` segments the voxel-wise maximum of their anatomy "
        "maps",
    )
    aligned: bool = Field(True, description="Align the modalities before fusing them")
    matched: Matched = Field(
        "classes",
        description="What the alignment matches: the `classes` that each modality finds, or the "
        "`anatomy` channels",
    )
    fused: int = Field(
        2,
        ge=1,
        le=1024,
        description="How many patches of a batch are read in all modalities, and not only "
        "in the first",
    )

    @model_validator(mode="after")
    def _learns_from_labels(self) -> Self:
        if self.pseudo_labels or self.consistency or self.domain_adversary or self.fast:
            raise ValueError("dafnet has no pseudo_labels, consistency, domain_adversary or fast")
        return self

    def choose(self, rows: Sequence[Row], data: DataSettings) -> tuple[list[Row], DataSettings]:
        """Return the rows and the `data` section; by default every modality is a channel."""
        if len((data := choose_channels(rows, data)).channels or ()) < 2:
            raise SettingsError("dafnet fuses two modalities or more. Name them in data.channels.")
        return list(rows), data

    def network_def(self, data: DataSettings) -> Entry:
        """Return the entry of the DAFNet."""
        dims, classes = self.spatial_dims, len(self.outputs(data))
        (stride,) = level_strides(1, data, dims, stem_stride=self.stem_stride)
        spacing = per_axis(data.spacing_mm or [1.0], dims)
        return entry(
            "networks.dafnet.DAFNet",
            *("style_dims", "fusion", "aligned", "matched"),
            modalities=self.channels(data),
            classes=classes,
            steps=[by * step / min(spacing) for by, step in zip(stride, spacing, strict=True)],
            voxel_mm=min(spacing),
            unet=self.unet_def(data, 1, classes + self.shared_channels),
        )

    def inputs(self, data: DataSettings) -> list[str]:
        """Name the input channels; two, until a manifest has been read."""
        return data.channels or ["first", "second"]
