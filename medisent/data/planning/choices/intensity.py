"""How intensities are scaled and varied. CT and PET have units, and MR has none."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from medisent.data.planning.choices import Choice, Choices
from medisent.data.planning.structures import Structure
from medisent.data.planning.survey import Facts, structures_by_class
from medisent.data.settings import ANY_CT, SOFT_TISSUE, DataSettings
from medisent.data.units import AIR_HU, BY_HEADERS, HIGHEST_SUV, TISSUE

MR_ARTEFACTS = {"bias_field": 0.02, "ghosting": 0.005, "motion": 0.005, "spike": 0.002}
#: For each setting of the augmentation: its value for scans with units, and for those without.
APPEARANCE: dict[str, tuple[Any, Any]] = {
    "artefacts": ({}, MR_ARTEFACTS),
    "gin": (0.0, 0.1),
    "gain": (1.1, 2.0),
    "gamma": (1.2, 1.8),
    "noise": (0.005, 0.03),
}
#: A window holds these percentiles of the classes and their surroundings, and this much more.
PERCENTILES, WIDER = (5, 95), 0.25
#: A channel is of the kind that this share of its scans is.
MOST = 0.8


def choose_intensities(facts: Sequence[Facts], data: DataSettings) -> Choices:
    """Return the normalisation, its windows, and the intensity augmentation that suits it."""
    kinds = [_kind(facts, channel) for channel in range(len(facts[0].units))]
    with_units = [channel for channel, kind in enumerate(kinds) if kind]
    normalisation = Choice("percentile", "the scans are not known to be CT or PET")
    if not data.is_open("window"):
        normalisation = Choice("window", "a window was given")
    elif with_units and len(kinds) == 1:
        normalisation = Choice("window", "{}, by {}: values mean the same in all".format(*kinds[0]))
    used = normalisation.value if data.is_open("normalisation") else data.normalisation

    choices, windows = {"data.normalisation": normalisation}, {}
    if used == "window":
        choices["data.window"] = _window(facts, 0, kinds[0])
        if data.is_open("window") and data.channels and len(kinds) > 1:
            windows = {name: _of_channel(facts, c, kinds) for c, name in enumerate(data.channels)}
    elif data.is_open("normalisation") and data.channels:
        # A loose PET learns to stand alone, for which its own percentiles did better.
        for channel in (c for c in with_units if kinds[c][0] == "CT" or not data.loose_channels):
            windows[data.channels[channel]] = _of_channel(facts, channel, kinds)
    if windows:
        choices["data.normalisation"] = Choice(used, "for the channels without a window")
        choices["data.channel_windows"] = Choice(
            windows, "each channel keeps its units, in its own window"
        )
    elif used == "percentile" and data.target and (ct := _ct_among_others(facts)):
        choices["data.channel_windows"] = ct
    keeps_units = used == "window" or windows or (data.channel_windows and data.channels)
    for key, (mild, strong) in APPEARANCE.items():
        choices[f"data.{key}"] = (
            Choice(mild, "intensities in fixed units vary little between scanners")
            if keeps_units
            else Choice(strong, "intensities without units vary much between scanners")
        )
    if not keeps_units and _are_pictures(facts):
        reason = "single images that are not known to be MR, such as photographs or radiographs"
        choices |= {"data.artefacts": Choice({}, reason), "data.gin": Choice(0.0, reason)}
    return choices


def _are_pictures(facts: Sequence[Facts]) -> bool:
    """Return whether the scans are labelled 2D images, of which none is known to be MR."""
    are_flat = all(scan.shape[2] == scan.frames == 1 for scan in facts)
    has_mr = any(units and units.kind == "MR" for scan in facts for units in scan.units)
    return are_flat and not has_mr and bool(structures_by_class(facts))


def choose_scaling(facts: Sequence[Facts], data: DataSettings) -> Choices:
    """Return the choices of `masked` and `suv`, which only segmentation runs have."""
    choices, pets = {}, []
    for index in range(len(facts[0].units)):
        if data.of_channel(index).normalisation != "window":
            choices["data.masked"] = Choice(
                True, "zeros around a masked organ should not set the intensity scale"
            )
        else:
            pets += [u for scan in facts if (u := scan.units[index]) and u.kind == "PET"]
    if any(units.known_by == BY_HEADERS for units in pets):
        choices["data.suv"] = Choice(True, "SUV does not depend on the dose or the body's weight")
    elif pets:
        is_suv = bool(np.median([units.level for units in pets]) < HIGHEST_SUV)
        reason = f"the training scans' values are {'' if is_suv else 'not '}those of SUV"
        choices["data.suv"] = Choice(is_suv, reason)
    return choices


def _of_channel(
    facts: Sequence[Facts], channel: int, kinds: Sequence[tuple[str, ...]]
) -> tuple[float, float]:
    having = [scan for scan in facts if scan.units[channel] is not None]
    return _window(having, channel, kinds[channel]).value


def _ct_among_others(facts: Sequence[Facts]) -> Choice | None:
    """Choose a window for CT among other modalities. Percentiles would flatten its soft tissue."""
    if not (scans := [scan for scan in facts if scan.units[0] and scan.units[0].kind == "CT"]):
        return None
    if structures_by_class(scans):
        window = _window(scans, 0, ("CT",))
        return Choice({ANY_CT: window.value}, f"one modality is CT: {window.reason}")
    return Choice({ANY_CT: SOFT_TISSUE}, "one modality is CT, and has no labels: soft tissue")


def _kind(facts: Sequence[Facts], channel: int) -> tuple[str, ...]:
    """Return `CT` or `PET` and how that is known, or nothing."""
    units = [found for scan in facts if (found := scan.units[channel]) is not None]
    for kind in ("CT", "PET"):
        sources = Counter(unit.known_by for unit in units if unit and unit.kind == kind)
        denied = any(unit and unit.kind != kind for unit in units)
        # A crop with no air does not show that it is a CT, but agrees with the scans that do.
        crops = sum(not unit and unit.unit == TISSUE for unit in units) * (kind == "CT")
        if sources and sources.total() + crops >= MOST * len(units) and not denied:
            return kind, sources.most_common(1)[0][0]
    return ()


def _window(facts: Sequence[Facts], channel: int, kind: tuple[str, ...]) -> Choice:
    """Return the intensity window of the labelled structures, with every class counting equally."""
    floor = {"CT": AIR_HU, "PET": 0.0}.get(kind[0] if kind else "", -np.inf)
    pools = [
        np.concatenate([_telling(structure, channel) for structure in found])
        for found in structures_by_class(facts).values()
    ]
    if not pools:
        spans = [_span(scan, channel) for scan in facts]
        low, high = max(min(span[0] for span in spans), floor), max(span[1] for span in spans)
        return Choice((low, high if high > low else low + 1), "the range of the training scans")
    even = [np.percentile(pool.clip(min=floor), np.arange(0.25, 100, 0.5)) for pool in pools]
    low, high = np.percentile(even, PERCENTILES)
    margin = WIDER * (high - low) or 1.0
    low, high = 0.0 if floor == 0 else max(low - margin, floor), high + margin
    digits = 2 - int(np.floor(np.log10(high - low)))
    window = round(float(low), digits), round(float(high), digits)
    return Choice(window, "the values in and around the labelled structures")


def _span(scan: Facts, channel: int) -> tuple[float, float]:
    units = scan.units[channel]
    return scan.span if not channel or units is None else (units.quantiles[0], units.quantiles[-1])


def _telling(structure: Structure, channel: int) -> np.ndarray:
    """Return a structure's intensities, and the middle half of its surroundings' intensities."""
    around = np.array_split(structure.around[channel], 4)[1:3]
    return np.concatenate([structure.inside[channel], *around])
