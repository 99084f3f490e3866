"""The `model` section of the `sdnet` bundle."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from medisent.apps.segmentation.settings import DeepSettings, RebuildingSettings
from medisent.components import Entry
from medisent.data.manifests.manifest import Row
from medisent.data.planning.choices import Choice
from medisent.data.planning.plan import Plan
from medisent.data.settings import DataSettings
from medisent.engine.model_settings import Width, Widths
from medisent.engine.regularisers import Kind
from medisent.errors import SettingsError
from medisent.networks.blocks import Binarisation
from medisent.networks.sdnet import FREE_CHANNELS
from medisent.settings import Count, NonNegative

#: From this size of patch on, rebuilding takes most of a step's time.
COSTLY_VOXELS = 64**2


class SDNetSettings(RebuildingSettings, DeepSettings):
    """The `model` section of the `sdnet` bundle."""

    AT_INFERENCE = (*RebuildingSettings.AT_INFERENCE, "read_tied")
    PLANNED = (*RebuildingSettings.PLANNED, "read_tied", "rebuilding", "real_styles")

    anatomy_channels: Width | None = Field(None, description="Default: the classes and five more")
    binarisation: Binarisation = Field("argmax", description="`argmax`, `round` or `gumbel`")
    tied: bool = Field(True, description="Supervise one anatomy channel as each class")
    protected: bool = Field(
        True, description="Keep the free channels and their losses from moving the tied ones"
    )
    read_tied: bool = Field(
        True, description="Read the mask from the tied channels, not the segmentor"
    )
    segmentor_widths: Widths | None = Field(
        None, description="The segmentor's hidden layers. Default: one, 8 or more wide"
    )
    style_dims: Width = Field(8, description="Length of the style vector")
    regulariser: Kind = Field(
        "plain",
        description="The style's: `plain`, `beta`, `annealed`, `dip_i`, `dip_ii`, `factor` or `tc`",
    )
    capacity: NonNegative = Field(14.0, description="For `annealed`: the style's last KL")
    decoder: Literal["film", "spade"] = Field("film", description="`film` or `spade`")
    decoder_width: Width = Field(8, description="The decoder's channels")
    decoder_blocks: Count = Field(2, description="The decoder's residual blocks")
    decoded: Count = Field(2, description="Labelled patches of each batch that are rebuilt")
    rebuilding: Annotated[float, Field(gt=0, le=1)] = Field(
        1.0,
        description="Chance per step of all losses; other steps teach only the tied channels. "
        "Default: 0.25, but 1 for small patches",
    )
    cross_style: bool = Field(
        True, description="Rebuild each patch from the anatomy of a re-styled copy"
    )
    adversary: bool = Field(False, description="Train a critic of masks, and learn to fool it")
    critic_widths: Widths = Field([16, 32, 64], description="The critic's layers")
    factors: int = Field(
        0, ge=0, le=1024, description="Labelled patches re-rendered in other styles"
    )
    equivariance: bool = Field(False, description="Make the anatomy move as the image is moved")
    temporal: int = Field(0, ge=0, le=1024, description="Pairs of cine frames in a batch")

    @model_validator(mode="after")
    def _has_tied_channels(self) -> Self:
        if self.read_tied and not (self.is_open("read_tied") or (self.tied and self.protected)):
            raise ValueError("read_tied needs tied and protected")
        if self.rebuilding < 1 and not self.tied:
            raise ValueError("a rebuilding below 1 needs tied")
        return self

    def encoder_channels(self, classes: int) -> int:
        """Return the anatomy's channels."""
        return self.anatomy_channels or classes + FREE_CHANNELS

    def network_def(self, data: DataSettings) -> Entry:
        """Return the entry of the SDNet."""
        return self.with_encoder(
            "networks.SDNet",
            data,
            *("anatomy_channels", "style_dims", "segmentor_widths", "binarisation", "read_tied"),
            *("decoder", "decoder_width", "decoder_blocks"),
            tied=self.tied and self.protected,
        )

    def plan(self, rows: Sequence[Row], data: DataSettings, seed: int) -> Plan:
        """Also choose how the mask is read, how much time the split gets, and what it is for."""
        plan = super().plan(rows, data, seed)
        read_tied = Choice(True, "edges then fall between voxels")
        rebuilding = Choice(0.25, "masks teach most, so they get most of the time")
        if self.unlabelled and not all(row.label for row in plan.training):
            rebuilding = Choice(1.0, "it is how the unlabelled patches teach")
        elif math.prod(plan.data.patch_size or ()) < COSTLY_VOXELS:
            rebuilding = Choice(1.0, "it costs little on so small a patch")
        if not (self.tied and self.protected):
            read_tied = Choice(False, "the class channels are not protected")
            rebuilding = Choice(1.0, read_tied.reason)
        chosen = {"model.read_tied": read_tied, "model.rebuilding": rebuilding}
        chosen["model.real_styles"] = self._real_styles(plan.training)
        return plan._replace(choices=plan.choices | chosen)

    def _real_styles(self, rows: Sequence[Row]) -> Choice:
        """Within one modality, other scans' styles teach nothing that random ones do not."""
        taught = {row.modality for row in rows if row.label}
        if self.pseudo_labels and all(taught) and {r.modality for r in rows} - {*taught, ""}:
            return Choice(0.4, "some unlabelled scans are of a modality that has no label")
        return Choice(0.0, "no other modality's scans are pseudo-labelled")

    def resolved(self, plan: Plan) -> Self:
        """Fill in the defaults that depend on the data."""
        if self.temporal and all(plan.facts[row.case].frames < 2 for row in plan.training):
            raise SettingsError(
                "model.temporal needs cines, but no training row is one. Add rows of 4D scans with "
                "no `label` and no `frame`, or set it to 0."
            )
        channels = self.encoder_channels(len(plan.data.classes or ()))
        widths = self.segmentor_widths or [max(channels, 8)]
        implied = {"anatomy_channels": channels, "segmentor_widths": widths}
        return super().resolved(plan).model_copy(update=implied)

    def grown_from(self, donor: Self, new_classes: int) -> Self:
        """Add a channel for each new class. Those of dropped classes become free."""
        channels = (donor.anatomy_channels or 0) + new_classes
        return self.model_copy(update={"anatomy_channels": channels})
