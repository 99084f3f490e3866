"""The DICOM-SEG files that go beside a mask."""

import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np

from medisent.cardiac.measures import find_phases, volume_curves
from medisent.errors import MedisentWarning, OutputError
from medisent.io.read import read_label
from medisent.io.volume import Volume


def _seg_path(mask_path: Path, phase: str) -> Path:
    case = mask_path.name.removesuffix(".nii.gz")
    return mask_path.with_name(".".join(filter(None, (case, phase, "seg.dcm"))))


def remove_segs(mask_path: Path, frames: int) -> None:
    """Remove the files of a mask that is about to be replaced."""
    for phase in ("", "ED", "ES", *(f"frame{frame:02d}" for frame in range(frames))):
        _seg_path(mask_path, phase).unlink(missing_ok=True)


def write_segs(mask_path: Path, image: Volume, phases: str) -> None:
    """Write those files that the mask of `image` still lacks. `phases` is `ed-es` or `all`."""
    from medisent.io.dicom.seg_write import write_seg  # highdicom is slow to import

    mask = replace(read_label(mask_path, like=image), frame=image.frame)
    for phase, frame in _frames(mask, phases, mask_path).items():
        path, own = _seg_path(mask_path, phase), mask.at(frame)
        if not path.exists():
            write_seg(own, path, description=phase)
        elif not np.array_equal(read_label(path, like=image).array, own.array):
            raise OutputError(f"{path} exists, but holds another mask. Add --overwrite.")


def _frames(mask: Volume, phases: str, path: Path) -> dict[str, int]:
    if mask.frames == 1:
        return {"": 0}
    if phases == "ed-es":
        if found := find_phases(volume_curves(mask)):
            return dict(zip(("ED", "ES"), found, strict=True))
        warnings.warn(
            f"{path}: the left ventricle is missing from a frame or does not beat, so ED and ES "
            "are unknown, and every phase is written. Look at the mask.",
            MedisentWarning,
            stacklevel=2,
        )
    return {f"frame{frame:02d}": frame for frame in range(mask.frames)}
