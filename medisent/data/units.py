"""Telling CT and PET, whose values have units, from other scans."""

import re
from typing import NamedTuple

import numpy as np

from medisent.io.volume import Volume

#: Lower values are no tissue, but padding outside the field of view.
AIR_HU = -1024.0
#: The words of a manifest's `modality`, and DICOM's codes.
WORDS = {
    "CT": {"ct", "cta", "cect", "ncct", "nect", "ldct", "cbct", "ctpa", "ccta"},
    "PET": {"pet", "pt", "suv"},
    "MR": {"mr", "mri", "t1", "t2", "t1w", "t2w", "flair", "cine", "lge", "psir", "dwi"},
}


class Units(NamedTuple):
    """`CT`, `PET`, `MR`, or empty if that is unknown; and what says so."""

    kind: str = ""
    known_by: str = ""

    def __bool__(self) -> bool:
        return bool(self.kind)


def units_of(volume: Volume, modality: str) -> Units:
    """Ask the DICOM header, then the manifest's modality, and then the voxels."""
    frames = getattr(volume.header, "frames", None)
    for source, text in (
        ("their headers", frames and frames[0][0].modality),
        ("the manifest", modality),
    ):
        words = set(re.split(r"[\W_]+", (text or "").lower()))
        if len(kinds := [kind for kind, names in WORDS.items() if words & names]) == 1:
            return Units(kinds[0], source)
    return Units("CT", "their voxels") if in_hounsfield_units(sample(volume.array)) else Units()


def sample(array: np.ndarray) -> np.ndarray:
    """Return about 100,000 of the voxels."""
    return array.ravel("F")[:: array.size // 100_000 | 1].astype(float)


def in_hounsfield_units(voxels: np.ndarray) -> bool:
    """CT has soft tissue near 0, and air or padding far below it, with little between the two.

    Example:
        >>> padded, phases = np.r_[[-3024] * 20, [40] * 80], np.arange(-4096, 4096)
        >>> in_hounsfield_units(padded), in_hounsfield_units(phases)
        (True, False)
    """

    def share(low: float, high: float) -> float:
        return float(np.mean((voxels >= low) & (voxels < high)))

    lowest = float(voxels.min())
    padding = share(lowest, lowest + 1) if lowest <= -1000 else 0.0
    outside = max(share(-1050, -750), padding)
    return share(-200, 300) >= 0.01 and outside >= max(0.005, 1.5 * share(-650, -350))
