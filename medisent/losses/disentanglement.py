"""Losses that shape the anatomy and style codes."""

import torch
from torch import Tensor


def gaussian_kl(mean: Tensor, log_var: Tensor) -> Tensor:
    """KL divergence of a diagonal Gaussian `(B, Z)` from the unit Gaussian, in nats per sample.

    Example:
        >>> gaussian_kl(torch.ones(3, 4), torch.zeros(3, 4))
        tensor(2.)
    """
    mean, log_var = mean.float(), log_var.float()
    return (mean.square() + log_var.expm1() - log_var).sum(1).mean() / 2


def disagreement(a: Tensor, b: Tensor) -> Tensor:
    """How far two maps of channel probabilities `(B, K, *spatial)` are from one certain answer.

    It is the mean of their total variation distance and of the chance that channels drawn from
    each differ. The first alone is lowered by making both maps vague, and the second alone has
    little pull where one map is unsure. For one-hot maps both are the share of voxels that differ.
    """
    return ((a - b).abs().sum(1).mean() / 2 + 1 - (a * b).sum(1).mean()) / 2


def edge_share(anatomy: Tensor) -> Tensor:
    """Total variation of `(B, K, *spatial)`: if one-hot, the share of neighbours that differ."""
    axes = [axis for axis in range(2, anatomy.ndim) if anatomy.shape[axis] > 1]
    return torch.stack([anatomy.diff(dim=axis).abs().sum(1).mean() / 2 for axis in axes]).mean()
