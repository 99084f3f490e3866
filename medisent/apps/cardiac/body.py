"""A subject's height, weight and heart rate, from the manifest or else from the headers."""

import json
import math
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import pydicom

from medisent.data.manifests.numbers import as_number
from medisent.errors import ManifestError, MedisentWarning
from medisent.io import archives, formats
from medisent.io.dicom.fields import Fields
from medisent.io.dicom.privacy import silenced
from medisent.io.dicom.stack import Stack
from medisent.io.volume import Volume

HEIGHT, WEIGHT, RATE = "height_cm", "weight_kg", "heart_rate_bpm"
#: The columns that may give each, and the values that a person can have.
COLUMNS = {
    HEIGHT: (HEIGHT, "height_m", "height"),
    WEIGHT: (WEIGHT, "weight"),
    RATE: (RATE, "heart_rate", "hr"),
}
POSSIBLE = {HEIGHT: (40, 250), WEIGHT: (2, 400), RATE: (24, 240)}
UNKNOWN = ("", "na", "n/a", "nan", "null", "-", "?")


def body_of(image: Volume, attributes: Mapping[str, str], case: str) -> dict[str, float]:
    """Return height, weight and heart rate where known; manifest columns override DICOM tags."""
    found = {name: _possible(name, value) for name, value in _from_headers(image).items()}
    for name, column in given_columns(attributes).items():
        try:
            found[name] = _possible(name, as_number(attributes[column]) or 0)
        except ManifestError:  # such as 1,750, which can be read in two ways
            found[name] = None
        if found[name] is None:
            message = (
                f"{case}: the value of `{column}` is not a plausible {name} for a person, so it "
                "is not used."
            )
            warnings.warn(message, MedisentWarning, stacklevel=2)
    return {name: value for name, value in found.items() if value}


def given_columns(attributes: Mapping[str, str]) -> dict[str, str]:
    """Return the manifest's column for each of height, weight and heart rate that it gives."""
    return {
        name: column
        for name, columns in COLUMNS.items()
        for column in reversed(columns)
        if attributes.get(column, "").lower() not in UNKNOWN
    }


def makes_a_beat(frame_ms: float | None, frames: int) -> bool:
    """Return whether a cine's number of frames, at its time step, could span one heartbeat."""
    return bool(frame_ms and _possible(RATE, 60_000 / (frame_ms * frames)))


def is_repetition_time(frame_ms: float | None, image: Path) -> bool:
    """Return whether a NIfTI's time step is the `RepetitionTime` that dcm2niix left beside it."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        sidecar = json.loads(image.with_name(f"{formats.stem(image)}.json").read_bytes())
        return math.isclose(1000 * sidecar["RepetitionTime"], frame_ms or 0, rel_tol=1e-3)
    return False


def _possible(name: str, value: float) -> float | None:
    value = value * 100 if name == HEIGHT and value < 3 else value  # metres
    return value if POSSIBLE[name][0] <= value <= POSSIBLE[name][1] else None


def _from_headers(image: Volume) -> dict[str, float]:
    beat_ms = (image.frame_ms or 0) * image.frames
    if not isinstance(image.header, Stack):
        return {RATE: 60_000 / (beat_ms or math.inf)}
    firsts = [frames[0] for frames in image.header.frames]
    with silenced():
        header = pydicom.dcmread(
            archives.seekable(firsts[0].path), stop_before_pixels=True, force=True
        )
    beats = [frame.beat_ms for frame in firsts if frame.beat_ms] or [beat_ms or math.inf]
    return {
        HEIGHT: Fields(header).number("PatientSize", 0),
        WEIGHT: Fields(header).number("PatientWeight", 0),
        RATE: 60_000 / float(np.median(beats)),
    }


def surface_area_m2(body: Mapping[str, float]) -> float:
    """Return the body's surface area by Mosteller's formula, or NaN.

    Example:
        >>> surface_area_m2({"height_cm": 180, "weight_kg": 80})
        2.0
    """
    return math.sqrt(body.get(HEIGHT, math.nan) * body.get(WEIGHT, math.nan) / 3600)
