import json

import pytest

from medisent.data.manifests.datalist import datalist_rows
from medisent.data.manifests.manifest import read_manifest


def rows_of(folder, **content):
    (folder / "list.json").write_text(json.dumps(content))
    return read_manifest(folder / "list.json")


@pytest.mark.parametrize(
    "layouts",
    [
        ["case{n}/ct.nii.gz"],
        ["./all/case{n}/images/arterial_3mm.nii.gz"],
        ["C:\\\\study\\\\case{n}\\\\CT"],
        ["site{site}/case{within}/imaging.nii.gz"],
        ["case{n}/arterial.nii", "case{n}/venous.nii"],
        ["case{n}/visit1/t1.nii", "case{n}/visit2/t1.nii"],
        ["baseline/case{n}/ct.nii", "followup/case{n}/ct.nii"],
        ["arterial/p{n}.nii", "venous/p{n}.nii"],
        ["data/p{n}.nii"],
        ["tumours/T{n}.nii"],
    ],
)
def test_six_people_are_six_subjects_and_each_keeps_all_their_scans(tmp_path, layouts):
    people = [n for n in range(6) for _ in layouts]
    images = [path.format(n=n, site=n // 3, within=n % 3) for n in range(6) for path in layouts]
    subjects = [row.person for row in rows_of(tmp_path, training=images)]
    assert len(set(subjects)) == len(set(zip(people, subjects, strict=True))) == 6


def test_files_of_one_name_may_be_in_different_splits(tmp_path):
    training, validation = [{"image": "a/ct.nii"}, {"image": "b/ct.nii"}], [{"image": "c/ct.nii"}]
    rows = rows_of(tmp_path, training=training, validation=validation)
    assert [(row.subject, row.split) for row in rows] == [("a", ""), ("b", ""), ("c", "val")]
    assert datalist_rows(validation, "val", ["liver"], [], "data")[0]["subject"] == "c"


def test_labels_that_differ_in_a_sign_are_two_classes(tmp_path):
    labels = {"0": "background", "1": "node+", "2": "node-", "3": "GTV+margin"}
    (row,) = rows_of(tmp_path, labels=labels, training=["p1.nii"])
    assert row.classes == {"node_plus": (1,), "node_minus": (2,), "gtv_margin": (3,)}
