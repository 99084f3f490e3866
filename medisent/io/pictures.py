"""PNG, JPEG, TIFF, BMP and GIF files, as scans and as masks."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, ImageSequence

from medisent import limits
from medisent.errors import ImageError, MedisentWarning
from medisent.io import archives
from medisent.io.atomic import write_bytes
from medisent.io.colours import rgb
from medisent.io.formats import TIFF_MAGIC
from medisent.io.geometry import LPS_TO_RAS
from medisent.io.tiff import TiffStack, read_tiff
from medisent.io.tiff_spacing import Calibration, sidecar_spacing
from medisent.io.volume import PICTURE, Volume

#: Of red, green and blue in a colour's brightness (ITU-R BT.601).
LUMA = np.array([0.299, 0.587, 0.114], np.float32)
GREY_MODES = ("L", "I", "F", "I;16", "I;16L", "I;16B")


def read_picture(path: Path) -> tuple[list[Volume], bool]:
    """Return each channel as `(column, row, slice[, frame])`, and whether they are colours."""
    if (stack := _read_stack(path)) is None:
        with _opened(path) as picture:
            array = _pages(picture, picture.mode if picture.mode in GREY_MODES else "RGB")
        stack = TiffStack(array.reshape(*array.shape[:3], 1, -1), array.ndim == 4, _spacing(path))
    if remark := stack.calibration.remark:
        warnings.warn(f"{path}: {remark}", MedisentWarning, stacklevel=2)
    is_grey = stack.is_colour and _is_grey(stack.array)
    channels = np.moveaxis(stack.array, 4, 0)[: 1 if is_grey else None]
    volumes = [_volume(channel, stack.calibration) for channel in channels]
    return volumes, stack.is_colour and not is_grey


def picture_shape(path: Path) -> tuple[int, int, int]:
    """Return a picture's columns, rows and pages, from its header."""
    with _opened(path) as picture:
        return (*picture.size, getattr(picture, "n_frames", 1))


def _is_grey(colours: np.ndarray) -> bool:
    """Return whether red, green and blue, along the last axis, are equal."""
    return bool((colours == colours[..., :1]).all())


def read_mask(path: Path) -> Volume:
    """Return a mask's grey values or palette indices, or else its colours as `0xRRGGBB`.

    In the last case, `classes` names each colour but black, as in `colour_ff0000`.
    """
    if (stack := _read_stack(path)) and not stack.is_colour:
        return _volume(
            _sharpened(_one_channel(stack, path), path, is_lossy=False), stack.calibration
        )
    with _opened(path) as picture:
        array: np.ndarray | None
        is_lossy = picture.format in ("JPEG", "MPO")
        if picture.mode in GREY_MODES:
            array, colours = _pages(picture, picture.mode), None
        else:
            indices = _pages(picture, "P") if picture.mode == "P" else None
            rgba = _pages(picture, "RGBA")
            colours = rgba[..., :3] * (rgba[..., 3:] > 0)
            array = _values_of(colours, rgba[..., 3], indices)
    if array is not None:
        array = _sharpened(array, path, is_lossy=is_lossy)
        return _volume(array, _spacing(path))
    assert colours is not None
    array = colours.astype(np.uint32) @ np.array([1 << 16, 1 << 8, 1], np.uint32)
    values = np.unique(array[array > 0]).tolist()
    if is_lossy or len(values) > limits.MAX_CLASSES:
        raise ImageError(
            f"{path}: has {len(values)} colours, as a photograph or a smoothed drawing does. Save "
            "the mask from its source as PNG, with one flat colour for each class."
        )
    classes = {f"colour_{value:06x}": value for value in values}
    return replace(_volume(array, _spacing(path)), classes=classes)


def _one_channel(mask: TiffStack, path: Path) -> np.ndarray:
    """Return a TIFF mask as a single channel.

    Writers call the pages of a stack channels by default, so a mask's channels are slices.
    """
    columns, rows, slices, frames, channels = mask.array.shape
    if channels > 1 and slices * frames > 1:
        raise ImageError(
            f"{path}: the label has {channels} channels. Save one label value for each voxel, "
            "or a folder with a file for each structure."
        )
    return mask.array.reshape(columns, rows, slices * channels, frames)


def _values_of(
    colours: np.ndarray, opacity: np.ndarray, indices: np.ndarray | None
) -> np.ndarray | None:
    """Return a mask's values, or None if only its colours tell its classes apart."""
    if not colours.any() and opacity.min() < opacity.max():  # black on a transparent sheet
        return opacity
    if _is_grey(colours):
        return colours[..., 0]
    # A program that shrinks files reorders a palette, and then index 0 is no longer black.
    is_in_order = indices is not None and np.array_equal(indices > 0, colours.any(-1))
    return indices if is_in_order else None


def _sharpened(array: np.ndarray, path: Path, *, is_lossy: bool) -> np.ndarray:
    """Return a mask of 0 and 255 without the greys that JPEG or smoothing left at its edges."""
    if array.dtype != np.uint8 or not array.any():
        return array
    greys = (array > 48) & (array < 208)
    if not is_lossy and (array.max() < 255 or len(np.unique(array[greys])) < 3):
        return array
    squares = np.lib.stride_tricks.sliding_window_view(array, (3, 3), axis=(0, 1))
    spread = squares.max((-2, -1)) - squares.min((-2, -1))
    has_grey_area = (greys[1:-1, 1:-1] & (spread <= 16 * is_lossy)).any()
    if is_lossy and (has_grey_area or array.max() < 208):
        raise ImageError(
            f"{path}: JPEG has blurred the values of this mask, which is more than black and "
            "white. Save it from its source as PNG."
        )
    if has_grey_area:
        return array
    message = "A black and white mask has blurred edges, and was cut at half its brightness."
    warnings.warn(message, MedisentWarning, stacklevel=1)
    return (array > 127) * np.uint8(255)


def write_mask(path: Path, mask: Volume) -> None:
    """Write one slice as a PNG of the mask's values: palette indices, or past 255 16-bit greys."""
    values, content = mask.array[:, :, 0].T, io.BytesIO()
    if max(mask.classes.values(), default=0) > 255:
        picture = Image.fromarray(values.astype(np.uint16))
    else:
        picture, palette = Image.fromarray(values.astype(np.uint8)), np.zeros((256, 3), np.uint8)
        palette[1:] = [rgb(index) for index in range(255)]
        for index, value in enumerate(mask.classes.values()):
            palette[value] = rgb(index)
        picture.putpalette(palette.tobytes())
    picture.save(content, "PNG")
    write_bytes(path, content.getbuffer())


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(archives.seekable(path)) as file:
            limits.check_voxels((*file.size, getattr(file, "n_frames", 1)), path)
            yield file
    except ImageError:
        raise
    except Image.DecompressionBombError as error:
        raise ImageError(f"{path}: too large: {error} Crop or shrink it.") from error
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise ImageError(
            f"{path}: the picture is truncated or damaged, or of an unusual kind. Copy it again, "
            "or convert it to PNG."
        ) from error


def _pages(picture: Image.Image, mode: str) -> np.ndarray:
    """Return the pages the way up that a viewer shows them. Only a TIFF's are slices."""
    pages = ImageSequence.Iterator(picture) if picture.format == "TIFF" else [picture]
    upright = ((ImageOps.exif_transpose(page) or page) for page in pages)
    arrays = [np.asarray(page if page.mode == mode else page.convert(mode)) for page in upright]
    array = np.stack(arrays).swapaxes(0, 2)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _is_tiff(path: Path) -> bool:
    with archives.open_file(path) as stream:
        return stream.read(4) in TIFF_MAGIC


def _read_stack(path: Path) -> TiffStack | None:
    return read_tiff(path) if _is_tiff(path) else None


def _spacing(path: Path) -> Calibration:
    spacing = sidecar_spacing(path) if _is_tiff(path) else None
    return Calibration(spacing) if spacing else Calibration()


def _volume(array: np.ndarray, calibration: Calibration) -> Volume:
    array = array[..., 0] if array.shape[3:] == (1,) else array
    affine = LPS_TO_RAS @ np.diag([*calibration.spacing_mm, 1.0])
    frame_ms = calibration.frame_ms if array.ndim == 4 else None
    return Volume(array, affine, frame_ms=frame_ms, header=PICTURE)
