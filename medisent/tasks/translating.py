"""Translating many scans into a folder, with a report."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from medisent.data.classes import class_names, label_values, numbered_classes, to_indices
from medisent.data.loading import RowReader
from medisent.io.atomic import make_folder, refuse_existing
from medisent.io.volume import Volume
from medisent.progress import track
from medisent.reports.cases import CaseView, case_view
from medisent.reports.translation import write_translation_report
from medisent.tasks.inputs import Input, of_modality, refuse_replacing
from medisent.tasks.outcome import Failures, noting_failure, refuse_if_all_failed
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
) -> Failures:
    """Write `<case>.nii.gz` for each scan of the source modality, and `report.html`."""
    source, target = (model.modalities[side] for side in model.direction(source, target))
    inputs, like = of_modality(inputs, source), load_scan(reference) if reference else None
    paths = [output_dir / f"{own.row.case}.nii.gz" for own in inputs]
    refuse_replacing(paths, inputs, reference)
    refuse_existing(*paths, output_dir / "report.html", overwrite=overwrite)
    make_folder(output_dir)
    reader, shown = RowReader(), dict[str, list[CaseView]]()
    failures: Failures = {}
    for own, path in track(list(zip(inputs, paths, strict=True)), "Translating"):
        with noting_failure(own.row.case, failures):
            (volume,) = own.read(reader)
            made = model.translate(volume, source, target, reference=like, seed=seed)
            if len(shown) < SHOWN:
                mask, names = _contours(model, own, volume.at(0), reader)
                titled = (source, volume), (f"synthetic {target}", made)
                shown[own.row.case] = [case_view(t, v.at(0), mask, mask, names) for t, v in titled]
            made.save(path, overwrite=overwrite)
    refuse_if_all_failed(failures, len(inputs))
    count = len(inputs) - len(failures)
    write_translation_report(output_dir / "report.html", shown, count, failures)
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
