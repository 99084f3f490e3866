"""A heart's measures as a DICOM structured report, after the template TID 1500."""

import io
from importlib.metadata import version
from pathlib import Path

import highdicom
from highdicom import sr
from pydicom.sr.coding import Code

from medisent.apps.cardiac.heart import Measured, numbers_of
from medisent.apps.cardiac.measures import LV, NAMES, RV
from medisent.apps.cardiac.papillary import MUSCLE
from medisent.io.atomic import write_bytes
from medisent.io.dicom.privacy import silenced
from medisent.io.dicom.references import item, study_fields
from medisent.io.dicom.seg_write import HEART_CODES
from medisent.io.dicom.stack import Stack

ML, PERCENT = Code("ml", "UCUM", "ml"), Code("%", "UCUM", "%")
_EJECTED, _FRACTION = (
    Code("90096001", "SCT", "Stroke Volume"),
    Code("70822001", "SCT", "Cardiac ejection fraction"),
)
#: Each ventricle's columns of `measures.csv`, with their codes and units. The volumes' codes are
#: from the context groups 3468 and 3469.
MEASUREMENTS = {
    LV: {
        "lv_edv_ml": (Code("8821-1", "LN", "Left Ventricular ED Volume"), ML),
        "lv_esv_ml": (Code("8823-7", "LN", "Left Ventricular ES Volume"), ML),
        "lv_sv_ml": (_EJECTED, ML),
        "lv_ef_percent": (_FRACTION, PERCENT),
        "mass_g": (Code("18087-7", "LN", "Left Ventricle Mass"), Code("g", "UCUM", "g")),
        "max_wall_mm": (Code("122445", "DCM", "Wall Thickness"), Code("mm", "UCUM", "mm")),
        "heart_rate_bpm": (Code("8867-4", "LN", "Heart rate"), Code("/min", "UCUM", "/min")),
        "cardiac_output_l_min": (
            Code("82799009", "SCT", "Cardiac Output"),
            Code("l/min", "UCUM", "l/min"),
        ),
        "bsa_m2": (Code("8277-6", "LN", "Body Surface Area"), Code("m2", "UCUM", "m2")),
    },
    RV: {
        "rv_edv_ml": (Code("8822-9", "LN", "Right Ventricular ED Volume"), ML),
        "rv_esv_ml": (Code("8824-5", "LN", "Right Ventricular ES Volume"), ML),
        "rv_sv_ml": (_EJECTED, ML),
        "rv_ef_percent": (_FRACTION, PERCENT),
    },
}
CARDIAC_MRI, COMMENT = Code("241620005", "SCT", "Cardiac MRI"), Code("121106", "DCM", "Comment")
DEVICE, MAXIMUM = Code("121007", "DCM", "Device"), Code("56851009", "SCT", "Maximum")


def write_structured_report(path: Path, heart: Measured, stack: Stack) -> None:
    """Write a cine's measures and flags, filed under its study, and marked as unverified."""
    numbers, content = numbers_of(heart), io.BytesIO()
    with silenced():
        study = study_fields(stack.frames[0][0])
        evidence = [
            item(
                **study,
                SOPClassUID=f.sop_class,
                SOPInstanceUID=f.sop_uid,
                SeriesInstanceUID=f.series_uid if f.series_uid[:1].isdigit() else highdicom.UID(),
            )
            for f in {frame.path: frame for frames in stack.frames for frame in frames}.values()
        ]
        device = sr.DeviceObserverIdentifyingAttributes(highdicom.UID(), name="medisent")
        report = sr.MeasurementReport(
            sr.ObservationContext(observer_device_context=sr.ObserverContext(DEVICE, device)),
            CARDIAC_MRI,
            [_group(name, numbers, heart) for name in MEASUREMENTS if name in heart.curves],
        )
        document = sr.ComprehensiveSR(
            evidence,
            report[0],
            series_instance_uid=highdicom.UID(),
            series_number=9900,
            sop_instance_uid=highdicom.UID(),
            instance_number=1,
            manufacturer="medisent",
            software_versions=version("medisent"),
            series_description="medisent (research only) measures",
        )
        document.SpecificCharacterSet = "ISO_IR 192"
        document.save_as(content)
    write_bytes(path, content.getbuffer())


def _group(
    name: str, numbers: dict[str, float], heart: Measured
) -> sr.MeasurementsAndQualitativeEvaluations:
    group = sr.MeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(identifier=NAMES[name]),
        finding_sites=[sr.FindingSite(HEART_CODES[name][1])],
        measurements=[
            sr.Measurement(
                code,
                round(float(numbers[column]), 3),
                unit,
                derivation=MAXIMUM if column == "max_wall_mm" else None,
            )
            for column, (code, unit) in MEASUREMENTS[name].items()
            if column in numbers
        ],
    )
    as_muscle = heart.papillary == MUSCLE and name == LV
    for text in (f"Papillary muscles count as {'muscle' if as_muscle else 'blood'}.", *heart.flags):
        group[0].ContentSequence.append(sr.TextContentItem(COMMENT, text, "CONTAINS"))
    return group
