"""A deformation that gives structures other volumes, and moves the tissue around them aside."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from medisent.fields import warp

STEPS = 10
#: The movement dies away within about so many of the structure's radii.
REACH = 3.0


def swelling(masks: Tensor, ratios: Sequence[float], spacing_mm: Sequence[float]) -> Tensor:
    """Return a field `(3, x, y, z)`, in voxels, that multiplies each mask's volume by its ratio.

    The flow has its sources within the masks, and almost none outside. So a structure grows evenly,
    and a wall around it nearly keeps its volume, thinning as a cavity fills. Small steps keep the
    field from folding, and each makes up for what those before have missed.

    Args:
        masks: `(K, x, y, z)`, from 0 to 1. None is empty.
        ratios: For each mask.
        spacing_mm: With two sizes, points move only within their slices.
    """
    dims, axes = len(spacing_mm), tuple(range(len(spacing_mm)))
    wanted = masks.sum((1, 2, 3)) * torch.tensor(ratios)
    extent = masks.sum([0, *(axis + 1 for axis in axes)]).max() * math.prod(spacing_mm)
    reach_mm = REACH * float(extent / dims / 1.5) ** (1 / dims)
    # Zeros beyond the far edges keep the flow from wrapping round.
    size = [n + n // 2 for n in masks.shape[1 : 1 + dims]]
    waves = [
        (2 * math.pi * torch.fft.fftfreq(n, step)).view([-1 if a == axis else 1 for a in range(3)])
        for axis, (n, step) in enumerate(zip(size, spacing_mm, strict=True))
    ]
    squares = sum(wave.square() for wave in waves) + torch.tensor(reach_mm**-2)
    field = torch.zeros(1, 3, *masks.shape[1:])
    for left in range(STEPS, 0, -1):
        now = warp(masks[None], field)[0]
        rates = (wanted / now.sum((1, 2, 3))).log() / max(left - 2, 1)
        potential = torch.fft.fftn(torch.einsum("k,kxyz->xyz", rates, now), size, axes) / squares
        step = torch.zeros_like(field)
        for axis, wave in enumerate(waves):
            flow = torch.fft.ifftn(1j * wave * potential, dim=axes).real
            step[0, axis] = flow[tuple(map(slice, masks.shape[1:]))] / spacing_mm[axis]
        field = step + warp(field, step)
    return field[0]
