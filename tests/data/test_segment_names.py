import numpy as np
import pytest

import medisent
from medisent import MedisentError, MedisentWarning
from medisent.data.cache import cache_rows
from medisent.data.loading import RowReader
from medisent.data.manifests.checks import check_manifest
from medisent.data.manifests.classes import IGNORED, to_indices
from medisent.data.manifests.manifest import read_manifest
from medisent.data.planning.plan import make_plan
from medisent.data.settings import DataSettings
from medisent.data.sparse import gaps_of
from medisent.studies.folds import write_rows
from tests import label_files as files
from tests.label_files import CONTOURS, HEART, LV, MYO, RV, SCAN, TRUTH, box

LONG = {"Left ventricle": LV, "Wall": MYO, "RV": RV}


def manifest(folder, labels, classes=""):
    lines = ["subject,case,image,label,classes"]
    for number, label in enumerate(labels):
        files.nifti(folder / f"scan{number}.nii", SCAN + number)
        lines.append(f"p{number},p{number},scan{number}.nii,{label.name},{classes}")
    (folder / "scans.csv").write_text("\n".join(lines))
    return folder / "scans.csv"


def labels_of(path, names=("lv", "myo", "rv")):
    rows = read_manifest(path)
    return [to_indices(RowReader().label(row).array, row.classes, names) for row in rows]


@pytest.mark.parametrize(
    ("segments", "classes"),
    [
        (HEART, ""),
        (HEART, "lv=1 myo=2 rv=3"),
        (HEART, "rv myo lv"),
        (LONG, "lv=1 myo=2 rv=3"),
        (LONG, "lv=left_ventricle myo=wall rv=rv"),
    ],
)
def test_redrawn_and_absent_segments_keep_their_class_also_in_a_fold(tmp_path, segments, classes):
    labels = [
        files.seg_nrrd(tmp_path / "a.seg.nrrd", segments),
        files.seg_nrrd(tmp_path / "b.seg.nrrd", segments, values=[4, 1, 2]),
        files.dicom_seg(tmp_path / "c.dcm", dict(list(segments.items())[1:])),
    ]
    path, expected = manifest(tmp_path, labels, classes), [TRUTH, TRUTH, TRUTH * ~LV]
    np.testing.assert_array_equal(labels_of(path), expected)
    assert not check_manifest(path).problems
    write_rows(tmp_path / "fold.csv", read_manifest(path)[1:])
    np.testing.assert_array_equal(labels_of(tmp_path / "fold.csv"), expected[1:])
    assert "lv" in read_manifest(tmp_path / "fold.csv")[1].classes  # absent, and not unlabelled


@pytest.mark.parametrize(
    ("labels", "classes", "words"),
    [
        ([{"Lung L": LV, "Lung R": RV}], "right_lung=1 left_lung=2", "contradicts"),
        ([{"Pool": LV, "Wall": MYO}, {"Wall": MYO}], "lv=1 myo=2", "'Wall' would be myo in"),
        ([{"lv": LV, "wal": MYO}], "lv myo", "do not say what 'wal' is"),
        ([{"tumour": LV, "Tumor 2": RV}], "tumour=1", "do not say what 'tumor_2' is"),
    ],
)
def test_classes_that_contradict_the_names_are_refused(tmp_path, labels, classes, words):
    paths = [files.seg_nrrd(tmp_path / f"{n}.seg.nrrd", label) for n, label in enumerate(labels)]
    assert words in "".join(check_manifest(manifest(tmp_path, paths, classes)).problems)
    assert not check_manifest(manifest(tmp_path, paths)).problems  # as the message advises


def test_an_editors_own_names_count_by_value_and_plain_maps_need_values(tmp_path):
    unnamed = files.seg_nrrd(tmp_path / "a.seg.nrrd", {"Segment_1": LV, "Segment_2": MYO})
    assert not read_manifest(manifest(tmp_path, [unnamed]))[0].classes
    np.testing.assert_array_equal(
        labels_of(manifest(tmp_path, [unnamed], "myo=2 lv=1")), [TRUTH * ~RV]
    )
    plain = files.nifti(tmp_path / "b.nii", TRUTH)
    named = files.rtstruct(tmp_path / "c.dcm", CONTOURS)
    for labels, classes in (([plain], "lv myo rv"), ([plain, named], "")):
        with pytest.raises(MedisentError, match="names no segments"):
            labels_of(manifest(tmp_path, labels, classes))


def test_a_plans_other_structures_are_left_out_and_its_undrawn_ones_unlabelled(tmp_path):
    body = {"BODY": files.rectangles((0, 15), (0, 18))}
    paths = [
        files.rtstruct(tmp_path / "a.dcm", CONTOURS | body),
        files.rtstruct(tmp_path / "b.dcm", {"lv": CONTOURS["lv"], "rv": []} | body),
    ]
    with pytest.warns(MedisentWarning, match="background: BODY"):
        found = labels_of(manifest(tmp_path, paths, "lv=1 myo=2 rv=3"))
    np.testing.assert_array_equal(found, [TRUTH, LV])
    assert set(read_manifest(manifest(tmp_path, paths))[1].classes) == {"lv", "body"}


def test_training_never_asks_a_test_label_for_its_names(tmp_path):
    paths = [files.seg_nrrd(tmp_path / f"{name}.seg.nrrd", {name: LV}) for name in ("lv", "secret")]
    header, first, second = manifest(tmp_path, paths).read_text().splitlines()
    (tmp_path / "scans.csv").write_text(f"{header},split\n{first},train\n{second},test")
    assert list(read_manifest(tmp_path / "scans.csv", for_training=True)[0].classes) == ["lv"]


def test_masks_are_scored_by_their_names_and_a_missing_segment_scores_zero(tmp_path):
    paths = [files.seg_nrrd(tmp_path / f"{n}.seg.nrrd", HEART) for n in "ab"]
    files.seg_nrrd(tmp_path / "masks/p0.seg.nrrd", HEART, values=[3, 1, 2])
    files.dicom_seg(tmp_path / "masks/p1.dcm", {"myo": MYO, "rv": RV})
    scores = medisent.evaluate(manifest(tmp_path, paths), masks=tmp_path / "masks").scores
    assert scores["dice"].tolist() == [1, 1, 1, 0, 1, 1]
    for case in ("p0", "p1"):
        files.nifti(tmp_path / f"plain/{case}.nii", TRUTH)
    with pytest.raises(MedisentError, match="--classes"):
        medisent.evaluate(tmp_path / "scans.csv", masks=tmp_path / "plain")


@pytest.mark.parametrize(("axis", "step"), [(2, 2), (2, 3), (1, 2)])
def test_skipped_slices_teach_nothing_and_are_not_scored(tmp_path, axis, step):
    drawn = np.indices(TRUTH.shape)[axis] % step == 1
    path = manifest(tmp_path, [files.nifti(tmp_path / "a.nii", TRUTH * drawn)], "lv=1 myo=2 rv=3")
    files.nifti(tmp_path / "masks/p0.nii", TRUTH)
    with pytest.warns(MedisentWarning, match="every few slices"):
        scores = medisent.evaluate(path, masks=tmp_path / "masks").scores
    assert scores["dice"].tolist() == [1, 1, 1]
    assert scores["hd95_mm"].isna().all()
    assert "unlabelled" in check_manifest(path).notes[0]
    with pytest.warns(MedisentWarning, match="every few slices"):
        plan = make_plan(
            read_manifest(path), DataSettings(spacing_mm=[1.5, 1.25]), spatial_dims=2, seed=0
        )
    cached = cache_rows(plan.training, plan, tmp_path)[0].label()[::-1, ::-1]
    np.testing.assert_array_equal(cached[drawn], TRUTH[drawn])
    assert (cached[~drawn & (TRUTH > 0)] == IGNORED).all()


def test_scattered_lesions_and_a_structure_in_two_parts_are_not_sparse():
    scattered = (
        box((0, 5), (0, 5), (1, 2)) | box((9, 14), (9, 14), (4, 5)) | box((0, 5), (9, 14), (7, 8))
    )
    parts = box((2, 9), (2, 9), (0, 3)) | box((2, 9), (2, 9), (6, 9))
    for label in (scattered, parts):
        assert not list(gaps_of(label.astype(np.int16)))


@pytest.mark.parametrize(
    ("first", "second", "keys", "classes"),
    [
        ("node+", "node-", "node_plus node_minus", ""),
        ("node+", "node-", "node_plus node_minus", "{0}=1 {1}=2"),
        ("node (+)", "node", "node_plus node", "{0} {1}"),
        ("CD4+ cells", "CD4- cells", "cd4_plus_cells cd4_minus_cells", "{0} {1}"),
        ("ER+/PR-", "ER-/PR+", "er_plus_pr_minus er_minus_pr_plus", "{0}=1 {1}=2"),
        ("PTV+5mm", "PTV-5mm", "ptv_plus_5mm ptv_5mm", ""),
        ("node <5", "node >5", "node_under_5 node_over_5", ""),
    ],
)
def test_names_that_differ_in_a_sign_stay_apart(tmp_path, first, second, keys, classes):
    labels = [
        files.seg_nrrd(tmp_path / "a.seg.nrrd", {first: LV, second: RV}),
        files.seg_nrrd(tmp_path / "b.seg.nrrd", {second: RV}),
    ]
    path = manifest(tmp_path, labels, classes.format(*keys.split()))
    np.testing.assert_array_equal(labels_of(path, keys.split()), [LV + 2 * RV, 2 * RV])


def test_classes_may_leave_out_a_sign_only_if_no_other_name_is_alike(tmp_path):
    labels = [files.seg_nrrd(tmp_path / f"{n}.seg.nrrd", {f"node{n}": LV}) for n in "+-"]
    np.testing.assert_array_equal(labels_of(manifest(tmp_path, labels[:1], "node"), ["node"]), [LV])
    with pytest.raises(MedisentError, match="do not say what 'node_plus' is"):
        labels_of(manifest(tmp_path, labels, "node"), ["node"])
