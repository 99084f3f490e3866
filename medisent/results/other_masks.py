"""Masks that medisent did not make, read for measuring."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from medisent import limits
from medisent.data.manifests.classes import (
    check_values,
    class_names,
    label_values,
    numbered_classes,
    to_indices,
)
from medisent.errors import ImageError
from medisent.io import formats
from medisent.io.labels import read_label
from medisent.io.read import read_as_stored
from medisent.io.segments import Segment
from medisent.io.volume import Volume

#: A file with more values than this is a scan, if most neighbouring voxels differ too.
FEW_VALUES = 16


def read_other_mask(path: Path, given: Mapping[str, Sequence[int]]) -> Volume:
    """Return a mask on its own grid, with its classes numbered from 1.

    Args:
        path: A map of values, or a `.seg.nrrd`.
        given: The values of each class, from `--classes`. Without them the file's own names count,
            or else the value 1 is `class_1`, and so on.
    """
    if formats.sniff(path) in formats.DICOM_LABELS:
        raise ImageError(
            f"{path}: a DICOM-SEG or RTSTRUCT has no voxel grid without its scan. Convert it with "
            "medisent.read_label(path, like=scan).save('mask.nii.gz'), and measure that file."
        )
    grid = read_as_stored(path).channels[0]
    mask = replace(read_label(path, like=grid), frame_ms=grid.frame_ms)
    values = label_values(mask.array)
    classes = {name: tuple(of_class) for name, of_class in given.items()}
    classes = classes or {Segment(name).key: (value,) for name, value in mask.classes.items()}
    if not classes and len(values) > FEW_VALUES and _looks_like_a_scan(mask.array, len(values)):
        raise ImageError(
            f"{path} has {len(values)} different values, and looks like a scan rather than a mask. "
            "Give its mask, or make one with `medisent segment`."
        )
    classes = classes or numbered_classes(values or [1])
    check_values(values, classes, path, given_in="--classes")
    names = class_names(classes)
    indices = to_indices(mask.array, classes, names).clip(min=0).astype(np.uint8)
    return replace(mask, array=indices, classes={name: n for n, name in enumerate(names, 1)})


def _looks_like_a_scan(array: np.ndarray, value_count: int) -> bool:
    changes = np.count_nonzero(array[1:] != array[:-1])
    return value_count > limits.MAX_CLASSES or bool(changes > 0.6 * np.count_nonzero(array))
