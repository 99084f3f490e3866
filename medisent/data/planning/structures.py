"""The size, place and surroundings of each class in a label. Training is planned from them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from medisent.data.cleanup import near_largest

#: How many values describe a distribution of intensities.
QUANTILES = np.linspace(0, 1, 65)[1::2]
#: A structure's surroundings reach so many voxels from it, within its slices.
MARGIN = 2
#: A structure is whole if its main part holds this share of its voxels.
WHOLE = 0.98
#: A piece with fewer voxels is taken for a slip of the pen.
SPECK = 8


class Structure(NamedTuple):
    """One class in one scan, on its oriented axes.

    Attributes:
        centre_mm: Measured from the centre of the body.
        ends_mm: The lowest and the highest corner of its box, likewise.
        one_sided: From -1 to 1: the share of it on the right of that centre, less that on the left.
        thickness_mm: Twice its area over its outline, in plane: a strip's width, a disc's radius.
        smallest_mm: The width, in plane, of its smallest piece that is more than a speck.
        neighbours: The share of its outline that each other class lies along.
        is_whole: Whether no part of it lies far from the rest.
        inside: Quantiles of its intensities, for each channel.
        around: Those quantiles, of its surroundings.
    """

    volume_ml: float
    centre_mm: np.ndarray
    ends_mm: np.ndarray
    one_sided: float
    thickness_mm: float
    smallest_mm: float
    neighbours: dict[str, float]
    is_whole: bool
    inside: np.ndarray
    around: np.ndarray


def describe_structures(
    indices: np.ndarray,
    names: Sequence[str],
    channels: Sequence[np.ndarray],
    spacing_mm: Sequence[float],
) -> dict[str, Structure]:
    """Describe each class that is there. The arrays are oriented, and `names[i]` is `i + 1`."""
    body, structures = _body_centre(channels[0]), {}
    for index, tight in enumerate(ndimage.find_objects(indices.clip(min=0)), 1):
        if tight is None:
            continue
        box = (*(slice(max(axis.start - MARGIN, 0), axis.stop + MARGIN) for axis in tight[:2]),)
        box += (tight[2],)
        inside = indices[box] == index
        around = ndimage.maximum_filter(inside, (2 * MARGIN + 1, 2 * MARGIN + 1, 1)) & ~inside
        voxels, outline = np.count_nonzero(inside), _outline(indices[box], inside)
        offsets = [np.arange(n) + box[a].start - body[a] for a, n in enumerate(inside.shape)]
        profiles = [inside.sum(others) / voxels for others in ((1, 2), (0, 2), (0, 1))]
        # Counting the sides of pixels overrates an outline by 4 / pi, on average.
        thickness = 2 * voxels / max(len(outline) * np.pi / 4, 1)
        structures[names[index - 1]] = Structure(
            volume_ml=voxels * float(np.prod(spacing_mm)) / 1000,
            centre_mm=np.array(list(map(np.dot, profiles, offsets))) * spacing_mm,
            ends_mm=(np.array([(axis.start, axis.stop) for axis in tight]).T - body) * spacing_mm,
            one_sided=float(profiles[0] @ np.sign(offsets[0])),
            thickness_mm=thickness * float(np.sqrt(spacing_mm[0] * spacing_mm[1])),
            smallest_mm=_smallest_width(inside) * float(np.sqrt(spacing_mm[0] * spacing_mm[1])),
            neighbours={
                names[other - 1]: float(np.mean(outline == other))
                for other in np.unique(outline[outline > 0])
            },
            is_whole=bool(near_largest(inside, spacing_mm).sum() >= WHOLE * voxels),
            inside=_quantiles(channels, box, inside),
            around=_quantiles(channels, box, around if around.any() else inside),
        )
    return structures


def _smallest_width(inside: np.ndarray) -> int:
    pieces = ndimage.label(inside, np.ones((3, 3, 3)))[0]
    sizes = np.bincount(pieces[inside])[1:]
    return min(
        max(axis.stop - axis.start for axis in box[:2])
        for box, size in zip(ndimage.find_objects(pieces), sizes, strict=True)
        if size >= min(SPECK, sizes.max())
    )


def _outline(indices: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """Return the class across each side of a pixel at which the structure ends."""
    across = []
    for classes, marked in ((indices, inside), (indices.swapaxes(0, 1), inside.swapaxes(0, 1))):
        across.append(classes[1:][marked[:-1] & ~marked[1:]])
        across.append(classes[:-1][marked[1:] & ~marked[:-1]])
    return np.concatenate(across)


def _quantiles(
    channels: Sequence[np.ndarray], box: tuple[slice, ...], chosen: np.ndarray
) -> np.ndarray:
    return np.array(
        [np.quantile(image[box][chosen].astype(float), QUANTILES) for image in channels]
    )


def _body_centre(image: np.ndarray) -> np.ndarray:
    """Return the centroid, in voxel indices, of the voxels that are clearly brighter than air."""
    steps = [max(size // 64, 1) for size in image.shape]
    coarse = image[:: steps[0], :: steps[1], :: steps[2]].astype(float).clip(min=-1024)
    low, high = np.percentile(coarse, (1, 99))
    return np.argwhere(coarse >= low + 0.1 * (high - low)).mean(0) * steps
