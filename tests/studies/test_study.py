"""Whole studies, with a process for each run."""

import json
import shutil

import numpy as np
import pytest
import yaml
from filelock import FileLock

import medisent
from tests.helpers import TINY, blob, oblique, provenance, read_rows, save, write_blobs, write_rows

pytestmark = pytest.mark.usefixtures("studies_in_process")

RUN = "b/labelled1.0/seed0"


def write_study(folder, methods, **keys):
    (folder / "s.yaml").write_text(yaml.safe_dump({"methods": methods, **keys}, sort_keys=False))
    return folder / "s.yaml"


@pytest.fixture(scope="module")
def finished(tmp_path_factory, studies_in_process):
    """Domain `b` is held out. The other tool's masks are the labels, but lack one scan."""
    folder = tmp_path_factory.mktemp("study")
    manifest = write_blobs(folder / "data", ["train", "train", "train", "val", "val", "test"])
    for seed in (1, 3):
        save(
            folder / f"other/s{seed}.nii.gz", (3 - blob(seed)[1]) % 3, oblique((1.5, 1.5, 6), seed)
        )
    (folder / "other/dataset.json").write_text('{"labels": {"background": 0, "lv": 1, "myo": 2}}')
    methods = {
        "sdnet": {"data": {"fourier": 0.5, "resolution": 0.5}},
        "renormed": {"weights_of": "sdnet", "adapt_norm": True},
        "other": {"masks": "other"},
    }
    path = write_study(folder, methods, domains=["b"])
    return path, manifest, folder / "out", medisent.study(path, manifest, folder / "out", TINY)


def test_scores_are_those_of_evaluate_on_the_written_masks(finished):
    _, manifest, out, result = finished
    with pytest.warns(medisent.MedisentWarning, match="3 cases could not be scored"):
        expected = medisent.evaluate(manifest, masks=out / "masks/sdnet" / RUN, split="all").scores
    of_sdnet = result.scores[result.scores["method"] == "sdnet"]
    assert of_sdnet["case"].tolist() == ["s1", "s1", "s3", "s3", "s5", "s5"]
    np.testing.assert_allclose(of_sdnet[["dice", "hd95_mm"]], expected[["dice", "hd95_mm"]])
    assert list(read_rows(out / "scores.csv")[0]) == [
        *expected,
        "method",
        "labelled",
        "seed",
        "fold",
    ]


def test_a_study_holds_no_absolute_path(finished):
    out = finished[2]
    files = [path for path in out.rglob("*") if path.is_file()]
    assert {"result.json", "train.csv", "job.json"} <= {path.name for path in files}
    assert not [path for path in files if bytes(out.parent) in path.read_bytes()]


def test_a_scan_that_a_fold_trains_on_is_not_tested(finished, tmp_path):
    rows = read_rows(finished[1])
    rows[1] |= {key: rows[0][key] for key in ("image", "label")}
    path = write_study(
        tmp_path, {"other": {"masks": str(finished[0].parent / "other")}}, domains=["b"]
    )
    with pytest.warns(medisent.MedisentWarning, match="so it does not test"):
        result = medisent.study(path, write_rows(tmp_path / "m.csv", rows), tmp_path / "out")
    assert (set(result.scores["subject"]), len(result.failures)) == ({"s3"}, 1)


def test_another_tools_masks_join_by_class_name_and_a_missing_one_is_named(finished):
    *_, out, result = finished
    assert result.scores.query("method == 'other'")["dice"].tolist() == [1.0] * 4
    assert list(result.failures) == [f"other/{RUN}, s5"]
    assert "s5 was not scored" in (out / "report.html").read_text()


def test_the_report_marks_adaptation_and_has_its_tables(finished):
    *_, out, result = finished
    page = (out / "report.html").read_text()
    assert "renormed (adaptation)" in page
    assert (page.count("<img"), 'class="viewer"' in page) == (2, True)
    assert 0 < result.runs["content_solidity"][0] <= 1
    assert {path.suffix for path in (out / "tables").iterdir()} == {".csv", ".md", ".tex", ".txt"}


def test_the_held_out_domain_reaches_neither_training_validation_nor_normalisation(
    finished, tmp_path
):
    """With other voxels, spacing and labels in its place, the run is the same bit for bit."""
    path, manifest, out, _ = finished
    rows = read_rows(manifest)
    for row in rows[1::2]:
        image, label = blob(99, shape=(50, 40, 3), radius=8)
        for column, array in (("image", 9000 - 7 * image), ("label", (3 - label) % 3)):
            name = tmp_path / f"{row['subject']}{column}.nii"
            row[column] = save(name, array, oblique((0.7, 0.7, 3)))
    changed = write_rows(tmp_path / "m.csv", rows)
    medisent.study(path, changed, tmp_path / "out", TINY | {"methods": ["sdnet"]})
    runs = [study / "runs/sdnet" / RUN for study in (out, tmp_path / "out")]
    for key in ("weights_sha256", "validation", "data_sha256"):
        assert provenance(runs[0])[key] == provenance(runs[1])[key]
        assert provenance(runs[0])[key]
    assert len({(run / "configs/inference.json").read_text() for run in runs}) == 1


def test_a_moved_study_trains_nothing_again_and_refuses_other_settings(finished, tmp_path):
    path, manifest, out, before = finished
    moved = shutil.copytree(out, tmp_path / "moved")
    written = (moved / "jobs/sdnet" / RUN / "result.json").stat().st_mtime_ns
    for file in list((moved / "jobs/sdnet" / RUN).iterdir()):  # where earlier releases kept them
        file.rename(moved / "runs/sdnet" / RUN / file.name)
    again = medisent.study(path, manifest, moved, TINY | {"training.steps": "4"})
    assert again.scores.equals(before.scores)
    assert (moved / "jobs/sdnet" / RUN / "result.json").stat().st_mtime_ns == written
    with pytest.raises(medisent.MedisentError, match="other settings or scans"):
        medisent.study(path, manifest, moved, TINY | {"data.gin": 0.9})
    (moved / "runs/sdnet" / RUN / "models/model.pt").write_bytes(b"stale")
    changed = TINY | {"training.steps": 2, "methods": ["sdnet"]}
    redone = medisent.study(path, manifest, moved, changed, overwrite=True)
    assert redone.runs["steps"].tolist() == [2]
    with FileLock(moved / ".lock"), pytest.raises(medisent.MedisentError, match="Another study"):
        medisent.study(path, manifest, moved, TINY)


def test_mnms_from_its_official_layout(tmp_path, cli):
    root, table = tmp_path / "OpenDataset", ["External code,Vendor,Centre,ED,ES"]
    parts = {"Training/Labeled": "AABB", "Training/Unlabeled": "C", "Validation": "ABCD"}
    subjects = [
        (part, v) for part, vendors in (parts | {"Testing": "ABCD"}).items() for v in vendors
    ]
    for n, (part, vendor) in enumerate(subjects):
        frames = [blob(n, radius=radius) for radius in (6, 5, 4)]
        cine, label = (np.stack(part, -1) for part in zip(*frames, strict=True))
        label[:3, :6] = 3
        save(root / f"{part}/X{n}/X{n}_sa.nii.gz", cine)
        label *= np.uint8([1, 0, 1]) * ("Unl" not in part)
        save(root / f"{part}/X{n}/X{n}_sa_gt.nii.gz", label)
        table.append(f"X{n},{vendor},{ord(vendor) - 64},0,2")
    (root / "M&Ms Dataset Information.csv").write_text("\n".join(table))
    manifest, out = tmp_path / "mnms.csv", tmp_path / "out"
    assert cli("manifest", "mnms", root, "-o", manifest)[0] == 0
    assert "48 runs" in cli("study", "mnms", manifest, "-o", out, "--dry-run")[1]
    assert "4 runs" in cli("study", "mnms_official", manifest, "-o", out, "--dry-run")[1]
    less = TINY | {"domains": "A", "labelled": 0.02, "methods": "dgnet,vmfnet"}
    options = [f"--set={key}={json.dumps(value).strip(chr(34))}" for key, value in less.items()]
    code, said = cli("study", "mnms", manifest, "-o", out, *options)
    assert code == 0, said
    rows = read_rows(out / "scores.csv")
    assert {(r["subject"], r["domain"], r["labelled"]) for r in rows} == {
        (subject, "A", "0.02") for subject in ("X0", "X1", "X5", "X9")
    }
    assert len(rows) == 2 * 4 * 2 * 3
    assert {row["labelled_subjects"] for row in read_rows(out / "runs.csv")} == {"1"}
