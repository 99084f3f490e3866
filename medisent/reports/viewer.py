"""The slice viewer of all pages: scans and masks, packed for `templates/viewer.js`.

Give the result of `viewer_of` to a `Block`, or to the macro `viewer` of `templates/parts.html`.
"""

import base64
import io
import math
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from medisent.data.orientation import Orientation, side_letters
from medisent.io.colours import colour, rgb
from medisent.io.volume import PICTURE, Volume

#: The most characters of one viewer's pictures, which keeps its page under 5 MB.
MOST_CHARACTERS = 4_600_000
#: A first guess at how many voxels fit into a character, as JPEG in base64.
VOXELS_PER_CHARACTER = 5
#: The most rows of one JPEG of stacked slices. Browsers refuse a canvas that is much taller.
SHEET_ROWS = 16_000
#: In RAS. Slices are shown with the head or the chest up, and the patient's left on the right.
UP, RIGHT = np.array([0, 0.5, 1]), np.array([-1, -0.5, 0])
THUMBNAIL_PIXELS = 64
#: Intensities are counted in so many bins, on their way to 256 grey levels.
BINS = 4096
#: An uncertainty of 0 to 1 is stored in so many steps.
UNCERTAINTY_STEPS = 40


class Viewer(NamedTuple):
    """The data for a page's slice viewer, and a thumbnail of the opening slice as a data URL."""

    data: dict[str, Any]
    thumbnail: str

    @property
    def opening_slice(self) -> int:
        """The slice that the viewer shows first, counted from 1."""
        return int(self.data["cursor"][2]) + 1


def viewer_of(
    scans: Mapping[str, Volume],
    masks: Mapping[str, Volume],
    *,
    uncertainty: np.ndarray | None = None,
    focus: np.ndarray | None = None,
    frame: int = 0,
    doubted: Sequence[Sequence[int]] = (),
    margin_mm: float | None = None,
    most_characters: int = MOST_CHARACTERS,
) -> Viewer:
    """Pack scans and masks that all lie on one grid. Every slice and frame is kept.

    A scan that is too large for `most_characters` is shown with coarser pixels in plane.

    Args:
        scans: By their titles. The viewer shows one, or a blend of the first with another.
        masks: By their titles, each with `classes`. The second is drawn with white lines.
        uncertainty: From 0 to 1, with the shape of the scans.
        focus: Booleans `(x, y, z)`. The viewer opens on the slice with most of them; by default
            on a doubted slice, or else on the largest cross-section of the first mask.
        frame: The frame to open on.
        doubted: For each frame, the slices to mark with a question mark, counted from 1.
        margin_mm: Crop the slices to this distance around the masks. By default they are whole.
        most_characters: The limit on the size of the pictures together.
    """
    grid = next(iter([*scans.values(), *masks.values()]))
    slice_axis = Orientation.of(grid).order[2]
    axes = [*(axis for axis in range(3) if axis != slice_axis), slice_axis]
    steps = grid.affine[:3, axes]
    spacing_mm = np.linalg.norm(steps, axis=0)

    def stacked(array: np.ndarray) -> np.ndarray:
        """Return `(frame, slice, row, column)`."""
        return array.reshape(*array.shape[:3], -1).transpose(3, *axes[::-1])

    names = list(dict.fromkeys(name for mask in masks.values() for name in mask.classes))
    crop = _crop([stacked(mask.array) for mask in masks.values()], spacing_mm, margin_mm)
    labels = [_indices(stacked(mask.array)[crop], mask.classes, names) for mask in masks.values()]
    values = [stacked(scan.array)[crop] for scan in scans.values()]
    shape = (labels or values)[0].shape
    marked = labels[0][frame] > 0 if labels else np.zeros(shape[1:], bool)
    if focus is not None and focus.any():
        marked = stacked(focus)[crop][0]
    cursor = _cursor(marked, doubted[frame] if doubted else ())
    factor = math.ceil(
        math.sqrt(len(values) * math.prod(shape) / (VOXELS_PER_CHARACTER * most_characters)) or 1
    )
    scales = [_GreyScale.of(of_scan[frame], marked) for of_scan in values]
    doubt = None if uncertainty is None else stacked(uncertainty)[crop]
    while True:
        greys = [s.greys(_pooled(v, factor, np.add)) for s, v in zip(scales, values, strict=True)]
        sheets = [_sheets(of_scan) for of_scan in greys]
        packed = [_deflated(_pooled(of_mask, factor, np.maximum)) for of_mask in labels]
        packed_doubt = ""
        if doubt is not None:
            packed_doubt = _deflated(_pooled(doubt, factor, np.maximum) * UNCERTAINTY_STEPS + 0.5)
        size = sum(map(len, [*(url for urls in sheets for url in urls), *packed, packed_doubt]))
        if size <= most_characters or factor >= max(shape[2:]):
            break
        factor = max(factor + 1, math.floor(factor * math.sqrt(size / most_characters)))
    is_placed = _knows_sides(grid)
    planes = [_plane(normal, steps / spacing_mm, is_placed=is_placed) for normal in (2, 1, 0)]
    data = {
        "size": [-(-shape[3] // factor), -(-shape[2] // factor), shape[1]],
        "frames": shape[0],
        "spacingMm": (spacing_mm * (factor, factor, 1)).tolist(),
        "unit": "pixels" if grid.header is PICTURE else "mm",
        "coarsening": factor,
        "planes": planes[:1] if shape[1] == 1 else planes,
        "scans": [
            {"title": title, "sheets": urls, "levels": scale.levels(), "window": scale.window}
            for title, urls, scale in zip(scans, sheets, scales, strict=True)
        ],
        "masks": [{"title": t, "voxels": v} for t, v in zip(masks, packed, strict=True)],
        "classes": [{"name": name, "colour": colour(n)} for n, name in enumerate(names)],
        "uncertainty": packed_doubt,
        "uncertaintySteps": UNCERTAINTY_STEPS,
        "cursor": [cursor[0] // factor, cursor[1] // factor, cursor[2]],
        "frame": frame,
        "doubted": [list(slices) for slices in doubted],
    }
    opening = [layer[0][frame, cursor[2]] if layer else None for layer in (values, labels)]
    window = scales[0].window if scales else (0, 1)
    return Viewer(data, _thumbnail(opening[0], opening[1], window, planes[0], spacing_mm))


class _GreyScale(NamedTuple):
    """From intensities to 256 grey levels, which lie closest where the scan has most voxels.

    With even steps, a CT's soft tissue would get too few levels for a narrow window.
    """

    low: float
    step: float
    table: np.ndarray
    window: tuple[float, float]

    @classmethod
    def of(cls, values: np.ndarray, marked: np.ndarray) -> "_GreyScale":
        stride = max(round(math.sqrt(values.size / 20_000)), 1)
        sample = np.sort(values[:, ::stride, ::stride].astype(np.float32), axis=None)
        rows = np.flatnonzero(marked.any((1, 2)))[::4]
        findings = values[rows][marked[rows]].astype(np.float32)
        low, high = float(sample[0]), float(max(sample[-1], findings.max(initial=sample[-1])))
        step = (high - low) / (BINS - 1) or 1.0
        edges = low + step * np.arange(BINS)
        counts = np.diff(np.searchsorted(sample, edges, "right"), prepend=0).astype(float)
        density = np.sqrt(np.convolve(counts, np.ones(65), "same"))
        shares = np.cumsum(density + density.mean() / 2)
        table = np.rint(255 * (shares - shares[0]) / np.ptp(shares)).astype(np.uint8)
        dark, bright = (float(sample[int(share * (len(sample) - 1))]) for share in (0.005, 0.997))
        if findings.size:
            bright = max(bright, float(np.percentile(findings, 90)))
        return cls(low, step, table, (dark, bright) if bright > dark else (low, low + step * BINS))

    def greys(self, values: np.ndarray) -> np.ndarray:
        bins = np.subtract(values, self.low - self.step / 2, dtype=np.float32, order="C")
        bins *= 1 / self.step
        return self.table.take(bins.clip(0, BINS - 1, out=bins).astype(np.uint16))

    def levels(self) -> list[float]:
        """Return the intensity that each grey level stands for."""
        bins = np.searchsorted(self.table, np.arange(257))
        middles = self.low + self.step * ((bins[:-1] + bins[1:] - 1) / 2).clip(0)
        return [float(f"{level:.5g}") for level in middles]


def _crop(masks: list[np.ndarray], spacing_mm: np.ndarray, margin_mm: float | None) -> Any:
    """Return the index of a square around the masks, in plane."""
    if margin_mm is None or not (marked := np.any([m.any((0, 1)) for m in masks], 0)).any():
        return ...
    ends = np.array([np.flatnonzero(marked.any(axis))[[0, -1]] for axis in (1, 0)])
    half_mm = (np.ptp(ends, axis=1) * spacing_mm[1::-1]).max() / 2 + margin_mm
    halves, middles = (half_mm // spacing_mm[1::-1]).astype(int), ends.sum(1) // 2
    return ..., *(slice(max(m - h, 0), m + h + 2) for m, h in zip(middles, halves, strict=True))


def _indices(values: np.ndarray, classes: Mapping[str, int], names: list[str]) -> np.ndarray:
    """Number a mask's classes by their places in `names`, from 1."""
    table = np.zeros(max(classes.values(), default=0) + 2, np.uint8)
    table[list(classes.values())] = [names.index(name) + 1 for name in classes]
    indices = np.empty(values.shape, np.uint8)
    for place in np.ndindex(values.shape[:2]):  # all at once would take eight bytes a voxel
        table.take(values[place], out=indices[place], mode="clip")
    return indices


def _cursor(marked: np.ndarray, doubted: Sequence[int]) -> list[int]:
    """Return the column, row and slice of the marked voxel to open on."""
    areas = np.array([np.count_nonzero(plane) for plane in marked])
    slices = [number - 1 for number in doubted] or list(range(len(areas)))
    index = max(slices, key=lambda n: (areas[n], -abs(n - len(areas) // 2)))
    if not len(voxels := np.argwhere(marked[index])):
        return [marked.shape[2] // 2, marked.shape[1] // 2, index]
    row, column = voxels[np.abs(voxels - np.median(voxels, 0)).sum(1).argmin()].tolist()
    return [column, row, index]


def _pooled(array: np.ndarray, factor: int, combine: np.ufunc) -> np.ndarray:
    """Join squares of pixels: by their mean, or by their maximum so that no small lesion goes."""
    if factor == 1:
        return array
    pooled = array[..., ::factor, ::factor].astype(np.float32 if combine is np.add else array.dtype)
    counts = np.ones(pooled.shape[2:], np.float32)
    for row, column in list(np.ndindex(factor, factor))[1:]:
        part = array[..., row::factor, column::factor]
        within = ..., slice(part.shape[2]), slice(part.shape[3])
        combine(pooled[within], part, out=pooled[within])
        counts[within] += 1
    return pooled / counts if combine is np.add else pooled


def _sheets(greys: np.ndarray) -> list[str]:
    """Return all slices, one below the other, as JPEG pictures."""
    rows = greys.reshape(-1, greys.shape[-1])
    quality = 92 if greys.size < 4_000_000 else 82
    starts = range(0, len(rows), SHEET_ROWS)
    return [_jpeg(Image.fromarray(rows[start : start + SHEET_ROWS]), quality) for start in starts]


def _jpeg(picture: Image.Image, quality: int) -> str:
    picture.save(content := io.BytesIO(), "JPEG", quality=quality)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getbuffer()).decode()}"


def _deflated(array: np.ndarray) -> str:
    packer = zlib.compressobj(strategy=zlib.Z_RLE)
    content = packer.compress(np.ascontiguousarray(array, np.uint8).data) + packer.flush()
    return base64.b64encode(content).decode()


def _knows_sides(volume: Volume) -> bool:
    if hasattr(header := volume.header, "get_sform"):
        return bool(header["sform_code"] or header["qform_code"])
    return header is not PICTURE


def _plane(normal: int, directions: np.ndarray, *, is_placed: bool) -> dict[str, Any]:
    """Return which axes run across and down the screen, and which of the two are reversed."""
    in_plane = [axis for axis in range(3) if axis != normal]
    across, down = sorted(in_plane, key=lambda axis: abs(UP @ directions[:, axis]))
    flips = [bool(RIGHT @ directions[:, across] < 0), bool(UP @ directions[:, down] > 0)]
    right, bottom = (directions[:, [across, down]] * np.where(flips, -1, 1)).T
    marks = [side_letters(way) if is_placed else "" for way in (-bottom, right, bottom, -right)]
    return {"normal": normal, "axes": [across, down], "flips": flips, "marks": marks}


def _thumbnail(
    values: np.ndarray | None,
    labels: np.ndarray | None,
    window: tuple[float, float],
    plane: Mapping[str, Any],
    spacing_mm: np.ndarray,
) -> str:
    """Return one slice `(row, column)`, the way up that the viewer shows it, with tinted masks."""
    rows, columns = next(layer.shape for layer in (values, labels) if layer is not None)
    extent_mm = np.array([columns, rows]) * spacing_mm[:2]
    counts = np.maximum(THUMBNAIL_PIXELS * extent_mm / extent_mm.max(), 1).astype(int)
    chosen = np.ix_(
        np.arange(counts[1]) * rows // counts[1], np.arange(counts[0]) * columns // counts[0]
    )
    pixels = np.zeros((*counts[::-1], 3))
    if values is not None:
        pixels += np.interp(values[chosen], window, (0, 255))[..., None]
    if labels is not None:
        shown = labels[chosen]
        tints = np.array([rgb(index - 1) for index in range(int(shown.max()) + 1)])[shown]
        pixels = np.where(shown[..., None] > 0, 0.45 * pixels + 0.55 * tints, pixels)
    pixels = pixels if plane["axes"][0] == 0 else pixels.swapaxes(0, 1)
    pixels = np.flip(pixels, tuple(1 - n for n, is_on in enumerate(plane["flips"]) if is_on))
    return _jpeg(Image.fromarray(pixels.astype(np.uint8)), 70)
