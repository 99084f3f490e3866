"""Zips, pairs, pictures and vector images, alone and in folders."""

import gc
import logging
import subprocess
import sys
import zipfile

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image
from pydicom.fileset import FileSet

from medisent import MedisentError, MedisentWarning, Volume, read_volume
from medisent.io.discovery import find_scans
from medisent.io.read import read_channels
from tests import label_files as files
from tests.helpers import assert_same_in_world
from tests.label_files import AFFINE, HEART, SCAN, TRUTH


def zipped(path, folder):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for file in folder.rglob("*"):
            archive.write(file, file.relative_to(folder))
        archive.writestr("__MACOSX/._IM0001", "litter")
    return path


@pytest.mark.parametrize("name", ["scan", "scan.nii.gz", "scan.nrrd", "scan.hdr"])
def test_a_zip_gives_its_scan_alone_and_in_a_batch(tmp_path, name):
    (path := tmp_path / "in/deep" / name).parent.mkdir(parents=True)
    if name == "scan":
        files.dicom_scan(path)
    else:
        sitk.WriteImage(Volume(SCAN, AFFINE).to_sitk(), path)
    (tmp_path / "batch").mkdir()
    archive = zipped(tmp_path / "batch/export.ZIP", tmp_path / "in")
    assert_same_in_world(read_volume(archive), SCAN, AFFINE)
    (found,) = find_scans(tmp_path / "batch", series=None)
    assert_same_in_world(found.read(), SCAN, AFFINE)


@pytest.mark.parametrize(
    ("name", "size", "words"),
    [
        ("../IM1", 9, "lead out"),
        ("/etc/IM1", 9, "lead out"),
        ("..\\IM1", 9, "lead out"),
        ("IM1", 60_000_000, "too large"),
    ],
)
def test_unsafe_zips_are_refused_and_spare_the_batch(tmp_path, name, size, words):
    with zipfile.ZipFile(tmp_path / "bad.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, bytes(size))
    with pytest.raises(MedisentError, match=words):
        read_volume(tmp_path / "bad.zip")
    files.nifti(tmp_path / "good.nii", SCAN)
    good, bad = find_scans(tmp_path, series=None)
    assert (good.problem, words in bad.problem) == ("", True)


def test_a_damaged_zip_is_refused_wherever_it_is_damaged(tmp_path):
    content = zipped(tmp_path / "a.zip", files.dicom_scan(tmp_path / "in")).read_bytes()
    for number, damaged in enumerate([content[:-200], content[:600] + bytes(40) + content[640:]]):
        (path := tmp_path / f"{number}.zip").write_bytes(damaged)
        with pytest.raises(MedisentError, match="damaged"):
            read_volume(path)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::ResourceWarning")
def test_a_dicomdir_stands_for_its_folder(tmp_path):
    disc = FileSet()
    for number, image in enumerate(files.series(StudyID="1", StudyTime="1200")):
        image.InstanceNumber = number
        disc.add(image)
    disc.write(tmp_path)
    del disc
    gc.collect()  # pydicom leaves its temporary folder to the collector, which warns
    assert_same_in_world(read_volume(tmp_path / "DICOMDIR"), SCAN, AFFINE)


def test_pairs_are_read_by_either_file_and_analyze_has_no_sides(tmp_path):
    nib.save(nib.Nifti1Pair(SCAN, AFFINE), tmp_path / "a.img.gz")
    for name in ("a.hdr.gz", "a.img.gz"):
        assert_same_in_world(read_volume(tmp_path / name), SCAN, AFFINE)
    nib.save(nib.AnalyzeImage(SCAN, AFFINE), tmp_path / "b.img")
    with pytest.warns(MedisentWarning, match="left and right are unknown"):
        volume = read_volume(tmp_path / "b.hdr")
    np.testing.assert_array_equal(volume.array, SCAN)
    assert volume.spacing_mm == (1.5, 1.25, 4)
    (tmp_path / "b.img").unlink()
    with pytest.raises(MedisentError, match="half of a pair"):
        read_volume(tmp_path / "b.hdr")


@pytest.mark.parametrize("name", ["a.nrrd", "a.mha", "a.nii.gz"])
def test_an_itk_vector_holds_channels_and_not_frames(tmp_path, name):
    channels = [SCAN, 1000 - SCAN]
    sitk.WriteImage(sitk.Compose([Volume(c, AFFINE).to_sitk() for c in channels]), tmp_path / name)
    with pytest.raises(MedisentError, match="2 channels"):
        read_volume(tmp_path / name)
    assert_same_in_world(read_volume(tmp_path / name, series=2), channels[1], AFFINE)
    np.testing.assert_array_equal([v.array for v in read_channels(tmp_path / name)], channels)
    assert read_volume(tmp_path / name, series="frames").frames == 2


def test_pictures_agree_with_simpleitk_and_colour_is_brightness_or_a_channel(tmp_path):
    Image.fromarray(SCAN[..., 0].T.astype(np.uint16) * 60).save(tmp_path / "deep.png")
    ours, other = read_volume(tmp_path / "deep.png"), sitk.ReadImage(tmp_path / "deep.png")
    assert_same_in_world(ours, SCAN[..., :1].astype(int) * 60, Volume.from_sitk(other).affine)
    colour = Image.fromarray(SCAN[..., :3].swapaxes(0, 1).astype(np.uint8))
    colour.save(tmp_path / "colour.png")
    with pytest.warns(MedisentWarning, match="brightness"):
        grey = read_volume(tmp_path / "colour.png").array[..., 0]
    np.testing.assert_allclose(grey.T, colour.convert("L"), atol=0.51)
    green = read_volume(tmp_path / "colour.png", series="green").array
    np.testing.assert_array_equal(green, SCAN[..., 1:2].astype(np.uint8))


def test_a_tiffs_pages_are_slices_and_a_photograph_is_turned_upright(tmp_path):
    first, *rest = (Image.fromarray(page.astype(np.float32)) for page in SCAN.T)
    first.save(tmp_path / "a_0000.tif", save_all=True, append_images=rest)
    (tmp_path / "a.json").write_text('{"spacing": [4, 1.25, 1.5]}')
    volume = read_volume(tmp_path / "a_0000.tif")
    np.testing.assert_array_equal(volume.array, SCAN)
    assert volume.spacing_mm == (1.5, 1.25, 4)
    (exif := Image.Exif())[0x0112] = 6
    Image.fromarray(TRUTH[..., 4].T).save(tmp_path / "b.png", exif=exif)
    upright = read_volume(tmp_path / "b.png").array[..., 0].T
    np.testing.assert_array_equal(upright, np.rot90(TRUTH[..., 4].T, -1))


def test_a_batch_reads_or_lists_whatever_looks_like_a_scan_and_no_label(tmp_path, caplog):
    for name in ("a.nii", "labels/final/a.nii", "p/imaging.nii", "p/segmentation.nii"):
        files.nifti(tmp_path / name, SCAN)
    files.seg_nrrd(tmp_path / "p/Drawn.seg.nrrd", HEART)
    Image.fromarray(TRUTH[..., 4]).save(tmp_path / "preview.png")
    for name in ("brain.mgz", "more.tar.gz", "alone.img"):
        (tmp_path / name).write_bytes(b"something else")
    with caplog.at_level(logging.INFO, "medisent"):
        found = {scan.name: scan for scan in find_scans(tmp_path, series=None)}
    assert set(found) == {"a", "p_imaging", "brain", "more", "alone"}
    assert "preview.png" in caplog.text
    with pytest.raises(MedisentError, match="Unpack it"):
        found["more"].read()
    assert [scan.name for scan in find_scans(tmp_path / "labels/final", series=None)] == ["a"]


@pytest.mark.parametrize("before", ["", "import nibabel;"])
def test_a_folder_called_dl_does_not_break_dicom(tmp_path, before):
    files.dicom_scan(tmp_path / "dl")
    code = f"{before}import medisent; print(medisent.read_volume('dl').array.shape); import dl"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert printed.strip() == str(SCAN.shape)


def test_a_folder_called_dl_does_not_break_compression(tmp_path):
    (tmp_path / "dl").mkdir()
    code = (
        "import medisent, random, zlib\n"
        "data = bytes(byte % 40 for byte in random.Random(0).randbytes(2_000_000))\n"
        "assert all(zlib.decompress(zlib.compress(data)) == data for _ in range(3))"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
