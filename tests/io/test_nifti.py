import gzip
import subprocess
import sys

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st

from medisent import MedisentError, MedisentWarning, Volume, read_label, read_volume
from tests.helpers import assert_same_in_world, oblique, ramp, reorder, save, seeds

AFFINE = oblique()


def write(path, array=None, *, sform=AFFINE, qform=AFFINE, kind=nib.Nifti1Image, **fields):
    """Write the header's fields exactly as given, without nibabel's repairs."""
    array = ramp() if array is None else array
    header = kind.header_class()
    header.set_data_shape(array.shape)
    header.set_data_dtype(array.dtype)
    header.set_qform(AFFINE if qform is None else qform, code=int(qform is not None))
    header.set_sform(sform, code=2 * (sform is not None))
    header["vox_offset"] = header.single_vox_offset
    for name, value in fields.items():
        header[name] = value
    if not array.dtype.isnative:
        header = header.as_byteswapped()
    path.write_bytes(header.binaryblock + bytes(4) + array.tobytes("F"))
    return path


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sform": None},
        {"qform": None},
        {"qform": oblique(seed=5)},
        {"kind": nib.Nifti2Image},
        {"array": ramp().astype(">i2")},
        {"array": ramp()[..., None]},
        {"array": (ramp() - 1) * np.int16(2), "scl_slope": 0.5, "scl_inter": 1},
        {"sform": np.diag([1e-3] * 3 + [1]) @ AFFINE, "qform": None, "xyzt_units": 1},
        {"sform": AFFINE / [1.25, 1.5, 6, 1], "qform": None},
    ],
)
def test_every_way_of_storing_a_scan_gives_the_same_volume(tmp_path, options):
    volume = read_volume(write(tmp_path / "scan.nii", **options))
    np.testing.assert_array_equal(volume.array, ramp())
    np.testing.assert_allclose(volume.affine, AFFINE, atol=1e-4)


def test_format_and_compression_are_told_from_the_content(tmp_path):
    content = write(tmp_path / "Café v1.2.NII.GZ").read_bytes()
    (tmp_path / "zipped.nii").write_bytes(gzip.compress(content))
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(read_volume(path).array, ramp())


def test_slight_skew_is_kept(tmp_path):
    skewed = AFFINE + np.diag([0.004, 0, 0, 0])
    volume = read_volume(write(tmp_path / "a.nii", sform=skewed, qform=None))
    np.testing.assert_allclose(volume.affine, skewed, atol=1e-5)


def test_time_stays_time_with_one_slice(tmp_path):
    assert read_volume(write(tmp_path / "a.nii", ramp((6, 5, 1, 3)))).array.shape == (6, 5, 1, 3)


def test_without_forms_the_spacing_is_used_with_a_warning(tmp_path):
    with pytest.warns(MedisentWarning, match="left and right"):
        volume = read_volume(write(tmp_path / "a.nii", sform=None, qform=None))
    assert volume.spacing_mm == pytest.approx((1.25, 1.5, 6))


def test_nan_voxels_become_zero_and_are_counted(tmp_path):
    array = ramp().astype(np.float32)
    array[0, 0, :2] = np.nan, np.inf
    with pytest.warns(MedisentWarning, match="2 voxels"):
        assert read_volume(write(tmp_path / "a.nii", array)).array.sum() == ramp().sum() - 3


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"qform": np.diag([-1, 1, 1, 1]) @ AFFINE}, "qform and the sform mirror"),
        ({"sform": None, "qform": None, "pixdim": np.zeros(8)}, "no voxel spacing"),
        ({"array": ramp().astype(np.complex64)}, "complex"),
        ({"dim": [3, 6, -5, 4, 1, 1, 1, 1]}, "damaged"),
    ],
)
def test_doubtful_headers_are_refused(tmp_path, options, words):
    with pytest.raises(MedisentError, match=rf"a\.nii.*{words}"):
        read_volume(write(tmp_path / "a.nii", **options))


@given(share=st.floats(0, 0.999), zipped=st.booleans())
def test_a_file_cut_anywhere_is_refused(tmp_path, share, zipped):
    content = write(tmp_path / "a.nii").read_bytes()
    content = gzip.compress(content) if zipped else content
    (tmp_path / "a.nii").write_bytes(content[: int(share * len(content))])
    with pytest.raises(MedisentError, match="truncated"):
        read_volume(tmp_path / "a.nii")


def test_a_macos_companion_is_named_as_such(tmp_path):
    (tmp_path / "._a.nii.gz").write_bytes(b"\0\5\x16\7" + bytes(200))
    with pytest.raises(MedisentError, match="macOS"):
        read_volume(tmp_path / "._a.nii.gz")


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap is Linux's")
def test_headers_that_claim_100_gb_are_refused_under_a_2_gb_cap(tmp_path):
    write(tmp_path / "a.nii", dim=[3, 5000, 5000, 2000, 1, 1, 1, 1])
    sizes = "5000 5000 2000"
    (tmp_path / "b.nrrd").write_text(
        f"NRRD0004\ntype: short\ndimension: 3\nsizes: {sizes}\nendian: little\nencoding: raw\n\n"
    )
    (tmp_path / "c.mha").write_text(
        f"NDims = 3\nDimSize = {sizes}\nElementType = MET_SHORT\nElementDataFile = LOCAL\n"
    )
    script = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
import medisent
for path in sys.argv[1:]:
    try: medisent.read_volume(path)
    except ValueError as error: print(error)
"""
    done = subprocess.run([sys.executable, "-c", script, *tmp_path.iterdir()], capture_output=True)
    assert done.stdout.count(b"over the limit") == 3, done.stderr


@given(seed=seeds, suffix=st.sampled_from([".nrrd", ".mha", ".mhd"]), zipped=st.booleans())
def test_nrrd_and_mha_agree_with_the_nifti_they_were_made_from(tmp_path, seed, suffix, zipped):
    source = save(tmp_path / "a.nii", ramp(), oblique(seed=seed))
    sitk.WriteImage(sitk.ReadImage(source), tmp_path / f"a{suffix}", zipped)
    assert_same_in_world(read_volume(tmp_path / f"a{suffix}"), ramp(), oblique(seed=seed))


def test_an_nrrd_without_spacing_is_refused(tmp_path):
    header = b"NRRD0004\ntype: uchar\ndimension: 3\nsizes: 2 2 2\nencoding: raw\n\n"
    (tmp_path / "a.nrrd").write_bytes(header + bytes(8))
    with pytest.raises(MedisentError, match="no voxel spacing"):
        read_volume(tmp_path / "a.nrrd")


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("suffix", [".nrrd", ".mha"])
def test_nrrd_and_mha_cines_odd_names_and_cut_files(tmp_path, suffix, zipped):
    cine, path = ramp((6, 5, 4, 3)), tmp_path / f"a{suffix}"
    sitk.WriteImage(sitk.ReadImage(save(tmp_path / "a.nii", cine)), path, zipped)
    path = path.rename(tmp_path / f"B{suffix.upper()}")
    assert_same_in_world(read_volume(path), cine, AFFINE)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(MedisentError, match="truncated"):
        read_volume(path)


@given(
    seed=seeds, order=st.permutations([0, 1, 2]), flips=st.tuples(*[st.sampled_from([1, -1])] * 3)
)
def test_a_label_with_swapped_or_flipped_axes_is_put_back(tmp_path, seed, order, flips):
    image = Volume(ramp(), oblique(seed=seed))
    path = save(tmp_path / "label.nii", *reorder(ramp(), image.affine, order, flips))
    np.testing.assert_array_equal(read_label(path, like=image).array, ramp())


def test_labels_are_rounded_and_grids_compared_with_a_tolerance(tmp_path):
    moved = AFFINE + np.outer([1, 1, 1, 0], [0, 0, 0, 0.003])
    path = save(tmp_path / "label.nii", (ramp() - 2e-5).astype(np.float32), moved)
    np.testing.assert_array_equal(read_label(path, like=Volume(ramp(), AFFINE)).array, ramp())


@pytest.mark.parametrize(
    ("array", "affine", "words"),
    [
        (ramp() / 2, AFFINE, "non-integer"),
        (-ramp(), AFFINE, "must be from 0"),
        (ramp(), np.eye(4), "grid"),
        (ramp(), AFFINE @ nib.affines.from_matvec(np.eye(3), [0.5, 0, 0]), "grid"),
        (ramp(), AFFINE @ np.diag([-1, 1, 1, 1]), "grid"),
        (ramp()[:-1], AFFINE, "grid"),
        (ramp((6, 5, 4, 2)), AFFINE, "frames"),
    ],
)
def test_labels_that_do_not_fit_are_refused(tmp_path, array, affine, words):
    with pytest.raises(MedisentError, match=words):
        read_label(save(tmp_path / "label.nii", array, affine), like=Volume(ramp(), AFFINE))


@pytest.mark.parametrize(
    "options",
    [
        {"sform": AFFINE / [1.25, 1.5, 6, 1], "qform": None},
        {"sform": None, "xyzt_units": 1 + 8},
        {"qform": oblique(seed=5), "kind": nib.Nifti2Image},
        {"array": ramp()[..., None], "scl_slope": 3},
    ],
)
def test_a_mask_keeps_its_sources_geometry_but_not_its_text(tmp_path, options):
    source = write(tmp_path / "a.nii", descrip=b"Jane Doe", **options)
    image = read_volume(source)
    mask = Volume((ramp() > 9), image.affine, classes={"lv": 1}, header=image.header)
    path = mask.save(tmp_path / "mask.nii")
    written, original = nib.load(path), nib.load(source)
    for field in ("dim", "pixdim", "xyzt_units", "sform_code", "qform_code", "srow_x", "quatern_b"):
        np.testing.assert_array_equal(written.header[field], original.header[field], field)
    assert written.get_data_dtype() == np.uint8
    np.testing.assert_array_equal(written.get_fdata().reshape(6, 5, 4), ramp() > 9)
    assert b"Jane" not in path.read_bytes()
    assert read_volume(path).classes == {"lv": 1}
    with pytest.raises(MedisentError, match="exists already"):
        mask.save(path)


def test_a_volume_with_no_source_opens_in_simpleitk(tmp_path):
    image = sitk.ReadImage(Volume(ramp(), AFFINE, classes={"a": 1}).save(tmp_path / "a.nii.gz"))
    point = np.multiply(image.TransformIndexToPhysicalPoint((1, 2, 3)), (-1, -1, 1))
    np.testing.assert_allclose(point, (AFFINE @ (1, 2, 3, 1))[:3], atol=1e-3)
    assert image[1, 2, 3] == ramp()[1, 2, 3]
