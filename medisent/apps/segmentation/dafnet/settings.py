"""The `model` section of the `dafnet` bundle."""

from collections.abc import Sequence
from typing import Self

from pydantic import Field, model_validator

from medisent.apps.segmentation.settings import SegmentationSettings
from medisent.data.manifest import Row
from medisent.data.modalities import choose_channels
from medisent.data.settings import DataSettings
from medisent.engine.model_settings import Width
from medisent.networks.dafnet import Fusion, Matched


class DAFNetSettings(SegmentationSettings):
    """The `model` section of the `dafnet` bundle."""

    PLANNED = ("spatial_dims", "organs", "cardiac", "each_class")

    FUSES = True

    shared_channels: Width = Field(6, description="Of the anatomy that all modalities share")
    style_dims: Width = Field(8, description="Length of the style vector")
    fusion: Fusion = Field(
        "learned",
        description="The `sum` of the logits, a `weighted` one, a `learned` correction, or the "
        "`max` anatomy",
    )
    aligned: bool = Field(True, description="Align the modalities before fusing them")
    matched: Matched = Field(
        "anatomy", description="What is aligned: the `classes` that each finds, or the `anatomy`"
    )
    fused: int = Field(
        2, ge=1, le=1024, description="Patches of a batch whose further modalities are read"
    )
    fused_steps: float = Field(0.25, gt=0, le=1, description="The share of steps that read them")

    @model_validator(mode="after")
    def _learns_from_labels(self) -> Self:
        if self.pseudo_labels or self.consistency or self.domain_adversary or self.fast:
            raise ValueError("dafnet has no pseudo_labels, consistency, domain_adversary or fast")
        return self

    def choose(self, rows: Sequence[Row], data: DataSettings) -> tuple[list[Row], DataSettings]:
        """By default, all modalities are channels."""
        return list(rows), choose_channels(rows, data)

    def inputs(self, data: DataSettings) -> list[str]:
        """Until a manifest is read, there are taken to be two modalities."""
        return data.channels or ["first", "second"]
