"""A content code that needs no training: how each voxel's surroundings resemble themselves.

It is MIND-SSC (Heinrich et al. 2013), with each pair of opposite neighbours' differences taken as
one central difference. Any gain, offset or inversion of the intensities gives the same code.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from medisent.fields import along_axes, gaussian_weights

#: The deviation of the patches, in the finest voxels.
PATCH = 0.6
#: Differences count as noise below this share of their mean over the scan.
FLOOR = 0.1


def slopes(maps: Tensor, steps: Sequence[float]) -> list[Tensor]:
    """Return the derivative of `(..., x, y, z)` along each axis; 0 along one of a single voxel."""
    return [
        torch.gradient(maps, spacing=step, dim=axis)[0] if maps.shape[axis] > 1 else 0 * maps
        for axis, step in enumerate(steps, -3)
    ]


def mind(image: Tensor, steps: Sequence[float]) -> Tensor:
    """Map an image `(x, y, z)` with these voxel sizes to `(6, x, y, z)`, which is 0 where flat."""
    pairs = itertools.combinations(slopes(image, steps), 2)
    squares = torch.stack([each for a, b in pairs for each in (a + b, a - b)]).square_()
    patches = [
        gaussian_weights(n, n, image.new_tensor(PATCH * min(steps) / step / n))
        for n, step in zip(image.shape, steps, strict=True)
    ]
    distances = along_axes(squares[None], patches)[0]
    variance = distances.mean(0)
    return 1 - distances.div_(-(variance + FLOOR * variance.mean() + 1e-20)).exp_()
