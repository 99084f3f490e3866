"""The measured cells of `volumes.csv`: each class's size and intensity, in each frame."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy import ndimage

from medisent.data.loading import first_channel, is_absent
from medisent.data.sparse import skipping_classes
from medisent.io.volume import PICTURE, Volume, voxel_ml
from medisent.metrics.lesions import pieces
from medisent.progress import map_in_threads
from medisent.results.case import Case
from medisent.results.record import Cells

#: The classes of a larger mask are measured two at a time.
LARGE_VOXELS = 2**24


def volume_rows(case: Case) -> list[Cells]:
    """Return a row for each frame, and each class and region.

    A picture has no thickness, and so no volume. Intensities are
    those of the first channel, and the deviation is the population's.
    """
    mask, rows = case.mask, list[Cells]()
    scan = first_channel(case.channels) if case.channels else None
    for index in range(mask.frames):
        frame = mask.at(index)
        boxes = ndimage.find_objects(frame.array.T, max(mask.classes.values()))
        measure = partial(_class_row, frame, scan and scan.at(index), boxes)
        is_large = frame.array.size > LARGE_VOXELS
        rows += map_in_threads(measure, mask.classes, "Measuring", threads=1 + is_large)
        for name, parts in case.record.regions.items():
            inside = np.isin(frame.array, [frame.classes[part] for part in parts]).view(np.uint8)
            region = replace(frame, array=inside, classes={name: 1})
            rows.append(
                _class_row(region, scan and scan.at(index), ndimage.find_objects(inside.T, 1), name)
            )
    return rows


def _class_row(frame: Volume, scan: Volume | None, boxes: Sequence[Any], name: str) -> Cells:
    box = boxes[(value := frame.classes[name]) - 1] or (slice(1),) * 3
    marked = frame.array.T[box] == value
    voxels = int(np.count_nonzero(marked))
    row: Cells = {"frame": frame.frame, "class": name, "voxels": voxels}
    row["volume_ml"] = None if frame.header is PICTURE else _rounded(voxels * voxel_ml(frame), 4)
    row["pieces"] = pieces(marked)[1]
    if scan is not None and voxels:
        values = scan.array.T[box][marked]
        row["mean_intensity"] = _rounded(values.mean(dtype=float), 4)
        row["sd_intensity"] = _rounded(values.std(dtype=float), 4)
    return row


def sparse_flags(case: Case) -> list[str]:
    """Flag a mask that a person drew on every few slices, whose volume is then too small."""
    mask, skipping = case.mask, set[int]()
    for frame in case.corrected if case.prediction else range(mask.frames == 1):
        images = [each.at(frame).array for each in case.channels if not is_absent(each)]
        skipping |= skipping_classes(mask.at(frame).array, images)
    if not (names := [name for name, value in mask.classes.items() if value in skipping]):
        return []
    return [
        f"Skipped slices: {' and '.join(names)} is drawn on every few slices only, and its volume "
        "leaves out the slices between. Fill those in."
    ]


def voxel_counts(mask: Volume) -> dict[str, list[int]]:
    """Return how many voxels each class has in each frame of a cine. A 3D mask needs none."""
    frames = [mask.at(frame).array for frame in range(mask.frames)] if mask.frames > 1 else []
    return {
        name: [int(np.count_nonzero(frame == value)) for frame in frames]
        for name, value in mask.classes.items()
    }


def _rounded(value: float, decimals: int) -> float:
    """Round to `decimals`; but round a value below 1, such as an ADC, to six digits."""
    return round(float(value), decimals) if abs(value) >= 1 else float(f"{value:.6g}")
