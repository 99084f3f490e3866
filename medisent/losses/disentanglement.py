"""Losses that shape the anatomy and style codes."""

from typing import NamedTuple

import torch
from torch import Tensor


class Posterior(NamedTuple):
    """A diagonal Gaussian for each sample, and a draw from it. Each is `(B, Z)`."""

    mean: Tensor
    log_var: Tensor
    sample: Tensor

    @classmethod
    def draw(cls, mean: Tensor, log_var: Tensor) -> "Posterior":
        """Sample with the reparameterisation trick."""
        mean, log_var = mean.float(), log_var.float()
        return cls(mean, log_var, mean + torch.randn_like(mean) * (log_var / 2).exp())


def gaussian_kl(mean: Tensor, log_var: Tensor) -> Tensor:
    """KL divergence of a diagonal Gaussian `(B, Z)` from the unit Gaussian, in nats per sample.

    Example:
        >>> gaussian_kl(torch.ones(3, 4), torch.zeros(3, 4))
        tensor(2.)
    """
    mean, log_var = mean.float(), log_var.float()
    return (mean.square() + log_var.expm1() - log_var).sum(1).mean() / 2


def disagreement(a: Tensor, b: Tensor) -> Tensor:
    """The disagreement of two maps of channel probabilities `(B, K, *spatial)`, from 0 to 1.

    It is the mean of their total variation distance and of the chance that channels drawn from
    each differ. The first alone is lowered by making both maps vague, and the second alone has
    little pull where one map is unsure. For one-hot maps both are the share of voxels that differ.
    """
    return ((a - b).abs().sum(1).mean() / 2 + 1 - (a * b).sum(1).mean()) / 2


def edge_share(anatomy: Tensor) -> Tensor:
    """Total variation of `(B, K, *spatial)`: if one-hot, the share of neighbours that differ."""
    axes = [axis for axis in range(2, anatomy.ndim) if anatomy.shape[axis] > 1]
    return torch.stack([anatomy.diff(dim=axis).abs().sum(1).mean() / 2 for axis in axes]).mean()


def clustering(anatomy: Tensor, image: Tensor) -> Tensor:
    """The mean distance of each voxel from its channel's mean intensity (Mumford and Shah 1989).

    Args:
        anatomy: Channel probabilities `(B, K, *spatial)`.
        image: `(B, C, *spatial)`.

    Example:
        >>> image = torch.tensor([[[0.0, 0.0, 1.0, 1.0]]])
        >>> together, apart = torch.ones(1, 1, 4), torch.cat([image, 1 - image], 1)
        >>> clustering(together, image), clustering(apart, image)
        (tensor(0.5000), tensor(0.))
    """
    regions, values = anatomy.flatten(2)[:, :, None], image.flatten(2)[:, None]
    with torch.no_grad():
        means = (regions * values).sum(3, True) / regions.sum(3, True).clamp(min=1e-3)
    return (regions * (values - means).abs()).sum(1).mean()


def gradient_error(a: Tensor, b: Tensor) -> Tensor:
    """The mean absolute error of two images' differences between neighbouring voxels."""
    error = a - b
    axes = [axis for axis in range(2, error.ndim) if error.shape[axis] > 1]
    return torch.stack([error.diff(dim=axis).abs().mean() for axis in axes]).mean()


def hsic(a: Tensor, b: Tensor) -> Tensor:
    """The Hilbert-Schmidt criterion of two codes `(B, ...)`, which is near 0 if independent.

    Each Gaussian kernel is as wide as the median distance, so the codes' scales do not matter.
    """

    def centred_kernel(code: Tensor) -> Tensor:
        code = code.float().flatten(1)
        squares = (code[:, None] - code).square().sum(2)
        width = torch.pdist(code.detach()).quantile(0.5).clamp(min=1e-6)
        kernel = (-squares / (2 * width**2)).exp()
        return kernel - kernel.mean(0) - kernel.mean(1, keepdim=True) + kernel.mean()

    if len(a) < 2:
        return a.new_zeros(())
    return (centred_kernel(a) * centred_kernel(b)).sum() / (len(a) - 1) ** 2


def distance_correlation(a: Tensor, b: Tensor) -> Tensor:
    """The distance correlation of two codes `(B, ...)`, from 0 to 1 (Szekely et al. 2007).

    It is 1 if one is a turned and scaled copy of the other. For independent codes it tends to 0
    only as the batch grows, and stays far above that if they are long.
    """

    def centred_distances(code: Tensor) -> Tensor:
        code = code.float().flatten(1)
        distances = torch.cdist(code, code, compute_mode="donot_use_mm_for_euclid_dist")
        return distances - distances.mean(0) - distances.mean(1, keepdim=True) + distances.mean()

    a, b = centred_distances(a), centred_distances(b)
    squared = (a * b).sum() / (a.norm() * b.norm()).clamp(min=1e-12)
    return squared.clamp(min=1e-12).sqrt()


def cluster_gap(outputs: Tensor, classes: Tensor, domain: Tensor) -> Tensor:
    """The mean squared distance between two domains' mean outputs `(B, Z)` for one class.

    `classes` is one-hot `(B, K)`, or all zeros for a sample that has no label.
    """
    same_class, same_domain = (
        (classes[:, None] * classes).sum(2),
        (domain[:, None] == domain).float(),
    )
    sizes = (peers := same_class * same_domain).sum(1).clamp(min=1)
    means = (peers[..., None] * outputs.float()).sum(1) / sizes[:, None]
    weights = same_class * (1 - same_domain) / (sizes[:, None] * sizes)
    return (weights * (means[:, None] - means).square().mean(2)).sum() / weights.sum().clamp(min=1)


def excess_rank(content: Tensor, rank: int, voxels: int = 2000) -> Tensor:
    """The singular value after the first `rank`, of some voxels' channel probabilities."""
    rows = content.float().softmax(1).movedim(1, -1).flatten(0, -2)
    return torch.linalg.svdvals(rows[torch.randint(len(rows), (voxels,))])[rank]
