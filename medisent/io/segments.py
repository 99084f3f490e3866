"""Named structures, as editors store them, and how they become one value for each voxel."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from medisent.errors import ImageError, MedisentWarning
from medisent.io.names import name_key
from medisent.io.volume import Volume

#: A segment lies inside another that covers this share of it, and grazes it up to that share.
INSIDE, GRAZING = 0.75, 0.1
#: A segment that loses more than this share to those inside it is another drawing of the same.
REPLACED = 0.95
#: The signs that may be all that tells two names apart, and their words. A hyphen is a minus
#: unless it stands between two words, with a gap on both sides or on neither.
SIGNS = {
    r"\+/?-|±": "plus minus",
    r"\N{MINUS SIGN}|-(?=-*(?:$|[)\]/,;]))|(?<![\s_-])-(?=[\s_])|(?<![^\s_(])-(?=[^\W_])": "minus",
    r"\+": "plus", "<=?|≤": "under", ">=?|≥": "over", r"\*": "star", r"\?": "query",
    r"['\N{PRIME}](?=['\N{PRIME}]*$)": "prime",
}  # fmt: skip


class Segment(NamedTuple):
    """A structure's name in a file, and its voxels' value there, if the format has such values."""

    name: str
    number: int | None = None

    @property
    def key(self) -> str:
        """The name as a class would have it.

        Example:
            >>> Segment("Left  Lung (upper)").key, Segment("3").key
            ('left_lung_upper', 'segment_3')
            >>> Segment("node+").key, Segment("node-").key, Segment("lymph-node").key
            ('node_plus', 'node_minus', 'lymph_node')
        """
        name = name_key(self.name)
        for sign, word in SIGNS.items():
            name = re.sub(sign, f" {word} ", name)
        return self._joined(name)

    @property
    def unsigned_key(self) -> str:
        """The `key` without words for signs: `node` for both `node+` and `node-`."""
        return self._joined(name_key(self.name))

    def _joined(self, name: str) -> str:
        key = re.sub(r"[\W_]+", "_", name).strip("_")
        return key if re.search(r"[^\W\d_]", key) else f"segment_{key or self.number}"


class Stroke(NamedTuple):
    """Some voxels of the segment with this index, as flat indices into the scan's 3D grid.

    Attributes:
        frame: Of a cine, if that is known.
    """

    segment: int
    voxels: np.ndarray
    frame: int | None = None


def paint(
    strokes: Iterable[Stroke],
    values: Sequence[int],
    names: Mapping[int, str],
    like: Volume,
    source: Path,
) -> Volume:
    """Paint each segment's value into a label. Where segments are nested, the inner one wins."""
    frames: dict[int | None, dict[int, list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))
    for stroke in strokes:
        frames[stroke.frame][values[stroke.segment]].append(stroke.voxels)
    shape, dtype = like.array.shape[:3], np.min_scalar_type(max(values, default=0))
    masks = {
        frame: _flattened(parts, names, np.zeros(shape, dtype), source)
        for frame, parts in (frames or {None: {}}).items()
    }
    if len(masks) == 1:
        ((frame, array),) = masks.items()
        return Volume(array, like.affine, frame=frame, header=like.header)
    if None in masks:
        raise ImageError(
            f"{source}: some of its parts refer to no image, so their phase is unknown. "
            "Export one segmentation for each phase."
        )
    empty = np.zeros(shape, dtype)
    array = np.stack([masks.get(frame, empty) for frame in range(like.frames)], axis=-1)
    return Volume(array, like.affine, header=like.header)


def _flattened(
    parts: Mapping[int, list[np.ndarray]], names: Mapping[int, str], mask: np.ndarray, source: Path
) -> np.ndarray:
    structures = {value: np.unique(np.concatenate(voxels)) for value, voxels in parts.items()}
    flat = mask.reshape(-1)
    for value, voxels in sorted(structures.items(), key=lambda item: -len(item[1])):
        below, counts = np.unique(flat[voxels], return_counts=True)
        flat[voxels] = value
        if not below.any():
            continue
        covered, other = counts[below > 0].sum(), int(below[(counts * (below > 0)).argmax()])
        shared, share = counts[below == other][0], covered / len(voxels)
        is_inside = share == 1 or shared >= INSIDE * len(voxels)
        both = f"{source}: the segments {names[value]!r} and {names[other]!r} overlap"
        if (share > GRAZING and not is_inside) or shared > REPLACED * len(structures[other]):
            raise ImageError(
                f"{both}, and neither is a part of the other, but a voxel can have one class only. "
                "Choose segments that do not overlap in the manifest's `classes`, give these two "
                "one class there, or subtract one from the other in your editor."
            )
        if share < 1:
            message = f"{both} in {covered} voxels, which go to the smaller, {names[value]!r}."
            warnings.warn(message, MedisentWarning, stacklevel=1)
    return mask
