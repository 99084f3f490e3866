import json
import re
import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import medisent
from medisent import MedisentError, MedisentWarning
from tests.helpers import blob, read_rows, save, write_rows


@pytest.fixture
def cohort(tmp_path):
    """Six subjects, and two folders of masks: the labels, shifted by more in the second."""
    rows = []
    for seed in range(6):
        image, label = blob(seed)
        save(tmp_path / f"good/s{seed}.nii.gz", np.roll(label, 1, 0))
        save(tmp_path / f"poor/s{seed}.nii.gz", np.roll(label, 2 + seed // 2, 0))
        files = save(tmp_path / f"s{seed}.nii", image), save(tmp_path / f"l{seed}.nii", label)
        rows.append({"subject": seed, "image": files[0], "label": files[1], "classes": "a=1 b=2"})
    return write_rows(tmp_path / "m.csv", rows), [tmp_path / "good", tmp_path / "poor"]


def test_each_difference_is_scipys_paired_test_of_evaluates_scores(cohort, cli, tmp_path):
    (manifest, (good, poor)), out = cohort, tmp_path / "out"
    command = "compare", manifest, "-o", out, "--masks", good, "--masks", poor
    assert [cli(*command)[0], cli(*command)[0], cli(*command, "--overwrite")[0]] == [0, 2, 0]
    table = pd.read_csv(out / "differences.csv").set_index(["class", "measure"])
    assert set(zip(table["method"], table["baseline"], strict=True)) == {("poor", "good")}
    scores = [medisent.evaluate(manifest, masks=folder).scores for folder in (poor, good)]
    for name, measure in (("a", "dice"), ("b", "hd95_mm"), ("all", "assd_mm")):
        chosen = [s[(s["class"] == name) | (name == "all")] for s in scores]
        test = stats.ttest_rel(*(s.groupby("subject")[measure].mean() for s in chosen))
        found = table.loc[(name, measure), ["low", "high", "p", "subjects"]].tolist()
        assert found == pytest.approx([*test.confidence_interval(), test.pvalue, 6])
    page = (out / "report.html").read_text()
    assert re.search(r"<h2[^>]*>s[45]: poor minus good, Dice -0\.", page)
    assert (page.count('class="viewer"'), "Lesions" in page) == (8, False)
    assert "'" not in (out / "tables/differences.csv").read_text()
    assert "Difference in Dice" in (out / "tables/differences.tex").read_text()


def test_a_case_that_one_method_lacks_counts_for_none(cohort):
    manifest, folders = cohort
    (folders[1] / "s5.nii.gz").unlink()
    with pytest.warns(MedisentWarning, match="left out for all methods"):
        result = medisent.compare(manifest, masks=folders)
    assert (list(result.failures), set(result.summary["subjects"])) == (["poor, s5"], {5})


def test_nnunets_dataset_json_names_the_values_of_its_masks(cohort):
    manifest, (good, other) = cohort
    for path in good.iterdir():
        save(other / path.name, np.uint8([0, 2, 1])[np.asarray(nib.load(path).dataobj)])
    (other / "dataset.json").write_text(json.dumps({"labels": {"background": 0, "B": 1, "A": 2}}))
    assert (medisent.compare(manifest, masks=[good, other]).differences["difference"] == 0).all()
    described = medisent.compare(manifest, masks=[good, other], classes="a=1 b=2")
    assert (described.differences["difference"] == 0).all()


def test_means_and_differences_count_an_invented_structure_alike(cohort, tmp_path):
    manifest, folders = cohort
    for seed, inventing in ((0, ["good"]), (1, ["good", "poor"]), (2, [])):
        others = {"good", "poor"} - set(inventing)
        for name in (f"l{seed}.nii", *(f"{folder}/s{seed}.nii.gz" for folder in others)):
            array = np.asarray(nib.load(tmp_path / name).dataobj).copy()
            save(tmp_path / name, array * (array != 2))
    result = medisent.compare(manifest, masks=folders)
    means = result.summary.query("domain == 'all' and `class` == 'b'").set_index("method")
    (row,) = result.differences.query("`class` == 'b' and measure == 'dice'").itertuples()
    assert row.difference == pytest.approx(means["dice"]["poor"] - means["dice"]["good"])
    assert (row.subjects, *means["subjects"], *means["both_empty"]) == (5, 5, 5, 1, 2)


def test_a_model_ties_with_its_own_masks_on_the_subjects_that_it_never_saw(
    run, blobs, cli, tmp_path
):
    manifest = write_rows(tmp_path / "m.csv", [row | {"split": ""} for row in read_rows(blobs)])
    where = {"dataset_dir": blobs.parent}
    cli("segment", blobs, "--split", "all", "-o", tmp_path / "masks", "--model", run)
    result = medisent.compare(manifest, [run], masks=[tmp_path / "masks"], **where)
    unseen = {row["subject"] for row in read_rows(blobs) if row["split"] in ("val", "test")}
    assert set(result.scores["subject"]) == unseen
    assert (result.differences["difference"] == 0).all()
    assert "Left out" in result.notices[0]


def test_one_method_is_refused_and_two_models_in_evaluate_point_here(run, blobs, tmp_path):
    with pytest.raises(MedisentError, match="medisent evaluate"):
        medisent.compare(blobs, [run])
    twin = shutil.copytree(run, tmp_path / "twin")
    assert "medisent compare" in medisent.evaluate(blobs, [run, twin]).notices[-1]
