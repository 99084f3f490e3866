import json
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import medisent
from medisent import MedisentError, MedisentWarning, Volume
from medisent.apps.segmentation.sdnet.explanation import solidity
from medisent.apps.segmentation.sdnet.swaps import swap_scores
from medisent.evaluation.patches import ScanPatches
from medisent.metrics import information
from tests.helpers import TINY, blob, oblique, read_rows, reorder, save, write_rows

COLUMNS = (
    "case subject domain modality phase class dice hd_mm hd95_mm assd_mm surface_dice "
    "lesions_found lesions_missed lesions_false lesion_f1 volume_ml reference_ml"
)
AFFINE = oblique((1.5, 1.5, 10.0))


def boxes(first=1, second=2, shift=0):
    label = np.zeros((20, 20, 6), np.uint8)
    label[2:8, 2:8, 1 + shift : 3 + shift], label[10:16, 10:16, 1:3] = first, second
    return label


@pytest.fixture
def scored(tmp_path):
    """Scores a folder of masks, given each case's label and mask."""

    def score(cases, row=None, **options):
        rows = []
        for name, (label, mask) in cases.items():
            image = save(tmp_path / f"{name}.nii", boxes() * np.uint8(50), AFFINE)
            label = save(tmp_path / f"{name}_gt.nii", label, AFFINE)
            rows.append(
                {"subject": name, "image": image, "label": label, "classes": "lv=1 myo=2"}
                | (row or {})
            )
            if isinstance(mask, Volume):
                mask.save(tmp_path / f"masks/{name}.nii.gz")
            elif mask is not None:
                save(
                    tmp_path / f"masks/{name}.nii.gz", *reorder(mask, AFFINE, (2, 0, 1), (1, -1, 1))
                )
        return medisent.evaluate(
            write_rows(tmp_path / "m.csv", rows), masks=tmp_path / "masks", **options
        )

    return score


def test_scores_are_in_mm_on_the_native_grid(scored):
    scores = scored({"a": (boxes(), boxes(shift=1))}).scores
    assert list(scores) == COLUMNS.split()
    np.testing.assert_allclose(scores[["dice", "hd_mm"]], [[0.5, 10], [1, 0]], atol=1e-4)


def test_empty_masks_are_counted_beside_the_means(scored):
    cases = {"a": (boxes(), boxes(shift=1)), "b": (boxes(0), boxes()), "c": (boxes(0), boxes(0))}
    summary = scored(cases).summary.set_index("class")
    lv = summary.loc["lv", ["dice", "hd_mm", "cases", "one_empty", "both_empty"]]
    assert lv.tolist() == pytest.approx([0.25, np.inf, 3, 1, 1])
    assert summary.loc["all", "dice"] == 0.625


def test_misses_count_in_the_median_distance(scored):
    found, missed = (boxes(), boxes()), (boxes(0), boxes())
    for cases, median in (([found, found, missed], 0), ([found, missed, missed], np.inf)):
        summary = scored(dict(zip("abc", cases, strict=True))).summary.set_index("class")
        assert summary.loc["lv", ["hd95_mm", "median_hd95_mm"]].tolist() == [np.inf, median]


def test_masks_with_another_numbering_match_by_name(scored):
    ours = Volume(boxes(2, 1), AFFINE, classes={"myo": 1, "lv": 2})
    assert scored({"a": (boxes(), ours)}).scores["dice"].tolist() == [1, 1]
    theirs = {"a": (boxes(), boxes(7, 3))}
    assert scored(theirs, classes="myo=3 lv=7").scores["dice"].tolist() == [1, 1]
    with pytest.raises(MedisentError, match="has no class"):
        scored(theirs)
    with pytest.raises(MedisentError, match="Classes match by name"):
        scored(theirs, classes="liver=3+7")


def test_only_labelled_classes_and_voxels_are_scored(scored):
    label, mask = boxes(1, 9), boxes(1, 1)
    mask[0, 0, 0] = 2
    scores = scored({"a": (label, mask)}, {"classes": "lv=1 ignore=9"}, classes="lv=1 myo=2").scores
    assert scores[["class", "dice"]].to_numpy().tolist() == [["lv", 1]]


def test_unnamed_classes_count_misses_and_false_alarms(scored):
    cases = {"a": (boxes(), boxes(0)), "b": (boxes(0), boxes()), "c": (boxes(), boxes(0, 0))}
    scores = scored(cases, {"classes": ""}).scores.set_index(["class", "case"])["dice"]
    assert scores["class_1"].tolist() == [0, 0, 0]
    assert scores["class_2"].tolist() == [1, 1, 0]


def test_a_missing_mask_is_listed_and_users_text_stays_text(scored, tmp_path):
    cases, domain = {"a": (boxes(), boxes()), "b": (boxes(), None)}, "=<script>$x^$</script>"
    with pytest.warns(MedisentWarning, match="1 cases could not be scored"):
        result = scored(cases, {"domain": domain}, output_dir=tmp_path / "out")
    page = (tmp_path / "out/report.html").read_text()
    assert (list(result.failures), "b was not scored" in page, "<script>$" in page) == (
        ["b"],
        True,
        False,
    )
    assert read_rows(tmp_path / "out/scores.csv")[0]["domain"] == f"'{domain}"
    with pytest.raises(MedisentError, match="exists already"):
        scored(cases, output_dir=tmp_path / "out")


def test_a_model_and_its_masks_score_alike(cli, run, blobs, tmp_path):
    assert cli("segment", blobs, "--model", run, "-o", tmp_path / "masks")[0] == 0
    assert cli("evaluate", blobs, "--model", run, "-o", tmp_path / "a")[0] == 0
    assert cli("evaluate", blobs, "--masks", tmp_path / "masks", "-o", tmp_path / "b")[0] == 0
    scores = read_rows(tmp_path / "a/scores.csv")
    assert scores == read_rows(tmp_path / "b/scores.csv")
    assert {row["case"] for row in scores} == {"s5", "s6", "s7"}
    assert {row["domain"] for row in read_rows(tmp_path / "a/summary.csv")} == {"all", "a", "b"}
    page = (tmp_path / "a/report.html").read_text()
    assert all(f">{rank}: s" in page for rank in ("Best", "Median", "Worst"))
    assert set(re.findall(r'(?:src|href)="(\w+)', page)) == {"data"}


def test_solidity_of_stripes():
    assert solidity((torch.arange(8) % 2).expand(2, 1, 8, 8)) == 0.5


def test_explain(cli, run, blobs, tmp_path):
    assert cli("explain", run, blobs, "-o", tmp_path)[0] == 0
    scores = json.loads((tmp_path / "disentanglement.json").read_text())
    assert (scores["subjects"], sum(scores["channel_shares"][2:])) == (3, pytest.approx(1))
    assert scores["gamma"]["anatomy_changed"] < 0.15 < 0.8 < scores["neighbours_sharing_a_channel"]
    agreement, decoder = scores["gamma"]["anatomy_agreement"], scores["swaps"]["decoder"]
    assert agreement["paired"] > max(0.85, agreement["shuffled"])
    assert min(decoder["own_style_ssim"], decoder["other_style_ssim"]) > 0.6
    assert scores["information_over_bias"]["anatomy"]["ratio"] > 1.05
    assert (tmp_path / "report.html").read_text().count("<img") == 5


def test_swaps_are_taken_for_the_donors_domain_and_keep_their_masks(run):
    """One domain has a bright background, and a decoder that never saw it cannot draw that."""

    def patches(seeds):
        images = [blob(seed, (32, 32, 1))[0][None, ..., 0] / 400 for seed in seeds]
        images = [
            np.maximum(x, 0.3 * (seed % 2) + 0.1 * x) for x, seed in zip(images, seeds, strict=True)
        ]
        rows = [SimpleNamespace(domain="ab"[seed % 2], person=seed) for seed in seeds]
        return ScanPatches(
            torch.tensor(np.array(images)).float(), [SimpleNamespace(row=r) for r in rows]
        )

    scores = swap_scores(medisent.load(run).network, patches(range(30)), patches(range(30, 40)))
    regions, decoder = scores["regions"], scores["decoder"]
    assert min(scores["real_domain_named"], regions["donor_domain_named"]) >= 0.9
    assert regions["mask_dice"] > 0.85
    assert regions["own_style_ssim"] > 0.999 > decoder["own_style_ssim"]


@pytest.mark.usefixtures("short_decoders")
def test_explain_takes_3d_runs_and_refuses_a_unet(blobs, tmp_path, monkeypatch):
    monkeypatch.setitem(information.SIDE, 3, 4)
    solid = TINY | {"model.spatial_dims": 3, "data.patch_size": [16, 16, 8]}
    run = medisent.train("sdnet", blobs, tmp_path / "a", overrides=solid)
    assert medisent.explain(run, blobs, tmp_path / "out", split="all").scores["patches"] == 4
    with pytest.raises(MedisentError, match="no anatomy and style"):
        medisent.explain(medisent.train("unet", blobs, tmp_path / "b", overrides=TINY), blobs)
