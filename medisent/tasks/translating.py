"""Translating many scans into a folder, with a report."""

import itertools
import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from medisent.data.classes import class_names, label_values, numbered_classes, to_indices
from medisent.data.loading import RowReader
from medisent.engine.ranks import ALONE, Ranks
from medisent.io.atomic import make_folder, refuse_existing
from medisent.io.volume import Volume
from medisent.reports.cases import CaseView, case_view
from medisent.reports.translation import write_translation_report
from medisent.tasks.inputs import Input, files_of, of_modality, refuse_replacing
from medisent.tasks.outcome import Failures, for_each, refuse_if_all_failed
from medisent.tasks.transforms import load_scan
from medisent.tasks.translator import Translator

logger = logging.getLogger(__name__)

#: The most scans that a report shows.
SHOWN = 6


def translate_all(
    model: Translator,
    inputs: Sequence[Input],
    output_dir: Path,
    *,
    source: str | None,
    target: str | None,
    reference: Path | None,
    seed: int,
    overwrite: bool,
    ranks: Ranks = ALONE,
) -> Failures:
    """Write `<case>.nii.gz` for each scan of the source modality, and `report.html`."""
    source, target = (model.modalities[side] for side in model.direction(source, target))
    inputs, like = of_modality(inputs, source), load_scan(reference) if reference else None
    paths = {own.row.case: output_dir / f"{own.row.case}.nii.gz" for own in inputs}
    with ranks.agreeing():
        refuse_replacing(list(paths.values()), files_of(inputs, reference))
        refuse_existing(*paths.values(), report := output_dir / "report.html", overwrite=overwrite)
        make_folder(output_dir)
    reader, counter = RowReader(), itertools.count()

    def work(own: Input) -> list[CaseView]:
        (volume,) = own.read(reader)
        made, views = model.translate(volume, source, target, reference=like, seed=seed), []
        if next(counter) < SHOWN:
            mask, names = _contours(model, own, volume.at(0), reader)
            titled = (source, volume), (f"synthetic {target}", made)
            views = [case_view(title, v.at(0), mask, mask, names) for title, v in titled]
        made.save(paths[own.row.case], overwrite=overwrite)
        return views

    views, failures = for_each(inputs, work, "Translating", ranks)
    refuse_if_all_failed(failures, len(inputs))
    count, shown = len(views), dict([own for own in views.items() if own[1]][:SHOWN])
    ranks.first(lambda: write_translation_report(report, shown, count, failures))
    logger.info("Wrote %d synthetic %s scans, and report.html, to %s.", count, target, output_dir)
    return failures


def _contours(
    model: Translator, own: Input, volume: Volume, reader: RowReader
) -> tuple[np.ndarray, list[str]]:
    if own.row.label:
        label = reader.label(own.row).array
        classes = own.row.classes or numbered_classes(label_values(label))
        return to_indices(label, classes, class_names(classes)), class_names(classes)
    if model.classes:
        return model.segment(volume, modality=own.row.modality).array, list(model.classes)
    return np.zeros(volume.array.shape, np.uint8), []
