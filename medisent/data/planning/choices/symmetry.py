"""Whether patches may be mirrored and turned freely, from where the labels lie."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from medisent.data.planning.choices import Choice, Choices
from medisent.data.planning.survey import Facts, structures_by_class

#: A layout is the rule if this share of the scans has it.
RULE = 0.85
#: Two classes are alike within these: a ratio of volumes, a difference in the share of the outline
#: along other classes, and one in brightness as a share of the scan's range.
VOLUMES, OUTLINES, BRIGHTNESS = 2.5, 0.3, 0.2
SIDES = {"left": "right", "l": "r", "lt": "rt"}


def choose_symmetry(facts: Sequence[Facts], dims: int) -> Choices:
    """Choose mirroring and rotation, which must not turn a class into its left-right twin."""
    if reason := _twins(facts) or _twins_apart(facts) or _named_sides(facts) or _one_sided(facts):
        free = False
    elif free := dims == 2:
        reason = "no class is identified only by its side of the body"
    else:
        reason = "3D scans are all turned to one orientation"
    return {
        "data.mirror": Choice(free, reason),
        "data.rotation_degrees": Choice(180.0 if free else 15.0, reason),
    }


def _twins(facts: Sequence[Facts]) -> str:
    """Name two classes that look alike, and always lie the same way round."""
    twins = {}
    for a, b in itertools.combinations(structures_by_class(facts), 2):
        scans = [scan for scan in facts if a in scan.structures and b in scan.structures]
        pairs = [(scan.structures[a], scan.structures[b]) for scan in scans]
        if not pairs or np.mean([_alike(_looks(a, scan), _looks(b, scan)) for scan in scans]) < 0.5:
            continue
        offsets = np.array([first.centre_mm - second.centre_mm for first, second in pairs])
        usual = np.median(offsets, axis=0)
        if np.mean(offsets @ usual > 0) >= RULE:
            twins[f"{a} and {b} look alike, and differ by their side"] = abs(usual[0])
    return max(twins, key=twins.__getitem__, default="")  # left and right make the best example


def _twins_apart(facts: Sequence[Facts]) -> str:
    """Name two classes that look alike, and are seldom in one scan to show how they differ."""
    having = {
        name: {index for index, scan in enumerate(facts) if name in scan.structures}
        for name in structures_by_class(facts)
    }
    looks = {
        name: _Looks(*np.median([_looks(name, facts[index]) for index in scans], axis=0))
        for name, scans in having.items()
    }
    for (a, with_a), (b, with_b) in itertools.combinations(having.items(), 2):
        are_apart = len(with_a & with_b) < min(len(with_a), len(with_b)) / 2
        if are_apart and _alike(looks[a], looks[b]):
            return f"{a} and {b} look alike in different scans, and may differ by their side"
    return ""


def _named_sides(facts: Sequence[Facts]) -> str:
    """Name two classes that are called left and right, however unlike a disease has made them."""
    by_words = {tuple(re.split(r"[\W_]+", name)): name for name in structures_by_class(facts)}
    for words, name in by_words.items():
        if (other := by_words.get(tuple(SIDES.get(word, word) for word in words), name)) != name:
            return f"{name} and {other} are named by their side"
    return ""


class _Looks(NamedTuple):
    """A structure's volume, the share of its outline along other classes, and its brightness."""

    volume_ml: float
    enclosed: float
    brightness: float


def _looks(name: str, scan: Facts) -> _Looks:
    structure, (low, high) = scan.structures[name], scan.span
    brightness = (np.median(structure.inside[0]) - low) / (high - low or 1)
    return _Looks(structure.volume_ml, sum(structure.neighbours.values()), float(brightness))


def _alike(first: _Looks, second: _Looks) -> bool:
    return bool(
        1 / VOLUMES < first.volume_ml / second.volume_ml < VOLUMES
        and abs(first.enclosed - second.enclosed) < OUTLINES
        and abs(first.brightness - second.brightness) <= BRIGHTNESS
    )


def _one_sided(facts: Sequence[Facts]) -> str:
    """Name a class that keeps to one side of the body, with all that it touches."""
    for name in structures_by_class(facts):
        sides = [_side(name, scan) for scan in facts if name in scan.structures]
        if max(sides.count(-1), sides.count(1)) >= RULE * len(sides):
            return f"{name} keeps to one side of the body"
    return ""


def _side(name: str, scan: Facts) -> int:
    group = [name]
    for member in group:  # it grows meanwhile
        group += [other for other in scan.structures[member].neighbours if other not in group]
    volumes, sides = zip(
        *((scan.structures[n].volume_ml, scan.structures[n].one_sided) for n in group), strict=True
    )
    side = np.average(sides, weights=volumes)
    return int(np.sign(side)) if abs(side) > 0.95 else 0
