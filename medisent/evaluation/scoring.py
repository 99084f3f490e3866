"""One row of scores for each case and class, in mm on the scan's own grid."""

import logging
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from medisent.data.loading import RowReader
from medisent.data.manifests.manifest import Row
from medisent.data.sparse import sparse_notice
from medisent.errors import ManifestError, MedisentWarning
from medisent.evaluation.predictions import Pair, scored_structures
from medisent.evaluation.request import Evaluation, EvaluationRequest
from medisent.evaluation.summary import ALL, VOLUMES, summarise
from medisent.inference.batch import for_each, refuse_if_all_failed
from medisent.inference.inputs import Input
from medisent.io.atomic import make_folder, refuse_existing
from medisent.io.tables import write_table
from medisent.io.volume import PICTURE, voxel_ml
from medisent.metrics.lesions import count_lesions
from medisent.metrics.segmentation import segmentation_scores
from medisent.reports.evaluation import (
    REPORT_CHARACTERS,
    remove_case_pages,
    write_case_page,
    write_evaluation_report,
)
from medisent.reports.page import Block
from medisent.reports.viewer import MOST_CHARACTERS, Viewer, viewer_of

logger = logging.getLogger(__name__)

IDENTITY = ("case", "subject", "domain", "modality", "phase")
#: Reads a scan, and returns it with its reference and its predicted mask.
Predictor = Callable[[Input, RowReader], Pair]


class Supplement:
    """Further metrics and report sections that an app adds to an evaluation of masks."""

    #: Whether its sections stand before the scores.
    LEADS: ClassVar[bool] = False

    def observe(self, row: Row, pair: Pair) -> Any:
        """Return the values that the supplement keeps of one case."""
        return None

    def complete(
        self, result: Evaluation, scans: Sequence[Input], observed: Sequence[Any]
    ) -> Evaluation:
        """Return the result with its tables filled in, from the scans that were scored."""
        return result

    def blocks(self, result: Evaluation) -> list[Block]:
        """Return the supplement's sections of the report. It is called after `complete`."""
        return []

    def headline(self, result: Evaluation) -> dict[str, object]:
        """Return the supplement's figures for the top of the report."""
        return {}


def score_masks(
    request: EvaluationRequest,
    predict: Predictor,
    supplements: Sequence[Supplement] = (),
    reader: RowReader | None = None,
) -> Evaluation:
    """Score the labelled scans, and write the tables and the report if a folder is given."""
    labelled = {scan.row.case: scan for scan in request.inputs if scan.is_labelled}
    if not labelled:
        raise ManifestError(
            "None of these scans has a label to score against. Give a manifest with a `label` "
            "column, or choose another --split."
        )
    with request.ranks.agreeing():
        if folder := request.output_dir:
            names = [*Evaluation(pd.DataFrame(), pd.DataFrame(), {}).tables(), "report.html"]
            refuse_existing(*map(folder.joinpath, names), overwrite=request.overwrite)
            make_folder(folder)
            if request.ranks.rank == 0:
                remove_case_pages(folder)
    reader = reader or RowReader()

    def score(scan: Input) -> tuple[list[dict[str, Any]], list[Any], bool]:
        pair = predict(scan, reader)
        observed = [supplement.observe(scan.row, pair) for supplement in supplements]
        records = _records(scan.row, pair, request.tolerance_mm)
        if folder:
            write_case_page(folder, records, pair_viewer(pair), pair.mask.flags)
        return records, observed, pair.is_sparse

    scored, failures = for_each(list(labelled.values()), score, "Scoring", request.ranks)
    refuse_if_all_failed(failures, len(labelled))

    def conclude() -> Evaluation:
        scores = pd.DataFrame([record for records, *_ in scored.values() for record in records])
        result = Evaluation(scores, summarise(scores), failures, notices=list(request.notices))
        if sparse := sum(is_sparse for *_, is_sparse in scored.values()):
            result.notices.append(sparse_notice(sparse))
            warnings.warn(result.notices[-1], MedisentWarning, stacklevel=1)
        scans = [labelled[case] for case in scored]
        for index, supplement in enumerate(supplements):
            observed = [by_supplement[index] for _, by_supplement, _ in scored.values()]
            result = supplement.complete(result, scans, observed)
        if folder:
            for case, title in best_to_worst(scores).items():
                result.views[title] = pair_viewer(
                    predict(labelled[case], reader), REPORT_CHARACTERS
                )
            _write(result, folder, request, supplements)
        return result

    return request.ranks.first(conclude)


def _records(row: Row, pair: Pair, tolerance_mm: float) -> list[dict[str, Any]]:
    identity, records = {key: getattr(row, key) for key in IDENTITY}, []
    for name, indices in scored_structures(row, pair.names).items():
        masks = _union(pair.prediction, indices), _union(pair.reference, indices)
        found = segmentation_scores(*masks, pair.image.spacing_mm, tolerance_mm=tolerance_mm)
        lesions, each_ml = count_lesions(*masks), voxel_ml(pair.image)
        each_ml = math.nan if pair.image.header == PICTURE else each_ml
        scores = found._asdict() | lesions._asdict() | {"lesion_f1": lesions.f1}
        scores |= {key: mask.sum() * each_ml for key, mask in zip(VOLUMES, masks, strict=True)}
        if pair.is_sparse:
            scores = dict.fromkeys(scores, math.nan) | {"dice": found.dice}
        extras = {
            key: values[indices[0] - 1] for key, values in pair.extras.items() if not indices[1:]
        }
        records.append(identity | {"class": name} | scores | extras)
    return records


def _union(mask: np.ndarray, indices: Sequence[int]) -> np.ndarray:
    return np.isin(mask, indices) if indices[1:] else mask == indices[0]


def _write(
    result: Evaluation, folder: Path, request: EvaluationRequest, supplements: Sequence[Supplement]
) -> None:
    for name, table in result.tables().items():
        if table is None:
            (folder / name).unlink(missing_ok=True)  # another evaluation's
        else:
            write_table(folder / name, table)
    first: list[Block] = []
    last: list[Block] = []
    figures: dict[str, object] = {}
    for supplement in supplements:
        figures |= supplement.headline(result)
        (first if supplement.LEADS else last).extend(supplement.blocks(result))
    write_evaluation_report(
        report := folder / "report.html",
        result.scores,
        result.summary,
        result.views,
        result.failures,
        request.tolerance_mm,
        first,
        last,
        notices=result.notices,
        figures=figures,
        protocol=_protocol(request),
    )
    overall = result.summary.set_index(["domain", "class"]).sort_index().loc[ALL, "dice"]
    means = ", ".join(f"{name} {value:.3f}" for name, value in overall.items())
    logger.info(
        "Dice over %d cases: %s. Report: %s", result.scores["case"].nunique(), means, report
    )


def best_to_worst(scores: pd.DataFrame) -> dict[str, str]:
    """Return a title for the best, the median and the worst case."""
    ranked = scores.groupby("case", sort=False)["dice"].mean().dropna().sort_values()
    ranks = {"Best": len(ranked) - 1, "Median": len(ranked) // 2, "Worst": 0} if len(ranked) else {}
    titles: dict[str, str] = {}
    for rank, place in ranks.items():
        case = ranked.index[place]
        titles.setdefault(case, f"{rank}: {case}, Dice {ranked.iloc[place]:.3f}")
    return titles


def _protocol(request: EvaluationRequest) -> str:
    """Describe which model was scored, on which manifest and split."""
    rows = [scan.row for scan in request.inputs if scan.is_labelled]
    manifests = dict.fromkeys(Path(row.place.rpartition(", row ")[0]).name for row in rows)
    splits = " and ".join(sorted({row.split or "unmarked" for row in rows}))
    return f"Scores of {request.scored or 'the masks'} on {', '.join(manifests)}. Split: {splits}."


def pair_viewer(pair: Pair, most_characters: int = MOST_CHARACTERS) -> Viewer:
    """Return a scan with its prediction and its reference, opening where they differ most."""
    classes = {name: value for value, name in enumerate(pair.names, 1)}
    arrays = {"Prediction": pair.prediction, "Reference": pair.reference}
    return viewer_of(
        {"scan": pair.image},
        {title: replace(pair.image, array=a, classes=classes) for title, a in arrays.items()},
        uncertainty=pair.certainty.uncertainty if pair.certainty else None,
        focus=pair.prediction != pair.reference.clip(0),
        most_characters=most_characters,
    )
