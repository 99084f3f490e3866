"""90% prediction intervals for the value that a reference label would give a cardiac measure."""

import math
from collections.abc import Mapping, Sequence

from medisent.apps.cardiac.measures import CHAMBERS, LV, MYO, RV, TITLES, Phases
from medisent.io.volume import Doubt

#: The measures that have one, and the columns of their ends.
BOUNDED = (*TITLES, *(f"{name}_ml" for name in CHAMBERS))
ENDS = tuple(f"{name}_{end}" for name in BOUNDED for end in ("low", "high"))
Intervals = dict[str, tuple[float, float]]


def beat_intervals(
    measures: Mapping[str, float], doubts: Sequence[Doubt], phases: Phases, rv_phases: Phases | None
) -> Intervals:
    """Return the intervals of `Measures`, taking the errors at ED and ES as independent."""
    found = {"mass_g": _scaled(measures["mass_g"], _margin(doubts[phases[0]], MYO))}
    for name, frames in ((LV, phases), (RV, rv_phases or phases)):
        full, emptied, stroke = (measures[f"{name}_{key}_ml"] for key in ("edv", "esv", "sv"))
        at_ed, at_es = (_margin(doubts[frame], name) for frame in frames)
        reach = math.hypot(full * at_ed, emptied * at_es)
        least_left, most_left = _scaled(emptied / full, math.hypot(at_ed, at_es))
        found |= {
            f"{name}_edv_ml": _scaled(full, at_ed),
            f"{name}_esv_ml": _scaled(emptied, at_es),
            f"{name}_sv_ml": (stroke - reach, stroke + reach),
            f"{name}_ef_percent": (100 * (1 - most_left), 100 * (1 - least_left)),
        }
    return found


def frame_intervals(volumes_ml: Mapping[str, float], doubt: Doubt) -> Intervals:
    """Return the intervals of a single frame's volumes, which are given by class."""
    return {f"{name}_ml": _scaled(ml, _margin(doubt, name)) for name, ml in volumes_ml.items()}


def as_columns(intervals: Intervals) -> dict[str, float]:
    """Return the intervals' bounds as table columns, named as in `ENDS`."""
    return {
        f"{name}_{end}": value
        for name, ends in intervals.items()
        for end, value in zip(("low", "high"), ends, strict=True)
    }


def _margin(doubt: Doubt, name: str) -> float:
    return math.log(doubt.volume_factors.get(name, math.nan))


def _scaled(value: float, margin: float) -> tuple[float, float]:
    return value * math.exp(-margin), value * math.exp(margin)
