"""How well volumes, ejection fractions and mass agree with the labels' (Bland and Altman 1986)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from medisent.apps.cardiac.agreement_report import cardiac_blocks
from medisent.apps.cardiac.checks import CHECKS
from medisent.apps.cardiac.coverage import end_signs
from medisent.apps.cardiac.heart import Measured, intervals_of
from medisent.apps.cardiac.measures import LV, TITLES, measure_pair, volume_curves
from medisent.apps.cardiac.pairs import SingleFrame, phase_pairs, with_pair_flags
from medisent.data.manifests.manifest import Row
from medisent.evaluation.predictions import Pair
from medisent.evaluation.request import Evaluation
from medisent.evaluation.scoring import Supplement
from medisent.inference.inputs import Input
from medisent.io.volume import Volume
from medisent.reports.page import Block

#: Of the differences, if they are normal, 95% lie within so many deviations of their mean.
DEVIATIONS = 1.96


class Heart(NamedTuple):
    """The volumes and flags of one evaluated case in which the class `lv` is scored."""

    row: Row
    frame: SingleFrame
    reference: Measured
    prediction: Measured


class CardiacAgreement(Supplement):
    """Adds volumes, their agreement and the flags, for the cases in which `lv` is scored."""

    def observe(self, row: Row, pair: Pair) -> Heart | None:
        """Return the volumes of the label and of the mask."""
        if LV not in pair.names or pair.is_sparse:
            return None
        classes = {name: value for value, name in enumerate(pair.names, 1)}
        truth, found = (
            volume_curves(Volume(indices, pair.image.affine, classes=classes))
            for indices in (pair.reference, pair.prediction)
        )
        mask = pair.mask
        ends = end_signs(mask) if LV in mask.classes and (mask.flags or mask.checks) else None
        prediction = Measured(found, mask.flags, mask.checks, ends=ends, doubts=mask.doubts)
        cells = row.attributes | {key: getattr(row, key) for key in ("domain", "modality", "phase")}
        frame = SingleFrame.of(row.case, row.person, cells, str(row.image), pair.image)
        return Heart(row, frame, Measured(truth), prediction)

    def complete(
        self, result: Evaluation, scans: Sequence[Input], observed: Sequence[Heart | None]
    ) -> Evaluation:
        """Fill in the tables of cardiac measures, agreement and flags, where the cases allow."""
        self.hearts = {heart.row.case: heart for heart in observed if heart}
        pairs, unpaired = phase_pairs([heart.frame for heart in self.hearts.values()])
        self.pairs = [(self.hearts[ed], self.hearts[es]) for ed, es in pairs]
        result.notices.extend(f"{case}: {flag}" for case, flag in unpaired.items())
        measures, flags = self._measures(), self._flags(result.scores)
        limits = None if measures is None else agreement(measures)
        return replace(result, measures=measures, agreement=limits, flags=flags)

    def blocks(self, result: Evaluation) -> list[Block]:
        """Return the Bland-Altman plots and the flagged cases."""
        return cardiac_blocks(result.measures, result.agreement, result.flags)

    def _measures(self) -> pd.DataFrame | None:
        rows = []
        for ed, es in self.pairs:
            truth = measure_pair(ed.reference.curves, es.reference.curves)._asdict()
            found = measure_pair(ed.prediction.curves, es.prediction.curves)._asdict()
            identity = {key: getattr(ed.row, key) for key in ("subject", "domain", "modality")}
            intervals = intervals_of(ed.prediction, (ed.prediction, es.prediction))
            rows += [
                identity
                | {"measure": name, "reference": truth[name], "prediction": found[name]}
                | dict(zip(("low", "high"), intervals.get(name, (np.nan, np.nan)), strict=True))
                for name in TITLES
                if np.isfinite(truth[name])
            ]
        return pd.DataFrame(rows) if rows else None

    def _flags(self, scores: pd.DataFrame) -> pd.DataFrame | None:
        found = {case: heart.prediction for case, heart in self.hearts.items()}
        if not any(
            heart.flags or set(heart.checks or ()) & set(CHECKS) for heart in found.values()
        ):
            return None
        for ed, es in self.pairs:
            found[ed.row.case], found[es.row.case] = with_pair_flags(ed.prediction, es.prediction)
        means = scores.groupby("case")["dice"].mean()
        return pd.DataFrame(
            {
                "case": case,
                "dice": means[case],
                **{name: (heart.checks or {}).get(name, np.nan) for name in CHECKS},
                "flag_count": len(heart.flags),
                "flags": " | ".join(heart.flags),
            }
            for case, heart in found.items()
        )


def agreement(measures: pd.DataFrame) -> pd.DataFrame:
    """Return each measure's bias (prediction minus reference) and its limits of agreement."""
    rows = []
    for name, of_measure in measures.groupby("measure", sort=False):
        differences = of_measure["prediction"] - of_measure["reference"]
        bias, reach = differences.mean(), DEVIATIONS * differences.std()
        bounded = of_measure.dropna(subset=["low", "high"])
        rows.append(
            {
                "measure": name,
                "subjects": differences.count(),
                "missing": differences.isna().sum(),
                "bias": bias,
                "lower_limit": bias - reach,
                "upper_limit": bias + reach,
                "mean_absolute_error": differences.abs().mean(),
                "within_interval": bounded["reference"]
                .between(bounded["low"], bounded["high"])
                .mean(),
            }
        )
    return pd.DataFrame(rows)
