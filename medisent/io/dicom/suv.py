"""From a PET series' values to standardised uptake values (SUV) by body weight.

The rules are those of QIBA's vendor-neutral pseudocode. Beyond it, a series may be corrected for
decay to the injection, and the injection's date counts where it is given.
"""

import math
import re
from datetime import date

import pydicom
from pydicom import Dataset

from medisent.errors import ImageError
from medisent.io import archives
from medisent.io.dicom.fields import Fields
from medisent.io.dicom.privacy import silenced
from medisent.io.dicom.stack import Stack

#: What the codes of DICOM's Units stand for.
UNITS = {"BQML": "Bq/mL", "GML": "SUV", "CNTS": "counts"}
#: Philips' factors from counts to SUV and to Bq/mL, and the time at which GE's scan began.
PHILIPS_SUV, PHILIPS_BQML, GE_SCAN_TIME = 0x70531000, 0x70531009, 0x0009100D
#: Values outside these ranges were entered in other units.
WEIGHT_KG, DOSE_BQ = (0.5, 500), (1e5, 1e11)
HOUR_S, DAY_S = 3600, 86_400
#: A tracer with a longer half-life may have been injected days before the scan.
SAME_DAY_HALF_LIFE_S = 4 * HOUR_S
#: After so many half-lives nothing is left to image, so the recorded times are wrong.
MOST_HALF_LIVES = 10


def stored_unit(stack: Stack) -> str:
    """Return the unit of a PET series' rescaled values, or nothing if its headers name none."""
    code = Fields(_headers(stack)[0]).text("Units")
    return UNITS.get(code, code if code.isalnum() else "")


def suv_factor(stack: Stack) -> float:
    """Return the factor from a PET series' rescaled values to SUV in g/mL.

    Raises:
        ImageError: The headers do not give the factor. The message says what they lack.
    """
    headers = _headers(stack)
    top = Fields(headers[0])
    units, corrections = top.text("Units"), top.text("CorrectedImage")
    if (corrections or units != "GML") and not ("ATTN" in corrections and "DECY" in corrections):
        raise _unusable(stack, "CorrectedImage does not list both ATTN and DECY")
    if units == "GML":
        if top.text("SUVType") not in ("", "BW"):
            raise _unusable(stack, "SUVType is not body weight (BW)")
        return 1.0
    if units == "CNTS":
        is_philips = "PHILIPS" in (top.text("Manufacturer") + top.text(0x70530010)).upper()
        if is_philips and (factor := top.number(PHILIPS_SUV, 0)) > 0:
            return float(factor)
        if is_philips and (factor := top.number(PHILIPS_BQML, 0)) > 0:
            return factor * _from_activity(stack, headers)
        raise _unusable(stack, "Units are counts (CNTS), with no SUV scale factor (7053,1000)")
    if units != "BQML":
        raise _unusable(stack, "Units are none of BQML, GML and CNTS")
    return _from_activity(stack, headers)


def _headers(stack: Stack) -> list[Dataset]:
    """Read the headers of the two end slices, at one of which the acquisition began."""
    paths = dict.fromkeys(frames[0].path for frames in (stack.frames[0], stack.frames[-1]))
    with silenced():
        return [
            pydicom.dcmread(archives.seekable(path), stop_before_pixels=True, force=True)
            for path in paths
        ]


def _unusable(stack: Stack, cause: str) -> ImageError:
    return ImageError(
        f"{stack.frames[0][0].path}: this PET cannot be converted to SUV, since its {cause}. "
        "Export the attenuation-corrected series with that field kept, or give a NIfTI in SUV."
    )


def _from_activity(stack: Stack, headers: list[Dataset]) -> float:
    """Return the body's weight in g, over the dose in Bq at the time that the values hold for."""
    with silenced():
        tracers = headers[0].get("RadiopharmaceuticalInformationSequence") or ()
    fields = Fields(*tracers[:1], headers[0])
    weight_kg, dose_bq = (fields.number(k, 0) for k in ("PatientWeight", "RadionuclideTotalDose"))
    if not WEIGHT_KG[0] <= weight_kg <= WEIGHT_KG[1]:
        raise _unusable(stack, "PatientWeight is missing, or not in kg")
    if not DOSE_BQ[0] <= dose_bq <= DOSE_BQ[1]:
        raise _unusable(stack, "RadionuclideTotalDose is missing, or not in Bq")
    if (reference := fields.text("DecayCorrection")) == "ADMIN":
        return float(1000 * weight_kg / dose_bq)
    if reference != "START":
        raise _unusable(stack, "DecayCorrection is neither START nor ADMIN")
    if (half_life_s := fields.number("RadionuclideHalfLife", 0)) <= 0:
        raise _unusable(stack, "RadionuclideHalfLife is missing")
    if (scan_s := _scan_start_s(list(map(Fields, headers)), half_life_s)) is None:
        raise _unusable(stack, "SeriesTime and AcquisitionTime are missing")
    uptake_s = _uptake_s(stack, fields, scan_s, half_life_s)
    return float(1000 * weight_kg / (dose_bq * 2 ** (-uptake_s / half_life_s)))


def _scan_start_s(slices: list[Fields], half_life_s: float) -> float | None:
    """Return the series' time, unless later processing has moved it past the acquisition's."""
    first = slices[0]
    series = _seconds(first.text("SeriesDate"), first.text("SeriesTime"))
    acquired = [
        (time, fields)
        for fields in slices
        if (time := _seconds(fields.text("AcquisitionDate"), fields.text("AcquisitionTime")))
        is not None
    ]
    if not acquired:
        return series
    earliest, fields = min(acquired, key=lambda pair: _within_day(pair[0] - acquired[0][0]))
    if series is not None:
        are_dated = min(series, earliest) >= DAY_S
        if (earliest - series if are_dated else _within_day(earliest - series)) >= 0:
            return series
    text = first.text(GE_SCAN_TIME) if first.text("Manufacturer").upper().startswith("GE") else ""
    if (private := _seconds(text[:8], text[8:])) is not None:
        return private
    duration_s, offset_ms = fields.number("ActualFrameDuration", 0) / 1000, "FrameReferenceTime"
    if duration_s <= 0 or fields.number(offset_ms, 0) <= 0:
        return earliest
    # FrameReferenceTime runs from the scan's start to the moment of the frame's mean count rate.
    decay = math.log(2) / half_life_s * duration_s
    mean_rate_s = duration_s / decay * math.log(decay / -math.expm1(-decay))
    return float(earliest + mean_rate_s - fields.number(offset_ms) / 1000)


def _uptake_s(stack: Stack, fields: Fields, scan_s: float, half_life_s: float) -> float:
    """Return the time from the injection to the scan. A dynamic scan may start just before it."""
    dated, longest = fields.text("RadiopharmaceuticalStartDateTime"), MOST_HALF_LIVES * half_life_s
    injected = _seconds(dated[:8], dated[8:])
    if injected is not None and -HOUR_S <= scan_s - injected <= longest:
        return scan_s - injected
    if half_life_s > SAME_DAY_HALF_LIFE_S:
        cause = "tracer lasts for days, and RadiopharmaceuticalStartDateTime is missing or wrong"
        raise _unusable(stack, cause)
    # Anonymisers shift some dates and not others, so only the times of day count.
    injected = _seconds("", fields.text("RadiopharmaceuticalStartTime") or dated[8:])
    if injected is None:
        raise _unusable(stack, "RadiopharmaceuticalStartTime is missing")
    uptake_s = _within_day(scan_s - injected)
    if not -HOUR_S / 6 <= uptake_s <= longest:
        raise _unusable(stack, "RadiopharmaceuticalStartTime does not fit the time of the scan")
    return uptake_s


def _within_day(difference_s: float) -> float:
    """Return a difference between two times of day, from -12 to 12 hours."""
    return (difference_s + DAY_S / 2) % DAY_S - DAY_S / 2


def _seconds(day: str, time: str) -> float | None:
    """Return a DICOM date and time in seconds. With no valid date, they count from midnight.

    Example:
        >>> _seconds("", "0130"), _seconds("20200102", "00:00:10.5") - _seconds("20200101", "23")
        (5400.0, 3610.5)
    """
    if not (clock := re.match(r"(\d\d):?(\d\d)?:?(\d\d(?:\.\d+)?)?", time)):
        return None
    hours, minutes, seconds = (float(part or 0) for part in clock.groups())
    try:
        days = date.fromisoformat(day).toordinal()
    except ValueError:
        days = 0
    return days * DAY_S + hours * HOUR_S + minutes * 60 + seconds
