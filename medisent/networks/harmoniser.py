"""Anatomy maps and a contrast vector, and the image of both (Dewey 2020; Zuo 2021)."""

import torch
from torch import Tensor, nn

from medisent.networks.blocks import channels_last
from medisent.networks.decoders import FilmDecoder
from medisent.networks.unet import UNet
from medisent.networks.vectors import dense

#: The quantiles that describe the tissue's brightness, and its roughness.
LEVELS = (0.05, 0.15, 0.25, 0.35, 0.5, 0.65, 0.75, 0.85, 0.92, 0.97, 0.99)
ROUGHNESS = (0.25, 0.5, 0.75, 0.95)
#: With the mean and the roughness of the darkest tiles.
MEASURES = len(LEVELS) + 2 * len(ROUGHNESS) + 2


def measure_tiles(tiles: Tensor, dark: int) -> Tensor:
    """Return `(B, MEASURES)`, of about unit size, for tiles `(B, n, x, y)`. The last are dark."""

    def quantiles(values: Tensor, shares: tuple[float, ...]) -> Tensor:
        ordered = values[:, :-dark].flatten(1).sort(1)[0]
        return ordered[:, [int(share * ordered.shape[1]) for share in shares]]

    slopes = tiles.diff(dim=2)[..., 1:].abs() + tiles.diff(dim=3)[..., 1:, :].abs()
    bends = tiles.diff(dim=2).diff(dim=3).abs()
    rough = [quantiles(values, ROUGHNESS) for values in (slopes, bends)]
    air = [values[:, -dark:].flatten(1).mean(1, keepdim=True) for values in (tiles, bends)]
    logs = (torch.cat([*rough, *air], 1) + 0.005).log()
    return torch.cat([6 * quantiles(tiles, LEVELS) - 3, 1.5 * logs + 4], 1)


def levels_of(measures: Tensor) -> Tensor:
    """Return the tissue's brightness at each of `LEVELS`, from its measures."""
    return (measures[:, : len(LEVELS)] + 3) / 6


class HarmonisingNet(nn.Module):
    """Encodes anatomy, conditioned on the scan's contrast, and renders it in a target contrast.

    It has no normalisation layer, so a part of a scan is treated as the whole is.

    Attributes:
        typical: Each site's mean measures.
    """

    typical: Tensor

    def __init__(
        self, context: UNet, dims: int, *, anatomy: int, contrast: int, width: int, sites: int
    ) -> None:
        super().__init__()
        self.context, self.contrast = context, dense(MEASURES, 64, contrast)
        self.encoder = FilmDecoder(dims, 1, contrast, anatomy, width=width, blocks=2)
        seen = anatomy + int(next(context.head.parameters()).shape[0])
        self.decoder = FilmDecoder(dims, seen, contrast, 1, width=width, blocks=2)
        self.register_buffer("typical", torch.zeros(sites, MEASURES))

    def anatomy(self, image: Tensor, measures: Tensor) -> Tensor:
        """Return maps `(B, K, *spatial)`. The image joins the first, so that detail is kept."""
        image = channels_last(4 * image - 1.5)
        maps = self.encoder(image, self.contrast(measures))
        return torch.cat([maps[:, :1] + image, maps[:, 1:]], 1)

    def render(self, anatomy: Tensor, measures: Tensor) -> Tensor:
        """Return the image of an anatomy, in the contrast of these measures."""
        both = channels_last(torch.cat([anatomy, self.context(anatomy)], 1))
        return (anatomy[:, :1] + self.decoder(both, self.contrast(measures)) + 1.5).float() / 4

    def forward(self, image: Tensor) -> Tensor:
        """Render scans of the average site in the first site's contrast."""
        return self.render(self.anatomy(image, self.typical.mean(0, True)), self.typical[:1])
