"""Segmenting many hearts, with their measures and a page for each."""

import logging
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from medisent.apps.cardiac import table
from medisent.apps.cardiac.body import body_of
from medisent.apps.cardiac.cohort import write_cohort
from medisent.apps.cardiac.heart import Measured
from medisent.apps.cardiac.papillary import CHOICES
from medisent.apps.cardiac.record import (
    Record,
    current_mask,
    digests_of,
    image_path,
    read_record,
    write_record,
)
from medisent.apps.cardiac.refresh import refresh
from medisent.apps.segmentation import exports
from medisent.apps.segmentation.writer import MaskWriter
from medisent.data.manifest import Row
from medisent.engine.ranks import ALONE, Ranks
from medisent.errors import ManifestError, MedisentError, MedisentWarning, SettingsError
from medisent.io.dicom.stack import Stack
from medisent.io.volume import Volume, save_volume
from medisent.tasks.batch import Failures
from medisent.tasks.inputs import Input, refuse_replacing

logger = logging.getLogger(__name__)

#: Reading, the network and the pages overlap by having so many scans in work at most.
MOST_AT_ONCE = 4


@dataclass
class CardiacWriter(MaskWriter):
    """Also writes `measures.csv`, the pages, and what it takes to correct a mask and measure again.

    A mask that someone has corrected is measured as it is, and never replaced.
    """

    PHASES = ("ed-es", "all")
    papillary: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.threads = torch.get_num_threads()
        if self.papillary not in (None, *CHOICES):
            raise SettingsError(f"--papillary must be blood or muscle, not {self.papillary!r}.")

    @property
    def at_once(self) -> int:
        """Scans that each have some of the cores keep them busier than one that has all."""
        return min(len(self.inputs), self.threads, MOST_AT_ONCE)

    def run(self, ranks: Ranks = ALONE) -> Failures:
        """Share the cores out between the scans that are in work."""
        torch.set_num_threads(self.threads // max(self.at_once, 1))
        try:
            return super().run(ranks)
        finally:
            torch.set_num_threads(self.threads)

    def check(self) -> None:
        """Refuse a `measures.csv` that is something else."""
        table.earlier_table(self.folder / table.FILE, overwrite=self.overwrite)

    def notices(self, mask: Volume) -> Sequence[str]:
        """Flags are listed at the end."""
        return super().notices(replace(mask, flags=()))

    def replaces(self, path: Path, case: str) -> bool:
        """With `overwrite`, a corrected mask still stays."""
        if not (self.overwrite and path.exists() and (record := read_record(self.folder, case))):
            return super().replaces(path, case)
        try:
            is_corrected = digests_of(current_mask(path, record)) != record.digests
        except MedisentError:
            is_corrected = True  # and reading it again will say what is wrong with it
        if is_corrected:
            logger.warning("%s was corrected, and is kept. To replace it, move it away.", path)
        return not is_corrected

    def stored_mask(self, path: Path, case: str, image: Volume, origin: str) -> Volume:
        """The record knows a mask's origin, also after an editor has rewritten its header."""
        if not (record := read_record(self.folder, case)) or record.origin != origin:
            return super().stored_mask(path, case, image, origin)
        return replace(current_mask(path, record), header=image.header, frame=image.frame)

    def describe(
        self, scan: Input, image: Volume, mask: Volume, origin: str, *, is_new: bool
    ) -> Measured:
        """Write the scan's record, copy and page, and return its measures."""
        row, earlier = scan.row, read_record(self.folder, scan.row.case)
        is_known = earlier is not None and earlier.origin == origin
        record = earlier if earlier and is_known and not is_new else Record.of(mask, origin)
        record.flags = record.flags if self.model.options.flags else None
        record.frame_ms, record.body = image.frame_ms, body_of(image, row.attributes, row.case)
        record.columns = _columns(row, image) | {"model": self.model.name}
        record.phases = _phases_by_hand(row) or (earlier.phases if earlier and is_known else None)
        record.papillary = self.papillary or (earlier or record).papillary
        refuse_replacing([copy := image_path(self.folder, row.case)], self.sources)
        write_record(self.folder, row.case, record)  # at once, so that it is the new mask's
        with ThreadPoolExecutor(1) as pool:
            copying = pool.submit(_write_copy, image, copy, renew=is_new)
            options = {"report": self.report, "overwrite": self.overwrite}
            heart = refresh(self.folder, row.case, mask, record, lambda: image, **options)
            write_record(self.folder, row.case, record)
            copying.result()
        if heart.is_corrected:
            logger.info("%s is measured as it was corrected.", row.case)
        return heart

    def export(self, path: Path, image: Volume, mask: Volume, heart: Measured) -> None:
        """Export ED and ES, and with DICOM-SEG the measures too."""
        frames, record = exports.all_frames(mask), read_record(self.folder, heart.row.case)
        assert record is not None
        if self.endings and mask.frames > 1 and self.phases == "ed-es":
            if heart.phases:
                frames = dict(zip(("ED", "ES"), heart.phases, strict=True))
            else:
                warnings.warn(
                    f"{path}: the left ventricle is missing from a frame or does not beat, so ED "
                    "and ES are unknown, and every phase is written. Look at the mask.",
                    MedisentWarning,
                    stacklevel=2,
                )
        for phase, frame in frames.items() if self.seg_nrrd else ():
            if not exports.export_path(path, phase, exports.SEG_NRRD).exists():
                record.in_slicer[phase] = frame, digests_of(mask.at(frame))[0]
                write_record(self.folder, heart.row.case, record)
        has_changed = heart.is_corrected or bool(record.phases)
        exports.write_exports(path, mask, image, self.endings, frames, renew=has_changed)
        if self.dicom_seg and heart.phases and isinstance(image.header, Stack):
            from medisent.apps.cardiac.structured_report import write_structured_report

            write_structured_report(
                exports.export_path(path, "", exports.REPORT), heart, image.header
            )

    def tabulate(self, descriptions: dict[str, Measured], failures: Failures) -> None:
        """Write the table and the cohort's page, and list the flags."""
        hearts = list(descriptions.values())
        hearts = table.with_pair_flags(hearts) if self.model.options.flags else hearts
        write_cohort(self.folder, hearts, failures, report=self.report)


def _columns(row: Row, image: Volume) -> dict[str, str]:
    """Return what the manifest and the DICOM headers give to a row of the table."""
    columns = row.attributes | {
        key: getattr(row, key) for key in ("subject", "domain", "modality", "phase", "split")
    }
    if isinstance(stack := image.header, Stack) and stack.scan:
        numbers = sorted({frames[0].series_number for frames in stack.frames})
        notes = [stack.scan.reason, *(remark[0].upper() + remark[1:] for remark in stack.remarks)]
        columns |= {"series": ",".join(map(str, numbers)), "series_notes": " ".join(notes).strip()}
    return {name: text for name, text in columns.items() if text}


def _phases_by_hand(row: Row) -> tuple[int, int] | None:
    cells = [row.attributes.get(name, "").removesuffix(".0") for name in ("ed_frame", "es_frame")]
    if not any(cells) or row.frame is not None:
        return None
    if not all(cell.isdecimal() for cell in cells) or cells[0] == cells[1]:
        raise ManifestError(f"{row.place}: `ed_frame` and `es_frame` need two frames, from 0.")
    return int(cells[0]), int(cells[1])


def _write_copy(image: Volume, path: Path, *, renew: bool) -> None:
    """DICOM is read as floats, but mostly holds whole numbers, which take half of the room."""
    if renew or not path.exists():
        with np.errstate(invalid="ignore"):
            whole = image.array.astype(np.int16)
        compact = replace(image, array=whole) if np.array_equal(whole, image.array) else image
        save_volume(compact, path, overwrite=True, copy=True)
