"""Holding scans and masks against what a run was trained on."""

import json
import shutil

import numpy as np
import pytest
import torch

import medisent
from medisent import MedisentError, MedisentWarning, Volume
from medisent.data.manifests.checks import check_manifest
from medisent.networks.inference import LogitsInferer
from tests.bodies import AFFINE, BODY, as_ct, as_mr, disc, kidneys, lesion, write_bodies
from tests.data.test_choices import planned
from tests.dicom_files import export, images
from tests.helpers import TINY, provenance, read_rows, save, write_rows

LABEL = disc(20, 20).astype(int)
CT, MR = (render(LABEL, np.random.default_rng(99)) for render in (as_ct, as_mr))
SOFT_TISSUE = ((CT + 160) / 400).clip(0, 1)


@pytest.fixture(scope="module")
def ct_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ct")
    manifest = write_bodies(folder, lesion, as_ct, classes="tumour=1")
    return medisent.train("unet", manifest, folder / "run", overrides=TINY)


@pytest.fixture(scope="module")
def mr_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mr")
    manifest = write_bodies(folder, kidneys, classes="right=1 left=2", modality="t2")
    return medisent.train("unet", manifest, folder / "run", overrides=TINY)


def finding(run, label, logit=20.0, **overrides):
    """Load a run whose network gives this label, whatever the scan."""
    model = medisent.load(run, overrides=overrides)
    hot = torch.nn.functional.one_hot(torch.from_numpy(label).long(), 1 + len(model.classes))
    logits = torch.as_tensor(logit) * hot.movedim(3, 0)[None]
    model.inferer = LogitsInferer(lambda *_: logits.float(), by_slice=False)
    return model


def kinds(flags):
    return [flag.partition(":")[0] for flag in flags]


def without_profile(run, folder):
    older = shutil.copytree(run, folder / "older")
    facts = {key: value for key, value in provenance(run).items() if key != "profile"}
    (older / "provenance.json").write_text(json.dumps(facts))
    return older


@pytest.mark.parametrize("has_profile", [True, False])
@pytest.mark.parametrize(
    ("array", "modality", "words"),
    [
        (CT + 1024, "", r"it has HU \+ 1024"),
        (CT.clip(min=-1024) + 1024, "ct", r"it has HU \+ 1024"),
        (255 * SOFT_TISSUE, "ct", "it has values of 1"),
        (SOFT_TISSUE, "ct", "it has values of 0"),
        ((CT - CT.mean()) / CT.std(), "", "it has values of -?0"),
        (MR, "", "it has values of"),
        (CT, "t1", "is MR, by the manifest"),
    ],
)
def test_a_ct_model_refuses_other_units(ct_run, tmp_path, array, modality, words, has_profile):
    model = medisent.load(ct_run if has_profile else without_profile(ct_run, tmp_path))
    with pytest.raises(MedisentError, match=f"{words}.*trained on CT"):
        model.segment(Volume(array, AFFINE), modality=modality)


def test_a_ct_is_taken_clipped_or_cropped_and_a_dicom_mr_only_on_request(ct_run, tmp_path):
    model = medisent.load(ct_run)
    for array in (CT, CT.clip(-200, 300), CT[12:36, 10:30]):
        assert model.check_scan([Volume(array, AFFINE, modality="ct")]) == []
    with pytest.raises(MedisentError, match="is MR, by its headers"):
        model.segment(folder := export(tmp_path, images(CT, AFFINE)))
    mask = medisent.load(ct_run, overrides={"model.any_scan": True}).segment(folder)
    assert kinds(mask.flags)[0] == "Unsuitable scan"


def test_a_manifests_modality_fails_its_own_case_only(ct_run, cli, tmp_path):
    rows = [
        {
            "subject": m,
            "case": m,
            "image": save(tmp_path / f"{n}.nii", CT + n, AFFINE),
            "modality": m,
        }
        for n, m in enumerate(("ct", "pet"))
    ]
    manifest = write_rows(tmp_path / "m.csv", rows)
    code, text = cli("segment", manifest, "-o", tmp_path / "out", "--model", ct_run)
    assert (code, "is PET" in text) == (1, True)
    assert [path.name for path in (tmp_path / "out").glob("*.nii.gz")] == ["ct.nii.gz"]


def test_an_mr_model_refuses_ct_but_only_flags_another_sequence_or_spacing(mr_run):
    model = medisent.load(mr_run)
    with pytest.raises(MedisentError, match=r"is CT, by its voxels.*trained on MR"):
        model.segment(Volume(CT, AFFINE))
    scan = as_mr(kidneys(random := np.random.default_rng(99)), random)
    unfamiliar = ["Unfamiliar intensities"]
    for array, affine, flags in (
        (1e4 * scan + 50, AFFINE, []),
        ((260 - scan) * BODY, AFFINE, unfamiliar),
        (np.where(BODY, random.uniform(-4096, 4096, BODY.shape), -4096), AFFINE, unfamiliar),
        (scan, AFFINE * [3, 3, 1, 1], ["Unfamiliar spacing"]),
    ):
        assert kinds(model.check_scan([Volume(array, affine)])) == flags


def test_an_empty_mask_a_missing_organ_and_a_huge_lesion_are_flagged(ct_run, mr_run, tmp_path):
    scan = Volume(CT, AFFINE)
    assert finding(ct_run, LABEL).segment(scan).flags == ()
    empty = finding(ct_run, 0 * LABEL).segment(scan)
    assert "Empty mask: nothing was found, though tumour is in 8 of 8" in empty.flags[0]
    assert empty.checks["expected_dice"] == 0
    older = finding(without_profile(ct_run, tmp_path), 0 * LABEL).segment(scan)
    assert kinds(older.flags) == ["Empty mask"]
    assert kinds(finding(ct_run, 1 * BODY).segment(scan).flags) == ["Unusual size"]
    one = finding(mr_run, 1 * disc(34, 20)).segment(Volume(MR, AFFINE))
    assert "Missing structure: no left was found" in " ".join(one.flags)


def test_an_expected_dice_with_no_calibration_says_so(ct_run, caplog):
    with caplog.at_level("INFO", "medisent"):
        mask = finding(ct_run, LABEL).segment(Volume(CT, AFFINE))
    assert (mask.checks["uncalibrated"], "has no calibration" in caplog.text) == (1, True)


def test_what_an_edited_postprocessing_removes_is_counted(ct_run, tmp_path):
    run = shutil.copytree(ct_run, tmp_path / "run")
    config = json.loads((path := run / "configs/inference.json").read_text())
    step = {"_target_": "KeepLargestConnectedComponentd", "keys": "pred", "applied_labels": 1}
    config["postprocessing"]["transforms"].append(step)
    path.write_text(json.dumps(config))
    mask = finding(run, LABEL + (second := disc(35, 20, 2))).segment(Volume(CT, AFFINE))
    assert mask.checks["removed_ml"] == pytest.approx(second.sum() * 0.072)


@pytest.mark.parametrize(("modality", "count"), [("ct", 1), ("", 1), ("", 3), ("", 4)])
def test_training_scans_in_other_units_are_named_and_do_not_widen_the_window(
    tmp_path, modality, count
):
    rows = read_rows(manifest := write_bodies(tmp_path, lesion, as_ct, modality=modality))
    for row in rows[:count]:
        save(tmp_path / row["image"], medisent.read_volume(row["image"]).array + 1024, AFFINE)
    problems = check_manifest(manifest).problems
    assert [f"{n}.nii has HU + 1024" in line for n, line in enumerate(problems)] == [True] * count
    with pytest.warns(MedisentWarning, match=r"\.nii has HU \+ 1024.*Hounsfield"):
        data = planned(manifest).data
    assert 0 < data.window[0] < 40 < 65 < data.window[1] < 110


def test_crops_with_no_air_do_not_take_the_window_from_a_ct_model(tmp_path):
    rows = read_rows(manifest := write_bodies(tmp_path, lesion, as_ct, modality=""))
    for row in rows[:3]:
        array = medisent.read_volume(row["image"]).array
        save(tmp_path / row["image"], np.where(array < -500, 30 + array % 7, array), AFFINE)
    assert planned(manifest).data.normalisation == "window"


def test_fine_tuning_refuses_scans_that_do_not_fit_the_inherited_window(ct_run, tmp_path):
    manifest = write_bodies(tmp_path, lesion, count=2, modality="t2")
    with pytest.raises(MedisentError, match=r"row 2: the scan is MR.*data\.window=null"):
        planned(manifest, training__start_from=str(ct_run))
    anew = {f"data__{key}": "null" for key in ("normalisation", "window", "channel_windows")}
    data = planned(manifest, training__start_from=str(ct_run), **anew).data
    assert data.normalisation == "percentile"


def test_a_pet_in_becquerels_among_those_in_suv_is_named(tmp_path):
    manifest = write_bodies(tmp_path, lesion, lambda label, _: BODY + 4 * label, modality="pet")
    save(tmp_path / "3.nii", 3000.0 * BODY + 9000 * LABEL, AFFINE)
    (problem,) = check_manifest(manifest).problems
    assert "3.nii has values of 3000" in problem
