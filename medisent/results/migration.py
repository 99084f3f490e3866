"""Results folders of release 0.2.0, converted to records. No other module knows their format.

That release kept a record only of hearts. Of other masks it kept a note in the header, which
editors drop, and rows in `volumes.csv`.
"""

import glob
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from medisent.errors import MedisentError
from medisent.io.labels import read_label
from medisent.io.nifti import read_note
from medisent.io.read import read_volume
from medisent.io.volume import PICTURE, Doubt, Volume, frame_digests, voxel_digest
from medisent.progress import track
from medisent.reports.page import is_page
from medisent.results import exports
from medisent.results.files import CaseFiles
from medisent.results.layouts import CASE_ID, VOLUMES
from medisent.results.record import (
    AS_MEASURED,
    Cells,
    Measurement,
    Prediction,
    Record,
    WrittenFile,
)
from medisent.results.sheet import CaseFinder, is_respelt, number_in, read_sheet
from medisent.results.tables import take_user_cells

#: The columns that `volumes.csv` had.
VOLUME_COLUMNS = VOLUMES.columns[: VOLUMES.columns.index("model") + 1]
MEASURES, UNCERTAINTY_PAGE = "measures.csv", "uncertainty.html"
#: The texts of a heart's row that were medisent's, and not the manifest's.
OWN_COLUMNS = "model", "series", "series_notes"
BESIDE_A_MASK = "probabilities", "uncertainty", "translated", "healthy", "lesion", "difference"
#: In a gzip header, the system that Python's `gzip` names. medisent packs with zlib, nibabel not.
UNKNOWN_SYSTEM = b"\xff"
Rows = list[dict[str, str]]


class CardiacRecord(BaseModel):
    """A heart's record. An empty `origin` means that `measure` was given another program's mask."""

    origin: str = ""
    classes: dict[str, int]
    shape: tuple[int, ...]
    affine: list[list[float]]
    digests: list[str]
    frame_ms: float | None = None
    columns: dict[str, str] = {}
    body: dict[str, float] = {}
    flags: list[str] | None = []
    checks: dict[str, float] = {}
    doubts: list[Doubt] = []
    in_slicer: dict[str, tuple[int, str]] = {}
    phases: tuple[int, int] | None = None
    papillary: str = "blood"


def convert(
    folder: Path, hearts: Mapping[str, CardiacRecord], current: Collection[str]
) -> list[Record]:
    """Return new records for a folder's cases of the earlier format, beside the `current` ones."""
    unlisted = {p.name.removesuffix(".nii.gz") for p in folder.glob("[!.]*.nii.gz")}
    unlisted -= {f"{name}_{kind}" for name in (*unlisted, *current) for kind in BESIDE_A_MASK}
    unlisted -= {*hearts, *current}
    records = _hearts(folder, hearts) if hearts else []
    if unlisted:
        sheet = read_sheet(folder / VOLUMES.file)
        if not current or (sheet.rows and CASE_ID not in sheet.headings):
            records += (masks := _masks(folder, unlisted, sheet.rows))
            ours = () if CASE_ID in sheet.headings else VOLUME_COLUMNS
            take_user_cells(sheet, VOLUMES, {record.name: record for record in masks}, ours)
    return records


def remove_replaced_pages(folder: Path) -> None:
    """Remove the page of uncertainty, which each case's own page has replaced."""
    if is_page(path := folder / UNCERTAINTY_PAGE):
        path.unlink()


def _rows_by_case(rows: Rows, names: Collection[str]) -> dict[str, Rows]:
    finder, found = CaseFinder(names), defaultdict(list)
    for row in rows:
        found[finder.find(row.get("case", "")) or ""].append(row)
    return found


def _hearts(folder: Path, hearts: Mapping[str, CardiacRecord]) -> list[Record]:
    rows = _rows_by_case(read_sheet(folder / MEASURES).rows, hearts)
    return [
        _heart(folder, name, hearts[name], rows[name])
        for name in track(hearts, "Opening an earlier release's results")
    ]


def _heart(folder: Path, name: str, old: CardiacRecord, rows: Rows) -> Record:
    grid = Volume(
        np.broadcast_to(np.uint8(0), old.shape), np.array(old.affine), classes=old.classes
    )
    attributes = {"subject": name} | {k: t for k, t in old.columns.items() if k not in OWN_COLUMNS}
    details = old.model_dump(mode="json", include={"frame_ms", "body", "phases", "papillary"})
    details |= {key: old.columns.get(key, "") for key in OWN_COLUMNS[1:]}
    record = Record.of(name, grid, app="cardiac", details=details)
    record.attributes = record.listed_attributes = attributes
    files = CaseFiles(folder, record)
    if is_page(folder / record.page_file):
        files.adopt(record.page_file)
    if not old.origin:
        return _as_it_was_measured(record, rows)
    fields = old.model_dump(include={"origin", "digests", "flags", "checks", "doubts"})
    record.prediction = Prediction(model=old.columns.get("model", ""), **fields)
    with suppress(MedisentError):
        record.scan = [voxel_digest(read_volume(folder / record.image_file()))]
        files.adopt(record.image_file())
    mask = _mask_in(folder / record.mask_file, record)
    if mask and frame_digests(mask) == old.digests:
        files.adopt(record.mask_file)
    _adopt_beside(files, mask, old.in_slicer, rows)
    return record


def _as_it_was_measured(record: Record, rows: Rows) -> Record:
    """The record of another program's mask lacks that mask's path, so its row stays as it is."""
    record.mask = ""
    cells: Cells = {}
    for column, text in rows[-1].items() if rows else ():
        cells[column] = text if number_in(text) is None else text.replace(",", ".")
    record.measured = Measurement(
        flags=list(filter(None, str(cells.get("flags", "")).split(" | "))),
        rows={MEASURES: [cells] * bool(rows)},
    )
    return record


def _masks(folder: Path, names: Collection[str], rows: Rows) -> list[Record]:
    by_case = _rows_by_case(rows, names)
    notes = {name: read_note(folder / f"{name}.nii.gz") for name in sorted(names)}
    numberings = [note["classes"] for note in notes.values() if "classes" in note]
    with suppress(OSError):
        table = (folder / "colours_slicer.ctbl").read_text("utf-8", "replace")
        entries = re.findall(r"^([1-9]\d*) (\S+)", table, re.MULTILINE)
        numberings.append({name: int(value) for value, name in entries})
    ours = [
        name
        for name, note in notes.items()
        if "origin" in note or any(row.get("model") and row.get("class") for row in by_case[name])
    ]
    return [
        _mask(folder, name, notes[name], by_case[name], numberings)
        for name in track(ours, "Opening an earlier release's results")
    ]


def _mask(
    folder: Path, name: str, note: dict[str, Any], rows: Rows, numberings: list[dict[str, int]]
) -> Record:
    stored, first = read_volume(path := folder / f"{name}.nii.gz"), rows[-1] if rows else {}
    listed = list(dict.fromkeys(row["class"] for row in rows if row.get("class")))
    fitting = (classes for classes in numberings if set(classes) == set(listed))
    classes = note.get("classes") or next(fitting, {c: n for n, c in enumerate(listed, 1)})
    frame = number_in(first.get("frame", "")) if stored.frames == 1 else None
    is_picture = bool(rows) and not any(row.get("volume_ml") for row in rows)
    grid = replace(stored, classes=classes, header=PICTURE * is_picture or None)
    record = Record.of(name, replace(grid, frame=None if frame is None else int(frame)))
    record.case_id = first.get(CASE_ID) or record.case_id
    subject = first.get("subject") or name
    record.attributes = {"subject": name if is_respelt(subject, name) else subject}
    record.listed_attributes = record.attributes
    files, mask = CaseFiles(folder, record), _mask_in(path, record)
    with path.open("rb") as stream:
        is_as_written = "origin" in note and stream.read(10)[9:] != UNKNOWN_SYSTEM
    is_untouched = mask is not None and is_as_written and _has_counts(mask, rows)
    record.prediction = Prediction(
        model=first.get("model", ""),
        origin=note.get("origin", ""),
        digests=frame_digests(mask) if mask and is_untouched else [""] * stored.frames,
        flags=note.get("flags", []),
        checks={k: v for k, v in note.get("checks", {}).items() if np.isfinite(v)},
    )
    if is_untouched:
        files.adopt(record.mask_file)
    _adopt_beside(files, mask, {}, rows)
    return record


def _mask_in(path: Path, record: Record, *, by_names: bool = False) -> Volume | None:
    """Return a file's mask, or None for a file that `measure` will refuse with the reason."""
    with suppress(MedisentError):
        mask = read_label(path, like=record.grid, values=record.classes if by_names else None)
        return replace(mask, classes=record.classes)
    return None


def _has_counts(mask: Volume, rows: Rows, frame: int | None = None) -> bool:
    """Return whether a mask, or one frame of it, has the voxel counts listed in `volumes.csv`."""
    for row in rows:
        index, count = int(number_in(row.get("frame", "")) or 0), number_in(row.get("voxels", ""))
        if count is None or row.get("class") not in mask.classes or frame not in (None, index):
            continue
        array = mask.at(min(index, mask.frames - 1)).array
        if np.count_nonzero(array == mask.classes[row["class"]]) != count:
            return False
    return True


def _adopt_beside(
    files: CaseFiles, mask: Volume | None, in_slicer: Mapping[str, tuple[int, str]], rows: Rows
) -> None:
    """List a case's maps and exports. An export that shows no known mask is a person's work."""
    folder, record = files
    assert record.prediction is not None
    for kind in BESIDE_A_MASK:
        name = f"{record.name}_{kind}.nii.gz"
        with suppress(MedisentError):
            if "map" in read_note(folder / name) or read_volume(folder / name).synthetic:
                files.adopt(name)
    known = [record.prediction.digests, *([frame_digests(mask)] if mask else [])]
    endings = "|".join(map(re.escape, (*exports.ENDINGS, exports.REPORT)))
    pattern = re.compile(rf"{re.escape(record.name)}(?:\.(ED|ES|frame(\d+)))?\.({endings})")
    for path in sorted(folder.glob(f"{glob.escape(record.name)}.*")):
        if not (match := pattern.fullmatch(path.name)):
            continue
        phase, number, ending = match.groups("")
        if ending == exports.REPORT:
            files.adopt(path.name, shows=AS_MEASURED * (record.mask_file in record.files))
            continue
        choices = record.exports.setdefault(ending, [])
        choice = exports.NAMED_PHASES if phase and not number else exports.ALL_PHASES
        choices += [choice] * (choice not in choices)
        held = _mask_in(path, record, by_names=ending != exports.PNG)
        shows = frame_digests(held)[0] if held else ""
        frame, base = int(number or 0), ""
        if ending == exports.SEG_NRRD and phase in in_slicer:
            frame, base = in_slicer[phase]
        elif choice == exports.NAMED_PHASES:
            frame = next((digests.index(shows) for digests in known if shows in digests), 0)
        is_ours = shows == base or (any(digests[frame] == shows for digests in known) and not base)
        if ending in exports.OF_DICOM:
            is_ours = b"medisent (research only)" in path.read_bytes()
        elif held and not any(known[0]) and rows:  # the model's mask had those counts
            is_ours = is_ours or _has_counts(held, rows, frame if number else None)
        if is_ours:
            is_current = ending not in exports.OF_DICOM or known[0][frame] == shows
            files.adopt(path.name, frame=frame, shows=shows * is_current)
        else:
            record.files[path.name] = WrittenFile(
                sha256="", frame=frame, shows=base or known[0][frame]
            )
        for part in folder.glob(
            f"{glob.escape(path.name.removesuffix(exports.SEG))}{exports.BY_SERIES}/*"
        ):
            files.adopt(part.relative_to(folder).as_posix())
