"""Post-processing: removing stray connected components from a mask."""

from collections.abc import Callable, Collection, Sequence

import numpy as np
from scipy import ndimage

#: A part beyond a gap is kept if it has this share of the largest, and half lies in line with it.
BRIDGED_SHARE = 0.1
#: Pieces of an organ that are nearer than this belong together.
GAP_MM = 15.0
#: A far piece may be a finding, and stays, if any of its voxels has this probability.
CONFIDENT = 0.9


def bounding_box(marked: np.ndarray) -> tuple[slice, ...]:
    """Return the box around all true voxels of a 3D array, which must have some."""
    plane = np.asarray(marked.any(2))
    ends = map(np.flatnonzero, (plane.any(1), plane.any(0), marked.any((0, 1))))
    return tuple(slice(int(indices[0]), int(indices[-1]) + 1) for indices in ends)


def largest_of_each(mask: np.ndarray, across: int) -> np.ndarray:
    """Keep the foreground's largest component, then each class's. `across` is the slice axis."""
    cleaned = np.zeros_like(mask)
    if mask.any():
        around = bounding_box(mask > 0)
        part = largest_component(np.ascontiguousarray(mask[around]), across=across)
        for value, box in enumerate(ndimage.find_objects(part), 1):
            if box is not None:
                cleaned[around][box][largest_component(part[box] == value, across=across)] = value
    return cleaned


def largest_component(mask: np.ndarray, *, across: int | None = None) -> np.ndarray:
    """Keep the largest connected part of a 3D mask's foreground, whatever classes it is made of.

    Args:
        mask: Class indices.
        across: A slice axis. If given, large parts in line with the largest along it stay too, so
            that one failed slice does not take all beyond it along.
    """
    if not mask.any():
        return mask
    box = bounding_box(mask > 0)
    foreground = mask[box] > 0
    parts, count = ndimage.label(foreground, np.ones((3, 3, 3)))
    if count == 1:
        return mask
    sizes = np.bincount(parts[foreground])
    kept = np.arange(count + 1) == sizes.argmax()
    if across is not None:
        shadow = kept[parts].any(across, keepdims=True)
        in_line = np.bincount(parts[foreground & shadow], minlength=count + 1)
        kept |= (sizes >= BRIDGED_SHARE * sizes.max()) & (2 * in_line >= sizes)
    cleaned = np.zeros_like(mask)
    cleaned[box] = mask[box] * kept[parts]
    return cleaned


def near_largest(marked: np.ndarray, spacing_mm: Sequence[float]) -> np.ndarray:
    """Keep the largest cluster of components that lie within `GAP_MM` of each other."""
    reach = [max(round(GAP_MM / step), 1) + 1 for step in spacing_mm]
    groups, count = ndimage.label(ndimage.maximum_filter(marked, reach), np.ones((3, 3, 3)))
    return marked & (groups == np.bincount(groups[marked]).argmax()) if count > 1 else marked


def without_far_pieces(
    mask: np.ndarray,
    values: Collection[int],
    spacing_mm: Sequence[float],
    probability: Callable[[int], np.ndarray],
) -> np.ndarray:
    """Remove these classes' uncertain components that lie far from their main component.

    Args:
        mask: Class indices.
        values: The classes to clean.
        spacing_mm: Of the mask's voxels.
        probability: Gives a class's probability on the mask's grid, for its voxels at least.
    """
    cleaned = mask.copy(order="K") if values else mask
    for value in values:
        if not (marked := mask == value).any():
            continue
        box = bounding_box(marked)
        if (far := marked[box] & ~near_largest(marked[box], spacing_mm)).any():
            confident = far & (probability(value)[box] >= CONFIDENT)
            kept = ndimage.binary_propagation(confident, np.ones((3, 3, 3)), far)
            cleaned[box][far & ~kept] = 0
    return cleaned
