"""A case read back from its folder: its current mask, and its scan."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from medisent.errors import ImageError, MedisentError
from medisent.io import formats
from medisent.io.read import read_volume
from medisent.io.volume import Volume, save_volume, voxel_digest
from medisent.results.corrections import current_mask, editable_files
from medisent.results.files import CaseFiles, file_sha256
from medisent.results.folder import ResultsFolder
from medisent.results.other_masks import read_other_mask
from medisent.results.record import Prediction, Record, digest

#: What a model can write beside a mask, as `<case>_<name>.nii.gz`.
PROBABILITIES, UNCERTAINTY = MAPS = "probabilities", "uncertainty"


def map_file(record: Record, name: str) -> str:
    """Return the file of one of a case's `MAPS`, or of a synthetic scan."""
    return f"{record.name}_{name}.nii.gz"


@dataclass
class Case:
    """A case's record, together with its current mask and its scan.

    Attributes:
        record: In the folder that lists the case.
        home: The files that hold the voxels. They are another folder's after `measure -o`.
        mask: As it is now.
        corrected: For each frame that a person has changed, the file that holds the frame.
        given: The scan's channels, if they were just read for the model.
    """

    record: Record
    home: CaseFiles
    mask: Volume
    corrected: dict[int, str]
    given: Sequence[Volume] = ()

    @property
    def prediction(self) -> Prediction | None:
        """The record of the model's own mask; None for another program's mask."""
        return self.home.record.prediction

    @cached_property
    def channels(self) -> Sequence[Volume]:
        """The scan, from its copy or else its source. Empty if neither holds it any longer."""
        record = self.home.record
        if self.given or not record.scan:
            return self.given
        with suppress(MedisentError):
            paths = (self.home.folder / record.image_file(n) for n in range(len(record.scan)))
            if list(map(voxel_digest, copies := list(map(read_volume, paths)))) == record.scan:
                return [replace(copy, header=record.grid.header or copy.header) for copy in copies]
        return self.original

    @cached_property
    def original(self) -> Sequence[Volume]:
        """The scan as its source gives it. Empty if the source has moved or changed."""
        record, found = self.home.record, []
        if self.given or not all(source.path for source in record.sources):
            return self.given
        with suppress(MedisentError):
            for source in record.sources:
                whole = read_volume(self.home.folder.resolve() / source.path, series=source.series)
                found.append(whole if source.frame is None else whole.at(source.frame))
        is_same = found and list(map(voxel_digest, found)) == record.scan
        return found if is_same and record.lies_on(found[0]) else []

    def dicom_scan(self) -> Volume | None:
        """Return the first channel with its DICOM headers, if the source still holds it."""
        return next((scan for scan in self.original[:1] if is_dicom(scan)), None)

    def uncertainty(self) -> np.ndarray | None:
        """Return the model's uncertainty, if `--probabilities` wrote it."""
        name = map_file(self.home.record, UNCERTAINTY)
        if not self.home.has(name) or self.home.is_persons(name):
            return None
        return read_volume(self.home.folder / name).array


def is_dicom(scan: Volume) -> bool:
    """Return whether a volume was read from DICOM images. It avoids importing pydicom."""
    return hasattr(scan.header, "frames")


def home_of(results: ResultsFolder, record: Record) -> tuple[ResultsFolder, Record]:
    """Return the folder and the record of the model's mask that a record measures, if any does."""
    if record.mask and (path := results.path.resolve() / record.mask).exists():
        other = results.other(path.parent)
        if (theirs := other.records.get(formats.stem(path))) and theirs.prediction:
            return other, theirs
    return results, record


def state_of(results: ResultsFolder, record: Record) -> str:
    """Return a hash of all that a case's numbers and page depend on, without decoding a voxel."""
    home, owner = home_of(results, record)
    names = editable_files(home.files(owner)) if owner.prediction else [record.mask_file]
    hashes = {name: file_sha256(home.path / name) for name in names}
    edits = {
        name: sha256
        for name, sha256 in hashes.items()
        if name == owner.mask_file or name not in owner.files or owner.files[name].sha256 != sha256
    }
    origin, uncertainty = owner.prediction and owner.prediction.origin, map_file(owner, UNCERTAINTY)
    facts = [record.attributes, record.app, record.details, record.label_values, owner.scan]
    facts += [record.regions] * bool(record.regions)
    return digest(edits, origin, uncertainty in owner.files, json.dumps(facts, sort_keys=True))


def load_case(results: ResultsFolder, record: Record, given: Sequence[Volume] = ()) -> Case:
    """Read a case's mask with its corrections."""
    home, owner = home_of(results, record)
    files = home.files(owner)
    if owner.prediction:
        mask, corrected = current_mask(files)
        return Case(record, files, mask, corrected, given)
    mask = read_other_mask(path := results.path / record.mask_file, record.label_values)
    if not record.lies_on(mask):
        raise ImageError(f"{path} now holds a mask of another scan. Run `medisent measure` on it.")
    return Case(record, files, mask, {})


def write_copies(files: CaseFiles, channels: Sequence[Volume]) -> None:
    """Copy a scan's channels into `images/` unless they are there, as integers where possible."""
    for index, channel in enumerate(channels):
        if not (files.folder / (name := files.record.image_file(index))).exists():
            with np.errstate(invalid="ignore"):
                whole = channel.array.astype(np.int16)
            array = whole if np.array_equal(whole, channel.array) else channel.array
            with files.writing(name) as path:
                save_volume(replace(channel, array=array), path, overwrite=True, copy=True)
