"""Encoding many scans, into a table."""

import logging
from pathlib import Path

import pandas as pd

from medisent.apps.representation.model import RepresentationModel
from medisent.inference.batch import Failures, Writer
from medisent.inference.inputs import Input
from medisent.inference.view_model import view_table
from medisent.io.tables import write_table

logger = logging.getLogger(__name__)


class CodeWriter(Writer):
    """Writes `codes.csv`, with a row for each view."""

    TITLE = "Encoding"
    model: RepresentationModel

    def outputs(self) -> list[Path]:
        """Return the table."""
        return [self.folder / "codes.csv"]

    def write(self, scan: Input) -> pd.DataFrame:
        """Return the scan's rows."""
        frames = self.model.views_of(scan, self.reader)
        codes = self.model.codes_of(frames)
        found = pd.DataFrame(codes.astype(float).round(6), columns=self.model.outputs)
        if hasattr(self.model.network, "direction"):
            found["progression"] = self.model.progression(codes)
        return pd.concat([view_table(scan, [frame.slices() for frame in frames]), found], axis=1)

    def conclude(self, results: dict[str, pd.DataFrame], failures: Failures) -> None:
        """Write the table."""
        (path,) = self.outputs()
        write_table(path, pd.concat(results.values()))
        logger.info("Encoded %d scans: %s", len(results), path)
