"""Reading another tool's masks, or our own, from a folder."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from medisent.data.loading import RowReader
from medisent.data.manifests.classes import (
    ClassValues,
    Naming,
    check_values,
    class_names,
    label_values,
    numbered_classes,
    parse_cell,
)
from medisent.data.manifests.datalist import classes_cell, read_json
from medisent.data.manifests.importers.nnunet import DESCRIPTION
from medisent.data.manifests.manifest import Row
from medisent.data.manifests.segment_names import from_names, match_names, named_segments
from medisent.errors import ImageError, MedisentWarning
from medisent.evaluation.predictions import Pair, compare
from medisent.inference.inputs import Input
from medisent.io import formats
from medisent.io.geometry import onto_grid
from medisent.io.labels import read_label
from medisent.io.volume import Volume, voxel_digest
from medisent.results.case import load_case
from medisent.results.folder import ResultsFolder
from medisent.results.record import Record


def _described_classes(folder: Path, rows: Sequence[Row]) -> str:
    """Return the classes of a folder's `dataset.json`, if it uses any of the manifest's names."""
    if not (path := folder / DESCRIPTION).is_file():
        return ""
    cell = classes_cell(read_json(path), path)
    is_shared = any(
        name in row.classes for name in class_names(parse_cell(cell)[0]) for row in rows
    )
    return cell if is_shared else ""


def names_its_classes(folder: Path, rows: Sequence[Row]) -> bool:
    """Return whether a `dataset.json`, or a results folder's records, name the masks' classes."""
    return bool(_described_classes(folder, rows) or ResultsFolder(folder).records)


class MaskFolder:
    """Masks named after their cases, or after their images.

    What a mask's values mean comes from the names in its own file; else from `classes`; else from
    the `dataset.json` that nnU-Net leaves beside its masks; and else from the mask's row of the
    manifest. In a results folder, a scan's own case counts, as corrected.
    """

    def __init__(self, folder: Path, classes: str | None, rows: list[Row]) -> None:
        if not folder.is_dir():
            raise ImageError(f"{folder}: no such folder. Give the folder that holds the masks.")
        self.results = ResultsFolder(folder)
        self.folder = folder
        self.classes, self.naming = parse_cell(classes or _described_classes(folder, rows))
        suffixes = formats.VOLUME_SUFFIX, formats.DICOM_SUFFIX, formats.PICTURE_SUFFIX
        files = [f for f in formats.list_files(folder) if any(s.search(f.name) for s in suffixes)]
        if not files:
            raise ImageError(f"{folder} holds no masks. It needs files named <case>.nii.gz.")
        self.files: dict[str, list[Path]] = defaultdict(list)
        for file in files:
            self.files[formats.stem(file).casefold()].append(file)
        for name, alike in list(self.files.items()):  # `a.seg.nrrd` counts unless `a.nii` is there
            self.files.setdefault(name.removesuffix(".seg").removesuffix(".rtstruct"), alike)
        self.images: dict[str, set[Path]] = defaultdict(set)
        for row in rows:
            self.images[formats.stem(row.image).casefold()].add(row.image)
        used = {file: named_segments(file) for row in rows for file in self._candidates(row)[0]}
        if self.classes:
            matches = match_names(used, self.classes, self.naming)
            self.named = {file: (self.classes, naming) for file, naming in matches.items()}
        else:
            self.named = from_names({f: found for f, found in used.items() if found}, whole=True)

    def _candidates(self, row: Row) -> tuple[list[Path], bool]:
        """Return the files that may be a row's mask, and whether they are named after its image."""
        files, stem = self.files.get(row.case.casefold(), []), formats.stem(row.image).casefold()
        by_image = not files and len(self.images[stem]) == 1
        return self.files.get(stem, []) if by_image else files, by_image

    def _record(self, row: Row, whole: Volume) -> Record | None:
        """Return a scan's record in a results folder, where its case may have a longer name."""
        if not self.results.records:
            return None
        for scan in (whole, *([] if row.frame is None else [whole.at(row.frame)])):
            for record in self.results.cases_of(voxel_digest(scan), scan):
                return record
        named = self.results.records.get(row.case)
        if named and named.scan:
            message = (
                f"The mask {named.name} was made from a different scan than the manifest's image "
                "of that case. Check that both show the same subject."
            )
            warnings.warn(message, MedisentWarning, stacklevel=1)
        return named if named and named.prediction else None

    def _current(self, record: Record, row: Row, whole: Volume) -> tuple[Volume, ClassValues]:
        """Return a case's mask with its corrections, whichever file they were saved in."""
        case = load_case(self.results, record)
        mask = case.mask.at(row.frame or 0)
        source = self.folder / record.mask_file
        array = onto_grid(mask.array, mask.affine, whole.array.shape, whole.affine, source=source)
        mask = replace(mask, array=array, affine=whole.affine, classes={})
        if case.prediction and not case.corrected:
            made = case.prediction
            mask = replace(mask, flags=tuple(made.flags or ()), checks=made.checks)
        return mask, {name: (value,) for name, value in record.classes.items()}

    def read(self, row: Row, whole: Volume) -> tuple[Volume, ClassValues]:
        """Return a row's 3D mask and its classes, given the row's image with all its frames."""
        if not self.classes and (record := self._record(row, whole)):
            return self._current(record, row, whole)
        files, by_image = self._candidates(row)
        if len(files) != 1:
            raise ImageError(
                f"{self.folder} holds {len(files)} masks named {row.case}.nii.gz. It needs one."
            )
        named, naming = self.named.get(files[0], ({}, Naming()))
        if naming.fault:
            raise ImageError(naming.fault.replace("`classes`", "--classes"))
        mask = read_label(files[0], like=whole, values=naming.values)
        if mask.frames > 1:
            mask = mask.at(row.frame or 0)
        elif whole.frames > 1 and mask.frame != row.frame and (by_image or mask.frame is not None):
            raise ImageError(f"{files[0]} is not known to be frame {row.frame}. Give a 4D mask.")
        values = label_values(mask.array)
        ours: ClassValues = {
            name: (value,) for name, value in mask.classes.items() if name == f"class_{value}"
        }
        if not (named or ours or row.naming.is_numbered or len(row.classes) == 1):
            raise ImageError(
                f"{files[0]} names no classes. Say what its values mean with --classes."
            )
        classes = named or ours or row.classes or numbered_classes(values)
        check_values(values, classes, files[0], given_in="--classes")
        return replace(mask, classes={}), classes

    def predict(self, scan: Input, reader: RowReader) -> Pair:
        """Return a scan with its label and its mask from this folder."""
        channels, label = scan.read(reader), reader.label(scan.row)
        return compare(scan.row, channels, label, *self.read(scan.row, reader.whole(scan.row)))
