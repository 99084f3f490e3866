"""Quick access to the values of a DICOM header, classic or enhanced."""

import math
import struct
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pydicom
from pydicom import Dataset
from pydicom.dataelem import RawDataElement
from pydicom.tag import BaseTag, Tag

#: The functional groups of an enhanced file that hold what a classic file has at its top level.
GROUPS = (
    "PlanePositionSequence", "PlaneOrientationSequence", "PixelMeasuresSequence",
    "PixelValueTransformationSequence", "CardiacSynchronizationSequence", "FrameContentSequence",
    "MREchoSequence", "MRImageFrameTypeSequence", "CTImageFrameTypeSequence",
    "MRDiffusionSequence", "MRModifierSequence", "MRTimingAndRelatedParametersSequence",
    "PETFrameTypeSequence", "RespiratorySynchronizationSequence",
    "CTReconstructionSequence", "MultienergyCTCharacteristicsSequence",
)  # fmt: skip


class Plane(NamedTuple):
    """Where an image lies, in LPS and mm.

    Attributes:
        position: The centre of its first pixel.
        orientation: The direction along a row, then the direction down a column.
        spacing: The steps in those two directions.
    """

    position: tuple[float, ...]
    orientation: tuple[float, ...]
    spacing: tuple[float, ...]


@cache
def _tag(keyword: str | int) -> BaseTag:
    return Tag(keyword)


class Fields:
    """Values from the first of several data sets that has them.

    They are taken from the raw bytes, which is several times faster than pydicom's conversion,
    and does not trip over invalid values that do not matter here.
    """

    def __init__(self, *datasets: Dataset) -> None:
        self.datasets = datasets

    def _element(self, keyword: str | int) -> Any:
        for dataset in self.datasets:
            element = dataset.get_item(_tag(keyword), keep_deferred=True)
            if element is not None and element.value not in (None, b"", ""):
                return element
        return None

    def text(self, keyword: str | int) -> str:
        """Return a value as text, with backslashes between several; empty if there is none."""
        if (element := self._element(keyword)) is None:
            return ""
        if isinstance(element.value, bytes):
            return element.value.decode("latin-1").strip(" \0")
        return "\\".join(map(str, element.value)) if element.VM > 1 else str(element.value)

    def numbers(self, keyword: str | int, *, private_vr: str = "") -> tuple[float, ...]:
        """Return a numeric value's numbers; none if it is absent or malformed.

        `private_vr` is a private tag's value representation, for files that do not state it.
        """
        if (element := self._element(keyword)) is None:
            return ()
        try:
            if (vr := element.VR) in (None, "UN"):
                is_private = element.tag.is_private
                vr = private_vr if is_private else pydicom.datadict.dictionary_VR(element.tag)
            code = {"US": "H", "SS": "h", "US or SS": "H", "UL": "L", "FD": "d", "FL": "f"}.get(vr)
            if code and isinstance(element, RawDataElement):
                order = "<" if element.is_little_endian else ">"
                values = [v for (v,) in struct.iter_unpack(order + code, element.value or b"")]
            else:
                values = [float(part) for part in self.text(keyword).split("\\")]
        except (ValueError, struct.error):
            return ()
        return tuple(values) if all(map(math.isfinite, values)) else ()

    def number(self, keyword: str | int, default: Any = None) -> Any:
        """Return a numeric value's first number."""
        return next(iter(self.numbers(keyword)), default)

    def plane(self) -> Plane | None:
        """Return the image's place in the patient, if all of it is given and makes sense."""
        position = self.numbers("ImagePositionPatient")
        cosines = self.numbers("ImageOrientationPatient")
        spacing = self.numbers("PixelSpacing")[::-1]
        if (len(position), len(cosines), len(spacing)) != (3, 6, 2) or min(spacing) <= 0:
            return None
        along, down = cosines[:3], cosines[3:]
        skew = sum(a * b for a, b in zip(along, down, strict=True))
        if max(abs(math.hypot(*along) - 1), abs(math.hypot(*down) - 1), abs(skew)) > 0.02:
            return None
        return Plane(position, cosines, spacing)


def frame_fields(dataset: Dataset) -> list[Fields]:
    """Return the header fields of each frame. A classic DICOM file has one frame."""
    if not dataset.get("PerFrameFunctionalGroupsSequence"):
        return [Fields(dataset)]

    def items(groups: Sequence[Dataset]) -> list[Dataset]:
        found = [item for group in groups for name in GROUPS for item in group.get(name) or ()]
        nested = (item.get("DiffusionGradientDirectionSequence") or () for item in found)
        return [*found, *(item for sequence in nested for item in sequence)]

    shared = items(dataset.get("SharedFunctionalGroupsSequence") or ())
    return [
        Fields(*items([group]), *shared, dataset)
        for group in dataset.PerFrameFunctionalGroupsSequence
    ]


def plane_affine(plane: Plane, step: np.ndarray | float) -> np.ndarray:
    """Return the voxel-to-LPS affine of a stack; `step` is a vector, or mm along the normal."""
    along, down = np.reshape(plane.orientation, (2, 3))
    along, down = along / np.linalg.norm(along), down / np.linalg.norm(down)
    across = np.cross(along, down) * step if np.ndim(step) == 0 else step
    columns = [along * plane.spacing[0], down * plane.spacing[1], across, plane.position]
    return np.vstack([np.array(columns).T, [0, 0, 0, 1]])
