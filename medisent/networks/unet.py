"""The residual U-Net that is both the baseline and SDNet's anatomy encoder."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from medisent.fields import interpolated
from medisent.networks.blocks import (
    NormKind,
    Residual,
    channels_last,
    conv,
    conv_norm,
    crop,
    in_fast_layout,
    mix_styles,
    standardise_locally,
    stretch,
)
from medisent.networks.graphs import Traceable


def plan_strides(
    levels: int, patch_size: Sequence[int], spacing_mm: Sequence[float], *, stem_stride: int
) -> list[list[int]]:
    """Return each level's stride along each axis. Thick or few slices are not halved.

    Example:
        >>> plan_strides(4, [96, 96, 8], [1.5, 1.5, 10], stem_stride=2)
        [[2, 2, 1], [2, 2, 1], [2, 2, 2], [2, 2, 2]]
    """
    steps, sizes, strides = list(spacing_mm), list(patch_size), []
    for level in range(levels):
        factor = 2 if level else stem_stride
        stride = [
            factor if step < 2 * min(steps) and size >= 4 else 1
            for step, size in zip(steps, sizes, strict=True)
        ]
        steps = [step * by for step, by in zip(steps, stride, strict=True)]
        sizes = [size // by for size, by in zip(sizes, stride, strict=True)]
        strides.append(stride)
    return strides


class Encoded(NamedTuple):
    """An encoder's outputs for a batch.

    Attributes:
        logits: `(B, K, *spatial)`, on the images' grid.
        features: The bottleneck's maps, and then each decoder level's, from coarse to fine.
    """

    logits: Tensor
    features: Sequence[Tensor]

    @property
    def bottleneck(self) -> Tensor:
        """The deepest features."""
        return self.features[0]

    @property
    def context(self) -> Tensor:
        """The second finest features, which know organs but not single voxels."""
        return self.features[-2:][0]

    def rows(self, images: slice) -> "Encoded":
        """Return the logits and features of some images of the batch."""
        return Encoded(self.logits[images], [maps[images] for maps in self.features])


class UNet(Traceable):
    """Maps `(B, in_channels, *spatial)` to logits `(B, out_channels, *spatial)`, at any size.

    Args:
        spatial_dims: 2 or 3.
        in_channels: Of the image.
        out_channels: Of the logits.
        widths: Channels at each level.
        strides: Each level's stride along each axis; by default 2. If the first level has one, the
            logits are computed at its resolution and interpolated, which is a third of the cost.
        norm: The normalisation layers, if any.
        mixstyle: The chance that each of the first two levels mixes styles, in training.
        local_contrast: If above 0, the input is standardised within about so many voxels.
    """

    COMPILED = "encode", "decode"

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        out_channels: int,
        *,
        widths: Sequence[int] = (16, 32, 64, 128),
        strides: Sequence[Sequence[int]] | None = None,
        norm: NormKind | None = "batch",
        mixstyle: float = 0.0,
        local_contrast: float = 0.0,
    ) -> None:
        super().__init__()
        self.example = in_channels, *[64] * spatial_dims
        self.mixstyle, self.local_contrast = mixstyle, local_contrast
        dims, pairs = spatial_dims, list(itertools.pairwise(widths))
        strides = strides or [[2] * dims] * len(widths)
        self.stride, self.context_width = list(strides[0]), widths[:2][-1]
        self.multiple = [math.prod(axis) for axis in zip(*strides, strict=True)]
        # An even kernel keeps the stem's grid centred on the image's, as interpolation expects.
        kernel = [stride + 2 for stride in strides[0]]
        stem = nn.Sequential(
            conv_norm(dims, in_channels, widths[0], kernel, strides[0], norm=norm),
            conv_norm(dims, widths[0], widths[0], norm=norm),
        )
        self.down = nn.ModuleList([stem]).extend(
            nn.Sequential(
                conv_norm(dims, narrow, wide, 3, stride, norm=norm), Residual(dims, wide, norm=norm)
            )
            for (narrow, wide), stride in zip(pairs, strides[1:], strict=True)
        )
        self.reduce = nn.ModuleList(conv_norm(dims, b, a, 1, norm=norm) for a, b in pairs[::-1])
        self.up = nn.ModuleList(conv_norm(dims, a, a, norm=norm) for a, _ in pairs[::-1])
        self.head = conv(dims, widths[0], out_channels)
        in_fast_layout(self, dims)

    def pad(self, image: Tensor) -> Tensor:
        """Add zeros at the far edges, up to a size that can be halved."""
        size = image.shape[2:]
        pads = zip(size[::-1], self._padded(size)[::-1], strict=True)
        return functional.pad(image, [p for n, m in pads for p in (0, m - n)])

    def encode(self, image: Tensor, down: Any = None) -> list[Tensor]:
        """Return each level's features of the padded image. `down` may replace the encoder path."""
        if self.local_contrast:
            image = standardise_locally(image, self.local_contrast)
        features, levels = channels_last(self.pad(image)), []
        for depth, level in enumerate(self.down if down is None else down):
            features = level(features)
            if self.training and self.mixstyle and depth < 2 and torch.rand(()) < self.mixstyle:
                features = mix_styles(features)
            levels.append(features)
        return levels

    def decode(self, levels: Sequence[Tensor], decoded: list[Tensor] | None = None) -> Tensor:
        """Return the outputs at the first level's resolution. `decoded` gets each level's maps."""
        features = levels[-1]
        for reduce, up, skip in zip(self.reduce, self.up, levels[-2::-1], strict=True):
            features = up(stretch(reduce(features), skip.shape[2:]) + skip)
            if decoded is not None:
                decoded.append(features)
        return self.head(features)

    def enlarge(self, maps: Tensor, size: Sequence[int]) -> Tensor:
        """Take the maps of any level onto the grid of an image of this size."""
        if not torch.jit.is_tracing() and list(maps.shape[2:]) == self._padded(size):
            return crop(maps, size).contiguous()
        if self.training and maps.is_cpu:
            return crop(interpolated(maps, self._padded(size), "bilinear"), size)
        return crop(stretch(maps.contiguous(), self._padded(size)), size)

    @property
    def logit_stride(self) -> list[int]:
        """The stride of `coarse_logits` along each axis."""
        return self.stride

    def coarse_logits(self, image: Tensor) -> Tensor:
        """Return the logits of the padded image, before they are enlarged."""
        return self.decode(self.encode(image))

    def with_bottleneck(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits, and the deepest features."""
        levels = self.encode(image)
        return self.enlarge(self.decode(levels), image.shape[2:]), levels[-1]

    def with_features(self, image: Tensor) -> Encoded:
        """Return the logits, and the features of the bottleneck and of each decoder level."""
        levels, decoded = self.encode(image), list[Tensor]()
        logits = self.enlarge(self.decode(levels, decoded), image.shape[2:])
        return Encoded(logits, [levels[-1], *decoded])

    def forward(self, image: Tensor) -> Tensor:
        """Return the logits."""
        return self.with_bottleneck(image)[0]

    def _padded(self, size: Sequence[int]) -> list[int]:
        return [n + -n % multiple for n, multiple in zip(size, self.multiple, strict=True)]
