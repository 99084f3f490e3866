"""Telling which version of an export a person edited, if the file was renewed while it was open."""

from pathlib import Path

import numpy as np

from medisent.errors import ImageError
from medisent.results.record import Replaced, WrittenFile

#: How many of the voxels in which two versions differ are remembered, and how many versions.
MOST_VOXELS, MOST_VERSIONS = 200, 8
#: A file that agrees with this share of those voxels in one version was opened as that version.
CLEAR = 0.75


def with_version(
    versions: list[Replaced], file: WrittenFile, old: np.ndarray, new: np.ndarray
) -> list[Replaced]:
    """Return an export's earlier versions, and the one that a new frame is about to replace."""
    assert file.frame is not None
    places = np.flatnonzero((old != new).ravel("F"))
    places = places[:: -(-len(places) // MOST_VOXELS) or 1]
    values = (array.ravel("F")[places].tolist() for array in (old, new))
    differences = list(zip(places.tolist(), *values, strict=True))
    version = Replaced(frame=file.frame, shows=file.shows, differences=differences)
    return [*versions, version][-MOST_VERSIONS:]


def opened_as(
    path: Path, saved: np.ndarray, file: WrittenFile, versions: list[Replaced]
) -> tuple[int, str]:
    """Return the frame that an edited export holds, and the hash of the mask before the edit.

    Raises:
        ImageError: The file has held two frames, and the edit is about as near to each.
    """
    assert file.frame is not None
    found, voxels = (file.frame, file.shows), saved.ravel("F")
    for version in reversed(versions):
        old = sum(voxels[at] == before for at, before, _ in version.differences)
        new = sum(voxels[at] == after for at, _, after in version.differences)
        if version.frame != found[0] and max(old, new) < CLEAR * (old + new):
            raise ImageError(
                f"{path} held frame {version.frame} and then frame {found[0]}, and its edit could "
                "be of either. Move the file out of the folder, run `medisent measure`, and make "
                "the correction in the file that it writes."
            )
        if old <= new:
            break
        found = version.frame, version.shows
    return found
