"""Nuclear medicine files, which place their frames by vectors of indices and not by positions."""

from typing import NamedTuple

from pydicom import Dataset

from medisent.io.dicom.fields import Fields, Plane, plane_affine

#: Each value of these vectors is a scan of its own.
SCAN_VECTORS = {
    "EnergyWindowVector": "energy window", "DetectorVector": "detector",
    "RRIntervalVector": "R-R interval",
}  # fmt: skip
#: Together these vectors order the frames in time, the slowest first.
TIME_VECTORS = ("PhaseVector", "TimeSliceVector", "TimeSlotVector")


class NuclearFrame(NamedTuple):
    """One frame's entries in the frame vectors of a nuclear medicine image.

    Attributes:
        plane: Its place in the patient; None for a planar image.
        scan: Names its energy window, detector or R-R interval, if the file has several.
        time: Its rank in time, from 0.
    """

    plane: Plane | None
    scan: str
    time: int


class UnplacedError(Exception):
    """The frames make no scan. The message says why, in words that follow the file's name."""


def nuclear_frames(dataset: Dataset, count: int) -> list[NuclearFrame]:
    """Return the frames of a reconstructed SPECT or a planar scintigram (DICOM PS3.3, C.8.4)."""
    top = Fields(dataset)
    kind = top.text("ImageType").upper()
    if "RECON" not in kind and ("TOMO" in kind or top.numbers("AngularViewVector")):
        raise UnplacedError(
            "holds the projections of a SPECT, not its slices. Export the reconstructed series, "
            "whose image type is RECON TOMO"
        )
    names = [*SCAN_VECTORS, *TIME_VECTORS, "SliceVector"]
    vectors = {name: values for name in names if (values := top.numbers(name))}
    if "RECON" in kind and not any(len(set(values)) > 1 for values in vectors.values()):
        vectors["SliceVector"] = tuple(range(1, count + 1))
    is_indexed = count == 1 or len(set(zip(*vectors.values(), strict=False))) == count
    if not is_indexed or any(len(values) != count for values in vectors.values()):
        raise UnplacedError(f"does not index each of its {count} frames. Export it again")
    varying = {name: values for name, values in vectors.items() if len(set(values)) > 1}
    scans = [
        ", ".join(f"{word} {varying[v][n]:g}" for v, word in SCAN_VECTORS.items() if v in varying)
        for n in range(count)
    ]
    times = [tuple(varying[v][n] for v in TIME_VECTORS if v in varying) for n in range(count)]
    ranks = {time: rank for rank, time in enumerate(sorted(set(times)))}
    planes: list[Plane] | list[None] = [None] * count
    if "SliceVector" in vectors:
        planes = _planes(dataset, vectors["SliceVector"])
    return [
        NuclearFrame(*frame)
        for frame in zip(planes, scans, map(ranks.__getitem__, times), strict=True)
    ]


def _planes(dataset: Dataset, slice_numbers: tuple[float, ...]) -> list[Plane]:
    """Return the position and orientation of each SPECT slice.

    The spacing is along the first slice's normal, and negative if the slices run against it.
    """
    fields = Fields(*(dataset.get("DetectorInformationSequence") or [])[:1], dataset)
    first, step_mm = fields.plane(), fields.number("SpacingBetweenSlices", 0.0)
    if first is None or (not step_mm and max(slice_numbers) > 1):
        lacking = (
            "signed SpacingBetweenSlices" if first else "position, orientation or pixel spacing"
        )
        raise UnplacedError(
            f"is a SPECT with no {lacking}, so the places of its slices are unknown. Export it "
            "again with that field kept, or as NIfTI from the workstation that reconstructed it"
        )
    affine = plane_affine(first, step_mm)
    return [
        first._replace(position=tuple((affine @ (0, 0, number - 1, 1))[:3].tolist()))
        for number in slice_numbers
    ]
