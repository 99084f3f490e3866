"""Deciding whether a run's labels are of cardiac cines, and planning their post-processing."""

import re
from collections.abc import Sequence

import numpy as np

from medisent.data.manifests.manifest import Row
from medisent.data.planning.choices import Choice, Choices
from medisent.data.planning.choices.anatomy import NEARLY_ALL
from medisent.data.planning.survey import Facts, structures_by_class

VENTRICLES = {"lv", "myo", "rv"}
#: The classes that are drawn on cines, and the modalities of a heart that are no cine.
OF_A_CINE = re.compile(r"[lr][va]|([lr]v_?)?myo(cardium)?|papillary(_muscles?)?")
NO_CINE = re.compile(
    r"lge|psir|molli|perf|delayed|t1|t2|ecv|pet|spect|(?<![a-z])(de|late)(?![a-z])"
)


def choose_cardiac(rows: Sequence[Row], facts: Sequence[Facts], *, given: bool | None) -> Choices:
    """Plan `model.cardiac`, unless it is `given`, and largest-component post-processing."""
    choices = {"model.cardiac": (heart := _heart(rows, facts))}
    is_whole = np.mean([scan.one_piece for scan in facts]) >= NEARLY_ALL
    if (heart.value if given is None else given) and is_whole:
        choices["model.largest_component"] = Choice(True, "each label shows one heart")
        if structures_by_class(facts).keys() <= VENTRICLES:
            choices["model.each_class"] = Choice(
                True, "each class of a heart is one connected component"
            )
    return choices


def _heart(rows: Sequence[Row], facts: Sequence[Facts]) -> Choice:
    """Return whether the labels are of a heart, with the reason.

    The measures need the name `lv`, but that is also a brain's lateral ventricle.
    """
    structures = structures_by_class(facts)
    if not (ventricles := structures.get("lv")):
        return Choice(False, "no class is called lv")
    with_lv = [
        (row, scan) for row, scan in zip(rows, facts, strict=True) if "lv" in scan.structures
    ]
    if any("cine" in row.modality for row, _ in with_lv):
        return Choice(True, "the class lv is labelled on cines")
    if all(scan.is_prepared or NO_CINE.search(row.modality) for row, scan in with_lv):
        return Choice(False, "the class lv is labelled on a sequence other than a cine")
    if any(row.phase in ("ED", "ES") or scan.frames > 1 for row, scan in with_lv):
        return Choice(True, "the class lv is labelled on cines")
    if others := [name for name in structures if not OF_A_CINE.fullmatch(name)]:
        return Choice(
            False,
            f"{others[0]} is not a class of a cardiac cine; set model.cardiac=true if the scans "
            "are cines",
        )
    walls = [sum(v for name, v in lv.neighbours.items() if "myo" in name) for lv in ventricles]
    if np.median(walls) > 0.5:
        return Choice(True, "the class lv is enclosed by a myocardium class, as in a cardiac cine")
    return Choice(
        False,
        "lv has no myocardium around it, and no scan is known to be a cine; set model.cardiac=true "
        "for a cardiac cine",
        provisional=True,
    )
