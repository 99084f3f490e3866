"""Which classes the labels show to be organs, of which a body has only one."""

from collections.abc import Sequence

import numpy as np

from medisent.data.planning.choices import Choice, Choices
from medisent.data.planning.survey import Facts, structures_by_class

#: The fewest labels from which a class can be told to be an organ, and the share that must agree.
FEWEST, NEARLY_ALL = 5, 0.9
#: An organ's volume varies by less than this factor between its quartiles, and the way to another
#: class by less than this share of its length. Lesions vary far more.
VOLUME_SPREAD, PLACE_SPREAD = 2.0, 0.3


def choose_anatomy(facts: Sequence[Facts]) -> Choices:
    """Plan the post-processing, which removes components only of classes that are single organs."""
    organs = [name for name in structures_by_class(facts) if _is_organ(name, facts)]
    reason = (
        "each of these classes is one piece of a steady size and place, so a distant, uncertain "
        "piece is an error"
    )
    return {
        "model.largest_component": Choice(False, "a second component may be a real finding"),
        "model.each_class": Choice(False, "a second component of a class may be a real finding"),
        "model.organs": Choice(
            organs, reason if organs else "no class is known to be a single organ"
        ),
    }


def _is_organ(name: str, facts: Sequence[Facts]) -> bool:
    found = [scan.structures[name] for scan in facts if name in scan.structures]
    if len(found) < FEWEST or np.mean([each.is_whole for each in found]) < NEARLY_ALL:
        return False
    small, large = np.percentile([each.volume_ml for each in found], (25, 75))
    others = {other for scan in facts for other in scan.structures} - {name}
    return bool(large < VOLUME_SPREAD * small) and any(
        _keeps_its_place(name, other, facts) for other in others
    )


def _keeps_its_place(name: str, other: str, facts: Sequence[Facts]) -> bool:
    """Return whether a class keeps a steady distance from another class.

    Classes that touch say nothing: the parts of a tumour move together.
    """
    both = [scan.structures for scan in facts if {name, other} <= scan.structures.keys()]
    if len(both) < FEWEST or np.mean([other in found[name].neighbours for found in both]) > 0.5:
        return False
    offsets = np.array([found[name].centre_mm - found[other].centre_mm for found in both])
    usual = np.median(offsets, axis=0)
    strays = np.linalg.norm(offsets - usual, axis=1)
    return bool(np.percentile(strays, 75) < PLACE_SPREAD * np.linalg.norm(usual))
