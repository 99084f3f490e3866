"""The scans of a batch, from manifests, files and folders, each with a name of its own."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from medisent.data.loading import RowReader
from medisent.data.manifests.manifest import Row, is_manifest, read_manifest
from medisent.data.manifests.modalities import pair_rows
from medisent.data.manifests.selection import rows_of_split, stack_channels
from medisent.errors import ImageError, ManifestError, OutputError, suggest
from medisent.inference.channel_files import Joined, join_channels, single_channels
from medisent.io import archives, formats
from medisent.io.discovery import Found, find_scans
from medisent.io.names import unique_names
from medisent.io.objects import as_channels
from medisent.io.read import COLOUR_NAMES, read_volume
from medisent.io.series import Series
from medisent.io.volume import Volume


class Input(NamedTuple):
    """One scan of a batch: its manifest row, and any headers read while searching its folder.

    Attributes:
        moving: In a pair to register, the scan to deform. `row` is then the fixed one.
        channels: How many channels the one file of `found` must hold, if several.
    """

    row: Row
    found: Found | None = None
    moving: Row | None = None
    channels: int = 1

    @property
    def is_labelled(self) -> bool:
        """Whether the scan has all the labels that scoring needs."""
        return all(row.label for row in (self.row, self.moving) if row)

    @property
    def problem(self) -> str:
        """Why the scan cannot be used, if that is known before reading it."""
        return self.found.problem if self.found else ""

    def read(self, reader: RowReader) -> list[Volume]:
        """Return the scan's channels."""
        if self.found and (self.found.scan or self.found.problem):
            return [replace(self.found.read(), modality=self.row.modality)]
        if (
            self.channels > 1
            and self.row.image.is_file()
            and formats.sniff(self.row.image) != "dicom"
        ):
            return as_channels(read_volume(self.row.image, series="frames"), self.channels)
        return reader.channels(self.row)


def inputs_of_rows(
    rows: Sequence[Row], channels: Sequence[str] | None, split: str | None, *, loose: bool = False
) -> list[Input]:
    """Return the scans of a manifest's split, with their channels joined."""
    stacked, incomplete = stack_channels(rows_of_split(rows, split), channels, loose=loose)
    return [
        *map(Input, stacked),
        *(Input(row, Found(row.case, row.image, problem=cause)) for row, cause in incomplete),
    ]


def inputs_of_pairs(rows: Sequence[Row], moving: str, fixed: str, split: str | None) -> list[Input]:
    """Return the pairs of a manifest's split, each named after its moving case."""
    if not (pairs := pair_rows(rows_of_split(rows, split), moving, fixed)):
        raise ManifestError(
            f"No subject of this split has both a {moving} and a {fixed} row in one phase. Check "
            "the `subject`, `modality` and `phase` columns, or choose another split."
        )
    return [Input(replace(other, case=row.case), moving=row) for row, other in pairs]


def of_modality(inputs: Sequence[Input], modality: str | None) -> list[Input]:
    """Return the scans of a modality, if one is given. A scan with no modality counts as that."""
    if not modality:
        return list(inputs)
    name = str(modality).strip().lower()
    inputs = [  # a scan of loose channels stands for each of them alone
        scan._replace(row=replace(row, extra=(), slots=scan.row.slots)) if scan.row.slots else scan
        for scan in inputs
        for row in (scan.row, *(scan.row.extra if scan.row.slots else ()))
    ]
    if not (chosen := [scan for scan in inputs if scan.row.modality in ("", name)]):
        present = {scan.row.modality for scan in inputs}
        raise ManifestError(
            f"No scan's `modality` is {name!r}. {suggest(name, present)} Choose with --modality."
        )
    return [scan._replace(row=replace(scan.row, modality=name)) for scan in chosen]


def files_of(inputs: Sequence[Input], *more: Path | None) -> set[Path]:
    """Return where the scans' channels and labels are, and the further files."""
    rows = [row for scan in inputs for row in (scan.row, *scan.row.extra)]
    files = [path for row in rows for path in (row.image, row.label)]
    return {path.resolve() for path in (*files, *more) if path}


def refuse_replacing(outputs: Sequence[Path], sources: set[Path]) -> None:
    """Raise if an output is one of the `files_of` the inputs."""
    for path in outputs:
        if path.resolve() in sources:
            raise OutputError(f"{path} is one of the inputs. Choose another output folder.")


def find_inputs(
    paths: Sequence[Path],
    channels: Sequence[str] | None,
    *,
    series: Series = None,
    split: str | None = None,
    dataset_dir: Path | None = None,
    output_dir: Path | None = None,
    loose: bool = False,
) -> list[Input]:
    """Return the scans that files, folders and manifests stand for."""
    paths = list({path.expanduser().absolute(): path.expanduser() for path in paths}.values())
    manifests = list(filter(is_manifest, paths))
    rows = read_manifest(manifests, dataset_dir) if manifests else []
    listed = inputs_of_rows(rows, channels, split, loose=loose) if rows else []
    found = [entry for p in paths if p not in manifests for entry in _find(p, series, output_dir)]
    if channels and len(channels) > 1:
        scans = join_channels(found, channels, loose=loose)
    else:
        scans = single_channels(found, channels)
    taken = [scan.row.case for scan in listed]
    names = unique_names([(entry.name, entry.path) for entry, _ in scans], taken=taken)
    row = Row("", "", Path(), series=None if series is None or callable(series) else str(series))
    for name, scan in zip(names, scans, strict=True):
        whole = replace(row, subject=name, case=name, image=scan.found.path)
        listed.append(_input_of(scan, whole, channels or [], loose=loose))
    return listed


def _input_of(scan: Joined, whole: Row, channels: Sequence[str], *, loose: bool) -> Input:
    """Give a scan a row for each of its files, or for each colour that the model takes."""
    rows = [replace(whole, image=path, modality=name) for name, path in scan.files.items()]
    if not rows and channels and set(channels) <= set(COLOUR_NAMES):
        rows = [replace(whole, series=name, modality=name) for name in channels]
    if not rows:
        return Input(whole, scan.found, channels=1 if loose else len(channels) or 1)
    slots = tuple(channels) if loose else ()
    return Input(replace(rows[0], extra=tuple(rows[1:]), slots=slots), scan.found)


def _find(path: Path, series: Series, output_dir: Path | None) -> list[Found]:
    itself = Found(formats.stem(path), path := formats.as_meant(path))
    empty = f"{path}: no scan was found in this folder. It needs {formats.READABLE} files."
    try:
        if not archives.is_folder(path):
            return [itself]
        return find_scans(path, series=series, skip=output_dir) or [itself._replace(problem=empty)]
    except ImageError as error:
        return [itself._replace(problem=str(error))]


def thinned(inputs: Sequence[Input], most: int) -> list[Input]:
    """Return at most `most` of the inputs, evenly spread."""
    return list(inputs[:: -(-len(inputs) // most) or 1])
