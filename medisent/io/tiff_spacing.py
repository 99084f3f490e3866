"""The voxel size of a TIFF: from nnU-Net's file beside it, or from ImageJ's or OME's header."""

import json
import math
import re
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import tifffile

from medisent.errors import ImageError
from medisent.io import archives
from medisent.io.names import name_key

#: By `name_key`, which turns the micro sign into the Greek letter.
MM_PER_UNIT = {
    "pm": 1e-9, "å": 1e-7, "angstrom": 1e-7, "nm": 1e-6, "nanometer": 1e-6, "um": 1e-3,
    "μm": 1e-3, "micron": 1e-3, "micrometer": 1e-3, "mm": 1.0, "millimeter": 1.0, "cm": 10.0,
    "centimeter": 10.0, "dm": 100.0, "m": 1e3, "meter": 1e3, "in": 25.4, "inch": 25.4,
    "inche": 25.4,
}  # fmt: skip
MS_PER_UNIT = {"ms": 1.0, "msec": 1.0, "s": 1e3, "sec": 1e3, "min": 6e4, "h": 3.6e6, "hr": 3.6e6}


class Calibration(NamedTuple):
    """The steps along a TIFF's columns, rows and slices, and between its frames.

    Attributes:
        remark: What had to be assumed or left out.
    """

    spacing_mm: tuple[float, ...] = (1.0, 1.0, 1.0)
    frame_ms: float | None = None
    remark: str = ""


def sidecar_spacing(path: Path) -> tuple[float, ...] | None:
    """Return the spacing from `a.json`, nnU-Net's sidecar file for `a.tif` or `a_0001.tif`."""
    names = dict.fromkeys([path.stem, re.sub(r"_\d{4}$", "", path.stem)])
    for sidecar in filter(archives.exists, (path.with_name(f"{name}.json") for name in names)):
        try:
            with archives.open_file(sidecar) as stream:
                given = json.load(stream).get("spacing")
            if given is None:
                continue
            z, y, x = map(float, given)
            if not all(0 < abs(step) < math.inf for step in (x, y, z)):
                raise ValueError(given)
        except (ValueError, TypeError, AttributeError) as error:
            raise ImageError(
                f'{sidecar}: write it like {{"spacing": [3, 1, 1]}}, with the slices first.'
            ) from error
        return x, y, z
    return None


def header_calibration(file: tifffile.TiffFile, path: Path, *, has_slices: bool) -> Calibration:
    """Return ImageJ's or OME's voxel size. Other TIFFs' resolution is for printing, and unused."""
    if file.is_ome:
        sizes, units, frame_ms = _ome(file.ome_metadata or "")
    elif file.is_imagej:
        sizes, units, frame_ms = _imagej(file)
    else:
        return Calibration()
    scales = [_mm_per(unit) for unit in units]
    x, y, z = (abs(size * scale) for size, scale in zip(sizes, scales, strict=True))
    remedy = f'To set the spacing, write {path.stem}.json beside it, like {{"spacing": [3, 1, 1]}}.'
    if not (x and y):
        is_given = any(size not in (0, 1) for size in sizes)
        remark = (
            "the voxel size in its header is incomplete or in no known unit, so a pixel counts as "
            f"1 mm. {remedy}"
        )
        return Calibration(frame_ms=frame_ms, remark=remark * is_given)
    if z:
        return Calibration((x, y, z), frame_ms)
    z = scales[2] if file.is_imagej and scales[2] else x  # ImageJ leaves out a spacing of 1
    remark = f"its header gives no slice spacing, so that counts as {z:g} mm. {remedy}"
    return Calibration((x, y, z), frame_ms, remark * has_slices)


def _mm_per(unit: str) -> float:
    """Return a unit's length, or 0. ImageJ writes letters outside ASCII as escapes."""
    spelt = re.sub(r"\\u([0-9a-fA-F]{4})", lambda code: chr(int(code[1], 16)), unit)
    return MM_PER_UNIT.get(name_key(spelt).removesuffix("s").replace("metre", "meter"), 0.0)


def _ome(xml: str) -> tuple[list[float], list[str], float | None]:
    pixels = next(ElementTree.fromstring(xml).iterfind(".//{*}Pixels"), ElementTree.Element(""))
    sizes = [float(pixels.get(f"PhysicalSize{axis}", 0)) for axis in "XYZ"]
    units = [pixels.get(f"PhysicalSize{axis}Unit", "um") for axis in "XYZ"]
    ms_per_unit = MS_PER_UNIT.get(pixels.get("TimeIncrementUnit", "s"), 0)
    return sizes, units, float(pixels.get("TimeIncrement", 0)) * ms_per_unit or None


def _imagej(file: tifffile.TiffFile) -> tuple[list[float], list[str], float | None]:
    about, tags = file.imagej_metadata or {}, file.pages.first.tags
    resolutions = (tags.valueof(f"{axis}Resolution", (1, 1)) for axis in "XY")
    sizes = [length / pixels if pixels else 0.0 for pixels, length in resolutions]
    units = [str(about.get(f"{axis}unit", about.get("unit", ""))) for axis in "xyz"]
    frame_ms = float(about.get("finterval", 0)) * MS_PER_UNIT.get(about.get("tunit", "sec"), 0)
    return [*sizes, float(about.get("spacing", 0))], units, frame_ms or None
