"""PET from DICOM in SUV. Each series is made from a known SUV, with the physics written out."""

import numpy as np
import pytest
from pydicom import Dataset, uid

import medisent
from medisent import MedisentError, Volume
from medisent.data.grid import NetworkGrid
from medisent.data.units import suv_scale
from tests.bodies import AFFINE, BODY, disc, lesion, write_bodies
from tests.dicom_files import export, images
from tests.helpers import TINY, save, write_rows

FLUORINE_S, ZIRCONIUM_S = 6586.2, 282_276.0
SUV = 1.0 * BODY + 4.0 * disc(20, 20)
TRACER = ("RadiopharmaceuticalStartTime", "RadiopharmaceuticalStartDateTime")
TRACER += ("RadionuclideTotalDose", "RadionuclideHalfLife")


def pet(folder, uptake_s=3600, private=(), per_suv=None, **changes):
    """Write `SUV` as a scanner would, after so many seconds of decay. None removes a field."""
    fields = {
        "SOPClassUID": uid.PositronEmissionTomographyImageStorage,
        "Modality": "PT",
        "Units": "BQML",
        "CorrectedImage": ["DECY", "ATTN"],
        "DecayCorrection": "START",
        "PatientWeight": 70,
        "SeriesDate": "20200102",
        "SeriesTime": "100000",
        "AcquisitionDate": "20200102",
        "AcquisitionTime": "100000",
        "RadiopharmaceuticalStartTime": "090000",
        "RadionuclideTotalDose": 3e8,
        "RadionuclideHalfLife": FLUORINE_S,
    } | changes
    dose_bq = (fields["RadionuclideTotalDose"] or 3e8) * 0.5 ** (
        uptake_s / (fields["RadionuclideHalfLife"] or FLUORINE_S)
    )
    fields = {key: value for key, value in fields.items() if value is not None}
    (tracer := Dataset()).update({key: fields.pop(key) for key in TRACER if key in fields})
    slope = f"{(per_suv or dose_bq / 70_000) / 1000:.8g}"
    fields |= {"RadiopharmaceuticalInformationSequence": [tracer], "RescaleSlope": slope}
    files = images(1000 * SUV, AFFINE, **fields)
    for file in files:
        for element in private:
            file.add_new(*element)
    return export(folder, files)


PHILIPS = {"Units": "CNTS", "Manufacturer": "Philips", "per_suv": 250}
REPROCESSED = {"SeriesTime": "153000", "AcquisitionTime": "101000"}


@pytest.mark.parametrize(
    "fields",
    [
        {"RadionuclideTotalDose": 1e8},
        {"DecayCorrection": "ADMIN", "uptake_s": 0},
        {"SeriesTime": "0020", "AcquisitionTime": "0020", "RadiopharmaceuticalStartTime": "2320"},
        {"RadiopharmaceuticalStartTime": "100030", "uptake_s": -30},
        {"RadiopharmaceuticalStartDateTime": "19990101090000"},
        {
            "RadiopharmaceuticalStartDateTime": "20191230090000",
            "RadionuclideHalfLife": ZIRCONIUM_S,
            "uptake_s": 73 * 3600,
        },
        {"AcquisitionTime": "101000"},
        {"SeriesDate": "20200109", "SeriesTime": "080000"},
        REPROCESSED | {"Manufacturer": "GE", "private": [(0x0009100D, "DT", "20200102100000")]},
        REPROCESSED | {"FrameReferenceTime": 660_000, "ActualFrameDuration": 120_000},
        {"Units": "GML", "per_suv": 1, "PatientWeight": None},
        PHILIPS | {"private": [(0x70531000, "DS", "0.004")]},
        PHILIPS | {"private": [(0x70531009, "DS", f"{3e8 * 0.68463 / 70_000 / 250:.6f}")]},
    ],
)
def test_a_pet_has_its_true_suv(tmp_path, fields):
    volume = medisent.read_volume(pet(tmp_path, **fields))
    np.testing.assert_allclose(volume.array * suv_scale(volume), SUV, rtol=1e-3)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"PatientWeight": None}, "PatientWeight"),
        ({"RadionuclideTotalDose": 300}, "RadionuclideTotalDose"),
        ({"RadionuclideHalfLife": None}, "RadionuclideHalfLife"),
        ({"RadiopharmaceuticalStartTime": None}, "StartTime is missing"),
        ({"RadiopharmaceuticalStartTime": "130000"}, "StartTime does not fit"),
        ({"RadionuclideHalfLife": ZIRCONIUM_S}, "StartDateTime"),
        ({"CorrectedImage": ["DECY"]}, "ATTN"),
        ({"DecayCorrection": "NONE"}, "DecayCorrection"),
        ({"Units": "GML", "SUVType": "LBM"}, "SUVType"),
        (PHILIPS, "scale factor"),
    ],
)
def test_a_pet_with_no_suv_is_refused_with_what_is_missing(tmp_path, fields, words):
    with pytest.raises(MedisentError, match=words):
        suv_scale(medisent.read_volume(pet(tmp_path, **fields)))


def trained(manifest, folder, **settings):
    return medisent.load(medisent.train("unet", manifest, folder, None, TINY | settings))


def network_input(model, path):
    volume, data = medisent.read_volume(path), model.settings.data
    return NetworkGrid.of(volume, data.spacing_mm).image([volume], data).numpy()


def test_a_model_sees_the_same_image_at_any_dose_unless_it_learnt_other_units(tmp_path):
    label = save(tmp_path / "gt.nii", disc(20, 20).astype(np.uint8), AFFINE)
    usual, low = pet(tmp_path / "usual"), pet(tmp_path / "low", RadionuclideTotalDose=1e8)
    unweighed = pet(tmp_path / "unweighed", PatientWeight=None)
    manifest = write_rows(tmp_path / "m.csv", [{"subject": 1, "image": usual, "label": label}])
    model = trained(manifest, tmp_path / "run")
    assert model.settings.data.window == (0, 6)
    assert network_input(model, low).max() == pytest.approx(5 / 6)
    with pytest.raises(MedisentError, match="PatientWeight"):
        model.segment(unweighed)
    with pytest.raises(MedisentError, match=r"other units.*trained on PET with SUV"):
        model.segment(Volume(3000 * SUV, AFFINE))

    raw = trained(manifest, tmp_path / "raw", **{"data.suv": False})
    assert network_input(raw, low).max() == pytest.approx(5 / 6 / 3, rel=0.01)
    raw.segment(unweighed)
    with pytest.raises(MedisentError, match=r"it has SUV.*with Bq/mL"):
        raw.segment(pet(tmp_path / "suv", Units="GML", per_suv=1))
    write_rows(manifest, [{"subject": 1, "image": unweighed, "label": label}])
    with pytest.raises(MedisentError, match=r"row 2.*PatientWeight.*data\.suv=false"):
        trained(manifest, tmp_path / "none")


@pytest.mark.parametrize(("per_suv", "is_suv"), [(1, True), (3000, False)])
def test_a_run_on_files_converts_dicom_only_if_they_were_in_suv(tmp_path, per_suv, is_suv):
    def render(label, _):
        return per_suv * (BODY + 4 * label)

    manifest = write_bodies(tmp_path, lesion, render, count=2, modality="pet")
    model = trained(manifest, tmp_path / "run")
    assert model.settings.data.suv == is_suv
    assert network_input(model, pet(tmp_path / "new")).max() == pytest.approx(5 / 6, rel=0.05)
