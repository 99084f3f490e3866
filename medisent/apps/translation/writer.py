"""Translating many scans into a folder, with a report."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from medisent.apps.segmentation.model import Segmenter
from medisent.apps.translation.model import TranslationModel
from medisent.apps.translation.report import write_translation_report
from medisent.data.loading import RowReader
from medisent.data.manifests.classes import class_names, label_values, numbered_classes, to_indices
from medisent.inference.batch import Failures, Writer
from medisent.inference.inputs import Input, files_of, of_modality
from medisent.inference.transforms import load_scan
from medisent.io.volume import Volume
from medisent.reports.cases import CaseView, case_view

logger = logging.getLogger(__name__)


@dataclass
class TranslationWriter(Writer):
    """Writes `<case>_translated.nii.gz` for each scan of the source modality, and `report.html`."""

    TITLE, SHOWN = "Translating", 6
    model: TranslationModel
    source: str | None = None
    target: str | None = None
    reference: Path | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        sides = self.model.direction(self.source, self.target)
        self.source, self.target = (self.model.modalities[side] for side in sides)
        self.inputs = of_modality(self.inputs, self.source)
        super().__post_init__()
        self.sources |= files_of([], self.reference)
        self.style_scan = load_scan(self.reference) if self.reference else None

    def outputs(self) -> list[Path]:
        """Return the translations and the report."""
        names = [f"{scan.row.case}_translated.nii.gz" for scan in self.inputs]
        return [self.folder / name for name in (*names, "report.html")]

    def write(self, scan: Input) -> list[CaseView]:
        """Return slices of the scan and of its translation, if the report shows them."""
        (volume,), views = scan.read(self.reader), []
        made = self.model.translate(
            volume, self.source, self.target, reference=self.style_scan, seed=self.seed
        )
        if scan.row.case in self.shown:
            mask, names = _contours(self.model, scan, volume.at(0), self.reader)
            titled = (f"{self.source}", volume), (f"synthetic {self.target}", made)
            views = [case_view(title, image.at(0), mask, mask, names) for title, image in titled]
        made.save(self.folder / f"{scan.row.case}_translated.nii.gz", overwrite=self.overwrite)
        return views

    def conclude(self, results: dict[str, list[CaseView]], failures: Failures) -> None:
        """Write the report."""
        shown = {case: views for case, views in results.items() if views}
        write_translation_report(self.folder / "report.html", shown, len(results), failures)
        message = "Wrote %d synthetic %s scans, and report.html, to %s."
        logger.info(message, len(results), self.target, self.folder)


def _contours(
    model: TranslationModel, scan: Input, volume: Volume, reader: RowReader
) -> tuple[np.ndarray, list[str]]:
    if scan.row.label:
        label = reader.label(scan.row).array
        classes = scan.row.classes or numbered_classes(label_values(label))
        return to_indices(label, classes, class_names(classes)), class_names(classes)
    if isinstance(model, Segmenter):
        mask = model.segment(volume, modality=scan.row.modality)
        return model.to_indices(mask.array), list(model.classes)
    return np.zeros(volume.array.shape, np.uint8), []
