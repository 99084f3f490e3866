"""The left ventricle's wall in one frame: its thickness, by the AHA's segments, and its strain."""

import math
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from medisent.apps.cardiac.measures import LV, MYO, RV
from medisent.data.orientation import Orientation
from medisent.io.volume import Volume

ANGLES = np.radians(np.arange(2.5, 360, 5))
RAY_STEP_MM = 0.25
#: A wall thinner than this is absent, and a ring needs one along this share of its rays.
THINNEST_MM, CLOSED = 1.0, 0.9
#: A narrower cavity is the apex's cap, where a short-axis slice cuts the wall at a slant.
NARROWEST_RADIUS_MM = 4.0
#: The AHA's numbers of each level from the base, going round from the septum by the anterior wall,
#: and the angle at which the first begins. The RV's anterior insertion lies at `INSERTION`.
LEVELS = ((2, 1, 6, 5, 4, 3), 0), ((8, 7, 12, 11, 10, 9), 0), ((14, 13, 16, 15), -45)
INSERTION = 60


class Ring(NamedTuple):
    """The cavity and wall of one slice, along rays from the cavity's centre at `ANGLES`.

    Attributes:
        inner_mm: The endocardium's distance.
        thickness_mm: From there to the nearest point of the epicardium.
        septum: Towards the right ventricle, as a complex number; 0 if the slice has none.
        insertions: The angles from `septum` to both ends of the right ventricle's contact with the
            wall, in radians and in rising order.
    """

    inner_mm: np.ndarray
    thickness_mm: np.ndarray
    septum: complex
    insertions: tuple[float, float]

    @property
    def closure(self) -> float:
        """The share of the cavity's outline that myocardium surrounds."""
        return float(np.mean(self.thickness_mm >= THINNEST_MM))

    @property
    def circumference_mm(self) -> float:
        """The circumference of the endocardium."""
        points = self.inner_mm * np.exp(1j * ANGLES)
        return float(np.abs(points - np.roll(points, 1)).sum())


class Wall(NamedTuple):
    """The wall measures of one frame.

    Attributes:
        segments_mm: The mean thickness of segments 1 to 16. NaN where it cannot be told.
        slices: The circumference and the mean thickness in mm of each closed ring, by its slice.
    """

    segments_mm: list[float]
    thickest_mm: float
    slices: dict[int, tuple[float, float]]


def stack_of(mask: Volume) -> tuple[np.ndarray, np.ndarray]:
    """Return a volume with its slice axis third, and each axis's step as a column, in RAS."""
    across = Orientation.of(mask).order[2]
    order = [*(axis for axis in range(3) if axis != across), across]
    return mask.array.transpose(*order, *range(3, mask.array.ndim)), mask.affine[:3, order]


def ring_of(plane: np.ndarray, classes: dict[str, int], spacing_mm: np.ndarray) -> Ring | None:
    """Return a slice's myocardial ring, or None if the slice has no cavity."""
    if not (cavity := plane == classes[LV]).any():
        return None
    ventricle = cavity | (plane == classes.get(MYO, -1))
    centre = np.argwhere(cavity).mean(0)
    reach = np.linalg.norm((np.argwhere(ventricle) - centre) * spacing_mm, axis=1).max()
    radii = np.arange(RAY_STEP_MM / 2, reach + 4 * spacing_mm.max(), RAY_STEP_MM)
    steps = np.array([np.cos(ANGLES), np.sin(ANGLES)]) / spacing_mm[:, None]
    points = centre[:, None, None] + steps[..., None] * radii

    def length_within(marked: np.ndarray) -> np.ndarray:
        """Return the length of each ray that lies within a mask.

        Summing the interpolated mask along a ray finds its edge to a fraction of a pixel.
        """
        along = ndimage.map_coordinates(marked.view(np.uint8), points, np.float32, order=1)
        return ndimage.gaussian_filter1d(along.sum(1) * RAY_STEP_MM, 1.5, mode="wrap")

    inner, outer = length_within(cavity), length_within(ventricle)
    fine = np.radians(np.arange(360))
    epicardium = np.interp(fine, ANGLES, outer, period=2 * np.pi) * np.exp(1j * fine)
    thickness = np.abs((inner * np.exp(1j * ANGLES))[:, None] - epicardium).min(1)
    right = plane == classes.get(RV, -1)
    touching = right & ndimage.binary_dilation(ventricle, iterations=2)
    offsets = (np.argwhere(touching if touching.any() else right) - centre) * spacing_mm @ (1, 1j)
    septum = complex((offsets / np.abs(offsets).clip(1)).sum())
    turns = np.angle(offsets / septum) if septum else np.zeros(1)
    return Ring(inner, thickness, septum, (float(turns.min()), float(turns.max())))


def wall_of(mask: Volume) -> Wall:
    """Measure a 3D mask's wall. Its segments start at the right ventricle's anterior insertion."""
    array, steps = stack_of(mask)
    spacing_mm = np.linalg.norm(steps[:, :2], axis=0)
    rings = {
        index: ring
        for index in range(array.shape[2])
        if (ring := ring_of(array[..., index], mask.classes, spacing_mm))
        and ring.closure >= CLOSED
        and ring.inner_mm.mean() >= NARROWEST_RADIUS_MM
    }
    return Wall(
        _segments(list(rings.values()), steps),
        max((float(ring.thickness_mm.max()) for ring in rings.values()), default=math.nan),
        {z: (ring.circumference_mm, float(ring.thickness_mm.mean())) for z, ring in rings.items()},
    )


def _segments(rings: list[Ring], steps: np.ndarray) -> list[float]:
    segments = [math.nan] * 16
    if len(rings) < len(LEVELS) or not any(ring.septum for ring in rings):
        return segments
    sizes, half = [(ring.inner_mm + ring.thickness_mm).mean() for ring in rings], len(rings) // 2
    from_base = rings if sum(sizes[:half]) >= sum(sizes[-half:]) else rings[::-1]
    septum = np.angle(sum(ring.septum for ring in rings))
    way = _towards_anterior(septum, steps)
    # Towards the apex the right ventricle dwindles, so the insertion is read above that third.
    upper = [ring for ring in from_base[: -(len(rings) // len(LEVELS))] if ring.septum]
    insertions = [
        np.angle(ring.septum * np.exp(1j * (ring.insertions[way > 0] - septum)))
        for ring in upper or [ring for ring in rings if ring.septum]
    ]
    around = np.degrees(ANGLES - septum - np.median(insertions)) * way + INSERTION
    thirds = np.array_split([ring.thickness_mm for ring in from_base], len(LEVELS))
    for third, (numbers, start) in zip(thirds, LEVELS, strict=True):
        sectors = (around - start) % 360 // (360 / len(numbers))
        for sector, number in enumerate(numbers):
            segments[number - 1] = float(third[:, sectors == sector].mean())
    return segments


def _towards_anterior(septum: float, steps: np.ndarray) -> int:
    """Return 1 if `ANGLES` go from the septum to the anterior wall, and -1 if to the inferior one.

    The anterior wall is the one nearer the head. Some files, as ACDC's, have lost their true
    orientation, and claim to be axial. Their slices are taken to lie as a scanner shows them: seen
    from the apex, as axial ones are seen from the feet.
    """
    directions = steps[:, :2] / np.linalg.norm(steps[:, :2], axis=0)
    if np.abs(directions[2]).max() < 1e-3:
        return 1 if np.linalg.det(directions[:2]) > 0 else -1
    return 1 if directions[2] @ (-np.sin(septum), np.cos(septum)) > 0 else -1


def strains_percent(ed: Wall, es: Wall) -> tuple[float, float]:
    """Return how the endocardium's length, and the wall's thickness, change from ED to ES."""
    if not (shared := sorted(ed.slices.keys() & es.slices.keys())):
        return math.nan, math.nan
    before, after = (np.sum([wall.slices[z] for z in shared], 0) for wall in (ed, es))
    circumferential, radial = (100 * (after / before - 1)).tolist()
    return circumferential, radial
