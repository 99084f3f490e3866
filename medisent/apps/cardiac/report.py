"""The page of one cardiac scan: its flags, the cine with its contours, and the measures."""

import math
from typing import Any

import numpy as np

from medisent.apps.cardiac.coverage import base_direction
from medisent.apps.cardiac.heart import SEGMENTS, Details, Measured
from medisent.apps.cardiac.measures import LV, NAMES, RV
from medisent.apps.cardiac.wall import LEVELS, stack_of
from medisent.io.colours import colour
from medisent.reports.viewer import Viewer
from medisent.results.case import Case
from medisent.results.case_page import case_page, case_viewer

#: The viewer shows the slices up to this distance around the heart.
MARGIN_MM = 25
HEADLINE = {
    "lv_ef_percent": ("LV ejection fraction", "%"), "lv_edv_ml": ("LV end-diastolic volume", " mL"),
    "rv_ef_percent": ("RV ejection fraction", "%"), "mass_g": ("LV mass", " g"),
}  # fmt: skip
VENTRICLES = {
    "edv_ml": "EDV, mL", "esv_ml": "ESV, mL", "sv_ml": "Stroke volume, mL",
    "ef_percent": "Ejection fraction, %", "edvi_ml_m2": "EDV, mL/m²", "esvi_ml_m2": "ESV, mL/m²",
}  # fmt: skip
FURTHER = {
    "mass_g": "LV mass, g", "massi_g_m2": "LV mass, g/m²", "max_wall_mm": "Thickest wall, mm",
    "heart_rate_bpm": "Heart rate, a minute", "cardiac_output_l_min": "Cardiac output, L/min",
    "bsa_m2": "Body surface area, m²", "peak_ejection_ml_s": "Peak ejection rate, mL/s",
    "peak_filling_ml_s": "Peak filling rate, mL/s",
    "circumferential_strain_percent": "Circumferential strain, %",
    "radial_strain_percent": "Radial strain, %",
}  # fmt: skip
#: The walls that get the palest and the darkest colour of the bull's-eye, in mm, and those colours.
THIN_MM, THICK_MM, PALE, DARK = 4, 18, (255, 245, 235), (166, 54, 3)


def heart_page(
    case: Case, heart: Measured, numbers: dict[str, float], details: Details, partner: str = ""
) -> tuple[str, Viewer]:
    """Return the text of a heart's page, and its viewer. `partner` names its ED or ES case."""
    mask, phases = case.mask, named_phases(heart)
    doubted = [n for n in phases.values() if heart.doubts and heart.doubts[n].slices]
    frame = next(iter([*doubted, *phases.values()]), 0)
    viewer = case_viewer(case, frame=frame, margin_mm=MARGIN_MM)
    areas = np.count_nonzero(stack_of(mask.at(phases.get("ED", 0)))[0], axis=(0, 1))
    slices = (np.flatnonzero(areas) + 1).tolist()[:: base_direction(areas)]
    ends = {"base": slices[0], "apex": slices[-1]} if slices[1:] else {}
    viewer.data.update(frameMs=heart.frame_ms, phases=phases, ends=ends)
    headline = {f"{NAMES[name]}, mL": f"{curve[0]:.0f}" for name, curve in heart.curves.items()}
    if mask.frames > 1 or partner:
        headline = {
            title: f"{numbers[name]:.0f}{unit}" if name in numbers else "n/a"
            for name, (title, unit) in HEADLINE.items()
        }
    colours = {name: colour(list(mask.classes).index(name)) for name in heart.curves}
    page = case_page(
        case,
        viewer,
        "heart.html",
        __package__,
        headline=headline,
        heart=heart,
        details=details,
        partner=partner,
        plot=_plot(heart, colours) if mask.frames > 1 else None,
        ventricles=[
            [title, *(_cell(numbers, f"{name}_{key}") for name in (LV, RV))]
            for key, title in VENTRICLES.items()
            if f"{LV}_{key}" in numbers
        ],
        further=[
            [title, _cell(numbers, name)] for name, title in FURTHER.items() if name in numbers
        ],
        bullseye=_bullseye([numbers[name] for name in SEGMENTS if name in numbers]),
        scale=(THIN_MM, THICK_MM, PALE, DARK),
    )
    return page, viewer


def named_phases(heart: Measured) -> dict[str, int]:
    """Return the frames that are measured: ED and ES, and any others of the right ventricle."""
    phases = dict(zip(("ED", "ES"), heart.phases or (), strict=False))
    own = zip(("RV-ED", "RV-ES"), heart.rv_phases or (), strict=False)
    return phases | {name: frame for name, frame in own if frame not in phases.values()}


def _cell(numbers: dict[str, float], name: str) -> list[float | None]:
    """Return the table cell of a measure, with the bounds of its interval."""
    return [numbers.get(key) for key in (name, f"{name}_low", f"{name}_high")]


def _plot(heart: Measured, colours: dict[str, str]) -> dict[str, Any]:
    """Return the curves and ticks, each as shares of the plot's width and height."""
    tick = 50 * math.ceil(max(curve.max() for curve in heart.curves.values()) / 300 or 1)
    top = tick * math.ceil(max(curve.max() for curve in heart.curves.values()) / tick or 1)
    places, unit = np.linspace(0, 1, heart.frames), heart.frame_ms or 1
    marked = {LV: heart.phases or (), RV: heart.rv_phases or ()}
    return {
        "curves": [
            (colours[name], list(zip(places, curve / top, strict=True)), marked.get(name, ()))
            for name, curve in heart.curves.items()
        ],
        "volumes": [(volume / top, volume) for volume in range(0, top + 1, tick)],
        "times": [
            (places[n], round(n * unit)) for n in range(0, heart.frames, heart.frames // 6 + 1)
        ],
        "unit": "ms" if heart.frame_ms else "frame",
    }


def _bullseye(thicknesses_mm: list[float]) -> list[dict[str, Any]]:
    """Return each segment as seen from the apex, with the septum on the left."""

    def point(radius: float, degrees: float) -> str:
        turn = math.radians(degrees)
        return f"{-radius * math.cos(turn):.1f} {-radius * math.sin(turn):.1f}"

    segments = []
    for level, (numbers, start) in enumerate(LEVELS if thicknesses_mm else ()):
        outer, inner, width = 100 - 27 * level, 73 - 27 * level, 360 / len(numbers)
        for sector, number in enumerate(numbers):
            first, last, mm = (
                start + sector * width,
                start + (sector + 1) * width,
                thicknesses_mm[number - 1],
            )
            darkness = float(np.clip((mm - THIN_MM) / (THICK_MM - THIN_MM), 0, 1))
            outline = (
                f"M{point(outer, first)} A{outer} {outer} 0 0 1 {point(outer, last)} "
                f"L{point(inner, last)} A{inner} {inner} 0 0 0 {point(inner, first)}Z"
            )
            middle = point((outer + inner) / 2, (first + last) / 2)
            shade = tuple(round(a + darkness * (b - a)) for a, b in zip(PALE, DARK, strict=True))
            segments.append(
                {
                    "number": number,
                    "mm": mm,
                    "outline": outline,
                    "middle": middle,
                    "shade": shade,
                    "is_dark": darkness > 0.6,
                }
            )
    return segments
