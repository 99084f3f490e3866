"""The `model` section of the `registration` bundle."""

from typing import Annotated, Any, Literal

from pydantic import Field

from medisent.apps.registration.inherit import inherited_layer
from medisent.apps.translation.settings import TranslatorSettings
from medisent.components import Entry
from medisent.data.augmentation import Augmentation
from medisent.data.settings import DataSettings
from medisent.engine.model_settings import Width, entry, level_strides
from medisent.errors import SettingsError
from medisent.settings import NonNegative, Positive, Share, per_axis


class RegistrationSettings(TranslatorSettings):
    """The `model` section of the `registration` bundle."""

    TASK = "registration"
    USAGE = (
        "medisent register MOVING FIXED -o registered --model .",
        "python -m monai.bundle run --config_file configs/inference.json --bundle_root . "
        "--manifest MANIFEST --output_dir registered",
    )
    AT_INFERENCE = ("start", "refine_steps", "refine_smoothness")

    translator: str | None = Field(
        None, description="A `munit` run to take the translator from. Default: train one first"
    )
    translator_share: Annotated[float, Field(gt=0, lt=1)] = Field(
        0.4, description="The share of the run that trains the translator"
    )
    levels: int = Field(
        3,
        ge=1,
        le=6,
        description="The matcher's levels of resolution. Each doubles the displacement that it "
        "can find",
    )
    level_steps: int = Field(2, ge=1, le=8, description="Matching steps at each level")
    matcher_width: Width = Field(24, description="The channels of the matcher's convolutions")
    features: Width = Field(8, description="The number of features that the matcher compares")
    diffeomorphic: bool = Field(
        False,
        description="Predict a velocity field and integrate it, so that the deformation is "
        "invertible",
    )
    pairs: int = Field(
        1, ge=0, le=1024, description="Real pairs of scans in each step, if the manifest has any"
    )
    warp_voxels: Positive = Field(
        4.0, description="Largest deviation of the random warps' control points"
    )
    inverted: Share = Field(
        0.3,
        description="The chance that the contrast of one image of a synthetic training pair is "
        "inverted",
    )
    content_loss: Literal["correlation", "difference"] = Field(
        "correlation",
        description="The loss on the content of real pairs: local squared `correlation`, or "
        "mean `difference`",
    )
    start: Literal["headers", "rigid", "affine", "deformable"] = Field(
        "deformable",
        description="`deformable` matches the learnt code beside MIND in every stage. Otherwise "
        "the network predicts a field, from the `headers` or after a `rigid` or `affine` stage",
    )
    refine_steps: int = Field(
        0,
        ge=0,
        le=1000,
        description="Steps of optimising each pair's displacement field at inference",
    )
    refine_smoothness: NonNegative = Field(
        3.0,
        description="The weight of the Huber penalty on the field's gradients, in `refine_steps`",
    )

    def borrowed(self, settings: Any) -> dict[str, dict[str, Any]]:
        """Return the settings that are inherited from a pretrained translator."""
        return inherited_layer(self.translator, settings) if self.translator else {}

    def inputs(self, data: DataSettings) -> list[str]:
        """Name the network's two input channels: the moving and the fixed image."""
        return ["moving", "fixed"]

    def outputs(self, data: DataSettings) -> list[str]:
        """Name the components of the field."""
        return list("xyz"[: self.spatial_dims])

    def network_def(self, data: DataSettings) -> Entry:
        """Return the entry of the translator with its matcher."""
        dims = self.spatial_dims
        strides = level_strides(self.levels, data, dims, stem_stride=2)
        return entry(
            "networks.RegistrationNetwork",
            "spatial_dims",
            spacing_mm=per_axis(data.spacing_mm or [1.0], dims),
            strides=strides,
            matcher=entry(
                "networks.matcher.Matcher",
                *("features", "diffeomorphic"),
                strides=[[1] * dims, *strides[1:]],
                content="@model::content_channels",
                width="@model::matcher_width",
                steps="@model::level_steps",
            ),
            translator=self.translator_def(data),
        )

    def inferer_def(self) -> Entry:
        """Return the entry of the inferer, which may refine the field for each pair."""
        refining = {"steps": "@model::refine_steps", "smoothness": "@model::refine_smoothness"}
        return entry("networks.refinement.FieldInferer", **refining)

    def check_augmentation(self, augmentation: Augmentation) -> None:
        """Refuse augmentation of crops, which the sampler of pairs would not apply."""
        if augmentation.on_crops:
            raise SettingsError(
                "Registration takes TorchIO's transforms after RandWarp. Give them as "
                "data.transforms, or move them in train::augmentation."
            )
