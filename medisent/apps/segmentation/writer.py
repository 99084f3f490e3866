"""Segmenting many scans into a results folder."""

import hashlib
import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from medisent.apps.segmentation.model import Segmenter
from medisent.apps.segmentation.review import REMOVED, removal_notice
from medisent.apps.segmentation.soft import SoftMask, write_probabilities, write_uncertainty
from medisent.data.loading import first_channel
from medisent.errors import OutputError, SettingsError
from medisent.inference.batch import Failures, Writer, noting_failure
from medisent.inference.inputs import Input
from medisent.io import archives
from medisent.io.volume import PICTURE, Volume, voxel_digest
from medisent.results import exports
from medisent.results.analysis import Analysis
from medisent.results.case import MAPS, is_dicom, map_file, state_of, write_copies
from medisent.results.cohort import conclude, open_for_writing
from medisent.results.files import CaseFiles
from medisent.results.intake import Intake, attempt_of, persons_files
from medisent.results.record import Record
from medisent.results.refresh import refresh_case

logger = logging.getLogger(__name__)


class Written(NamedTuple):
    """One scan's case name, whether its mask is new, and any failure after the mask was written."""

    name: str
    is_new: bool
    failure: Failures


@dataclass
class MaskWriter(Writer):
    """Gives each scan a case in the results folder: its mask, record, page and any exports.

    `overwrite` segments scans again, but never those whose masks a person has changed. With
    `synthetic`, a model that also draws scans has them written as `<case>_<name>.nii.gz`.
    """

    TITLE = "Segmenting"
    RECORDS_FAILURES = True
    #: How its masks are measured.
    ANALYSIS: ClassVar[Analysis] = Analysis()
    #: The choices of a cine's frames for the exports. The first is the default.
    PHASES: ClassVar[tuple[str, ...]] = (exports.ALL_PHASES,)
    model: Segmenter
    dicom_seg: bool = False
    rtstruct: bool = False
    seg_nrrd: bool = False
    phases: str | None = None
    report: bool = True
    synthetic: bool = False
    probabilities: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        wanted = {
            exports.SEG_NRRD: self.seg_nrrd,
            exports.SEG: self.dicom_seg,
            exports.RTSTRUCT: self.rtstruct,
        }
        self.endings = [ending for ending, is_wanted in wanted.items() if is_wanted]
        if self.phases not in (None, exports.NAMED_PHASES, exports.ALL_PHASES):
            raise SettingsError(f"--phases must be ed-es or all, not {self.phases!r}.")
        if self.phases not in (None, *self.PHASES):
            raise SettingsError(
                "--phases ed-es needs a model of hearts, with the class `lv`. Use --phases all."
            )
        #: The name of each input's case, once the folder has one for its scan.
        self.names: dict[str, str] = {}

    def check(self) -> None:
        """Open the results folder, and refuse one whose tables are not medisent's."""
        self.results = open_for_writing(self.folder, self.ANALYSIS)
        self.earlier_classes = [record.classes for record in self.results.records.values()]

    def adjust(self, record: Record) -> None:
        """Apply an app's own options to a case's record."""

    def write(self, scan: Input) -> Written:
        """Write a scan's mask unless it exists, and then its record, page and exports."""
        channels, model = scan.read(self.reader), self.model.for_modality(scan.row.modality)
        digests = list(map(voxel_digest, channels))
        parts = model.fingerprint, channels[0].affine.tolist(), digests
        origin = hashlib.sha256(repr(parts).encode()).hexdigest()
        about = self.model.name, self.model.settings.data
        intake = Intake(self.results, scan, channels, digests, origin, *about)
        mask, soft = None, list[SoftMask]()
        with self.results.exclusive():  # or another batch's new mask could pass for a stranger's
            intake.refuse_obstacle(record := intake.find())
        if record and self._is_repeat(scan, record):
            return Written(record.name, False, {})
        if record is None or self._needs_new_mask(record, origin):
            if self.probabilities:
                mask, soft = model.segment_softly(channels)
            else:
                mask = model.segment(channels)
        with self.results.exclusive():
            # While the model ran, a person or another process may have got there.
            record = intake.find()
            if record and self._is_repeat(scan, record):
                return Written(record.name, False, {})
            if record and mask and not self._needs_new_mask(record, origin):
                mask = None
            record = intake.record(record, mask, self.ANALYSIS, has_flags=model.options.flags)
            self.adjust(record)
            intake.store(record, mask)
            self.names[scan.row.case] = record.name
        if mask and REMOVED in mask.checks and not model.options.flags:
            logger.warning("%s: %s", record.name, removal_notice(mask.checks[REMOVED]))
        failure: Failures = {}
        with noting_failure(scan.row.case, failure):  # the mask stands, whatever else fails
            try:
                self._write_beside(self.results.files(record), scan, channels, origin, soft)
            finally:
                self._refresh(record, channels)
        return Written(record.name, mask is not None, failure)

    def _is_repeat(self, scan: Input, record: Record) -> bool:
        """Return whether an earlier input of this batch is the same scan, and if so log that."""
        self.names[scan.row.case] = record.name
        first = next(case for case, name in list(self.names.items()) if name == record.name)
        if first != scan.row.case:
            logger.warning(
                "%s has the same voxels and geometry as %s, so both are the one case %s.",
                scan.row.case, first, record.name,
            )  # fmt: skip
        return first != scan.row.case

    def _needs_new_mask(self, record: Record, origin: str) -> bool:
        assert record.prediction is not None
        if not (self.folder / record.mask_file).exists():
            return True
        if changed := persons_files(self.results.files(record)):
            if self.overwrite or record.prediction.origin not in ("", origin):
                logger.warning(
                    "%s is kept, since %s has been edited. To segment the scan again, move the "
                    "edited file out of the folder.",
                    record.name, " and ".join(changed),
                )  # fmt: skip
            return False
        if record.prediction.origin != origin and not self.overwrite:
            raise OutputError(
                f"{self.folder / record.mask_file} was made by the model {record.prediction.model}"
                ", or with other settings. Choose another output folder, or add --overwrite, "
                "which keeps corrected masks."
            )
        return self.overwrite

    def _write_beside(
        self,
        files: CaseFiles,
        scan: Input,
        channels: Sequence[Volume],
        origin: str,
        soft: Sequence[SoftMask],
    ) -> None:
        """Write the scan's copy, and the maps and synthetic scans if the mask is this model's."""
        record, image = files.record, first_channel(channels)
        write_copies(files, channels)
        refused = self._ask_for_exports(record, image)
        if record.prediction and record.prediction.origin in ("", origin):
            maps = [map_file(record, name) for name in MAPS] * self.probabilities
            if not all(map(files.has, maps)):
                soft = soft or self.model.segment_softly(channels, modality=scan.row.modality)[1]
                like = replace(image, classes=record.classes)
                for name, write in zip(maps, (write_probabilities, write_uncertainty), strict=True):
                    with files.writing(name) as path:
                        write(path, soft, like)
            drawn = [map_file(record, name) for name in self.model.SYNTHETIC] * self.synthetic
            if not all(map(files.has, drawn)):
                versions = self.model.synthetic_versions(channels[0], scan.row.modality)
                for name, version in zip(drawn, versions, strict=False):
                    with files.writing(name) as path:
                        version.save(path, overwrite=True)
        if refused:
            raise OutputError(
                "An RTSTRUCT's contours lie in the patient, and this image has no place there. Use "
                "--dicom-seg instead."
                if is_dicom(image)
                else f"{' and '.join(refused)} files refer to DICOM images, and this scan was not "
                "read from any. Segment the original DICOM folder, or use --seg-nrrd."
            )

    def _ask_for_exports(self, record: Record, image: Volume) -> list[str]:
        """Note the wanted export formats in the record, and return any that the scan rules out."""
        refused = [e for e in self.endings if e in exports.OF_DICOM and not is_dicom(image)]
        if exports.RTSTRUCT in self.endings and not refused and image.header.frames[0][0].is_flat:
            refused = [exports.RTSTRUCT]
        is_picture = image.header is PICTURE and image.array.shape[2] == 1
        for ending in [*self.endings, *[exports.PNG] * is_picture]:
            if ending not in refused:
                choices = [*record.exports.get(ending, ()), self.phases or self.PHASES[0]]
                record.exports[ending] = list(dict.fromkeys(choices))
        return refused

    def _refresh(self, record: Record, channels: Sequence[Volume]) -> None:
        """Measure the case while its scan is in memory, unless its files are all up to date."""
        files, report = self.results.files(record), self.report
        report = report and not self.ANALYSIS.may_relate(record)
        wanted = [*exports.wanted_exports(record), *[record.page_file] * report]
        is_current = record.measured.state == state_of(self.results, record)
        if is_current and all(map(files.has, wanted)):
            self.results.save(record)
        else:
            refresh_case(self.results, record, report=report, scan=channels)

    def conclude(self, results: dict[str, Written], failures: Failures) -> Failures:
        """Record the failures, rebuild the tables and the index, and return later failures."""
        names = self.names | {case: result.name for case, result in results.items()}
        paths = Counter(scan.row.image for scan in self.inputs)
        succeeded, failed = [], []
        for scan in self.inputs:
            attempt = attempt_of(scan, self.folder, shares_path=paths[scan.row.image] > 1)
            if scan.row.case in names:
                succeeded.append(attempt)
            elif scan.row.place or archives.exists(scan.row.image):  # and not a mistyped path
                failed.append(attempt.model_copy(update={"cause": failures[scan.row.case]}))
        if not (succeeded or failed):
            return {}
        with self.results.exclusive():
            self.results.reload()
            self.results.note_outcomes(succeeded, failed)
        if written := sum(result.is_new for result in results.values()):
            exports.write_colour_tables(self.folder, self.model.classes, self.earlier_classes)
        already = f"; {len(results) - written} were there already" * (written < len(results))
        logger.info("Wrote %d masks to %s%s.", written, self.folder, already)
        asked = {s.row.case: names[s.row.case] for s in self.inputs if s.row.case in names}
        problems = conclude(self.results, list(asked.values()), report=self.report)
        later = {case: why for result in results.values() for case, why in result.failure.items()}
        return later | {case: problems[name] for case, name in asked.items() if name in problems}
