"""The residual U-Net that is both the baseline and SDNet's anatomy encoder."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from medisent.networks.blocks import NormKind, Residual, conv, conv_norm, stretch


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


class UNet(nn.Module):
    """Maps `(B, in_channels, *spatial)` to logits `(B, out_channels, *spatial)`, at any size.

    Args:
        spatial_dims: 2 or 3.
        in_channels: Of the image.
        out_channels: Of the logits.
        widths: Channels at each level.
        strides: Each level's stride along each axis. If the first level has one, the logits are
            computed at its resolution and interpolated, which is a third of the cost.
        norm: The normalisation layers.
    """

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        out_channels: int,
        *,
        widths: Sequence[int],
        strides: Sequence[Sequence[int]],
        norm: NormKind = "batch",
    ) -> None:
        super().__init__()
        dims, pairs = spatial_dims, list(itertools.pairwise(widths))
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
        self.layout = torch.channels_last if dims == 2 else torch.channels_last_3d
        self.to(memory_format=self.layout)  # type: ignore[call-overload]

    def forward(self, image: Tensor) -> Tensor:
        """Return the logits."""
        size = image.shape[2:]
        padded = [n + -n % multiple for n, multiple in zip(size, self.multiple, strict=True)]
        padding = [p for n, m in zip(size[::-1], padded[::-1], strict=True) for p in (0, m - n)]
        features, skips = functional.pad(image, padding).contiguous(memory_format=self.layout), []
        for level in self.down:
            features = level(features)
            skips.append(features)
        for reduce, up, skip in zip(self.reduce, self.up, skips[-2::-1], strict=True):
            features = up(stretch(reduce(features), skip.shape[2:]) + skip)
        logits = stretch(self.head(features).contiguous(), padded)
        return logits[tuple(map(slice, (None, None, *size)))]
