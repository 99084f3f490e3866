"""The settings of a translator, and the `model` section of the `munit` bundle."""

from typing import Annotated, Literal, Self

from pydantic import Field

from medisent.apps.segmentation.settings import SegmentationSettings
from medisent.components import Entry
from medisent.data.planning.plan import Plan
from medisent.data.settings import DataSettings
from medisent.engine.model_settings import ModelSettings, Width, Widths, entry, level_strides
from medisent.networks.munit import DecoderKind
from medisent.settings import Listed

Blocks = Annotated[int, Field(ge=0, le=16)]
#: The settings that a translator's weights depend on.
ARCHITECTURE = (
    "spatial_dims", "shared", "content_channels", "style_size", "decoder", "decoder_width", "blocks"
)  # fmt: skip


class TranslatorSettings(ModelSettings):
    """The part of a `model` section that describes a translator."""

    TWO_MODALITIES = True

    shared: bool = Field(
        True, description="Use one set of networks for both modalities; if false, a set for each"
    )
    content_channels: Width = Field(
        16, description="The number of content channels, which have half the image's resolution"
    )
    style_size: Annotated[int, Field(ge=1, le=256)] = Field(
        8, description="The length of the style vector"
    )
    decoder: DecoderKind = Field(
        "adain", description="How the style modulates the decoder: `adain` or `spade`"
    )
    decoder_width: Width = Field(32, description="The channels of the decoder's coarse branch")
    blocks: Annotated[tuple[Blocks, Blocks], Listed] = Field(
        (2, 3), description="Residual blocks of the content encoder, and of the decoder"
    )
    critic_widths: Widths = Field(
        [16, 32, 64], description="The channels of the image critics' layers"
    )
    critic_scales: int = Field(
        2,
        ge=1,
        le=4,
        description="The number of image critics, each at half the resolution of the one before",
    )
    translated: int = Field(
        2, ge=1, le=1024, description="Patches of each modality that a step translates"
    )

    def translator_def(self, data: DataSettings) -> Entry:
        """Return the entry of the translator."""
        return entry(
            "networks.Translator",
            *("spatial_dims", "blocks", "decoder", "shared"),
            content="@model::content_channels",
            style="@model::style_size",
            width="@model::decoder_width",
            strides=level_strides(2, data, self.spatial_dims, stem_stride=2),
        )


class MUNITSettings(TranslatorSettings, SegmentationSettings):
    """The `model` section of the `munit` bundle."""

    PLANNED = ("organs", "cardiac", "each_class")
    USAGE = ("medisent translate SCAN -o translated --model .", *SegmentationSettings.USAGE)

    strategy: Literal["content", "translation"] = Field(
        "content",
        description="What the U-Net segments: the shared `content`, or the image, after "
        "training on source scans by `translation`",
    )

    def network_def(self, data: DataSettings) -> Entry:
        """Return the entry of the translator with its segmentation network."""
        from_content, sizes = self.strategy == "content", self.sizes(data) | {"in_channels": 1}
        inputs = self.content_channels if from_content else 1
        return entry(
            "networks.MUNIT",
            **sizes,
            from_content=from_content,
            segmentor=self.unet_def(data, inputs, sizes["out_channels"], halved=from_content),
            translator=self.translator_def(data),
        )

    def resolved(self, plan: Plan) -> Self:
        """Fill in the defaults that depend on the data.

        The content's instance norms must see as much as they did in training.
        """
        if self.strategy == "content" and self.window is None:
            return self.model_copy(update={"window": plan.data.patch_size}).resolved(plan)
        return super().resolved(plan)
