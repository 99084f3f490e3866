"""Comparing how rough two images are, whatever the place of each detail."""

import itertools

import torch
from torch import Tensor

from medisent.fields import smooth

#: The deviations, in voxels, of the Gaussians whose differences are the bands.
SIGMAS = (0.7, 1.5, 3.0)


def band_energies(image: Tensor) -> Tensor:
    """Return `(B, 3, *spatial)`: the size of the image's fine, middle and coarse detail."""
    levels = [image, *(smooth(image, sigma) for sigma in SIGMAS)]
    return torch.cat([fine - coarse for fine, coarse in itertools.pairwise(levels)], 1).abs()


def weighted_mean(values: Tensor, weights: Tensor) -> Tensor:
    """Return the mean of `(B, C, *spatial)` under `(B, 1, *spatial)`; 0 if nothing has weight."""
    return (values.mean(1, keepdim=True) * weights).sum() / weights.sum().clamp(min=1)
