"""SPECT and scintigrams, whose frames are placed by vectors of indices."""

from dataclasses import replace

import numpy as np
import pytest
from pydicom import Dataset, uid

from medisent import MedisentError, read_label, read_volume, write_seg
from tests.dicom_files import export, images
from tests.helpers import assert_same_in_world, oblique, ramp

AFFINE, STACK = oblique(), ramp((6, 5, 4))


def nuclear(frames, affine=AFFINE, kind="RECON TOMO", **fields):
    """Return an NM file of `(column, row, frame)`, whose slices are the affine's steps apart."""
    (file,) = images(frames[..., :1], affine, Modality="NM")
    detector = Dataset()
    for keyword in ("ImagePositionPatient", "ImageOrientationPatient"):
        detector.add(file[keyword])
        del file[keyword]
    file.SOPClassUID, file.DetectorInformationSequence = uid.NuclearMedicineImageStorage, [detector]
    file.ImageType = ["ORIGINAL", "PRIMARY", kind, "EMISSION"]
    step_mm = np.linalg.norm(affine[:3, 2]) * np.sign(np.linalg.det(affine))
    file.update({"SpacingBetweenSlices": f"{step_mm:.6f}"} | fields)
    file.set_pixel_data(np.ascontiguousarray(frames.T, np.int16), "MONOCHROME2", 16)
    return [file]


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("order", [[0, 1, 2, 3], [3, 1, 0, 2]])
def test_a_spect_runs_the_way_of_its_signed_spacing(tmp_path, sign, order):
    affine = AFFINE @ np.diag([1, 1, sign, 1])
    files = nuclear(STACK[..., order], affine, SliceVector=[n + 1 for n in order])
    assert_same_in_world(read_volume(export(tmp_path, files)), STACK, affine)


def test_a_spects_mask_returns_from_a_seg(tmp_path):
    files = nuclear(STACK, AFFINE @ np.diag([1, 1, -1, 1]), SliceVector=[1, 2, 3, 4])
    scan = read_volume(export(tmp_path / "scan", files))
    mask = replace(scan, array=scan.array % 7 == 0, classes={"lesion": 1})
    write_seg(mask, tmp_path / "seg.dcm")
    np.testing.assert_array_equal(read_label(tmp_path / "seg.dcm", like=scan).array, mask.array)


def test_time_slots_are_frames_and_energy_windows_are_scans(tmp_path):
    windows, slots, slices = np.indices((2, 3, 4)).reshape(3, -1)
    files = nuclear(
        STACK[..., slices] + 200 * slots + 1000 * windows,
        kind="RECON GATED TOMO",
        EnergyWindowVector=(windows + 1).tolist(),
        TimeSlotVector=(slots + 1).tolist(),
        SliceVector=(slices + 1).tolist(),
    )
    volume = read_volume(export(tmp_path, files), series="energy window 2")
    assert_same_in_world(volume, STACK[..., None] + [1000, 1200, 1400], AFFINE)


def test_a_planar_scintigram_has_a_scan_for_each_detector(tmp_path):
    files = nuclear(STACK, kind="DYNAMIC", DetectorVector=[1, 1, 2, 2], TimeSliceVector=[1, 2] * 2)
    volume = read_volume(export(tmp_path, files), series="detector 2")
    np.testing.assert_array_equal(volume.array[:, :, 0], STACK[..., 2:])
    assert volume.spacing_mm[:2] == pytest.approx((1.25, 1.5))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"kind": "TOMO", "AngularViewVector": [1, 2, 3, 4]}, "projections.*reconstructed series"),
        ({"SpacingBetweenSlices": None}, "no signed SpacingBetweenSlices"),
        ({"DetectorInformationSequence": []}, "no position"),
        ({"SliceVector": [1, 2, 3]}, "does not index each"),
    ],
)
def test_frames_with_no_known_place_are_refused(tmp_path, fields, words):
    with pytest.raises(MedisentError, match=words):
        read_volume(export(tmp_path, nuclear(STACK, **fields)))
