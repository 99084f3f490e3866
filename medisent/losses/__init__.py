"""Losses, as differentiable functions of tensors. Each returns a scalar.

Example:
    >>> import torch
    >>> content, style = torch.randn(16, 8, 4, 4), torch.randn(16, 8, requires_grad=True)
    >>> distance_correlation(content, style).backward()
    >>> style.grad.shape
    torch.Size([16, 8])
"""

from medisent.losses.adversarial import gradient_penalty, least_squares
from medisent.losses.alignment import huber_penalty, structure_distance, warped_error
from medisent.losses.disentanglement import (
    disagreement,
    distance_correlation,
    edge_share,
    excess_rank,
    gaussian_kl,
    hsic,
)
from medisent.losses.segmentation import DiceCELoss, dice_cross_entropy, soft_dice_distance

__all__ = [
    "DiceCELoss",
    "dice_cross_entropy",
    "disagreement",
    "distance_correlation",
    "edge_share",
    "excess_rank",
    "gaussian_kl",
    "gradient_penalty",
    "hsic",
    "huber_penalty",
    "least_squares",
    "soft_dice_distance",
    "structure_distance",
    "warped_error",
]
