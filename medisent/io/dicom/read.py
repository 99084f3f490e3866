"""From a DICOM file or folder to a volume."""

import warnings
from pathlib import Path

import numpy as np

from medisent.errors import ImageError, MedisentWarning
from medisent.io import formats
from medisent.io.dicom.pixels import stored_pixels
from medisent.io.dicom.privacy import silenced
from medisent.io.dicom.scans import Scan, choice_needed, group_scans, read_headers, select_scans
from medisent.io.dicom.stack import stack
from medisent.io.volume import Volume


def read_dicom(path: Path, series: str | int | None = None) -> Volume:
    """Read the one scan in a file or folder, or the one that `series` names."""
    files = formats.list_files(path) if path.is_dir() else [path]
    frames = read_headers(files)
    if not frames:
        others = [file for file in files if formats.VOLUME_SUFFIX.search(file.name)]
        remedy = f"Name one of its files, such as {others[0]}." if others else "Check the path."
        raise ImageError(
            f"{path}: holds no DICOM scan images; reports and segmentations do not count. {remedy}"
        )
    scans = select_scans(frames, series)
    if len(scans) != 1:
        raise choice_needed(path, group_scans(frames), series)
    return load_scan(scans[0], path)


def load_scan(scan: Scan, source: Path) -> Volume:
    """Decode a scan into `(column, row, slice[, phase])`, in its own intensity units."""
    with silenced():
        ordered = stack(scan, source)
        frames = [frame for phase in zip(*ordered.frames, strict=True) for frame in phase]
        planes = np.empty((len(frames), *frames[0].size[::-1]), np.float32)
        for index, stored in stored_pixels(frames):
            slope, intercept = frames[index].rescale
            planes[index] = stored if (slope, intercept) == (1, 0) else stored * slope + intercept
    if (inverted := np.array([frame.inverted for frame in frames])).any():
        values = planes[inverted]
        planes[inverted] = values.max() + values.min() - values
        warnings.warn(
            f"{source}: stored as MONOCHROME1, so its intensities were inverted.",
            MedisentWarning,
            stacklevel=2,
        )
    array = planes.reshape(-1, len(ordered.frames), *planes.shape[1:]).T
    return Volume(array[..., 0] if array.shape[3] == 1 else array, ordered.affine, header=ordered)
