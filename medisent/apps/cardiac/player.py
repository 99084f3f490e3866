"""A cine's pictures for its page: a sheet of frames for each slice, cropped to the heart."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image

from medisent.apps.cardiac.measures import NAMES
from medisent.apps.cardiac.wall import stack_of
from medisent.data.cleanup import bounding_box
from medisent.data.orientation import side_letters
from medisent.io.colours import colour, rgb
from medisent.io.volume import Volume

#: The frames in a row of a sheet, and the most characters of all sheets together.
ACROSS, MOST_CHARACTERS = 8, 4_500_000
#: The grey of a mask's class is its place times this, so that no browser's rounding matters.
GREY_STEP = 60
MARGIN_MM, THUMBNAIL_PIXELS = 25, 96
#: In RAS: a short axis is shown with the head and the chest up, and the left side on the right.
UP, RIGHT = np.array([0, 0.5, 1]), np.array([-1, -0.5, 0])


def player_data(image: Volume | None, mask: Volume) -> tuple[dict[str, Any], np.ndarray]:
    """Return what the page's script needs, and the pictures `(slice, frame, row, column, 2)`."""
    labels, steps = _upright(mask)
    spacing_mm = np.linalg.norm(steps, axis=0)
    marked = np.asarray(labels.any((0, 1)))[..., None]
    box = bounding_box(marked if marked.any() else ~marked)[:2]
    half_mm = (
        max((part.stop - part.start) * mm for part, mm in zip(box, spacing_mm, strict=True)) / 2
    )
    middles, halves = (
        [(part.start + part.stop) // 2 for part in box],
        (half_mm + MARGIN_MM) // spacing_mm,
    )
    crop: tuple[Any, ...] = (
        ...,
        *(slice(max(m - int(h), 0), m + int(h) + 1) for m, h in zip(middles, halves, strict=True)),
    )
    shown = {name: value for name, value in mask.classes.items() if name in NAMES}
    greys = np.zeros(256, np.uint8)
    greys[list(shown.values())] = GREY_STEP * np.arange(1, len(shown) + 1)
    labels = greys[labels[crop]]
    pictures = np.stack(
        [labels // 2 if image is None else _windowed(_upright(image)[0][crop]), labels], -1
    )
    thinning = 1
    while True:
        thinned = pictures[:, :, ::thinning, ::thinning]
        sheets = [
            [_url(_sheet(of_slice[..., n]), kind) for n, kind in enumerate(("JPEG", "PNG"))]
            for of_slice in thinned
        ]
        if sum(len(url) for pair in sheets for url in pair) <= MOST_CHARACTERS or thinning > 64:
            break
        thinning += 1
    data = {
        "sheets": sheets,
        "frames": mask.frames,
        "across": ACROSS,
        "height": thinned.shape[2],
        "width": thinned.shape[3],
        "rowMm": spacing_mm[0] * thinning,
        "columnMm": spacing_mm[1] * thinning,
        "greyStep": GREY_STEP,
        "colours": [colour(list(mask.classes).index(name)) for name in shown],
        "marks": [
            side_letters(step) for step in (-steps[:, 0], steps[:, 1], steps[:, 0], -steps[:, 1])
        ],
    }
    return data, pictures


def thumbnail(pictures: np.ndarray, mask: Volume, frame: int) -> str:
    """Return a small picture of the slice with most of the heart, with its classes tinted."""
    greys, labels = np.moveaxis(pictures[fullest_slice(pictures, frame), frame], -1, 0)
    shades = [rgb(index) for index, name in enumerate(mask.classes) if name in NAMES]
    tint = np.array([(0, 0, 0), *shades])[labels // GREY_STEP]
    mixed = np.where(labels[..., None] > 0, 0.6 * greys[..., None] + 0.4 * tint, greys[..., None])
    return _url(Image.fromarray(mixed.astype(np.uint8)).resize([THUMBNAIL_PIXELS] * 2), "JPEG")


def fullest_slice(pictures: np.ndarray, frame: int) -> int:
    """Return the middle one of the slices that have some of the heart."""
    return int(np.median(np.flatnonzero(pictures[:, frame, ..., 1].any((1, 2))).tolist() or [0]))


def _upright(volume: Volume) -> tuple[np.ndarray, np.ndarray]:
    """Return `(slice, frame, row, column)`, and the steps down a column and along a row."""
    array, steps = stack_of(volume)
    array = (array if array.ndim == 4 else array[..., None]).transpose(2, 3, 1, 0)
    in_plane = steps[:, 1::-1].copy()
    upwards = UP @ in_plane / np.linalg.norm(in_plane, axis=0)
    if abs(upwards[1]) > abs(upwards[0]):
        array, in_plane = array.swapaxes(2, 3), in_plane[:, ::-1]
    for axis, wanted in enumerate((-UP, RIGHT)):
        if wanted @ in_plane[:, axis] < 0:
            array, in_plane[:, axis] = np.flip(array, 2 + axis), -in_plane[:, axis]
    return array, in_plane


def _windowed(values: np.ndarray) -> np.ndarray:
    low, high = np.percentile(values[:, 0], (0.5, 99.7)).astype(np.float32)
    return ((values - low) * (255 / (high - low or np.float32(1)))).clip(0, 255).astype(np.uint8)


def _sheet(frames: np.ndarray) -> Image.Image:
    count, height, width = frames.shape
    across = min(count, ACROSS)
    padded = np.pad(frames, ((0, -count % across), (0, 0), (0, 0)))
    return Image.fromarray(
        padded.reshape(-1, across, height, width).swapaxes(1, 2).reshape(-1, across * width)
    )


def _url(picture: Image.Image, kind: str) -> str:
    picture.save(content := io.BytesIO(), kind, quality=88, compress_level=3)
    return f"data:image/{kind.lower()};base64,{base64.b64encode(content.getbuffer()).decode()}"
