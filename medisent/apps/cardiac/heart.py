"""All cardiac measures of one mask, and its row of `measures.csv`."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel

from medisent.apps.cardiac import body
from medisent.apps.cardiac.checks import CHECKS, shape_flags
from medisent.apps.cardiac.corrected_frames import (
    MeasuredFrames,
    frames_after_correction,
    unmeasured,
)
from medisent.apps.cardiac.coverage import OF_THE_EXAM, Signs, end_signs
from medisent.apps.cardiac.cycle import peak_rates
from medisent.apps.cardiac.intervals import (
    ENDS,
    Intervals,
    as_columns,
    beat_intervals,
    frame_intervals,
)
from medisent.apps.cardiac.measures import (
    CHAMBERS,
    LV,
    MYO,
    RV,
    Curves,
    Measures,
    Phases,
    find_phases,
    find_rv_phases,
    measure_pair,
    measures_at,
    volume_curves,
)
from medisent.apps.cardiac.papillary import BLOOD, MUSCLE, with_papillary_muscles
from medisent.apps.cardiac.wall import Wall, strains_percent, wall_of
from medisent.errors import ImageError
from medisent.io.volume import Doubt, Volume
from medisent.results.record import Prediction
from medisent.results.volumes import voxel_counts

#: The columns of measures over the body's surface area, and those measures.
INDEXED = {
    "lv_edvi_ml_m2": "lv_edv_ml", "lv_esvi_ml_m2": "lv_esv_ml", "lv_svi_ml_m2": "lv_sv_ml",
    "rv_edvi_ml_m2": "rv_edv_ml", "rv_esvi_ml_m2": "rv_esv_ml", "rv_svi_ml_m2": "rv_sv_ml",
    "massi_g_m2": "mass_g", "cardiac_index_l_min_m2": "cardiac_output_l_min",
}  # fmt: skip
RATES = "peak_ejection_ml_s", "peak_filling_ml_s"
STRAINS = "circumferential_strain_percent", "radial_strain_percent"
SEGMENTS = tuple(f"wall_{number:02d}_mm" for number in range(1, 17))
NUMBERS = (
    "frames", *Measures._fields, *(f"{name}_ml" for name in CHAMBERS), "rv_ed_frame", "rv_es_frame",
    "frame_ms", body.RATE, "cardiac_output_l_min", "bsa_m2", *INDEXED, *RATES, *STRAINS,
    "max_wall_mm", *SEGMENTS, *ENDS, *CHECKS, "flag_count",
)  # fmt: skip


class Details(BaseModel):
    """The facts of a heart's scan, and the user's choices, that its record stores.

    Attributes:
        body: The height, weight and heart rate, as far as they are known.
        phases: ED and ES, if they were set by hand.
        series: The numbers of the DICOM series, and `series_notes` why they were chosen.
    """

    frame_ms: float | None = None
    body: dict[str, float] = {}
    phases: Phases | None = None
    papillary: str = BLOOD
    series: str = ""
    series_notes: str = ""


class Measured(NamedTuple):
    """The cardiac measures and flags of one mask.

    Attributes:
        phases: ED and ES of a cine, and `rv_phases` those of its right ventricle.
        walls: At ED and ES, or of its one frame.
        body: The height, weight and heart rate, as far as they are known.
        ends: Of a single frame that was checked, the signs of a cut stack.
        doubts: Of each frame, while the mask is the model's.
        is_systole: Whether it is a single frame that the manifest marks as ES.
    """

    curves: Curves
    flags: Sequence[str] = ()
    checks: dict[str, float] | None = None
    phases: Phases | None = None
    rv_phases: Phases | None = None
    walls: Sequence[Wall] = ()
    frame_ms: float | None = None
    body: dict[str, float] = {}  # noqa: RUF012
    papillary: str = BLOOD
    ends: Signs | None = None
    doubts: Sequence[Doubt] = ()
    is_systole: bool = False

    @property
    def frames(self) -> int:
        """The number of frames in the volume curves."""
        return max(map(len, self.curves.values()))

    @property
    def doubtful_slices(self) -> list[int]:
        """The slices with uncertain contours, in the frames that are measured."""
        frames = {*(self.phases or range(self.frames)), *(self.rv_phases or ())}
        return sorted({z for n in frames if self.doubts for z in self.doubts[n].slices})


def measure_heart(
    mask: Volume,
    details: Details,
    prediction: Prediction | None = None,
    corrected: Collection[int] = (),
    image: Volume | None = None,
) -> Measured:
    """Measure a heart's mask. A corrected mask, or another program's, is flagged anew.

    Args:
        mask: With the class `lv`.
        details: From its record.
        prediction: What the model made, if medisent made the mask.
        corrected: The frames that a person has changed since.
        image: The scan, if papillary muscles count as muscle.
    """
    counted = mask
    if details.papillary == MUSCLE:
        if image is None:
            raise ImageError(
                "Papillary muscles are found in the scan, and this folder has no copy of it. Run "
                "`segment` on the scan, or measure with --papillary blood."
            )
        counted = with_papillary_muscles(mask, image)
    curves = volume_curves(counted)
    chosen = MeasuredFrames(find_phases(curves), find_rv_phases(curves))
    if by_hand := details.phases:
        chosen = MeasuredFrames(by_hand, by_hand, unmeasured(corrected, by_hand, by_hand))
    elif corrected and prediction and mask.frames > 1:
        chosen = frames_after_correction(curves, voxel_counts(mask), prediction.voxels, corrected)
    is_predicted, has_flags = (
        prediction and not corrected,
        not prediction or prediction.flags is not None,
    )
    flags = list((prediction.flags if prediction else mask.flags) or ())
    if has_flags and not is_predicted:
        flags = [flag for flag in flags if flag.startswith(OF_THE_EXAM) or not prediction]
        flags = list(dict.fromkeys([*flags, *shape_flags(mask, *chosen[:2]), *chosen.flags]))
    frame_ms, rate = details.frame_ms, details.body.get(body.RATE)
    if not body.makes_a_beat(frame_ms, mask.frames):
        frame_ms = 60_000 / rate / mask.frames if rate and mask.frames > 1 else None
    return Measured(
        curves,
        flags,
        prediction.checks if prediction and is_predicted else {},
        chosen.lv,
        chosen.rv if RV in curves else None,
        [wall_of(mask.at(n)) for n in chosen.lv or [0] * (mask.frames == 1) if MYO in mask.classes],
        frame_ms,
        details.body,
        details.papillary,
        end_signs(mask) if mask.frames == 1 and has_flags else None,
        prediction.doubts if prediction and is_predicted else (),
    )


def intervals_of(heart: Measured, pair: tuple[Measured, Measured] | None = None) -> Intervals:
    """Return each measure's 90% interval, where the model's uncertainty is known."""
    found: Intervals = {}
    if heart.doubts and heart.frames == 1:
        volumes_ml = {name: curve[0] for name, curve in heart.curves.items()}
        found |= frame_intervals(volumes_ml, heart.doubts[0])
    if pair and len(doubts := [*pair[0].doubts, *pair[1].doubts]) == 2:
        measures = measure_pair(pair[0].curves, pair[1].curves)
        found |= beat_intervals(measures._asdict(), doubts, (0, 1), None)
    if heart.doubts and heart.phases:
        measures = measures_at(heart.curves, heart.phases, heart.rv_phases)
        found |= beat_intervals(measures._asdict(), heart.doubts, heart.phases, heart.rv_phases)
    return found


def numbers_of(heart: Measured, pair: tuple[Measured, Measured] | None = None) -> dict[str, float]:
    """Return the known values of `NUMBERS`. A single frame gets the values of its ED-ES pair."""
    measures = measures_at(heart.curves, heart.phases, heart.rv_phases)
    walls = heart.walls
    if pair:
        measures, walls = (
            measure_pair(pair[0].curves, pair[1].curves),
            [*pair[0].walls, *pair[1].walls],
        )
    found: dict[str, Any] = {
        "frames": heart.frames,
        **measures._asdict(),
        "frame_ms": heart.frame_ms,
    }
    if heart.frames == 1:
        found |= {f"{name}_ml": curve[0] for name, curve in heart.curves.items()}
    found |= zip(("rv_ed_frame", "rv_es_frame"), heart.rv_phases or (), strict=False)
    rate, area = heart.body.get(body.RATE, math.nan), body.surface_area_m2(heart.body)
    found |= {
        body.RATE: rate,
        "cardiac_output_l_min": measures.lv_sv_ml * rate / 1000,
        "bsa_m2": area,
    }
    found |= {name: found[plain] / area for name, plain in INDEXED.items()}
    if heart.phases:
        found |= zip(RATES, peak_rates(heart.curves[LV], heart.frame_ms), strict=True)
    if len(walls) == 2:
        found |= zip(STRAINS, strains_percent(*walls), strict=True)
    if len(walls) == 2 or (walls and not heart.is_systole):
        found |= zip(SEGMENTS, walls[0].segments_mm, strict=True)
        found["max_wall_mm"] = walls[0].thickest_mm
    found |= as_columns(intervals_of(heart, pair))
    found |= (heart.checks or {}) | {"flag_count": len(heart.flags)}
    return {
        name: found[name]
        for name in NUMBERS
        if math.isfinite(found.get(name) or 0) and found.get(name) is not None
    }
