"""Networks that tell real samples from generated ones."""

import itertools
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from medisent.networks.blocks import conv


def patch_critic(dims: int, in_channels: int, widths: Sequence[int]) -> nn.Sequential:
    """Return strided, spectrally normalised convolutions that give a coarse map of scores."""
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise([in_channels, *widths]):
        layers += [spectral_norm(conv(dims, inputs, outputs, 3, 2)), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, spectral_norm(conv(dims, widths[-1], 1, 1)))


class _Pooled(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return features.flatten(2).mean(2)


def domain_critic(in_channels: int, domains: int) -> nn.Sequential:
    """Return a classifier that gives each domain's logit from the mean of a map of features."""
    return nn.Sequential(
        _Pooled(), nn.Linear(in_channels, 64), nn.LeakyReLU(0.2), nn.Linear(64, domains)
    )
