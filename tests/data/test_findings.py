"""What is rare, small or faint in the training data reaches the network, and the mask."""

import numpy as np
import pytest
import torch

import medisent
from medisent import MedisentWarning, Volume
from medisent.apps.segmentation.ensemble import Ensemble
from medisent.data.cache import cache_rows
from medisent.data.grid import normalise
from medisent.data.manifests.manifest import read_manifest
from medisent.data.planning.plan import make_plan
from medisent.data.settings import DataSettings
from tests.bodies import AFFINE, as_mr, disc, lesion, write_bodies
from tests.data.test_choices import planned
from tests.data.test_profile import finding
from tests.helpers import TINY, provenance, read_rows, save, write_rows

RARE = (disc(20, 20) + 2 * disc(34, 20, 3)).astype(np.uint8)


def plan_of(manifest, seed=0, **data):
    return make_plan(read_manifest(manifest), DataSettings(**data), spatial_dims=2, seed=seed)


def test_the_only_subject_with_a_class_never_validates(tmp_path):
    manifest = write_bodies(tmp_path, lesion, count=3, split="")
    save(tmp_path / "1_gt.nii", RARE, AFFINE)
    plans = [plan_of(manifest, seed) for seed in range(8)]
    assert {row.subject for plan in plans for row in plan.validation} == {"0", "2"}
    rows = [row | {"split": "val" * (row["subject"] == "1")} for row in read_rows(manifest)]
    with pytest.warns(MedisentWarning, match="class 'class_2'"):
        plan_of(write_rows(manifest, rows))


@pytest.mark.parametrize("classes", ["", "class_1=1 class_2=2"])
@pytest.mark.filterwarnings("ignore:No training label holds")
def test_a_fold_has_no_vote_on_a_class_that_it_never_saw(tmp_path, classes):
    manifest = write_bodies(tmp_path, lesion, count=2, classes=classes)
    lacking = medisent.train("unet", manifest, tmp_path / "lacking", overrides=TINY)
    save(tmp_path / "1_gt.nii", RARE, AFFINE)
    having = medisent.train("unet", manifest, tmp_path / "having", overrides=TINY)
    members = [finding(lacking, RARE % 2), finding(having, RARE, 2.0), finding(lacking, RARE % 2)]
    scan = Volume(as_mr(RARE, np.random.default_rng(0)), AFFINE)
    ensemble = Ensemble(members, of_folds=True)
    np.testing.assert_array_equal(ensemble.segment(scan).array, RARE)
    wanted = members[1].probabilities(scan)[2]
    np.testing.assert_allclose(ensemble.probabilities(scan)[2], wanted, atol=1e-5)


def test_a_small_piece_keeps_the_grid_fine_and_survives_a_coarse_one(tmp_path):
    x, y, _ = np.indices((400, 400, 1))
    label = (np.hypot(x - 200, y - 200) < 160) | ((abs(x - 12) < 2) & (abs(y - 12) < 2))

    def render(label, random):
        return 100 * label + random.uniform(0, 50, label.shape)

    manifest = write_bodies(tmp_path, lambda _: label, render, count=1, affine=np.eye(4))
    assert plan_of(manifest).data.spacing_mm == [1, 1]
    plan = plan_of(manifest, spacing_mm=[8, 8])
    cached = cache_rows(plan.training, plan, tmp_path)[0].label()
    assert np.argwhere(cached[:5, :5]).tolist() == [[1, 1, 0]]


@pytest.mark.parametrize("normalisation", ["percentile", "zscore"])
def test_a_masked_organ_is_scaled_alike_in_any_amount_of_zeros(tmp_path, normalisation):
    manifest = write_bodies(tmp_path, lesion, count=1)
    data = planned(manifest, data__normalisation=normalisation).data
    organ = np.r_[np.linspace(190, 210, 900), [300] * 50, [400] * 50]
    tight, wide = (normalise(np.r_[organ, [0] * n], data)[:1000] for n in (20_000, 400_000))
    np.testing.assert_allclose(tight, wide, atol=1e-3)
    assert wide[-1] - wide[900] == pytest.approx(wide[900] - wide[450], rel=0.01)
    unmasked = data.model_copy(update={"masked": False})
    torch.testing.assert_close(normalise(organ, data), normalise(organ, unmasked))


@pytest.mark.parametrize(("bundle", "count"), [("unet", 2), ("sdnet", 5)])
def test_a_run_counts_only_the_scans_that_it_reads(tmp_path, cli, bundle, count):
    rows = read_rows(write_bodies(tmp_path, lesion, count=5))
    manifest = write_rows(tmp_path / "m.csv", rows[:2] + [row | {"label": ""} for row in rows[2:]])
    text = cli("plan", manifest, "--bundle", bundle)[1]
    assert (f": {count} scans to train on" in text, "3 more have no" in text) == (True, count == 2)
    run = medisent.train(bundle, manifest, tmp_path / "run", overrides=TINY)
    assert provenance(run)["subjects"]["training"] == count
    assert f"| {count}, of which 2 labelled |" in (run / "docs/README.md").read_text()
