"""A mean over subjects, with Student's interval and the test that agrees with that interval."""

from typing import NamedTuple

import numpy as np
from scipy import stats

#: With fewer subjects, no interval and no p-value is given: skewed scores would make both wrong.
FEWEST = 5


class Estimate(NamedTuple):
    """A mean, the ends of its 95% interval, and the two-sided p-value for a true mean of 0.

    The interval excludes 0 exactly if `p` is below 0.05.
    """

    mean: float
    low: float = np.nan
    high: float = np.nan
    p: float = np.nan


def estimate_mean(values: np.ndarray, strata: np.ndarray | None = None) -> Estimate:
    """Estimate the mean of one value for each subject, in which each stratum counts equally.

    With several strata the degrees of freedom are Welch and Satterthwaite's, but never more than
    equal variances would give: a small stratum often looks steadier than it is. A stratum of one
    subject has no variance of its own, so the strata's means are then taken as the sample.

    Args:
        values: `(n,)`, such as scores or paired differences.
        strata: `(n,)`: each subject's domain. By default all subjects are of one domain.

    Example:
        >>> np.round(estimate_mean(np.array([1.0, 2, 3, 4, 5])), 3).tolist()
        [3.0, 1.037, 4.963, 0.013]
    """
    if not len(values):
        return Estimate(np.nan)
    groups = [values] if strata is None else [values[strata == name] for name in np.unique(strata)]
    mean = float(np.mean([group.mean() for group in groups]))
    if len(values) < FEWEST or not np.isfinite(mean):
        return Estimate(mean)
    if min(map(len, groups)) < 2:
        groups = [np.array([group.mean() for group in groups])]
    sizes = np.array([len(group) for group in groups])
    variances = np.array([group.var(ddof=1) for group in groups]) / sizes / len(groups) ** 2
    if (error := np.sqrt(variances.sum())) <= 1e-12 * abs(mean):
        return Estimate(mean, mean, mean, float(mean == 0))
    freedom = min(v.sum() ** 2 / (v**2 / (sizes - 1)).sum() for v in (variances, 1 / sizes))
    margin = float(stats.t.ppf(0.975, freedom) * error)
    return Estimate(
        mean, mean - margin, mean + margin, float(2 * stats.t.sf(abs(mean) / error, freedom))
    )


def holm(p_values: np.ndarray) -> np.ndarray:
    """Return Holm-adjusted p-values. A NaN does not count as a test.

    Example:
        >>> holm(np.array([0.04, np.nan, 0.01, 0.03])).tolist()
        [0.06, nan, 0.03, 0.06]
    """
    order = np.argsort(p_values)[: np.isfinite(p_values).sum()]
    corrected = np.full(len(p_values), np.nan)
    steps = p_values[order] * np.arange(len(order), 0, -1)
    corrected[order] = np.maximum.accumulate(steps).clip(max=1)
    return corrected
