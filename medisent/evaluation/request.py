"""The arguments and the result of an evaluation."""

import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from medisent.data.manifests.manifest import Row
from medisent.engine.ranks import ALONE, Ranks
from medisent.errors import MedisentError
from medisent.inference.batch import Failures
from medisent.inference.inputs import Input
from medisent.metrics.segmentation import check_tolerance
from medisent.reports.viewer import Viewer


@dataclass(frozen=True)
class EvaluationRequest:
    """The scans to score, and the arguments of `medisent.evaluate` that every model shares.

    Attributes:
        rows: The whole manifest. Baselines and classifiers may learn from its other subjects.
        judge: A separately trained segmentation model, already loaded.
        scored: Names the model or the folder of masks, for the report.
    """

    inputs: Sequence[Input]
    rows: Sequence[Row] = ()
    output_dir: Path | None = None
    overwrite: bool = False
    tolerance_mm: float = 2.0
    judge: Any = None
    notices: Sequence[str] = ()
    ranks: Ranks = ALONE
    scored: str = ""

    def __post_init__(self) -> None:
        check_tolerance(self.tolerance_mm)


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`.

    Attributes:
        scores: A row for each case and class, as in `scores.csv`.
        summary: Means by domain and class, as in `summary.csv`.
        failures: Why each case that could not be scored was left out.
        synthesis: For a `pseudo_healthy` run, its measures as in `synthesis.csv`.
        leakage: For such a run, the share of the lesion that is rebuilt, with its mask and without.
        measures: For subjects whose `lv` is labelled at ED and ES, as in `agreement_subjects.csv`.
        agreement: Their bias and limits of agreement, as in `agreement.csv`.
        flags: For masks that were checked, a row for each case, as in `flags.csv`.
        uncertainty: For a model that segments, a row for each case, as in `uncertainty.csv`.
        notices: What a reader of the scores must know, such as who was left out.
        views: Internal: the best, median and worst case by their titles, if a report was written.
    """

    scores: pd.DataFrame
    summary: pd.DataFrame
    failures: Failures
    views: dict[str, Viewer] = field(default_factory=dict, repr=False)
    synthesis: pd.DataFrame | None = None
    leakage: dict[str, float] = field(default_factory=dict)
    measures: pd.DataFrame | None = None
    agreement: pd.DataFrame | None = None
    flags: pd.DataFrame | None = None
    uncertainty: pd.DataFrame | None = None
    notices: list[str] = field(default_factory=list)

    def tables(self) -> dict[str, pd.DataFrame | None]:
        """Return each table by its file's name, with None for one that this evaluation lacks."""
        return {
            "scores.csv": self.scores,
            "summary.csv": self.summary,
            "agreement_subjects.csv": self.measures,
            "agreement.csv": self.agreement,
            "flags.csv": self.flags,
            "uncertainty.csv": self.uncertainty,
            "synthesis.csv": self.synthesis,
            "leakage.csv": pd.DataFrame([self.leakage]) if self.leakage else None,
        }


def evaluate_model(model: Any, request: EvaluationRequest) -> Evaluation:
    """Run the evaluation that belongs to a loaded model's bundle."""
    if request.judge is not None and not model.TAKES_JUDGE:
        raise MedisentError(
            f"A {model.settings.bundle.name} run needs no --judge, which is for a --model that "
            "makes scans. Leave it out."
        )
    return pkgutil.resolve_name(model.EVALUATION)(
        model, replace(request, scored=f"the model {model.name}")
    )
