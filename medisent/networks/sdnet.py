"""SDNet's four networks (Chartsias et al. 2019)."""

import itertools
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from medisent.networks.blocks import Binarisation, binarise, conv, in_fast_layout
from medisent.networks.decoders import FilmDecoder, SpadeDecoder
from medisent.networks.encoders import Parts, as_encoder
from medisent.networks.graphs import Traceable

#: By default, the anatomy's channels beyond one for each class.
FREE_CHANNELS = 5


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


class SDNet(Traceable):
    """Splits an image into binary anatomy channels and a style, and segments the anatomy alone.

    Args:
        spatial_dims: 2 or 3.
        in_channels: Of the image.
        out_channels: The classes, and the background.
        anatomy_channels: By default one for each class, and five that share the background.
        style_dims: The style's length.
        encoder: Any network from the image to `anatomy_channels` maps. By default a `UNet`.
        segmentor_widths: The segmentor's hidden layers. By default one, 8 wide.
        decoder: How the style and the anatomy meet: `film` or `spade`.
        decoder_width: The decoder's channels.
        decoder_blocks: Its residual blocks.
        binarisation: `argmax`, `round` or `gumbel`. Gradients pass straight through.
        tied: Whether the first anatomy channels are the classes, which learns far sooner than the
            paper's free channels do.
        read_tied: Whether `forward` then gives those channels' own logits, and leaves the segmentor
            out. Edges fall between voxels, and it costs less.
    """

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        out_channels: int,
        *,
        anatomy_channels: int | None = None,
        style_dims: int = 8,
        encoder: nn.Module | None = None,
        segmentor_widths: Sequence[int] | None = None,
        decoder: Literal["film", "spade"] = "film",
        decoder_width: int = 8,
        decoder_blocks: int = 2,
        binarisation: Binarisation = "argmax",
        tied: bool = True,
        read_tied: bool = True,
    ) -> None:
        super().__init__()
        self.example = in_channels, *[64] * spatial_dims
        dims, classes = spatial_dims, out_channels - 1
        self.anatomy_channels = channels = anatomy_channels or classes + FREE_CHANNELS
        self.tied_channels, self.read_tied = classes if tied else 0, tied and read_tied
        self.binarisation = binarisation
        self.anatomy_encoder = as_encoder(encoder, dims, in_channels, channels)
        self.segmentor, segmentor_widths = nn.Sequential(), segmentor_widths or [8]
        for inputs, outputs in itertools.pairwise([channels, *segmentor_widths]):
            self.segmentor.extend([conv(dims, inputs, outputs), nn.LeakyReLU(0.2, inplace=True)])
        self.segmentor.append(conv(dims, segmentor_widths[-1], out_channels, 1))
        self.style_encoder = StyleEncoder(dims, channels, in_channels, style_dims)
        self.decoder = {"film": FilmDecoder, "spade": SpadeDecoder}[decoder](
            dims, channels, style_dims, in_channels, width=decoder_width, blocks=decoder_blocks
        )
        in_fast_layout(self, dims)

    def binarise(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return the binary channels of the encoder's logits, and the probabilities behind them."""
        return binarise(logits, self.binarisation, sample=self.training, tied=self.tied_channels)

    def anatomy(self, image: Tensor) -> Tensor:
        """Return the binary channels, `(B, K, *spatial)`."""
        return self.binarise(self.anatomy_encoder(image))[0]

    def segment(self, anatomy: Tensor) -> Tensor:
        """Return the class logits of an anatomy."""
        return self.segmentor(anatomy).float().contiguous()

    def forward(self, image: Tensor) -> Tensor:
        """Return the class logits. The style encoder and the decoder do not run."""
        if not self.read_tied:
            return self.segment(self.anatomy(image))
        return self.anatomy_encoder.enlarge(self.coarse_logits(image), image.shape[2:])

    @property
    def logit_stride(self) -> list[int] | None:
        """How many times as coarse as the image `coarse_logits` are, if the mask is read there."""
        return self.anatomy_encoder.stride if self.read_tied else None

    def coarse_logits(self, image: Tensor) -> Tensor:
        """Return the tied channels' logits, after one for all the others together."""
        encoder = self.anatomy_encoder
        logits = encoder.decode(encoder.encode(image))
        classes, free = logits.tensor_split([self.tied_channels], 1)
        return torch.cat([free.float().contiguous().logsumexp(1, True), classes.float()], 1)

    def decompose(self, image: Tensor) -> Parts:
        """Take an image apart and rebuild it, with the mean of its style."""
        anatomy = self.anatomy(image)
        style = self.style_encoder(anatomy, image)[0]
        return Parts(anatomy, style, self.render(anatomy, style))

    def render(self, anatomy: Tensor, style: Tensor) -> Tensor:
        """Return the image of binary channels `(B, K, *spatial)` in a style `(B, Z)`."""
        return self.decoder(anatomy, style)

    def split(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return the content and the style."""
        return self.decompose(image)[:2]

    def rebuild(self, image: Tensor) -> Tensor:
        """Return the image as its anatomy and style describe it."""
        return self.decompose(image).reconstruction

    def adaptable(self) -> list[nn.Module]:
        """Return what test-time adaptation may change."""
        return [self.anatomy_encoder, self.style_encoder]
