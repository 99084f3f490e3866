"""Decoding the pixels of DICOM frames."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pydicom
from pydicom import Dataset, uid

from medisent.errors import ImageError
from medisent.io.dicom.frames import DAMAGED, Frame, Storage


def stored_pixels(frames: Sequence[Frame]) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each frame's index in `frames` and its values `(rows, columns)`, before rescaling."""
    by_file: dict[Path, list[int]] = defaultdict(list)
    for index, frame in enumerate(frames):
        by_file[frame.path].append(index)
    for path, indices in by_file.items():
        first = frames[indices[0]]
        if first.storage is None:
            decoded = decode(pydicom.dcmread(path, force=True), path)
            yield from ((index, decoded[frames[index].number]) for index in indices)
        else:
            yield from ((index, _plain(frames[index], first.storage)) for index in indices)


def _plain(frame: Frame, storage: Storage) -> np.ndarray:
    dtype, count = np.dtype(storage.dtype), frame.size[0] * frame.size[1]
    offset = storage.offset + frame.number * count * dtype.itemsize
    values = np.fromfile(frame.path, dtype, count, offset=offset)
    if values.size < count:
        raise ImageError(f"{frame.path} {DAMAGED}.")
    if (spare := 8 * dtype.itemsize - storage.bits_stored) > 0:  # they may hold an overlay
        values = (values << spare) >> spare
    return values.reshape(frame.size[::-1])


def decode(dataset: Dataset, path: Path) -> np.ndarray:
    """Return all frames of a file in any transfer syntax, `(frames, rows, columns)`."""
    syntax = dataset.file_meta.setdefault("TransferSyntaxUID", uid.ImplicitVRLittleEndian).value
    try:
        return dataset.pixel_array.reshape(-1, dataset.Rows, dataset.Columns)
    except Exception:  # each decoder has errors of its own, and some quote the header
        name = uid.UID_dictionary.get(syntax, ("a private transfer syntax",))[0]
        raise ImageError(
            f"{path}: its pixels ({name}) cannot be decoded: the file is truncated or damaged, or "
            "its compression is not supported. Export it again, uncompressed."
        ) from None
