"""Means of the scores, with the count of empty masks beside each."""

import numpy as np
import pandas as pd

from medisent.metrics.lesions import LesionCounts
from medisent.metrics.segmentation import SegmentationScores

ALL = "all"
#: The columns of the prediction's volume, and of the reference's.
VOLUMES = ("volume_ml", "reference_ml")


def lesions_and_volumes(scores: pd.DataFrame) -> dict[str, float]:
    """Return the lesions of all rows together, their F1, and the mean error of the volumes.

    Stored scores of a study may lack these columns.
    """
    scores = scores.reindex(columns=[*LesionCounts._fields, *VOLUMES])
    lesions = LesionCounts(*(scores[name].sum(min_count=1) for name in LesionCounts._fields))
    errors = scores[VOLUMES[0]] - scores[VOLUMES[1]]
    volumes = {"volume_bias_ml": errors.mean(), "volume_error_ml": errors.abs().mean()}
    return lesions._asdict() | {"lesion_f1": lesions.f1} | volumes


def summarise(scores: pd.DataFrame) -> pd.DataFrame:
    """Return a row for each domain and class, with rows `all` over domains and over classes.

    A pair with one empty mask has a Dice of 0 and infinite distances, and both count.
    A pair of empty masks counts in no mean. The class `all` is the mean of the classes' means.
    """
    measures = list(SegmentationScores._fields)
    several = scores["domain"].nunique() > 1
    rows = []
    for domain, part in [(ALL, scores), *(scores.groupby("domain", sort=False) if several else ())]:
        by_class = part.groupby("class", sort=False)
        means = by_class[measures].mean().assign(median_hd95_mm=by_class["hd95_mm"].median())
        groups = [(name, part[part["class"] == name], mean) for name, mean in means.iterrows()]
        for name, cases, mean in [*groups, (ALL, part, means.mean())]:
            counts = {
                "cases": cases["case"].nunique(),
                "one_empty": int(np.isinf(cases["hd_mm"]).sum()),
                "both_empty": int(cases["dice"].isna().sum()),
            }
            rows.append({"domain": domain, "class": name, **mean, **counts})
            rows[-1] |= lesions_and_volumes(cases)
    return pd.DataFrame(rows)
