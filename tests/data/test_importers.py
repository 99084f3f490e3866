"""Each importer on a generated folder in its official layout."""

import json

import numpy as np
import openpyxl
import pytest
from PIL import Image

from medisent.data.manifests.manifest import read_manifest
from tests import label_files as files
from tests.dicom_files import export, images
from tests.helpers import blob, oblique, save
from tests.label_files import SCAN, TRUTH


@pytest.fixture
def imported(tmp_path, cli):
    """Imports `tmp_path/set`, and checks every file of the result."""

    def call(dataset, *options):
        code, text = cli("manifest", dataset, tmp_path / "set", "-o", tmp_path / "m.csv", *options)
        assert code == 0, text
        code, text = cli("check", tmp_path / "m.csv")
        assert code == 0, text
        return read_manifest(tmp_path / "m.csv")

    return call


@pytest.fixture
def scan(tmp_path):
    seeds = iter(range(1000))

    def write(image, label=None, values=(0, 1, 2)):
        voxels, classes = blob(next(seeds))
        save(tmp_path / "set" / image, voxels)
        if label:
            save(tmp_path / "set" / label, np.array(values, np.int16)[classes])

    return write


def test_acdc(tmp_path, scan, imported):
    for stem in ("training/patient001/patient001", "testing/patient101/patient101"):
        for frame in ("01", "12"):
            scan(f"{stem}_frame{frame}.nii.gz", f"{stem}_frame{frame}_gt.nii.gz")
        scan(f"{stem}_4d.nii.gz")
        (tmp_path / "set" / stem).with_name("Info.cfg").write_text("ED: 1\r\nES: 12\r\nGroup: DCM")
    rows = imported("acdc")
    assert [(r.case, r.phase, r.split) for r in rows] == [
        ("patient101_frame01", "ED", "test"), ("patient101_frame12", "ES", "test"),
        ("patient001_frame01", "ED", ""), ("patient001_frame12", "ES", ""),
    ]  # fmt: skip
    assert (rows[0].classes["rv"], rows[0].attributes["group"]) == ((1,), "DCM")


@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_mnms(tmp_path, imported, suffix):
    root, table = (
        tmp_path / "set/OpenDataset",
        [["", "External code", "Vendor", "Centre", "ED", "ES"]],
    )
    folders = ("Training/Labeled", "Training/Unlabeled", "Validation", "Testing")
    for n, (folder, vendor) in enumerate(zip(folders, "ACBD", strict=True)):
        cine, label = (
            np.stack(a, -1) for a in zip(*(blob(3 * n + t) for t in range(3)), strict=True)
        )
        save(root / f"{folder}/X{n}/X{n}_sa.nii.gz", cine)
        save(
            root / f"{folder}/X{n}/X{n}_sa_gt.nii.gz", label * np.uint8([1, 0, 1]) * (vendor != "C")
        )
        table.append([n, f"X{n}", vendor, n + 1, 2, 0])
    path = root / f"211230_M&Ms_Dataset_information_diagnosis_opendataset.{suffix}"
    if suffix == "csv":
        path.write_text("\n".join(",".join(map(str, row)) for row in table))
    else:
        book = openpyxl.Workbook()
        for row in table:
            book.active.append(row)
        book.save(path)
    rows = imported("mnms")
    assert [(r.phase, r.frame) for r in rows] == [("ED", 2), ("ES", 0)] * 4
    assert [(r.domain, r.attributes["centre"], r.split, bool(r.label)) for r in rows[::2]] == [
        ("A", "1", "train", True), ("C", "2", "train", False),
        ("B", "3", "val", True), ("D", "4", "test", True),
    ]  # fmt: skip
    assert rows[0].classes == {"lv": (1,), "myo": (2,), "rv": (3,)}
    assert rows[-1].attributes["vendor"] == "Canon"


def test_mnms2(tmp_path, scan, imported):
    for code in ("001", "161", "201"):
        for name in ("SA_ED", "SA_ES", "LA_ED"):
            scan(*(f"MnM2/dataset/{code}/{code}_{name}{end}.nii.gz" for end in ("", "_gt")))
    (tmp_path / "set/MnM2/dataset_information.csv").write_text(
        "SUBJECT_CODE,DISEASE,VENDOR,SCANNER,FIELD\n1,NOR,GE,S,1.5\n161,LV,GE,S,3\n201.0,RV,P,S,3\n,,,,"
    )
    assert [(r.case, r.domain, r.split) for r in imported("mnms2")][1::2] == [
        ("001_SA_ES", "GE", "train"), ("161_SA_ES", "GE", "val"), ("201_SA_ES", "P", "test"),
    ]  # fmt: skip


def test_mscmrseg(scan, imported):
    scan("images/patient1_C0.nii.gz", "c0gt/patient1_C0_manual.nii.gz", (0, 200, 500))
    scan("images/patient1_LGE.nii.gz")
    scan("images/patient11_LGE.nii.gz", "lgegt/patient11_LGE_manual.nii.gz", (0, 200, 500))
    assert {(r.subject, r.modality, bool(r.label)) for r in imported("mscmrseg")} == {
        ("patient1", "cine", True), ("patient1", "lge", False), ("patient11", "lge", True),
    }  # fmt: skip


@pytest.mark.parametrize(
    ("stem", "names", "enhancing"),
    [("BraTS2021_00000_", "t1 t1ce t2 flair", 4), ("BraTS-GLI-00000-000-", "t1n t1c t2w t2f", 3)],
)
def test_brats(scan, imported, stem, names, enhancing):
    for name in names.split():
        scan(f"p/{stem}{name}.nii.gz", f"p/{stem}seg.nii.gz", (0, 2, enhancing))
    rows = imported("brats")
    assert {row.modality for row in rows} == {"t1", "t1ce", "t2", "flair"}
    assert {row.classes["enhancing"] for row in rows} == {(enhancing,)}


def test_brats_visits_children_and_case_355(scan, imported):
    for stem in ("BraTS-GLI-00001-000", "BraTS-GLI-00001-001", "BraTS-PED-00001-000"):
        scan(f"{stem}/{stem}-t1n.nii.gz", f"{stem}/{stem}-seg.nii.gz")
    scan("355/BraTS20_Training_355_t1.nii", "355/W39_1998.09.19_Segm.nii")
    first, second, child, stray = imported("brats")
    assert (first.person, first.phase, second.phase) == (second.person, "000", "001")
    assert child.classes_cell == "enhancing=1 non_enhancing=2 cyst=3 oedema=4"
    assert stray.label.name == "W39_1998.09.19_Segm.nii"


def test_nnunet_with_colour_pictures_and_regions(tmp_path, imported):
    for name, picture in (("imagesTr/a_0000", SCAN[..., :3]), ("labelsTr/a", TRUTH[..., 4])):
        (path := tmp_path / f"set/{name}.png").parent.mkdir(parents=True)
        Image.fromarray(picture.astype(np.uint8)).save(path)
    regions = {"background": 0, "heart": [1, 2, 3], "left": [1, 2], "lv": 1}
    content = {"channel_names": dict(enumerate("RGB")), "labels": regions}
    (tmp_path / "set/dataset.json").write_text(json.dumps(content))
    assert list(read_manifest(tmp_path / "set")[0].regions) == ["heart", "left"]
    rows = imported("nnunet", "--classes", "lv=1 myo=2 rv=3")
    assert [(row.modality, row.series) for row in rows] == [("r", "1"), ("g", "2"), ("b", "3")]


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("p/scan.nii", "p/Segmentation.seg.nrrd"),
        ("p/scan.nii", "p/Heart by AB.seg.nrrd"),
        ("p.nii", "p.seg.nrrd"),
        ("p.nii", "labels/final/p.nii"),
        ("p/imaging.nii", "p/segmentation.nii"),
        ("p/ct.nii", "p/segmentations"),
        ("images/p.nii", "labels/p"),
        ("p", "p/RS.1.2.dcm"),
    ],
)
def test_folders_as_editors_leave_them(tmp_path, imported, image, label):
    image, label = tmp_path / "set" / image, tmp_path / "set" / label
    (files.nifti if image.suffix else files.dicom_scan)(image, SCAN)
    files.nifti(tmp_path / "set/labels/original/p.nii", TRUTH)
    if label.suffix == ".nii":
        files.nifti(label, TRUTH)
    elif label.suffix == ".nrrd":
        files.seg_nrrd(label, files.HEART)
    elif label.suffix == ".dcm":
        files.rtstruct(label, files.CONTOURS)
    else:
        for name, mask in files.HEART.items():
            files.nifti(label / f"{name}.nii.gz", mask)
    assert [(row.image, row.label) for row in imported("folders")] == [(image, label)]


def test_decathlon(tmp_path, scan, imported):
    scan("Task/imagesTr/a.nii.gz", "Task/labelsTr/a.nii.gz")
    scan("Task/imagesTs/b.nii.gz")
    content = {
        "modality": {"0": "CT"},
        "labels": {"0": "background", "1": "liver", "2": "cancer"},
        "training": [{"image": "./imagesTr/a.nii.gz", "label": "./labelsTr/a.nii.gz"}],
        "test": ["./imagesTs/b.nii.gz"],
    }
    (tmp_path / "set/Task/dataset.json").write_text(json.dumps(content))
    first, second = imported("decathlon")
    assert (first.modality, list(first.classes), second.split) == (
        "ct",
        ["liver", "cancer"],
        "test",
    )


def test_nnunet(tmp_path, scan, imported):
    scan("imagesTr/case_1_0000.nii.gz", "labelsTr/case_1.nii.gz")
    scan("imagesTr/case_1_0001.nii.gz")
    scan("imagesTs/case_2_0000.nii.gz")
    content = {
        "channel_names": {"0": "T2", "1": "ADC"},
        "labels": {"background": 0, "PZ": 1, "TZ": 2},
    }
    (tmp_path / "set/dataset.json").write_text(json.dumps(content))
    assert [(r.subject, r.modality, bool(r.label), r.split) for r in imported("nnunet")] == [
        ("case_1", "t2", True, ""), ("case_1", "adc", True, ""), ("case_2", "t2", False, "test"),
    ]  # fmt: skip


def test_plain_folders(tmp_path, scan, imported):
    scan("images/a.nii.gz", "labels/a.nii")
    scan("images/b.nii.gz")
    scan("c.nii.gz", "c_gt.nii.gz")
    image, label = blob(99)
    export(tmp_path / "set/images/d/series", images(image, oblique()))
    save(tmp_path / "set/labels/d.nii.gz", label)
    rows = imported("folders", "--classes", "myo=1 lv=2", "--domain", "here")
    assert {(r.subject, len(r.classes), r.domain) for r in rows} == {
        ("a", 2, "here"), ("b", 0, "here"), ("c", 2, "here"), ("d", 2, "here"),
    }  # fmt: skip


def test_plain_folders_keep_one_persons_scans_together(scan, imported):
    for name in ("p1_ED", "p1_ES", "p2_frame01", "p2_frame12", "p3"):
        scan(f"images/{name}.nii.gz", f"labels/{name}.nii.gz")
    assert [(r.subject, r.phase) for r in imported("folders")] == [
        ("p1", "ED"), ("p1", "ES"), ("p2", ""), ("p2", ""), ("p3", ""),
    ]  # fmt: skip


@pytest.mark.parametrize(
    "dataset", ["acdc", "mnms", "mnms2", "mscmrseg", "brats", "decathlon", "nnunet", "folders"]
)
def test_a_wrong_folder_is_refused_with_the_layout_that_is_needed(tmp_path, cli, dataset):
    code, text = cli("manifest", dataset, tmp_path, "-o", tmp_path / "m.csv")
    assert (code, ".nii.gz" in text or "imagesTr" in text) == (2, True)
    assert not (tmp_path / "m.csv").exists()
