"""How much two codes depend on each other. Each is `(n, ...)`, and its samples are flattened."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from medisent.errors import MedisentError
from medisent.metrics.arrays import paired_samples

#: These measures hold several n x n matrices in memory.
MAX_SAMPLES = 10_000


def _distances(a: Any, b: Any, *, least: int = 2) -> tuple[np.ndarray, np.ndarray]:
    a, b = paired_samples(a, b, least=least)
    if len(a) > MAX_SAMPLES:
        raise MedisentError(f"{len(a)} samples are over the limit of {MAX_SAMPLES}. Draw a subset.")
    from scipy.spatial.distance import pdist, squareform  # slow to import, and seldom needed

    first, second = (squareform(pdist(x.reshape(len(x), -1).astype(float))) for x in (a, b))
    return first, second


def _centre(matrix: np.ndarray) -> np.ndarray:
    return matrix - matrix.mean(0) - matrix.mean(1, keepdims=True) + matrix.mean()


def _u_centre(matrix: np.ndarray) -> np.ndarray:
    n, sums = len(matrix), matrix.sum(0)
    centred = matrix - (sums + sums[:, None]) / (n - 2) + sums.sum() / ((n - 1) * (n - 2))
    np.fill_diagonal(centred, 0)
    # Equidistant points leave only rounding noise, whose direction means nothing.
    return centred * (np.abs(centred).max() > 1e-12 * matrix.max())


def _cosine(a: np.ndarray, b: np.ndarray) -> float:
    scale = np.linalg.norm(a) * np.linalg.norm(b)
    return float(np.clip(np.vdot(a, b) / scale, -1, 1)) if scale else 0.0


def _kernel(distances: np.ndarray) -> np.ndarray:
    width = np.median(distances[distances > 0]) if distances.any() else 1.0
    return np.exp(-0.5 * (distances / width) ** 2)


def _shuffles(matrix: np.ndarray, repeats: int, seed: int) -> Iterator[np.ndarray]:
    random = np.random.default_rng(seed)
    for _ in range(repeats):
        order = random.permutation(len(matrix))
        yield matrix[np.ix_(order, order)]


def distance_correlation(a: Any, b: Any, unbiased: bool = False) -> float:
    """Return the distance correlation (Szekely et al. 2007), from 0 to 1; 0 for a constant code.

    It is far above 0 for independent codes when they are long and n is small, so compare it with
    `shuffled_distance_correlation`. The `unbiased` form scatters around 0 for independent codes;
    it is on the squared scale, and may be negative.

    Example:
        >>> round(distance_correlation([1, 2, 3, 4, 5], [1, 4, 9, 16, 25]), 6)
        0.986916
    """
    if unbiased:
        return _cosine(*map(_u_centre, _distances(a, b, least=4)))
    return max(_cosine(*map(_centre, _distances(a, b))), 0.0) ** 0.5


def shuffled_distance_correlation(a: Any, b: Any, *, repeats: int = 20, seed: int = 0) -> float:
    """Return the mean distance correlation after shuffling `b`: the level of independent codes."""
    first, second = map(_centre, _distances(a, b))
    values = [max(_cosine(first, other), 0.0) ** 0.5 for other in _shuffles(second, repeats, seed)]
    return float(np.mean(values))


def hsic(a: Any, b: Any) -> float:
    """Return tr(KHLH) / (n - 1)^2 (Gretton et al. 2005), for Gaussian kernels of median width."""
    first, second = map(_kernel, _distances(a, b))
    return float(np.vdot(_centre(first), second) / (len(first) - 1) ** 2)


def hsic_p_value(a: Any, b: Any, *, repeats: int = 199, seed: int = 0) -> float:
    """Return the permutation p-value of `hsic`, for the hypothesis of independent codes."""
    first, second = map(_kernel, _distances(a, b))
    first = _centre(first)
    found = np.vdot(first, second)
    beaten = sum(np.vdot(first, other) >= found for other in _shuffles(second, repeats, seed))
    return float((1 + beaten) / (1 + repeats))


def kernel_target_alignment(a: Any, b: Any, *, centred: bool = True) -> float:
    """Return the cosine between the codes' Gaussian kernel matrices (Cristianini et al. 2002).

    Uncentred, it is near 1 even for independent codes.
    """
    kernels = map(_kernel, _distances(a, b))
    return _cosine(*(map(_centre, kernels) if centred else kernels))
