"""When an image was acquired, where no trigger time or temporal position says so."""

import datetime
import re
from collections.abc import Sequence

from medisent.io.dicom.fields import Fields

#: The place in a heartbeat or a breath, in gated CT and MR; and the middle of a PET frame.
GATES = (
    "NominalPercentageOfCardiacPhase", "NominalPercentageOfRespiratoryPhase",
    "NominalRespiratoryTriggerDelayTime", "FrameReferenceTime",
)  # fmt: skip
DAY_S = 86_400
_TIME = re.compile(r"(\d\d):?(\d\d):?(\d\d(?:\.\d+)?)?")


def acquired_s(fields: Fields) -> float | None:
    """Return the time of an image's acquisition, in seconds from an arbitrary midnight."""
    stamps = map(fields.text, ("FrameAcquisitionDateTime", "FrameReferenceDateTime"))
    stamp = next(filter(None, stamps), "")
    if not stamp and (time := fields.text("AcquisitionTime")):
        date = fields.text("AcquisitionDate")
    else:
        stamp = stamp or fields.text("AcquisitionDateTime")
        date, time = stamp[:8], stamp[8:]
    if not (found := _TIME.match(time)):
        return None
    try:
        days = datetime.date.fromisoformat(date).toordinal()
    except ValueError:  # anonymisers remove dates, or leave invalid ones
        days = 0
    return days * DAY_S + int(found[1]) * 3600 + int(found[2]) * 60 + float(found[3] or 0)


def across_midnight(times_s: Sequence[float]) -> list[float]:
    """Move times after midnight to the next day, where the date is missing or did not change.

    Example:
        >>> across_midnight([86_390, 20])
        [86390, 86420]
    """
    if len({time // DAY_S for time in times_s}) > 1:
        return list(times_s)
    latest = max(times_s)
    return [time + DAY_S * (latest - time > 0.75 * DAY_S) for time in times_s]
