"""Masks as DICOM-SEG, through highdicom.

highdicom takes one series in one frame of reference, with identical cosines and valid dates. Real
cines are none of that, so it is given a clean stand-in for each slice, and its references are then
pointed at the real images.
"""

import datetime
import io
import re
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path

import highdicom
import numpy as np
import pydicom
from pydicom import Dataset, uid
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code
from pydicom.valuerep import format_number_as_ds

from medisent.errors import OutputError
from medisent.io.atomic import refuse_existing, write_bytes
from medisent.io.dicom.frames import Frame
from medisent.io.dicom.privacy import silenced
from medisent.io.dicom.stack import Stack
from medisent.io.geometry import LPS_TO_RAS
from medisent.io.volume import PathLike, Volume

_ANATOMY = Code("91723000", "SCT", "Anatomical Structure")
_ALTERED = Code("49755003", "SCT", "Morphologically Abnormal Structure")
_TISSUE = Code("85756007", "SCT", "Tissue")
#: SNOMED CT category and type for the usual class names; any other class is coded as tissue.
CODES = {
    name: (category, Code(value, "SCT", meaning))
    for names, category, value, meaning in [
        ("lv left_ventricle", _ANATOMY, "87878005", "Left ventricle"),
        ("rv right_ventricle", _ANATOMY, "53085002", "Right ventricle"),
        ("myo myocardium", _ANATOMY, "49848007", "Left Ventricle Myocardium"),
        ("hippocampus", _ANATOMY, "5366008", "Hippocampus"),
        ("liver", _ANATOMY, "10200004", "Liver"),
        ("spleen", _ANATOMY, "78961009", "Spleen"),
        ("kidney", _ANATOMY, "64033007", "Kidney"),
        ("lesion", _ALTERED, "52988006", "Lesion"),
        ("tumour tumor", _ALTERED, "108369006", "Neoplasm"),
    ]
    for name in names.split()
}
#: Copied from the source if they match the pattern, and left empty otherwise.
COPIED = {
    "PatientID": r".{0,64}", "PatientName": r".{0,194}", "PatientSex": "[MFO]",
    "PatientBirthDate": r"\d{8}", "StudyDate": r"\d{8}", "StudyID": r".{0,16}",
    "StudyTime": r"([01]\d|2[0-3])([0-5]\d){0,2}(\.\d{1,6})?", "AccessionNumber": r".{0,16}",
    "ReferringPhysicianName": r".{0,194}",
}  # fmt: skip


def write_seg(
    mask: Volume, path: PathLike, *, description: str = "", overwrite: bool = False
) -> Path:
    """Write the mask of a DICOM scan as a binary DICOM-SEG that refers to the scan's images.

    The file keeps the patient and study fields of its source, so that viewers file it there.

    Args:
        mask: From `segment` or `read_label`. A SEG holds one phase: of a cine, give `mask.at(t)`.
        path: The file to write.
        description: Added to the series description, such as the name of the phase.
        overwrite: Whether an existing file may be replaced.
    """
    path, source = Path(path), mask.header
    if not isinstance(source, Stack):
        raise OutputError(
            f"{path}: a DICOM-SEG refers to DICOM images, and this scan was not read from any. "
            "Segment the original DICOM folder."
        )
    if mask.frames > 1 or (mask.frame is None and len(source.frames[0]) > 1):
        raise OutputError(f"{path}: a DICOM-SEG holds one phase of a cine. Give mask.at(frame).")
    frames = [phases[mask.frame or 0] for phases in source.frames]
    if mask.array.shape[:3] != (*frames[0].size, len(frames)) or not np.allclose(
        mask.affine, source.affine
    ):
        raise OutputError(f"{path}: the mask is no longer on its scan's grid. Resample it back.")
    if not mask.classes or not np.isin(mask.array, [0, *mask.classes.values()]).all():
        raise OutputError(f"{path}: the mask has values with no name. Give it `classes`.")
    refuse_existing(path, overwrite=overwrite)
    content = io.BytesIO()
    with silenced():
        try:
            _segmentation(mask, frames, description).save_as(content)
        except Exception as error:  # the message may quote the patient's fields
            raise OutputError(
                f"{path}: highdicom cannot build a segmentation from the header of "
                f"{frames[0].path} ({type(error).__name__}). Use the NIfTI mask instead."
            ) from None
    write_bytes(path, content.getbuffer())
    return path


def _segmentation(mask: Volume, frames: list[Frame], description: str) -> Dataset:
    stand_ins = _stand_ins(frames, LPS_TO_RAS @ mask.affine)
    numbered = np.zeros(mask.array.shape[:3], np.uint8)
    for number, value in enumerate(mask.classes.values(), 1):
        numbered[mask.array.reshape(numbered.shape) == value] = number
    seg = highdicom.seg.Segmentation(
        source_images=stand_ins,
        pixel_array=numbered.T,
        segmentation_type="BINARY",
        segment_descriptions=[_segment(n, name) for n, name in enumerate(mask.classes, 1)],
        series_instance_uid=highdicom.UID(),
        series_number=9000 + (mask.frame or 0),
        sop_instance_uid=highdicom.UID(),
        instance_number=1,
        manufacturer="medisent",
        manufacturer_model_name="medisent",
        software_versions=version("medisent"),
        device_serial_number="research only",
        series_description=f"medisent (research only) {description}".strip()[:64],
        content_label="MEDISENT",
        omit_empty_frames=False,
    )
    seg.SpecificCharacterSet = "ISO_IR 192"
    _point_at(seg, {s.SOPInstanceUID: frame for s, frame in zip(stand_ins, frames, strict=True)})
    return seg


def _segment(number: int, name: str) -> highdicom.seg.SegmentDescription:
    category, kind = CODES.get(name.lower(), (_TISSUE, _TISSUE))
    return highdicom.seg.SegmentDescription(
        segment_number=number,
        segment_label=name[:64],
        segmented_property_category=category,
        segmented_property_type=kind,
        algorithm_type="AUTOMATIC",
        algorithm_identification=highdicom.AlgorithmIdentificationSequence(
            name="medisent", version=version("medisent"), family=codes.DCM.ArtificialIntelligence
        ),
    )


def _valid(keyword: str, text: str) -> bool:
    if not re.fullmatch(COPIED[keyword], text):
        return False
    try:
        return not keyword.endswith("Date") or bool(datetime.date.fromisoformat(text))
    except ValueError:
        return False


def _stand_ins(frames: list[Frame], affine: np.ndarray) -> list[Dataset]:
    real = pydicom.dcmread(frames[0].path, stop_before_pixels=True, force=True)
    spacing = np.linalg.norm(affine[:3, :2], axis=0)
    along, down = (affine[:3, :2] / spacing).T
    down = down - (down @ along) * along
    down /= np.linalg.norm(down)
    depth = abs(affine[:3, 2] @ np.cross(along, down))

    def decimals(*values: float) -> list[str]:
        return [format_number_as_ds(float(value)) for value in values]

    texts = {keyword: str(real.get(keyword) or "") for keyword in COPIED}
    common = {keyword: text if _valid(keyword, text) else "" for keyword, text in texts.items()} | {
        "SOPClassUID": uid.MRImageStorage,
        "StudyInstanceUID": real.get("StudyInstanceUID") or highdicom.UID(),
        "FrameOfReferenceUID": real.get("FrameOfReferenceUID") or highdicom.UID(),
        "SeriesInstanceUID": highdicom.UID(),
        "Modality": frames[0].modality,
        "Columns": frames[0].size[0],
        "Rows": frames[0].size[1],
        "ImageOrientationPatient": decimals(*along, *down),
        "PixelSpacing": decimals(*spacing[::-1]),
        "SliceThickness": decimals(frames[0].thickness_mm or depth)[0],
        "SpacingBetweenSlices": decimals(depth)[0],
        "LossyImageCompression": real.get("LossyImageCompression") or "00",
    }
    stand_ins = []
    for index in range(len(frames)):
        dataset = Dataset()
        dataset.update(common)  # type: ignore[arg-type]
        dataset.SOPInstanceUID = highdicom.UID()
        dataset.ImagePositionPatient = decimals(*(affine @ (0, 0, index, 1))[:3])
        stand_ins.append(dataset)
    return stand_ins


def _reference(frame: Frame) -> Dataset:
    item = Dataset()
    item.ReferencedSOPClassUID, item.ReferencedSOPInstanceUID = frame.sop_class, frame.sop_uid
    return item


def _point_at(seg: Dataset, real: dict[str, Frame]) -> None:
    for group in seg.PerFrameFunctionalGroupsSequence:
        for item in group.DerivationImageSequence[0].SourceImageSequence:
            # Segments may share one item, which is then repointed already.
            if frame := real.get(item.ReferencedSOPInstanceUID):
                item.update(_reference(frame))
                if frame.multiframe:
                    item.ReferencedFrameNumber = frame.number + 1
    files = {frame.path: frame for frame in real.values()}.values()
    seg.SourceImageSequence = [_reference(frame) for frame in files]
    by_series = defaultdict(list)
    for frame in files:
        by_series[frame.series_uid].append(_reference(frame))
    seg.ReferencedSeriesSequence = []
    for series_uid, references in by_series.items():
        series = Dataset()
        series.SeriesInstanceUID = series_uid if uid.UID(series_uid)[:1].isdigit() else None
        series.ReferencedInstanceSequence = references
        seg.ReferencedSeriesSequence.append(series)
