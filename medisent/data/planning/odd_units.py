"""Finding the scans whose units differ from those of the other scans of their modality."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from medisent.data.manifests.manifest import Row
from medisent.data.planning.profile import OTHER_UNITS
from medisent.data.planning.survey import Facts
from medisent.data.units import HU, SHIFTED, TISSUE, Units

#: Scans of unknown kind are taken to be CT, or PET, if this share of their modality's scans is.
MOST = 0.8

Scans = Sequence[tuple[Row, Row, Units]]


def odd_units(rows: Sequence[Row], facts: Mapping[str, Facts]) -> dict[Row, str]:
    """Return a message for each row with a CT or a PET in other units than the rest."""
    by_modality: dict[str, list[tuple[Row, Row, Units]]] = defaultdict(list)
    for row in rows:
        present = [units for units in facts[row.case].units if units is not None]
        for channel, units in zip((row, *row.extra), present, strict=True):
            by_modality[channel.modality].append((row, channel, units))
    found = {}
    for scans in by_modality.values():
        for odd, usual in (_among_ct(scans), _among_pet(scans)):
            for row, channel, units in odd:
                found[row] = (
                    f"{channel.place}: {channel.image} has {units.described}, but the other "
                    f"scans are in {usual}. Convert it to their units, or remove the row."
                )
    return found


def _among_ct(scans: Scans) -> tuple[Scans, str]:
    scans = [scan for scan in scans if scan[2].kind in ("CT", "")]
    units = [scan[2].unit for scan in scans]
    in_hu, shifted = units.count(HU), units.count(SHIFTED)
    if not in_hu:
        return [], ""
    are_all_ct = in_hu + shifted >= MOST * len(scans)
    return [
        s for s in scans if s[2].unit not in (HU, TISSUE) and (are_all_ct or s[2] or s[2].unit)
    ], HU


def _among_pet(scans: Scans) -> tuple[Scans, str]:
    kinds = [scan[2].kind for scan in scans]
    alike = ("PET", "") if kinds.count("PET") >= MOST * len(scans) else ("PET",)
    scans = [s for s in scans if s[2].kind in alike and s[2].level > 0 and not s[2].fault]
    if not scans:
        return [], ""
    middle = sorted((scan[2] for scan in scans), key=lambda u: u.level)[(len(scans) - 1) // 2]
    odd = [s for s in scans if abs(np.log(s[2].level / middle.level)) > np.log(OTHER_UNITS)]
    return [
        (*s[:2], s[2]._replace(unit="")) for s in odd
    ], f"units that give {middle._replace(unit='').described}"
