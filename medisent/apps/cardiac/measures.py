"""Volumes, ejection fractions and mass. `docs/how-to/cardiac.md` defines each."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from medisent.apps.cardiac.cycle import steady_extremes
from medisent.errors import ImageError
from medisent.io.volume import Volume, voxel_ml

LV, MYO, RV = CHAMBERS = "lv", "myo", "rv"
NAMES = {LV: "left ventricle", MYO: "myocardium", RV: "right ventricle"}
MYOCARDIUM_G_PER_ML = 1.05
#: The volume of each of `CHAMBERS` that a mask has, in each of its frames.
Curves = Mapping[str, np.ndarray]
#: The frames of end diastole and end systole.
Phases = tuple[int, int]


class Measures(NamedTuple):
    """One heart's measures. A measure that the masks do not give is NaN, and such a frame None.

    Attributes:
        ed_frame: End diastole, counted from 0: where the left ventricle is largest.
        es_frame: End systole: where it is smallest.
        mass_g: Of the left ventricle's myocardium, at end diastole.
    """

    ed_frame: int | None
    es_frame: int | None
    lv_edv_ml: float
    lv_esv_ml: float
    lv_sv_ml: float
    lv_ef_percent: float
    rv_edv_ml: float
    rv_esv_ml: float
    rv_sv_ml: float
    rv_ef_percent: float
    mass_g: float


#: The measures that are numbers to compare, and what reports call them.
TITLES = {
    "lv_edv_ml": "LV EDV, mL", "lv_esv_ml": "LV ESV, mL", "lv_sv_ml": "LV stroke volume, mL",
    "lv_ef_percent": "LV EF, %", "rv_edv_ml": "RV EDV, mL", "rv_esv_ml": "RV ESV, mL",
    "rv_sv_ml": "RV stroke volume, mL", "rv_ef_percent": "RV EF, %", "mass_g": "LV mass, g",
}  # fmt: skip


def volume_curves(mask: Volume) -> dict[str, np.ndarray]:
    """Return the mL in each frame, for each of `lv`, `myo` and `rv` that the mask has."""
    frames = [mask.at(frame).array for frame in range(mask.frames)]
    return {
        name: np.array([np.count_nonzero(frame == mask.classes[name]) for frame in frames])
        * voxel_ml(mask)
        for name in CHAMBERS
        if name in mask.classes
    }


def find_phases(curves: Curves) -> Phases | None:
    """Return the frames of ED and ES, unless the left ventricle is ever missing or never moves."""
    cavity = curves[LV]
    return (int(cavity.argmax()), int(cavity.argmin())) if 0 < cavity.min() < cavity.max() else None


def find_rv_phases(curves: Curves) -> Phases | None:
    """Return the right ventricle's ED and ES; the left's, if the right is ever missing."""
    phases = find_phases(curves)
    return steady_extremes(curves[RV]) if phases and RV in curves and curves[RV].all() else phases


def measures_at(curves: Curves, phases: Phases | None, rv_phases: Phases | None = None) -> Measures:
    """Return the measures at the ED and ES frames. An empty structure gets no measures."""

    def volumes(name: str) -> list[float]:
        if phases is None or name not in curves:
            return [math.nan] * 2
        frames = rv_phases if name == RV and rv_phases else phases
        return [float(curves[name][frame]) or math.nan for frame in frames]

    ed_frame, es_frame = phases or (None, None)
    values = [
        value
        for full, emptied in map(volumes, (LV, RV))
        for value in (full, emptied, full - emptied, 100 * (1 - emptied / full))
    ]
    return Measures._make([ed_frame, es_frame, *values, volumes(MYO)[0] * MYOCARDIUM_G_PER_ML])


def joined(ed: Curves, es: Curves) -> Curves:
    """Return the curves of two single frames, one after the other."""
    return {name: np.concatenate([ed[name], es[name]]) for name in ed if name in es}


def measure_pair(ed: Curves, es: Curves) -> Measures:
    """Return the measures of two single frames that are known to be ED and ES."""
    return measures_at(joined(ed, es), (0, 1))._replace(ed_frame=None, es_frame=None)


def measure(mask: Volume, es: Volume | None = None) -> Measures:
    """Return the ventricles' volumes and ejection fractions, and the myocardium's mass.

    Args:
        mask: Of a cine, whose ED and ES are then found; or of ED alone, if `es` is given.
            Its `classes` name `lv`, and may name `myo` and `rv`. The right ventricle of a cine is
            measured where it is itself largest and smallest.
        es: The mask at end systole.
    """
    masks = [mask] if es is None else [mask, es]
    if not all(isinstance(given, Volume) and LV in given.classes for given in masks):
        raise ImageError(
            "Measures need a mask with the class `lv`, as `segment` and `read_volume` give. For "
            "another program's mask, name its values: Volume(array, affine, classes={'rv': 1, "
            "'myo': 2, 'lv': 3})."
        )
    if any((given.frames > 1) != (es is None) for given in masks):
        raise ImageError("Give one 4D mask of a whole cine, or two 3D masks: ED, and then ES.")
    if es is not None:
        return measure_pair(volume_curves(mask), volume_curves(es))
    curves = volume_curves(mask)
    return measures_at(curves, find_phases(curves), find_rv_phases(curves))
