"""A content code that needs no training: how each voxel's surroundings resemble themselves.

It is MIND-SSC (Heinrich et al. 2013), with each pair of opposite neighbours' differences taken as
one central difference. Any gain, offset or inversion of the intensities gives the same code.
"""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

#: The deviation of the patches, in the finest voxels.
PATCH = 0.6
#: Differences count as noise below this share of their mean over the scan.
FLOOR = 0.1


def slopes(maps: Tensor, steps: Sequence[float]) -> Tensor:
    """Return the derivatives `(3, ..., x, y, z)` of maps; 0 along an axis of a single voxel.

    They are the differences of `torch.gradient`, which takes three times as long.
    """
    found = maps.new_empty(3, *maps.shape)
    for slope, axis, step in zip(found, range(-3, 0), steps, strict=True):
        if (n := maps.shape[axis]) == 1:
            slope.zero_()
            continue
        after, before = maps.narrow(axis, 2, n - 2), maps.narrow(axis, 0, n - 2)
        torch.sub(after, before, out=slope.narrow(axis, 1, n - 2))
        slope.select(axis, 0).copy_(2 * (maps.select(axis, 1) - maps.select(axis, 0)))
        slope.select(axis, -1).copy_(2 * (maps.select(axis, -1) - maps.select(axis, -2)))
        slope.mul_(0.5 / step)
    return found


def mind(image: Tensor, steps: Sequence[float]) -> Tensor:
    """Map an image `(x, y, z)` with these voxel sizes to `(6, x, y, z)`, which is 0 where flat."""
    distances = image.new_empty(3, 2, *image.shape)
    pairs = itertools.combinations(slopes(image, steps), 2)
    for (plus, minus), (a, b) in zip(distances, pairs, strict=True):
        torch.add(a, b, out=plus)
        torch.sub(a, b, out=minus)
    distances = distances.flatten(0, 1).square_()
    for axis, step in enumerate(steps, 1):
        distances = _with_neighbours(
            distances, axis, math.exp(-((step / min(steps) / PATCH) ** 2) / 2)
        )
    variance = distances.mean(0)
    return distances.div_(-(variance + FLOOR * variance.mean() + 1e-20)).exp_().neg_().add_(1)


def _with_neighbours(maps: Tensor, axis: int, weight: float) -> Tensor:
    """Add to each voxel its two neighbours along an axis, times `weight`. Edges are repeated."""
    if weight < 0.01:
        return maps
    n, sums = maps.shape[axis], maps.clone()
    for to, source, length in ((1, 0, n - 1), (0, 1, n - 1), (0, 0, 1), (n - 1, n - 1, 1)):
        sums.narrow(axis, to, length).add_(maps.narrow(axis, source, length), alpha=weight)
    return sums
