"""A scan's reference and its prediction, in the classes that both have."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from medisent.data.classes import (
    IGNORED,
    ClassValues,
    class_names,
    label_values,
    numbered_classes,
    to_indices,
)
from medisent.data.loading import RowReader, first_channel
from medisent.data.manifest import Row
from medisent.errors import ManifestError, MedisentWarning
from medisent.evaluation.masks import MaskFolder
from medisent.io.volume import Volume
from medisent.metrics.segmentation import dice
from medisent.tasks.inputs import Input

if TYPE_CHECKING:
    from medisent.tasks.model import Model


class Pair(NamedTuple):
    """An image, with its reference and prediction as indices into `names`.

    Attributes:
        extras: Further columns of `scores.csv`, with a value for each class.
        mask: The prediction as it was given, with its flags.
    """

    image: Volume
    reference: np.ndarray
    prediction: np.ndarray
    names: list[str]
    extras: dict[str, list[float]]
    mask: Volume


def predict(own: Input, source: MaskFolder | Model, reader: RowReader) -> Pair:
    """Read or make the prediction. For a registration, that is the moving scan's warped label."""
    row, channels, registration = own.row, own.read(reader), None
    label = reader.label(row).array
    given: ClassValues
    if isinstance(source, MaskFolder):
        mask, given = source.read(row, reader.whole(row))
    elif own.moving:
        scans = reader.channels(own.moving)[0], channels[0]
        registration = source.register(*scans, modality=own.moving.modality)
        mask = registration.warp_label(moving := reader.label(own.moving))
        given = own.moving.classes or numbered_classes(label_values(moving.array))
    else:
        mask = source.segment(channels, modality=row.modality)
        given = {name: (value,) for name, value in source.classes.items()}
    classes, given, names = _shared_classes(row, label, given)
    reference = to_indices(label, classes, names)

    def indices(mask: Volume) -> np.ndarray:
        return to_indices(mask.array, given, names) * (reference != IGNORED)

    extras = {}
    if registration:
        before = indices(registration.warp_label(moving, displaced=False))
        extras = {
            "dice_before": [dice(before == n, reference == n) for n in range(1, len(names) + 1)],
            "folded_share": [registration.folded_share] * len(names),
        }
    return Pair(first_channel(channels), reference, indices(mask), names, extras, mask)


def _shared_classes(
    row: Row, label: np.ndarray, given: ClassValues
) -> tuple[ClassValues, ClassValues, list[str]]:
    """Return the label's classes, the prediction's, and the names that they share."""
    classes = row.classes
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
