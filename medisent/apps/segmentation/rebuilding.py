"""The terms that rebuild an image from its anatomy and its style, for SDNet and DAFNet."""

import torch
from torch import Tensor, nn
from torch.nn.functional import l1_loss

from medisent.losses.disentanglement import Posterior, gaussian_kl
from medisent.networks.blocks import every_other


@torch.autocast("cuda", enabled=False)  # these networks are so narrow that casts would outcost them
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
