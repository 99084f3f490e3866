"""Latent regression, which SDNet and DAFNet share."""

import torch
from torch import Tensor, nn
from torch.nn.functional import l1_loss

from medisent.networks.blocks import every_other


def latent_regression(
    encoder: nn.Module, decoder: nn.Module, anatomy: Tensor, like: Tensor
) -> Tensor:
    """Render a style drawn from the prior, and return the L1 error of the style read back from it.

    The anatomy is halved in size, which saves time and loses nothing of a global code.

    Args:
        encoder: The style encoder.
        decoder: Renders an anatomy in a style.
        anatomy: Binary channels `(B, K, *spatial)`. They get no gradient.
        like: Any styles `(B, Z)`, whose shape the drawn styles take.
    """
    small, drawn = every_other(anatomy.detach()), torch.randn_like(like)
    return l1_loss(encoder(small, decoder(small, drawn))[0], drawn)
