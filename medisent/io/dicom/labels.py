"""What reading a DICOM-SEG and an RTSTRUCT have in common."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pydicom
from pydicom import Dataset

from medisent.errors import ImageError
from medisent.io import archives
from medisent.io.dicom.frames import DAMAGED
from medisent.io.dicom.privacy import silenced
from medisent.io.dicom.stack import Stack
from medisent.io.volume import Volume

#: The phase of each image of a cine, by its UID and its frame number.
Phases = dict[tuple[str, int], int]


@contextmanager
def opened(path: Path) -> Iterator[Dataset]:
    """Give a file's data set, and turn whatever its parser raises into one message."""
    with silenced():
        try:
            yield pydicom.dcmread(archives.seekable(path), force=True, defer_size="1 MB")
        except (ImageError, MemoryError):
            raise
        except Exception:  # a damaged file can fail anywhere, and messages may quote the header
            raise ImageError(f"{path} {DAMAGED}.") from None


def phases_of(like: Volume) -> Phases:
    """Return the phase of each image's UID, if the scan is a DICOM cine with unique UIDs."""
    if like.frames == 1 or not isinstance(like.header, Stack):
        return {}
    images = [(f, phase) for frames in like.header.frames for phase, f in enumerate(frames)]
    phases = {(frame.sop_uid, frame.number + 1): phase for frame, phase in images}
    return phases if len(phases) == len(images) else {}


def referenced_phase(references: Iterable[Dataset], phases: Phases) -> int | None:
    """Return the phase of the first of these images that the scan has."""
    for image in references if phases else ():
        key = image.ReferencedSOPInstanceUID, int(image.get("ReferencedFrameNumber", 1))
        if key in phases:
            return phases[key]
    return None
