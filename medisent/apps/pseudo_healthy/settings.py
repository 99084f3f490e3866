"""The `model` section of the `pseudo_healthy` bundle."""

from typing import Literal, Self

from pydantic import Field, model_validator

from medisent.apps.segmentation.settings import SegmentationSettings
from medisent.engine.model_settings import Widths
from medisent.settings import Share


class PseudoHealthySettings(SegmentationSettings):
    """The `model` section of the `pseudo_healthy` bundle."""

    PLANNED = ("organs", "cardiac")
    USAGE = ("medisent pseudo-healthy SCAN -o healthy --model .", *SegmentationSettings.USAGE)

    AT_INFERENCE = (*SegmentationSettings.AT_INFERENCE, "margin", "faint", "deformed", "blended")

    paired: bool = Field(True, description="Learn each scan's own mask, or only other subjects'")
    lesions: Literal["bright", "dark"] = Field(
        "bright", description="How unpaired training first paints them: `bright` or `dark`"
    )
    gated: bool = Field(True, description="Fill in the mask, or else redraw the whole image")
    margin: int = Field(2, ge=0, le=32, description="Voxels beyond the mask that are filled too")
    faint: Share = Field(0.2, description="So is what adjoins the mask, down to this probability")
    mirrored: bool = Field(True, description="Show the generator the other side of the body")
    deformed: bool = Field(False, description="Move back the tissue that a lesion has pushed aside")
    blended: bool = Field(
        False, description="Match the fill to the slices beside it, and its grain to real tissue"
    )
    generator_widths: Widths = Field([16, 32, 64, 96], description="The generator's channels")
    reconstructor_widths: Widths = Field([16, 32], description="The reconstructor's")
    critic_widths: Widths = Field([16, 32, 64], description="Each critic's")
    adversary: Literal["lsgan", "wgan_gp"] = Field("lsgan", description="`lsgan` or `wgan_gp`")
    critic_steps: int = Field(1, ge=1, le=100, description="For each of the networks', on average")
    diseased: int = Field(
        2, ge=1, le=1024, description="Patches in a step; twice as many are healthy"
    )

    @model_validator(mode="after")
    def _labels_to_learn_from(self) -> Self:
        if not self.paired and (self.pseudo_labels or self.consistency or self.domain_adversary):
            raise ValueError("pseudo_labels, consistency and domain_adversary need paired masks")
        return self
