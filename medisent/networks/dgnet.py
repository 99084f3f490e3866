"""DGNet's networks (Liu et al. 2021)."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from medisent.networks.blocks import conv
from medisent.networks.decoders import AdainDecoder
from medisent.networks.encoders import Parts, as_encoder, covered_size
from medisent.networks.graphs import Traceable


class Codes(NamedTuple):
    """DGNet's codes and outputs. `mean` and `log_var` are `(B, 2, Z)`: shared, then domain."""

    logits: Tensor
    bottleneck: Tensor
    content: Tensor
    mean: Tensor
    log_var: Tensor
    sample: Tensor
    domain_logits: Tensor
    reconstruction: Tensor


class DGNet(Traceable):
    """Segments from continuous content channels, beside a shared and a domain's style code.

    Args:
        spatial_dims: 2 or 3.
        in_channels: Of the image.
        out_channels: The classes, and the background.
        domains: How many the domain's code is to tell apart.
        content_channels: By default four more than `out_channels`.
        style_dims: The length of either code.
        encoder: Any network from the image to `content_channels` maps. By default a `UNet`.
    """

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        out_channels: int,
        *,
        domains: int = 2,
        content_channels: int | None = None,
        style_dims: int = 8,
        encoder: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.example = in_channels, *[64] * spatial_dims
        dims, content = spatial_dims, content_channels or out_channels + 4
        self.encoder = as_encoder(encoder, dims, in_channels, content)
        self.task = nn.Sequential(
            conv(dims, content, 16), nn.LeakyReLU(0.2), conv(dims, 16, out_channels, 1)
        )
        self.style_trunk = nn.Sequential()
        for inputs in (in_channels, 16, 16):
            self.style_trunk.extend([conv(dims, inputs, 16, 3, 2), nn.LeakyReLU(0.2)])
        self.style_head = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 4 * style_dims))
        self.classifier = nn.Linear(style_dims, domains)
        self.decoder = AdainDecoder(dims, content, 2 * style_dims, in_channels, width=8, blocks=2)

    def forward(self, image: Tensor) -> Tensor:
        """Return the class logits."""
        content = self.encoder.decode(self.encoder.encode(image))
        return self.encoder.enlarge(self.task(content), image.shape[2:])

    def codes(self, image: Tensor) -> Codes:
        """Return all codes and outputs, with maps at the first level's resolution."""
        levels, size = self.encoder.encode(image), image.shape[2:]
        content = self.encoder.decode(levels)
        variance, average = torch.var_mean(self.style_trunk(image).flatten(2), 2, correction=0)
        pooled = torch.cat([average, (variance + 1e-6).sqrt()], 1)
        mean, log_var = self.style_head(pooled).view(len(image), 2, 2, -1).unbind(1)
        log_var = log_var - 4  # at unit variance the decoder would learn to ignore the codes
        sample = mean + self.training * torch.randn_like(mean) * (log_var / 2).exp()
        logits = self.encoder.enlarge(self.task(content), size)
        rebuilt = self.render(content, sample.flatten(1), size)
        domain = self.classifier(sample[:, 1])
        return Codes(logits, levels[-1], content, mean, log_var, sample, domain, rebuilt)

    def decompose(self, image: Tensor) -> Parts:
        """Return the content at the encoder's stride, both style codes, and the reconstruction."""
        codes = self.codes(image)
        return Parts(codes.content, codes.sample.flatten(1), codes.reconstruction)

    def render(self, content: Tensor, style: Tensor, size: Sequence[int] | None = None) -> Tensor:
        """Return the image of a content in a style, by default at the size that it covers."""
        size = size or covered_size(content, self.encoder.stride)
        return self.encoder.enlarge(self.decoder(content, style), size)

    def split(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return the content as shares of each voxel of the image, and the style, for measuring."""
        codes = self.codes(image)
        content = self.encoder.enlarge(codes.content, image.shape[2:])
        return content.softmax(1), codes.mean.flatten(1)
