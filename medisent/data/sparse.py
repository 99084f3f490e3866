"""Labels that were drawn on every few slices. The slices between are unlabelled, not empty.

Thin structures in a row, such as the discs of a spine, have the same outline. The image tells the
two apart: a structure that was only left undrawn still shows on the slices between.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from medisent.data.loading import is_absent
from medisent.data.manifests.classes import IGNORED, ClassValues, to_indices
from medisent.data.manifests.manifest import Row
from medisent.data.orientation import Orientation
from medisent.errors import ManifestError
from medisent.io.volume import Volume

#: It takes so many drawn slices, and this share of them must stand alone.
FEWEST_DRAWN, ALONE = 3, 0.6
#: The Dice of one drawn slice with the next, in the median. Scattered lesions have none.
CONTINUES = 0.4
#: A structure that is narrower than this in the median, in pixels, may well end between slices.
SMALLEST_AREA = 16
#: In standard deviations of a structure's intensities: from here on, a tissue differs from it, and
#: up to here, it is the same.
DIFFERENT, SAME = 1.0, 0.5
#: The slices between differ by so much of the structure's contrast in plane, or by so little.
MUCH, LITTLE = 0.5, 0.1
#: A structure's surroundings reach so many pixels from it.
MARGIN = 2


class Gaps(NamedTuple):
    """The indices of the slices that hold a class, where only every few slices were labelled."""

    value: int
    axis: int
    drawn: np.ndarray

    def undrawn(self, count: int) -> np.ndarray:
        """Mark the slices between. The class ends before the next that would have been drawn."""
        step, marked = int(np.median(np.diff(self.drawn))), np.zeros(count, bool)
        marked[max(self.drawn[0] - step + 1, 0) : self.drawn[-1] + step] = True
        marked[self.drawn] = False
        return marked


def known_indices(
    row: Row, label: Volume, channels: Sequence[Volume], classes: ClassValues, names: Sequence[str]
) -> tuple[np.ndarray, int]:
    """Return class indices with skipped slices ignored, and the number of skipped slices.

    Raises:
        ManifestError: Neither the row's `sparse` nor the image says whether slices were skipped.
    """
    indices, count = to_indices(label.array, classes, names), 0
    if row.sparse == "no":
        return indices, 0
    gaps = list(gaps_of(indices))
    if row.sparse != "yes":
        images = [volume.at(0).array for volume in channels if not is_absent(volume)]
        gaps = _left_undrawn(row, gaps, indices, images, names)
    skipped = [np.zeros(size, bool) for size in indices.shape]
    for gap in gaps:
        skipped[gap.axis] |= gap.undrawn(indices.shape[gap.axis])
    if row.sparse == "yes" and not gaps:
        axis, is_drawn = _drawn_slices(label)
        skipped[axis] = ~is_drawn
    for axis, marked in enumerate(skipped):
        if marked.any():
            slices = np.moveaxis(indices, axis, 0)
            slices[marked] = np.where(slices[marked] == 0, IGNORED, slices[marked])
            count += int(marked.sum())
    return indices, count


def gaps_of(indices: np.ndarray) -> Iterator[Gaps]:
    """Yield each class and axis along which the class has the outline of a sparse label."""
    for index, box in enumerate(ndimage.find_objects(indices.clip(min=0)), 1):
        if box is None:
            continue
        structure = indices[box] == index
        for axis in range(3):
            if _has_gaps(slices := np.moveaxis(structure, axis, 0)):
                yield Gaps(index, axis, box[axis].start + np.flatnonzero(slices.any((1, 2))))


def skipping_classes(indices: np.ndarray, images: Sequence[np.ndarray]) -> set[int]:
    """Return the classes that are on every few slices, unless an image shows them to end there."""
    return {
        gap.value
        for gap in gaps_of(indices)
        if False not in {_goes_on(gap, indices, image) for image in images}
    }


def _has_gaps(slices: np.ndarray) -> bool:
    areas = slices.sum((1, 2))
    drawn = np.flatnonzero(areas)
    if len(drawn) < FEWEST_DRAWN or np.median(areas[drawn]) < SMALLEST_AREA:
        return False
    apart = np.diff(drawn, prepend=-2, append=len(slices) + 1) > 1
    if np.mean(apart[:-1] & apart[1:]) < ALONE:
        return False
    shared = (slices[drawn[:-1]] & slices[drawn[1:]]).sum((1, 2))
    return bool(np.median(2 * shared / (areas[drawn[:-1]] + areas[drawn[1:]])) >= CONTINUES)


def _left_undrawn(
    row: Row,
    gaps: Sequence[Gaps],
    indices: np.ndarray,
    images: Sequence[np.ndarray],
    names: Sequence[str],
) -> list[Gaps]:
    """Return the gaps in which the structure continues, and refuse gaps that are ambiguous."""
    seen = [{_goes_on(gap, indices, image) for image in images} for gap in gaps]
    possible = [(gap, True in s) for gap, s in zip(gaps, seen, strict=True) if False not in s]
    for gap, is_seen in possible:
        # Several classes on the very same slices were drawn there together.
        others = [set(g.drawn) for g, _ in possible if g is not gap and g.axis == gap.axis]
        if not (is_seen or any(len(drawn & set(gap.drawn)) > 1 for drawn in others)):
            raise ManifestError(
                f"{row.place}: {row.label} has {names[gap.value - 1]} on every few slices only, "
                "and the image does not show whether the slices between are empty or were left "
                "undrawn. Give the row a `sparse` column: `yes` if undrawn, and `no` if empty."
            )
    return [gap for gap, _ in possible]


def _goes_on(gap: Gaps, indices: np.ndarray, image: np.ndarray) -> bool | None:
    """Return whether the image shows a structure between its drawn slices; None if ambiguous."""
    labels, planes = (np.moveaxis(array, gap.axis, 0) for array in (indices, image))
    parts: tuple[list[np.ndarray], ...] = [], [], []
    for first, last in zip(gap.drawn[:-1], gap.drawn[1:], strict=True):
        marked = labels[first] == gap.value
        if last - first > 1 and (both := marked & (labels[last] == gap.value)).any():
            ring = ndimage.binary_dilation(marked, iterations=MARGIN) & ~marked
            parts[0].extend((planes[first][both], planes[last][both]))
            parts[1].append(planes[first + 1 : last][:, both].ravel())
            parts[2].append(planes[first][ring if ring.any() else marked])
    if not parts[0]:
        return None
    levels = np.linspace(0.1, 0.9, 9)
    inside, between, around = (np.quantile(np.concatenate(p).astype(float), levels) for p in parts)
    deviation = (inside[-1] - inside[0]) / 2.56  # as for a normal distribution
    change, contrast = abs(between[4] - inside[4]), np.abs(around - inside).mean()
    if change > max(DIFFERENT * deviation, MUCH * contrast):
        return False
    is_visible = contrast > SAME * deviation
    return True if is_visible and change <= max(SAME * deviation, LITTLE * contrast) else None


def _drawn_slices(label: Volume) -> tuple[int, np.ndarray]:
    """Return the axis along which a label covers the fewest slices, and these slices' indices.

    An empty label counts as drawn throughout.
    """
    axes = Orientation.of(label).order[::-1]  # the slice axis wins a tie
    drawn = {axis: np.asarray(np.moveaxis(label.array, axis, 0).any((1, 2))) for axis in axes}
    axis = min(axes, key=lambda axis: drawn[axis].sum())
    return axis, drawn[axis] if drawn[axis].any() else ~drawn[axis]


def sparse_notice(labels: int) -> str:
    """Return the notice that explains how sparse labels are treated."""
    return (
        f"{labels} of the labels are drawn on every few slices only. The slices between count as "
        "unlabelled: they are neither trained on nor scored, and no distance or volume is "
        "given. If those slices are empty, write `no` in the manifest's `sparse` column."
    )
