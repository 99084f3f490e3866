"""Writing a synthetic version of each scan of a batch, with a manifest and a report."""

import logging
from abc import abstractmethod
from pathlib import Path
from typing import Any, ClassVar

import pandas as pd

from medisent.inference.batch import Failures, Writer
from medisent.inference.inputs import Input
from medisent.inference.transforms import load_scan
from medisent.io.tables import write_table
from medisent.io.volume import Volume
from medisent.reports.changes import Change, change_of, write_changes_report

logger = logging.getLogger(__name__)


class SyntheticScanWriter(Writer):
    """Writes `<case>_<ending>.nii.gz`, a table with a row for each scan, and `report.html`."""

    #: The table's file.
    TABLE: ClassVar[str]
    #: Keeps a synthetic scan from being taken for its original.
    ENDING: ClassVar[str]
    #: Whether a synthetic scan is in other units than its original.
    RESCALED: ClassVar[bool] = False
    #: Of the report.
    heading: str

    @abstractmethod
    def render(self, scan: Input, volume: Volume) -> tuple[Volume, dict[str, Any]]:
        """Return the synthetic scan, and its further cells in the table."""

    def outputs(self) -> list[Path]:
        """Return the scans, the table and the report."""
        names = [f"{scan.row.case}_{self.ENDING}.nii.gz" for scan in self.inputs]
        return [self.folder / name for name in (*names, self.TABLE, "report.html")]

    def write(self, scan: Input) -> tuple[dict[str, Any], Change | None]:
        """Return the scan's row of the table, and its picture if the report shows it."""
        row, volume = scan.row, load_scan(scan.read(self.reader)[0])
        made, cells = self.render(scan, volume)
        path = made.save(self.folder / f"{row.case}_{self.ENDING}.nii.gz", overwrite=self.overwrite)
        known = {name: getattr(row, name) for name in ("domain", "modality", "phase", "split")}
        cells = {"subject": row.subject, "image": path.name, **known} | cells
        if row.case not in self.shown:
            return cells, None
        return cells, change_of(row.case, volume, made, rescaled=self.RESCALED)

    def conclude(self, results: dict[str, Any], failures: Failures) -> None:
        """Write the table and the report."""
        rows, changes = zip(*results.values(), strict=True)
        write_table(self.folder / self.TABLE, table := pd.DataFrame(rows))
        shown = list(filter(None, changes))
        write_changes_report(self.folder / "report.html", self.heading, shown, table, failures)
        message = "Wrote %d synthetic scans, %s and report.html to %s."
        logger.info(message, len(results), self.TABLE, self.folder)
