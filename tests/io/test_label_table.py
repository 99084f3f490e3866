"""Labels as TotalSegmentator leaves them: one map with a table of names, or a folder."""

import logging

import nibabel as nib
import numpy as np
import pytest
from PIL import Image

import medisent
from medisent import MedisentError, MedisentWarning, Volume, read_label, read_volume
from tests import label_files as files
from tests.label_files import AFFINE, HEART, LV, MYO, RV, SCAN, TRUTH

IMAGE = Volume(SCAN, AFFINE)


def with_table(path, array, names, *, kind=nib.Nifti1Image, order="<", before=()):
    labels = "".join(f'<Label Key="{k}" Red="1"><![CDATA[{n}]]></Label>' for k, n in names.items())
    table = (
        '<?xml version="1.0" encoding="UTF-8"?><CaretExtension><VolumeInformation Index="0">'
        f"<LabelTable>{labels}</LabelTable></VolumeInformation></CaretExtension>"
    )
    image = kind(array.astype(np.int16), AFFINE, kind.header_class(endianness=order), dtype="i2")
    for content in (*before, table.encode()):
        image.header.extensions.append(nib.nifti1.Nifti1Extension(0, content))
    path.parent.mkdir(exist_ok=True)
    nib.save(image, path)
    return path


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.nii.gz", {}),
        ("a.nii", {"kind": nib.Nifti2Image, "order": ">"}),
        ("a.hdr", {"kind": nib.Nifti1Pair}),
        ("a.nii", {"before": [b"another program's" * 5000]}),
    ],
)
def test_a_label_table_names_the_values(tmp_path, name, options):
    names = {0: "???", 5: "rv", 7: "Wände", 300: "lv", 8: "absent"}
    path = with_table(tmp_path / name, 300 * LV + 7 * MYO + 5 * RV, names, **options)
    assert read_volume(path).classes == {"rv": 5, "Wände": 7, "absent": 8, "lv": 300}
    label = read_label(path, like=IMAGE, values={"lv": 1, "wände": 2, "rv": 3})
    np.testing.assert_array_equal(label.array, TRUTH)
    with pytest.warns(MedisentWarning, match=r"background: Wände, rv\.$"):
        np.testing.assert_array_equal(read_label(path, like=IMAGE, values={"lv": 1}).array, LV)


@pytest.mark.parametrize("classes", ["", "lv=1 myo=2 rv=3"])
def test_masks_with_another_table_are_scored_by_name(tmp_path, classes):
    files.nifti(tmp_path / "p.nii", SCAN)
    with_table(tmp_path / "gt.nii", TRUTH, {1: "lv", 2: "myo", 3: "rv"})
    with_table(tmp_path / "masks/p.nii", 2 * LV + 3 * MYO, {1: "rv", 2: "lv", 3: "myo"})
    (tmp_path / "m.csv").write_text(f"subject,image,label,classes\np,p.nii,gt.nii,{classes}")
    scores = medisent.evaluate(tmp_path / "m.csv", masks=tmp_path / "masks").scores
    assert dict(zip(scores["class"], scores["dice"], strict=True)) == {"lv": 1, "myo": 1, "rv": 0}


def test_a_value_that_the_table_lacks_is_never_taken_for_another_class(tmp_path):
    path = with_table(tmp_path / "a.nii", 5 * LV + RV, {5: "lv"})
    np.testing.assert_array_equal(read_label(path, like=IMAGE, values={"lv": 2}).array, 2 * LV + RV)
    with pytest.raises(MedisentError, match=r"value 1, .* taken for 'lv'"):
        read_label(path, like=IMAGE, values={"lv": 1})


def test_a_damaged_table_is_refused(tmp_path):
    with pytest.raises(MedisentError, match=r"label table .* damaged"):
        read_label(with_table(tmp_path / "a.nii", TRUTH, {"one": "lv"}), like=IMAGE)


@pytest.mark.parametrize("name", ["preview_total.png", "overview.jpg"])
def test_a_rendering_beside_the_masks_is_no_structure(tmp_path, caplog, name):
    for structure, mask in HEART.items():
        files.nifti(tmp_path / f"{structure}.nii.gz", mask)
    Image.new("RGB", (64, 48), "red").save(tmp_path / name)
    (tmp_path / "statistics.json").write_text("{}")
    with caplog.at_level(logging.INFO, "medisent"):
        label = read_label(tmp_path, like=IMAGE)
    assert label.classes == {"lv": 1, "myo": 2, "rv": 3}
    np.testing.assert_array_equal(label.array, TRUTH)
    assert name in caplog.text


def test_a_picture_of_the_masks_size_is_a_structure(tmp_path):
    Image.fromarray(SCAN[..., 4].T.astype(np.uint8)).save(tmp_path / "image.png")
    image = read_volume(tmp_path / "image.png")
    files.nifti(tmp_path / "masks/lv.nii", LV[..., 4:5], image.affine)
    Image.fromarray(RV[..., 4].T).save(tmp_path / "masks/rv.png")
    label = read_label(tmp_path / "masks", like=image)
    np.testing.assert_array_equal(label.array, (LV + 2 * RV)[..., 4:5])
