"""Whether each factor has dimensions of its own, and whether they alone change it (Reddy 2022)."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from medisent.metrics.factors import PRUNE, checked


def attributed(codes: Any, factors: Any, *, count: int = 1) -> np.ndarray:
    """Return `(K, count)`: the dimensions that stray least while each factor is held.

    That is the interventional robustness of Suter et al. (2019). Unused dimensions come last.
    """
    codes, classes = checked(codes, factors)

    def stray(some: np.ndarray) -> np.ndarray:
        return np.quantile(np.abs(some - some.mean(0)), 0.99, axis=0)

    held = [
        np.mean([stray(codes[factor == level]) for level in np.unique(factor)], 0)
        for factor in classes.T
    ]
    shares = np.where(codes.std(0) >= PRUNE, held / (stray(codes) + 1e-12), np.inf)
    return shares.argsort(1)[:, :count]


def unconfoundedness(codes: Any, factors: Any, *, count: int = 1) -> float:
    """One minus the mean Jaccard index of two factors' `count` dimensions.

    Example:
        >>> factors = np.indices((4, 4)).reshape(2, -1).T
        >>> unconfoundedness(factors, factors), unconfoundedness(factors.sum(1), factors)
        (1.0, 0.0)
    """
    sets = map(set, attributed(*checked(codes, factors, least=2), count=count).tolist())
    return 1 - float(np.mean([len(a & b) / len(a | b) for a, b in itertools.combinations(sets, 2)]))


def counterfactual_generativeness(
    codes: Any,
    factors: Any,
    chances: Callable[[np.ndarray], Sequence[np.ndarray]],
    *,
    count: int = 1,
) -> float:
    """Counterfactual generativeness: how much more a factor follows its own latent dimensions.

    Args:
        codes: `(n, D)`. A dimension is changed to the further end of its range.
        factors: `(n, K)`.
        chances: Decodes codes, and gives for each factor `(n, levels)`: a classifier's
            probabilities of its levels, in rising order.
        count: How many dimensions each factor has.
    """
    codes, classes = checked(codes, factors)
    low, high, samples = codes.min(0), codes.max(0), np.arange(len(codes))
    far, before, gaps = np.where(codes - low > high - codes, low, high), chances(codes), []
    for factor, dims in enumerate(attributed(codes, classes, count=count)):
        chosen, truth = np.isin(np.arange(codes.shape[1]), dims), (samples, classes[:, factor])
        inside, outside = (
            np.abs(chances(np.where(moved, far, codes))[factor] - before[factor])[truth]
            for moved in (chosen, ~chosen)
        )
        gaps.append(np.abs(inside - outside).mean())
    return float(np.mean(gaps))
