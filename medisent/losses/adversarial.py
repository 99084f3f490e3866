"""Losses between a network and its critic."""

from collections.abc import Callable

import torch
from torch import Tensor


def least_squares(scores: Tensor, *, target: float) -> Tensor:
    """The LSGAN loss (Mao et al. 2017): the mean squared distance of scores from 1 (real) or 0."""
    return (scores.float() - target).square().mean()


def gradient_penalty(critic: Callable[[Tensor], Tensor], real: Tensor, fake: Tensor) -> Tensor:
    """The WGAN-GP penalty (Gulrajani et al. 2017) on a critic's gradient norm differing from 1."""
    share = torch.rand(len(real), *[1] * (real.ndim - 1), device=real.device)
    between = torch.lerp(real.float(), fake.float(), share).detach().requires_grad_()
    (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
    return (slope.flatten(1).norm(dim=1) - 1).square().mean()
