"""What each DICOM file's header says about the two-dimensional images in it."""

import math
from pathlib import Path
from typing import NamedTuple

import pydicom
from pydicom import Dataset, uid
from pydicom.dataelem import RawDataElement

from medisent import limits
from medisent.errors import ImageError
from medisent.io import archives
from medisent.io.dicom import diffusion, marks, timing
from medisent.io.dicom.fields import Fields, Plane, frame_fields
from medisent.io.dicom.nuclear import UnplacedError, nuclear_frames
from medisent.io.dicom.privacy import scrub


def _classes(*numbers: object) -> tuple[str, ...]:
    return tuple(f"1.2.840.10008.5.1.4.1.1.{number}." for number in numbers)


#: CT, MR, nuclear medicine and PET, with their enhanced forms: files that must hold pixels.
SCAN_CLASSES = _classes(2, 4, 20, 128, 130)
NUCLEAR_CLASS = _classes(20)
#: Radiographs, ultrasound, angiograms and fundus photographs, which have no place in the patient.
FLAT_CLASSES = _classes(1, "3.1", "6.1", 12, "77.1.5.1", "77.1.5.2")
#: Spectroscopy, segmentations and other derived objects, and radiotherapy.
OTHER_CLASSES = _classes("4.2", 66, 481)
#: What orders the images of one slice in time, most trusted first.
CLOCKS = (
    "TriggerTime", "NominalCardiacTriggerDelayTime", "TemporalPositionIndex",
    "TemporalPositionIdentifier",
)  # fmt: skip
#: Each says how many images a slice has: of a cine, a dynamic MR, a dynamic or a gated PET.
PHASE_COUNTS = (
    "CardiacNumberOfImages", "NumberOfTemporalPositions", "NumberOfTimeSlices", "NumberOfTimeSlots",
)  # fmt: skip
LOW_FLIP_DEGREES = 25
#: The code of centimetres in a region of an ultrasound image.
CENTIMETRES = 3
#: The third to fifth values of ImageType that tell magnitude images from others of one series.
COMPONENTS = {
    "P": "phase", "PHASE": "phase", "R": "real", "REAL": "real", "I": "imaginary",
    "IMAGINARY": "imaginary", "W": "water", "WATER": "water", "F": "fat", "FAT": "fat",
}  # fmt: skip
PLAIN = (uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian)
DAMAGED = "is truncated or damaged. Copy or export it again"


class Storage(NamedTuple):
    """Where a file's uncompressed little-endian pixels start, and their form."""

    offset: int
    dtype: str
    bits_stored: int


class Sequence(NamedTuple):
    """How an MR image was acquired, as far as that is alike for all slices of one stack.

    Attributes:
        scanning: DICOM's codes, such as `GR` for gradient echo and `IR` for inversion recovery.
        name: The maker's own, without its numbers.
        is_prepared: Whether an inversion or saturation pulse came before it.
        has_low_flip: Whether the flip angle is too low for a balanced sequence's bright blood.
    """

    scanning: str = ""
    name: str = ""
    agent: str = ""
    is_prepared: bool = False
    has_low_flip: bool = False


class Frame(NamedTuple):
    """One two-dimensional image. A frame that cannot be used has a `fault`.

    Attributes:
        number: Its place in its file, from 0.
        series: Equal for the images of one series, also where each has a UID of its own.
        patient: Equal for the images of one patient, and `study` likewise.
        image_type: The words for what it shows, such as `water`. With `settings`, they tell apart
            the scans of a series that covers its slices more than once.
        part: The name of its scan in such a series, and `part_rank` that scan's place, from 0.
        take: Counts the blocks of one stack, where a block repeats a slice of another.
        direction: The diffusion gradient's, and `is_diffusion` whether its series has any.
        clocks: The values of `CLOCKS`, and `gates` those of `timing.GATES`.
        acquisition: Its acquisition's number, and `acquired_s` its time.
        indices: Its place along each dimension of an enhanced file, or in a PET series.
        phase_count: How many images of its slice there should be, if the header says.
        image_count: How many images of its acquisition there should be, likewise.
        padding: The lowest and highest stored value that stand for no tissue.
        is_flat: Whether it has no place in the patient. Its `plane` is then a nominal one.
    """

    path: Path
    fault: str = ""
    number: int = 0
    multiframe: bool = False
    sop_class: str = ""
    sop_uid: str = ""
    series_uid: str = ""
    series: str = ""
    series_number: int = 0
    instance_number: int | None = None
    patient: int = 0
    study: int = 0
    modality: str = ""
    description: str = ""
    sequence: Sequence = Sequence()
    is_derived: bool = False
    contrast: str = ""
    echo_ms: float = 0.0
    image_type: tuple[str, ...] = ()
    settings: tuple[str, ...] = ()
    part: str = ""
    part_rank: int = 0
    take: int = 0
    b_value: float = 0.0
    direction: tuple[float, ...] = ()
    is_diffusion: bool = False
    localiser: bool = False
    size: tuple[int, int] = (0, 0)
    plane: Plane | None = None
    thickness_mm: float = 0.0
    clocks: tuple[float | None, ...] = ()
    gates: tuple[float | None, ...] = ()
    acquisition: float | None = None
    acquired_s: float | None = None
    indices: tuple[float, ...] = ()
    phase_count: int = 0
    image_count: int = 0
    beat_ms: float = 0.0
    rescale: tuple[float, float] = (1.0, 0.0)
    padding: tuple[float, ...] = ()
    inverted: bool = False
    is_flat: bool = False
    storage: Storage | None = None

    @property
    def trigger_ms(self) -> float | None:
        """The time since the heartbeat's R wave, if the header says."""
        return next((time for time in self.clocks[:2] if time is not None), None)


def read_frames(path: Path) -> list[Frame]:
    """Read a file's header, without its pixels. A file that is no scan image has no frames."""
    try:
        return _frames(pydicom.dcmread(archives.seekable(path), defer_size=1024, force=True), path)
    except ImageError as error:
        return [unusable(path, error)]
    except Exception:  # a damaged file can fail anywhere in the parser
        return [Frame(path, DAMAGED)]


def unusable(path: Path, error: ImageError) -> Frame:
    """Return a frame that records a file's fault, so that only the file's own scan fails."""
    return Frame(path, f"cannot be used{str(error).removeprefix(str(path)).rstrip('.')}")


def _frames(dataset: Dataset, path: Path) -> list[Frame]:
    top, meta = Fields(dataset), Fields(dataset.file_meta)
    # A class counts only if the field after it is there too, since the file may end within it.
    sop_class = (top.text("SOPInstanceUID") and top.text("SOPClassUID")) or (
        meta.text("TransferSyntaxUID") and meta.text("MediaStorageSOPClassUID")
    )
    if f"{sop_class}.".startswith(OTHER_CLASSES):
        return []
    pixels = dataset.get_item("PixelData", keep_deferred=True)
    is_flat = f"{sop_class}.".startswith(FLAT_CLASSES)
    is_scan = is_flat or f"{sop_class}.".startswith(SCAN_CLASSES)
    if pixels is None:
        # A header that ends early may have lost part of its series' UID too, so none is given.
        return [Frame(path, DAMAGED)] if is_scan or not sop_class else []

    size = int(top.number("Columns", 0)), int(top.number("Rows", 0))
    count = max(int(top.number("NumberOfFrames", 1)), 1)
    limits.check_voxels((*size, count), path)
    syntax, bits = meta.text("TransferSyntaxUID") or PLAIN[0], int(top.number("BitsAllocated", 0))
    photometric = top.text("PhotometricInterpretation") or "MONOCHROME2"
    fields, storage, fault = frame_fields(dataset), None, ""
    # Some exports split a SPECT into single slices, each with a position of its own.
    is_nuclear = f"{sop_class}.".startswith(NUCLEAR_CLASS)
    is_nuclear = is_nuclear and not (len(fields) == count and fields[0].plane())
    if not photometric.startswith("MONOCHROME") or top.number("SamplesPerPixel", 1) != 1:
        if not is_scan:
            return []
        if not is_flat:
            fault = "is a colour picture, not a scan. Export the original grey-scale images"
    elif "MOSAIC" in top.text("ImageType"):
        fault = "is a mosaic of several slices. Convert it to NIfTI first, with dcm2niix"
    elif len(fields) != count and not (is_flat or is_nuclear):
        fault = "gives no position for each of its frames. Export it as classic or enhanced DICOM"
    elif syntax in PLAIN and bits in (8, 16, 32) and isinstance(pixels, RawDataElement):
        kind = "i" if top.number("PixelRepresentation") else "u"
        stored = int(top.number("BitsStored", bits))
        storage = Storage(pixels.value_tell, f"<{kind}{bits // 8}", stored)
        there = min(pixels.length, archives.size_of(path) - pixels.value_tell)
        fault = DAMAGED if there < size[0] * size[1] * count * bits // 8 else ""

    identifiers = [top.text(key) for key in ("PatientName", "PatientID", "AccessionNumber")]
    series_uid = top.text("SeriesInstanceUID") or str(path.parent)
    common = Frame(
        path,
        fault,
        multiframe=bool(
            dataset.get("PerFrameFunctionalGroupsSequence") and top.text("NumberOfFrames")
        ),
        sop_class=sop_class,
        sop_uid=top.text("SOPInstanceUID"),
        series_uid=series_uid,
        series=series_uid,
        instance_number=top.number("InstanceNumber"),
        patient=hash(top.text("PatientID")),
        series_number=int(top.number("SeriesNumber", 0)),
        study=hash((top.text("PatientID"), top.text("StudyInstanceUID"))),
        modality=top.text("Modality"),
        description=_description(top.text("SeriesDescription"), *identifiers),
        sequence=_sequence(fields[0]),
        image_count=int(top.number("ImagesInAcquisition", 0)),
        beat_ms=_beat_ms(fields[0]),
        size=size,
        phase_count=int(next(filter(None, map(top.number, PHASE_COUNTS)), 0)),
        padding=(*top.numbers("PixelPaddingValue"), *top.numbers("PixelPaddingRangeLimit")),
        inverted=photometric == "MONOCHROME1",
        storage=storage,
    )
    if is_flat:
        return _flat_frames(common, dataset, count)
    if is_nuclear:
        return _nuclear_frames(common, dataset, count)
    return [_frame(common, number, of_frame) for number, of_frame in enumerate(fields)]


def _description(text: str, *identifiers: str) -> str:
    def spelt(raw: str) -> str:
        try:
            return raw.encode("latin-1").decode("utf-8")
        except UnicodeError:
            return raw

    return scrub(spelt(text), map(spelt, identifiers)) if text else ""


def _frame(common: Frame, number: int, fields: Fields) -> Frame:
    kinds = (fields.text("FrameType") or fields.text("ImageType")).upper().split("\\")
    parts = [fields.text("ComplexImageComponent"), *kinds[2:5]]
    contrast = [COMPONENTS[part] for part in parts if part in COMPONENTS][:1]
    if (echo := fields.number("EchoNumbers", 1)) > 1:
        contrast.append(f"echo {echo:g}")
    if b_value := diffusion.b_value(fields):
        contrast.append(f"b {b_value:g}")
    return common._replace(
        number=number,
        image_type=marks.image_type(fields),
        settings=marks.settings(fields),
        b_value=b_value,
        direction=diffusion.direction(fields),
        contrast=", ".join(contrast),
        echo_ms=fields.number("EffectiveEchoTime") or fields.number("EchoTime", 0.0),
        localiser="LOCALIZER" in kinds,
        is_derived="DERIVED" in kinds,
        plane=fields.plane(),
        thickness_mm=abs(
            fields.number("SliceThickness") or fields.number("SpacingBetweenSlices", 0.0)
        ),
        clocks=tuple(fields.number(clock) for clock in CLOCKS),
        gates=tuple(fields.number(gate) for gate in timing.GATES),
        acquisition=fields.number("FrameAcquisitionNumber", fields.number("AcquisitionNumber")),
        acquired_s=timing.acquired_s(fields),
        indices=fields.numbers("DimensionIndexValues") or fields.numbers("ImageIndex"),
        rescale=(fields.number("RescaleSlope") or 1.0, fields.number("RescaleIntercept", 0.0)),
    )


def _sequence(fields: Fields) -> Sequence:
    scanning = fields.text("ScanningSequence")
    is_inverted = "IR" in scanning or fields.text("InversionRecovery") == "YES"
    return Sequence(
        scanning,
        "".join(filter(str.isalpha, fields.text("SequenceName"))),
        fields.text("ContrastBolusAgent"),
        is_prepared=is_inverted or fields.number("InversionTime", 0) > 0,
        has_low_flip=0 < fields.number("FlipAngle", 0) < LOW_FLIP_DEGREES,
    )


def _beat_ms(fields: Fields) -> float:
    interval = fields.number("NominalInterval") or fields.number("RRIntervalTimeNominal")
    return float(interval or 60_000 / (fields.number("HeartRate") or math.inf))


def _nuclear_frames(common: Frame, dataset: Dataset, count: int) -> list[Frame]:
    """Return the frames of a nuclear medicine file.

    A SPECT's frames are slices. A planar scintigram is flat, with a scan for each detector.
    """
    try:
        placed = nuclear_frames(dataset, count)
    except UnplacedError as error:
        return [common._replace(fault=common.fault or str(error))]
    common = common._replace(multiframe=count > 1)
    is_planar = placed[0].plane is None
    first = _flat_frames(common, dataset, 1)[0] if is_planar else _frame(common, 0, Fields(dataset))
    return [
        first._replace(
            number=number,
            plane=frame.plane or first.plane,
            contrast=frame.scan,
            clocks=(None, None, frame.time, None),
        )
        for number, frame in enumerate(placed)
    ]


def _flat_frames(common: Frame, dataset: Dataset, count: int) -> list[Frame]:
    """Return the frames of a file with no position, such as a radiograph.

    Each file is a scan, whose frames are in time order. With no spacing, a pixel is 1 mm.
    """
    top, spacing = Fields(dataset), [1.0, 1.0]
    for region in map(Fields, dataset.get("SequenceOfUltrasoundRegions") or ()):
        if all(region.number(f"PhysicalUnits{axis}Direction") == CENTIMETRES for axis in "XY"):
            spacing = [10 * abs(region.number(f"PhysicalDelta{axis}", 0)) or 1 for axis in "XY"]
            break
    for keyword in ("NominalScannedPixelSpacing", "ImagerPixelSpacing", "PixelSpacing"):
        if len(given := top.numbers(keyword)) == 2 and min(given) > 0:
            spacing = list(given[::-1])
    plane = Plane((0.0, 0.0, 0.0), (1.0, 0.0, 0.0, 0.0, 1.0, 0.0), tuple(spacing))
    flat = _frame(common, 0, top)._replace(
        series=str(common.path), plane=plane, thickness_mm=1.0, is_flat=True, phase_count=count
    )
    return [flat._replace(number=n, clocks=(None, None, n, None)) for n in range(count)]
