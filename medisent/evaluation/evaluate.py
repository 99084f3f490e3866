"""One row of scores for each case and class, in mm on the scan's own grid."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from medisent.data.loading import RowReader
from medisent.data.manifest import Manifests, read_manifest
from medisent.errors import ManifestError, MedisentError, MedisentWarning
from medisent.evaluation.masks import MaskFolder
from medisent.evaluation.predictions import predict
from medisent.evaluation.summary import ALL, summarise
from medisent.io.atomic import make_folder, refuse_existing
from medisent.io.tables import write_csv
from medisent.io.volume import PathLike
from medisent.metrics.segmentation import check_tolerance, segmentation_scores
from medisent.progress import track
from medisent.reports.cases import CaseView, case_view
from medisent.reports.evaluation import write_evaluation_report
from medisent.tasks.inputs import Input, inputs_of_rows, of_modality
from medisent.tasks.outcome import Failures, noting_failure, refuse_if_all_failed

if TYPE_CHECKING:
    from medisent.tasks.model import Model

logger = logging.getLogger(__name__)

IDENTITY = ("case", "subject", "domain", "modality", "phase")
OUTPUTS = ("scores.csv", "summary.csv", "report.html")


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`.

    Attributes:
        scores: A row for each case and class, as in `scores.csv`.
        summary: Means by domain and class, as in `summary.csv`.
        failures: Why each case that could not be scored was left out.
        views: Internal: slices of the best, median and worst case, if a report was written.
    """

    scores: pd.DataFrame
    summary: pd.DataFrame
    failures: Failures
    views: list[CaseView] = field(default_factory=list, repr=False)


def evaluate(
    manifest: Manifests,
    model: PathLike | Model | None = None,
    *,
    masks: PathLike | None = None,
    output_dir: PathLike | None = None,
    split: str | None = None,
    modality: str | None = None,
    classes: str | None = None,
    tolerance_mm: float = 2.0,
    dataset_dir: PathLike | None = None,
    device: str = "auto",
    overwrite: bool = False,
) -> Evaluation:
    """Score a model, or a folder of masks, against a manifest's labels. Classes match by name.

    Args:
        manifest: One manifest, or a list of them.
        model: A run's folder, or a loaded model. A registration's warped labels are scored.
        masks: Instead of a model, a folder of masks named `<case>.nii.gz`.
        output_dir: Where to write `scores.csv`, `summary.csv` and `report.html`, if anywhere.
        split: `train`, `val`, `test` or `all`. By default `test`, or all if no row is marked so.
        modality: Score only the rows of this one, and take rows that name none to be of it.
        classes: What the masks' values mean, such as `lv=1 myo=2`, if not what the labels' do.
        tolerance_mm: For the surface Dice.
        dataset_dir: Where the manifest's relative paths start, if not at the manifest.
        device: For the model.
        overwrite: Whether existing outputs may be replaced.
    """
    if (model is None) == (masks is None):
        raise MedisentError("Give either a model (--model) or a folder of masks (--masks).")
    if classes and masks is None:
        raise MedisentError("--classes describes a folder of masks. A model knows its own.")
    rows = read_manifest(manifest, dataset_dir)
    source: MaskFolder | Model
    if model is None:
        source = MaskFolder(Path(masks or "").expanduser(), classes, rows)
        inputs = of_modality(inputs_of_rows(rows, None, split), modality)
    else:
        from medisent.tasks.loading import loaded  # a folder of masks needs no torch

        source = loaded(model, device)
        inputs = source.inputs(rows, split, modality)
    result = evaluate_rows(
        inputs,
        source,
        output_dir=None if output_dir is None else Path(output_dir).expanduser(),
        tolerance_mm=tolerance_mm,
        overwrite=overwrite,
    )
    if result.failures:
        message = f"{len(result.failures)} cases could not be scored, and count in no mean."
        warnings.warn(message, MedisentWarning, stacklevel=2)
    return result


def evaluate_rows(
    inputs: Sequence[Input],
    source: MaskFolder | Model,
    *,
    output_dir: Path | None,
    tolerance_mm: float,
    overwrite: bool,
) -> Evaluation:
    """Score the labelled scans among `inputs`, and write the tables and the report."""
    check_tolerance(tolerance_mm)
    labelled = {own.row.case: own for own in inputs if own.is_labelled}
    if not labelled:
        raise ManifestError(
            "None of these scans has a label to score against. Give a manifest with a `label` "
            "column, or choose another --split."
        )
    if output_dir is not None:
        refuse_existing(*map(output_dir.joinpath, OUTPUTS), overwrite=overwrite)
        make_folder(output_dir)
    reader, records = RowReader(), []
    failures: Failures = {}
    for case, own in track(labelled.items(), "Scoring"):
        with noting_failure(case, failures):
            pair, identity = (
                predict(own, source, reader),
                {k: getattr(own.row, k) for k in IDENTITY},
            )
            for index, name in enumerate(pair.names, 1):
                masks = pair.prediction == index, pair.reference == index
                score = segmentation_scores(
                    *masks, pair.image.spacing_mm, tolerance_mm=tolerance_mm
                )
                extras = {key: values[index - 1] for key, values in pair.extras.items()}
                records.append(identity | {"class": name} | score._asdict() | extras)
    refuse_if_all_failed(failures, len(labelled))
    scores = pd.DataFrame(records)
    result = Evaluation(scores, summarise(scores), failures)
    if output_dir is None:
        return result

    ranked = scores.groupby("case", sort=False)["dice"].mean().dropna().sort_values()
    ranks = {"Best": len(ranked) - 1, "Median": len(ranked) // 2, "Worst": 0} if len(ranked) else {}
    for rank, place in ranks.items():
        case = ranked.index[place]
        title = f"{rank}: {case}, Dice {ranked.iloc[place]:.3f}"
        result.views.append(view_case(title, labelled[case], source, reader))
    for name, table in zip(OUTPUTS, (scores, result.summary), strict=False):
        write_csv(output_dir / name, table.columns, table.itertuples(index=False))
    report = output_dir / "report.html"
    write_evaluation_report(report, scores, result.summary, result.views, failures, tolerance_mm)
    overall = result.summary.set_index(["domain", "class"]).sort_index().loc[ALL, "dice"]
    means = ", ".join(f"{name} {value:.3f}" for name, value in overall.items())
    logger.info("Dice over %d cases: %s. Report: %s", scores["case"].nunique(), means, report)
    return result


def view_case(title: str, own: Input, source: MaskFolder | Model, reader: RowReader) -> CaseView:
    """Return slices of a scan with its reference and prediction."""
    return case_view(title, *predict(own, source, reader)[:4])
