"""What an object that is written beside a DICOM scan takes from that scan."""

import datetime
import re
from pathlib import Path

import numpy as np
import pydicom
from pydicom import Dataset, uid

from medisent.errors import OutputError
from medisent.io import archives
from medisent.io.dicom.frames import Frame
from medisent.io.dicom.stack import Stack
from medisent.io.volume import Volume

#: Copied from the source if they match the pattern, and left empty otherwise.
COPIED = {
    "PatientID": r".{0,64}", "PatientName": r".{0,194}", "PatientSex": "[MFO]",
    "PatientBirthDate": r"\d{8}", "StudyDate": r"\d{8}", "StudyID": r".{0,16}",
    "StudyTime": r"([01]\d|2[0-3])([0-5]\d){0,2}(\.\d{1,6})?", "AccessionNumber": r".{0,16}",
    "ReferringPhysicianName": r".{0,194}",
}  # fmt: skip


def source_images(mask: Volume, path: Path, what: str) -> list[Frame]:
    """Return the image of each of a mask's slices, or say why `what` cannot be written."""
    source = mask.header
    if not isinstance(source, Stack):
        raise OutputError(
            f"{path}: {what} refers to DICOM images, and this scan was not read from any. "
            "Segment the original DICOM folder, or use --seg-nrrd."
        )
    if mask.frames > 1 or (mask.frame is None and len(source.frames[0]) > 1):
        raise OutputError(f"{path}: {what} holds one phase of a cine. Give mask.at(frame).")
    frames = [phases[mask.frame or 0] for phases in source.frames]
    if mask.array.shape[:3] != (*source.size, len(frames)) or not np.allclose(
        mask.affine, source.affine
    ):
        raise OutputError(f"{path}: the mask is no longer on its scan's grid. Resample it back.")
    if not mask.classes or not np.isin(mask.array, [0, *mask.classes.values()]).all():
        raise OutputError(
            f"{path}: the mask has values that no class names. Give the mask its `classes`."
        )
    return frames


def study_fields(frame: Frame) -> dict[str, str]:
    """Return the fields that file an object under an image's patient and study."""
    real = pydicom.dcmread(archives.seekable(frame.path), stop_before_pixels=True, force=True)
    texts = {keyword: str(real.get(keyword) or "") for keyword in COPIED}
    return {keyword: text if _valid(keyword, text) else "" for keyword, text in texts.items()} | {
        "StudyInstanceUID": real.get("StudyInstanceUID") or uid.generate_uid(),
        "FrameOfReferenceUID": real.get("FrameOfReferenceUID") or uid.generate_uid(),
        "LossyImageCompression": real.get("LossyImageCompression") or "00",
    }


def _valid(keyword: str, text: str) -> bool:
    if not re.fullmatch(COPIED[keyword], text):
        return False
    try:
        return not keyword.endswith("Date") or bool(datetime.date.fromisoformat(text))
    except ValueError:
        return False


def item(**fields: object) -> Dataset:
    """Return a data set with these fields."""
    dataset = Dataset()
    dataset.update(fields)  # type: ignore[arg-type]
    return dataset


def reference(frame: Frame, *, to_frame: bool = False) -> Dataset:
    """Return the item that refers to an image's file, and if asked to its frame in that."""
    number = {"ReferencedFrameNumber": frame.number + 1} if to_frame and frame.multiframe else {}
    return item(
        ReferencedSOPClassUID=frame.sop_class, ReferencedSOPInstanceUID=frame.sop_uid, **number
    )


def by_series(frames: list[Frame]) -> dict[str | None, list[Frame]]:
    """Return the images by their series' UID, which is None where they have none."""
    groups: dict[str | None, list[Frame]] = {}
    for frame in frames:
        series_uid = frame.series_uid if frame.series_uid[:1].isdigit() else None
        groups.setdefault(series_uid, []).append(frame)
    return groups
