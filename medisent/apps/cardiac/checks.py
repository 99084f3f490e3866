"""Flags for a mask that does not look like a heart. They need no reference.

Each flag is a sentence that starts with its kind and a colon, and ends with what to check.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from scipy import ndimage

from medisent.apps.cardiac.coverage import coverage_flags
from medisent.apps.cardiac.measures import (
    LV,
    MYO,
    MYOCARDIUM_G_PER_ML,
    NAMES,
    RV,
    Curves,
    Phases,
    find_phases,
    find_rv_phases,
    joined,
    measures_at,
    volume_curves,
)
from medisent.apps.segmentation.doubt import EXPECTED
from medisent.data.cleanup import bounding_box
from medisent.data.orientation import Orientation
from medisent.io.volume import Volume

#: The numbers behind the flags of `appearance`, in a mask's `checks`; and all that tables list.
STYLE, RESTYLED = "style_distance", "restyled_dice"
CHECKS = EXPECTED, STYLE, RESTYLED
#: The share of a structure that may lie apart from its largest piece.
STRAY_SHARE = 0.1
#: The share of the predicted foreground that post-processing may remove without a flag.
REMOVED_SHARE = 0.3
#: The share of the cavity's edge that may lack myocardium, in a slice that is not at either end.
OPEN_SHARE = 0.1
#: In one frame of an adult, diseased hearts included.
PLAUSIBLE_ML = {LV: (8, 600), MYO: (25, 450), RV: (8, 550)}
PLAUSIBLE_EDV_ML, PLAUSIBLE_EF_PERCENT = 40, (5, 90)
#: The most that the myocardium's volume may differ between ED and ES, as a ratio.
MUSCLE_RATIO = 1.5
#: How far a frame's LV may lie outside its neighbours' range, as a share of the largest.
JUMP_SHARE = 0.15


def listed(numbers: Iterable[int], noun: str) -> str:
    """Return numbers as text for a message, such as `1, 2 and 5`.

    Example:
        >>> listed([2], "slice"), listed(range(9), "frame")
        ('slice 2', 'frames 0, 1, 2, 3, 4 and 4 more')
    """
    ordered = sorted(numbers)
    more = f" and {len(ordered) - 5} more" * (len(ordered) > 5)
    return f"{noun}{'s' * (len(ordered) > 1)} {', '.join(map(str, ordered[:5]))}{more}"


def shape_flags(
    mask: Volume, phases: Phases | None = None, rv_phases: Phases | None = None
) -> list[str]:
    """Return the flags of a mask with the class `lv`. Shapes in a cine are checked at ED and ES.

    Those frames are found from the volumes, unless `phases` and `rv_phases` give them.
    """
    curves = volume_curves(mask)
    phases, flags = phases or find_phases(curves), list(_missing(curves))
    rv_phases = rv_phases or (find_rv_phases(curves) if mask.frames > 2 else None)
    frames = {"": 0}
    if mask.frames > 1:
        frames = {f" in frame {frame}": frame for frame in phases or [int(curves[LV].argmax())]}
    order = Orientation.of(mask).order
    for where, frame in frames.items():
        array = mask.at(frame).array.transpose(order)  # slices keep the file's numbers
        parts = {name: array == mask.classes[name] for name in curves if curves[name][frame]}
        flags += [*_broken(parts, where), *_open_ring(parts, where)]
    flags += coverage_flags(mask, list(frames.values()))
    return flags + _implausible(
        [*_odd_sizes(curves, frames), *_odd_beat(curves, phases, rv_phases)]
    )


def pair_flags(ed: Curves, es: Curves) -> list[str]:
    """Return the flags that need both the ED mask and the ES mask of one heart."""
    return _implausible(list(_odd_beat(joined(ed, es), (0, 1), None)))


def _implausible(findings: Sequence[str]) -> list[str]:
    return [
        f"Implausible volumes: {'; '.join(findings)}. Check the contours, that the slices cover "
        "the heart from base to apex, and the voxel size in the header."
    ] * bool(findings)


def removal_flags(removed: Sequence[float]) -> list[str]:
    """Return a flag if post-processing removed enough of a frame to have kept the wrong part."""
    if max(removed) <= REMOVED_SHARE:
        return []
    return [
        f"Split structure: {max(removed):.0%} of what looked like a heart lay apart from the rest, "
        "and was removed. Check that the part that was kept is the heart, and all of it."
    ]


def _missing(curves: Curves) -> Iterator[str]:
    for name, curve in curves.items():
        if not curve.all():
            where = f" in {listed(np.flatnonzero(curve == 0), 'frame')}" * bool(curve.any())
            yield (
                f"Missing structure: no {NAMES[name]} was found{where}. Check that this is a "
                "short-axis scan that shows it."
            )


def _broken(parts: dict[str, np.ndarray], where: str) -> Iterator[str]:
    """Return the flags for a structure that skips a slice or is in several parts.

    A skipped slice also splits a structure, and is the more exact thing to say.
    """
    skipped: dict[str, list[int]] = {}
    for name, part in parts.items():
        box = bounding_box(part)
        cropped = part[box]
        if gaps := (np.flatnonzero(~cropped.any((0, 1))) + box[2].start + 1).tolist():
            skipped[NAMES[name]] = gaps
            continue
        sizes = np.bincount(ndimage.label(cropped, np.ones((3, 3, 3)))[0][cropped])
        if (stray := 1 - sizes.max() / sizes.sum()) > STRAY_SHARE:
            yield (
                f"Split structure: {stray:.0%} of the {NAMES[name]} lies apart from the rest"
                f"{where}. Check for slices that are out of line, and for other tissue in the mask."
            )
    if skipped:
        slices = listed({n for gaps in skipped.values() for n in gaps}, "slice")
        yield (
            f"Skipped slice: there is no {' or '.join(skipped)} in {slices}{where}, but there is "
            "on both sides, so volumes are too low. Check for artefacts there."
        )


def _open_ring(parts: dict[str, np.ndarray], where: str) -> Iterator[str]:
    """Return the flag for a myocardium that does not enclose the cavity.

    The slices at the ends are left out: at the base, the outflow tract opens the ring.
    """
    if LV not in parts or MYO not in parts:
        return
    opened = []
    for index in np.flatnonzero(parts[LV].any((0, 1)))[1:-1]:
        cavity = parts[LV][..., index]
        edge = ndimage.binary_dilation(cavity) & ~cavity
        if (edge & ~parts[MYO][..., index]).sum() > OPEN_SHARE * edge.sum():
            opened.append(int(index) + 1)
    if opened:
        yield (
            f"Open ring: the myocardium does not enclose the cavity in {listed(opened, 'slice')}"
            f"{where}. Check the wall there, on which the mass depends."
        )


def _odd_sizes(curves: Curves, frames: dict[str, int]) -> Iterator[str]:
    for name, curve in curves.items():
        low, high = PLAUSIBLE_ML[name]
        for where, frame in frames.items():
            if curve[frame] and not low <= curve[frame] <= high:
                yield f"the {NAMES[name]} measures {curve[frame]:.0f} mL{where}"


def _odd_beat(curves: Curves, phases: Phases | None, rv_phases: Phases | None) -> Iterator[str]:
    cavity = curves[LV]
    if phases is None:
        if len(cavity) > 1 and cavity.all():
            yield "the left ventricle does not beat"
        return
    measures = measures_at(curves, phases, rv_phases)
    low, high = PLAUSIBLE_EF_PERCENT
    if PLAUSIBLE_ML[LV][0] <= measures.lv_edv_ml < PLAUSIBLE_EDV_ML:
        yield f"the left ventricle holds only {measures.lv_edv_ml:.0f} mL at ED"
    for name, fraction in ((LV, measures.lv_ef_percent), (RV, measures.rv_ef_percent)):
        if fraction < low or fraction > high:
            yield f"the {NAMES[name]}'s ejection fraction is {fraction:.0f}%"
    if MYO in curves:
        muscle = curves[MYO][list(phases)] * MYOCARDIUM_G_PER_ML
        if 0 < MUSCLE_RATIO * muscle.min() < muscle.max():
            yield f"the myocardium weighs {muscle[0]:.0f} g at ED, but {muscle[1]:.0f} g at ES"
    if len(cavity) >= 10:  # with fewer frames, a true peak stands out as much
        smooth = ndimage.median_filter(cavity, 3, mode="wrap")
        if (jumps := np.flatnonzero(abs(cavity - smooth) > JUMP_SHARE * cavity.max())).size:
            yield f"the left ventricle's volume jumps in {listed(jumps, 'frame')}"
