"""Masks for other programs, read back by ours and by theirs."""

import shutil
import subprocess
from dataclasses import replace

import highdicom
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
import slicerio
from dcmrtstruct2nii import dcmrtstruct2nii
from hypothesis import given, settings
from PIL import Image
from scipy import ndimage

from medisent import Volume, read_label, read_volume, write_seg
from medisent.io.colours import rgb
from medisent.io.dicom.rtstruct_write import write_rtstruct
from medisent.io.dicom.seg_write import series_segs
from medisent.io.slicer import write_seg_nrrd
from tests import label_files as files
from tests.dicom_files import export, images
from tests.helpers import assert_same_in_world, blob, oblique, seeds
from tests.label_files import SCAN, TRUTH

CLASSES = {"lv": 1, "myo": 2, "côté": 3}


def mask_of(folder, array=TRUTH, affine=files.AFFINE):
    return replace(
        read_volume(files.dicom_scan(folder, SCAN, affine)), array=array, classes=CLASSES
    )


@settings(max_examples=10)
@given(seed=seeds)
def test_any_mask_comes_back_from_rtstruct_and_from_seg_nrrd(tmp_path_factory, seed):
    folder, random = tmp_path_factory.mktemp("d"), np.random.default_rng(seed)
    noise = ndimage.gaussian_filter(random.normal(size=(4, *SCAN.shape)), (0, seed % 3 / 2, 0.7, 0))
    mask = mask_of(folder / "scan", noise.argmax(0).astype(np.uint8), oblique(seed=seed))
    write_rtstruct(mask, folder / "a.dcm")
    write_seg_nrrd(mask, folder / "a.seg.nrrd")
    for name in ("a.dcm", "a.seg.nrrd"):
        label = read_label(folder / name, like=mask)
        assert label.classes == CLASSES
        np.testing.assert_array_equal(label.array, mask.array)


def test_another_library_reads_the_rtstruct_with_its_holes(tmp_path, monkeypatch):
    monkeypatch.setattr(pydicom, "read_file", pydicom.dcmread, raising=False)  # its older name
    mask = replace(mask_of(tmp_path / "scan"), classes={"lv": 1, "myo": 2, "rv": 3})
    write_rtstruct(mask, tmp_path / "a.dcm")
    dcmrtstruct2nii(*(str(tmp_path / name) for name in ("a.dcm", "scan", "out")))
    for name, truth in files.HEART.items():
        other = Volume.from_sitk(sitk.ReadImage(tmp_path / f"out/mask_{name}.nii.gz"))
        assert_same_in_world(other, truth * 255, files.AFFINE)
    regions = pydicom.dcmread(tmp_path / "a.dcm").ROIContourSequence
    assert [tuple(region.ROIDisplayColor) for region in regions] == [rgb(0), rgb(1), rgb(2)]


def test_slicers_own_library_reads_the_seg_nrrd(tmp_path):
    write_seg_nrrd(mask_of(tmp_path / "scan"), tmp_path / "a.seg.nrrd")
    other = slicerio.read_segmentation(str(tmp_path / "a.seg.nrrd"))
    assert_same_in_world(
        Volume(other["voxels"], files.LPS @ other["ijkToLPS"]), TRUTH, files.AFFINE
    )
    myo = slicerio.segment_from_name(other, "myo")
    assert myo["labelValue"] == 2
    np.testing.assert_allclose(np.multiply(myo["color"], 255), rgb(1), atol=0.01)


def test_each_segment_of_a_seg_has_its_colour(tmp_path):
    seg = pydicom.dcmread(write_seg(mask_of(tmp_path / "scan"), tmp_path / "a.dcm"))
    for index, segment in enumerate(seg.SegmentSequence):
        shade = highdicom.color.CIELabColor.from_dicom_value(segment.RecommendedDisplayCIELabValue)
        np.testing.assert_allclose(shade.to_rgb(), rgb(index), atol=1)


def test_a_cine_of_many_series_also_gets_a_seg_for_each(tmp_path):
    cine = read_volume(
        export(tmp_path / "scan", images(np.stack([SCAN] * 2, -1), files.AFFINE, per_slice=True))
    )
    mask = replace(cine, array=np.stack([0 * TRUTH, TRUTH], -1), classes=CLASSES)
    writers = series_segs(mask.at(1), description="", algorithm="MANUAL", is_heart=True)
    parts = [tmp_path / name for name in writers]
    for path in parts:
        writers[path.name](path)
    referenced = [pydicom.dcmread(part).ReferencedSeriesSequence for part in parts]
    assert [[series.SeriesInstanceUID for series in of_part] for of_part in referenced] == [
        [frames[1].series_uid] for frames in cine.header.frames
    ]
    np.testing.assert_array_equal(sum(read_label(part, like=cine).array for part in parts), TRUTH)


@pytest.mark.parametrize(
    ("classes", "meaning"),
    [(CLASSES, "Left ventricle"), ({"lv": 1, "rv": 2, "thalamus": 3}, "Tissue")],
)
def test_a_drawn_mask_is_manual_and_lv_is_a_ventricle_only_in_a_heart(tmp_path, classes, meaning):
    path = write_seg(replace(mask_of(tmp_path / "scan"), classes=classes), tmp_path / "a.dcm")
    segment = pydicom.dcmread(path).SegmentSequence[0]
    assert segment.SegmentAlgorithmType == "MANUAL"
    assert segment.SegmentedPropertyTypeCodeSequence[0].CodeMeaning == meaning


def test_a_models_mask_is_automatic_until_its_voxels_change(model, tmp_path):
    scan = read_volume(export(tmp_path / "scan", images(blob(1)[0], files.AFFINE)))
    mask = read_label(model.segment(scan).save(tmp_path / "mask.nii"), like=scan)
    for kind, shown in (
        ("AUTOMATIC", mask),
        ("SEMIAUTOMATIC", replace(mask, array=np.roll(mask.array, 1, 0))),
    ):
        seg = pydicom.dcmread(write_seg(shown, tmp_path / f"{kind}.dcm"))
        assert seg.SegmentSequence[0].SegmentAlgorithmType == kind


def test_an_absent_class_has_no_contour_sequence(tmp_path):
    write_rtstruct(mask_of(tmp_path / "scan", TRUTH * (TRUTH < 3)), path := tmp_path / "a.dcm")
    regions = pydicom.dcmread(path).ROIContourSequence
    assert ["ContourSequence" in region for region in regions] == [True, True, False]
    if shutil.which("dciodvfy"):
        said = subprocess.run(["dciodvfy", path], capture_output=True, text=True).stderr
        assert "RTStructureSet" in said
        assert not [line for line in said.splitlines() if "Error" in line and "Contour" in line]


@pytest.mark.filterwarnings("ignore::medisent.MedisentWarning")
def test_segment_writes_the_formats_the_tables_and_a_png_for_a_png(run, cli, tmp_path):
    scan = files.dicom_scan(tmp_path / "scan")
    Image.fromarray(SCAN[..., 0].astype(np.uint8)).save(picture := tmp_path / "photo.png")
    common = "-o", tmp_path / "out", "--model", run, "--no-report"
    assert cli("segment", scan, *common, "--rtstruct", "--seg-nrrd")[0] == 0
    assert cli("segment", picture, *common)[0] == 0
    for source, name in (
        (scan, "scan.rtstruct.dcm"),
        (scan, "scan.seg.nrrd"),
        (picture, "photo.seg.png"),
    ):
        mask = read_volume(tmp_path / f"out/{source.stem}.nii.gz")
        values = None if source == picture else mask.classes
        label = read_label(tmp_path / "out" / name, like=read_volume(source), values=values)
        np.testing.assert_array_equal(label.array, mask.array)
    name = next(iter(mask.classes))
    assert f'1 86 180 233 1 1 1 "{name}"' in (tmp_path / "out/colours_itksnap.txt").read_text()
    assert f"1 {name} 86 180 233 255" in (tmp_path / "out/colours_slicer.ctbl").read_text()
