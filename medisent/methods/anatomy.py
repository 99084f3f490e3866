"""Ways to train anatomy channels: rebuilding from them, moving them, and following a cine."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import l1_loss

from medisent.data.augmentation import random_warps, warp
from medisent.data.batch import Motion
from medisent.data.settings import DataSettings
from medisent.losses.disentanglement import Posterior, gaussian_kl
from medisent.losses.segmentation import soft_dice_distance
from medisent.networks.blocks import every_other
from medisent.networks.sdnet import SDNet
from medisent.networks.temporal import TemporalNet

#: How many recent styles there are to re-render in.
STYLES = 64


def rebuilding_terms(
    encoder: nn.Module, decoder: nn.Module, image: Tensor, anatomy: Tensor, source: Tensor
) -> tuple[dict[str, Tensor], Posterior]:
    """Read each image's style beside its anatomy, and rebuild it on the `source` anatomy.

    `latent` renders a style from the prior and reads it back; at half size, as it is a global code.
    """
    style, small = Posterior.draw(*encoder(anatomy.detach(), image)), every_other(anatomy.detach())
    drawn = torch.randn_like(style.mean)
    terms = {
        "reconstruction": l1_loss(decoder(source, style.sample), image),
        "kl": gaussian_kl(style.mean, style.log_var),
        "latent": l1_loss(encoder(small, decoder(small, drawn))[0], drawn),
    }
    return terms, style


class Movement(NamedTuple):
    """A random turn, zoom and mirroring of each patch, for the equivariance loss (Lorenz 2019)."""

    warps: Tensor

    @classmethod
    def draw(cls, image: Tensor, data: DataSettings) -> "Movement":
        """Draw from the ranges of the augmentation."""
        random = np.random.default_rng(int(torch.randint(2**31, ())))
        warps = random_warps(len(image), data.model_copy(update={"resolution": 0.0}), random)
        return cls(torch.from_numpy(warps).to(image))

    def __call__(self, maps: Tensor) -> Tensor:
        """Move `(B, K, *spatial)`. What comes from beyond the patch is zero."""
        return warp(maps, maps[:, 0].detach(), self.warps, maps.shape[2:])[0]

    def mismatch(self, before: Tensor, after: Tensor) -> Tensor:
        """Return the squared error of `after` from the moved `before`, where that stays in view."""
        in_view = self(torch.ones_like(before[:, :1])) > 0.999
        errors = (self(before) - after).square().sum(1, keepdim=True)
        return (errors * in_view).sum() / in_view.sum().clamp(min=1)


class StyleBank(nn.Module):
    """Factor augmentation (Liu et al. 2020): a labelled anatomy in another scan's style."""

    styles: Tensor

    def __init__(self, style_dims: int) -> None:
        super().__init__()
        self.register_buffer("styles", torch.zeros(STYLES, style_dims))

    def add(self, styles: Tensor) -> None:
        """Remember these styles in place of the oldest."""
        self.styles = torch.cat([styles.detach().float(), self.styles])[:STYLES]

    @torch.no_grad()
    def rerender(self, network: SDNet, image: Tensor) -> Tensor:
        """Return the images in remembered styles, with the detail that the decoder leaves out."""
        parts = network.eval().decompose(image)
        network.train()
        styles = self.styles[torch.randint(STYLES, (len(image),))]
        return image + network.decoder(parts.anatomy, styles) - parts.reconstruction


def temporal_error(temporal: TemporalNet, anatomy: Tensor, motion: Motion) -> Tensor:
    """Predict the later frames' anatomy from the earlier ones', which come first in `anatomy`."""
    earlier, later = anatomy.chunk(2)
    return soft_dice_distance(temporal(earlier, motion.times), later.detach())
