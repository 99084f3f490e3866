"""Training a translator on unpaired patches, for the `munit` and `registration` bundles."""

from typing import Annotated, NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, l1_loss

from medisent.data.batch import Sides
from medisent.data.settings import DataSettings
from medisent.losses.adversarial import least_squares
from medisent.losses.alignment import structure_distance
from medisent.methods.base import Update
from medisent.methods.settings import ModelSettings, Width, Widths, level_strides
from medisent.networks.critics import MultiScaleCritic, patch_critic
from medisent.networks.munit import DecoderKind, Translator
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
        True, description="One set of networks for both modalities, or else a set for each"
    )
    content_channels: Width = Field(16, description="Of the content, at half the resolution")
    style_size: Annotated[int, Field(ge=1, le=256)] = Field(8, description="The style's length")
    decoder: DecoderKind = Field("adain", description="`adain` or `spade`")
    decoder_width: Width = Field(32, description="The channels of the decoder's coarse branch")
    blocks: Annotated[tuple[Blocks, Blocks], Listed] = Field(
        (2, 3), description="Residual blocks of the content encoder, and of the decoder"
    )
    critic_widths: Widths = Field([16, 32, 64], description="The image critics' channels")
    critic_scales: int = Field(2, ge=1, le=4, description="Each sees half the last's resolution")
    translated: int = Field(
        2, ge=1, le=1024, description="Patches of each modality that a step translates"
    )

    def make_translator(self, data: DataSettings) -> Translator:
        """Return the translator, untrained."""
        return Translator(
            level_strides(2, data, self.spatial_dims, stem_stride=2),
            content=self.content_channels,
            style=self.style_size,
            width=self.decoder_width,
            blocks=self.blocks,
            decoder=self.decoder,
            shared=self.shared,
        )


class Translated(NamedTuple):
    """The generator's terms, and each patch's content and its translation."""

    terms: dict[str, Tensor]
    content: Tensor
    images: Tensor


class Critics(nn.Module):
    """The translator's adversaries, and the losses of both."""

    def __init__(self, model: TranslatorSettings) -> None:
        super().__init__()
        dims = model.spatial_dims
        self.images = MultiScaleCritic(dims, model.critic_widths, model.critic_scales)
        self.content = patch_critic(dims, model.content_channels, [16, 32])

    def translate(self, translator: Translator, sides: Sides) -> Translated:
        """Render each patch in its own style and in one of the other modality's, and back."""
        image, own, other, size = sides.image, sides.side, 1 - sides.side, sides.image.shape[2:]
        content, style = translator.content(image, own), translator.style(image, own)
        translator.remember(style)
        # Half of the new styles are drawn and half are real, since users ask for both.
        real = torch.rand(len(style), 1, device=style.device) < 0.5
        given = torch.where(real, style.detach().flip(0), torch.randn_like(style))
        rebuilt, translated = translator.render(
            torch.cat([content, content]), torch.cat([style, given]), torch.cat([own, other]), size
        ).chunk(2)
        again, guessed = translator.content(translated, other), self.content(content).float()
        terms = {
            "reconstruction": l1_loss(rebuilt, image),
            "cycle": l1_loss(translator.render(again, style, own, size), image),
            "content_regression": l1_loss(again, content),
            "style_regression": l1_loss(translator.style(translated, other), given),
            "style_prior": style.square().mean(),
            "realism": least_squares(self.images(translated, other), target=1),
            "structure": structure_distance(translated, image),
            "content_adversary": binary_cross_entropy_with_logits(
                guessed, torch.full_like(guessed, 0.5)
            ),
        }
        return Translated(terms, content, translated)

    def update(self, sides: Sides, made: Translated) -> Update:
        """Tell real patches from translations, and the modality from the content."""
        images = torch.cat([sides.image, made.images.detach()])
        real, fake = self.images(images, torch.cat([sides.side, 1 - sides.side])).chunk(2)
        guessed = self.content(made.content.detach()).float().flatten(1)
        truth = sides.side[:, None].expand_as(guessed).float()
        terms = {
            "critic": least_squares(real, target=1) + least_squares(fake, target=0),
            "content_critic": binary_cross_entropy_with_logits(guessed, truth),
        }
        return Update("critics", terms)
