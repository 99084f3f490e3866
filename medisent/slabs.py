"""Maps of a large scan as slabs: tensors `(K, x, y, n)` that follow each other along z."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional

#: A slab has about so many values, which keeps the work on it in the processor's cache.
SLAB_VALUES = 7_000_000


def slices_in_slab(channels: int, plane: Sequence[int]) -> int:
    """Return how many slices of this size make a slab."""
    return max(SLAB_VALUES // (channels * plane[0] * plane[1]), 1)


def along_z(slabs: Iterable[Tensor], old: int, new: int, count: int) -> Iterator[Tensor]:
    """Resample `old` slices linearly to `new` over the same view, and yield `count` at a time.

    Example:
        >>> [s.flatten().tolist() for s in along_z(torch.arange(2.0).view(2, 1, 1, 1, 1), 2, 4, 3)]
        [[0.0, 0.25, 0.75], [1.0]]
    """
    eye = torch.eye(old)[None, None]
    weights = functional.interpolate(eye, (new, old), mode="bilinear", antialias=True)[0, 0]
    slices = (plane for slab in slabs for plane in slab.permute(3, 0, 2, 1))
    held, first = list[Tensor](), 0
    for rows in weights.split(count):
        low, high = rows.any(0).nonzero()[[0, -1], 0].tolist()
        held += [next(slices) for _ in range(high + 1 - first - len(held))]
        held, first = held[low - first :], low
        planes = torch.stack(held).float()
        if old != new:
            with torch.autocast(planes.device.type, enabled=False):
                planes = torch.tensordot(rows[:, low : high + 1].to(planes), planes, 1)
        yield planes.permute(1, 3, 2, 0)


def in_plane(slab: Tensor, size: Sequence[int]) -> Tensor:
    """Enlarge each slice of a slab linearly."""
    if slab.shape[1:3] == tuple(size):
        return slab
    planes = functional.interpolate(slab.permute(3, 0, 2, 1), size[::-1], mode="bilinear")
    return planes.permute(1, 3, 2, 0)


def joined(slabs: Iterable[Tensor]) -> Tensor:
    """Return all slabs as one tensor `(K, x, y, z)`, which keeps their order in memory."""
    return torch.cat([slab.permute(3, 0, 2, 1) for slab in slabs]).permute(1, 3, 2, 0)
