"""A scan's kind and the units of its values. CT and PET have units, and MR has none."""

import re
from typing import NamedTuple

import numpy as np

from medisent.errors import ImageError
from medisent.io.volume import Volume

#: Lower values are no tissue, but padding outside the field of view.
AIR_HU = -1024.0
#: The words of a manifest's `modality`, and DICOM's codes.
WORDS = {
    "CT": {"ct", "cta", "cect", "ncct", "nect", "ldct", "cbct", "ctpa", "ccta"},
    "PET": {"pet", "pt", "suv"},
    "MR": {
        "mr", "mri", "t1", "t2", "t1w", "t2w", "t1c", "t1ce", "t1gd", "t1n", "t2f", "t2star",
        "flair", "cine", "lge", "psir", "dwi", "adc",
    },
    "SPECT": {"nm", "spect"},
    "ultrasound": {"us", "ultrasound"},
    "X-ray": {"cr", "dx", "mg", "xa", "xray"},
}  # fmt: skip
#: What the voxels of a CT can show of their units. `TISSUE` is a crop with no air and no fat,
#: which other scans can resemble.
HU, SHIFTED, TISSUE = "Hounsfield units", "HU + 1024", "values of soft tissue in HU"
SUV = "SUV"
#: A PET whose `level` is below this is taken to be in SUV, if no header says.
HIGHEST_SUV = 15.0
#: The quantiles by which a scan's intensities are compared with other scans'.
QUANTILES = (0.005, 0.1, 0.25, 0.5, 0.75, 0.9, 0.995)
BY_HEADERS, BY_MANIFEST, BY_VOXELS = "their headers", "the manifest", "their voxels"


class Units(NamedTuple):
    """The kind of one channel of a scan, such as CT, and the units of its values.

    Attributes:
        kind: A key of `WORDS`, or empty if the kind is unknown.
        known_by: What says so.
        unit: `HU`, `SHIFTED`, `TISSUE`, a PET header's unit, or empty if the unit is unknown.
        quantiles: The `QUANTILES` of its values, but for those of its lowest value and a CT's air.
        level: The median of the values that are above their mean: a typical tissue's.
        to_suv: The factor by which a PET's values were converted to SUV, if they were.
        fault: Why a PET could not be converted.
        may_be_mr: Whether only its voxels suggest CT, and they could be a signed MR's too.
    """

    kind: str = ""
    known_by: str = ""
    unit: str = ""
    quantiles: tuple[float, ...] = ()
    level: float = 0.0
    to_suv: float = 1.0
    fault: str = ""
    may_be_mr: bool = False

    def __bool__(self) -> bool:
        return bool(self.kind)

    @property
    def described(self) -> str:
        """The unit, or else the range of the values, for a message."""
        low, high = self.quantiles[0], self.quantiles[-1]
        return self.unit if self.unit not in ("", TISSUE) else f"values of {low:.4g} to {high:.4g}"


def units_of(volume: Volume, *, suv: bool = False) -> Units:
    """Describe a scan by its DICOM headers, then its `modality`, and then its voxels.

    With `suv`, a PET from DICOM is described as it is after its conversion to SUV.
    """
    voxels, unit, factor, fault = sample(volume.array), "", 1.0, ""
    kind, known_by = kind_named(_dicom_modality(volume)), BY_HEADERS
    if not kind or (volume.synthetic and volume.modality):
        kind, known_by = kind_named(volume.modality), BY_MANIFEST
    if is_dicom_pet(volume):
        from medisent.io.dicom.suv import stored_unit  # pydicom is slow to import

        try:
            factor, unit = (suv_scale(volume), SUV) if suv else (1.0, stored_unit(volume.header))
        except ImageError as error:
            unit, fault = stored_unit(volume.header), str(error)
    elif kind != "MR":
        unit = _ct_unit(voxels)
        unit = "" if kind == "PET" and unit != HU else unit
    if not kind:
        kind, known_by = ("CT", BY_VOXELS) if unit == HU else ("", "")
    # A CT has nothing but padding below air, and little but soft tissue above it.
    may_be_mr = known_by == BY_VOXELS and (
        _share(voxels, voxels.min() + 1, -1100) > 0.01 * _share(voxels, -np.inf, -500)
        or _share(voxels, -200, 300) < 0.5 * _share(voxels, -500, np.inf)
    )
    voxels *= factor
    floor = {HU: -500.0, SHIFTED: 524.0}.get(unit, voxels.min())
    body = voxels[voxels > floor] if voxels.max() > floor else voxels
    quantiles = tuple(np.quantile(body, QUANTILES).tolist())
    level = float(np.median(voxels[voxels >= min(voxels.mean(), voxels.max())]))
    return Units(kind, known_by, unit, quantiles, level, factor, fault, may_be_mr)


def kind_named(modality: str) -> str:
    """Return the kind of scan, such as CT or PET, that a modality's name means, or nothing.

    Example:
        >>> kind_named("CT venous"), kind_named("t2_tse"), kind_named("pet/ct")
        ('CT', 'MR', '')
    """
    words = set(re.split(r"[\W_]+", modality.lower()))
    kinds = [kind for kind, names in WORDS.items() if words & names]
    return kinds[0] if len(kinds) == 1 else ""


def _dicom_modality(volume: Volume) -> str:
    frames = getattr(volume.header, "frames", None)
    return frames[0][0].modality if frames else ""


def is_dicom_pet(volume: Volume) -> bool:
    """Return whether a scan has the headers of a PET."""
    return _dicom_modality(volume) == "PT"


def suv_scale(volume: Volume) -> float:
    """Return the factor that takes a PET from DICOM to SUV, and 1 for any other scan."""
    if not is_dicom_pet(volume):
        return 1.0
    from medisent.io.dicom.suv import suv_factor  # pydicom is slow to import

    return suv_factor(volume.header)


def sample(array: np.ndarray) -> np.ndarray:
    """Return about 100,000 of the voxels."""
    return array.ravel("F")[:: array.size // 100_000 | 1].astype(float)


def in_hounsfield_units(voxels: np.ndarray) -> bool:
    """Return whether voxels look like HU: soft tissue near 0, air far below, and little between.

    Example:
        >>> padded, phases = np.r_[[-3024] * 20, [40] * 80], np.arange(-4096, 4096)
        >>> in_hounsfield_units(padded), in_hounsfield_units(phases)
        (True, False)
    """
    lowest = float(voxels.min())
    padding = _share(voxels, lowest, lowest + 1) if lowest <= -1000 else 0.0
    outside = max(_share(voxels, -1050, -750), padding)
    between = _share(voxels, -650, -350)
    return _share(voxels, -200, 300) >= 0.01 and outside >= max(0.005, 1.5 * between)


def _share(voxels: np.ndarray, low: float, high: float) -> float:
    return float(np.mean((voxels >= low) & (voxels < high)))


def _ct_unit(voxels: np.ndarray) -> str:
    """Return the units that these voxels would be in if they were a CT's, or nothing."""
    lowest, highest = float(voxels.min()), float(voxels.max())
    # Without its intercept, a CT has no air below 0, and its soft tissue has a peak near 1024.
    peak, beside = (_share(voxels, low, low + 250) for low in (900, 450))
    beside = max(beside, _share(voxels, 1350, 1600))
    has_air = _share(voxels, max(-1050, lowest + 1), -750) >= 0.005
    if not has_air and peak > max(0.02, 3 * beside, 0.1 * _share(voxels, -200, 300)):
        return SHIFTED
    if in_hounsfield_units(voxels):
        return HU
    if highest - lowest < 30:
        return ""
    # A window saturates at its lower end, as a masked crop does, but lifts soft tissue over 60.
    is_floored = lowest > -10 and _share(voxels, lowest, lowest + 1) > 0.01
    middle = np.median(voxels[voxels > lowest])
    return TISSUE if -200 <= middle < (60 if is_floored else 300) else ""
