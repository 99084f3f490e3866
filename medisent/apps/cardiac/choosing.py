"""Finding the short-axis cine in an exam, by geometry, timing and sequence, and never by name."""

from dataclasses import replace

import numpy as np

from medisent.errors import ImageError
from medisent.io.dicom.fields import plane_affine
from medisent.io.dicom.scans import LISTED, Scan, is_even

SHORT_AXIS_WORDS = ("sax", "sa", "short axis", "short-axis")
#: From the base to the apex of a usual heart, in LPS: to the left, forwards and down.
LONG_AXIS = np.array([0.6, -0.62, -0.5])
#: Cosines: a short axis lies within 50 degrees of that, and 20 of the line where long axes meet.
NEAR_USUAL, NEAR_OWN = 0.64, 0.94
#: Planes nearer than this are one view, and a normal that near an axis of the body is no heart's.
PARALLEL = 0.985
FEWEST_SLICES = 3


def choose_cine(scans: list[Scan]) -> list[Scan]:
    """Return the latest short-axis cine of full length, with any slices that were taken again."""
    if len(scans) == 1:
        return [replace(scans[0], is_chosen=True)]
    cines = list(filter(_is_cine, scans))
    stacks = [scan for scan in cines if len(scan.slices) >= FEWEST_SLICES]
    if not stacks:
        listing = "".join(f"\n  {scan}" for scan in scans[:LISTED])
        raise ImageError(
            f"none of its {len(scans)} scans is a cine of {FEWEST_SLICES} or more slices. Export "
            f"the short-axis cine too, or choose another scan with --series:{listing}"
        )
    views = [scan for scan in cines if len(scan.slices) < FEWEST_SLICES]
    short_axes = [scan for scan in stacks if _is_short_axis(scan, views)]
    stacks = short_axes or stacks
    stacks = [scan for scan in stacks if not scan.frames[0].sequence.has_low_flip] or stacks
    stacks = [scan for scan in stacks if not scan.frames[0].is_derived] or stacks
    reach = max(map(_length_mm, stacks))
    long = [scan for scan in stacks if _length_mm(scan) > reach - _step_mm(scan) / 2]
    chosen = max(long, key=lambda scan: (_is_intact(scan), _last_series(scan)))
    _refuse_blocks_apart(chosen, stacks)
    retakes = [scan for scan in cines if _is_retake(scan, chosen)]
    reason = f"Chosen from {len(scans)} scans"
    if len(stacks) > 1:
        reason += f", as the latest complete one of {len(stacks)} stacks"
    doubt = "" if short_axes else "no cine of this exam lies as a short axis does"
    frames = [frame for scan in (chosen, *retakes) for frame in scan.frames]
    return [Scan(frames, chosen.key, is_chosen=True, reason=f"{reason}.", doubt=doubt)]


def _is_cine(scan: Scan) -> bool:
    """Return whether a scan is a cine.

    Late enhancement, mapping and perfusion follow a pulse, or go on for many beats.
    """
    first = scan.frames[0]
    is_other = first.sequence.is_prepared or first.contrast or scan.spans_many_beats
    return scan.phases > 1 and not (is_other or first.is_flat)


def _is_short_axis(scan: Scan, views: list[Scan]) -> bool:
    """Return whether a cine lies across the usual long axis, or the exam's own long axis."""
    if np.abs(scan.normal).max() > PARALLEL:
        return False
    meetings = (np.cross(a.normal, b.normal) for a in views for b in views)
    axes = [line / length for line in meetings if (length := np.linalg.norm(line)) > 0.5]
    is_across_own = any(abs(scan.normal @ axis) > NEAR_OWN for axis in axes)
    return is_across_own or abs(scan.normal @ LONG_AXIS) > NEAR_USUAL


def _length_mm(scan: Scan) -> float:
    return float(np.ptp(scan.heights))


def _step_mm(scan: Scan) -> float:
    return float(np.median(np.diff(scan.heights)))


def _last_series(scan: Scan) -> int:
    return max(frame.series_number for frame in scan.frames)


def _is_intact(scan: Scan) -> bool:
    is_full = all(len(frames) >= (frames[0].phase_count or scan.phases) for frames in scan.slices)
    return is_full and is_even(scan.heights) and not any(frame.fault for frame in scan.frames)


def _is_retake(scan: Scan, chosen: Scan) -> bool:
    """Return whether a later cine of the same sequence repeats slices of the chosen cine."""
    ours, theirs = chosen.frames[0], scan.frames[0]
    is_alike = ours.sequence == theirs.sequence and ours.is_derived == theirs.is_derived
    if not is_alike or _last_series(scan) <= _last_series(chosen):
        return False
    both = Scan([*chosen.frames, *scan.frames])
    is_parallel = np.linalg.norm(np.cross(scan.normal, chosen.normal)) < 0.01
    return bool(is_parallel and len(scan.slices) < len(both.slices) == len(chosen.slices))


def _refuse_blocks_apart(chosen: Scan, stacks: list[Scan]) -> None:
    """Refuse a cine whose blocks of slices could not be joined.

    A block that could not be joined would leave part of the heart out.
    """
    for other in stacks:
        if other is not chosen and abs(other.normal @ chosen.normal) > PARALLEL:
            centres = [_centre(scan) @ chosen.normal for scan in (other, chosen)]
            if abs(centres[0] - centres[1]) > _length_mm(chosen) / 2:
                raise ImageError(
                    "its short-axis cine is in blocks that make no even stack, and either alone "
                    f"would give too small a heart:\n  {chosen}\n  {other}\nExport any slices "
                    "between them, or resample both into one NIfTI file."
                )


def _centre(scan: Scan) -> np.ndarray:
    first = scan.slices[0][0]
    assert first.plane is not None
    middle = (*(np.array(first.size) / 2), _length_mm(scan) / 2, 1)
    return (plane_affine(first.plane, 1.0) @ middle)[:3]
