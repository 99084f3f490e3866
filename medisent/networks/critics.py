"""Networks that tell real samples from generated ones."""

import itertools
from collections.abc import Sequence

from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

from medisent.networks.blocks import conv


def patch_critic(dims: int, in_channels: int, widths: Sequence[int]) -> nn.Sequential:
    """Return strided, spectrally normalised convolutions that give a coarse map of scores."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise([in_channels, *widths]):
        layers += [spectral_norm(conv(dims, inputs, outputs, 3, 2)), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, spectral_norm(conv(dims, widths[-1], 1, 1)))
