"""Taking a scan and its new mask into a results folder."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from medisent.data.loading import first_channel, is_absent
from medisent.data.settings import DataSettings
from medisent.data.units import is_dicom_pet, suv_scale
from medisent.errors import OutputError
from medisent.inference.inputs import Input
from medisent.io.volume import Volume, frame_digests, save_volume
from medisent.results.analysis import Analysis, finite
from medisent.results.corrections import editable_files
from medisent.results.files import CaseFiles
from medisent.results.folder import ResultsFolder
from medisent.results.record import (
    IMAGES,
    Attempt,
    Prediction,
    Record,
    Source,
    series_of,
    source_at,
)
from medisent.results.sheet import column_id

logger = logging.getLogger(__name__)

#: The columns of a manifest that describe a case, beside its attributes.
DESCRIBING = "subject", "domain", "modality", "phase", "split"


def persons_files(files: CaseFiles) -> list[str]:
    """Return the files of a case's mask that a user has edited and saved."""
    return list(filter(files.is_persons, editable_files(files)))


def attempt_of(scan: Input, folder: Path, *, shares_path: bool) -> Attempt:
    """Return the `Attempt` that identifies a scan by its path, before its voxels are read."""
    row, series = scan.row, scan.found.scan.key if scan.found and scan.found.scan else None
    return Attempt(
        name=row.case,
        subject=row.subject if row.place else "",
        source=source_at(row.image, folder, series=series or row.series, frame=row.frame),
        shares_path=shares_path,
    )


class Intake(NamedTuple):
    """One scan of a batch.

    Attributes:
        digests: A hash of each channel's voxels.
        origin: A hash of the scan, the model and its settings.
        model: The model's name.
        data: How the model prepares a scan.
    """

    results: ResultsFolder
    scan: Input
    channels: Sequence[Volume]
    digests: list[str]
    origin: str
    model: str
    data: DataSettings

    def find(self) -> Record | None:
        """Return the scan's case, if the folder has one.

        A case whose scan is not on record is known by its mask's origin. If an editor has dropped
        that too, or another model made the mask, its name and its grid are all that is left.
        """
        grid, named = self.channels[0], None
        for record in self.results.cases_of(self.digests[0], grid):
            if record.scan == self.digests:
                return record
        for record in list(self.results.records.values()):
            if record.prediction and not record.scan:
                if record.prediction.origin == self.origin:
                    return record
                is_other = record.prediction.origin and record.prediction.model == self.model
                if record.name in self._names() and record.lies_on(grid) and not is_other:
                    named = record
        return named

    def _names(self) -> set[str]:
        """The name that the scan asks for, with and without the folders in front."""
        case = self.scan.row.case
        return {case, *[self.scan.row.image.name.partition(".")[0]] * (not self.scan.row.place)}

    def refuse_obstacle(self, record: Record | None) -> None:
        """Refuse a new case whose mask would take the place of a file that is no case's."""
        if record is None and (path := self.results.path / f"{self._name()}.nii.gz").exists():
            raise OutputError(
                f"{path} exists already, and is no mask that medisent made in this folder. Move "
                "that file away, or choose another output folder."
            )

    def _name(self) -> str:
        row = self.scan.row
        return self.results.free_name(row.case, row.image, row.subject if row.place else "")

    def record(
        self, earlier: Record | None, mask: Volume | None, analysis: Analysis, *, has_flags: bool
    ) -> Record:
        """Return the case's record, updated from this batch's scan and mask. Nothing is written."""
        row, image = self.scan.row, first_channel(self.channels)
        if earlier is None:
            assert mask is not None
            self.refuse_obstacle(None)
            record = Record.of(self._name(), mask, scan=self.digests)
            record.ignored = editable_files(self.results.files(record))
        else:
            record = earlier.model_copy(deep=True)
        record.scan, record.sources = self.digests, self._sources()
        if mask is not None:
            record.classes, record.exports, record.replaced = mask.classes, {}, {}
            record.regions = self.data.regions
            record.prediction = Prediction(
                model=self.model,
                origin=self.origin,
                digests=frame_digests(mask),
                flags=list(mask.flags) if has_flags else None,
                checks=finite(mask.checks),
                doubts=list(mask.doubts),
            )
        assert record.prediction is not None
        if record.prediction.origin == self.origin and record.app != analysis.APP:
            record.earlier_apps = sorted({*record.earlier_apps, record.app} - {""})
            record.app = analysis.APP
        given = {key: getattr(row, key) for key in DESCRIBING}
        given |= {row.headings.get(name, name): text for name, text in row.attributes.items()}
        given = given if row.place else {"modality": row.modality} if row.modality else {}
        kept = {
            h: t for h, t in record.attributes.items() if column_id(h) not in map(column_id, given)
        }
        record.attributes = {"subject": record.name} | kept | given
        record.attributes = {h: t for h, t in record.attributes.items() if t or h not in DESCRIBING}
        record.listed_attributes = earlier.listed_attributes if earlier else record.attributes
        if record.app == analysis.APP:
            analysis.describe(record, image, row)
        return record

    def store(self, record: Record, mask: Volume | None) -> None:
        """Save the record and any new mask, and remove the files made from the earlier mask.

        The record goes first, so that no crash leaves a new mask that passes for a correction.
        """
        files, row = self.results.files(record), self.scan.row
        if record.name != row.case:
            logger.info("%s is the case %s in this folder.", row.image, record.name)
        if mask is not None:
            for name in [name for name in record.files if not name.startswith(f"{IMAGES}/")]:
                files.remove(name)
        self.results.add(record)
        self.results.save(record)
        if mask is not None:
            with files.writing(record.mask_file) as path:
                save_volume(mask, path, overwrite=False, origin=self.origin)

    def _sources(self) -> list[Source]:
        row = self.scan.row
        rows = {each.modality: each for each in (row, *row.extra)}
        chosen = [rows.get(slot) for slot in row.slots] if row.slots else [row, *row.extra]
        if len(chosen) < len(self.channels):  # one file holds all channels
            chosen = [replace(row, modality=name) for name in self.data.channels or ()]
        sources = []
        for index, (each, channel) in enumerate(zip(chosen, self.channels, strict=False)):
            if each is None or is_absent(channel):
                sources.append(Source(path=""))
                continue
            series = series_of(channel) if channel is first_channel(self.channels) else None
            about: dict[str, Any] = {
                "series": series or each.series,
                "frame": each.frame,
                "modality": each.modality,
            }
            if is_dicom_pet(channel):
                has_window = self.data.of_channel(index).normalisation == "window"
                about["to_suv"] = suv_scale(channel) if self.data.suv and has_window else 1.0
            sources.append(source_at(each.image, self.results.path, **about))
        return sources
