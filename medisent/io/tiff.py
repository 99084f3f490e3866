"""TIFF stacks of numbers, whose pages may be slices, channels and frames in any order."""

import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
from PIL import Image
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from medisent import limits
from medisent.errors import ImageError
from medisent.io import archives
from medisent.io.tiff_spacing import Calibration, header_calibration, sidecar_spacing

#: The axes of a `TiffStack`, in tifffile's letters. `S` is that of the samples in one pixel.
AXES = "XYZTCS"
#: tifffile's kinds of series that no imaging program has described.
UNDESCRIBED = ("generic", "uniform", "shaped")


class TiffStack(NamedTuple):
    """A TIFF's values as `(column, row, slice, frame, channel)`, and its voxel size.

    Attributes:
        is_colour: Whether the channels are red, green and blue.
    """

    array: np.ndarray
    is_colour: bool
    calibration: Calibration


def read_tiff(path: Path) -> TiffStack | None:
    """Read a TIFF of numbers. Return None for one that is a picture, and needs to be drawn.

    Such a picture has a palette, single bits, transparent greys, or an orientation to undo.
    """
    try:
        with tifffile.TiffFile(archives.seekable(path)) as file:
            if (series := _series_of_numbers(file, path)) is None:
                return None
            limits.check_voxels(series.shape, path)
            spacing, values = sidecar_spacing(path), _values(series, file, path)
            axes = _named_axes(series, values.shape, path, is_volume=spacing is not None)
            array = _arranged(values, axes)
            calibration = header_calibration(file, path, has_slices=array.shape[2] > 1)
            is_rgb = series.keyframe.photometric == PHOTOMETRIC.RGB and "S" in axes
    except (ImageError, MemoryError):
        raise
    except Exception as error:  # a damaged file can fail anywhere in the parser and the decoders
        raise _damaged(path) from error
    if spacing:
        calibration = Calibration(spacing, calibration.frame_ms)
    array = array[..., :3] if is_rgb else array  # a fourth sample is the opacity
    is_colour = is_rgb and array.shape[4] == 1
    return TiffStack(array.reshape(*array.shape[:4], -1), is_colour, calibration)


def _damaged(path: Path) -> ImageError:
    return ImageError(
        f"{path}: the TIFF is truncated or damaged, or of an unusual kind. Copy it again, or "
        "save it uncompressed from ImageJ."
    )


def _series_of_numbers(file: tifffile.TiffFile, path: Path) -> tifffile.TiffPageSeries | None:
    """Return the file's one image, without thumbnails, if its stored values are the voxels."""
    found = [s for s in file.series if not s.keyframe.is_reduced and _own_pages(s, file)]
    series, page = found[0], found[0].keyframe
    is_described = series.kind not in UNDESCRIBED
    if _ends_early(file, series):
        raise _damaged(path)
    if is_described and len(found) > 1:
        raise ImageError(
            f"{path}: holds {len(found)} separate images, such as the positions of a microscope's "
            "stage. Save each as a TIFF of its own, for example with Fiji's Bio-Formats."
        )
    # In an imaging program's file, a palette or an inverted scale only says how to show the values.
    is_plain = page.photometric in (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB) or (
        is_described and page.photometric in (PHOTOMETRIC.PALETTE, PHOTOMETRIC.MINISWHITE)
    )
    is_transparent = page.samplesperpixel == 2 and EXTRASAMPLE.UNASSALPHA in page.extrasamples
    is_upright = is_described or page.tags.valueof("Orientation", 1) == 1
    is_numbers = is_plain and is_upright and not is_transparent and page.bitspersample >= 8
    return series if is_numbers and len(found) == 1 else None


def _own_pages(series: tifffile.TiffPageSeries, file: tifffile.TiffFile) -> dict[int, Any]:
    """Return the pages in this file, by their places in a series that may span several files."""
    return {n: page for n, page in enumerate(series) if page is not None and page.parent is file}


def _ends_early(file: tifffile.TiffFile, series: tifffile.TiffPageSeries) -> bool:
    """Find the damage that tifffile only logs, while it returns fewer pages or blank ones."""
    if series.kind not in (*UNDESCRIBED, "ome"):
        return False
    file.filehandle.seek(file.pages.next_page_offset or 0)
    has_lost_pages = any(file.filehandle.read(file.tiff.offsetsize))
    if series.kind == "ome":
        names_other_files = "FileName=" in (file.ome_metadata or "")
        return has_lost_pages or (None in list(series) and not names_other_files)
    return has_lost_pages or file.is_imagej  # whose header then does not fit its pages


def _values(series: tifffile.TiffPageSeries, file: tifffile.TiffFile, path: Path) -> np.ndarray:
    """Return the part of a series that lies in this file, with the series' axes."""
    pages, key, shape = _own_pages(series, file), series.keyframe, series.shape
    if is_part := len(pages) < len(series):
        paged = series.axes.index(key.axes[0])
        places = np.unravel_index(list(pages), shape[:paged])
        shape = (*(len(set(along)) for along in places), *shape[paged:])
    codecs = tifffile.TIFF
    if key.compression in codecs.DECOMPRESSORS and key.predictor in codecs.UNPREDICTORS:
        if not is_part:
            return series.asarray()
        return np.reshape([page.asarray() for page in pages.values()], shape)
    # tifffile decodes LZW and JPEG only with the large imagecodecs package. Pillow has both.
    planes = []
    with warnings.catch_warnings(action="ignore"), Image.open(archives.seekable(path)) as picture:
        for page in pages.values():
            picture.seek(page.index)
            plane = np.asarray(picture)
            planes.append(np.moveaxis(plane, -1, 0) if key.axes.startswith("S") else plane)
    return np.reshape(planes, shape)


def _named_axes(
    series: tifffile.TiffPageSeries, shape: tuple[int, ...], path: Path, *, is_volume: bool
) -> dict[str, int]:
    """Return the length of each axis, by its letter in `AXES`. An unnamed axis is the slices'.

    Args:
        series: The file's image.
        shape: The lengths along the series' axes.
        path: For the message.
        is_volume: Whether nnU-Net's spacing says that the file is 3D. Writers call the first of
            three axes channels or colours by default, and nnU-Net takes no notice.
    """
    kept = [(axis, n) for axis, n in zip(series.axes, shape, strict=True) if n > 1 or axis in "XY"]
    axes = "".join(axis if axis in AXES else "Z" for axis, _ in kept)
    if is_volume and axes[1:] == "YX":
        axes = "ZYX"
    elif series.kind == "shaped" and axes == "SYX" and kept[0][1] == 4:
        axes = "CYX"  # the same default, for a stack of four slices or channels
    if len(set(axes)) < len(axes):
        raise ImageError(
            f"{path}: has the shape {shape}, and does not say which of its axes are slices, "
            "channels and frames. Save it as a hyperstack from ImageJ, or name the axes, as in "
            "tifffile.imwrite(..., metadata={'axes': 'ZCYX'})."
        )
    return {axis: length for axis, (_, length) in zip(axes, kept, strict=True)}


def _arranged(values: np.ndarray, axes: dict[str, int]) -> np.ndarray:
    """Return the values with all of `AXES`, in that order."""
    axes = axes | {axis: 1 for axis in AXES if axis not in axes}
    values = values.reshape(list(axes.values())).transpose([list(axes).index(a) for a in AXES])
    return values.astype(values.dtype.newbyteorder("="), copy=False)
