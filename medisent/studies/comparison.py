"""Means and paired differences, with the subject as the unit.

A subject's score is the mean over its scans, seeds and folds. In the domain `all`, each domain
counts equally, whatever its number of subjects.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from medisent.evaluation.summary import ALL, lesions_and_volumes
from medisent.metrics.segmentation import SegmentationScores
from medisent.metrics.statistics import holm, mean_interval, sign_flip_p_value

MEASURES = list(SegmentationScores._fields)
DIFFERENCES = [
    "method", "baseline", "labelled", "domain", "subjects", "difference", "low", "high", "p",
    "p_holm",
]  # fmt: skip


def _by_subject(scores: pd.DataFrame, measure: str) -> tuple[np.ndarray, np.ndarray]:
    """Return each subject's value and weight."""
    by_class = scores.dropna(subset=measure).groupby(["domain", "person", "class"])[measure].mean()
    values = by_class.groupby(["domain", "person"]).mean()
    weights = 1 / values.groupby("domain").transform("size")
    total = weights.groupby("person").sum()
    return ((values * weights).groupby("person").sum() / total).to_numpy(), total.to_numpy()


def _parts(scores: pd.DataFrame, column: str) -> Iterator[tuple[str, pd.DataFrame]]:
    yield from ((str(name), part) for name, part in scores.groupby(column, sort=False))
    yield ALL, scores


def summarise(scores: pd.DataFrame, domains: int) -> pd.DataFrame:
    """Return a row for each method, amount of labels, domain and class, `all` among them.

    A method that lacks one of the study's `domains` gets no mean over them.
    """
    rows = []
    for (level, method), group in scores.groupby(["labelled", "method"], sort=False):
        for domain, within in _parts(group, "domain"):
            if domain == ALL and group["domain"].nunique() < domains:
                continue
            for name, part in _parts(within, "class"):
                row = {"method": method, "labelled": level, "domain": domain, "class": name}
                for measure in MEASURES:
                    keys = measure, f"{measure}_low", f"{measure}_high"
                    row |= dict(zip(keys, mean_interval(*_by_subject(part, measure)), strict=True))
                counts = {
                    "subjects": part["person"].nunique(),
                    "cases": part["case"].nunique(),
                    "one_empty": int(np.isinf(part["hd_mm"]).sum()),
                    "both_empty": int(part["dice"].isna().sum()),
                }
                rows.append(row | counts | lesions_and_volumes(part))
    return pd.DataFrame(rows)


def differences(scores: pd.DataFrame, baseline: str) -> pd.DataFrame:
    """Return each method's Dice minus the baseline's, on the scans and classes that both have.

    Holm's correction runs over the whole table.
    """
    keys = ["labelled", "seed", "fold", "case", "class"]
    base = scores.loc[scores["method"] == baseline, [*keys, "dice"]]
    pairs = scores[scores["method"] != baseline].merge(base, on=keys, suffixes=("", "_base"))
    # Two empty masks have no Dice, but they are right, where the other method's mask is wrong.
    either = pairs[["dice", "dice_base"]].notna().any(axis=1)
    pairs["difference"] = (pairs["dice"].fillna(1) - pairs["dice_base"].fillna(1)).where(either)
    rows = []
    for (level, method), group in pairs.groupby(["labelled", "method"], sort=False):
        for domain, part in _parts(group, "domain"):
            if domain == ALL or group["domain"].nunique() > 1:
                values, weights = _by_subject(part, "difference")
                result = *mean_interval(values, weights), sign_flip_p_value(values, weights)
                rows.append((method, baseline, level, domain, len(values), *result, np.nan))
    table = pd.DataFrame(rows, columns=DIFFERENCES)
    return table.assign(p_holm=holm(table["p"].to_numpy(float)))
