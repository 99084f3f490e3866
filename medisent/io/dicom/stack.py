"""Checking that a scan's images form a regular grid in space and time."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from medisent import limits
from medisent.errors import ImageError
from medisent.io.dicom.frames import CLOCKS, Frame, plane_affine
from medisent.io.dicom.pixels import stored_pixels
from medisent.io.dicom.scans import Scan
from medisent.io.geometry import LPS_TO_RAS

#: A slice may lie this far from its place in an even stack: a share of the step, or else mm.
STEP_TOLERANCE, STEP_TOLERANCE_MM = 0.02, 0.11


class Stack(NamedTuple):
    """A scan's frames, as `frames[slice][phase]`, and its voxel-to-RAS affine."""

    frames: list[list[Frame]]
    affine: np.ndarray

    def __repr__(self) -> str:  # the frames hold UIDs, which often spell out a date
        return f"Stack({len(self.frames)} slices, {len(self.frames[0])} phases)"


def stack(scan: Scan, source: Path) -> Stack:
    """Order a scan's images by position and time, or say why they are no volume."""
    for frame in scan.frames:
        if frame.fault:
            raise ImageError(f"{frame.path} {frame.fault}.")
    for frame in scan.frames:
        if frame.plane is None:
            raise ImageError(
                f"{frame.path}: has no valid geometry (image position, orientation and pixel "
                "spacing). Export it again, with an anonymiser that keeps those fields."
            )
    slices = [_without_copies(frames) for frames in scan.slices]
    limits.check_voxels((*scan.frames[0].size, sum(map(len, slices))), source)
    slices = _in_time_order(slices, source)
    return Stack(slices, LPS_TO_RAS @ _affine(slices, source))


def _without_copies(frames: list[Frame]) -> list[Frame]:
    """Equal UIDs alone make no copy, since some anonymisers give every file the same one."""
    kept: list[Frame] = []
    seen: dict[tuple[object, ...], Frame] = {}
    for frame in frames:
        twin = seen.setdefault((frame.sop_uid, frame.number, frame.clocks), frame)
        pixels = {} if twin is frame else dict(stored_pixels([twin, frame]))
        if not pixels or not np.array_equal(pixels[0], pixels[1]):
            kept.append(frame)
    return kept


def _in_time_order(slices: list[list[Frame]], source: Path) -> list[list[Frame]]:
    def place(index: int) -> str:
        return f"{source}: slice {index + 1} of {len(slices)} ({slices[index][0].path})"

    for index, frames in enumerate(slices):
        numbers = sorted({frame.series_number for frame in frames})
        if len({frame.series_uid for frame in frames}) > 1:
            others = {f.series_number for s in slices for f in s} - set(numbers[:-1])
            raise ImageError(
                f"{place(index)} was acquired more than once: series "
                f"{' and '.join(map(str, numbers))} lie at the same position. Remove one, or name "
                f"those to keep, such as --series {','.join(map(str, sorted(others)))}."
            )
    counts = Counter(map(len, slices))
    if set(counts) == {1}:
        return slices

    def ranks(frames: list[Frame], clock: int) -> bool:
        times = {frame.clocks[clock] for frame in frames}
        return None not in times and len(times) == len(frames)

    clocks = range(len(CLOCKS))
    usual = max(counts, key=lambda count: (counts[count], count))
    for index, frames in enumerate(slices):
        if len(frames) > 1 and (usual == 1 or not any(ranks(frames, c) for c in clocks)):
            raise ImageError(
                f"{place(index)} has more than one image at the same position, and they are not "
                "the phases of a cine. Remove the duplicate or repeated images."
            )
    for index, frames in enumerate(slices):
        if len(frames) != usual:
            raise ImageError(
                f"{place(index)} has {len(frames)} phases, but other slices have {usual}: the "
                "counts are unequal because images are missing or repeated. Export the cine "
                "again, or remove that slice if it is the first or last."
            )
    ordered = []
    for frames in slices:  # trigger times differ between slices, so each is ranked alone
        clock = next(c for c in clocks if ranks(frames, c))
        ordered.append(sorted(frames, key=lambda frame: frame.clocks[clock] or 0.0))
    return ordered


def _affine(slices: list[list[Frame]], source: Path) -> np.ndarray:
    first = slices[0][0]
    assert first.plane is not None
    positions = np.array([[f.plane.position for f in frames if f.plane] for frames in slices])
    if len(slices) > 1:
        step = (positions[-1, 0] - positions[0, 0]) / (len(slices) - 1)
        affine = plane_affine(first.plane, step)  # gantry tilt stays in it, as shear
    elif first.thickness_mm:
        affine = plane_affine(first.plane, first.thickness_mm)
    else:
        raise ImageError(
            f"{first.path}: a single slice with no slice thickness has no known geometry. "
            "Give the folder that holds the whole series."
        )
    step, normal = affine[:3, 2], plane_affine(first.plane, 1.0)[:3, 2]
    offsets = positions - (positions[0, 0] + np.arange(len(slices))[:, None, None] * step)
    depth = step @ normal
    if np.abs(offsets @ normal).max() > max(
        STEP_TOLERANCE * depth, min(STEP_TOLERANCE_MM, depth / 5)
    ):
        gaps = np.diff(positions[:, 0] @ normal)
        worst = int(np.abs(gaps - gaps.min()).argmax())
        raise ImageError(
            f"{source}: uneven slice spacing: {gaps[worst]:.2f} mm between slices {worst + 1} and "
            f"{worst + 2} ({slices[worst][0].path}), but {gaps.min():.2f} mm elsewhere. "
            "A slice is probably missing: export the series again."
        )
    sideways = np.linalg.norm(offsets - (offsets @ normal)[..., None] * normal, axis=-1).max(axis=1)
    if sideways.max() > max(STEP_TOLERANCE_MM, min(first.plane.spacing) / 4) or (
        depth < np.linalg.norm(step) / 2
    ):
        raise ImageError(
            f"{source}: the slice positions do not line up into one stack: "
            f"{slices[int(sideways.argmax())][0].path} is shifted in plane. "
            "Choose the series of one acquisition with --series, or resample the scan first."
        )
    return affine
