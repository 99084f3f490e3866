"""A content-style translator between two modalities (Huang et al. 2018), and its segmentor.

A `side` is 0 for the source modality and 1 for the target: one number, or one for each image.
A `norm` stands in for every instance norm.
"""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from medisent.networks.blocks import (
    CONVOLUTION,
    TRANSPOSED,
    channels_last,
    conv,
    crop,
    in_fast_layout,
    require_one_channel,
    stretch,
)
from medisent.networks.decoders import film
from medisent.networks.encoders import Parts, covered_size
from medisent.networks.graphs import Traceable
from medisent.networks.unet import UNet

Side = int | Tensor
Norm = Callable[[Tensor], Tensor]
DecoderKind = Literal["adain", "spade"]
SOURCE, TARGET = 0, 1
#: The width of the layers that turn a style into modulations.
HIDDEN = 64
#: How widely drawn styles vary, as a share of how real ones do. The tails are not realistic.
SPREAD = 0.6


def standardise(features: Tensor) -> Tensor:
    """Instance norm, with nothing to learn."""
    return functional.group_norm(features, int(features.shape[1]))


class HeldNorm:
    """Takes each layer's statistics from the first pass, and uses them again in later ones.

    The network is then one function of each voxel's surroundings, so slices and windows cannot
    differ in brightness, and an empty one is not stretched to full contrast.
    """

    def __init__(self) -> None:
        self.held: list[tuple[Tensor, Tensor]] = []
        self.layer = 0

    def again(self) -> "HeldNorm":
        """Start the next pass."""
        self.layer = 0
        return self

    def __call__(self, features: Tensor) -> Tensor:
        """Standardise the next layer."""
        if self.layer == len(self.held):
            variance, mean = torch.var_mean(features.detach().flatten(2), 2, correction=0)
            self.held.append((mean.mean(0), variance.mean(0)))
        self.layer += 1
        return functional.batch_norm(features, *self.held[self.layer - 1])


def pad_edges(image: Tensor, before: Sequence[int], after: Sequence[int]) -> Tensor:
    """Repeat the edges. Zeros would tell a network how bright the image is."""
    padding = [n for pair in zip(before[::-1], after[::-1], strict=True) for n in pair]
    return functional.pad(image, padding, "replicate")


def _per_image(side: Side, like: Tensor) -> Tensor:
    return torch.as_tensor(side, device=like.device).expand(len(like))


class ContentEncoder(nn.Module):
    """Gives a map of unit variance, which no gain or offset of the image changes."""

    COMPILED = ("forward",)

    def __init__(self, stride: Sequence[int], channels: int, blocks: int) -> None:
        super().__init__()
        dims = len(stride)
        self.stem = CONVOLUTION[dims](1, channels, [n + 2 for n in stride], stride, bias=False)
        self.blocks = nn.ModuleList(
            conv(dims, channels, channels, bias=False) for _ in range(blocks)
        )

    def forward(self, image: Tensor, *, norm: Norm) -> Tensor:
        """Return the content."""
        border = [1] * (image.ndim - 2)
        features = self.stem(pad_edges(image, border, border))
        features = norm(channels_last(features))
        for block in self.blocks:
            features = norm(features + block(functional.relu(features)))
        return features


class StyleEncoder(nn.Module):
    """Encodes a style. It has no normalisation layer, which would erase the contrast."""

    def __init__(self, dims: int, style: int) -> None:
        super().__init__()
        self.trunk = nn.Sequential()
        for inputs, outputs in ((1, 12), (12, 24), (24, 32)):
            self.trunk.extend([conv(dims, inputs, outputs, 3, 2), nn.LeakyReLU(0.2)])
        self.head = nn.Sequential(
            nn.Linear(32 + 2, HIDDEN), nn.LeakyReLU(0.2), nn.Linear(HIDDEN, 2 * style)
        )

    def forward(self, image: Tensor, side: Tensor) -> Tensor:
        """Return the style `(B, Z)`."""
        image = 4 * image - 2
        variance, mean = torch.var_mean(image.flatten(2), 2)
        pooled = [self.trunk(image).flatten(2).mean(2), mean, 2 * (variance + 1e-4).sqrt()]
        source, target = self.head(torch.cat(pooled, 1)).chunk(2, 1)
        return torch.where(side[:, None] == TARGET, target, source)


class Modulated(nn.Module):
    """AdaIN and an activation. For SPADE, the content scales and shifts each voxel as well."""

    def __init__(self, dims: int, width: int, content: int, kind: DecoderKind) -> None:
        super().__init__()
        self.by_style = nn.Linear(HIDDEN, 2 * width)
        self.by_content = conv(dims, content, 2 * width) if kind == "spade" else None

    def forward(self, features: Tensor, content: Tensor, style: Tensor, norm: Norm) -> Tensor:
        """Return modulated features, of the shape of `features`."""
        features = film(norm(features), self.by_style(style))
        if self.by_content is not None:
            scale, shift = self.by_content(stretch(content, features.shape[2:])).chunk(2, 1)
            features = features * (1 + scale) + shift
        return functional.leaky_relu(features, 0.2)


class Decoder(nn.Module):
    """Renders a content in a style. A coarse branch tells apart tissues that look alike nearby."""

    COMPILED = ("forward",)

    def __init__(
        self,
        strides: Sequence[Sequence[int]],
        content: int,
        style: int,
        *,
        width: int,
        blocks: int,
        kind: DecoderKind,
    ) -> None:
        super().__init__()
        dims = len(strides[0])
        self.sides = nn.Embedding(2, HIDDEN)
        self.first = nn.Linear(style, HIDDEN)
        self.mapping = nn.Sequential(nn.LeakyReLU(0.2), nn.Linear(HIDDEN, HIDDEN), nn.Tanh())
        self.down = conv(dims, content, width, 3, strides[1])
        self.blocks = nn.ModuleList(conv(dims, width, width) for _ in range(blocks))
        self.reduce, self.up = conv(dims, width, content, 1), conv(dims, content, content)
        widths = [width] * (blocks + 1) + [content] * 2
        self.norms = nn.ModuleList(
            Modulated(dims, layer_width, content, kind) for layer_width in widths
        )
        self.coarse = conv(dims, content, 1, 1)
        # It starts at zero, since a random one would draw a checkerboard.
        self.detail = TRANSPOSED[dims](content, 1, strides[0], strides[0], bias=False)
        self.brightness = nn.Linear(HIDDEN, 2)
        nn.init.zeros_(self.detail.weight)

    def forward(self, content: Tensor, style: Tensor, side: Tensor, *, norm: Norm) -> Tensor:
        """Return the image."""
        style = self.mapping(self.first(style) + self.sides(side))
        given, (*deep, last_deep, joined, last) = (content, style, norm), self.norms
        features = self.down(content)
        for block, modulated in zip(self.blocks, deep, strict=True):
            features = features + block(modulated(features, *given))
        features = content + stretch(self.reduce(last_deep(features, *given)), content.shape[2:])
        features = joined(features, *given)
        features = features + last(self.up(features), *given)
        detail = self.detail(features)
        image = stretch(self.coarse(features), detail.shape[2:]) + detail
        # The gain stays positive, or an unusual style would invert the whole image.
        gain, level = self.brightness(style).view(-1, 2, *[1] * (image.ndim - 1)).unbind(1)
        return 0.3 + 0.2 * (image * gain.clamp(-3, 3).exp() + level)


class Translator(nn.Module):
    """Splits an image `(B, 1, *spatial)` of any size into content and style, and renders them.

    Args:
        spatial_dims: 2 or 3.
        strides: Along each axis, of the content and of the decoder's coarse branch. By default 2.
        content: The content's channels.
        style: The style's length.
        width: Of the decoder's coarse branch.
        blocks: The residual blocks of the content encoder, and of the decoder.
        decoder: How the decoder is modulated.
        shared: Whether both modalities use the same networks, or each has its own.
    """

    style_means: Tensor
    style_squares: Tensor

    def __init__(
        self,
        spatial_dims: int,
        *,
        strides: Sequence[Sequence[int]] | None = None,
        content: int = 16,
        style: int = 8,
        width: int = 32,
        blocks: Sequence[int] = (2, 3),
        decoder: DecoderKind = "adain",
        shared: bool = True,
    ) -> None:
        super().__init__()
        dims, copies = spatial_dims, range(1 if shared else 2)
        strides, self.content_channels = strides or [[2] * dims] * 2, content
        self.stride, self.style_size, self.shared = list(strides[0]), style, shared
        self.multiple = [math.prod(axis) for axis in zip(*strides, strict=True)]
        self.content_encoders = nn.ModuleList(
            ContentEncoder(strides[0], content, blocks[0]) for _ in copies
        )
        self.style_encoders = nn.ModuleList(StyleEncoder(dims, style) for _ in copies)
        self.decoders = nn.ModuleList(
            Decoder(strides, content, style, width=width, blocks=blocks[1], kind=decoder)
            for _ in copies
        )
        # For each side, the running mean of real styles, and of their outer products.
        self.register_buffer("style_means", torch.zeros(2, style))
        self.register_buffer("style_squares", torch.zeros(2, style, style))
        in_fast_layout(self, dims)

    def content(self, image: Tensor, side: Side, *, norm: Norm = standardise) -> Tensor:
        """Return the content of the image, padded at its far edges to a size that can be halved."""
        sizes = zip(image.shape[2:], self.multiple, strict=True)
        after = [max(n + -n % multiple, 2 * multiple) - n for n, multiple in sizes]
        image = pad_edges(image, [0] * len(after), after)
        return self._route(self.content_encoders, side, image, norm=norm)

    def style(self, image: Tensor, side: Side) -> Tensor:
        """Return the style, `(B, Z)`."""
        return self._route(self.style_encoders, side, image, _per_image(side, image))

    @torch.no_grad()
    def remember(self, styles: Tensor) -> None:
        """Update the style statistics for `typical`. The first half of `styles` is the source's."""
        styles = styles.float().unflatten(0, (2, -1))
        self.style_means.lerp_(styles.mean(1), 0.02)
        self.style_squares.lerp_((styles[..., None] * styles[..., None, :]).mean(1), 0.02)

    def typical(self, noise: Tensor, side: int) -> Tensor:
        """Map standard normal noise `(B, Z)` to a modality's distribution of styles, on the CPU.

        Real styles fill only a part of the prior, and the rest of it gives washed-out images.
        """
        mean, squares = self.style_means[side].cpu(), self.style_squares[side].cpu()
        sizes, axes = torch.linalg.eigh(squares - torch.outer(mean, mean))
        return mean + SPREAD * noise @ (axes * sizes.clamp(min=0).sqrt()) @ axes.T

    def render(
        self,
        content: Tensor,
        style: Tensor,
        side: Side,
        size: Sequence[int],
        *,
        norm: Norm = standardise,
    ) -> Tensor:
        """Return an image of this size, in the modality of `side`."""
        given = content, style.expand(len(content), -1), _per_image(side, content)
        return crop(self._route(self.decoders, side, *given, norm=norm), size)

    def forward(
        self, image: Tensor, style: Tensor, source: Side, target: Side, *, norm: Norm = standardise
    ) -> Tensor:
        """Return the image translated into the other modality."""
        content = self.content(image, source, norm=norm)
        return self.render(content, style, target, image.shape[2:], norm=norm)

    @torch.no_grad()
    def swap_sides(self) -> None:
        """Make the source the target, and the target the source."""
        for name, networks in list(self.named_children()):
            setattr(self, name, nn.ModuleList(list(networks.children())[::-1]))
        for moments in self.buffers():
            moments.copy_(moments.flip(0))
        for module in self.modules():
            if isinstance(module, Decoder):
                module.sides.weight.copy_(module.sides.weight.flip(0))
            elif isinstance(module, StyleEncoder):
                for weight in module.head[-1].parameters():
                    weight.copy_(weight.roll(self.style_size, 0))

    def _route(
        self, networks: nn.ModuleList, side: Side, *inputs: Tensor, **options: Norm
    ) -> Tensor:
        if self.shared or isinstance(side, int):
            return networks[0 if self.shared else int(side)](*inputs, **options)
        rows = [(side == which).nonzero()[:, 0] for which in (SOURCE, TARGET)]
        parts = [
            network(*(tensor[numbers] for tensor in inputs), **options)
            for network, numbers in zip(networks, rows, strict=True)
            if len(numbers)
        ]
        return torch.cat(parts)[torch.cat(rows).argsort()]


class MUNIT(Traceable):
    """A translator beside a U-Net, which reads either the shared content or the image itself.

    Args:
        spatial_dims: 2 or 3.
        in_channels: Must be 1.
        out_channels: The classes, and the background.
        from_content: Whether the U-Net reads the content.
        translator: By default a `Translator` with its own defaults.
        segmentor: By default a `UNet` that fits the rest.
    """

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        out_channels: int,
        *,
        from_content: bool = True,
        translator: Translator | None = None,
        segmentor: UNet | None = None,
    ) -> None:
        super().__init__()
        self.example = in_channels, *[64] * spatial_dims
        require_one_channel(self, in_channels)
        self.translator, self.from_content = translator or Translator(spatial_dims), from_content
        if segmentor is None and from_content:  # the content is halved already
            strides = [[stride] * spatial_dims for stride in (1, 2, 2, 2)]
            channels = self.translator.content_channels
            segmentor = UNet(spatial_dims, channels, out_channels, strides=strides)
        self.segmentor = segmentor or UNet(spatial_dims, 1, out_channels)

    def with_bottleneck(self, image: Tensor, side: Side) -> tuple[Tensor, Tensor]:
        """Return the class logits, and the segmentor's deepest features."""
        if not self.from_content:
            return self.segmentor.with_bottleneck(image)
        logits, bottleneck = self.segmentor.with_bottleneck(self.translator.content(image, side))
        size = covered_size(logits, self.translator.stride)
        return crop(stretch(logits, size), image.shape[2:]), bottleneck

    def forward(self, image: Tensor) -> Tensor:
        """Return the class logits of an image of the target modality."""
        return self.with_bottleneck(image, TARGET)[0]

    def of_side(self, side: int) -> Callable[[Tensor], Tensor]:
        """Return the function that gives class logits for images of one modality."""
        return lambda image: self.with_bottleneck(image, side)[0]

    def decompose(self, image: Tensor, side: Side = TARGET) -> Parts:
        """Return the half-size content, style and reconstruction. Side 0 is the source modality."""
        content, style = self.translator.content(image, side), self.translator.style(image, side)
        return Parts(content, style, self.render(content, style, image.shape[2:], side))

    def render(
        self, content: Tensor, style: Tensor, size: Sequence[int] | None = None, side: Side = TARGET
    ) -> Tensor:
        """Return a content as an image of one side, by default at the size that it covers."""
        size = size or covered_size(content, self.translator.stride)
        return self.translator.render(content, style, side, size)

    def split(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return the content and the style of an image of the target modality."""
        return self.translator.content(image, TARGET), self.translator.style(image, TARGET)
