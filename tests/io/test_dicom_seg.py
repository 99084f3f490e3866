import logging
from dataclasses import replace

import highdicom
import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st

from medisent import MedisentError, Volume, read_label, read_volume, write_seg
from tests.dicom_files import PRIVATE, enhanced, export, images
from tests.helpers import assert_same_in_world, oblique, ramp, reorder, seeds

CLASSES = {"rv": 1, "myo": 2, "scar": 3}


def mask_of(volume):
    """A mask that can be recomputed from the voxel values, wherever they end up."""
    return replace(volume, array=(volume.array % 7 % 4).astype(np.uint8), classes=CLASSES)


@given(seed=seeds, backwards=st.booleans(), form=st.sampled_from(["cine", "per slice", "enhanced"]))
def test_a_mask_survives_the_round_trip_in_world_coordinates(
    tmp_path_factory, seed, backwards, form
):
    folder, cine = tmp_path_factory.mktemp("d"), ramp((6, 5, 4, 3))
    affine = oblique(seed=seed) @ np.diag([1, 1, -1 if backwards else 1, 1])
    files = images(cine, affine, per_slice=form == "per slice")
    volume = read_volume(export(folder, [enhanced(files)] if form == "enhanced" else files, seed))
    path, truth = write_seg(mask_of(volume).at(1), folder / "a.dcm"), cine[..., 1] % 7 % 4

    label = read_label(path, like=volume)
    assert (label.frame, label.classes) == (1, CLASSES)
    assert_same_in_world(label, truth, affine)
    other = highdicom.seg.segread(path).get_volume(combine_segments=True)
    assert_same_in_world(Volume(other.array, np.diag([-1, -1, 1, 1]) @ other.affine), truth, affine)
    turned = Volume(*reorder(cine[..., 1], affine, (2, 0, 1), (1, -1, 1)))
    assert_same_in_world(read_label(path, like=turned), truth, affine)


def test_segments_are_coded_and_each_frame_refers_to_its_own_image(tmp_path, caplog):
    files = images(ramp((6, 5, 4, 3)), oblique(), per_slice=True)
    for file in files:  # as an anonymiser left it in a real classic cine
        file.PerFrameFunctionalGroupsSequence = [pydicom.Dataset()]
    with caplog.at_level(logging.DEBUG):
        volume = read_volume(export(tmp_path, files))
        seg = pydicom.dcmread(write_seg(mask_of(volume).at(2), tmp_path / "a.dcm"))
    assert not [
        word for word in PRIVATE if word in caplog.text + repr(volume) + repr(volume.header)
    ]
    assert (seg.PatientID, seg.PatientName) == ("MRN4711", "Quartermain^Zebediah")
    assert (seg.StudyInstanceUID, seg.StudyDate) == (files[0].StudyInstanceUID, "")
    codes = [s.SegmentedPropertyTypeCodeSequence[0].CodeValue for s in seg.SegmentSequence]
    known = pydicom.sr.codedict.codes.SCT
    assert codes == [
        known.RightVentricle.value,
        known.LeftVentricleMyocardium.value,
        known.Tissue.value,
    ]

    sources = {file.SOPInstanceUID: file for file in files[2::3]}
    for group in seg.PerFrameFunctionalGroupsSequence:
        source = sources[
            group.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID
        ]
        assert "ReferencedFrameNumber" not in str(group).replace(" ", "")
        position = group.PlanePositionSequence[0].ImagePositionPatient
        np.testing.assert_allclose(position, source.ImagePositionPatient, atol=1e-3)
    listed = {
        (series.SeriesInstanceUID, item.ReferencedSOPInstanceUID)
        for series in seg.ReferencedSeriesSequence
        for item in series.ReferencedInstanceSequence
    }
    assert listed == {(file.SeriesInstanceUID, name) for name, file in sources.items()}
    assert read_volume(tmp_path).array.shape == (6, 5, 4, 3)  # the SEG beside them is no scan


def test_an_empty_mask_is_still_written(tmp_path):
    volume = read_volume(export(tmp_path, images(ramp(), oblique())))
    path = write_seg(replace(mask_of(volume), array=np.zeros((6, 5, 4), np.uint8)), tmp_path / "a")
    assert not read_label(path, like=volume).array.any()


def test_what_cannot_be_a_seg_or_a_label_is_refused(tmp_path):
    volume = read_volume(export(tmp_path, images(ramp((6, 5, 4, 3)), oblique())))
    with pytest.raises(MedisentError, match="one phase"):
        write_seg(mask_of(volume), tmp_path / "a.dcm")
    with pytest.raises(MedisentError, match="not read from any"):
        write_seg(mask_of(Volume(ramp(), oblique())), tmp_path / "a.dcm")
    path = write_seg(mask_of(volume).at(0), tmp_path / "a.dcm")
    with pytest.raises(MedisentError, match="grid"):
        read_label(path, like=Volume(ramp(), oblique(seed=3)))
    seg = pydicom.dcmread(path)
    seg.PixelData = b"\xff" * len(seg.PixelData)
    seg.save_as(path)
    with pytest.raises(MedisentError, match="overlap"):
        read_label(path, like=volume)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(MedisentError, match="truncated"):
        read_label(path, like=volume)
