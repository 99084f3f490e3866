"""A case's current mask, with the corrections that a person saved in any of the case's files."""

import os
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from medisent.errors import ImageError
from medisent.io.volume import Volume, frame_digests
from medisent.results.exports import ENDINGS, read_export
from medisent.results.files import CaseFiles
from medisent.results.stale_saves import opened_as

#: An editor may save the whole mask under the case's name with any of these.
WHOLE_ENDINGS = (".nii.gz", ".nii", ".nrrd", ".mha", ".mhd")


class CurrentMask(NamedTuple):
    """A mask, and for each frame that differs from the model's the file that holds the frame."""

    mask: Volume
    corrected: dict[int, str]


class _Version(NamedTuple):
    """One file's edit of a frame. `base` is the hash of the frame that the edit started from."""

    file: str
    array: np.ndarray
    digest: str
    base: str


def editable_files(files: CaseFiles) -> list[str]:
    """Return the files that hold the case's mask or a frame of it, and so may hold corrections."""
    record, phases = files.record, ("", ".ED", ".ES")
    endings = [*WHOLE_ENDINGS, *(f"{phase}.{ending}" for phase in phases for ending in ENDINGS)]
    names = [record.name + ending for ending in endings]
    names += [name for name, file in record.files.items() if file.frame is not None]
    start = os.path.join(files.folder, "")
    return [
        n for n in dict.fromkeys(names) if n not in record.ignored and os.path.exists(start + n)
    ]


def current_mask(files: CaseFiles) -> CurrentMask:
    """Read a model's mask, and lay over it the frames that were edited in the case's other files.

    Raises:
        ImageError: A file is off the scan's grid or has an unknown class, or two files hold
            different edits of one frame.
    """
    record, versions = files.record, defaultdict[int, list[_Version]](list)
    assert record.prediction is not None
    predicted, whole = record.prediction.digests, None
    for name in editable_files(files):
        if name != record.mask_file and not files.is_persons(name):
            continue
        stored, listed = read_export(files.folder / name, record), record.files.get(name)
        if listed and listed.frame is not None and stored.frames == 1:
            versions_of_file = record.replaced.get(name, [])
            bases = dict([opened_as(files.folder / name, stored.array, listed, versions_of_file)])
        elif stored.frames == len(predicted):
            bases, whole = dict(enumerate(predicted)), whole or stored
        else:
            raise ImageError(
                f"{files.folder / name}: has {stored.frames} frames, but its scan has "
                f"{len(predicted)}. Save all frames; or to correct single ones, move this file "
                "away and edit those that `segment --seg-nrrd` writes."
            )
        for index, ((frame, base), digest) in enumerate(
            zip(bases.items(), frame_digests(stored), strict=True)
        ):
            if digest != base:
                versions[frame].append(_Version(name, stored.at(index).array, digest, base))
    if whole is None:
        raise ImageError(
            f"{files.folder / record.mask_file} is missing. Put the mask back, or run `segment` on "
            f"its scan again. To drop the case, delete records/{record.name}.json too."
        )
    latest = {frame: _latest(edits, files.folder) for frame, edits in versions.items()}
    array = whole.array.copy(order="F") if latest else whole.array
    for frame, version in latest.items():
        array[(..., frame)[: array.ndim - 2]] = version.array
    corrected = {n: version.file for n, version in latest.items() if version.digest != predicted[n]}
    return CurrentMask(replace(whole, array=array), corrected)


def _latest(edits: list[_Version], folder: Path) -> _Version:
    """Return the edit of a frame that builds on all others, or refuse to choose between two."""
    bases = {edit.base for edit in edits}
    first, *others = [edit for edit in edits if edit.digest not in bases] or edits
    if rivals := [other.file for other in others if other.digest != first.digest]:
        raise ImageError(
            f"{folder / first.file} and {rivals[0]} were both corrected, and differ. Move the "
            "outdated file out of the folder, or make the two alike."
        )
    return first
