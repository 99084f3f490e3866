"""Losses between a network and its critic."""

from torch import Tensor


def least_squares(scores: Tensor, *, target: float) -> Tensor:
    """The LSGAN loss (Mao et al. 2017): the mean squared distance of scores from 1 (real) or 0."""
    return (scores.float() - target).square().mean()
