"""One pass over a manifest's files, which gathers each scan's statistics and finds faults."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from medisent import limits
from medisent.data.cleanup import largest_component
from medisent.data.loading import RowReader, first_channel, is_absent
from medisent.data.manifests.classes import class_names, label_values, numbered_classes
from medisent.data.manifests.manifest import Row
from medisent.data.orientation import Orientation
from medisent.data.planning.structures import Structure, describe_structures
from medisent.data.sparse import known_indices
from medisent.data.units import Units, sample, units_of
from medisent.errors import ImageError, ManifestError
from medisent.io.volume import voxel_digest

#: A label is one piece if its largest connected part holds this share of its voxels.
ONE_PIECE = 0.98


class Facts(NamedTuple):
    """The shape, spacing, intensities and structures of a row's scan, with the slice axis last.

    Attributes:
        span: The image's values, but for the lowest and the highest half percent.
        one_piece: Whether the label's classes together are one connected piece.
        units: Of each channel; None for one that is missing.
        structures: The classes that the label holds.
        skipped: How many slices of the label were left undrawn.
        is_prepared: Whether its DICOM headers show an inversion pulse, as in LGE and in no cine.
    """

    shape: tuple[int, ...]
    spacing_mm: tuple[float, ...]
    frames: int
    image_digest: str
    label_digest: str = ""
    values: tuple[int, ...] = ()
    one_piece: bool = True
    span: tuple[float, float] = (0.0, 1.0)
    units: tuple[Units | None, ...] = ()
    structures: Mapping[str, Structure] = {}
    skipped: int = 0
    is_prepared: bool = False


def survey_row(row: Row, reader: RowReader, *, suv: bool = False) -> Facts:
    """Read and check a manifest row's files. With `suv`, a DICOM PET's statistics are in SUV."""
    channels = reader.channels(row)
    image, orientation = first_channel(channels), Orientation.of(channels[0])
    if image.array.min() == image.array.max():
        raise ImageError(f"{row.place}: {row.image} is blank. Export it again, or remove the row.")
    units = tuple(None if is_absent(volume) else units_of(volume, suv=suv) for volume in channels)
    scales = [1.0 if found is None else found.to_suv for found in units]
    voxels = np.sort(sample(image.array)) * scales[channels.index(image)]
    frames = getattr(image.header, "frames", None)
    facts = Facts(
        orientation.shape,
        orientation.spacing_mm,
        image.frames,
        " ".join(map(voxel_digest, channels)),
        span=(float(voxels[len(voxels) // 200]), float(voxels[-1 - len(voxels) // 200])),
        units=units,
        is_prepared=bool(frames and frames[0][0].sequence.is_prepared),
    )
    if row.label is None:
        return facts
    label = reader.label(row)
    values = label_values(label.array)
    if len(values) > limits.MAX_CLASSES:
        raise ManifestError(
            f"{row.place}: {row.label} holds {len(values)} values, over the limit of "
            f"{limits.MAX_CLASSES} classes. Check that it is a label and not an image."
        )
    classes = row.classes or numbered_classes(values)
    indices, skipped = known_indices(row, label, channels, classes, names := class_names(classes))
    arrays = [orientation.apply((image if is_absent(v) else v).at(0).array) for v in channels]
    arrays = [a if scale == 1 else a * scale for a, scale in zip(arrays, scales, strict=True)]
    foreground = indices > 0
    return facts._replace(
        label_digest=voxel_digest(label),
        values=tuple(values),
        skipped=skipped,
        one_piece=bool(largest_component(foreground).sum() >= ONE_PIECE * foreground.sum()),
        structures=describe_structures(
            orientation.apply(indices), names, arrays, orientation.spacing_mm
        ),
    )


def structures_by_class(facts: Sequence[Facts]) -> dict[str, list[Structure]]:
    """Return each class's structure in every scan that has it."""
    found: dict[str, list[Structure]] = {}
    for scan in facts:
        for name, structure in scan.structures.items():
            found.setdefault(name, []).append(structure)
    return found


def identical_images(rows: Sequence[Row], facts: Sequence[Facts]) -> list[tuple[Row, Row]]:
    """Return pairs of rows that have identical images but different subjects."""
    first: dict[str, Row] = {}
    pairs = [
        (row, first.setdefault(f.image_digest, row)) for row, f in zip(rows, facts, strict=True)
    ]
    return [(row, other) for row, other in pairs if row.person != other.person]


def leak_message(row: Row, other: Row) -> str:
    """Return the message for two rows in different splits that hold the same image."""
    return (
        f"{row.place}: this {row.split or 'unmarked'} image is identical to the "
        f"{other.split or 'unmarked'} image of {other.place}, which would inflate the scores. "
        "Remove one, or put both in one split."
    )
