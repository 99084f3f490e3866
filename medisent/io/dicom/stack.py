"""Checking that a scan's images form a regular grid in space and time."""

from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from medisent import limits
from medisent.errors import ImageError
from medisent.io.dicom.fields import Plane, plane_affine
from medisent.io.dicom.frames import Frame
from medisent.io.dicom.phases import in_time_order, without_retakes
from medisent.io.dicom.pixels import stored_pixels
from medisent.io.dicom.positions import Slices, is_even
from medisent.io.dicom.scans import Scan, alike
from medisent.io.geometry import LPS_TO_RAS

#: How far a slice may lie beside its place in a stack, in mm, if that is over a quarter pixel.
ASIDE_MM = 0.11


class Stack(NamedTuple):
    """A scan's frames, as `frames[slice][phase]`, and its voxel-to-RAS affine.

    Attributes:
        size: The grid's columns and rows.
        remarks: What had to be assumed or left out.
        is_mixed: Whether its slices differ in matrix or field of view.
        scan: All the images that it was made from, with any that were left out.
    """

    frames: Slices
    affine: np.ndarray
    size: tuple[int, int]
    remarks: tuple[str, ...] = ()
    is_mixed: bool = False
    scan: Scan | None = None

    def __repr__(self) -> str:  # the frames hold UIDs, which often spell out a date
        return f"Stack({len(self.frames)} slices, {len(self.frames[0])} phases)"

    @property
    def frame_ms(self) -> float | None:
        """The usual time from one phase to the next, by the trigger times."""
        ends = [(frames[0].trigger_ms, frames[-1].trigger_ms) for frames in self.frames]
        spans = [last - first for first, last in ends if first is not None and last]
        return float(np.median(spans)) / (len(self.frames[0]) - 1) if any(spans) else None

    def placement(self, frame: Frame) -> np.ndarray | None:
        """Return the 2 x 3 affine from the grid's pixels to an image's, if they differ."""
        if not self.is_mixed or frame.plane is None:
            return None
        to_image = np.linalg.solve(plane_affine(frame.plane, 1.0), LPS_TO_RAS @ self.affine)
        placement = to_image[:2, [0, 1, 3]]
        whole = np.rint(placement)
        placement = np.where(np.abs(placement - whole) < [1e-4, 1e-4, 0.02], whole, placement)
        is_same = frame.size == self.size and np.array_equal(placement, np.eye(2, 3))
        return None if is_same else placement


def stack(scan: Scan, source: Path) -> Stack:
    """Order a scan's images by position and time, or say why they are no volume."""
    for frame in scan.frames:
        if frame.fault:
            raise ImageError(f"{frame.path} {frame.fault}.")
    for frame in scan.frames:
        if frame.plane is None:
            raise ImageError(
                f"{frame.path}: has no valid geometry (image position, orientation and pixel "
                "spacing). If it is a screenshot, export the original series instead; otherwise "
                "export it again with those fields kept."
            )
    slices = [_without_copies(frames) for frames in scan.slices]
    slices, retakes = without_retakes(slices, source, allowed=scan.is_chosen)
    slices, timing = in_time_order(slices, source)
    first, remarks = slices[0][0], (*retakes, *timing)
    _refuse_gaps(slices, source)
    is_aside = _farthest_aside(slices) is not None
    is_joined_cine = len(slices[0]) > 1 and len({frames[0].series for frames in slices}) > 1
    if is_joined_cine and (is_aside or not all(alike(first, frames[0]) for frames in slices)):
        remark = "its slices differ in matrix or field of view, and were put on one grid."
        ordered = Stack(slices, *_common_grid(slices), (*remarks, remark), is_mixed=True)
    else:
        ordered = Stack(slices, LPS_TO_RAS @ _affine(slices, source), first.size, remarks)
    limits.check_voxels((*ordered.size, sum(map(len, slices))), source)
    return ordered._replace(scan=scan)


def _without_copies(frames: list[Frame]) -> list[Frame]:
    """Return the frames without duplicate files.

    Equal UIDs alone make no copy, since some anonymisers give every file the same one.
    """
    kept: list[Frame] = []
    seen: dict[tuple[object, ...], Frame] = {}
    for frame in frames:
        moment = frame.clocks, frame.gates, frame.acquired_s, frame.indices, frame.direction
        twin = seen.setdefault((frame.sop_uid, frame.number, moment), frame)
        pixels = {} if twin is frame else dict(stored_pixels([twin, frame]))
        if not pixels or not np.array_equal(pixels[0], pixels[1]):
            kept.append(frame)
    return kept


def _plane(frames: list[Frame]) -> Plane:
    assert frames[0].plane is not None
    return frames[0].plane


def _heights(slices: Slices, plane: Plane) -> np.ndarray:
    return (
        np.array([_plane(frames).position for frames in slices]) @ plane_affine(plane, 1.0)[:3, 2]
    )


def _refuse_gaps(slices: Slices, source: Path) -> None:
    if not is_even(heights := _heights(slices, _plane(slices[0]))):
        gaps = np.abs(np.diff(heights))
        worst = int(gaps.argmax())
        raise ImageError(
            f"{source}: uneven slice spacing: {gaps[worst]:.2f} mm between slices {worst + 1} and "
            f"{worst + 2} ({slices[worst][0].path}), but {gaps.min():.2f} mm elsewhere. If a slice "
            "is missing, export the series again. If it was acquired so, resample it to NIfTI."
        )


def _farthest_aside(slices: Slices) -> Frame | None:
    """Return an image that is shifted in plane, if there is one. A steady shift is gantry tilt."""
    first = _plane(slices[0])
    positions = np.array([[f.plane.position for f in frames if f.plane] for frames in slices])
    step = (positions[-1, 0] - positions[0, 0]) / max(len(slices) - 1, 1)
    normal = plane_affine(first, 1.0)[:3, 2]
    offsets = positions - (positions[0, 0] + np.arange(len(slices))[:, None, None] * step)
    sideways = np.linalg.norm(np.cross(offsets, normal), axis=-1).max(axis=1)
    is_steep = abs(step @ normal) < np.linalg.norm(step) / 2
    if sideways.max() > max(ASIDE_MM, min(first.spacing) / 4) or is_steep:
        return slices[int(sideways.argmax())][0]
    return None


def _affine(slices: Slices, source: Path) -> np.ndarray:
    first, plane = slices[0][0], _plane(slices[0])
    if shifted := _farthest_aside(slices):
        raise ImageError(
            f"{source}: the slice positions do not line up into one stack: {shifted.path} is "
            "shifted in plane. Resample the scan to NIfTI first."
        )
    if len(slices) > 1:  # gantry tilt stays in the affine, as shear
        length = np.subtract(_plane(slices[-1]).position, plane.position)
        return plane_affine(plane, length / (len(slices) - 1))
    if not first.thickness_mm:
        raise ImageError(
            f"{first.path}: a single slice with no slice thickness has no known geometry. "
            "Give the folder that holds the whole series."
        )
    return plane_affine(plane, first.thickness_mm)


def _common_grid(slices: Slices) -> tuple[np.ndarray, tuple[int, int]]:
    """Return the affine and size of the commonest kind of slice, widened to hold all others."""
    kinds = [(frames[0].size, _plane(frames).spacing) for frames in slices]
    plane = _plane(slices[kinds.index(Counter(kinds).most_common(1)[0][0])])
    heights = _heights(slices, plane)
    affine = plane_affine(plane, (heights[-1] - heights[0]) / (len(slices) - 1))
    corners = [
        np.linalg.solve(affine, plane_affine(_plane(frames), 1.0) @ (column, row, 0, 1))
        for frames in slices
        for column in (0, frames[0].size[0] - 1)
        for row in (0, frames[0].size[1] - 1)
    ]
    low, high = np.rint(np.min(corners, 0)), np.rint(np.max(corners, 0))
    affine[:, 3] = affine @ low
    columns, rows = (high - low + 1)[:2].astype(int).tolist()
    return LPS_TO_RAS @ affine, (columns, rows)
