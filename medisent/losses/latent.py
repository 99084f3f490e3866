"""Losses on a vector code `(B, Z)`. `docs/concepts/vae.md` gives their sources."""

import math

import torch
from torch import Tensor

from medisent.losses.disentanglement import Posterior


def gaussian_error(rebuilt: Tensor, image: Tensor, deviation: float) -> Tensor:
    """The negative log-likelihood but for its constant: summed over voxels, mean over samples."""
    return (rebuilt.float() - image).square().flatten(1).sum(1).mean() / (2 * deviation**2)


def covariance_penalty(code: Posterior, *, with_variances: bool, diagonal: float) -> Tensor:
    """DIP-VAE's penalty on the covariance of the means, or of the code, differing from identity."""
    centred = code.mean - code.mean.mean(0)
    covariance = (centred[:, :, None] * centred[:, None]).mean(0)
    variances = covariance.diagonal() + with_variances * code.log_var.exp().mean(0)
    return 2 * covariance.triu(1).square().sum() + diagonal * (variances - 1).square().sum()


def _log_density(values: Tensor, mean: Tensor, log_var: Tensor) -> Tensor:
    return -((values - mean).square() / log_var.exp() + log_var + math.log(2 * math.pi)) / 2


def kl_parts(code: Posterior, population: int) -> tuple[Tensor, Tensor, Tensor]:
    """Split the sampled KL into mutual information, total correlation and each dimension's KL.

    The code's density over all `population` samples is estimated from the batch: a sample's own
    posterior counts once, and the others stand for the rest.
    """
    count, sample = len(code.mean), code.sample
    population = max(population, count, 2)
    others = math.log((population - 1) / (population * max(count - 1, 1)))
    weights = sample.new_full((count, count), others).fill_diagonal_(-math.log(population))
    pairs = _log_density(sample[:, None], code.mean, code.log_var)
    conditional = _log_density(sample, code.mean, code.log_var).sum(1)
    joint = _log_sum(weights + pairs.sum(2))
    marginals = _log_sum(weights[..., None] + pairs).sum(1)
    prior = _log_density(sample, *[torch.zeros_like(sample)] * 2).sum(1)
    return (conditional - joint).mean(), (joint - marginals).mean(), (marginals - prior).mean()


def _log_sum(logs: Tensor) -> Tensor:
    """Return a log-sum-exp with a floor, which avoids slow denormal gradients on a CPU."""
    return torch.maximum(logs, logs.detach().amax(1, keepdim=True) - 30).logsumexp(1)


def shuffle_each(code: Tensor) -> Tensor:
    """Shuffle each dimension over the batch on its own, which keeps only the marginals."""
    return code.gather(0, torch.rand_like(code).argsort(0))


def category_kl(logits: Tensor) -> Tensor:
    """The mean KL divergence of categorical posteriors from the uniform distribution."""
    logs = logits.float().log_softmax(1)
    return (logs.exp() * logs).sum(1).mean() + math.log(logits.shape[1])


def pool_groups(mean: Tensor, log_var: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """Multiply the Gaussians of each run of `size` samples, and return one for each run."""
    mean, precision = (tensor.float().unflatten(0, (-1, size)) for tensor in (mean, -log_var))
    return (mean * precision.softmax(1)).sum(1), -precision.logsumexp(1)


def acyclicity(adjacency: Tensor) -> Tensor:
    """The acyclicity penalty of a weighted graph `(K, K)`: 0 only without cycles (Yu 2019)."""
    count = len(adjacency)
    walks = torch.eye(count, device=adjacency.device) + adjacency.square() / count
    return torch.linalg.matrix_power(walks, count).diagonal().sum() - count


def algebra_penalties(basis: Tensor) -> tuple[Tensor, Tensor]:
    """For matrices `(Z, m, m)`: the mean squared norm of pairwise products, and of commutators."""
    products = basis[:, None] @ basis
    apart = 1 - torch.eye(len(basis), device=basis.device)
    return (
        (products.float().square().sum((2, 3)) * apart).mean(),
        (products - products.transpose(0, 1)).float().square().sum((2, 3)).mean(),
    )


def projection_loss(earlier: Tensor, later: Tensor, direction: Tensor) -> Tensor:
    """One minus the cosine between each pair's change of code and one direction (Zhao 2021)."""
    change = (later - earlier).float()
    lengths = (change.norm(dim=1) + 1e-7) * (direction.norm() + 1e-7)
    return 1 - ((change * direction).sum(1) / lengths).mean()


def jacobian_overlap(slopes: Tensor) -> Tensor:
    """OroJaR's penalty, from a layer's directional derivatives `(k, B, ...)` along random signs.

    Its expectation is twice the sum of squared products between the Jacobian's columns. Each is
    a mean over the layer's outputs and not their sum, so that the layer's size does not count.
    """
    return slopes.float().square().flatten(2).mean(2).var(0).mean()
