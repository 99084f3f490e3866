"""The page of one case: its flags, the viewer, and each class's size."""

import re
from typing import Any

from medisent.data.loading import is_absent
from medisent.reports.page import fill
from medisent.reports.viewer import Viewer, viewer_of
from medisent.results.case import Case
from medisent.results.layouts import VOLUMES

#: The columns of `volumes.csv` that a page shows.
HEADINGS = {
    "class": "Class", "volume_ml": "Volume, mL", "voxels": "Voxels", "pieces": "Pieces",
    "mean_intensity": "Mean intensity", "sd_intensity": "Standard deviation",
}  # fmt: skip
#: A page's headline has the volumes of at most so many classes.
HEADLINE_CLASSES = 4


def case_viewer(case: Case, **options: Any) -> Viewer:
    """Return the viewer of a case. `options` are passed to `viewer_of`."""
    sources, scans = case.home.record.sources, {}
    for index, channel in enumerate(case.channels):
        if not is_absent(channel):
            modality = sources[index].modality if index < len(sources) else ""
            scans[modality or f"channel {index + 1}"] = channel
    doubts = case.prediction.doubts if case.prediction and not case.corrected else []
    options = {"frame": min(case.corrected, default=0)} | options
    return viewer_of(
        scans,
        {"Contours": case.mask},
        uncertainty=case.uncertainty(),
        doubted=[doubt.slices for doubt in doubts],
        **options,
    )


def case_page(
    case: Case,
    viewer: Viewer,
    template: str = "case.html",
    package: str | None = None,
    **values: Any,
) -> str:
    """Fill in `templates/case.html`, or an app's template that extends it, from the record."""
    record, frame = case.record, viewer.data["frame"]
    count = len(case.mask.classes) + len(record.regions)
    rows = record.measured.rows[VOLUMES.file][frame * count : (frame + 1) * count]
    headline = {f"{r['class']}, mL": r["volume_ml"] for r in rows if r["volume_ml"] is not None}
    common = {
        "title": record.name,
        "headline": headline if count <= HEADLINE_CLASSES else {},
        "flags": [(flag, _place(flag, viewer)) for flag in record.measured.flags],
        "measured": record.measured,
        "subject": record.attribute("subject"),
        "model": case.prediction.model if case.prediction else "",
        "mask_file": record.mask_file,
        "image_file": record.image_file() if record.image_file() in record.files else "",
        "has_scan": bool(case.channels),
        "corrected_in": list(dict.fromkeys(case.corrected.values())),
        "viewer": viewer.data,
        "has_viewer": True,
        "classes": [list(HEADINGS.values()), *([row.get(c) for c in HEADINGS] for row in rows)],
    }
    return fill(template, package, __package__, **common | values)


def _place(flag: str, viewer: Viewer) -> tuple[int, int]:
    """Return the slice and the frame that a flag names, or else the viewer's opening position."""
    named = {word: int(n) for word, n in re.findall(r"\b(slice|frame)s? (\d+)", flag)[::-1]}
    ends = [n for end, n in viewer.data.get("ends", {}).items() if f"at the {end}" in flag]
    return named.get("slice", [*ends, viewer.opening_slice][0]), named.get(
        "frame", viewer.data["frame"]
    )
