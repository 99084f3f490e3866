"""Means and paired differences of several methods' scores, with the subject as the unit.

A subject's score is the mean over its scans, seeds and folds. In the domain `all`, each domain
counts equally, whatever its number of subjects.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from medisent.evaluation.summary import ALL, VOLUMES, lesions_and_volumes
from medisent.metrics.segmentation import SegmentationScores
from medisent.metrics.statistics import Estimate, estimate_mean, holm

MEASURES = list(SegmentationScores._fields)
#: The measures from 0 to 1. The others are distances or errors, and 0 is their best value.
OVERLAPS = ("dice", "surface_dice")
VOLUME_ERROR = "volume_error_ml"
#: The columns of a study's scores that tell its runs apart. Two methods are paired within each.
OF_A_RUN = ("labelled", "seed", "fold")
DIFFERENCES = [
    "method", "baseline", "labelled", "domain", "class", "measure", "subjects", "difference", "low",
    "high", "p", "p_holm", "left_out",
]  # fmt: skip


def _estimate(scores: pd.DataFrame, column: str) -> tuple[Estimate, int]:
    """Return the estimate of a column's mean, and the number of subjects behind it.

    Each class counts equally, as in `evaluate`, also where only some subjects have that class.
    """
    cells = scores.dropna(subset=column).groupby(["domain", "person", "class"])[column].mean()
    if cells.empty or not np.isfinite(cells).all():
        return Estimate(cells.mean()), cells.index.get_level_values("person").nunique()
    values = _subject_values(cells)
    people, domains = (values.index.get_level_values(key) for key in ("person", "domain"))
    if people.is_unique:
        return estimate_mean(values.to_numpy(), domains.to_numpy(str)), len(people)
    # Someone was scanned in two domains, so the domains are not independent samples.
    shares = _influences(values, values.groupby("domain").transform("mean"), "domain")
    means = (
        values.groupby("domain").mean().mean() + shares.groupby("person").sum() * people.nunique()
    )
    return estimate_mean(means.to_numpy()), len(means)


def _influences(values: pd.Series, means: pd.Series, group: str) -> pd.Series:
    """Return what each value adds to the mean of the groups' means, beyond its own group's mean."""
    groups = values.groupby(group)
    return (values - means) / groups.transform("size") / groups.ngroups


def _subject_values(cells: pd.Series) -> pd.Series:
    """Return a value for each domain and subject; the values average to the mean over classes.

    If every subject has every class, a subject's value is simply the mean over its classes.
    """
    values = []
    for _, part in cells.groupby("domain"):
        shares = _influences(part, part.groupby("class").transform("mean"), "class")
        by_subject = shares.groupby(["domain", "person"]).sum()
        values.append(part.groupby("class").mean().mean() + by_subject * len(by_subject))
    return pd.concat(values)


def _parts(scores: pd.DataFrame, column: str) -> Iterator[tuple[str, pd.DataFrame]]:
    yield from ((str(name), part) for name, part in scores.groupby(column, sort=False))
    yield ALL, scores


def _with_right_empty_masks(scores: pd.DataFrame) -> pd.DataFrame:
    """Give an overlap of 1 to each rightly empty mask of a case in which another method errs.

    Two empty masks have no Dice. If such a case counted only for the methods that invent the
    structure, the methods' means would be over different cases.
    """
    keys = [*(key for key in OF_A_RUN if key in scores), "case", "class"]
    counts = scores.groupby(keys, dropna=False)["dice"].transform("count") > 0
    is_right = counts & scores["dice"].isna()
    return scores.assign(**{name: scores[name].mask(is_right, 1.0) for name in OVERLAPS})


def summarise(scores: pd.DataFrame, domains: int) -> pd.DataFrame:
    """Return a row for each method, amount of labels, domain and class, `all` among them.

    A method that lacks one of the `domains` gets no mean over them.
    """
    rows, scores = [], _with_right_empty_masks(scores.assign(both_empty=scores["dice"].isna()))
    for (level, method), group in scores.groupby(["labelled", "method"], sort=False):
        for domain, within in _parts(group, "domain"):
            if domain == ALL and group["domain"].nunique() < domains:
                continue
            for name, part in _parts(within, "class"):
                row = {"method": method, "labelled": level, "domain": domain, "class": name}
                for measure in MEASURES:
                    ends = np.clip(
                        _estimate(part, measure)[0][:3], 0, 1 if measure in OVERLAPS else None
                    )
                    row |= dict(
                        zip((measure, f"{measure}_low", f"{measure}_high"), ends, strict=True)
                    )
                counts = {
                    "subjects": part.dropna(subset="dice")["person"].nunique(),
                    "subjects_with_distances": part.dropna(subset="hd_mm")["person"].nunique(),
                    "cases": part["case"].nunique(),
                    "one_empty": int(np.isinf(part["hd_mm"]).sum()),
                    "both_empty": int(part["both_empty"].sum()),
                }
                rows.append(row | counts | lesions_and_volumes(part))
    return pd.DataFrame(rows)


def paired_scores(scores: pd.DataFrame, method: str, baseline: str) -> pd.DataFrame:
    """Return the method's scores minus the baseline's, for the scans and classes that both have.

    A distance is infinite or NaN unless both methods have one.
    """
    scores = _with_right_empty_masks(scores)
    volumes = scores.reindex(columns=list(VOLUMES))
    scores = scores.assign(**{VOLUME_ERROR: (volumes[VOLUMES[0]] - volumes[VOLUMES[1]]).abs()})
    keys = [*(key for key in OF_A_RUN if key in scores), "case", "class"]
    base = scores.loc[scores["method"] == baseline, [*keys, *MEASURES, VOLUME_ERROR]]
    pairs = scores[scores["method"] == method].merge(base, on=keys, suffixes=("", "_base"))
    for measure in (*MEASURES, VOLUME_ERROR):
        own, other = pairs[measure].astype(float), pairs[f"{measure}_base"].astype(float)
        pairs[measure] = (own - other).mask(np.isinf(own) | np.isinf(other), np.inf)
    return pairs


def differences(
    scores: pd.DataFrame, pairs: Sequence[tuple[str, str]], *, by_class: bool = True
) -> pd.DataFrame:
    """Return a row for each pair of a method and its baseline, and each domain, class and measure.

    `p_holm` is corrected over all rows of one measure. `left_out` counts the structures that have
    no distance, since one of the two methods missed or invented them.

    Args:
        scores: As in a study's `scores.csv`, with a `person` for each row.
        pairs: The names of the methods.
        by_class: If false, give only the Dice, and only its mean over the classes.
    """
    rows = []
    for method, baseline in pairs:
        for level, group in paired_scores(scores, method, baseline).groupby("labelled", sort=False):
            for domain, within in _parts(group, "domain"):
                if domain == ALL or group["domain"].nunique() > 1:
                    names = method, baseline, level, domain
                    rows += [(*names, *row) for row in _rows(within, by_class=by_class)]
    table = pd.DataFrame(rows, columns=DIFFERENCES)
    for _, family in table.groupby("measure"):
        table.loc[family.index, "p_holm"] = holm(family["p"].to_numpy(float))
    return table


def _rows(paired: pd.DataFrame, *, by_class: bool) -> Iterator[tuple[object, ...]]:
    """Yield the last columns of `DIFFERENCES`. The mean of a single class is no further test."""
    for name, part in _parts(paired, "class") if by_class else [(ALL, paired)]:
        if by_class and name == ALL and paired["class"].nunique() == 1:
            continue
        for measure in (*MEASURES, VOLUME_ERROR) if by_class else ["dice"]:
            is_infinite = np.isinf(part[measure])
            estimate, subjects = _estimate(part[~is_infinite], measure)
            yield name, measure, subjects, *estimate, np.nan, int(is_infinite.sum())
