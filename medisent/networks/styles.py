"""The style encoder of SDNet and DAFNet."""

import torch
from torch import Tensor, nn

from medisent.networks.blocks import conv


class StyleEncoder(nn.Module):
    """Gives the mean and log-variance `(B, Z)` of the style of an image with known anatomy.

    Beside pooled convolutions it reads the mean intensity in each anatomy channel, which is most
    of what a style is. It has no normalisation layer, since that would erase what it must read.
    """

    #: The channels of its convolutions.
    POOLED = 16

    def __init__(self, dims: int, anatomy: int, channels: int, style: int) -> None:
        super().__init__()
        self.trunk = nn.Sequential()
        width = self.POOLED
        for inputs in (anatomy + channels, width, width):
            self.trunk.extend([conv(dims, inputs, width, 3, 2), nn.LeakyReLU(0.2)])
        self.hidden = nn.Sequential(nn.Linear(width + anatomy * channels, 32), nn.LeakyReLU(0.2))
        self.mean, self.log_var = nn.Linear(32, style), nn.Linear(32, style)
        # At unit variance the noise would teach the decoder to ignore the style from the start.
        nn.init.constant_(self.log_var.bias, -4.0)

    def forward(self, anatomy: Tensor, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the log-variance."""
        pooled = self.trunk(torch.cat([anatomy, image], 1)).flatten(2).mean(2)
        regions = anatomy.flatten(2)
        means = regions @ image.flatten(2).mT / (regions.sum(2, keepdim=True) + 10)
        hidden = self.hidden(torch.cat([pooled, 4 * means.flatten(1) - 1], 1))
        return self.mean(hidden), self.log_var(hidden)
