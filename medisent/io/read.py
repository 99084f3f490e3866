"""The one way in for scans of every format."""

import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np

from medisent.errors import ImageError, MedisentWarning
from medisent.io import archives, formats
from medisent.io.label_table import read_classes
from medisent.io.nifti import SYNTHETIC, read_nifti, read_note
from medisent.io.series import Series
from medisent.io.volume import PICTURE, PathLike, Volume

COLOUR_NAMES = {"red": "1", "green": "2", "blue": "3"}


def read_volume(path: PathLike, *, series: Series = None) -> Volume:
    """Read a NIfTI, Analyze, NRRD, MHA or picture file, or DICOM: a file, folder or zip.

    Args:
        path: The file or folder. The format is told from the content.
        series: Which of several DICOM scans to read, as `medisent check FOLDER` lists them. Of a
            vector image or a colour picture, which channel, counted from 1.

    Raises:
        ImageError: The input is damaged or ambiguous. It is a `ValueError`.
    """
    volume, has_channels = read_as_stored(Path(path).expanduser(), series)
    return finite(_chosen_channel(volume, series, path) if has_channels else volume, path)


def read_channels(path: PathLike, series: Series = None) -> list[Volume]:
    """As `read_volume`, but a vector image gives all of its channels."""
    volume, has_channels = read_as_stored(Path(path).expanduser(), series)
    if has_channels and (series is None or callable(series)) and volume.header is not PICTURE:
        return [finite(_chosen_channel(volume, n + 1, path), path) for n in range(volume.frames)]
    return [finite(_chosen_channel(volume, series, path) if has_channels else volume, path)]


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


def read_as_stored(path: Path, series: Series = None) -> tuple[Volume, bool]:
    """Return a file's voxels, and whether their fourth axis is one of channels."""
    if not archives.exists(path := formats.as_meant(path)):
        raise ImageError(f"{path}: no such file or folder. Check the path.")
    if archives.is_folder(path):
        return _read_folder(path, series)
    kind = formats.sniff(path)
    # pydicom and SimpleITK are slow to import, and a user of NIfTI needs neither.
    if kind == "dicom":
        from medisent.io.dicom.read import read_dicom

        return read_dicom(path, [path], series), False
    if kind in ("nrrd", "mha"):
        from medisent.io.itk import read_itk

        array, affine, has_channels = read_itk(path, kind)
        return Volume(array, affine), has_channels
    if kind == "picture":
        from medisent.io.pictures import read_picture

        return (picture := read_picture(path)), picture.frames > 1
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


def _read_folder(folder: Path, series: Series) -> tuple[Volume, bool]:
    from medisent.io.dicom.read import read_dicom

    files = formats.list_files(folder)
    volumes = [file for file in files if formats.VOLUME_SUFFIX.search(file.name)]
    holds_one = archives.is_zip(folder) and len(volumes) == 1
    if holds_one and not any(formats.sniff(file) == "dicom" for file in files):
        return read_as_stored(volumes[0])
    return read_dicom(folder, files, series), False


def _read_nifti(path: Path, *, is_pair: bool) -> tuple[Volume, bool]:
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
        frame_ms=nifti.frame_ms,
        synthetic=nifti.header["descrip"].item() == SYNTHETIC,
        header=nifti.header,
    )
    return volume, nifti.has_channels


def _chosen_channel(volume: Volume, series: Series, path: PathLike) -> Volume:
    count, choice = volume.frames, str(series).strip().lower()
    if volume.header is PICTURE and (series is None or callable(series) or choice == "all"):
        from medisent.io.pictures import LUMA

        warnings.warn(
            "Colour pictures are read by their brightness. To use their colours, give each a "
            "manifest row for red, green and blue, with that word as `series` and as `modality`.",
            MedisentWarning,
            stacklevel=1,
        )
        return replace(volume, array=volume.array @ LUMA)
    if choice == "frames":
        return volume
    choice = COLOUR_NAMES.get(choice, choice)
    if not (choice.isdecimal() and 1 <= int(choice) <= count):
        raise ImageError(
            f"{path}: holds {count} channels, as a vector in each voxel. Give each channel a "
            f"manifest row with its `modality`, and its number from 1 to {count} as `series`. If "
            "they are frames in time, give `frames` as the series."
        )
    return replace(volume, array=volume.array[..., int(choice) - 1])
