"""Gathering the runs' scores, and writing a study's tables and report."""

import io
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from medisent.data.loading import RowReader
from medisent.errors import MedisentError
from medisent.evaluation import comparison
from medisent.evaluation.differing_cases import differing_cases
from medisent.evaluation.masks import MaskFolder
from medisent.evaluation.predictions import Pair
from medisent.evaluation.request import EvaluationRequest
from medisent.evaluation.scoring import IDENTITY, pair_viewer, score_masks
from medisent.inference.batch import Failures, listing, noting_failure
from medisent.inference.channel_files import rows_of_masks
from medisent.inference.inputs import Input, inputs_of_rows
from medisent.io.names import without_folders
from medisent.io.tables import write_table
from medisent.reports.comparison import Compared
from medisent.reports.evaluation import REPORT_CHARACTERS
from medisent.reports.page import Block
from medisent.reports.study import write_study_report
from medisent.runs.folder import read_run_file
from medisent.studies.design import Design
from medisent.studies.protocol import amount_of_labels, protocol_block
from medisent.studies.schedule import RESULT, Run

logger = logging.getLogger(__name__)

TABLES = ("scores.csv", "summary.csv", "differences.csv", "runs.csv")
BY_CLASS = "differences_by_class.csv"
OUTPUTS = (*TABLES, BY_CLASS, "tables", "report.html")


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
    """Return a run's steps, minutes and numbers of subjects, for `runs.csv`."""
    training = dict(result["training"])
    subjects = {f"{part}_subjects": count for part, count in training.pop("subjects").items()}
    return training | subjects


def failure_notices(failures: Failures) -> list[str]:
    """Return the report's notice for each run or case that gave no scores."""
    return [f"{name} was not scored: {without_folders(why)}" for name, why in failures.items()]


def mask_folder(run: Run, folder: Path) -> MaskFolder:
    """Open a run's masks."""
    return MaskFolder(run.masks(folder), run.method.classes, run.fold.tests)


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
    pairs = [(name, design.baseline) for name in design.methods if name != design.baseline]
    result = Study(
        scores.drop(columns="person"),
        comparison.summarise(scores, len(domains)),
        comparison.differences(scores, pairs, by_class=False),
        pd.DataFrame(records),
        failures,
    )
    result.write(folder)
    write_table(folder / BY_CLASS, by_class := comparison.differences(scores, pairs))
    names = _printed_names(design, runs)
    overview = write_study_report(
        folder,
        design.name,
        Compared(result.scores, result.summary, result.differences, by_class, names),
        result.runs,
        protocol=protocol_block(design, runs, folder),
        cases=_cases(scores, pairs, runs, folder),
        notices=[*notices, *failure_notices(failures)],
    )
    logger.info("%s\nReport: %s", overview, folder / "report.html")
    return result


def _printed_names(design: Design, runs: Sequence[Run]) -> dict[tuple[str, str], str]:
    """Mark the methods that saw the test scans, and the test domains that training saw."""
    seen = {domain for run in runs if design.file.protocol != "kfold" for domain in run.fold.seen}
    kinds = {name: method.kind for name, method in design.methods.items()}
    return {
        **{("method", n): f"{n} ({kind})" for n, kind in kinds.items() if kind != "generalisation"},
        **{("domain", name): f"{name} (seen)" for name in seen},
        **{("labelled", name): amount_of_labels(level) for name, level in design.levels.items()},
    }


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


def _cases(
    scores: pd.DataFrame, pairs: Sequence[tuple[str, str]], runs: Sequence[Run], folder: Path
) -> list[Block]:
    """Draw the cases in which methods differ most; or of a single method, the worst case."""
    by_keys = {(run.method.name, run.fold.name, run.level, run.seed): run for run in runs}
    reader = RowReader()

    def read(method: str, case: pd.Series) -> Pair:
        run = by_keys[method, case["fold"], case["labelled"], case["seed"]]
        (row,) = (row for row in run.fold.tests if row.case == case["case"])
        return mask_folder(run, folder).predict(Input(row), reader)

    if pairs:
        return differing_cases(scores, pairs, read)
    keys = ["method", "fold", "labelled", "seed", "case"]
    means = scores.groupby(keys, as_index=False)["dice"].mean().dropna()
    for _, case in means.nsmallest(1, "dice").iterrows():
        with noting_failure(case["case"], {}):  # a mask that was deleted costs only its picture
            viewer = pair_viewer(read(case["method"], case), REPORT_CHARACTERS)
            return [Block(f"Worst: {case['case']}, Dice {case['dice']:.3f}", viewer=viewer)]
    return []
