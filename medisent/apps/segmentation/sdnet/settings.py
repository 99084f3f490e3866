"""The `model` section of the `sdnet` bundle."""

from collections.abc import Sequence
from typing import Literal, Self

from pydantic import Field, model_validator

from medisent.apps.segmentation.settings import DeepSettings, ReconstructingSettings
from medisent.components import Entry
from medisent.data.manifests.manifest import Row
from medisent.data.planning.choices import Choice
from medisent.data.planning.plan import Plan
from medisent.data.settings import DataSettings
from medisent.engine.model_settings import Width, Widths
from medisent.engine.regularisers import Kind
from medisent.errors import SettingsError
from medisent.networks.blocks import Binarisation
from medisent.networks.sdnet import FREE_CHANNELS, TISSUE_CHANNELS
from medisent.settings import Count, NonNegative


class SDNetSettings(ReconstructingSettings, DeepSettings):
    """The `model` section of the `sdnet` bundle."""

    AT_INFERENCE = (*ReconstructingSettings.AT_INFERENCE, "read_tied")
    PLANNED = (
        *ReconstructingSettings.PLANNED,
        "tissues",
        "read_tied",
        "consistency",
        "real_styles",
    )

    anatomy_channels: Width | None = Field(
        None,
        description="Binary anatomy channels. Default: the classes and 12 tissues; without "
        "`tissues`, the classes and 5 free channels",
    )
    tissues: bool = Field(
        True,
        description="A shallow head gives tissue channels beside the encoder's class channels. If "
        "false, the encoder gives all channels, and a segmentor reads them. Default: true, unless "
        "another setting needs the segmentor",
    )
    binarisation: Binarisation = Field(
        "argmax",
        description="How probabilities become binary channels: `argmax`, `round` or `gumbel`",
    )
    tied: bool = Field(True, description="Supervise one anatomy channel as each class")
    protected: bool = Field(
        True,
        description="Keep the free channels and the reconstruction losses from changing the "
        "class channels",
    )
    read_tied: bool = Field(
        True,
        description="Take the mask from the class channels' logits, and not from the segmentor",
    )
    segmentor_widths: Widths | None = Field(
        None,
        description="The channels of the segmentor's hidden layers, without `tissues`. "
        "Default: one layer of 8 or more",
    )
    style_dims: Width = Field(16, description="Length of the style vector")
    regulariser: Kind = Field(
        "plain",
        description="The objective of the style's posterior: `plain`, `beta`, `annealed`, "
        "`dip_i`, `dip_ii`, `factor` or `tc`",
    )
    capacity: NonNegative = Field(
        14.0, description="For `annealed`: the style's KL capacity at the end of the run, in nats"
    )
    decoder: Literal["film", "spade"] = Field(
        "film", description="How the style modulates the decoder: `film` or `spade`"
    )
    decoder_width: Width = Field(16, description="The decoder's channels")
    decoder_blocks: Count = Field(2, description="The decoder's residual blocks")
    decoded: Count = Field(2, description="Labelled patches of each batch that are reconstructed")
    cross_style: bool = Field(
        True, description="Reconstruct each patch from the anatomy of a re-styled copy"
    )
    adversary: bool = Field(
        False, description="Train the paper's critic of masks, with an adversarial loss"
    )
    critic_widths: Widths = Field(
        [16, 32, 64], description="The channels of the mask critic's layers"
    )
    factors: int = Field(
        0,
        ge=0,
        le=1024,
        description="How many labelled patches of a batch are rendered again in other "
        "scans' styles",
    )
    equivariance: bool = Field(
        False, description="Add a loss that makes the anatomy turn, zoom and mirror with the image"
    )
    temporal: int = Field(
        0, ge=0, le=1024, description="Pairs of cine frames in a batch, for SDTNet's temporal loss"
    )

    @model_validator(mode="after")
    def _has_tied_channels(self) -> Self:
        if self.read_tied and not (self.is_open("read_tied") or (self.tied and self.protected)):
            raise ValueError("read_tied needs tied and protected")
        if self.tissues and not self.is_open("tissues") and self._segmentor_reason():
            raise ValueError(
                f"{self._segmentor_reason()} needs a segmentor, and an SDNet with tissues has "
                "none. Leave it unset, or train with model.tissues=false"
            )
        return self

    def _segmentor_reason(self) -> str:
        """Return the setting that calls for a segmentor, or an empty text."""
        off = [
            f"{key}=false" for key in ("tied", "protected", "read_tied") if not getattr(self, key)
        ]
        return next(iter(off), "segmentor_widths" if self.segmentor_widths else "")

    @property
    def has_tissues(self) -> bool:
        """Whether the network has a tissue head, also before the plan has said so."""
        return self.tissues and not self._segmentor_reason()

    def all_channels(self, classes: int) -> int:
        """Return the number of anatomy channels."""
        beside = TISSUE_CHANNELS if self.has_tissues else FREE_CHANNELS
        return self.anatomy_channels or classes + beside

    def encoder_channels(self, classes: int) -> int:
        """Return the classes and the background; without tissues, all anatomy channels."""
        return 1 + classes if self.has_tissues else self.all_channels(classes)

    def network_def(self, data: DataSettings) -> Entry:
        """Return the entry of the SDNet."""
        return self.with_encoder(
            "networks.SDNet",
            data,
            *("anatomy_channels", "style_dims", "segmentor_widths", "binarisation", "read_tied"),
            *("decoder", "decoder_width", "decoder_blocks"),
            tied=self.tied and self.protected,
            tissues=self.has_tissues,
        )

    def plan(self, rows: Sequence[Row], data: DataSettings, seed: int) -> Plan:
        """Return the plan, with the form of the anatomy and the use of unlabelled scans."""
        plan = super().plan(rows, data, seed)
        tissues = Choice(True, "tissue channels hold what the class channels leave out")
        if setting := self._segmentor_reason():
            tissues = Choice(False, f"model.{setting} needs a segmentor")
        read_tied = Choice(
            True, "the class channels' logits give finer mask edges than a segmentor does"
        )
        if not (self.tied and self.protected):
            read_tied = Choice(False, "only a segmentor can read unprotected anatomy channels")
        consistency = Choice(0, "every training scan has a label")
        if self.pseudo_labels and not all(row.label for row in plan.training):
            consistency = Choice(2, "unlabelled scans should get the same mask in two styles")
        chosen = {
            "model.tissues": tissues,
            "model.read_tied": read_tied,
            "model.consistency": consistency,
            "model.real_styles": self._real_styles(plan.training),
        }
        return plan._replace(choices=plan.choices | chosen)

    def _real_styles(self, rows: Sequence[Row]) -> Choice:
        """Choose `real_styles`, which helps only if unlabelled scans are of another modality."""
        taught = {row.modality for row in rows if row.label}
        if self.pseudo_labels and all(taught) and {r.modality for r in rows} - {*taught, ""}:
            return Choice(0.4, "some unlabelled scans are of a modality that has no label")
        return Choice(0.0, "no unlabelled scan is of a modality without labels")

    def resolved(self, plan: Plan) -> Self:
        """Fill in the defaults that depend on the data."""
        if self.temporal and all(plan.facts[row.case].frames < 2 for row in plan.training):
            raise SettingsError(
                "model.temporal needs cines, but no training row is one. Add rows of 4D scans with "
                "no `label` and no `frame`, or set it to 0."
            )
        channels = self.all_channels(len(plan.data.classes or ()))
        widths = None if self.has_tissues else self.segmentor_widths or [max(channels, 8)]
        implied = {"anatomy_channels": channels, "segmentor_widths": widths}
        return super().resolved(plan).model_copy(update=implied)

    def grown_from(self, pretrained: Self, *, added: int, dropped: int) -> Self:
        """Add a channel for each new class. Without tissues, a dropped class's becomes free."""
        channels = (pretrained.anatomy_channels or 0) + added - dropped * self.has_tissues
        return self.model_copy(update={"anatomy_channels": channels})
