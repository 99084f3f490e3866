"""Labels from radiotherapy structure sets. A voxel counts if its centre lies within a contour."""

from collections import defaultdict
from collections.abc import Container
from pathlib import Path

import numpy as np
from pydicom import Dataset
from skimage.measure import grid_points_in_poly

from medisent.errors import ImageError
from medisent.io.dicom.fields import Fields
from medisent.io.dicom.labels import opened, phases_of, referenced_phase
from medisent.io.geometry import LPS_TO_RAS
from medisent.io.segments import Segment, Stroke
from medisent.io.volume import Volume

#: How far from the middle of a slice a contour may lie, in slices.
OFF_SLICE = 0.3
#: What `grid_points_in_poly` gives within a polygon. On its edge, it gives more.
WITHIN = 1


def segments(path: Path) -> list[Segment]:
    """Return the structures that were drawn. Their numbers mean nothing, and points are none."""
    with opened(path) as structure_set:
        return [Segment(name) for name, _ in _structures(structure_set, path)]


def _structures(structure_set: Dataset, path: Path) -> list[tuple[str, list[Dataset]]]:
    closed = defaultdict(list)
    for region in structure_set.ROIContourSequence:
        for contour in region.get("ContourSequence") or ():
            if contour.ContourGeometricType.startswith("CLOSED"):
                closed[region.ReferencedROINumber].append(contour)
    regions = structure_set.StructureSetROISequence
    drawn = [region for region in regions if closed[region.ROINumber]] or regions
    if not drawn:
        raise ImageError(f"{path}: holds no structure. Export it again, with its contours.")
    return [(str(region.get("ROIName") or ""), closed[region.ROINumber]) for region in drawn]


def strokes(path: Path, like: Volume, wanted: Container[int]) -> list[Stroke]:
    """Return the voxels of the structures with these indices, slice by slice."""
    found, phases, shape = [], phases_of(like), like.array.shape[:3]
    to_voxels = np.linalg.solve(like.affine, LPS_TO_RAS)[:3]
    with opened(path) as structure_set:
        for index, (name, contours) in enumerate(_structures(structure_set, path)):
            planes = defaultdict(list)
            for contour in contours if index in wanted else ():
                points = np.reshape(Fields(contour).numbers("ContourData"), (-1, 3))
                voxels = points @ to_voxels[:, :3].T + to_voxels[:, 3]
                axis, place = _slice_of(voxels, shape, f"{path}: a contour of {name!r}")
                phase = referenced_phase(contour.get("ContourImageSequence", ()), phases)
                planes[phase, axis, place].append(np.delete(voxels, axis, 1))
            for (phase, axis, place), polygons in planes.items():
                inside = np.argwhere(_filled(polygons, np.delete(shape, axis)))
                voxels = np.insert(inside, axis, place, 1)
                flat = np.asarray(np.ravel_multi_index(tuple(voxels.T), shape))
                found.append(Stroke(index, flat, phase))
    return found


def _slice_of(voxels: np.ndarray, shape: tuple[int, ...], what: str) -> tuple[int, int]:
    """Return the axis and the index of the slice that a contour lies in."""
    places = np.rint(voxels.mean(0)).astype(int)
    for axis in (2, 1, 0):
        is_flat = np.abs(voxels[:, axis] - places[axis]).max() <= OFF_SLICE
        if is_flat and 0 <= places[axis] < shape[axis]:
            return axis, int(places[axis])
    raise ImageError(
        f"{what} lies on no slice of the image's grid. Give the series that it was drawn on as "
        "the image."
    )


def _filled(polygons: list[np.ndarray], size: np.ndarray) -> np.ndarray:
    """Return the pixels within a slice's contours.

    A contour within another is a hole. Pixels on a contour belong to the structure.
    """
    within, on_edge = np.zeros((2, *size), bool)
    for polygon in polygons:
        low = np.floor(polygon.min(0)).clip(0, size).astype(int)
        high = (np.ceil(polygon.max(0)) + 1).clip(0, size).astype(int)
        box = slice(low[0], high[0]), slice(low[1], high[1])
        places = grid_points_in_poly(high - low, (polygon - low).round(2), binarize=False)
        within[box] ^= places == WITHIN
        on_edge[box] |= places > WITHIN
    return within | on_edge
