"""Evaluating a run that makes no masks."""

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from medisent.data.manifests.manifest import Row
from medisent.evaluation.request import Evaluation, EvaluationRequest
from medisent.inference.batch import Failures
from medisent.inference.inputs import Input
from medisent.inference.model import Model
from medisent.io.atomic import make_folder, refuse_existing
from medisent.io.tables import write_table
from medisent.reports.page import Block, as_rows, write_page
from medisent.reports.typeset import as_markdown

logger = logging.getLogger(__name__)

OUTPUTS = ("scores.csv", "summary.csv", "report.html")


class Findings(NamedTuple):
    """The results of a run that makes no masks. `text` explains the summary; `blocks` follow it."""

    scores: pd.DataFrame
    summary: pd.DataFrame
    failures: Failures
    text: str
    blocks: list[Block]
    headline: dict[str, Any]
    more: Mapping[str, Any] = {}


def other_subjects(model: Model, rows: Sequence[Row], tested: Sequence[Input]) -> list[Input]:
    """Return the scans that classifiers and baselines may learn from."""
    people, modalities = (
        {getattr(scan.row, key) for scan in tested} for key in ("person", "modality")
    )
    apart = [row for row in rows if row.person not in people]
    if not apart or not set(model.channels or ()) <= {row.modality for row in apart}:
        return []
    return [
        scan
        for scan in model.inputs(apart, "all", None)
        if scan.row.modality in modalities and not scan.problem
    ]


def publish(
    model: Model, request: EvaluationRequest, assess: Callable[..., Findings]
) -> Evaluation:
    """Measure a run on the first rank, and write the tables and the report if a folder is given.

    `assess` takes the model, the scans to test, those of other subjects, and the judge.
    """

    def measured() -> Evaluation:
        folder = request.output_dir
        paths = [folder / name for name in OUTPUTS] if folder else []
        refuse_existing(*paths, overwrite=request.overwrite)
        others = other_subjects(model, request.rows, request.inputs)
        found = assess(model, request.inputs, others, request.judge)
        if folder:
            make_folder(folder)
            write_table(paths[0], found.scores)
            write_table(paths[1], found.summary)
            title = f"Evaluation of {model.settings.bundle.name}"
            write_report(paths[2], title, found, request.notices)
        return Evaluation(found.scores, found.summary, found.failures, notices=[*request.notices])

    return request.ranks.first(measured)


def write_report(path: Path, title: str, found: Findings, notices: Sequence[str] = ()) -> None:
    """Write the page, and log its summary."""
    summary = Block("Summary", found.text, table=as_rows(found.summary))
    notices = [*notices, *(f"{case} was not scored: {why}" for case, why in found.failures.items())]
    write_page(path, title, [summary, *found.blocks], headline=found.headline, notices=notices)
    logger.info("%s\nReport: %s", as_markdown(summary.table), path)
