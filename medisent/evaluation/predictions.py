"""A scan's reference and its prediction, in the classes that both have."""

import warnings
from typing import NamedTuple

import numpy as np

from medisent.data.loading import first_channel
from medisent.data.manifests.classes import (
    IGNORED,
    ClassValues,
    class_names,
    label_values,
    numbered_classes,
    to_indices,
)
from medisent.data.manifests.manifest import Row
from medisent.data.manifests.regions import is_unnamed_part, regions_within
from medisent.data.sparse import known_indices
from medisent.errors import ManifestError, MedisentWarning
from medisent.io.segments import Segment
from medisent.io.volume import Volume


class Certainty(NamedTuple):
    """Each voxel's probability of the mask's class, and one minus its highest probability."""

    confidence: np.ndarray
    uncertainty: np.ndarray


class Pair(NamedTuple):
    """An image, with its reference and prediction as indices into `names`.

    Attributes:
        extras: Further columns of `scores.csv`, with a value for each class.
        mask: The prediction as it was given, with its flags.
        is_sparse: Whether the reference skips slices, so that it has no surface and no volume.
        certainty: The model's, if the reference labels all of its classes.
    """

    image: Volume
    reference: np.ndarray
    prediction: np.ndarray
    names: list[str]
    extras: dict[str, list[float]]
    mask: Volume
    is_sparse: bool = False
    certainty: Certainty | None = None


def scored_structures(row: Row, names: list[str]) -> dict[str, list[int]]:
    """Return the indices into `names` of each region and class to score, counted from 1.

    The parts of regions that have no name of their own are not scored, as in nnU-Net.
    """
    regions = regions_within(row.regions, names)
    classes = {name: (name,) for name in names if not is_unnamed_part(name, regions)}
    return {
        name: [names.index(n) + 1 for n in parts] for name, parts in (regions | classes).items()
    }


def compare(
    row: Row, channels: list[Volume], label: Volume, mask: Volume, mask_classes: ClassValues
) -> Pair:
    """Number a row's label and a predicted mask alike. Voxels that the label ignores are blank."""
    label_classes, mask_classes, names = _shared_classes(row, label.array, mask_classes)
    reference, skipped = known_indices(row, label, channels, label_classes, names)
    prediction = to_indices(mask.array, mask_classes, names) * (reference != IGNORED)
    return Pair(first_channel(channels), reference, prediction, names, {}, mask, bool(skipped))


def _shared_classes(
    row: Row, label: np.ndarray, given: ClassValues
) -> tuple[ClassValues, ClassValues, list[str]]:
    """Return the label's classes, the prediction's, and the names that they share."""
    classes = row.classes
    # A segment `node+` of a mask's file is the class `node_plus`, however the row spells that.
    spelt = {Segment(name).key: name for name in classes}
    given = {n if n in classes else spelt.get(Segment(n).key, n): v for n, v in given.items()}
    if not classes:  # such a row marks every numbered class, even one absent from its label
        numbered = {n: (int(n[6:]),) for n in given if n.startswith("class_") and n[6:].isdigit()}
        classes = numbered | numbered_classes(label_values(label))
        given = dict.fromkeys(classes, ()) | given if len(numbered) == len(given) else given
        classes = classes or {"class_1": (1,)}
        given = given or classes
    names = [name for name in class_names(classes) if name in given]
    if not names:
        raise ManifestError(
            f"{row.place}: labels {', '.join(class_names(classes))}, but the prediction has "
            f"{', '.join(given)}. Classes match by name: correct the `classes` column."
        )
    if lacking := [name for name in class_names(classes) if name not in given]:
        message = f"The predictions have no class {', '.join(lacking)}, so it is not scored."
        warnings.warn(message, MedisentWarning, stacklevel=1)
    return classes, given, names
