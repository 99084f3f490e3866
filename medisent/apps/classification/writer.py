"""Classifying many scans, into tables and a report."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from medisent.apps.classification.model import ClassificationModel
from medisent.apps.classification.report import Evidence, write_classification_report
from medisent.inference.batch import Failures, Writer
from medisent.inference.inputs import Input
from medisent.inference.view_model import view_table
from medisent.io.tables import write_table

logger = logging.getLogger(__name__)


class ClassificationWriter(Writer):
    """Writes `scans.csv`, `slices.csv` and `report.html`."""

    TITLE, SHOWN = "Classifying", 12
    model: ClassificationModel

    def outputs(self) -> list[Path]:
        """Return the two tables and the report."""
        return [self.folder / name for name in ("scans.csv", "slices.csv", "report.html")]

    def write(self, scan: Input) -> tuple[dict[str, Any], pd.DataFrame, Evidence | None]:
        """Classify a scan, and return its table rows and any preview image for the report."""
        model, columns = self.model, [f"p_{name}" for name in self.model.outputs]
        found = model.classified(frames := model.views_of(scan, self.reader))
        slices = view_table(scan, [frame.slices() for frame in frames])
        row = slices.iloc[0, :3].to_dict() | {"class": found.name}
        row |= dict(zip(columns, found.probabilities.values(), strict=True))
        slices["class"] = np.array(model.outputs)[found.by_slice.argmax(1)]
        slices[columns] = found.by_slice.astype(float).round(6)
        if scan.row.case not in self.shown:
            return row, slices, None
        images = torch.cat([frame.images for frame in frames])
        return row, slices, evidence(model, scan, images, slices)

    def conclude(self, results: dict[str, Any], failures: Failures) -> None:
        """Write the tables and the report."""
        rows, slices, pictures = zip(*results.values(), strict=True)
        scans_path, slices_path, report = self.outputs()
        write_table(scans_path, scans := pd.DataFrame(rows))
        write_table(slices_path, pd.concat(slices))
        write_classification_report(report, scans, list(filter(None, pictures)), failures)
        logger.info(
            "Classified %d scans. Wrote the tables and report.html to %s.",
            len(results),
            self.folder,
        )


@torch.inference_mode()
def evidence(
    model: ClassificationModel, scan: Input, images: torch.Tensor, table: pd.DataFrame
) -> Evidence:
    """Return the slice with the strongest evidence for a scan's class, and its activation map."""
    network: Any = model.network
    chances = table[[f"p_{name}" for name in model.outputs]].to_numpy()
    level = 1 if model.detects else int(chances.mean(0).argmax())
    image = images[best := int(chances[:, level].argmax())]
    code = network.class_encoder(image[None].to(model.device))
    maps = network.evidence(code).softmax(1)[0, level]
    image, maps = (
        array if array.ndim == 2 else array[..., array.shape[2] // 2] for array in (image[0], maps)
    )
    curve = table["slice"].to_numpy(), chances[:, level]
    return Evidence(
        scan.row.case, model.outputs[level], image.numpy(), maps.cpu().numpy(), *curve, best
    )
