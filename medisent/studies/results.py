"""Gathering the runs' scores, and writing a study's tables and report."""

import io
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from medisent.data.loading import RowReader
from medisent.errors import ImageError, MedisentError
from medisent.evaluation.masks import MaskFolder
from medisent.evaluation.request import EvaluationRequest
from medisent.evaluation.scoring import IDENTITY, score_masks
from medisent.inference.batch import Failures, listing, noting_failure
from medisent.inference.channel_files import rows_of_masks
from medisent.inference.inputs import Input, inputs_of_rows
from medisent.io.names import without_folders
from medisent.io.tables import write_table
from medisent.reports.cases import CaseView, case_view
from medisent.reports.study import StudyResults, write_study_report
from medisent.runs.folder import read_run_file
from medisent.studies import comparison
from medisent.studies.design import Design
from medisent.studies.protocol import protocol_table
from medisent.studies.schedule import RESULT, Run

logger = logging.getLogger(__name__)

TABLES = ("scores.csv", "summary.csv", "differences.csv", "runs.csv")
OUTPUTS = (*TABLES, "tables", "report.html")
#: The most methods whose worst case is drawn.
DRAWN = 6


@dataclass(frozen=True)
class Study:
    """The result of `study`. Each table is as in the CSV file of its name.

    Attributes:
        failures: Why each run, or each case of a run, gave no scores.
    """

    scores: pd.DataFrame
    summary: pd.DataFrame
    differences: pd.DataFrame
    runs: pd.DataFrame
    failures: Failures

    def write(self, folder: Path) -> None:
        """Write the tables."""
        for name in TABLES:
            write_table(folder / name, getattr(self, name.removesuffix(".csv")))


def training_facts(result: dict[str, Any]) -> dict[str, Any]:
    """Return what `runs.csv` says of a run's training."""
    training = dict(result["training"])
    subjects = {f"{part}_subjects": count for part, count in training.pop("subjects").items()}
    return training | subjects


def failure_notices(failures: Failures) -> list[str]:
    """Return what the report says of each run or case that gave no scores."""
    return [f"{name} is in no score: {without_folders(why)}" for name, why in failures.items()]


def mask_folder(run: Run, folder: Path) -> MaskFolder:
    """Open a run's masks. nnU-Net leaves a `dataset.json` beside its own, to name the values."""
    place, classes = run.masks(folder), run.method.classes
    if not classes and (about := place / "dataset.json").is_file():
        try:
            labels = json.loads(about.read_bytes())["labels"]
            classes = " ".join(f"{name}={int(value)}" for name, value in labels.items() if value)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ImageError(
                f"{about}: its `labels` are not one value for each name. Give the method's "
                "`classes`, such as 'lv=1 myo=2'."
            ) from error
    return MaskFolder(place, classes, run.fold.tests)


def conclude(
    design: Design, runs: Sequence[Run], folder: Path, failed: Failures, notices: Sequence[str]
) -> Study:
    """Write the tables and the report, from every run but the failed ones."""
    failures, parts, records = dict(failed), [], []
    for run in runs:
        if str(run) not in failed:
            with noting_failure(str(run), failures):
                run_scores, missed, facts = _outcome(run, folder, design)
                keys = {"method": run.method.name, "labelled": run.level, "seed": run.seed}
                keys["fold"] = run.fold.name
                rows = {row.case: row for row in run.fold.tests}
                run_scores = run_scores[
                    run_scores["case"].isin(rows)
                ].copy()  # a stored run may have tested a twin
                run_scores["subject"] = [rows[case].subject for case in run_scores["case"]]
                parts.append(
                    run_scores.assign(
                        **keys, person=[str(rows[c].person) for c in run_scores["case"]]
                    )
                )
                records.append(keys | {"kind": run.method.kind} | facts)
                failures |= {f"{run}, {case}": cause for case, cause in missed.items()}
    if not parts:
        raise MedisentError(f"None of the {len(runs)} runs gave scores:\n{listing(failures)}")
    scores = pd.concat(parts, ignore_index=True)
    domains = {row.domain for run in runs for row in run.fold.tests if row.label}
    result = Study(
        scores.drop(columns="person"),
        comparison.summarise(scores, len(domains)),
        comparison.differences(scores, design.baseline),
        pd.DataFrame(records),
        failures,
    )
    result.write(folder)
    findings = StudyResults(
        result.scores,
        result.summary,
        result.differences,
        result.runs,
        protocol=protocol_table(design, runs, folder),
        seen=set().union(*(run.fold.seen for run in runs if design.file.protocol != "kfold")),
        views=_worst_views(scores, runs, folder),
        notices=[*notices, *failure_notices(failures)],
    )
    logger.info(write_study_report(folder, design.name, findings))
    logger.info("Report: %s", folder / "report.html")
    return result


def _outcome(
    run: Run, folder: Path, design: Design
) -> tuple[pd.DataFrame, Failures, dict[str, Any]]:
    """Return a run's scores, its cases that have none, and its row of `runs.csv`."""
    if run.method.masks:
        trained = (method.settings for method in design.methods.values() if method.settings)
        channels = next((settings.data.channels for settings in trained), None)
        rows = run.fold.tests
        if not channels:  # a study knows each mask by its case, so none is renamed
            scored = {row.place for row in rows_of_masks(rows, run.masks(folder))}
            rows = [row for row in rows if row.place in scored]
        inputs, source = inputs_of_rows(rows, channels, "all"), mask_folder(run, folder)
        request = EvaluationRequest(inputs, tolerance_mm=design.file.tolerance_mm)
        evaluation = score_masks(request, source.predict)
        return evaluation.scores, evaluation.failures, {}
    result = read_run_file(run.job(folder) / RESULT)
    text = dict.fromkeys((*IDENTITY, "class"), str)
    scores = pd.read_csv(io.StringIO(result["scores"]), converters=text)
    return scores, result["failures"], training_facts(result) | result["codes"]


def _worst_views(scores: pd.DataFrame, runs: Sequence[Run], folder: Path) -> list[CaseView]:
    keys = ["method", "fold", "labelled", "seed"]
    by_keys = {(run.method.name, run.fold.name, run.level, run.seed): run for run in runs}
    means = scores.groupby([*keys, "case"], sort=False)["dice"].mean().dropna()
    views, reader = [], RowReader()
    for *run_keys, case in means.groupby("method", sort=False).idxmin()[:DRAWN]:
        run = by_keys[tuple(run_keys)]
        (row,) = (row for row in run.fold.tests if row.case == case)
        title = f"Worst of {run_keys[0]}: {case} ({row.domain}), Dice {means[*run_keys, case]:.3f}"
        with noting_failure(case, {}):  # a mask that was deleted since costs only its picture
            pair = mask_folder(run, folder).predict(Input(row), reader)
            views.append(case_view(title, pair.image, pair.reference, pair.prediction, pair.names))
    return views
