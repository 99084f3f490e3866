"""Predicting a deformation from two content codes (Qin et al. 2019).

Convolutions turn each code into a pyramid of features. From coarse to fine, each step then solves
for the shift that best matches them within a Gaussian window (Lucas and Kanade 1981). Features,
confidences, windows and damping are all learnt. Unlike a U-Net on the stacked codes, it need not
learn what a shift is, so minutes of training do; and equal codes give no shift.
"""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from medisent.fields import (
    along_axes,
    gaussian_weights,
    in_view,
    integrate,
    per_component,
    regrid,
    warp,
)
from medisent.networks.blocks import conv, crop, stretch
from medisent.networks.graphs import Traceable
from medisent.networks.munit import SOURCE, TARGET, Translator, pad_edges, standardise

#: The first deviation of the windows at the finest level, in the finest voxels.
WINDOW = 6.0


def unsigned(features: Tensor) -> Tensor:
    """Return the features' absolute values, centred, so that inverted contrast matches too."""
    return features.abs() - 0.8


class Level(nn.Module):
    """Gives features for the next level, and features to match, whose last is a confidence."""

    def __init__(self, stride: Sequence[int], inputs: int, width: int, features: int) -> None:
        super().__init__()
        dims = len(stride)
        self.first = conv(dims, inputs, width, [n + 2 for n in stride], stride, bias=False)
        self.second, self.head = conv(dims, width, width), conv(dims, width, features + 1, 1)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the features for the next level, and the features to match."""
        features = unsigned(standardise(self.first(features)))
        features = features + functional.relu(self.second(features))
        matched, confidence = self.head(features).float().contiguous().tensor_split([-1], 1)
        return features, torch.cat([standardise(matched), confidence.sigmoid()], 1)


class Step(nn.Module):
    """One damped Gauss-Newton step at each point of the field's grid."""

    logs: Tensor

    def __init__(self, window: float, *, learnt: bool = True) -> None:
        super().__init__()
        self.first = window
        if learnt:
            self.logs = nn.Parameter(torch.zeros(4))
        else:
            self.register_buffer("logs", torch.zeros(4), persistent=False)

    def forward(
        self, moving: Tensor, fixed: Tensor, field: Tensor, extent: Sequence[float]
    ) -> Tensor:
        """Return the change of `field`. `extent` is the view's size, in the finest voxels."""
        window, damping, outlier, gain = (2 * self.logs).exp()
        size, grid = fixed.shape[2:], field.shape[2:]
        shift = regrid(field, size)
        (moved, trust), (fixed, fixed_trust) = (
            maps.tensor_split([-1], 1) for maps in (warp(moving, shift), fixed)
        )
        steps = [length / n for length, n in zip(extent, size, strict=True)]
        residual, both = moved - fixed, (moved + fixed) / 2
        slopes = [_slope(both, 2 + axis) / step for axis, step in enumerate(steps)]
        weight = trust * fixed_trust * in_view(shift)
        weight = weight / (1 + outlier * residual.square().mean(1, keepdim=True))
        axes = range(len(size))
        pairs = list(itertools.combinations_with_replacement(axes, 2))
        products = [slopes[a] * slopes[b] for a, b in pairs] + [
            slope * residual for slope in slopes
        ]
        sums = torch.cat([product.mean(1, keepdim=True) for product in products], 1) * weight
        windows = [
            gaussian_weights(n, m, self.first * window / length)
            for n, m, length in zip(size, grid, extent, strict=True)
        ]
        sums = along_axes(sums, windows).unbind(1)
        floor = 0.02 * damping / min(steps) ** 2
        rows = [
            [sums[pairs.index((min(a, b), max(a, b)))] + floor * int(a == b) for b in axes]
            + [sums[len(pairs) + a]]
            for a in axes
        ]
        change = -gain * torch.stack(_solved(rows), 1)
        return change * per_component([n / e for n, e in zip(grid, extent, strict=True)], change)


def _solved(rows: list[list[Tensor]]) -> list[Tensor]:
    """Solve a positive definite system at each point, by elimination: ONNX has no solver."""
    if not rows:
        return []
    (pivot, *first), *rest = rows
    first = [entry / pivot for entry in first]
    later = _solved([[b - row[0] * a for a, b in zip(first, row[1:], strict=True)] for row in rest])
    return [first[-1] - sum(a * b for a, b in zip(first, later, strict=False)), *later]


def _slope(maps: Tensor, axis: int) -> Tensor:
    """Central differences, and half of the one-sided ones at the edges."""
    length = maps.shape[axis]
    padded = torch.cat([maps.narrow(axis, 0, 1), maps, maps.narrow(axis, length - 1, 1)], axis)
    return (padded.narrow(axis, 2, length) - padded.narrow(axis, 0, length)) / 2


class Matcher(nn.Module):
    """Maps two content codes to a field on a grid as coarse as its second level.

    Args:
        strides: Of each level, along each axis. The first is 1.
        content: The codes' channels.
        width: Of the convolutions.
        features: How many are matched.
        steps: At each level.
        diffeomorphic: Whether the steps change a velocity, which is integrated to the field.
    """

    def __init__(
        self,
        strides: Sequence[Sequence[int]],
        *,
        content: int,
        width: int = 24,
        features: int = 8,
        steps: int = 2,
        diffeomorphic: bool = False,
    ) -> None:
        super().__init__()
        self.diffeomorphic = diffeomorphic
        self.levels = nn.ModuleList(
            Level(stride, width if depth else content, width, features)
            for depth, stride in enumerate(strides)
        )
        self.steps = nn.ModuleList(
            nn.ModuleList(Step(WINDOW * 1.5**depth) for _ in range(steps))
            for depth in range(len(strides))
        )

    def pyramid(self, content: Tensor) -> list[Tensor]:
        """Return the features to match, finest first."""
        pyramid = []
        for level in self.levels:
            content, matched = level(content)
            pyramid.append(matched)
        return pyramid

    def displacement(self, velocity: Tensor) -> Tensor:
        """Return the displacement field, by integrating a velocity field from `forward`."""
        return integrate(velocity) if self.diffeomorphic else velocity

    def forward(
        self, moving: Sequence[Tensor], fixed: Sequence[Tensor], extent: Sequence[float]
    ) -> list[Tensor]:
        """Return the velocity after each level, given two pyramids and their view's size."""
        grid = fixed[min(1, len(fixed) - 1)].shape[2:]
        velocity, found = fixed[0].new_zeros(fixed[0].shape[0], len(grid), *grid), []
        with torch.autocast("cuda" if velocity.is_cuda else "cpu", enabled=False):
            for level in reversed(range(len(fixed))):
                for step in self.steps[level].children():
                    field = self.displacement(velocity)
                    velocity = velocity + step(moving[level], fixed[level], field, extent)
                found.append(velocity)
        return found


class RegistrationNetwork(Traceable):
    """Maps a moving and a fixed image, stacked as channels, to a displacement in voxels.

    Args:
        spatial_dims: 2 or 3.
        spacing_mm: Of the images. By default their voxels are cubic.
        strides: Along each axis, of the content and then of the matcher's later levels. By default
            three levels that each halve.
        translator: Gives the content codes. By default a `Translator` with its own defaults.
        matcher: Compares them.
    """

    def __init__(
        self,
        spatial_dims: int,
        *,
        spacing_mm: Sequence[float] | None = None,
        strides: Sequence[Sequence[int]] | None = None,
        translator: Translator | None = None,
        matcher: Matcher | None = None,
    ) -> None:
        super().__init__()
        self.example = 2, *[64] * spatial_dims
        dims = spatial_dims
        spacing_mm, strides = spacing_mm or [1.0] * dims, strides or [[2] * dims] * 3
        self.translator = translator or Translator(dims, strides=[strides[0], strides[-1]])
        content = self.translator.content_channels
        self.matcher = matcher or Matcher([[1] * dims, *strides[1:]], content=content)
        self.multiple = [math.prod(axis) for axis in zip(*strides, strict=True)]
        self.steps = [step / min(spacing_mm) for step in spacing_mm]

    def padded(self, size: Sequence[int]) -> list[int]:
        """Return the size that the codes and the matcher's fields cover."""
        multiples = map(max, self.multiple, self.translator.multiple)
        return [max(n + -n % m, 2 * m) for n, m in zip(size, multiples, strict=True)]

    def extent(self, size: Sequence[int]) -> list[float]:
        """Return the size of the field of view, in voxels of the finest level."""
        return [n * step for n, step in zip(self.padded(size), self.steps, strict=True)]

    def content(self, image: Tensor, side: int | Tensor) -> Tensor:
        """Return the content of the padded image."""
        size = image.shape[2:]
        after = [m - n for n, m in zip(size, self.padded(size), strict=True)]
        return self.translator.content(pad_edges(image, [0] * len(size), after), side)

    def code(self, image: Tensor, side: int) -> Tensor:
        """Return the finest features that the matcher compares, on the image's grid."""
        size = image.shape[2:]
        _, matched = self.matcher.levels[0](self.content(image, side))
        return crop(stretch(matched[:, :-1], self.padded(size)), size)

    def field(self, velocity: Tensor, size: Sequence[int]) -> Tensor:
        """Return the displacement on the grid of an image of this size."""
        return crop(regrid(self.matcher.displacement(velocity), self.padded(size)), size)

    def pyramids(self, pair: Tensor) -> list[list[Tensor]]:
        """Return the feature pyramids of the moving image and of the fixed image."""
        sides = zip(pair.chunk(2, 1), (SOURCE, TARGET), strict=True)
        return [self.matcher.pyramid(self.content(*side)) for side in sides]

    def forward(self, pair: Tensor) -> Tensor:
        """Return the field `(B, D, *spatial)`."""
        size = pair.shape[2:]
        return self.field(self.matcher(*self.pyramids(pair), self.extent(size))[-1], size)
