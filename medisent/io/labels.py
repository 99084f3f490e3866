"""Reading labels of every format: maps of values, and files that name their segments."""

import logging
import warnings
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import ModuleType

import numpy as np

from medisent.errors import ImageError, MedisentWarning
from medisent.io import archives, formats
from medisent.io.geometry import LPS_TO_RAS, onto_grid
from medisent.io.label_table import read_classes
from medisent.io.read import finite, read_as_stored
from medisent.io.segments import Segment, Stroke, paint
from medisent.io.volume import PICTURE, PathLike, Volume

logger = logging.getLogger(__name__)

#: How far from a whole number a label's value may lie.
ROUNDING_NOISE = 0.01
#: Each has `segments` and `strokes`. They are slow to import, and a user of NIfTI needs none.
SEGMENT_READERS = {"nrrd": "slicer", "seg": "dicom.seg_read", "rtstruct": "dicom.rtstruct_read"}


def read_label(path: PathLike, *, like: Volume, values: Mapping[str, int] | None = None) -> Volume:
    """Read a label onto the grid of its image.

    Values are rounded to whole numbers, and flipped or swapped axes are undone. A label of one
    frame of a 4D image stays 3D; if it is DICOM, `.frame` says which frame it refers to.

    Args:
        path: A map of values in any format that `read_volume` takes, a 3D Slicer `.seg.nrrd`, a
            DICOM-SEG, an RTSTRUCT, or a folder with a mask for each structure.
        like: The image.
        values: For a file that names its segments, the value that each gets, such as
            `{"left_lung": 1}`. Any others are left out. By default each keeps its number, or its
            place in the file, and `.classes` says which that is.

    Raises:
        ImageError: The label holds fractions, segments that cross, or lies on another grid.
    """
    path = Path(path).expanduser()
    if not (segments := _stored_apart(path)):
        label = _read_map(path, like)
        return _renumbered(label, values, path) if values else label
    numbers = _values(segments, values)
    if values:
        _warn_of_background(segments, values)
    wanted = {index for index, number in enumerate(numbers) if number}
    names = {number: segment.name for segment, number in zip(segments, numbers, strict=True)}
    label = paint(_strokes(path, like, wanted), numbers, names, like, path)
    return replace(label, classes=_classes(segments, numbers))


def segments_of(path: Path) -> list[Segment]:
    """Return the segments that a label names: none for a plain map of values."""
    if segments := _stored_apart(path):
        return segments
    if archives.is_folder(path) or formats.sniff(path) != "picture":
        return [Segment(*entry) for entry in read_classes(path).items()]
    from medisent.io.pictures import read_mask

    return [Segment(name) for name in read_mask(path).classes]


def _stored_apart(path: Path) -> list[Segment]:
    """Return the segments of a label that is no single map of values."""
    if not archives.exists(path):
        return []
    if archives.is_folder(path):
        masks, _ = _masks_and_previews(path)
        return [Segment(s.name) for file in masks for s in _in_mask_file(file)]
    return reader.segments(path) if (reader := _reader(path)) else []


def _reader(path: Path) -> ModuleType | None:
    name = SEGMENT_READERS.get(formats.sniff(path) or "")
    return import_module(f"medisent.io.{name}") if name else None


def _masks_and_previews(folder: Path) -> tuple[list[Path], list[Path]]:
    """Return a label folder's masks, and the pictures that only show them."""
    kinds = {file: formats.sniff(file) for file in formats.list_files(folder)}
    files = [
        file
        for file, kind in kinds.items()
        if formats.VOLUME_SUFFIX.search(file.name) or kind not in (None, "dicom")
    ]
    volumes = [file for file in files if kinds[file] != "picture"]
    previews = [f for f in files if kinds[f] == "picture" and _is_preview(f, volumes)]
    return [file for file in files if file not in previews], previews


def _is_preview(picture: Path, volumes: list[Path]) -> bool:
    """Return whether a picture in a label folder is only a preview.

    Beside masks in other formats, a picture is a mask only if it has their size.
    """
    from medisent.io.pictures import picture_shape

    if picture.name.lower().startswith("preview"):
        return True
    if not volumes or _stored_apart(volumes[0]):
        return bool(volumes)
    return picture_shape(picture) != read_as_stored(volumes[0]).channels[0].array.shape[:3]


def _in_mask_file(file: Path) -> list[Segment]:
    """Return a mask file's segments. A file with no segment names is one, named after the file."""
    name = formats.stem(file).removesuffix(".seg")
    segments = _stored_apart(file)
    is_named = len(segments) > 1 or (segments and not segments[0].key.startswith("segment_"))
    return segments if is_named else [Segment(name)]


def _strokes(path: Path, like: Volume, wanted: Container[int]) -> Iterator[Stroke]:
    if archives.is_folder(path):
        first, (masks, previews) = 0, _masks_and_previews(path)
        for preview in previews:
            logger.info("%s: skipped, since it is only a preview of the masks beside it.", preview)
        for file in masks:
            count = len(_in_mask_file(file))
            if indices := [index for index in range(count) if first + index in wanted]:
                for stroke in _strokes(file, like, indices):
                    yield stroke._replace(segment=first + stroke.segment)
            first += count
    elif _stored_apart(path) and (reader := _reader(path)):
        yield from reader.strokes(path, like, wanted)
    else:
        mask = _read_map(path, like)
        if len(np.unique(mask.array[mask.array > 0])) > 1:
            raise ImageError(
                f"{path}: has several values, but in a folder each file is one structure. Give "
                "this file itself as the label, or move it out of the folder."
            )
        for frame in range(mask.frames):
            voxels = np.flatnonzero(mask.at(frame).array)
            yield Stroke(0, voxels, frame if mask.frames > 1 else None)


def _values(segments: list[Segment], values: Mapping[str, int] | None) -> list[int]:
    if not values:
        return [segment.number or place for place, segment in enumerate(segments, 1)]
    by_key = _by_key(values)
    return [by_key.get(segment.key, 0) for segment in segments]


def _by_key(values: Mapping[str, int]) -> dict[str, int]:
    return {Segment(name).key: value for name, value in values.items()}


def _warn_of_background(segments: list[Segment], values: Mapping[str, int]) -> None:
    by_key = _by_key(values)
    if names := sorted({segment.name for segment in segments if segment.key not in by_key}):
        message = f"Segments that have no class count as background: {', '.join(names)}."
        warnings.warn(message, MedisentWarning, stacklevel=1)


def _classes(segments: list[Segment], numbers: list[int]) -> dict[str, int]:
    named = dict.fromkeys((s.name, n) for s, n in zip(segments, numbers, strict=True) if n)
    uses = Counter(name for name, _ in named)
    return {name if uses[name] == 1 else f"{name} {number}": number for name, number in named}


def _renumbered(label: Volume, values: Mapping[str, int], path: Path) -> Volume:
    """Renumber a label's named segments by `values`. An unnamed value stays as it is."""
    segments, foreground = [Segment(*entry) for entry in label.classes.items()], label.array > 0
    numbers, drawn = _values(segments, values), np.unique(label.array[foreground]).tolist()
    _warn_of_background([segment for segment in segments if segment.number in drawn], values)
    new = dict(zip(label.classes.values(), numbers, strict=True))
    if clashes := [value for value in drawn if value not in new and value in numbers]:
        raise ImageError(
            f"{path}: holds the value {clashes[0]}, which its header does not name, and which "
            f"would be taken for {segments[numbers.index(clashes[0])].name!r}. Another program has "
            "changed the label. Save it without the header's names, and give `classes` by value."
        )
    targets = [new.get(value, value) for value in drawn]
    array = np.zeros_like(label.array, np.min_scalar_type(max(targets, default=0)))
    array[foreground] = np.array(targets)[np.searchsorted(drawn, label.array[foreground])]
    return replace(label, array=array, classes=_classes(segments, numbers))


def _read_map(path: Path, like: Volume) -> Volume:
    if archives.exists(path) and not archives.is_folder(path) and formats.sniff(path) == "picture":
        from medisent.io.pictures import read_mask

        label, others = _with_pages_like(read_mask(path), like), []
    else:
        label, *others = read_as_stored(path).channels
    if others or label.frames not in (1, like.frames):
        frames = f"{label.frames} frames, but its image has {like.frames}"
        raise ImageError(
            f"{path}: the label has {f'{len(others) + 1} channels' if others else frames}. "
            "Check that they belong together, and save one label value for each voxel."
        )
    array, affine = finite(label, path).array, label.affine
    if _is_placed_by_pixels(label, like):
        affine = like.affine
    # Unrelated files often share an origin, so only one that has moved into the image is a crop.
    is_crop = _is_smaller(label, like) and not np.allclose(affine[:3, 3], like.affine[:3, 3])
    array = onto_grid(array, affine, like.array.shape, like.affine, source=path, cropped=is_crop)
    return replace(
        label, array=_whole(array, path), affine=like.affine, synthetic=False, header=like.header
    )


def _with_pages_like(mask: Volume, like: Volume) -> Volume:
    """A TIFF mask's pages are frames or slices as its image's are, whatever its header says."""
    pages, wanted = mask.array.shape[2:], like.array.shape[2:]
    if {pages, wanted} == {(max(pages),), (1, max(pages))}:
        return replace(mask, array=mask.array.reshape(*mask.array.shape[:2], *wanted))
    return mask


def _is_placed_by_pixels(label: Volume, like: Volume) -> bool:
    """Return whether a mask is matched to its image by pixel indices.

    A picture has no geometry. Its rows and columns are those of a picture or a DICOM image.
    """
    # medisent's masks of a TIFF have 1 mm voxels if they were made without its voxel size.
    if like.header is PICTURE and np.array_equal(label.affine, LPS_TO_RAS):
        return True
    is_dicom_image = hasattr(like.header, "frames") and like.array.shape[2] == 1
    return label.header is PICTURE and (like.header is PICTURE or is_dicom_image)


def _is_smaller(label: Volume, like: Volume) -> bool:
    return bool(np.prod(label.array.shape[:3]) < np.prod(like.array.shape[:3]))


def _whole(array: np.ndarray, path: Path) -> np.ndarray:
    if array.dtype.kind == "f":
        rounded = np.rint(array)
        if (off := np.abs(array - rounded) > ROUNDING_NOISE).any():
            raise ImageError(
                f"{path}: has non-integer values such as {array[off][0]:.4g}, but a label needs "
                "whole numbers. Resample labels by nearest neighbour, and threshold "
                "probabilities first."
            )
        array = rounded
    if array.min() < 0 or array.max() > np.iinfo(np.uint32).max:
        raise ImageError(
            f"{path}: label values run from {array.min():g} to {array.max():g}, but must be from "
            "0 to 2^32 - 1. Check that this is a label and not an image."
        )
    return array.astype(np.min_scalar_type(int(array.max())))
