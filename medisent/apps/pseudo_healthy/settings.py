"""The `model` section of the `pseudo_healthy` bundle."""

from typing import Literal, Self

from pydantic import Field, model_validator

from medisent.apps.segmentation.settings import SegmentationSettings
from medisent.components import Entry
from medisent.data.settings import DataSettings
from medisent.engine.model_settings import Widths, entry, level_strides
from medisent.settings import Share


class PseudoHealthySettings(SegmentationSettings):
    """The `model` section of the `pseudo_healthy` bundle."""

    PLANNED = ("organs", "cardiac")
    USAGE = ("medisent pseudo-healthy SCAN -o healthy --model .", *SegmentationSettings.USAGE)

    AT_INFERENCE = (
        *SegmentationSettings.AT_INFERENCE, "margin", "faint", "refills", "deformed", "blended"
    )  # fmt: skip

    paired: bool = Field(
        True, description="Train on each scan's own mask; if false, only on other subjects' masks"
    )
    lesions: Literal["bright", "dark"] = Field(
        "bright", description="Whether unpaired training first paints lesions `bright` or `dark`"
    )
    gated: bool = Field(
        True,
        description="The generator fills in only the mask; if false, it redraws the whole image",
    )
    margin: int = Field(
        2, ge=0, le=32, description="How many voxels beyond the mask are filled too"
    )
    faint: Share = Field(
        0.2,
        description="Voxels that adjoin the mask are filled too, down to this probability of "
        "lesion",
    )
    refills: int = Field(
        2,
        ge=0,
        le=10,
        description="How often the filled scan is segmented again, and the filled region is "
        "widened by the lesion that remains",
    )
    mirrored: bool = Field(True, description="Show the generator the other side of the body")
    deformed: bool = Field(True, description="Move back the tissue that a lesion has pushed aside")
    blended: bool = Field(
        True,
        description="Match the filled region to the neighbouring slices, and its texture to "
        "real tissue",
    )
    generator_widths: Widths = Field(
        [16, 32, 64, 96], description="The generator's channels at each level"
    )
    reconstructor_widths: Widths = Field(
        [16, 32],
        description="The channels at each level of the network that reconstructs the "
        "diseased scan from the healthy image and the mask",
    )
    critic_widths: Widths = Field([16, 32, 64], description="The channels of each critic's layers")
    adversary: Literal["lsgan", "wgan_gp"] = Field(
        "lsgan", description="The adversarial loss: `lsgan` or `wgan_gp`"
    )
    critic_steps: int = Field(
        1,
        ge=1,
        le=100,
        description="The critics' mean number of updates for each update of the other networks",
    )
    diseased: int = Field(
        2,
        ge=1,
        le=1024,
        description="Patches with a lesion in each step. Twice as many healthy patches are drawn",
    )

    @model_validator(mode="after")
    def _labels_to_learn_from(self) -> Self:
        if not self.paired and (self.pseudo_labels or self.consistency or self.domain_adversary):
            raise ValueError("pseudo_labels, consistency and domain_adversary need paired masks")
        return self

    def network_def(self, data: DataSettings) -> Entry:
        """Return the entry of the three networks."""

        def painter(inputs: int, outputs: int, widths: str) -> Entry:
            # With no norm, whole slices and patches, with a mask or none, are treated alike.
            levels, stem_stride = len(getattr(self, widths)), 1 + self.gated
            strides = level_strides(levels, data, self.spatial_dims, stem_stride=stem_stride)
            sizes = {"in_channels": inputs, "out_channels": outputs, "widths": f"@model::{widths}"}
            return entry("networks.UNet", "spatial_dims", **sizes, strides=strides, norm=None)

        outputs = len(self.outputs(data))
        return entry(
            "networks.PseudoHealthy",
            **self.sizes(data),
            gated="@model::gated",
            segmentor=self.unet_def(data, 1, outputs),
            generator=painter(*((4, 2) if self.gated else (1, 1)), "generator_widths"),
            reconstructor=painter(outputs, 1, "reconstructor_widths"),
        )
