"""Scoring a model's uncertainty near the borders of structures, where its errors lie."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from medisent.data.manifests.classes import IGNORED
from medisent.data.manifests.manifest import Row
from medisent.evaluation.predictions import Pair
from medisent.evaluation.request import Evaluation
from medisent.evaluation.scoring import Supplement
from medisent.inference.inputs import Input
from medisent.io.colours import colour
from medisent.metrics.calibration import calibration_error, error_auc, near_borders, reliability
from medisent.reports.drawing import panels, tidy
from medisent.reports.page import Block

#: How far from a border voxels count; but in the finest direction, at least and at most so many.
NEAR_MM, FEWEST_VOXELS, MOST_VOXELS = 5.0, 1, 5


class Judged(NamedTuple):
    """One case's AUC, and its `reliability` table."""

    auc: float
    bins: np.ndarray


class UncertaintyScores(Supplement):
    """Adds `uncertainty.csv`, and a reliability diagram."""

    def observe(self, row: Row, pair: Pair) -> Judged | None:
        """Score one case, if its label has all of the model's classes."""
        if pair.certainty is None or pair.is_sparse:
            return None
        spacing = pair.image.spacing_mm
        mm = float(np.clip(NEAR_MM, FEWEST_VOXELS * min(spacing), MOST_VOXELS * min(spacing)))
        near = near_borders([pair.reference, pair.prediction], spacing, mm)
        near &= pair.reference != IGNORED
        is_right = (pair.reference == pair.prediction)[near]
        auc = error_auc(pair.certainty.uncertainty[near], ~is_right)
        return Judged(auc, reliability(pair.certainty.confidence[near], is_right))

    def complete(
        self, result: Evaluation, scans: Sequence[Input], observed: Sequence[Judged | None]
    ) -> Evaluation:
        """Return the evaluation with its `uncertainty` table."""
        cases = {scan.row.case: each for scan, each in zip(scans, observed, strict=True) if each}
        if not cases:
            return result
        self.bins = np.sum([each.bins for each in cases.values()], 0)
        rows = [(case, each.auc, calibration_error(each.bins)) for case, each in cases.items()]
        table = pd.DataFrame(rows, columns=["case", "error_auc", "calibration_error"])
        return replace(result, uncertainty=table)

    def blocks(self, result: Evaluation) -> list[Block]:
        """Return the report's section with the reliability diagram."""
        if (table := result.uncertainty) is None or not self.bins.any():
            return []
        text = (
            "Near the borders of the label or the mask, uncertainty ranks wrong voxels above right "
            f"ones with an AUC of {table['error_auc'].mean():.3f}, and the expected calibration "
            f"error is {table['calibration_error'].mean():.3f}. Both are means over the cases. "
            "Below the diagonal, the model is too sure of itself."
        )
        return [Block("Uncertainty", text, _diagram(self.bins))]


def _diagram(bins: np.ndarray) -> Figure:
    voxels, confidence, right = bins[:, bins[0] > 1e-3 * bins[0].sum()]  # the others are noise
    figure, ((curve, counts),) = panels(1, 2, width=4.0, height=3.0)
    curve.plot([0, 1], [0, 1], color="grey", linewidth=0.8)
    curve.plot(confidence / voxels, right / voxels, "o-", color=colour(0))
    counts.bar(confidence / voxels, voxels / voxels.sum(), 0.04, color=colour(0))
    for plot, title in ((curve, "Share that is right"), (counts, "Share of the voxels")):
        tidy(plot, title, "Probability of the voxel's class")
        plot.set_xlim(0, 1.03)
    return figure
