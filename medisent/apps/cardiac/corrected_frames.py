"""ED and ES of a corrected cine. People correct those frames alone, so edited frames count first.

The largest and smallest volumes of all frames would not do: a correction that shrinks ED would
hand ED to an unedited neighbour, and so be left out.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from medisent.apps.cardiac.checks import listed
from medisent.apps.cardiac.measures import (
    LV,
    MYO,
    RV,
    Curves,
    Phases,
    find_phases,
    find_rv_phases,
)

#: An edited frame stands for ED or ES if the model's volume there was this near the model's
#: extreme, as a share of its stroke volume.
NEAR = 0.15
#: The frames around a measured one are unlike ED or ES if they lie this far from the extreme.
FAR = 0.4
Counts = Mapping[str, Sequence[int]]


class MeasuredFrames(NamedTuple):
    """ED and ES of each ventricle, and flags for corrections that may not affect the measures."""

    lv: Phases | None
    rv: Phases | None
    flags: Sequence[str] = ()


def frames_after_correction(
    curves: Curves, voxels: Counts, predicted: Counts, corrected: Collection[int]
) -> MeasuredFrames:
    """Return the frames in which to measure a corrected cine.

    Args:
        curves: The volumes as they are counted now.
        voxels: Each class's voxels in each frame of the corrected mask.
        predicted: The same of the model's mask. If empty, the unedited frames stand in for it.
        corrected: The frames that a person has changed.
    """
    frames, edited = np.arange(len(curves[LV])), sorted(corrected)
    kept = np.setdiff1d(frames, edited)
    if not kept.size:
        return MeasuredFrames(find_phases(curves), find_rv_phases(curves))
    around = {n: np.interp(frames, kept, c[kept], period=len(frames)) for n, c in curves.items()}
    before = around
    if predicted:  # in mL as they are counted, which may leave out the papillary muscles
        before = {n: np.array(predicted[n]) * _ml_per_voxel(curves[n], voxels[n]) for n in curves}
        before = {n: np.where(np.isin(frames, kept), curves[n], before[n]) for n in curves}

    def changed(*names: str) -> list[int]:
        known = [name for name in names if name in predicted]
        return [
            f for f in edited if not known or any(voxels[n][f] != predicted[n][f] for n in known)
        ]

    lv = _phases(curves[LV], before[LV], find_phases(before), changed(LV, MYO))
    rv = lv
    if lv and RV in curves:
        rv = _phases(curves[RV], before[RV], find_rv_phases(before), changed(RV), lv) or lv
    flags = [*unmeasured(edited, lv, rv), *_misplaced(around[LV], lv, edited)]
    return MeasuredFrames(lv, rv, flags)


def _ml_per_voxel(curve: np.ndarray, voxels: Sequence[int]) -> float:
    return float(curve.sum() / (sum(voxels) or 1))


def _phases(
    now: np.ndarray,
    before: np.ndarray,
    earlier: Phases | None,
    edited: list[int],
    offered: Phases | None = None,
) -> Phases | None:
    """Return one ventricle's ED and ES. An edit in one of the `offered` frames counts as near."""
    found = []
    for phase, pick in enumerate((max, min)):
        candidates = [frame for frame in edited if now[frame]]
        if earlier:
            reach = NEAR * abs(before[earlier[0]] - before[earlier[1]])
            near = [
                frame for frame in edited if abs(before[frame] - before[earlier[phase]]) <= reach
            ]
            near += [offered[phase]] if offered and offered[phase] in edited else []
            candidates += near or [earlier[phase]]
        found.append(pick(candidates, key=now.__getitem__, default=0))
    return (found[0], found[1]) if now[found[0]] > now[found[1]] > 0 else None


def unmeasured(edited: Collection[int], lv: Phases | None, rv: Phases | None) -> list[str]:
    """Flag edits that change no ejection fraction, while ED or ES is still the model's own."""
    idle = sorted(set(edited) - {*(lv or ()), *(rv or ())})
    if not lv or not idle or set(lv) <= set(edited):
        return []
    return [
        f"Unmeasured correction: the edits in {listed(idle, 'frame')} change no ejection "
        f"fraction, since ED is frame {lv[0]} and ES is frame {lv[1]}. Correct those frames, or "
        "choose others with `medisent measure --ed --es`."
    ]


def _misplaced(around: np.ndarray, lv: Phases | None, edited: list[int]) -> list[str]:
    """Return the flag for a corrected frame that may not be the true ED or ES.

    The model may have taken a frame for ED or ES only because of the corrected error.
    """
    if not lv or len(around) - len(edited) < 8:
        return []
    return [
        f"Doubtful phase: {name} is the corrected frame {frame}, but the frames around it are far "
        f"from {name}. Check the volume curve, and choose with `medisent measure --ed --es`."
        for name, frame, extreme in zip(("ED", "ES"), lv, (around.max(), around.min()), strict=True)
        if abs(around[frame] - extreme) > FAR * np.ptp(around)
    ]
