"""Decoders that render an image from anatomy `(B, K, *spatial)` and style `(B, Z)`.

They are narrow, and have no path from the image, so all geometry has to come through the anatomy.
"""

from torch import Tensor, nn
from torch.nn import functional

from medisent.networks.blocks import conv, stretch


def film(features: Tensor, modulation: Tensor) -> Tensor:
    """FiLM: `modulation` `(B, 2C)` holds each channel's scale minus 1, and then its shift."""
    scale, shift = modulation.view(*modulation.shape, *[1] * (features.ndim - 2)).chunk(2, 1)
    return features * (1 + scale) + shift


class FilmDecoder(nn.Module):
    """Residual convolutions of the anatomy, each modulated by the style (Perez et al. 2018)."""

    modulate = staticmethod(film)

    def __init__(
        self, dims: int, anatomy: int, style: int, outputs: int, *, width: int, blocks: int
    ) -> None:
        super().__init__()
        self.first = conv(dims, anatomy, width)
        self.blocks = nn.ModuleList(conv(dims, width, width) for _ in range(blocks))
        self.modulation = nn.Sequential(
            nn.Linear(style, 32), nn.LeakyReLU(0.2), nn.Linear(32, 2 * width * (blocks + 1))
        )
        self.last = conv(dims, width, outputs, 1)

    def forward(self, anatomy: Tensor, style: Tensor) -> Tensor:
        """Return the image."""
        first, *rest = self.modulation(style).chunk(len(self.blocks) + 1, 1)
        features = self.modulate(self.first(anatomy), first)
        for block, modulation in zip(self.blocks, rest, strict=True):
            modulated = self.modulate(block(features), modulation)
            features = features + functional.leaky_relu(modulated, 0.2)
        return self.last(features)


def adain(features: Tensor, modulation: Tensor) -> Tensor:
    """Give each channel the mean and deviation that the modulation sets (Huang 2017)."""
    return film(functional.instance_norm(features), modulation)


class AdainDecoder(FilmDecoder):
    """A FiLM decoder that normalises each map first, so contrast can come only from the style."""

    modulate = staticmethod(adain)


class SpadeBlock(nn.Module):
    """Instance norm, scaled and shifted at each voxel by the anatomy, beside a shortcut."""

    def __init__(self, dims: int, anatomy: int, width: int) -> None:
        super().__init__()
        self.modulation = nn.Sequential(
            conv(dims, anatomy, width), nn.ReLU(), conv(dims, width, 2 * width)
        )
        self.conv = conv(dims, width, width)

    def forward(self, features: Tensor, anatomy: Tensor) -> Tensor:
        """Return modulated features, of the shape of `features`."""
        scale, shift = self.modulation(anatomy).chunk(2, 1)
        modulated = functional.instance_norm(features) * (1 + scale) + shift
        return features + self.conv(functional.leaky_relu(modulated, 0.2))


class SpadeDecoder(nn.Module):
    """The style seeds a coarse map, and the anatomy modulates it (Park et al. 2019).

    The seed is stretched to the anatomy's size at once, not doubled between the blocks.
    """

    def __init__(
        self, dims: int, anatomy: int, style: int, outputs: int, *, width: int, blocks: int
    ) -> None:
        super().__init__()
        self.seed = nn.Sequential(
            nn.Linear(style, width * 2**dims), nn.Unflatten(1, (width, *[2] * dims))
        )
        self.blocks = nn.ModuleList(SpadeBlock(dims, anatomy, width) for _ in range(blocks))
        self.last = nn.Sequential(nn.LeakyReLU(0.2), conv(dims, width, outputs, 1))

    def forward(self, anatomy: Tensor, style: Tensor) -> Tensor:
        """Return the image."""
        features = stretch(self.seed(style), anatomy.shape[2:])
        for block in self.blocks:
            features = block(features, anatomy)
        return self.last(features)
