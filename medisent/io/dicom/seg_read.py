"""Labels from DICOM-SEG files, placed by their coordinates in the patient."""

import warnings
from collections.abc import Container
from pathlib import Path

import numpy as np
from pydicom import Dataset

from medisent import limits
from medisent.errors import ImageError, MedisentWarning
from medisent.io.dicom.fields import Fields, Plane, frame_fields, plane_affine
from medisent.io.dicom.labels import opened, phases_of, referenced_phase
from medisent.io.dicom.pixels import decode
from medisent.io.dicom.stack import Stack
from medisent.io.geometry import LPS_TO_RAS, TOLERANCE_VOXELS
from medisent.io.segments import Segment, Stroke
from medisent.io.volume import Volume

#: A frame is thick if it is so many times as thick as the image's slices.
THICK = 1.25


def segments(path: Path) -> list[Segment]:
    """Return the segments, with their numbers."""
    with opened(path) as seg:
        return _segments(seg)


def _segments(seg: Dataset) -> list[Segment]:
    found = (Segment(str(s.SegmentLabel), int(s.SegmentNumber)) for s in seg.SegmentSequence)
    return [segment for segment in found if segment.number]  # 0 is a label map's background


def strokes(path: Path, like: Volume, wanted: Container[int]) -> list[Stroke]:
    """Return the voxels of the segments with these indices, frame by frame."""
    found, phases = [], phases_of(like)
    with opened(path) as seg:
        limits.check_voxels((seg.Columns, seg.Rows, int(seg.get("NumberOfFrames", 1))), path)
        index_of = {segment.number: index for index, segment in enumerate(_segments(seg))}
        fields, groups = frame_fields(seg), seg.PerFrameFunctionalGroupsSequence
        thickness_mm = _thickness_to_fill(fields, like)
        for pixels, frame, group in zip(decode(seg, path), fields, groups, strict=True):
            derivations = group.get("DerivationImageSequence", ()) if phases else ()
            sources = (image for d in derivations for image in d.get("SourceImageSequence", ()))
            phase = referenced_phase(sources, phases)
            for number, marked in _marked(seg, group, pixels, path).items():
                if index_of[number] in wanted:
                    voxels = _voxels(marked, frame.plane(), thickness_mm, like, path)
                    found.append(Stroke(index_of[number], voxels, phase))
    if thickness_mm:
        warnings.warn(
            f"{path}: was drawn on slices {thickness_mm:g} mm thick. Each fills the thinner slices "
            "of the image that it covers.",
            MedisentWarning,
            stacklevel=2,
        )
    return found


def _marked(seg: Dataset, group: Dataset, pixels: np.ndarray, path: Path) -> dict[int, np.ndarray]:
    """Return the pixels of one frame that each segment has, by its number."""
    values = np.unique(pixels[pixels != 0]).tolist()
    if seg.SegmentationType == "LABELMAP":
        return {value: pixels == value for value in values}
    if seg.SegmentationType == "FRACTIONAL" and set(values) - {seg.MaximumFractionalValue}:
        raise ImageError(
            f"{path}: has non-integer values, but a label needs whole numbers. Threshold the "
            "segmentation, and export it as a binary one."
        )
    about = (
        group if "SegmentIdentificationSequence" in group else seg.SharedFunctionalGroupsSequence[0]
    )
    return {int(about.SegmentIdentificationSequence[0].ReferencedSegmentNumber): pixels != 0}


def _thickness_to_fill(fields: list[Fields], like: Volume) -> float:
    """Return how much each frame stands for, in mm; or 0 if that is one slice of the image."""
    if not (planes := [plane for frame in fields if (plane := frame.plane())]):
        return 0.0
    normal = LPS_TO_RAS[:3, :3] @ plane_affine(planes[0], 1.0)[:3, 2]
    image_step = np.abs(normal @ like.affine[:3, :3]).max()
    # Overlapping slices are thicker than their step, and a SEG drawn on them says the same.
    image_thickness = like.header.frames[0][0].thickness_mm if isinstance(like.header, Stack) else 0
    thickness = abs(fields[0].number("SliceThickness", 0.0))
    step = abs(fields[0].number("SpacingBetweenSlices", thickness))
    heights = np.array([plane.position for plane in planes]) @ plane_affine(planes[0], 1.0)[:3, 2]
    gaps = np.diff(np.sort(heights))
    filled = min(step if step <= 1.5 * thickness else thickness, *gaps[gaps > 0.05], np.inf)
    is_thick = filled > THICK * image_step and abs(thickness - image_thickness) > 0.05
    return float(filled) if is_thick else 0.0


def _voxels(
    marked: np.ndarray, plane: Plane | None, thickness_mm: float, like: Volume, path: Path
) -> np.ndarray:
    (rows, columns), shape = np.nonzero(marked), like.array.shape[:3]
    if plane is None and (*marked.T.shape, 1) == shape:  # a radiograph's
        return np.ravel_multi_index((columns, rows, 0 * rows), shape)
    if plane is not None:
        to_image = np.linalg.solve(like.affine, LPS_TO_RAS @ plane_affine(plane, 1.0))[:3]
        found = to_image[:, :2] @ np.array([columns, rows]) + to_image[:, 3:]
        if thickness_mm and rows.size:
            found = _filled(found, to_image[:, 2] * thickness_mm, shape)
        voxels = np.rint(found).astype(int)
        same_size = np.allclose(np.abs(to_image[:, :2]).sum(axis=0), 1, atol=0.01)
        inside = (voxels >= 0).all() and (shape > voxels.T).all()
        on_grid = (np.abs(found - voxels) <= 2.5 * TOLERANCE_VOXELS).all()
        if not rows.size or (same_size and inside and on_grid and found.size):
            return np.ravel_multi_index(tuple(voxels), shape)
    raise ImageError(
        f"{path}: its pixels do not lie on the image's grid, in spacing, origin or direction. "
        "Give the series that it was drawn on as the image."
    )


def _filled(centres: np.ndarray, through: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Repeat a frame's voxels `(3, n)` on each slice that its thickness, `through`, covers."""
    axis = int(np.abs(through).argmax())
    height, half = centres[axis, 0], abs(through[axis]) / 2
    first, end = np.ceil(np.array([height - half, height + half]) - 1e-3).clip(0, shape[axis])
    moves = np.outer(np.eye(3)[axis], np.arange(first, end) - height)
    return (centres[:, None] + moves[..., None]).reshape(3, -1)
