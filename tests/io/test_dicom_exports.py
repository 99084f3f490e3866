"""DICOM as scanners and anonymisers really leave it."""

import re
from dataclasses import replace

import highdicom
import numpy as np
import pydicom
import pytest
from pydicom import Dataset, encaps, uid

from medisent import MedisentError, MedisentWarning, read_label, read_volume, write_seg
from medisent.io.discovery import find_scans
from tests.dicom_files import export, images
from tests.helpers import assert_same_in_world, oblique, ramp

AFFINE, CINE = oblique(), ramp((6, 5, 6, 5))


def moved(*voxels):
    return AFFINE @ np.array(
        [[1, 0, 0, voxels[0]], [0, 1, 0, voxels[1]], [0, 0, 1, voxels[2]], [0, 0, 0, 1]]
    )


def saved(folder, files):
    folder.mkdir(exist_ok=True)
    for number, file in enumerate(files):
        file.InstanceNumber = number + 1
        file.save_as(folder / f"{number * 7919 % 1009}", enforce_file_format=True)
    return folder


@pytest.mark.parametrize("fields", [["Series"], ["Series", "Study"]])
@pytest.mark.parametrize("array", [ramp(), CINE])
def test_new_uids_on_every_file_still_give_one_scan_for_each_folder(tmp_path, fields, array):
    for folder in ("a", "b"):
        files = images(array, AFFINE, StudyInstanceUID=uid.generate_uid())
        for file in files:
            file.update({f"{field}InstanceUID": uid.generate_uid() for field in fields})
        export(tmp_path / folder, files)
    found = find_scans(tmp_path, series=None)
    assert [scan.name for scan in found] == ["a", "b"]
    assert_same_in_world(found[1].read(), array, AFFINE)


def test_unrelated_single_slices_stay_apart(tmp_path):
    places = [(0, 0, 0), (9, 2, 1), (-4, 7, 2)]
    files = [
        images(ramp((6, 5, 1)), moved(*p), StudyInstanceUID=uid.generate_uid())[0] for p in places
    ]
    assert len(find_scans(export(tmp_path, files), series=None)) == 3


def test_a_cine_without_times_is_in_the_order_of_its_numbers(tmp_path):
    files = images(CINE, AFFINE)
    for file in files:
        del file.TriggerTime
    with pytest.warns(MedisentWarning, match="no times"):
        assert_same_in_world(read_volume(saved(tmp_path, files)), CINE, AFFINE)


@pytest.mark.parametrize(("beat_ms", "taken"), [(None, [0, 1, 2, 3]), (900, [0, 1, 2, 4])])
def test_slices_with_more_phases_are_cut_or_thinned_by_their_gating(tmp_path, beat_ms, taken):
    files = []
    for z in range(6):
        count = 4 + z % 2
        of_slice = images(CINE[:, :, z : z + 1, :count], moved(0, 0, z), series=z + 1)
        for phase, file in enumerate(of_slice):
            file.TriggerTime = phase * (beat_ms / count if beat_ms else 40)
            file.CardiacNumberOfImages = count
        files += of_slice
    with pytest.warns(MedisentWarning, match="4 to 5 phases"):
        volume = read_volume(export(tmp_path / "whole", files))
    np.testing.assert_array_equal(volume.array[:, :, ::2], CINE[:, :, ::2, :4])
    np.testing.assert_array_equal(volume.array[:, :, 1::2], CINE[:, :, 1::2][..., taken])
    with pytest.raises(MedisentError, match="images are missing"):
        read_volume(export(tmp_path / "lost", files[:1] + files[2:]))


@pytest.mark.parametrize("retake", [False, True])
def test_the_advice_for_blocks_and_retakes_loses_no_slice_and_takes_the_last(tmp_path, retake):
    first = CINE.copy() if retake else CINE[:, :, :3].copy()
    first[:, :, 2] = 0
    later = CINE[:, :, 2:3] if retake else CINE[:, :, 2:]
    export(tmp_path, images(first, AFFINE, series=5) + images(later, moved(0, 0, 2), series=9))
    with pytest.raises(MedisentError, match="more than once") as refusal:
        read_volume(tmp_path)
    advice = re.search(r"--series ([\d,]+)", str(refusal.value))[1]
    with pytest.warns(MedisentWarning, match="the last was taken"):
        assert_same_in_world(read_volume(tmp_path, series=advice), CINE, AFFINE)


def test_blocks_of_another_matrix_or_turned_in_plane_are_put_on_one_grid(tmp_path):
    def tissue(shape, affine):
        points = np.indices(shape).reshape(3, -1).T @ affine[:3, :3].T + affine[:3, 3]
        return np.rint(points @ [30, -20, 10] + 9000).reshape(*shape, 1) + np.arange(3)

    turned = moved(4, 1, 4) @ np.array(
        [[0, -0.5, 0, 0], [0.5, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
    )
    blocks = [((6, 5, 4), AFFINE), ((5, 7, 2), turned)]
    files = [f for n, b in enumerate(blocks) for f in images(tissue(*b), b[1], series=n + 1)]
    with pytest.warns(MedisentWarning, match="one grid"):
        volume = read_volume(export(tmp_path, files))
    np.testing.assert_allclose(volume.affine, AFFINE, atol=1e-3)
    np.testing.assert_allclose(volume.array[1:5, 1:4], tissue((6, 5, 6), AFFINE)[1:5, 1:4], atol=1)


def test_b_values_are_scans_to_choose_from(tmp_path):
    files = [f for b in (1000, 0, 50) for f in images(ramp() + b, AFFINE, DiffusionBValue=float(b))]
    with pytest.raises(MedisentError, match=r"series 1\.3: .*b 1000"):
        read_volume(export(tmp_path, files))
    assert_same_in_world(read_volume(tmp_path, series="1.2"), ramp() + 50, AFFINE)


@pytest.mark.parametrize(("stored", "declared"), [(-2000, False), (32767, True)])
def test_the_padding_of_a_ct_is_air(tmp_path, stored, declared):
    array = ramp()
    array[0] = stored
    files = images(array, AFFINE, Modality="CT", RescaleIntercept=-1024, RescaleSlope=1)
    for file in files * declared:
        file.add_new("PixelPaddingValue", "SS", stored)
    volume = read_volume(export(tmp_path, files))
    assert (volume.array[0] == -1024).all()
    np.testing.assert_array_equal(volume.array[1:], ramp()[1:] - 1024)


def flat(sop_class, **fields):
    (file,) = images(ramp((6, 5, 1)), AFFINE, SOPClassUID=sop_class, **fields)
    del file.ImagePositionPatient, file.ImageOrientationPatient, file.PixelSpacing
    return file


def test_a_radiograph_and_an_ultrasound_loop_have_their_own_spacing(tmp_path):
    xray = flat(uid.DigitalXRayImageStorageForPresentation, ImagerPixelSpacing=[0.2, 0.3])
    volume = read_volume(export(tmp_path / "xray", [xray]))
    np.testing.assert_array_equal(volume.array, ramp((6, 5, 1)))
    assert volume.spacing_mm[:2] == (0.3, 0.2)
    region, loop = Dataset(), ramp((6, 5, 1, 4)).astype(np.uint8)
    region.PhysicalUnitsXDirection = region.PhysicalUnitsYDirection = 3
    region.PhysicalDeltaX, region.PhysicalDeltaY = 0.04, 0.05
    echo = flat(uid.UltrasoundMultiFrameImageStorage, SequenceOfUltrasoundRegions=[region])
    echo.set_pixel_data(loop[:, :, 0].T[..., None].repeat(3, 3), "RGB", 8)
    volume = read_volume(export(tmp_path / "echo", [echo]))
    np.testing.assert_allclose(volume.array, loop, atol=1e-3)
    assert volume.spacing_mm[:2] == pytest.approx((0.4, 0.5))


@pytest.mark.parametrize(
    ("syntax", "package"), [(uid.HTJ2KLossless, "openjpeg"), (uid.JPEGExtended12Bit, "libjpeg")]
)
def test_a_missing_decoder_is_named(tmp_path, syntax, package):
    (file,) = images(ramp((6, 5, 1)), AFFINE)
    file.BitsStored, file.file_meta.TransferSyntaxUID = 12, syntax
    file.PixelData = encaps.encapsulate([file.PixelData])
    with pytest.raises(MedisentError, match=f"pip install pylibjpeg pylibjpeg-{package}"):
        read_volume(export(tmp_path, [file]))


def test_the_seg_of_a_radiograph_has_its_pixels_and_refers_to_it(tmp_path):
    xray = flat(uid.DigitalXRayImageStorageForPresentation, ImagerPixelSpacing=[0.2, 0.3])
    scan = read_volume(export(tmp_path / "xray", [xray]))
    label = (scan.array > np.percentile(scan.array, 70)).astype(np.uint8)
    path = write_seg(replace(scan, array=label, classes={"lesion": 1}), tmp_path / "seg.dcm")
    found = highdicom.seg.segread(path).get_pixels_by_source_instance([xray.SOPInstanceUID])
    np.testing.assert_array_equal(found[0, ..., 0], label[..., 0].T)
    np.testing.assert_array_equal(read_label(path, like=scan).array, label)
    assert "FrameOfReferenceUID" not in pydicom.dcmread(path)
