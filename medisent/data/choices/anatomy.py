"""What the labels show of their anatomy: a heart, or organs of which a body has only one."""

import re
from collections.abc import Sequence

import numpy as np

from medisent.data.choices import Choice, Choices
from medisent.data.manifest import Row
from medisent.data.survey import Facts, structures_by_class

#: The fewest labels from which a class can be told to be an organ, and the share that must agree.
FEWEST, NEARLY_ALL = 5, 0.9
#: An organ's volume varies by less than this factor between its quartiles, and the way to another
#: class by less than this share of its length. Lesions vary far more.
VOLUME_SPREAD, PLACE_SPREAD = 2.0, 0.3
VENTRICLES = {"lv", "myo", "rv"}
#: The classes that are drawn on cines, and the modalities of a heart that are no cine.
OF_A_CINE = re.compile(r"[lr][va]|([lr]v_?)?myo(cardium)?|papillary(_muscles?)?")
NO_CINE = re.compile(
    r"lge|psir|molli|perf|delayed|t1|t2|ecv|pet|spect|(?<![a-z])(de|late)(?![a-z])"
)
UNDECIDED = "lv has no myocardium around it and is on no cine; set this for a cardiac cine"


def choose_anatomy(rows: Sequence[Row], facts: Sequence[Facts], *, cardiac: bool | None) -> Choices:
    """Plan the clean-up and the cardiac measures, from labelled rows and their facts.

    Pieces are removed only where a second one cannot be a finding.
    """
    heart = _heart(rows, facts)
    whole = np.mean([scan.one_piece for scan in facts]) >= NEARLY_ALL
    largest = Choice(False, "a second piece may be a finding")
    if (heart.value if cardiac is None else cardiac) and whole:
        largest = Choice(True, "the labels are of one heart each")
    each = Choice(False, "a second piece of a class may be a finding")
    if largest.value and structures_by_class(facts).keys() <= VENTRICLES:
        each = Choice(True, "a heart has one of each")
    organs = [name for name in structures_by_class(facts) if _is_organ(name, facts)]
    reason = "each is one piece of a steady size and place, so a far, uncertain piece is a mistake"
    return {
        "model.cardiac": heart,
        "model.largest_component": largest,
        "model.each_class": each,
        "model.organs": Choice(organs, reason if organs else "no class is known to be single"),
    }


def _heart(rows: Sequence[Row], facts: Sequence[Facts]) -> Choice:
    """The measures need the name `lv`, but that is also a brain's lateral ventricle."""
    structures = structures_by_class(facts)
    if not (ventricles := structures.get("lv")):
        return Choice(False, "no class is called lv")
    with_lv = [
        (row, scan) for row, scan in zip(rows, facts, strict=True) if "lv" in scan.structures
    ]
    if any("cine" in row.modality for row, _ in with_lv):
        return Choice(True, "lv is labelled on cines")
    if all(scan.is_prepared or NO_CINE.search(row.modality) for row, scan in with_lv):
        return Choice(False, "lv is labelled on another sequence than a cine")
    if any(row.phase in ("ED", "ES") or scan.frames > 1 for row, scan in with_lv):
        return Choice(True, "lv is labelled on cines")
    if others := [name for name in structures if not OF_A_CINE.fullmatch(name)]:
        return Choice(False, f"{others[0]} is no class of a cine; set this if the scans are cines")
    walls = [sum(v for name, v in lv.neighbours.items() if "myo" in name) for lv in ventricles]
    if np.median(walls) > 0.5:
        return Choice(True, "lv lies within a myocardium")
    return Choice(False, UNDECIDED)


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
    """Classes that touch say nothing: the parts of a tumour move together."""
    both = [scan.structures for scan in facts if {name, other} <= scan.structures.keys()]
    if len(both) < FEWEST or np.mean([other in found[name].neighbours for found in both]) > 0.5:
        return False
    offsets = np.array([found[name].centre_mm - found[other].centre_mm for found in both])
    usual = np.median(offsets, axis=0)
    strays = np.linalg.norm(offsets - usual, axis=1)
    return bool(np.percentile(strays, 75) < PLACE_SPREAD * np.linalg.norm(usual))
