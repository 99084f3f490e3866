"""`medisent.compare`: runs and folders of masks against each other, paired by subject."""

from __future__ import annotations

import itertools
import logging
import os
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from medisent.data.loading import RowReader
from medisent.data.manifests.manifest import Manifests, Row, read_manifest
from medisent.errors import MedisentError, MedisentWarning
from medisent.evaluation import comparison
from medisent.evaluation.differing_cases import differing_cases
from medisent.evaluation.masks import MaskFolder, names_its_classes
from medisent.evaluation.predictions import Pair
from medisent.evaluation.request import EvaluationRequest
from medisent.evaluation.scoring import Predictor, score_masks
from medisent.inference.batch import Failures
from medisent.inference.channel_files import rows_of_masks
from medisent.inference.inputs import Input, inputs_of_rows, of_modality
from medisent.io.atomic import make_folder, refuse_existing
from medisent.io.names import unique_names, without_folders
from medisent.io.tables import write_table
from medisent.io.volume import PathLike
from medisent.metrics.segmentation import check_tolerance
from medisent.reports.comparison import (
    Compared,
    class_blocks,
    comparison_tables,
    overview_blocks,
    write_tables,
)
from medisent.reports.page import Block, write_page
from medisent.reports.typeset import as_markdown

if TYPE_CHECKING:
    from medisent.inference.model import Model

logger = logging.getLogger(__name__)

TABLES = ("scores", "summary", "differences")
#: The most methods. Every two are compared, which for this many makes 66 pairs.
MOST_METHODS = 12


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`.

    Attributes:
        scores: A row for each method, case and class, as in `scores.csv`.
        summary: Each method's means with their 95% intervals, as in `summary.csv`.
        differences: A row for each pair of methods, class and measure, as in `differences.csv`.
        failures: Why a method gave no scores for a case. That case is left out for all methods.
        notices: What a reader of the scores must know, such as who was left out.
    """

    scores: pd.DataFrame
    summary: pd.DataFrame
    differences: pd.DataFrame
    failures: Failures
    notices: list[str]


class Contender(NamedTuple):
    """A model or a folder of masks to compare: its path, its scans, and its predictor."""

    path: Path
    inputs: list[Input]
    predict: Predictor
    reader: RowReader


def compare(
    manifest: Manifests,
    models: Sequence[PathLike | Model] = (),
    *,
    masks: Sequence[PathLike] = (),
    output_dir: PathLike | None = None,
    split: str | None = None,
    modality: str | None = None,
    classes: str | None = None,
    tolerance_mm: float = 2.0,
    dataset_dir: PathLike | None = None,
    device: str = "auto",
    overwrite: bool = False,
    trust: bool = False,
) -> Comparison:
    """Score several models and folders of masks on the same scans, and compare every two.

    The models come first, and then the folders. A difference is the later method's score minus the
    earlier one's. Only the scans and classes that all methods have are scored.

    Args:
        manifest: A table's path, a `DataFrame` or a data set's folder, or a list of them.
        models: Runs' folders, `cardiac_cine`, or loaded models.
        masks: Folders of masks named `<case>.nii.gz`, from any program.
        output_dir: Where to write `differences.csv`, `report.html` and the other tables.
        split: `train`, `val`, `test` or `all`. By default `test`, or all if no row is marked so.
            Subjects that any model was trained on are left out, unless this is `train` or `all`.
        modality: Score only the rows of this modality.
        classes: What the values in the folders of masks mean, if not what the labels' values do.
            A folder that names its own classes keeps those names, unless all folders do.
        tolerance_mm: The tolerance of the surface Dice.
        dataset_dir: Where the manifest's relative paths start, if not at the manifest.
        device: Where the models run.
        overwrite: Whether existing outputs may be replaced.
        trust: Whether the runs may name any code, as for `load`.
    """
    models, masks = _listed(models), _listed(masks)
    if not 2 <= len(models) + len(masks) <= MOST_METHODS:
        raise MedisentError(
            f"Give from 2 to {MOST_METHODS} models (--model) and folders of masks (--masks) to "
            "compare. To score a single one, use `medisent evaluate`."
        )
    if classes and not masks:
        raise MedisentError(
            "--classes describes folders of masks, and a model knows its own classes. Leave "
            "--classes out."
        )
    check_tolerance(tolerance_mm)
    if folder := None if output_dir is None else Path(output_dir).expanduser():
        outputs = *(f"{name}.csv" for name in TABLES), "report.html", "tables"
        refuse_existing(*map(folder.joinpath, outputs), overwrite=overwrite)
    rows = read_manifest(manifest, dataset_dir)
    paths = [Path(path).expanduser() for path in masks]
    unnamed = [path for path in paths if not names_its_classes(path, rows)] or paths
    folders = [_masks(p, rows, split, modality, classes if p in unnamed else None) for p in paths]
    loaded, notices = _models(models, rows, split, modality, device=device, trust=trust)
    contenders = _on_common_scans([*loaded, *folders])
    scores, failures = _scores(contenders, tolerance_mm, notices)
    pairs = [(later, earlier) for earlier, later in itertools.combinations(contenders, 2)]
    summary = comparison.summarise(scores, scores["domain"].nunique())
    by_class = comparison.differences(scores, pairs)
    tables = scores.drop(columns="person"), summary, by_class
    plain = {name: t.drop(columns="labelled") for name, t in zip(TABLES, tables, strict=True)}
    result = Comparison(**plain, failures=failures, notices=notices)
    if folder:
        overall = comparison.differences(scores, pairs, by_class=False)
        cases = differing_cases(scores, pairs, partial(_read, contenders))
        _write(folder, result, Compared(scores, summary, overall, by_class), cases, tolerance_mm)
    return result


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _masks(
    folder: Path, rows: list[Row], split: str | None, modality: str | None, classes: str | None
) -> Contender:
    rows = rows_of_masks(rows, folder, modality)
    inputs = of_modality(inputs_of_rows(rows, None, split), modality)
    return Contender(folder, inputs, MaskFolder(folder, classes, rows).predict, RowReader())


def _models(
    models: Sequence[Any], rows: list[Row], split: str | None, modality: str | None, **how: Any
) -> tuple[list[Contender], list[str]]:
    """Load the models, and leave out the subjects that each was trained on."""
    if not models:  # folders of masks need no torch
        return [], []
    from medisent.apps.segmentation.evaluation import predict
    from medisent.apps.segmentation.model import Segmenter
    from medisent.evaluation.unseen import unseen
    from medisent.inference.loading import loaded

    contenders, notices = [], []
    for given in models:
        model = loaded(given, **how).needs(Segmenter)
        path = Path(
            given if isinstance(given, str | os.PathLike) else model.name.rpartition(" ")[0]
        )
        inputs, about = unseen(model.inputs(rows, split, modality), model.cohorts, split)
        notices += [f"{path.resolve().name}: {notice}" for notice in (*model.notices, *about)]
        contenders.append(Contender(path, inputs, partial(predict, model), RowReader(model.series)))
    return contenders, notices


def _on_common_scans(contenders: Sequence[Contender]) -> dict[str, Contender]:
    """Name the methods, and keep only the labelled scans that every method can be scored on.

    Models of different modalities know one scan by different rows, which share their label.
    """
    by_label = [defaultdict[object, list[Input]](list) for _ in contenders]
    for contender, scans in zip(contenders, by_label, strict=True):
        for scan in filter(lambda scan: scan.is_labelled, contender.inputs):
            scans[scan.row.person, scan.row.phase, scan.row.label].append(scan)
    kept = [list[Input]() for _ in contenders]
    for key in by_label[0]:
        groups = [scans[key] for scans in by_label]
        if any(len(group) != 1 for group in groups):
            common = set.intersection(*({scan.row.place for scan in group} for group in groups))
            groups = [[scan for scan in group if scan.row.place in common] for group in groups]
        for inputs, group in zip(kept, groups, strict=True):
            inputs += group
    if not kept[0]:
        raise MedisentError(
            "No labelled scan is left that all of these methods can be scored on. Check the "
            "manifest's `label` column, or choose another --split or --modality."
        )
    places = [contender.path.expanduser().resolve() for contender in contenders]
    names = unique_names([(place.name, place) for place in places])
    return {n: c._replace(inputs=i) for n, c, i in zip(names, contenders, kept, strict=True)}


def _scores(
    contenders: dict[str, Contender], tolerance_mm: float, notices: list[str]
) -> tuple[pd.DataFrame, Failures]:
    """Return the scores of the cases and classes that every method has, and note the others."""
    first, parts = [scan.row for scan in next(iter(contenders.values())).inputs], []
    failures: Failures = {}
    for name, (_, inputs, predict, reader) in contenders.items():
        logger.info("Scoring %s.", name)
        request = EvaluationRequest(inputs, tolerance_mm=tolerance_mm)
        found = score_masks(request, predict, reader=reader)
        common = {scan.row.case: row for scan, row in zip(inputs, first, strict=True)}
        rows = [common[case] for case in found.scores["case"]]
        keys = {"case": [row.case for row in rows], "person": [str(row.person) for row in rows]}
        parts.append(found.scores.assign(**keys))
        parts[-1].insert(0, "method", name)
        failures |= {f"{name}, {common[case].case}": why for case, why in found.failures.items()}
        notices += [notice for notice in found.notices if notice not in notices]
    scores = pd.concat(parts, ignore_index=True).assign(labelled="")
    is_common = scores.groupby(["case", "class"])["method"].transform("size") == len(contenders)
    if not is_common.any():
        raise MedisentError(
            "These methods have no case and class in common. Classes match by name."
        )
    lacking = sorted(set(scores["class"]) - set(scores.loc[is_common, "class"]))
    left_out = [f"Not every method has the class {name}, so it is left out." for name in lacking]
    if failures:
        left_out.append(
            f"{len(failures)} masks could not be scored. Their cases are left out for all methods, "
            "which flatters a method that failed on hard cases."
        )
    for notice in left_out:
        warnings.warn(notice, MedisentWarning, stacklevel=3)
    notices += left_out
    return scores[is_common].reset_index(drop=True), failures


def _read(contenders: dict[str, Contender], method: str, case: pd.Series) -> Pair:
    names = [scan.row.case for scan in next(iter(contenders.values())).inputs]
    _, inputs, predict, reader = contenders[method]
    return predict(inputs[names.index(case["case"])], reader)


def _write(
    folder: Path, result: Comparison, compared: Compared, cases: list[Block], tolerance_mm: float
) -> None:
    make_folder(folder)
    for name in TABLES:
        write_table(folder / f"{name}.csv", getattr(result, name))
    write_tables(folder, tables := comparison_tables(compared))
    blocks = [*overview_blocks(compared, tables), *cases, *class_blocks(tables)]
    counts = {f"{key}s": compared.scores[key].nunique() for key in ("method", "case")}
    counts |= {"subjects": compared.scores["person"].nunique()}
    failed = (f"{name}: {without_folders(why)}" for name, why in result.failures.items())
    write_page(
        folder / "report.html",
        "Comparison",
        [block for block in blocks if block.figure or block.viewer or len(block.table) > 1],
        headline=counts | {"tolerance of the surface Dice": f"{tolerance_mm:g} mm"},
        notices=[*result.notices, *failed],
    )
    shown = (as_markdown(tables[name]) for name in ("overview", "differences"))
    logger.info("%s\nReport: %s", "\n".join(shown), folder / "report.html")
