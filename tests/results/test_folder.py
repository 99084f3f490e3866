"""Cases, their names, their corrections and their failures."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import medisent
from medisent import read_volume
from medisent.apps.segmentation.writer import MaskWriter
from medisent.data.manifests.manifest import read_manifest
from tests.dicom_files import export, images
from tests.helpers import TINY, blob, oblique, read_rows, save, write_rows
from tests.results.edits import edit_mask, erase, rewrite_table

AFFINE = oblique((1.5, 1.5, 6.0), 40)


def scan_at(path, seed):
    return save(path, blob(seed)[0], AFFINE)


def cases(folder):
    return list(dict.fromkeys(row["case"] for row in read_rows(folder / "volumes.csv")))


def voxels(folder, case):
    return [row["voxels"] for row in read_rows(folder / "volumes.csv") if row["case"] == case]


def counts(mask):
    return [str(np.count_nonzero(mask == value)) for value in (1, 2)]


@pytest.mark.parametrize("first", ["cohort", "cohort/P1/cine"])
def test_a_case_is_named_after_its_person_and_stays_one_case_as_the_cohort_grows(
    segment, tmp_path, first
):
    export(tmp_path / "cohort/P1/cine", images(blob(1)[0], AFFINE, PatientID="1"))
    assert segment(tmp_path / first)[0] == 0
    export(tmp_path / "cohort/P2/cine", images(blob(2)[0], AFFINE, PatientID="2"))
    scan_at(tmp_path / "cohort/P3/anat/t1.nii", 3)
    assert segment(tmp_path / "cohort")[0] == 0
    assert cases(tmp_path / "out") == ["P1_cine", "P3_t1", "P2_cine"]


def test_a_newcomer_gets_a_longer_name_and_is_scored_against_its_own_mask(segment, tmp_path):
    rows = []
    for seed, person in enumerate("ab"):
        segment(scan_at(tmp_path / person / "cine.nii", seed))
        label = save(tmp_path / person / "gt.nii", blob(seed)[1], AFFINE)
        rows.append(
            {
                "subject": person,
                "image": label.with_name("cine.nii"),
                "label": label,
                "classes": "myo=1 lv=2",
            }
        )
    out = tmp_path / "out"
    assert cases(out) == ["cine", "b_cine"]
    edit_mask(out / "b_cine.nii.gz", lambda array: np.copyto(array, blob(1)[1]), out / "b_cine.nii")
    scores = medisent.evaluate(write_rows(tmp_path / "m.csv", rows[1:]), masks=out).scores
    assert scores["dice"].tolist() == [1, 1]


def test_the_same_scan_in_another_format_is_the_same_case(segment, tmp_path):
    export(tmp_path / "P1", images(blob(1)[0], AFFINE))
    code, said = segment(tmp_path / "P1", scan_at(tmp_path / "copy.nii", 1))
    assert (code, "both are the one case P1" in said, cases(tmp_path / "out")) == (0, True, ["P1"])


def test_two_edits_of_one_frame_are_refused_unless_one_builds_on_the_other(segment, cli, tmp_path):
    scan, out = scan_at(tmp_path / "a.nii", 1), tmp_path / "out"
    segment(scan)
    erase(out / "a.nii.gz", 0)
    segment(scan, "--seg-nrrd")
    both = erase(out / "a.seg.nrrd", 1)
    assert (cli("measure", out)[0], voxels(out, "a")) == (0, counts(both))
    erase(out / "a.nii.gz", 2)
    code, said = cli("measure", out)
    assert (code, "both corrected, and differ" in said, voxels(out, "a")) == (2, True, ["", ""])
    (out / "a.nii.gz").rename(tmp_path / "outdated.nii.gz")
    assert (segment(scan)[0], voxels(out, "a")) == (0, counts(both))


def test_a_corrected_png_counts_and_stays(segment, cli, tmp_path):
    Image.fromarray((blob(1)[0][..., 0] // 2).astype(np.uint8)).save(photo := tmp_path / "a.png")
    segment(photo)
    with Image.open(path := tmp_path / "out/a.seg.png") as picture:
        picture.paste(1, (0, 0, 9, 9))
        picture.save(path)
        edited = np.asarray(picture)
    assert segment(photo, "--overwrite")[0] == 0
    assert voxels(tmp_path / "out", "a") == counts(edited)
    assert read_rows(tmp_path / "out/volumes.csv")[0]["volume_ml"] == ""


def test_a_scan_in_the_output_folder_is_no_correction_of_its_mask(segment, cli, tmp_path):
    assert segment(scan_at(tmp_path / "out/a.nii", 1))[0] == 0
    assert read_rows(tmp_path / "out/volumes.csv")[0]["corrected"] == "no"


def test_a_broken_exam_is_one_failure_until_it_succeeds(segment, cli, tmp_path):
    exam, index = tmp_path / "cohort/P1", tmp_path / "out/index.html"
    for series in (1, 2, 3):
        for file in export(exam / f"{series}001", images(blob(1)[0], AFFINE)).iterdir():
            file.write_bytes(file.read_bytes()[:200])
    assert segment(exam.parent)[0] == 2
    segment(scan_at(tmp_path / "b.nii", 2), tmp_path / "mistyped.nii")
    cli("measure", tmp_path / "out")
    assert ("<b>1</b>failed" in index.read_text(), "P1 failed: " in index.read_text()) == (
        True,
        True,
    )
    shutil.rmtree(exam)
    assert segment(export(exam / "cine", images(blob(1)[0], AFFINE)))[0] == 0
    assert "<b>0</b>failed" in index.read_text()


def test_other_programs_masks_of_one_name_keep_their_own_rows_and_notes(segment, cli, tmp_path):
    segment(scan_at(tmp_path / "seg.nii", 5))
    edited, out = erase(tmp_path / "out/seg.nii.gz"), tmp_path / "out"
    for seed, person in enumerate("ab"):
        mask = save(tmp_path / person / "seg.nii.gz", blob(seed, radius=3 + seed)[1] * 200, AFFINE)
        assert cli("measure", mask, "-o", out, "--classes", "rim=200 core=144")[0] == 0
        rewrite_table(
            out / "volumes.csv",
            lambda rows: [
                {"Note": r["case"]} | r | {"Note": r.get("Note") or r["case"]} for r in rows
            ],
        )
    segment(tmp_path / "seg.nii", "--overwrite")
    assert all(row["Note"] == row["case"] for row in read_rows(out / "volumes.csv"))
    found = {case: voxels(out, case) for case in cases(out)}
    assert found == {
        "seg": counts(edited),
        "a_seg": counts(blob(0, radius=3)[1]),
        "b_seg": counts(blob(1, radius=4)[1]),
    }
    assert "looks like a scan" in cli("measure", tmp_path / "seg.nii", "-o", out)[1]


def test_measuring_into_another_folder_takes_the_corrections_and_changes_nothing_here(
    segment, cli, tmp_path
):
    segment(scan_at(tmp_path / "a.nii", 1), "--seg-nrrd")
    edited = erase(tmp_path / "out/a.seg.nrrd")
    before = {path: path.read_bytes() for path in (tmp_path / "out").rglob("*.*")}
    for _ in range(2):
        assert cli("measure", tmp_path / "out", "-o", tmp_path / "m")[0] == 0
    assert voxels(tmp_path / "m", "a") == counts(edited)
    assert before == {path: path.read_bytes() for path in (tmp_path / "out").rglob("*.*")}


def test_a_users_cells_outlive_the_table_and_a_manifests_own_measure_stays(segment, cli, tmp_path):
    row = {
        "subject": "007",
        "image": scan_at(tmp_path / "a.nii", 1),
        "volume_ml": "-1.5",
        "site": "3-4",
    }
    segment(manifest := write_rows(tmp_path / "m.csv", [row]))
    table = tmp_path / "out/volumes.csv"
    rewrite_table(
        table,
        lambda rows: [r | {"QC": r["class"], "site": "03. Apr"} for r in rows],
        like_excel=True,
    )
    segment(manifest)
    rewrite_table(
        table, lambda rows: [{k.replace("QC", "Checked"): v for k, v in r.items()} for r in rows]
    )
    cli("measure", table.parent)
    table.unlink()
    cli("measure", table.parent)
    found = read_rows(table)[1]
    keys = "subject", "manifest_volume_ml", "site", "Checked", "QC"
    assert list(map(found.get, keys)) == ["007", "-1.5", "3-4", "lv", None]


def test_batches_that_run_at_once_all_keep_their_cases(run, tmp_path):
    model = medisent.load(run, overrides={"model.cardiac": False})
    scans = [scan_at(tmp_path / f"{seed}/a.nii", seed) for seed in range(6)]
    with ThreadPoolExecutor(6) as pool:
        writers = [
            MaskWriter(model, model.find([s]), tmp_path / "out", overwrite=False) for s in scans
        ]
        assert not any(pool.map(MaskWriter.run, writers))
    copies = {read_volume(path).array.sum() for path in (tmp_path / "out/images").iterdir()}
    assert (len(cases(tmp_path / "out")), copies) == (6, {blob(n)[0].sum() for n in range(6)})


def test_corrections_become_labels_and_test_subjects_stay_out_of_training(
    segment, cli, run, tmp_path
):
    cine = np.stack([blob(3, radius=radius)[0] for radius in (6, 5, 4)], -1)
    rows = [
        {"subject": "a", "image": scan_at(tmp_path / "a.nii", 1)},
        {"subject": "b", "image": scan_at(tmp_path / "b.nii", 2)},
        {"subject": "c", "image": export(tmp_path / "c", images(cine, AFFINE))},
        {"subject": "d", "image": scan_at(tmp_path / "d.nii", 4), "split": "test"},
    ]
    out, manifest = tmp_path / "out", tmp_path / "scans.csv"
    segment(write_rows(tmp_path / "m.csv", rows), "--split", "all", "--seg-nrrd")
    for name in ("a.nii.gz", "c.frame02.seg.nrrd", "d.nii.gz"):
        erase(out / name)
    rewrite_table(out / "volumes.csv", lambda rows: [r | {"Labels": "fine"} for r in rows])
    (tmp_path / "a.nii").unlink()
    code, said = cli("manifest", "results", out, "-o", manifest)
    assert (code, "1 of the corrected subjects are in the test split" in said) == (0, True)
    found = [
        (r.image.name, r.label and r.label.name, r.frame, r.split) for r in read_manifest(manifest)
    ]
    assert found == [
        ("a_image.nii.gz", "a.nii.gz", None, "train"),
        ("b.nii", None, None, ""),
        ("c", "c.frame02.seg.nrrd", 2, "train"),
        ("d.nii", "d.nii.gz", None, "test"),
    ]
    assert cli("check", manifest)[0] == 0
    medisent.train(
        run, manifest, tmp_path / "tuned", overrides={"training.steps": TINY["training.steps"]}
    )


def test_a_manifests_headings_stay_as_typed_and_no_calibration_is_said(segment, tmp_path):
    row = {"Subject": "a", "Image": scan_at(tmp_path / "a.nii", 1), "HbA1c (%)": "6.1"}
    segment(write_rows(tmp_path / "m.csv", [row]))
    found = read_rows(tmp_path / "out/volumes.csv")[0]
    assert (found["subject"], found["HbA1c (%)"], found["calibrated"]) == ("a", "6.1", "no")
    assert "no calibration" in (tmp_path / "out/a.html").read_text()
    assert "not calibrated" in (tmp_path / "out/index.html").read_text()
