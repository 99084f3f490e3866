"""The files for viewers and editors that go beside a mask."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from medisent.data.manifests.classes import label_values
from medisent.errors import ImageError
from medisent.io.atomic import write_text
from medisent.io.colours import colour_tables
from medisent.io.labels import read_label, segments_of
from medisent.io.segments import Segment
from medisent.io.volume import Volume, frame_digests
from medisent.results.files import CaseFiles
from medisent.results.record import Record
from medisent.results.stale_saves import with_version

SEG, RTSTRUCT, SEG_NRRD, PNG = ENDINGS = "seg.dcm", "rtstruct.dcm", "seg.nrrd", "seg.png"
#: The formats that refer to the scan's DICOM images.
OF_DICOM = SEG, RTSTRUCT
#: The folder of the DICOM-SEG files for single series.
BY_SERIES = "seg-by-series"
#: A DICOM structured report.
REPORT = "sr.dcm"
#: The choices of `--phases`.
NAMED_PHASES, ALL_PHASES = "ed-es", "all"


class Export(NamedTuple):
    """One frame of a mask in one format. `phase` names the frame in the file's name."""

    phase: str
    frame: int
    ending: str

    def file(self, case: str, ending: str | None = None) -> str:
        """Return `<case>.<phase>.<ending>`."""
        return ".".join(filter(None, (case, self.phase, ending or self.ending)))


def wanted_exports(record: Record) -> dict[str, Export]:
    """Return the exports that a case is to have, by their files. Unknown phases mean all frames."""
    count = record.grid.frames
    every = {f"frame{frame:02d}" * (count > 1): frame for frame in range(count)}
    frames = {ALL_PHASES: every, NAMED_PHASES: record.measured.phases or every}
    exports = (
        Export(phase, frame, ending)
        for ending, choices in record.exports.items()
        for choice in choices
        for phase, frame in frames[choice].items()
    )
    return {export.file(record.name): export for export in exports}


def renew_exports(
    files: CaseFiles, mask: Volume, dicom_scan: Callable[[], Volume | None], *, is_heart: bool
) -> list[str]:
    """Remove stale exports, and write missing exports.

    Args:
        files: The case's.
        mask: As it is now.
        dicom_scan: Gives the scan as it was read from DICOM, if those files are still there.
        is_heart: Whether `lv` and `rv` are the ventricles of a heart.

    Returns:
        The DICOM files that could not be written without the scan.
    """
    record, wanted, lacking = files.record, wanted_exports(files.record), []
    digests = frame_digests(mask) if wanted else []
    for name, file in list(record.files.items()):
        if file.frame is not None and (
            name not in wanted or (file.frame, file.shows) != (n := wanted[name].frame, digests[n])
        ):
            if name in wanted and files.has(name) and not files.is_persons(name):
                with suppress(ImageError):  # a DICOM file cannot be read without its scan
                    old, new = read_export(files.folder / name, record), mask.at(wanted[name].frame)
                    earlier = record.replaced.get(name, [])
                    record.replaced[name] = with_version(earlier, file, old.array, new.array)
            remove_export(files, name)
    for name, export in wanted.items():
        if files.has(name) or ((files.folder / name).exists() and export.ending == SEG_NRRD):
            continue
        shown = mask.at(export.frame)
        if export.ending in OF_DICOM:
            if (scan := dicom_scan()) is None:
                lacking.append(name)
                continue
            shown = replace(shown, affine=scan.affine, header=scan.header)
        assert record.prediction is not None
        is_predicted = digests[export.frame] == record.prediction.digests[export.frame]
        about: dict[str, Any] = {
            "algorithm": "AUTOMATIC" if is_predicted else "SEMIAUTOMATIC",
            "is_heart": is_heart,
        }
        with files.writing(name, frame=export.frame, shows=digests[export.frame]) as path:
            _write(shown, path, export, about)
        if export.ending == SEG:
            from medisent.io.dicom.seg_write import series_segs

            for part, write in series_segs(shown, description=export.phase, **about).items():
                with files.writing(f"{export.file(record.name, BY_SERIES)}/{part}") as path:
                    write(path)
    return lacking


def read_export(path: Path, record: Record) -> Volume:
    """Read a case's mask or one of its exports, and refuse a class that the case lacks."""
    is_named = path.name.lower().endswith(ENDINGS) and not path.name.lower().endswith(PNG)
    if is_named:
        known = {Segment(name).key for name in record.classes}
        if unknown := [segment.name for segment in segments_of(path) if segment.key not in known]:
            raise ImageError(
                f"{path}: has the segment {unknown[0]!r}, which is none of the classes "
                f"{', '.join(record.classes)}. Rename it to one of those, or remove it."
            )
    stored = read_label(path, like=record.grid, values=record.classes if is_named else None)
    if strays := set(label_values(stored.array)) - set(record.classes.values()):
        raise ImageError(
            f"{path}: has the value {min(strays)}, which is none of {record.classes}. Paint it "
            "over with one of those values."
        )
    array = stored.array.astype(np.min_scalar_type(max(record.classes.values())), copy=False)
    return replace(record.grid, array=array, classes=record.classes)


def remove_export(files: CaseFiles, name: str) -> None:
    """Remove an export. For a DICOM-SEG, also remove the SEGs written for each source series."""
    folder = f"{name.removesuffix(SEG)}{BY_SERIES}/"
    for listed in [name, *(other for other in files.record.files if other.startswith(folder))]:
        files.remove(listed)


def _write(mask: Volume, path: Path, export: Export, about: Mapping[str, Any]) -> None:
    """Write an export, importing its format's library only now, since each is slow to import."""
    if export.ending == SEG:
        from medisent.io.dicom.seg_write import write_seg

        write_seg(mask, path, description=export.phase, overwrite=True, **about)
    elif export.ending == RTSTRUCT:
        from medisent.io.dicom.rtstruct_write import write_rtstruct

        write_rtstruct(mask, path, description=export.phase, algorithm=about["algorithm"])
    elif export.ending == SEG_NRRD:
        from medisent.io.slicer import write_seg_nrrd

        write_seg_nrrd(mask, path)
    else:
        from medisent.io.pictures import write_mask

        write_mask(path, mask)


def write_colour_tables(
    folder: Path, classes: Mapping[str, int], earlier: Iterable[Mapping[str, int]]
) -> None:
    """Write the editors' colour tables. One with a user's own colours stays.

    Args:
        folder: The results folder.
        classes: Of the newest masks.
        earlier: The classes that the tables may have been written for before.
    """
    ours = {text for of_case in earlier for text in colour_tables(of_case).values()}
    for name, text in colour_tables(classes).items():
        if not (path := folder / name).exists() or path.read_text("utf-8", "replace") in ours:
            write_text(path, text)
