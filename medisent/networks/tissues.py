"""SDNet's tissue channels, which hold what the class channels leave out of a scan.

A shallow head finds them at full resolution. The style is mostly each channel's intensity level,
and the decoder paints the channels with those levels before it adds any detail.
"""

import torch
from torch import Tensor, nn

from medisent.networks.blocks import channels_last, conv
from medisent.networks.styles import StyleEncoder

#: How many voxels of an image are sorted to estimate its ranks and percentiles.
SORTED_VOXELS = 2048
#: A typical intensity of a normalised scan, and the scale of a style's levels about it.
TYPICAL_LEVEL, LEVEL_SCALE = 0.4, 4.0
#: The ridge of the fit of levels, in voxels. A smaller channel is drawn towards the image's mean.
RIDGE_VOXELS = 10.0


def relative_intensities(image: Tensor) -> Tensor:
    """Return each channel's ranks, and its values between its 1st and 98th percentiles.

    Both lie about -2 to 2. The ranks ignore any rising curve. The scaled values ignore gain, and
    tell the noise of a flat region from a real edge, which ranks cannot.

    Args:
        image: `(B, C, *spatial)`.

    Returns:
        `(B, 2C, *spatial)`, with no gradient.
    """
    values = image.detach().float().flatten(2).contiguous()
    ordered = values[..., :: values.shape[2] // SORTED_VOXELS | 1].sort().values.contiguous()
    count = ordered.shape[2]
    ranks = torch.searchsorted(ordered, values) / count
    low, high = (ordered[..., int(share * count), None] for share in (0.01, 0.98))
    scaled = (values - low) / (high - low + 1e-3)
    both = torch.cat([ranks, scaled.clamp(-0.25, 1.5)], 1)
    return (4 * both - 2).unflatten(2, image.shape[2:])


class TissueHead(nn.Module):
    """Gives the logits of the tissue channels, from intensities, classes and deep features.

    Args:
        dims: 2 or 3.
        in_channels: The image's channels.
        classes: The number of class channels.
        deep_width: The channels of the encoder's deep features, or 0 if the encoder has none.
        tissues: The number of tissue channels.
    """

    #: The channels of the hidden layers, and of the projection of the deep features.
    WIDTH, CONTEXT = 16, 8

    def __init__(
        self, dims: int, in_channels: int, classes: int, deep_width: int, tissues: int
    ) -> None:
        super().__init__()
        self.project = conv(dims, deep_width, self.CONTEXT, 1) if deep_width else None
        inputs = 2 * in_channels + classes + self.CONTEXT * bool(deep_width)
        self.layers = nn.Sequential(
            conv(dims, inputs, self.WIDTH),
            nn.LeakyReLU(0.2, inplace=True),
            conv(dims, self.WIDTH, self.WIDTH),
            nn.LeakyReLU(0.2, inplace=True),
            conv(dims, self.WIDTH, tissues, 1),
        )

    def forward(self, intensities: Tensor, context: Tensor) -> Tensor:
        """Take `relative_intensities`, and the class channels with the projected deep features."""
        return self.layers(channels_last(torch.cat([intensities, context], 1)))


def _typical_levels(classes: int, channels: int) -> Tensor:
    """Return `(K, 1)`. A class channel's level is added to a tissue's, so it is typically 0."""
    return TYPICAL_LEVEL * (torch.arange(channels) >= classes).float()[:, None]


class LevelStyleEncoder(StyleEncoder):
    """Adds to the style a linear code of the channels' intensity levels, by least squares."""

    typical: Tensor

    def __init__(self, dims: int, anatomy: int, channels: int, style: int, *, classes: int) -> None:
        super().__init__(dims, anatomy, channels, style)
        self.code = nn.Linear(anatomy * channels, style, bias=False)
        nn.init.orthogonal_(self.code.weight)
        self.register_buffer("typical", _typical_levels(classes, anatomy), persistent=False)

    def levels(self, anatomy: Tensor, image: Tensor) -> Tensor:
        """Return the levels `(B, K, C)` with which the channels sum to the image most closely."""
        regions, values = anatomy.detach().float().flatten(2), image.float().flatten(2)
        means = values.mean(2, keepdim=True)
        ridge = RIDGE_VOXELS * torch.eye(regions.shape[1], device=regions.device)
        offsets = torch.linalg.solve_ex(regions @ regions.mT + ridge, regions @ (values - means).mT)
        return offsets.result + means.mT * (self.typical > 0)

    def forward(self, anatomy: Tensor, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the log-variance of the style."""
        mean, log_var = super().forward(anatomy, image)
        with torch.autocast("cuda" if image.is_cuda else "cpu", enabled=False):
            levels = LEVEL_SCALE * (self.levels(anatomy, image) - self.typical)
            return mean + self.code(levels.flatten(1)), log_var


class PaintingDecoder(nn.Module):
    """Paints each anatomy channel with a level that is linear in the style, and adds detail.

    Args:
        detail: A FiLM or SPADE decoder, which draws partial volume, blur and shading.
        encoder: The style encoder, whose code of the levels this decoder starts by inverting.
    """

    #: The weight of the detail, which keeps it small until training has use for it.
    DETAIL = 0.3
    typical: Tensor

    def __init__(self, detail: nn.Module, encoder: LevelStyleEncoder) -> None:
        super().__init__()
        self.detail, self.levels = detail, nn.Linear(*encoder.code.weight.shape)
        with torch.no_grad():
            self.levels.weight.copy_(encoder.code.weight.T)
            self.levels.bias.zero_()
        self.register_buffer("typical", encoder.typical.clone(), persistent=False)

    def forward(self, anatomy: Tensor, style: Tensor) -> Tensor:
        """Return the image `(B, C, *spatial)`."""
        detail = self.DETAIL * self.detail(anatomy, style).float()
        with torch.autocast("cuda" if anatomy.is_cuda else "cpu", enabled=False):
            levels = self.levels(style.float()).unflatten(1, (len(self.typical), -1))
            painted = (levels / LEVEL_SCALE + self.typical).mT @ anatomy.float().flatten(2)
        return painted.view(detail.shape) + detail
