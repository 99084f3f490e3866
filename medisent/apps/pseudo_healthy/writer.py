"""Taking the lesions out of many scans, into a folder with a report."""

import logging
from pathlib import Path

import numpy as np
import pandas as pd

from medisent.apps.pseudo_healthy.model import PseudoHealthyModel
from medisent.apps.pseudo_healthy.report import (
    SynthesisView,
    synthesis_view,
    write_synthesis_report,
)
from medisent.inference.batch import Failures, Writer
from medisent.inference.inputs import Input
from medisent.io.tables import write_table

logger = logging.getLogger(__name__)

TABLE = "lesions.csv"
Written = tuple[pd.DataFrame, SynthesisView | None]


class PseudoHealthyWriter(Writer):
    """Writes `<case>_healthy.nii.gz`, `_lesion` and `_difference` for each scan.

    Beside them go the lesions' volumes, and a report.
    """

    TITLE = "Removing lesions"
    model: PseudoHealthyModel

    def outputs(self) -> list[Path]:
        """Return the report, the table and each scan's files."""
        scans = [path for scan in self.inputs for path in self._paths(scan)]
        return [self.folder / "report.html", self.folder / TABLE, *scans]

    def write(self, scan: Input) -> Written:
        """Return the scan's rows of the table, and its slices if the report shows them."""
        (volume,) = scan.read(self.reader)
        result = self.model.pseudo_healthy(volume)
        made = result.image, result.lesion, result.difference
        for part, path in zip(made, self._paths(scan), strict=True):
            part.save(path, overwrite=self.overwrite)
        lengths = np.linalg.norm(result.displacement_mm, axis=-1)
        rows = pd.DataFrame(
            {
                "case": scan.row.case,
                "frame": np.arange(volume.frames) + (scan.row.frame or 0),
                "lesion_ml": np.round(result.lesion_ml, 3),
                "largest_shift_mm": lengths.reshape(-1, volume.frames)
                .max(0)
                .astype(float)
                .round(2),
            }
        )
        if scan.row.case not in self.shown:
            return rows, None
        healthy, mask = result.image.at(0).array, result.lesion.at(0).array
        return rows, synthesis_view(scan.row.case, volume.at(0), healthy, mask)

    def conclude(self, results: dict[str, Written], failures: Failures) -> None:
        """Write the table and the report."""
        tables, views = zip(*results.values(), strict=True)
        write_table(self.folder / TABLE, table := pd.concat(tables))
        shown, count = list(filter(None, views)), len(results)
        write_synthesis_report(self.folder / "report.html", shown, table, failures)
        logger.info("Wrote %d pseudo-healthy scans, and report.html, to %s.", count, self.folder)

    def _paths(self, scan: Input) -> list[Path]:
        return [self.folder / f"{scan.row.case}_{part}.nii.gz" for part in self.model.SYNTHETIC]
