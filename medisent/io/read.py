"""Reading scans of every format."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from medisent.errors import ImageError, MedisentWarning
from medisent.io import archives, formats
from medisent.io.label_table import read_classes
from medisent.io.nifti import SYNTHETIC, read_nifti, read_note
from medisent.io.series import Series
from medisent.io.volume import PICTURE, PathLike, Volume

COLOUR_NAMES = {"red": "1", "green": "2", "blue": "3"}


class Stored(NamedTuple):
    """The content of an image file: one volume, or a volume for each channel.

    Attributes:
        is_colour: Whether the channels are a picture's red, green and blue.
    """

    channels: list[Volume]
    is_colour: bool = False


def read_volume(path: PathLike, *, series: Series = None) -> Volume:
    """Read a NIfTI, Analyze, NRRD, MHA or picture file, or DICOM: a file, folder or zip.

    Args:
        path: The file or folder. The format is told from the content.
        series: Which of several DICOM scans to read, as `medisent check FOLDER` lists them. Of a
            vector image, a TIFF hyperstack or a colour picture, which channel, counted from 1.

    Raises:
        ImageError: The input is damaged or ambiguous. It is a `ValueError`.
    """
    return finite(_chosen(read_as_stored(Path(path).expanduser(), series), series, path), path)


def read_channels(path: PathLike, series: Series = None) -> list[Volume]:
    """Read a scan like `read_volume`, but with all channels of a vector image or hyperstack."""
    stored = read_as_stored(Path(path).expanduser(), series)
    if (series is None or callable(series)) and not stored.is_colour:
        return [finite(channel, path) for channel in stored.channels]
    return [finite(_chosen(stored, series, path), path)]


def finite(volume: Volume, source: object) -> Volume:
    """Return the volume with NaN and infinite voxels set to 0, and warn if there were any."""
    if volume.array.dtype.kind != "f" or (good := np.isfinite(volume.array)).all():
        return volume
    warnings.warn(
        f"{source}: {good.size - np.count_nonzero(good)} voxels are NaN or infinite, "
        "and were read as 0.",
        MedisentWarning,
        stacklevel=3,
    )
    return replace(volume, array=np.where(good, volume.array, 0))


def read_as_stored(path: Path, series: Series = None) -> Stored:
    """Return a file's voxels. `series` chooses among DICOM scans, and not yet among channels."""
    if not archives.exists(path := formats.as_meant(path)):
        raise ImageError(f"{path}: no such file or folder. Check the path.")
    if archives.is_folder(path):
        return _read_folder(path, series)
    kind = formats.sniff(path)
    # pydicom and SimpleITK are slow to import, and a user of NIfTI needs neither.
    if kind == "dicom":
        from medisent.io.dicom.read import read_dicom

        return Stored([read_dicom(path, [path], series)])
    if kind in ("nrrd", "mha"):
        from medisent.io.itk import read_itk

        array, affine, has_channels = read_itk(path, kind)
        return _split(Volume(array, affine), has_channels=has_channels)
    if kind == "picture":
        from medisent.io.pictures import read_picture

        return Stored(*read_picture(path))
    if kind in ("nifti", "pair") or formats.PAIR_SUFFIX.search(path.name):
        return _read_nifti(path, is_pair=kind != "nifti")
    raise ImageError(f"{path}: {why_unreadable(path)}")


def why_unreadable(path: Path) -> str:
    """Return the cause and the remedy, for a file that is no scan."""
    if formats.sniff(path) in formats.DICOM_LABELS:
        return "holds labels, not a scan. Give it as the `label` of the scan that it was drawn on."
    if path.name.startswith("._"):
        return (
            "this is a hidden macOS companion file, not a NIfTI or other scan. "
            "Use the file of the same name without the leading '._'."
        )
    return (
        f"not a {formats.READABLE} file, or else truncated or damaged. "
        "Unpack it if it is an archive; otherwise convert it or copy it again."
    )


def _read_folder(folder: Path, series: Series) -> Stored:
    from medisent.io.dicom.read import read_dicom

    files = formats.list_files(folder)
    volumes = [file for file in files if formats.VOLUME_SUFFIX.search(file.name)]
    holds_one = archives.is_zip(folder) and len(volumes) == 1
    if holds_one and not any(formats.sniff(file) == "dicom" for file in files):
        return read_as_stored(volumes[0])
    return Stored([read_dicom(folder, files, series)])


def _read_nifti(path: Path, *, is_pair: bool) -> Stored:
    header, voxels = path, None
    if is_pair:
        found, voxels = formats.other_half(path, "hdr"), formats.other_half(path, "img")
        if not (found and voxels):
            raise ImageError(
                f"{path}: this is half of a pair of files, or else truncated or damaged. Put its "
                ".hdr and its .img in one folder, under one name."
            )
        header = found
    nifti, note = read_nifti(header, voxels), read_note(header)
    volume = Volume(
        nifti.array,
        nifti.affine,
        classes=read_classes(header),
        flags=tuple(note.get("flags", ())),
        checks=note.get("checks", {}),
        predicted=tuple(note.get("predicted", ())),
        frame_ms=nifti.frame_ms,
        synthetic=nifti.header["descrip"].item() == SYNTHETIC,
        header=nifti.header,
    )
    return _split(volume, has_channels=nifti.has_channels)


def _split(volume: Volume, *, has_channels: bool) -> Stored:
    if not has_channels:
        return Stored([volume])
    return Stored([replace(volume, array=array) for array in np.moveaxis(volume.array, 3, 0)])


def _chosen(stored: Stored, series: Series, path: PathLike) -> Volume:
    """Return the channel that `series` names, or all channels as frames or slices."""
    first, count, choice = stored.channels[0], len(stored.channels), str(series).strip().lower()
    is_flat_picture = first.header is PICTURE and first.array.shape[2] == 1
    if choice == "slices" and is_flat_picture and 1 in (count, first.frames):
        pages = np.stack([channel.array for channel in stored.channels], -1)
        return replace(first, array=pages.reshape(*pages.shape[:2], -1), frame_ms=None)
    if count == 1:
        return first
    if stored.is_colour and (series is None or callable(series) or choice == "all"):
        from medisent.io.pictures import LUMA

        warnings.warn(
            "Colour pictures are read by their brightness. To use their colours, give each a "
            "manifest row for red, green and blue, with that word as `series` and as `modality`.",
            MedisentWarning,
            stacklevel=1,
        )
        return replace(first, array=np.stack([c.array for c in stored.channels], -1) @ LUMA)
    if choice == "frames" and first.frames == 1:
        return replace(first, array=np.stack([channel.array for channel in stored.channels], -1))
    choice = COLOUR_NAMES.get(choice, choice)
    if not (choice.isdecimal() and 1 <= int(choice) <= count):
        others = " If they are frames in time, give `frames` as the series." * (first.frames == 1)
        others += " If they are slices, give `slices`." * (is_flat_picture and first.frames == 1)
        raise ImageError(
            f"{path}: holds {count} channels. Choose one with --series, from 1 to {count}, or give "
            f"each channel a manifest row with its `modality`, and its number as `series`.{others}"
        )
    return stored.channels[int(choice) - 1]
