"""The one way in for scans and labels of every format."""

import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np

from medisent.errors import ImageError, MedisentWarning
from medisent.io import formats
from medisent.io.geometry import is_usable, onto_grid
from medisent.io.nifti import SYNTHETIC, read_nifti, read_note
from medisent.io.volume import PathLike, Volume

#: How far from a whole number a label's value may lie.
ROUNDING_NOISE = 0.01


def read_volume(path: PathLike, *, series: str | int | None = None) -> Volume:
    """Read a NIfTI, NRRD or MHA file, or a DICOM file or folder.

    Args:
        path: The file or folder. The format is told from the content.
        series: Which of several DICOM scans to read, as `medisent check FOLDER` lists them.

    Raises:
        ImageError: The input is damaged or ambiguous. It is a `ValueError`.
    """
    return finite(_read(Path(path).expanduser(), series), path)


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


def _read(path: Path, series: str | int | None) -> Volume:
    if not path.exists():
        raise ImageError(f"{path}: no such file or folder. Check the path.")
    kind = "dicom" if path.is_dir() else formats.sniff(path)
    # pydicom and SimpleITK are slow to import, and a user of NIfTI needs neither.
    if kind == "dicom":
        from medisent.io.dicom.read import read_dicom

        return read_dicom(path, series)
    if kind == "nifti":
        nifti = read_nifti(path)
        note = read_note(path)
        synthetic = nifti.header["descrip"].item() == SYNTHETIC
        return Volume(
            *nifti[:2],
            classes=note.get("classes", {}),
            flags=tuple(note.get("flags", ())),
            checks=note.get("checks", {}),
            synthetic=synthetic,
            header=nifti.header,
        )
    if kind is not None:
        from medisent.io.itk import read_itk

        array, affine = read_itk(path, kind)
        if not is_usable(affine):
            raise ImageError(f"{path}: the header gives no usable geometry. Export it again.")
        return Volume(array[..., 0] if array.shape[3:] == (1,) else array, affine)
    if path.name.startswith("._"):
        raise ImageError(
            f"{path}: this is a hidden macOS companion file, not a NIfTI or other scan. "
            "Use the file of the same name without the leading '._'."
        )
    raise ImageError(
        f"{path}: not a NIfTI, NRRD, MHA or DICOM file, or else truncated or damaged. "
        "Unpack it if it is an archive; otherwise convert it or copy it again."
    )


def read_label(path: PathLike, *, like: Volume) -> Volume:
    """Read a label (NIfTI, NRRD, MHA or DICOM-SEG) onto the grid of its image.

    Values are rounded to whole numbers, and flipped or swapped axes are undone. A label of one
    frame of a 4D image stays 3D; if it is a DICOM-SEG, `.frame` says which frame it refers to.

    Raises:
        ImageError: The label holds fractions or negative values, or lies on another grid.
    """
    path = Path(path).expanduser()
    if path.is_file() and formats.sniff(path) == "dicom":
        from medisent.io.dicom.seg_read import is_seg, read_seg

        if is_seg(path):
            return read_seg(path, like=like)
    label = read_volume(path)
    if label.frames not in (1, like.frames):
        raise ImageError(
            f"{path}: the label has {label.frames} frames, but its image has {like.frames}. "
            "Check that they belong together, and save one label value for each voxel."
        )
    array = onto_grid(label.array, label.affine, like.array.shape, like.affine, source=path)
    return replace(
        label, array=_whole(array, path), affine=like.affine, synthetic=False, header=like.header
    )


def _whole(array: np.ndarray, path: Path) -> np.ndarray:
    if array.dtype.kind == "f":
        rounded = np.rint(array)
        if (off := np.abs(array - rounded) > ROUNDING_NOISE).any():
            raise ImageError(
                f"{path}: a label holds whole numbers, but this has fractions such as "
                f"{array[off][0]:.4g}. Resample labels by nearest neighbour, and threshold "
                "probabilities first."
            )
        array = rounded
    if array.min() < 0 or array.max() > np.iinfo(np.uint32).max:
        raise ImageError(
            f"{path}: label values run from {array.min():g} to {array.max():g}, but must be from "
            "0 to 2^32 - 1. Check that this is a label and not an image."
        )
    return array.astype(np.min_scalar_type(int(array.max())))
