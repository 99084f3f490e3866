"""SDNet (Chartsias et al. 2019): an image as binary anatomy channels and a style vector."""

import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from medisent.errors import SettingsError
from medisent.networks.blocks import Binarisation, binarise, conv, in_fast_layout
from medisent.networks.decoders import FilmDecoder, SpadeDecoder
from medisent.networks.encoders import Parts, as_encoder
from medisent.networks.graphs import Traceable
from medisent.networks.styles import StyleEncoder
from medisent.networks.tissues import (
    LevelStyleEncoder,
    PaintingDecoder,
    TissueHead,
    relative_intensities,
)
from medisent.networks.unet import Encoded

#: The default numbers of anatomy channels beside the classes: from the tissue head, and from an
#: encoder that gives all channels.
TISSUE_CHANNELS, FREE_CHANNELS = 12, 5


class Anatomy(NamedTuple):
    """Anatomy channels `(B, K, *spatial)`.

    Attributes:
        binary: All channels, exactly 0 or 1. Gradients pass straight through.
        soft: The probabilities of the tissue channels; without a tissue head, of all channels.
    """

    binary: Tensor
    soft: Tensor


class SDNet(Traceable):
    """Splits an image into binary anatomy channels and a style, and segments it.

    By default the anatomy has two layers. The encoder gives a channel for each class, as a U-Net
    does. A shallow head gives tissue channels, which cover the whole image, classes included.
    Without `tissues`, as in the paper, the encoder gives all channels and a segmentor reads them.

    Args:
        spatial_dims: 2 or 3.
        in_channels: The image's channels.
        out_channels: The number of classes, plus one for the background.
        anatomy_channels: By default the classes and 12 tissues; without `tissues`, the classes
            and 5 free channels.
        style_dims: The length of the style vector.
        encoder: Any segmentation network; by default a `UNet`. With `tissues`, it gives a map for
            each class and then at least one for the background. Otherwise it gives
            `anatomy_channels` maps.
        tissues: Whether there is a tissue head. By default there is, unless `tied`, `read_tied`
            or `segmentor_widths` calls for a segmentor.
        segmentor_widths: The segmentor's hidden layers. By default one, 8 wide.
        decoder: How the style modulates the anatomy: `film` or `spade`.
        decoder_width: The decoder's channels.
        decoder_blocks: The decoder's residual blocks.
        binarisation: `argmax`, `round` or `gumbel`. Gradients pass straight through. `round` can
            leave a voxel in no channel.
        tied: Whether the first anatomy channels are the classes, which are learnt far sooner than
            the paper's free channels.
        read_tied: Whether `forward` gives the class channels' own logits, and not the
            segmentor's. The mask's edges are then placed more finely than the network's grid.
    """

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        out_channels: int,
        *,
        anatomy_channels: int | None = None,
        style_dims: int = 16,
        encoder: nn.Module | None = None,
        tissues: bool | None = None,
        segmentor_widths: Sequence[int] | None = None,
        decoder: Literal["film", "spade"] = "film",
        decoder_width: int = 16,
        decoder_blocks: int = 2,
        binarisation: Binarisation = "argmax",
        tied: bool = True,
        read_tied: bool = True,
    ) -> None:
        super().__init__()
        self.example = in_channels, *[64] * spatial_dims
        dims, classes = spatial_dims, out_channels - 1
        self.tied_channels, self.read_tied = classes if tied else 0, tied and read_tied
        needs_segmentor = bool(segmentor_widths) or not self.read_tied
        if tissues and needs_segmentor:
            raise ValueError(
                "An SDNet with tissues has no segmentor. Leave tied, read_tied and "
                "segmentor_widths at their defaults, or give tissues=False."
            )
        tissues = not needs_segmentor if tissues is None else tissues
        usual = classes + (TISSUE_CHANNELS if tissues else FREE_CHANNELS)
        self.anatomy_channels = channels = anatomy_channels or usual
        if channels <= classes:
            raise SettingsError(
                f"anatomy_channels is {channels}, too few for {classes} classes and the "
                f"background. Give at least {classes + 1}."
            )
        self.binarisation = binarisation
        maps = out_channels if tissues else channels
        self.anatomy_encoder = as_encoder(encoder, dims, in_channels, maps)
        self.segmentor = self.tissue_head = None
        sizes = dims, channels, in_channels, style_dims
        if tissues:
            deep_width = self.anatomy_encoder.context_width
            self.tissue_head = TissueHead(
                dims, in_channels, classes, deep_width, channels - classes
            )
            self.style_encoder: StyleEncoder = LevelStyleEncoder(*sizes, classes=classes)
        else:
            self.segmentor = _segmentor(dims, [channels, *(segmentor_widths or [8])], out_channels)
            self.style_encoder = StyleEncoder(*sizes)
        self.decoder: nn.Module = {"film": FilmDecoder, "spade": SpadeDecoder}[decoder](
            dims, channels, style_dims, in_channels, width=decoder_width, blocks=decoder_blocks
        )
        if isinstance(self.style_encoder, LevelStyleEncoder):
            self.decoder = PaintingDecoder(self.decoder, self.style_encoder)
        in_fast_layout(self, dims)

    def binarise(self, logits: Tensor) -> Anatomy:
        """Return the binary channels of the encoder's logits, and the probabilities behind them."""
        how = "argmax" if self.tissue_head else self.binarisation
        return Anatomy(*binarise(logits, how, sample=self.training, tied=self.tied_channels))

    def tissue_context(self, encoded: Encoded, box: Sequence[slice] = ()) -> Tensor:
        """Return the tissue head's input from the encoder: binary classes, then deep features.

        Args:
            encoded: The encoder's output.
            box: A crop of the images, as a slice along each spatial axis. By default all of them.
        """
        assert self.tissue_head
        classes = self.binarise(encoded.logits[:, :, *box]).binary[:, : self.tied_channels]
        if self.tissue_head.project is None:
            return classes
        deep = self.tissue_head.project(encoded.context.detach())
        deep = self.anatomy_encoder.enlarge(deep, encoded.logits.shape[2:])
        return torch.cat([classes, deep[:, :, *box]], 1)

    def with_tissues(self, intensities: Tensor, context: Tensor) -> Anatomy:
        """Return both layers of channels, from `relative_intensities` and `tissue_context`."""
        assert self.tissue_head
        logits = self.tissue_head(intensities, context)
        tissues, soft = binarise(logits, self.binarisation, sample=self.training)
        return Anatomy(torch.cat([context[:, : self.tied_channels], tissues], 1), soft)

    def anatomy_of(self, image: Tensor, encoded: Encoded) -> Anatomy:
        """Return the anatomy of an image that the encoder has already read."""
        if self.tissue_head is None:
            return self.binarise(encoded.logits)
        return self.with_tissues(relative_intensities(image), self.tissue_context(encoded))

    def anatomy(self, image: Tensor) -> Tensor:
        """Return the binary channels, `(B, K, *spatial)`."""
        return self.anatomy_of(image, self.anatomy_encoder.with_features(image)).binary

    def segment(self, anatomy: Tensor) -> Tensor:
        """Return the segmentor's class logits of an anatomy."""
        assert self.segmentor
        return self.segmentor(anatomy).float().contiguous()

    def forward(self, image: Tensor) -> Tensor:
        """Return the class logits. The tissue head, style encoder and decoder do not run."""
        if not self.read_tied:
            return self.segment(self.anatomy(image))
        return self.anatomy_encoder.enlarge(self.coarse_logits(image), image.shape[2:])

    @property
    def logit_stride(self) -> list[int] | None:
        """The stride of `coarse_logits`, or None if a segmentor gives the mask."""
        return self.anatomy_encoder.stride if self.read_tied else None

    def coarse_logits(self, image: Tensor) -> Tensor:
        """Return the background's logit and then the classes', at the encoder's resolution."""
        encoder = self.anatomy_encoder
        logits = encoder.decode(encoder.encode(image))
        classes, free = logits.tensor_split([self.tied_channels], 1)
        return torch.cat([free.float().contiguous().logsumexp(1, True), classes.float()], 1)

    def decompose(self, image: Tensor) -> Parts:
        """Return the anatomy, the mean of the style, and the reconstruction from both."""
        anatomy, style = self.split(image)
        return Parts(anatomy, style, self.render(anatomy, style))

    def render(self, anatomy: Tensor, style: Tensor) -> Tensor:
        """Return the image of binary channels `(B, K, *spatial)` in a style `(B, Z)`."""
        return self.decoder(anatomy, style)

    def split(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return the anatomy and the mean of the style."""
        anatomy = self.anatomy(image)
        return anatomy, self.style_encoder(anatomy, image)[0]

    def reconstruct(self, image: Tensor) -> Tensor:
        """Return the image's reconstruction from its anatomy and style."""
        return self.decompose(image).reconstruction

    def adaptable(self) -> list[nn.Module]:
        """Return the modules that test-time adaptation may change."""
        return [self.anatomy_encoder, self.style_encoder]


def _segmentor(dims: int, widths: Sequence[int], outputs: int) -> nn.Sequential:
    """Return the paper's segmentor. The first of `widths` is the number of anatomy channels."""
    layers = nn.Sequential()
    for inputs, width in itertools.pairwise(widths):
        layers.extend([conv(dims, inputs, width), nn.LeakyReLU(0.2, inplace=True)])
    return layers.append(conv(dims, widths[-1], outputs, 1))
