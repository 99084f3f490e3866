"""Masks as radiotherapy structure sets."""

import datetime
import io
from importlib.metadata import version
from pathlib import Path

import numpy as np
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset
from scipy import ndimage, spatial
from skimage.measure import find_contours

from medisent.errors import OutputError
from medisent.io.atomic import write_bytes
from medisent.io.colours import rgb
from medisent.io.dicom.frames import Frame
from medisent.io.dicom.privacy import silenced
from medisent.io.dicom.references import by_series, item, reference, source_images, study_fields
from medisent.io.geometry import LPS_TO_RAS
from medisent.io.volume import Volume

#: Contours run just inside the pixels' edges, so that readers which round them get the same pixels.
LEVEL = 0.52
STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"


def write_rtstruct(
    mask: Volume, path: Path, *, description: str = "", algorithm: str = "MANUAL"
) -> None:
    """Write the mask of a DICOM scan, or of one phase of it, with its names and colours.

    `algorithm` is `AUTOMATIC`, `SEMIAUTOMATIC` or `MANUAL`.
    """
    frames, content = source_images(mask, path, "an RTSTRUCT"), io.BytesIO()
    if frames[0].is_flat:
        raise OutputError(
            f"{path}: an RTSTRUCT's contours lie in the patient, and this image has no place "
            "there. Write a DICOM-SEG instead (--dicom-seg)."
        )
    with silenced():
        structure_set = _structure_set(mask, frames, description, algorithm)
        structure_set.file_meta = FileMetaDataset()
        # With explicit VRs, a long contour would not fit into its field.
        structure_set.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
        structure_set.save_as(content, enforce_file_format=True)
    write_bytes(path, content.getbuffer())


def _structure_set(mask: Volume, frames: list[Frame], description: str, algorithm: str) -> Dataset:
    study, now = study_fields(frames[0]), datetime.datetime.now()
    del study["LossyImageCompression"]
    series = [
        item(
            SeriesInstanceUID=series_uid,
            ContourImageSequence=[reference(frame, to_frame=True) for frame in images],
        )
        for series_uid, images in by_series(frames).items()
    ]
    referenced_study = item(
        ReferencedSOPClassUID=STUDY_CLASS,
        ReferencedSOPInstanceUID=study["StudyInstanceUID"],
        RTReferencedSeriesSequence=series,
    )
    space, numbered = study["FrameOfReferenceUID"], list(enumerate(mask.classes, 1))
    contours = {name: _contours(mask, value, frames) for name, value in mask.classes.items()}
    return item(
        **study,
        SpecificCharacterSet="ISO_IR 192",
        SOPClassUID=uid.RTStructureSetStorage,
        SOPInstanceUID=uid.generate_uid(),
        Modality="RTSTRUCT",
        SeriesInstanceUID=uid.generate_uid(),
        SeriesNumber=9500 + (mask.frame or 0),
        SeriesDescription=f"medisent (research only) {description}".strip()[:64],
        InstanceNumber=1,
        OperatorsName="",
        PositionReferenceIndicator="",
        Manufacturer="medisent",
        SoftwareVersions=version("medisent"),
        StructureSetLabel="medisent",
        StructureSetDate=f"{now:%Y%m%d}",
        StructureSetTime=f"{now:%H%M%S}",
        ApprovalStatus="UNAPPROVED",
        ReferencedFrameOfReferenceSequence=[
            item(FrameOfReferenceUID=space, RTReferencedStudySequence=[referenced_study])
        ],
        StructureSetROISequence=[
            item(
                ROINumber=number,
                ReferencedFrameOfReferenceUID=space,
                ROIName=name[:64],
                ROIGenerationAlgorithm=algorithm,
            )
            for number, name in numbered
        ],
        ROIContourSequence=[
            item(
                ReferencedROINumber=number,
                ROIDisplayColor=list(rgb(number - 1)),
                **{"ContourSequence": contours[name]} if contours[name] else {},  # never empty
            )
            for number, name in numbered
        ],
        RTROIObservationsSequence=[
            item(
                ObservationNumber=number,
                ReferencedROINumber=number,
                RTROIInterpretedType="",
                ROIInterpreter="",
            )
            for number, _ in numbered
        ],
    )


def _contours(mask: Volume, value: int, frames: list[Frame]) -> list[Dataset]:
    contours, to_patient = [], LPS_TO_RAS @ mask.affine
    for index, frame in enumerate(frames):
        for outline in outlines(mask.array[:, :, index] == value):
            points = outline @ to_patient[:3, :2].T + (to_patient @ (0, 0, index, 1))[:3]
            contour = item(
                ContourImageSequence=[reference(frame, to_frame=True)],
                ContourGeometricType="CLOSED_PLANAR",
                NumberOfContourPoints=len(points),
                ContourData=[f"{coordinate:.4f}" for coordinate in points.ravel()],
            )
            contours.append(contour)
    return contours


def outlines(marked: np.ndarray) -> list[np.ndarray]:
    """Return a polygon `(n, 2)` for each connected component of a slice.

    Holes are joined to it by channels of no width. That is the standard's keyhole form, and the
    only one that all programs read alike.
    """
    pieces, polygons = ndimage.label(marked)[0], []
    for number, box in enumerate(ndimage.find_objects(pieces), 1):
        rings = [ring[:-1] for ring in find_contours(np.pad(pieces[box] == number, 1), LEVEL)]
        polygon, *holes = sorted(rings, key=lambda ring: ring[:, 0].min())
        while holes:  # the nearest first, so that no channel crosses another hole
            tree = spatial.KDTree(polygon)
            links = [tree.query(hole) for hole in holes]
            nearest = int(np.argmin([distances.min() for distances, _ in links]))
            (distances, ends), hole = links[nearest], holes.pop(nearest)
            hole, end = np.roll(hole, -distances.argmin(), 0), ends[distances.argmin()]
            polygon = np.vstack([polygon[: end + 1], hole, hole[:1], polygon[end:]])
        polygons.append(polygon + np.array([box[0].start, box[1].start]) - 1)
    return polygons
