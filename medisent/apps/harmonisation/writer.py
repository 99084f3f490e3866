"""Harmonising many scans into a folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from medisent.apps.harmonisation.model import HarmonisationModel
from medisent.errors import SettingsError
from medisent.inference.inputs import Input, files_of
from medisent.inference.rendering import SyntheticScanWriter
from medisent.inference.transforms import load_scan
from medisent.io.names import relative_path
from medisent.io.volume import PathLike, Volume


@dataclass
class HarmonisationWriter(SyntheticScanWriter):
    """Writes each scan in one site's contrast, and a manifest of the new scans and the labels."""

    TITLE, TABLE, ENDING, RESCALED = "Harmonising", "harmonised.csv", "harmonised", True
    model: HarmonisationModel
    site: str | None = None
    reference: PathLike | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        path = Path(self.reference) if self.reference else None
        if self.site is not None and path:
            raise SettingsError("Give either --site or --reference, not both.")
        if path and len({scan.row.modality for scan in self.inputs} - {""}) > 1:
            raise SettingsError(
                "A --reference scan suits one modality, and the inputs have several. Choose one "
                "with --modality."
            )
        self.sources |= files_of([], path)
        self.site = self.model.site(self.site)
        self.look = self.model.look_of(load_scan(path)) if path else None
        self.heading = f"Harmonised to {path.name if path else self.site}"

    def render(self, scan: Input, volume: Volume) -> tuple[Volume, dict[str, Any]]:
        """Return the harmonised scan, with its row's label and attributes."""
        row = scan.row
        look = self.look or self.model.look(self.site, row.modality)
        made = self.model.rendered(volume, look, row.domain)
        labelled = {
            "label": row.label and relative_path(row.label, self.folder),
            "classes": row.classes_cell,
        }
        # A label of several frames no longer fits the one frame that was written.
        return made, (labelled if row.frame is None else {}) | row.attributes
