"""Losses that ask two images to line up, and a field to be smooth."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from medisent.fields import in_view, per_component, warp

#: The side of the windows of `structure_distance`, in voxels.
WINDOW = 8


def structure_distance(a: Tensor, b: Tensor) -> Tensor:
    """One minus the squared correlation in small in-plane windows, so inverted contrast is free."""
    a, b = (x.float().movedim((2, 3), (-2, -1)).flatten(0, -3)[:, None] for x in (a, b))
    side = min(WINDOW, *a.shape[2:])
    means = functional.avg_pool2d(torch.cat([a, b, a * a, b * b, a * b], 1), side, side // 2)
    mean_a, mean_b, aa, bb, ab = means.unbind(1)
    # The floor makes two flat windows count as alike.
    floor, variances = 1e-8, (aa - mean_a**2).clamp(min=0) * (bb - mean_b**2).clamp(min=0)
    return 1 - (((ab - mean_a * mean_b) ** 2 + floor) / (variances + floor)).mean()


def warped_error(moving: Tensor, fixed: Tensor, field: Tensor) -> Tensor:
    """The mean squared difference after warping, over the voxels that stay in view."""
    counted = in_view(field)
    error = (warp(moving, field) - fixed).square().mean(1, keepdim=True)
    return (error * counted).sum() / counted.sum().clamp(min=1)


def huber_penalty(field: Tensor, spacing: Sequence[float]) -> Tensor:
    """The mean of sqrt(0.01 + |gradient|^2), minus its floor. `spacing` is the field's spacing."""
    field = field.float() * per_component(spacing, field)
    inner = tuple(map(slice, (None, None, *(n - 1 for n in field.shape[2:]))))
    slopes = [(field.diff(dim=axis) / step)[inner] for axis, step in enumerate(spacing, 2)]
    return (0.01 + torch.cat(slopes, 1).square().sum(1)).sqrt().mean() - 0.1
