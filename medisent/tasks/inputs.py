"""The scans of a batch, from manifests, files and folders, each with a name of its own."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from medisent.data.loading import RowReader
from medisent.data.manifest import Row, read_manifest
from medisent.data.selection import rows_of_split, stack_channels
from medisent.errors import ImageError
from medisent.io import formats
from medisent.io.discovery import Found, find_scans
from medisent.io.names import unique_names
from medisent.io.volume import Volume

if TYPE_CHECKING:
    from medisent.io.dicom.scans import Scan
    from medisent.tasks.segmenter import Segmenter

MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".json")


class Input(NamedTuple):
    """One scan. `scan` holds DICOM headers that were read already; `problem`, a known fault."""

    row: Row
    scan: "Scan | None" = None
    problem: str = ""

    def read(self, reader: RowReader) -> list[Volume]:
        """Return the scan's channels."""
        if self.problem:
            raise ImageError(self.problem)
        if self.scan is None:
            return reader.channels(self.row)
        from medisent.io.dicom.read import load_scan

        return [load_scan(self.scan, self.row.image)]


def inputs_of_rows(
    rows: Sequence[Row], channels: Sequence[str] | None, split: str | None
) -> list[Input]:
    """Return the scans of a manifest's split, with their channels joined."""
    stacked, incomplete = stack_channels(rows_of_split(rows, split), channels)
    return [*map(Input, stacked), *(Input(row, problem=cause) for row, cause in incomplete)]


def find_inputs(
    paths: Sequence[Path],
    segmenter: "Segmenter",
    *,
    series: str | int | None = None,
    split: str | None = None,
    output_dir: Path | None = None,
) -> list[Input]:
    """Return the scans that files, folders and manifests stand for."""
    paths = list({path.expanduser().absolute(): path.expanduser() for path in paths}.values())
    manifests = [p for p in paths if p.suffix.lower() in MANIFEST_SUFFIXES and not p.is_dir()]
    listed = inputs_of_rows(read_manifest(manifests), segmenter.channels, split) if manifests else []
    found = [own for p in paths if p not in manifests for own in _find(p, series, output_dir)]
    taken = [own.row.case for own in listed]
    names = unique_names([(own.name, own.path) for own in found], taken=taken)
    row = Row("", "", Path(), series=None if series is None else str(series))
    return listed + [
        Input(replace(row, subject=name, case=name, image=own.path), own.scan, own.problem)
        for name, own in zip(names, found, strict=True)
    ]


def _find(path: Path, series: str | int | None, output_dir: Path | None) -> list[Found]:
    itself = Found(formats.stem(path), path)
    if not path.is_dir():
        return [itself]
    empty = f"{path}: no scan was found in this folder. It needs NIfTI, NRRD, MHA or DICOM files."
    try:
        return find_scans(path, series=series, skip=output_dir) or [itself._replace(problem=empty)]
    except ImageError as error:
        return [itself._replace(problem=str(error))]
