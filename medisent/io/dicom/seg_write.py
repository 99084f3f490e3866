"""Masks as DICOM-SEG, through highdicom.

highdicom takes one series in one frame of reference, with identical cosines and valid dates. Real
cines are none of that, so it is given a clean stand-in for each slice, and its references are then
pointed at the real images.
"""

import io
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Literal

import highdicom
import numpy as np
from pydicom import Dataset, uid
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code
from pydicom.valuerep import format_number_as_ds

from medisent.errors import OutputError
from medisent.io.atomic import refuse_existing, write_bytes
from medisent.io.colours import rgb
from medisent.io.dicom.frames import Frame
from medisent.io.dicom.privacy import silenced
from medisent.io.dicom.references import by_series, item, reference, source_images, study_fields
from medisent.io.dicom.stack import Stack
from medisent.io.geometry import LPS_TO_RAS
from medisent.io.volume import PathLike, Volume, frame_digests

_ANATOMY = Code("91723000", "SCT", "Anatomical Structure")
_ALTERED = Code("49755003", "SCT", "Morphologically Abnormal Structure")
_TISSUE = Code("85756007", "SCT", "Tissue")
#: SNOMED CT category and type for the usual class names; any other class is coded as tissue.
CODES = {
    name: (category, Code(value, "SCT", meaning))
    for names, category, value, meaning in [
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
#: These hold only in a heart, since `lv` may as well be a lateral ventricle or a liver vein.
HEART_CODES = {
    name: (_ANATOMY, Code(value, "SCT", meaning))
    for names, value, meaning in [
        ("lv left_ventricle", "87878005", "Left ventricle"),
        ("rv right_ventricle", "53085002", "Right ventricle"),
    ]
    for name in names.split()
}
Algorithm = Literal["AUTOMATIC", "SEMIAUTOMATIC", "MANUAL"]


def write_seg(
    mask: Volume,
    path: PathLike,
    *,
    description: str = "",
    algorithm: Algorithm | None = None,
    is_heart: bool = False,
    overwrite: bool = False,
) -> Path:
    """Write the mask of a DICOM scan as a binary DICOM-SEG that refers to the scan's images.

    The file keeps the patient and study fields of its source, so that viewers file it there.

    Args:
        mask: From `segment` or `read_label`. A SEG holds one phase: of a cine, give `mask.at(t)`.
        path: The file to write.
        description: Added to the series description, such as the name of the phase.
        algorithm: How the mask was made. By default `AUTOMATIC` for a model's mask,
            `SEMIAUTOMATIC` if its voxels were changed since, and `MANUAL` for any other.
        is_heart: Code `lv` and `rv` as a heart's ventricles, also if no class is the myocardium.
        overwrite: Whether an existing file may be replaced.
    """
    frames = source_images(mask, path := Path(path), "a DICOM-SEG")
    refuse_existing(path, overwrite=overwrite)
    segments = _segments(mask, algorithm or _algorithm_of(mask), is_heart=is_heart)
    _write(mask, frames, range(len(frames)), description, segments, path)
    return path


def series_segs(
    mask: Volume, *, description: str, algorithm: Algorithm, is_heart: bool
) -> dict[str, Callable[[Path], None]]:
    """Return a function that writes a SEG for each of a scan's series, by the file's name.

    OHIF shows only the first series that a file refers to. A scan of one series needs none.
    """
    frames = source_images(mask, Path(), "a DICOM-SEG")
    slices: dict[str, list[int]] = {}
    for index, frame in enumerate(frames):
        slices.setdefault(frame.series, []).append(index)
    segments = _segments(mask, algorithm, is_heart=is_heart)
    return {
        f"slice{indices[0] + 1:02d}.dcm": partial(
            _write, mask, frames, indices, f"{description} slice {indices[0] + 1}", segments
        )
        for indices in (slices.values() if len(slices) > 1 else ())
    }


def _algorithm_of(mask: Volume) -> Algorithm:
    if not mask.predicted:
        return "AUTOMATIC" if mask.checks else "MANUAL"
    return "AUTOMATIC" if frame_digests(mask)[0] in mask.predicted else "SEMIAUTOMATIC"


def _write(
    mask: Volume,
    frames: list[Frame],
    slices: Sequence[int],
    description: str,
    segments: list[Dataset],
    path: Path,
) -> None:
    content = io.BytesIO()
    with silenced():
        try:
            _segmentation(mask, frames, slices, description, segments).save_as(content)
        except Exception as error:  # the message may quote the patient's fields
            raise OutputError(
                f"{path}: highdicom cannot build a segmentation from the header of "
                f"{frames[0].path} ({type(error).__name__}). Use the NIfTI mask instead."
            ) from None
    write_bytes(path, content.getbuffer())


def _segmentation(
    mask: Volume,
    frames: list[Frame],
    slices: Sequence[int],
    description: str,
    segments: list[Dataset],
) -> Dataset:
    frames = [frames[index] for index in slices]
    stand_ins = _stand_ins(mask, frames[0], slices)
    numbered = np.zeros(mask.array.shape[:3], np.uint8)
    for number, value in enumerate(mask.classes.values(), 1):
        numbered[mask.array.reshape(numbered.shape) == value] = number
    seg = highdicom.seg.Segmentation(
        source_images=stand_ins,
        pixel_array=numbered.T[slices],
        segmentation_type="BINARY",
        segment_descriptions=segments,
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
    real = {s.SOPInstanceUID: frame for s, frame in zip(stand_ins, frames, strict=True)}
    _point_at(seg, real, mask.header)
    return seg


def _segments(mask: Volume, algorithm: Algorithm, *, is_heart: bool) -> list[Dataset]:
    is_heart = is_heart or any(name.lower() in ("myo", "myocardium") for name in mask.classes)
    known, segments = CODES | HEART_CODES if is_heart else CODES, []
    program = highdicom.AlgorithmIdentificationSequence(
        name="medisent", version=version("medisent"), family=codes.DCM.ArtificialIntelligence
    )
    for number, name in enumerate(mask.classes, 1):
        category, kind = known.get(name.lower(), (_TISSUE, _TISSUE))
        segment = highdicom.seg.SegmentDescription(
            segment_number=number,
            segment_label=name[:64],
            segmented_property_category=category,
            segmented_property_type=kind,
            algorithm_type=algorithm,
            display_color=highdicom.color.CIELabColor.from_rgb(*rgb(number - 1)),
            algorithm_identification=None if algorithm == "MANUAL" else program,
        )
        segments.append(segment)
    return segments


def _stand_ins(mask: Volume, first: Frame, slices: Sequence[int]) -> list[Dataset]:
    affine = LPS_TO_RAS @ mask.affine
    spacing = np.linalg.norm(affine[:3, :2], axis=0)
    along, down = (affine[:3, :2] / spacing).T
    down = down - (down @ along) * along
    down /= np.linalg.norm(down)
    depth = abs(affine[:3, 2] @ np.cross(along, down))

    def decimals(*values: float) -> list[str]:
        return [format_number_as_ds(float(value)) for value in values]

    common = study_fields(first) | {
        "SOPClassUID": uid.MRImageStorage,
        "SeriesInstanceUID": highdicom.UID(),
        "Modality": first.modality,
        "Columns": mask.array.shape[0],
        "Rows": mask.array.shape[1],
        "PixelSpacing": decimals(*spacing[::-1]),
        "SliceThickness": decimals(first.thickness_mm or depth)[0],
    }
    if first.is_flat:  # a radiograph has no frame of reference, so its SEG goes by pixels
        del common["FrameOfReferenceUID"]
        common["SOPClassUID"] = uid.DigitalXRayImageStorageForPresentation
        return [item(**common, SOPInstanceUID=highdicom.UID(), PatientOrientation="")]
    common |= {
        "ImageOrientationPatient": decimals(*along, *down),
        "SpacingBetweenSlices": decimals(depth)[0],
    }
    return [
        item(
            **common,
            SOPInstanceUID=highdicom.UID(),
            ImagePositionPatient=decimals(*(affine @ (0, 0, index, 1))[:3]),
        )
        for index in slices
    ]


def _point_at(seg: Dataset, real: dict[str, Frame], stack: Stack) -> None:
    for group in seg.PerFrameFunctionalGroupsSequence:
        for source in group.DerivationImageSequence[0].SourceImageSequence:
            # Segments may share one item, which is then repointed already.
            if frame := real.get(source.ReferencedSOPInstanceUID):
                source.update(reference(frame, to_frame=True))
                if stack.placement(frame) is not None:
                    source.SpatialLocationsPreserved = "NO"
    files = list({frame.path: frame for frame in real.values()}.values())
    seg.SourceImageSequence = list(map(reference, files))
    seg.ReferencedSeriesSequence = [
        item(SeriesInstanceUID=series_uid, ReferencedInstanceSequence=list(map(reference, images)))
        for series_uid, images in by_series(files).items()
    ]
