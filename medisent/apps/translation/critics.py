"""Training a translator on unpaired patches, for the `munit` and `registration` bundles."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, l1_loss

from medisent.apps.translation.sampler import UnpairedBatch
from medisent.apps.translation.settings import TranslatorSettings
from medisent.engine.method import Update
from medisent.losses.adversarial import least_squares
from medisent.losses.alignment import structure_distance
from medisent.networks.critics import MultiScaleCritic, patch_critic
from medisent.networks.munit import Translator


class Translated(NamedTuple):
    """The generator's losses, and each patch's content and translation."""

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

    def translate(self, translator: Translator, unpaired: UnpairedBatch) -> Translated:
        """Reconstruct each patch, translate it to the other modality, and translate it back."""
        image, size = unpaired.image, unpaired.image.shape[2:]
        side, other_side = unpaired.side, 1 - unpaired.side
        content, style = translator.content(image, side), translator.style(image, side)
        translator.remember(style)
        # Half of the new styles are drawn and half are real, since users ask for both.
        is_real = torch.rand(len(style), 1, device=style.device) < 0.5
        new_style = torch.where(is_real, style.detach().flip(0), torch.randn_like(style))
        styles, sides = torch.cat([style, new_style]), torch.cat([side, other_side])
        rendered = translator.render(torch.cat([content, content]), styles, sides, size)
        rebuilt, translated = rendered.chunk(2)
        translated_content = translator.content(translated, other_side)
        side_logits = self.content(content).float()
        undecided = torch.full_like(side_logits, 0.5)
        terms = {
            "reconstruction": l1_loss(rebuilt, image),
            "cycle": l1_loss(translator.render(translated_content, style, side, size), image),
            "content_regression": l1_loss(translated_content, content),
            "style_regression": l1_loss(translator.style(translated, other_side), new_style),
            "style_prior": style.square().mean(),
            "realism": least_squares(self.images(translated, other_side), target=1),
            "structure": structure_distance(translated, image),
            "content_adversary": binary_cross_entropy_with_logits(side_logits, undecided),
        }
        return Translated(terms, content, translated)

    def update(self, unpaired: UnpairedBatch, translation: Translated) -> Update:
        """Return the critics' losses: real against translated, and the content's modality."""
        images = torch.cat([unpaired.image, translation.images.detach()])
        real, fake = self.images(images, torch.cat([unpaired.side, 1 - unpaired.side])).chunk(2)
        side_logits = self.content(translation.content.detach()).float().flatten(1)
        truth = unpaired.side[:, None].expand_as(side_logits).float()
        terms = {
            "critic": least_squares(real, target=1) + least_squares(fake, target=0),
            "content_critic": binary_cross_entropy_with_logits(side_logits, truth),
        }
        return Update("critics", terms)
