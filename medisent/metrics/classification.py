"""Scores of a classifier."""

import numpy as np
from sklearn.metrics import roc_auc_score


def class_scores(chances: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """Score probabilities `(n, K)` against class indices. Samples whose index is NaN are left out.

    Both scores are means over the classes that occur, and NaN unless two do.
    """
    chances, truth = chances[~np.isnan(truth)], truth[~np.isnan(truth)].astype(int)
    if len(classes := np.unique(truth)) < 2:
        return {"auc": np.nan, "balanced_accuracy": np.nan}
    hits = chances.argmax(1) == truth
    return {
        "auc": float(np.mean([roc_auc_score(truth == k, chances[:, k]) for k in classes])),
        "balanced_accuracy": float(np.mean([hits[truth == k].mean() for k in classes])),
    }
